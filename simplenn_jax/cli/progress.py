"""The progress bar."""

from tqdm import tqdm

from simplenn_jax.cli.output import tell
from simplenn_jax.training.logbook import Snapshot
from simplenn_jax.training.loop import Loop
from simplenn_jax.training.watchers import Watcher


def _share_done(loop: Loop, now: Snapshot) -> float:
    """Of whichever limit is nearest."""
    limits = loop.config.limits
    spans = [
        (loop.solver.position(now.state, loop.data.total), loop.config.limit),
        (now.steps, getattr(loop.solver, "horizon", None)),
        (now.steps, limits.step_max),
        (now.logbook.seconds, limits.time_max),
    ]
    return min(max((done / whole for done, whole in spans if whole), default=1), 1)


class ProgressBar(Watcher):
    """Shown on a terminal only."""

    def compiled(self, loop: Loop, first: Snapshot, seconds: float) -> None:
        tell(f"compiled in {seconds:.1f} s; training")
        form = "{desc} {bar} {percentage:3.0f}% {remaining} left"
        done = 0 if first.state is None else _share_done(loop, first)
        self._bar = tqdm(desc="training", total=1, initial=done, bar_format=form, disable=None, leave=False)

    def seen(self, loop: Loop, now: Snapshot) -> None:
        if now.state is not None:
            self._bar.update(_share_done(loop, now) - self._bar.n)

    def ended(self, loop: Loop, last: Snapshot) -> None:
        self._bar.close()
