"""What the loop needs of a job, and the one pure function that says what it does next."""

import abc
import operator
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import struct

from pdjax.core.algorithm import Algorithm
from pdjax.core.seeds import Stream, key_data
from pdjax.evaluation.evaluator import Evaluate
from pdjax.runtime.state import Clock, JobState, Selection

# A `jax.tree_util.Partial` that builds the algorithm. Its arrays and floats are then arguments
# of the compiled code, so another teacher, seed or rate compiles nothing new.
Recipe = Callable[[], Algorithm]


class RecipeFor(struct.PyTreeNode):
    """An algorithm's arguments around its config: `function(*before, config, *after)`."""

    function: Callable[..., Algorithm] = struct.field(pytree_node=False)
    before: tuple[Any, ...] = ()
    after: tuple[Any, ...] = ()

    def __call__(self, config: Any) -> Recipe:
        return jax.tree_util.Partial(self.function, *self.before, config, *self.after)


class Train(NamedTuple):
    """Run the current algorithm up to a round, which ends the stage."""

    until: int
    steps_per_round: int  # In sequence.
    label: str
    works_in_init: bool = False  # Whether the algorithm's `init` is worth optimising.


class Snapshot(NamedTuple):
    """Copy the stage's candidate out of the learner."""


class Conclude(NamedTuple):
    """Give the job's verdict on its candidate to `Job.conclude`, with the time."""

    verdict: Any


class Stop(NamedTuple):
    reason: str
    failed: bool = False  # Whether it has no result.
    could_go_on: bool = False  # With a higher `max_samples`.


Request = Train | Snapshot | Evaluate | Conclude | Stop


class Job(abc.ABC):
    """The arguments of one run. It holds no progress, and its methods are pure."""

    seed: int
    entry_type: Any  # Of its log: a named tuple of plain values.

    @property
    @abc.abstractmethod
    def identity(self) -> tuple[Any, ...]:
        """The tasks, configs and arrays that a checkpoint must have been made with."""

    @property
    def options(self) -> Mapping[str, Any]:
        """Any plain values that it must have been made with too."""
        return {}

    @property
    @abc.abstractmethod
    def initial_rule(self) -> Any: ...

    @abc.abstractmethod
    def recipe(self, selection: Selection, phase: int) -> Recipe: ...

    @abc.abstractmethod
    def next_stage(self, selection: Selection) -> Train | Stop:
        """Also asked within a stage, after each chunk of rounds."""

    @abc.abstractmethod
    def review(self, state: JobState) -> Evaluate | Conclude:
        """Of the pending candidate."""

    @abc.abstractmethod
    def conclude(self, state: JobState, verdict: Any, clock: Clock) -> JobState: ...

    def before_training(self, selection: Selection) -> Evaluate | None:
        """Episodes that may show that the job is not worth starting."""
        return None

    def report(self, state: JobState) -> Evaluate | None:
        """The episodes that its report still needs."""
        return None

    def first_evaluation(self, learner: Any) -> Evaluate | None:
        """One like those that it will ask for, to compile while it trains."""
        return None

    def keys(self, phase: int) -> tuple[np.ndarray, np.ndarray]:
        """The data of the keys that start and step that phase's algorithm."""
        return key_data(self.seed, Stream.INIT), key_data(self.seed, Stream.TRAINING)

    def at_stage_start(self, selection: Selection, learner: Any) -> Any:
        return learner

    def snapshot(self, phase: int) -> Callable[[Any], Any]:
        """From that phase's state to a candidate."""
        return _POLICY

    def policy(self, selection: Selection, name: str) -> Any:
        """A candidate as users get it."""
        return selection.candidates[name]

    def initial_state(self) -> JobState:
        return JobState(None, Selection(self.initial_rule))


_POLICY = operator.attrgetter("policy")


def decide(job: Job, state: JobState) -> Request:
    selection = state.selection
    if selection.pending is not None:
        return job.review(state)
    request = job.next_stage(selection)
    if isinstance(request, Stop):
        return request if request.failed else job.report(state) or request
    training = selection.training
    # Once it has started, its programs compile while these are played.
    untrained = training.started and not (training.rounds or selection.phases)
    if untrained and (games := job.before_training(selection)):
        return games
    return Snapshot() if training.started and training.rounds == request.until else request
