"""A teacher only labels: from a batch of observations to what it would do there."""

import abc
from collections.abc import Sequence
from typing import ClassVar

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from pdjax.core.python.policy import only_for, python_policies
from pdjax.envs.callbacks import Guard
from pdjax.envs.masks import select
from pdjax.policy.heads import Head, Prediction
from pdjax.policy.networks import Memory
from pdjax.policy.policy import Policy
from pdjax.policy.spaces import Box, Observation


class Teacher(struct.PyTreeNode, abc.ABC):
    """A pytree, so that its weights are arguments of compiled code."""

    on_the_host: ClassVar[bool] = False  # Whether `label` is a callback.

    @property
    @abc.abstractmethod
    def heads(self) -> tuple[Head, ...]:
        """What its labels offer: one head, or one for each member of a pool."""

    def initial_memory(self, count: int) -> Memory:
        return ()

    @property
    def has_memory(self) -> bool:
        return bool(jax.tree.leaves(self.initial_memory(2)))

    def only_for(self, rows: Array) -> "Teacher":
        """Say which rows of its next batch matter. The labels of others are then undefined."""
        return self

    def guard_with(self, guard: Guard | None) -> None:
        """Have its host code run under this guard."""

    @abc.abstractmethod
    def label(self, key: Array, obs: Observation, memory: Memory) -> tuple[Prediction, Memory]:
        """`obs` is a batch as the environment gave it, with its own structure and dtypes."""


class PolicyTeacher(Teacher):
    """One policy, or a pool in which environment `i` belongs to policy `i % len(policies)`.

    A single environment draws an owner for each episode, which is then the last of its memory.
    """

    policies: tuple[Policy, ...]

    @property
    def heads(self) -> tuple[Head, ...]:
        return tuple(policy.head for policy in self.policies)

    @property
    def on_the_host(self) -> bool:  # type: ignore[override]
        return bool(python_policies(self.policies))

    def only_for(self, rows: Array) -> Teacher:
        return PolicyTeacher(tuple(only_for(policy, rows) for policy in self.policies))

    def guard_with(self, guard: Guard | None) -> None:
        for policy in python_policies(self.policies):
            policy.guard_with(guard)

    def initial_memory(self, count: int) -> Memory:
        own = tuple(policy.initial_memory((count,)) for policy in self.policies)
        return (*own, jnp.full(1, -1, jnp.int32)) if count == 1 < len(own) else own

    def label(self, key: Array, obs: Observation, memory: Memory) -> tuple[Prediction, Memory]:
        count = len(self.policies)
        memory, drawn = memory[:count], memory[count:]
        drawn = [
            jnp.where(x < 0, jax.random.randint(key, (1,), 0, count, x.dtype), x) for x in drawn
        ]
        owners = drawn[0] if drawn else jnp.arange(len(jax.tree.leaves(obs)[0])) % count
        answers = [
            only_for(policy, owners == index).forward(obs, own)
            for index, (policy, own) in enumerate(zip(self.policies, memory, strict=True))
        ]
        labels, *others = (as_label(self.heads[0], prediction) for prediction, _ in answers)
        for index, other in enumerate(others, 1):
            labels = select(owners == index, other, labels)
        return labels, (*(own for _, own in answers), *drawn)


TeacherLike = Teacher | Policy | Sequence[Policy]


def as_teacher(source: TeacherLike) -> Teacher:
    if isinstance(source, Teacher):
        return source
    return PolicyTeacher((source,) if isinstance(source, Policy) else tuple(source))


def as_label(head: Head, prediction: Prediction) -> Prediction:
    """A deterministic real action is a Gaussian of no width."""
    if isinstance(head.space, Box) and prediction.log_std is None:
        return prediction._replace(log_std=jnp.full_like(prediction.location, -jnp.inf))
    return prediction
