"""Calling a user's function on a batch, and checking what it answers."""

import contextlib
import dataclasses
import math
import operator
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from pdjax.errors import InputError, TeacherError
from pdjax.policy.heads import Head
from pdjax.policy.networks import Memory
from pdjax.policy.spaces import Box, Discrete, Group, Observation, Space, as_arrays


@dataclasses.dataclass(frozen=True)
class Call:
    """How a function is called, and what it must return."""

    name: str
    observation_space: Space
    head: Head
    batched: bool
    memory: Memory  # Of one episode, at its start.
    one_row: bool = False  # Whether, if it is not batched, it still takes a batch axis.

    @property
    def chooses(self) -> bool:
        """Whether its answers are discrete actions, and not scores."""
        return isinstance(self.head.space, Discrete) and self.head.kind == "deterministic"

    @property
    def width(self) -> int:
        return math.prod(self.head.space.shape) if self.chooses else self.head.input_size

    def __call__(
        self, function: Callable[..., Any], obs: Observation, memory: Memory
    ) -> tuple[np.ndarray, Memory]:
        """For a batch: `[rows, width]` numbers, and the next memory."""
        count = len(jax.tree.leaves(obs)[0])
        if self.batched:
            return self._once(function, obs, memory, (count,))
        batch = (1,) if self.one_row else ()
        rows = (slice(row, row + 1) if self.one_row else row for row in range(count))
        each = [self._once(function, rows_of(obs, x), rows_of(memory, x), batch) for x in rows]
        join: Any = np.concatenate if self.one_row else np.stack
        joined: tuple[np.ndarray, Memory] = jax.tree.map(lambda *xs: join(xs), *each)
        return joined

    def fault(self, found: str) -> TeacherError:
        return TeacherError(f"The teacher {self.name} {found}")

    @contextlib.contextmanager
    def blaming(self) -> Iterator[None]:
        """Around the user's code."""
        try:
            yield
        except (Exception, SystemExit) as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            raised = f"{type(error).__name__}: {error}".removesuffix(": ")
            raise self.fault(f"raised {raised} ({place.filename}, line {place.lineno}).") from error

    def _once(
        self, function: Callable[..., Any], obs: Any, memory: Memory, batch: tuple[int, ...]
    ) -> tuple[np.ndarray, Memory]:
        remembers = bool(jax.tree.leaves(self.memory))
        given = _as_given(obs, self.observation_space)
        with self.blaming():
            answer = (
                function(given, jax.tree.map(np.copy, memory)) if remembers else function(given)
            )
        if remembers:
            if not isinstance(answer, tuple | list) or len(answer) != 2:
                raise self.fault("has memory, so it must return (answer, memory).")
            answer, memory = answer[0], self._next_memory(answer[1], batch)
        return self._numbers(answer, obs, batch), memory

    def _numbers(self, answer: Any, obs: Observation, batch: tuple[int, ...]) -> np.ndarray:
        head, is_pair = self.head, self.head.kind == "gaussian" and isinstance(answer, tuple | list)
        parts = [self._array(x) for x in (answer if is_pair and len(answer) == 2 else [answer])]
        if len(parts) == 2 and parts[1].size in (1, head.space.size) != parts[0].size:
            std = np.resize(parts[1], head.space.size)  # One for all states.
            parts[1] = np.resize(std, parts[0].shape)
        size = math.prod(batch) * self.width // len(parts)
        if any(x.size != size or (batch > (1,) and x.shape[:1] != batch) for x in parts):
            raise self.fault(self._wrong_shape(parts, batch))
        numbers = np.concatenate([x.reshape(*batch, -1) for x in parts], -1).astype(np.float32)
        sound = np.isfinite(numbers)
        if not self.chooses:  # An illegal action's score, or the log of a zero std.
            first = 0 if isinstance(head.space, Discrete) else head.space.size
            sound[..., first:] |= np.isneginf(numbers[..., first:])
        elif sound.all():
            assert isinstance(head.space, Discrete)
            choices = numbers - head.space.start
            sound = (choices >= 0) & (choices < np.ravel(head.space.count)) & (choices % 1 == 0)
        if not sound.all():
            place = tuple(np.argwhere(~sound)[0])
            with np.printoptions(precision=4, threshold=12, linewidth=10_000):
                seen = rows_of(obs, place[0]) if batch else obs
                value = "NaN" if np.isnan(numbers[place]) else f"{numbers[place]:g}"
                raise self.fault(
                    f"gave {value} for the observation {seen}. The task takes {head.space} actions."
                )
        return numbers

    def _wrong_shape(self, parts: list[np.ndarray], batch: tuple[int, ...]) -> str:
        shapes, space = " and ".join(str(x.shape) for x in parts), self.head.space
        given = f"a batch of {batch[0]}" if batch else "one observation"
        found = f"returned the shape {shapes} for {given}, but "
        if self.head.kind != "deterministic":
            return f"{found}{self.head.kind} over {space} actions needs {self.width} numbers each."
        found += f"the task takes {space} actions, which need the shape {batch + space.shape}."
        if self.chooses and parts[0].size == math.prod(batch) * space.size:
            found += ' If these are scores, use pdjax.from_python with offers="logits".'
        return found

    def _next_memory(self, memory: Memory, batch: tuple[int, ...]) -> Memory:
        def like(first: np.ndarray, later: Any) -> np.ndarray:
            array = self._array(later)
            if array.shape != batch + first.shape:
                raise self.fault(
                    f"returned memory of the shape {array.shape}, not {batch + first.shape}."
                )
            if array.dtype.kind == "f" != first.dtype.kind and (array % 1).any():
                raise self.fault("put fractions in a memory of whole numbers. Start it as floats.")
            return array.astype(first.dtype)

        try:
            return jax.tree.map(like, self.memory, memory)
        except TeacherError:
            raise
        except ValueError:
            raise self.fault("returned memory with other parts than it was given.") from None

    def _array(self, value: Any) -> np.ndarray:
        try:
            return np.array(as_arrays(value, Box(())))
        except (InputError, TypeError, ValueError):
            found = "None" if value is None else f"a {type(value).__name__}"
            raise self.fault(f"returned {found}, where an array of numbers was expected.") from None


def rows_of(tree: Any, rows: Any) -> Any:
    return jax.tree.map(operator.itemgetter(rows), tree)


def _as_given(obs: Observation, space: Space) -> Observation:
    """A copy, as the environment has it: pdjax holds a tuple as a dict by position."""
    if not isinstance(space, Group):
        return obs.copy()
    parts = {key: _as_given(obs[key], part) for key, part in space.parts}
    return tuple(parts.values()) if list(parts) == list(range(len(parts))) else parts
