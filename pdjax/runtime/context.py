"""What one call of a long job runs on: its devices, clock, log and checkpoints."""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Concatenate, cast

import numpy as np
from jax.sharding import Mesh

from pdjax.errors import Interrupted, attach_work, require_between
from pdjax.formats.files import PathLike
from pdjax.runtime.compiler import Compiler
from pdjax.runtime.devices import Devices, mesh_of
from pdjax.runtime.interrupts import interruptible
from pdjax.runtime.job import Job
from pdjax.runtime.logger import StageLogger
from pdjax.runtime.resuming import Checkpoints
from pdjax.runtime.runs import SingleRun
from pdjax.runtime.state import JobState

_LISTS_OF_NAMES = ("baselines", "students")
# Files may move, and disturbances are compared once it is known what they mean.
_FREE_TO_CHANGE = ("callback", "check_teacher", "dataset", "disturb", "init", "progress", "worker")
_PLAIN = int | float | str | np.generic | None
_SHARED_ARGUMENTS = """
    Every long job also takes:
        checkpoint: A folder to save the job in, and to resume it from if it is there already.
        checkpoint_seconds: How often to save it; by default every 30 seconds.
        log: A .jsonl file to add each stage to, or a folder for TensorBoard.
        devices: "all", a count or a list of devices to share the work among.
"""


@dataclasses.dataclass
class Runtime:
    compiler: Compiler = dataclasses.field(default_factory=Compiler)
    mesh: Mesh | None = None
    logger: StageLogger = dataclasses.field(default_factory=StageLogger)
    checkpoints: Checkpoints | None = None
    best: Any = None  # The policy to keep if the job is interrupted.
    # For each config that the job has made, the settings that the user left to pdjax.
    defaults: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    # Of disturbances, which the runs of a sweep share.
    calibrations: dict[Hashable, Any] = dataclasses.field(default_factory=dict)

    def single_run(self) -> SingleRun:
        return SingleRun(self.compiler, self.mesh)

    def aside(self) -> "Runtime":
        """For work that is neither logged nor saved, on the same clock."""
        return Runtime(self.compiler, self.mesh)

    def saved_defaults(self, config: int | None = None) -> Mapping[str, Any]:
        """Those that the checkpoint has for that config; by default, for the next."""
        number = len(self.defaults) if config is None else config
        return self.checkpoints.defaults(number) if self.checkpoints else {}

    def restore(self, jobs: Sequence[Job], swept: bool) -> dict[int, JobState]:
        with self.compiler.building():
            return self.checkpoints.restore(jobs, swept) if self.checkpoints else {}

    def save(self, states: Mapping[int, JobState]) -> None:
        assert self.checkpoints is not None
        self.checkpoints.save(states, self.defaults, self.compiler.agreed_clock(), self.best)


def long_job[**Arguments, Result](
    function: Callable[Concatenate[Runtime, Arguments], Result],
) -> Callable[Arguments, Result]:
    """Give a job its first argument. Whatever stops it early carries the best policy."""
    whole = inspect.signature(function)
    signature = whole.replace(parameters=list(whole.parameters.values())[1:])

    @functools.wraps(function)
    def job(
        *args: Any,
        checkpoint: PathLike | None = None,
        checkpoint_seconds: float = 30,
        log: PathLike | None = None,
        devices: Devices = None,
        **kwargs: Any,
    ) -> Result:
        bound, mesh = signature.bind(*args, **kwargs), mesh_of(devices)
        with interruptible(), contextlib.ExitStack() as stack:
            runtime = Runtime(mesh=mesh, logger=stack.enter_context(StageLogger(log)))
            if checkpoint is not None:
                require_between("checkpoint_seconds", checkpoint_seconds)
                keywords = {"job": function.__name__} | _plain_keywords(bound)
                saved = Checkpoints(checkpoint, checkpoint_seconds, keywords)
                runtime.checkpoints = stack.enter_context(contextlib.closing(saved))
                runtime.compiler = Compiler(saved.clock)
            try:
                return function(runtime, *args, **kwargs)
            except Interrupted:
                raise
            except KeyboardInterrupt as interrupt:
                raise Interrupted(runtime.best) from interrupt
            except BaseException as error:
                attach_work(error, "policy", runtime.best)
                raise

    job.__doc__ = f"{(function.__doc__ or '').rstrip()}\n{_SHARED_ARGUMENTS}"
    vars(job)["__signature__"] = signature
    return cast(Callable[Arguments, Result], job)


def _plain_keywords(bound: inspect.BoundArguments) -> dict[str, Any]:
    """Those that steer a job. Its configs and arrays are compared apart."""
    bound.apply_defaults()
    plain: dict[str, Any] = {}
    for name, value in bound.arguments.items():
        if bound.signature.parameters[name].kind != inspect.Parameter.KEYWORD_ONLY:
            continue
        if name in _LISTS_OF_NAMES and not isinstance(value, str | None):
            plain[name] = list(value)
        elif name not in _FREE_TO_CHANGE and isinstance(value, _PLAIN):
            plain[name] = value
    return plain
