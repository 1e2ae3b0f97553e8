"""The arguments that every long job takes: where it runs, checkpoints and logs."""

import contextlib
import contextvars
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

from pdjax.errors import Interrupted, require_between
from pdjax.formats.files import PathLike
from pdjax.jobs.execution.devices import Devices, mesh_of
from pdjax.jobs.execution.executor import Executor
from pdjax.jobs.execution.logbook import Logbook

Job = TypeVar("Job", bound=Callable[..., Any])
_CURRENT = contextvars.ContextVar[Executor]("executor")
_LISTS_OF_NAMES = ("baselines", "students")
_FREE_TO_CHANGE = ("callback", "dataset", "init", "progress", "worker")  # Files may move.
_SHARED_ARGUMENTS = """
    Every long job also takes:
        checkpoint: A folder to save the job in, and to resume it from if it is there already.
        checkpoint_seconds: How often to save it; by default every 30 seconds.
        log: A .jsonl file to add each stage to, or a folder for TensorBoard.
        devices: "all", a count or a list of devices to share the work among.
"""


def current_executor() -> Executor:
    return _CURRENT.get()


@contextlib.contextmanager
def executing_on(executor: Executor) -> Iterator[None]:
    token = _CURRENT.set(executor)
    try:
        yield
    finally:
        _CURRENT.reset(token)


def long_job(function: Job) -> Job:
    """Give a job its `current_executor`. Ctrl-C becomes `Interrupted`, with the best policy."""
    signature = inspect.signature(function)

    @functools.wraps(function)
    def job(
        *args: Any,
        checkpoint: PathLike | None = None,
        checkpoint_seconds: float = 30,
        log: PathLike | None = None,
        devices: Devices = None,
        **kwargs: Any,
    ) -> Any:
        mesh = mesh_of(devices)
        with Logbook(log) as logbook:
            executor = Executor(mesh, logbook)
            if checkpoint is not None:
                # orbax is slow to import.
                from pdjax.jobs.execution.resuming import ResumingExecutor

                require_between("checkpoint_seconds", checkpoint_seconds)
                bound = signature.bind(*args, **kwargs)
                bound.apply_defaults()
                settings = {"job": function.__name__} | _plain_keywords(bound)
                executor = ResumingExecutor(mesh, logbook, checkpoint, checkpoint_seconds, settings)
            try:
                with contextlib.closing(executor), executing_on(executor):
                    return function(*args, **kwargs)
            except Interrupted:
                raise
            except KeyboardInterrupt as interrupt:
                raise Interrupted(executor.best) from interrupt

    job.__doc__ = f"{(function.__doc__ or '').rstrip()}\n{_SHARED_ARGUMENTS}"
    return cast(Job, job)


def _plain_keywords(bound: inspect.BoundArguments) -> dict[str, Any]:
    """Those that steer a job. Its algorithm's settings and arrays are compared when it starts."""
    plain: dict[str, Any] = {}
    for name, value in bound.arguments.items():
        if bound.signature.parameters[name].kind != inspect.Parameter.KEYWORD_ONLY:
            continue
        if name in _LISTS_OF_NAMES and not isinstance(value, str | None):
            plain[name] = list(value)
        elif name not in _FREE_TO_CHANGE and isinstance(value, int | float | str | None):
            plain[name] = value
    return plain
