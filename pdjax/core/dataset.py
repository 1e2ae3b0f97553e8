"""Recorded steps, checked once so that whatever reads them can trust them."""

import copy
import math
from collections.abc import Mapping
from typing import Any, Self

import jax
import numpy as np

from pdjax.core import episode_arrays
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

    Arrays of shape `[episode, step, ...]` or `[step, environment, ...]` are laid end to end.

    Args:
        observations: An array, or a dict of them.
        actions: What was done.
        rewards: What each step paid.
        next_observations: Where each action led, before any reset.
        terminations: Whether the task ended there.
        truncations: Whether the episode was cut there, as by a time limit.
        teacher_actions: What to imitate, if `actions` had noise added.
        dones: Whether the episode ended there for either reason, in place of those two flags.
        observation_space, action_space: By default real and unbounded, or for integer actions,
            as many choices as occur.
        task: Where the steps were played.
        eval_task: Where a student is to be measured, if that is elsewhere.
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
        dones: Any = None,
        observation_space: Space | None = None,
        action_space: ActionSpace | None = None,
        task: Task | None = None,
        eval_task: Task | None = None,
    ) -> None:
        given = observations, actions, rewards, next_observations, terminations, truncations
        named = zip((*FIELDS, "dones"), (*given, teacher_actions, dones), strict=True)
        fields = {
            k: _arrays(k, x, observation_space)
            for k, x in named
            if x is not None or k in FIELDS[:2]
        }
        has_episode_axis = episode_arrays.has_episode_axis(fields, action_space)
        count = fields["actions"].shape[: 1 + has_episode_axis]
        for name in filter(fields.__contains__, episode_arrays.FLAGS):
            flags = fields[name].ravel() if has_episode_axis else fields[name]
            _rows(name, flags, Discrete(2), math.prod(count))
        if has_episode_axis:
            fields = episode_arrays.joined(fields)
        fields = episode_arrays.with_both_flags(fields)

        seen = observation_space or _observation_space("observations", fields["observations"])
        done = action_space or _action_space(_numbers("actions", fields["actions"]))
        self.observation_space, self.action_space = seen, done
        self.task, self.eval_task = task, eval_task

        def checked(name: str, space: Space) -> Any:
            rows = len(fields["actions"])
            return _rows(name, fields[name], space, rows) if name in fields else None

        self.observations = checked("observations", seen)
        self.actions = checked("actions", done)
        self.rewards = checked("rewards", Box(()))
        self.next_observations = checked("next_observations", seen)
        self.terminations, self.truncations = fields.get("terminations"), fields.get("truncations")
        self.teacher_actions = checked("teacher_actions", done)

    @property
    def fields(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in FIELDS if getattr(self, name) is not None}

    @property
    def labels(self) -> Any:
        return self.actions if self.teacher_actions is None else self.teacher_actions

    def episodes(self, limit: int | None = None) -> tuple[np.ndarray, np.ndarray]:
        """The returns and lengths of the whole episodes; none, without rewards and both flags.

        With a `limit`, they are what the episodes would have been under that time limit.
        """
        if self.rewards is None or self.terminations is None or self.truncations is None:
            return np.empty(0), np.empty(0, int)
        stops = np.flatnonzero(self.terminations | self.truncations) + 1
        lengths = np.diff(stops, prepend=0)
        starts, lengths = stops - lengths, np.minimum(lengths, limit or len(self))
        earned = np.append(0, np.cumsum(self.rewards, dtype=np.float64))
        return earned[starts + lengths] - earned[starts], lengths

    def for_task(self, env: HasSpaces) -> Self:
        """These steps in the spaces of `env`, which they must fit."""
        try:
            return type(self)(
                **self.fields,
                observation_space=env.observation_space,
                action_space=env.action_space,
                task=self.task or env.task,
                eval_task=self.eval_task,
            )
        except InputError as error:
            raise InputError(f"The dataset does not fit {env}: {error}") from None

    def with_tasks(self, task: Task | None, eval_task: Task | None) -> Self:
        changed = copy.copy(self)
        changed.task, changed.eval_task = task, eval_task
        return changed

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
        return arrays, (self.observation_space, self.action_space, self.task, self.eval_task)

    @classmethod
    def tree_unflatten(cls, described: tuple[Any, ...], arrays: list[Any]) -> Self:
        dataset = object.__new__(cls)  # Tracers cannot be checked.
        dataset.observation_space, dataset.action_space, dataset.task, dataset.eval_task = described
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


def _arrays(name: str, values: Any, space: Space | None) -> Any:
    """Of a dict with a `space`, only the parts that this has."""
    if not isinstance(values, Mapping) or "observations" not in name:
        return _numbers(name, values)
    parts: dict[Any, Any] = dict(space.parts) if isinstance(space, Group) else dict.fromkeys(values)
    return {k: _arrays(f"{name}/{k}", values[k], x) for k, x in parts.items() if k in values}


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
