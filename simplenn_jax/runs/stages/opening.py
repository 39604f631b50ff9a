"""Opening a run: the last checks, its folder's lock and its checkpoint; and a result however it ends."""

import contextlib
import dataclasses
from collections.abc import Iterator
from pathlib import Path

from threadpoolctl import threadpool_limits

from simplenn_jax.base.errors import InputError, is_out_of_memory, naming, notice, warn
from simplenn_jax.runs.request import Request
from simplenn_jax.runs.stages.keeping import Keeper
from simplenn_jax.runs.stages.resolve import Problem
from simplenn_jax.solvers.status import Status
from simplenn_jax.store import checkpoint, files
from simplenn_jax.store.record import Recorded, changes_of_machine, changes_of_run, describe_run
from simplenn_jax.training.hosts import from_leader, is_leader, largest
from simplenn_jax.training.logbook import Snapshot
from simplenn_jax.training.loop import Loop
from simplenn_jax.training.verdict import Outcome


def _check(problem: Problem, request: Request, recorded: Recorded | None) -> None:
    request.check_model_file(problem.files)
    if problem.model and request.model_file:
        with naming(request.model_file):
            problem.model.writer_for(request.model_file)
    if request.out is None:
        return
    record = describe_run(problem.loop, problem.description)
    changes = changes_of_run(from_leader(lambda: record), record)
    if largest(len(changes))[0]:
        raise InputError(f"the processes were not started alike: {'; '.join(changes) or 'see the others'}")
    if recorded and (changes := changes_of_run(recorded.record, record)):
        raise InputError(f"{request.out}: cannot resume, because {'; '.join(changes)}")
    if recorded and (changes := changes_of_machine(recorded.record, record)):
        warn(f"the bits may differ from an unbroken run's, because {'; '.join(changes)}")


def repeating(loop: Loop, folder: Path) -> Loop:
    """The clock never repeats, so the loop takes the steps that the finished run in `folder` took."""
    if (result := files.read_if_there(folder, files.RESULT)) is None:
        return loop
    flags = {"time_max": None}
    if result["status"] in (Status.TIME_LIMIT, Status.STOPPED):
        flags["step_max"] = result["steps"]
    if loop.config.times_horizon:
        flags["horizon"] = result["settings"]["horizon"]
    return dataclasses.replace(
        loop, config=dataclasses.replace(loop.config.with_flags(**flags), times_horizon=False)
    )


def _checkpoint(problem: Problem, file: Path) -> Snapshot:
    loop = problem.loop
    if not from_leader(file.exists):
        notice("there is no checkpoint to resume from, so the run starts at its beginning")
        return loop.unbegun()
    with naming(file):
        saved = checkpoint.restored(loop, file, problem.initial_weights)
    if saved.iteration > loop.config.limit:
        raise InputError(
            f"cannot resume to a limit of {loop.config.limit}: {saved.iteration} are already done"
        )
    notice(f"resuming after {saved.iteration} iterations or epochs")
    return saved


def _status_after(error: BaseException) -> Status:
    if isinstance(error, KeyboardInterrupt):
        return Status.INTERRUPTED
    return Status.OUT_OF_MEMORY if is_out_of_memory(error) else Status.FAILED


@contextlib.contextmanager
def opened(problem: Problem, request: Request, recorded: Recorded | None = None) -> Iterator[Keeper]:
    """After Ctrl-C, SIGTERM or the request's `stop`, the run is saved, and KeyboardInterrupt is raised."""
    if request.repeats is not None:
        problem = problem._replace(loop=repeating(problem.loop, request.repeats))
    _check(problem, request, recorded)
    out = request.out
    keeper = Keeper(
        problem, request, out if is_leader() else None, recorded.record["revised"] if recorded else []
    )
    with contextlib.ExitStack() as stack:

        def claim(out: Path) -> None:
            stack.callback(files.claim(out, files.CONFIG if recorded else None).release)

        if out is not None:
            from_leader(lambda: claim(out))
        stack.enter_context(keeper.interrupts.caught())
        stack.enter_context(threadpool_limits(1, "blas"))  # LAPACK's rounding depends on its threads.
        if out is not None and request.resume:
            keeper.latest = _checkpoint(problem, out / files.CHECKPOINT)
        keeper.begin(problem.loop)
        try:
            yield keeper
        except BaseException as error:
            status = _status_after(error)
            with contextlib.suppress(OSError):  # The disk may be the cause.
                keeper.conclude(Outcome(keeper.loop, keeper.latest._replace(status=status)))
            if status == Status.OUT_OF_MEMORY:
                raise MemoryError(status.message) from error
            raise
