"""What of an observation a policy reads, and how many frames of it."""

import dataclasses
import numbers
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from pdjax.errors import InputError, option, require_between, require_choice, require_count
from pdjax.policy.spaces import Box, Group, Space

MAX_FRAMES = 1024


@dataclasses.dataclass(frozen=True)
class View:
    """Gathers, and never masks, so a NaN in a hidden input does no harm."""

    selection: tuple[int | str, ...] | None = None  # Flat indices of an array, or keys of a dict.
    history: int = 1  # Frames, the current one included, oldest first.
    padding: str = "first"  # Before an episode: "first" (frame), "zeros" or (normaliser's) "mean".
    # If given, they add up to a frame, and the network reads all the frames of each term in turn.
    term_sizes: tuple[int, ...] = ()

    @classmethod
    def of(
        cls,
        space: Space,
        selection: Any,
        history: int,
        padding: str = "first",
        term_sizes: Any = (),
    ) -> "View":
        """A checked view of `space`. Negative indices count from the end."""
        view, name = cls._selecting(space, selection, history, padding), option("term_sizes")
        if np.ndim(term_sizes) != 1:
            raise InputError(f"{name} must be a list of whole numbers, not {term_sizes!r}.")
        if not len(term_sizes):
            return view
        for size in term_sizes:
            require_count("term_sizes", size)
        if history == 1:
            raise InputError(
                f"{name} lays out several frames. Say how many with {option('history')}."
            )
        if (total := sum(term_sizes)) != (size := view.space(space).size):
            raise InputError(
                f"{name} adds up to {total}, but each of the {history} frames has {size} numbers. "
                "Give the size of each term in one frame."
            )
        return dataclasses.replace(view, term_sizes=tuple(map(int, term_sizes)))

    @classmethod
    def _selecting(cls, space: Space, selection: Any, history: int, padding: str) -> "View":
        require_count("history", history, most=MAX_FRAMES)
        require_choice("padding", padding, ("first", "zeros", "mean"))
        if selection is None:
            return cls(None, int(history), padding)
        chosen = selection if isinstance(selection, tuple | list) else (selection,)
        name = option("student_obs")
        if isinstance(space, Group):
            keys = {str(key): key for key, _ in space.parts}
            valid = f"Choose from: {', '.join(keys)}."
            for key in chosen:
                require_choice(f"key in {name}:", str(key), keys)
            chosen = sorted(keys[str(key)] for key in chosen)
        elif isinstance(space, Box):
            valid = f"Choose indices from 0 to {space.size - 1}."
            for index in chosen:
                whole = isinstance(index, numbers.Integral) and not isinstance(index, bool)
                if not whole or not -space.size <= index < space.size:
                    raise InputError(f"{name} has {index!r}, which is no index here. {valid}")
            chosen = [int(index) % space.size for index in chosen]
        else:
            raise InputError(f"{space} observations have no parts. Leave {name} out.")
        if not chosen or len(set(chosen)) < len(chosen):
            raise InputError(f"{name} {'repeats an entry' if chosen else 'is empty'}. {valid}")
        return cls(tuple(chosen), int(history), padding)

    def space(self, whole: Space) -> Space:
        """Of one frame."""
        if self.selection is None:
            return whole
        if isinstance(whole, Group):
            return Group(tuple(part for part in whole.parts if part[0] in self.selection))
        return Box((len(self.selection),))

    def indices(self, whole: Space) -> np.ndarray:
        """Where a frame lies in the flattened observation."""
        if self.selection is None:
            return np.arange(whole.size)
        if not isinstance(whole, Group):
            return np.array(self.selection)
        read = [key in self.selection for key, _ in whole.parts]
        return np.flatnonzero(np.repeat(read, [part.size for _, part in whole.parts]))

    def stack_order(self, size: int) -> np.ndarray:
        """For each of the network's inputs, its place among frames of `size` end to end."""
        places = np.arange(self.history * size).reshape(self.history, size)
        terms = np.split(places, np.cumsum(self.term_sizes[:-1], dtype=int), axis=1)
        return np.concatenate([term.ravel() for term in terms])

    def laid_out(self, frames: Array) -> Array:
        """`[..., frames, size]` as the one vector that the network reads."""
        flat = frames.reshape(*frames.shape[:-2], -1)
        return flat[..., self.stack_order(frames.shape[-1])] if self.term_sizes else flat

    def frame(self, whole: Space, flat: Array) -> Array:
        return flat if self.selection is None else flat[..., self.indices(whole)]


def stack_memory_size(frames: int, size: int) -> int:
    """The earlier frames, then a flag that is 1 once an episode has begun."""
    return (frames - 1) * size + 1 if frames > 1 else 0


def stack_frames(frame: Array, memory: Array, padding: Any = None) -> tuple[Array, Array]:
    """`[..., frames, size]`, and the next memory. `padding`, or the first frame, is the past."""
    if not memory.shape[-1]:
        return frame[..., None, :], memory
    batch, current = frame.shape[:-1], frame[..., None, :]
    past = current if padding is None else jnp.broadcast_to(padding, current.shape)
    earlier = memory[..., :-1].reshape(*batch, -1, frame.shape[-1])
    frames = jnp.concatenate([jnp.where(memory[..., -1:, None] != 0, earlier, past), current], -2)
    kept = frames[..., 1:, :].reshape(*batch, -1)
    return frames, jnp.concatenate([kept, jnp.ones_like(memory[..., -1:])], -1)


@dataclasses.dataclass(frozen=True)
class Sensors:
    """Flaws of the real sensors. Simulations add them to what the policy reads; exports do not."""

    noise: tuple[float, ...] = ()  # The std of Gaussian noise: one for all inputs, or one each.
    delay: int = 0  # Steps.

    @property
    def perfect(self) -> bool:
        return not (any(self.noise) or self.delay)

    def check(self, inputs: int) -> None:
        require_count("observation_delay", self.delay, 0, MAX_FRAMES)
        for std in self.noise:
            require_between("observation_noise", std)
        if len(self.noise) not in (0, 1, inputs):
            raise InputError(
                f"{option('observation_noise')} has {len(self.noise)} entries. Give one, or one "
                f"for each of the student's {inputs} inputs."
            )
