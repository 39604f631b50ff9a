"""The progress bar."""

import datetime

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

from simplenn_jax.cli.output import tell
from simplenn_jax.training.loop import Loop
from simplenn_jax.training.observers import Observer


class ProgressBar(Observer):
    """Shown on a terminal only. Use it as a context manager."""

    def __init__(self) -> None:
        console = Console(stderr=True)
        columns = (
            TextColumn("{task.description}"),
            BarColumn(),
            TaskProgressColumn(),
            TextColumn("{task.fields[left]}"),
        )
        self._bar = Progress(
            *columns, console=console, transient=True, redirect_stdout=False, disable=not console.is_terminal
        )
        self._task = self._bar.add_task("compiling", total=None, left="")

    def __enter__(self) -> "ProgressBar":
        if not self._bar.disable:
            self._bar.start()
        return self

    def __exit__(self, *error: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def compiled(self, loop: Loop) -> None:
        tell(f"compiled in {loop.compile_seconds:.1f} s; training")
        self._bar.update(self._task, description=loop.solver.name)

    def begun(self, loop: Loop) -> None:
        self.ticked(loop)

    def ticked(self, loop: Loop) -> None:
        seconds = loop.logbook.seconds
        done = loop.solver.position(loop.state, loop.data.total) / (
            min(loop.settings.limit, loop.solver.own_limit(loop.data.total)) or 1
        )
        done = min(max(done, seconds / (loop.settings.time_max or float("inf"))), 1)
        left = f"{datetime.timedelta(seconds=round(seconds * (1 - done) / done))} left" if done else ""
        self._bar.update(self._task, description=loop.solver.name, total=1, completed=done, left=left)
