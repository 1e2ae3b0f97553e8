"""The kinds of student. Each builds its network, lays out its batches and owns its loss."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array

from pdjax.core.images import EncoderSpec
from pdjax.core.rollout import rows
from pdjax.core.store import Store
from pdjax.distillation.config import SupervisedConfig
from pdjax.distillation.objectives import Loss, choose_objective, student_head
from pdjax.errors import InputError
from pdjax.policy.heads import Head
from pdjax.policy.networks import FeedForward, LogStd, Memory, Params
from pdjax.policy.normalizer import Normalizer
from pdjax.policy.policy import Policy
from pdjax.policy.recurrent import Recurrent
from pdjax.policy.spaces import Observation
from pdjax.policy.view import View
from pdjax.policy.wrap import HasSpaces


class Row(NamedTuple):
    """One stored step."""

    obs: Observation  # As it reached the student.
    label: Any
    memory: Memory = ()  # The student's, before this step.
    follows: Array | None = None  # Whether the row before it is the step before it.


class Student(Protocol):
    """All that the fitter knows of a student."""

    @property
    def params(self) -> Params: ...

    def batch(self, data: Any, indices: Any) -> Any: ...

    def loss(self, params: Params, key: Array, batch: Any) -> Array: ...


@dataclasses.dataclass(frozen=True)
class FeedForwardStudent:
    policy: Policy
    objective: Loss
    temperature: Array
    config: SupervisedConfig

    @property
    def params(self) -> Params:
        return self.policy.params

    def to_store(self, played: Row, done: Array, valid: Array) -> tuple[Row, Array]:
        """From time-major steps: the rows to store, and which of them are `valid`."""
        return rows(played), rows(valid)

    def batch(self, data: Store, indices: Array) -> Row:
        return Row._make(data.take(indices))

    def loss(self, params: Params, key: Array, batch: Row) -> Array:
        prediction, _ = self.policy.replace(params=params).forward(batch.obs, batch.memory)
        return self.objective(prediction, batch.label, self.policy.head, self.temperature).mean()


class RecurrentStudent(FeedForwardStudent):
    """Its rows are stored in the order played, and its batches are time-major sequences."""

    def to_store(self, played: Row, done: Array, valid: Array) -> tuple[Row, Array]:
        follows = jnp.roll(~done & valid, 1, axis=0).at[0].set(False)
        steps = played._replace(follows=follows), valid
        stored: tuple[Row, Array] = rows(jax.tree.map(lambda x: x.swapaxes(0, 1), steps))
        return stored

    def batch(self, data: Store, indices: Array) -> Row:
        length = self.config.sequence_length
        starts = indices[: -(-len(indices) // (length - self._warm_up))].astype(jnp.int32)
        places = (starts[None] + jnp.arange(length)[:, None]) % jnp.maximum(data.size, 1)
        batch: Row = data.take(places)
        assert batch.follows is not None
        return batch._replace(follows=batch.follows & (places != data.cursor))  # The oldest row.

    def loss(self, params: Params, key: Array, batch: Row) -> Array:
        policy = self.policy.replace(params=params)
        assert batch.follows is not None
        flat = policy.observation_space.flatten(batch.obs)
        whole = policy.forward_sequence(flat, batch.memory, ~batch.follows), rows(batch.label)
        unscored = self._warm_up * batch.follows.shape[1]
        prediction, label = jax.tree.map(lambda x: x[unscored:], whole)
        return self.objective(prediction, label, policy.head, self.temperature).mean()

    @property
    def _warm_up(self) -> int:
        """Recorded memory came from older weights, so these first steps are not scored."""
        return self.config.sequence_length // 3


class StudentSpec:
    """The student that a config asks for, of teachers with these heads."""

    def __init__(
        self, teachers: Sequence[Head], spaces: HasSpaces, config: SupervisedConfig
    ) -> None:
        self._spaces, self._config = spaces, config
        self._loss_name, self._objective = choose_objective(teachers, config)
        self.head = student_head(teachers, self._objective)
        self.view = View.of(
            spaces.observation_space,
            config.student_obs,
            config.history,
            term_sizes=config.term_sizes,
        )
        self.frame_size = self.view.space(spaces.observation_space).size
        config.sensors.check(self.frame_size)
        flat = config.network or config.memory or config.history > 1
        if flat and config.convolutions:
            raise InputError("convolutions do not go with network, memory or history.")
        self.encoder = EncoderSpec(
            self.view.space(spaces.observation_space), () if flat else config.convolutions
        )
        self._network = self._new_network()

    def new_policy(self, key: Array, normalizer: Normalizer) -> Policy:
        params = self._network.init(key, self.frame_size * self.view.history)
        space, task = self._spaces.observation_space, self._spaces.task
        sensors = self._config.sensors
        return Policy(params, normalizer, self._network, self.head, space, task, self.view, sensors)

    def student(self, policy: Policy, temperature: Array) -> FeedForwardStudent:
        kind = RecurrentStudent if isinstance(policy.network, Recurrent) else FeedForwardStudent
        return kind(policy, self._objective.loss, temperature, self._config)

    def _new_network(self) -> FeedForward | Recurrent:
        config, head = self._config, self.head
        if config.network is not None:
            return config.own_network(self.frame_size * config.history, head)
        log_std: LogStd | None = None
        if head.kind == "gaussian":  # Under NLL a per-state std would excuse the hardest states.
            varies = self._loss_name != "nll" if config.varying_std is None else config.varying_std
            log_std = "layer" if varies else "constant"
        module = self.encoder.module(
            config.hidden, head.space.size, config.activation, spread=log_std
        )
        if config.memory is None:
            return FeedForward(module)
        return Recurrent(module, config.memory, config.memory_size)
