"""Recorded steps, checked once so that whatever reads them can trust them."""

from collections.abc import Mapping
from typing import Any, Self

import jax
import numpy as np

from pdjax.errors import InputError
from pdjax.policy.spaces import ActionSpace, Box, Discrete, Group, Observation, Space
from pdjax.policy.task import Task
from pdjax.policy.wrap import HasSpaces

FIELDS = (
    "observations",
    "actions",
    "rewards",
    "next_observations",
    "terminations",
    "truncations",
    "teacher_actions",
)
_MOST_CHOICES = 65_536


@jax.tree_util.register_pytree_node_class
class Dataset:
    """One row for each step, in the order played. Only the first two fields are required.

    Args:
        observations: An array, or a dict of them.
        actions: What was done.
        rewards: What each step paid.
        next_observations: Where each action led, before any reset.
        terminations: Whether the task ended there.
        truncations: Whether the episode was cut there, as by a time limit.
        teacher_actions: What to imitate, if `actions` had noise added.
        observation_space, action_space: By default real and unbounded, or for integer actions,
            as many choices as occur.
        task: Where the steps were played.
    """

    def __init__(
        self,
        observations: Observation,
        actions: Any,
        rewards: Any = None,
        next_observations: Observation = None,
        terminations: Any = None,
        truncations: Any = None,
        teacher_actions: Any = None,
        *,
        observation_space: Space | None = None,
        action_space: ActionSpace | None = None,
        task: Task | None = None,
    ) -> None:
        actions = _numbers("actions", actions)
        seen = observation_space or _observation_space("observations", observations)
        done = action_space or _action_space(actions)
        self.observation_space, self.action_space, self.task = seen, done, task

        def checked(name: str, values: Any, space: Space, optional: bool = True) -> Any:
            return None if optional and values is None else _rows(name, values, space, len(actions))

        self.observations = checked("observations", observations, seen, optional=False)
        self.actions = checked("actions", actions, done)
        self.rewards = checked("rewards", rewards, Box(()))
        self.next_observations = checked("next_observations", next_observations, seen)
        self.terminations, self.truncations = (
            None if flags is None else checked(name, flags, Discrete(2)).astype(bool)
            for name, flags in (("terminations", terminations), ("truncations", truncations))
        )
        self.teacher_actions = checked("teacher_actions", teacher_actions, done)

    @property
    def fields(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in FIELDS if getattr(self, name) is not None}

    @property
    def labels(self) -> Any:
        return self.actions if self.teacher_actions is None else self.teacher_actions

    def episodes(self) -> tuple[np.ndarray, np.ndarray]:
        """The returns and lengths of the whole episodes; none, without rewards and both flags."""
        if self.rewards is None or self.terminations is None or self.truncations is None:
            return np.empty(0), np.empty(0, int)
        ends = np.flatnonzero(self.terminations | self.truncations)
        earned = np.cumsum(self.rewards, dtype=np.float64)[ends]
        return np.diff(earned, prepend=0), np.diff(ends, prepend=-1)

    def for_task(self, env: HasSpaces) -> Self:
        """These steps in the spaces of `env`, which they must fit."""
        spaces = {"observation_space": env.observation_space, "action_space": env.action_space}
        try:
            return type(self)(**self.fields, **spaces, task=self.task or env.task)  # type: ignore[arg-type]
        except InputError as error:
            raise InputError(f"The dataset does not fit {env}: {error}") from None

    def flat(self) -> tuple[np.ndarray, np.ndarray]:
        """Observations and actions, as rows of floats."""
        inputs = np.asarray(self.observation_space.flatten(self.observations))
        return inputs, np.asarray(self.actions, np.float32).reshape(len(self), -1)

    def take(self, rows: np.ndarray | slice) -> Self:
        taken: Self = jax.tree.map(lambda values: values[rows], self)
        return taken

    def __len__(self) -> int:
        return len(self.actions)

    def __repr__(self) -> str:
        spaces = f"{self.observation_space} -> {self.action_space}"
        return f"Dataset({len(self):,} steps, {spaces}" + (
            f", from {self.task})" if self.task else ")"
        )

    def tree_flatten(self) -> tuple[list[Any], tuple[Any, ...]]:
        arrays = [getattr(self, name) for name in FIELDS]
        return arrays, (self.observation_space, self.action_space, self.task)

    @classmethod
    def tree_unflatten(cls, described: tuple[Any, ...], arrays: list[Any]) -> Self:
        dataset = object.__new__(cls)  # Tracers cannot be checked.
        dataset.observation_space, dataset.action_space, dataset.task = described
        vars(dataset).update(zip(FIELDS, arrays, strict=True))
        return dataset


def _numbers(name: str, values: Any) -> np.ndarray:
    try:
        array = np.asarray(values)
    except ValueError:
        raise InputError(f"{name} has rows of unequal lengths.") from None
    if array.dtype.kind not in "biuf" or not array.ndim or not array.size:
        raise InputError(f"{name} must be an array of numbers with a row for each step.")
    return array


def _observation_space(name: str, values: Any) -> Space:
    if isinstance(values, Mapping) and values:
        return Group.of({k: _observation_space(f"{name}/{k}", x) for k, x in values.items()})
    return Box(_numbers(name, values).shape[1:])


def _action_space(actions: np.ndarray) -> ActionSpace:
    if actions.dtype.kind == "f":
        return Box(actions.shape[1:])
    actions = actions.reshape(len(actions), -1)
    start = min(int(actions.min()), 0)
    counts = tuple(int(most) + 1 - start for most in actions.max(0))
    if sum(counts) > _MOST_CHOICES:
        raise InputError(
            f"actions holds integers, which would be over {_MOST_CHOICES:,} choices. "
            "If they are real actions, store them as floats."
        )
    return Discrete(counts if len(counts) > 1 else counts[0], start)


def _rows(name: str, values: Any, space: Space, count: int) -> Any:
    if isinstance(space, Group):
        for key, _ in space.parts:
            if not isinstance(values, Mapping) or key not in values:
                raise InputError(f"{name}/{key} is missing.")
        return {key: _rows(f"{name}/{key}", values[key], part, count) for key, part in space.parts}
    array = _numbers(name, values)
    if len(array) != count:
        raise InputError(f"{name} has {len(array):,} rows, but actions has {count:,}.")
    if [n for n in array.shape[1:] if n != 1] != [n for n in space.shape if n != 1]:
        raise InputError(f"{name} has rows of shape {array.shape[1:]}, not {space.shape}.")
    array = array.reshape(count, *space.shape)
    if array.dtype != np.uint8:  # Pixels stay small.
        with np.errstate(over="ignore"):
            array = array.astype(np.float32, copy=False)
    _require(np.isfinite(array), name, "NaN or infinity")
    if isinstance(space, Box):
        return array
    index = array - np.float32(space.start)
    _require((index % 1 == 0) & (index >= 0) & (index < space.count), name, f"no choice of {space}")
    return array.astype(np.int32)


def _require(good: np.ndarray, name: str, fault: str) -> None:
    if not good.all():
        row = np.unravel_index(good.argmin(), good.shape)[0]
        raise InputError(f"{name} holds {fault} in row {row:,}. Mend or remove that step.")
