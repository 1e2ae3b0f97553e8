"""How a Stable-Baselines3 agent lays out what it reads, against how a policy does."""

from typing import NamedTuple

import numpy as np

from pdjax.errors import InputError
from pdjax.policy.spaces import Box, Discrete, Group, Image, Space


class Part(NamedTuple):
    key: str | None  # None unless the observation is a dict.
    space: Box | Discrete  # Of one frame.
    pixels: bool  # Whether it holds bytes that the agent divides by 255.
    places: np.ndarray  # For each value as the agent has it, where that lies in the flat frames.


class Inputs(NamedTuple):
    space: Space  # Of one frame.
    frames: int
    parts: list[Part]  # In the agent's order.


def lay_out(
    stacked: dict[str | None, Box | Discrete],
    images: set[str | None],
    pixels: set[str | None],
    frames: int,
) -> Inputs:
    """The agent has its `images` channels first, and frames along that axis, or else the last."""
    # Stable-Baselines3 never turns a cube, and its shape would not show which way one came.
    images = {key for key in images if len(set(stacked[key].shape)) > 1}
    single = {key: _one_frame(part, key in images, frames) for key, part in stacked.items()}
    space = single[None] if None in single else Group.of(dict(single))
    flat, offset, places = np.arange(frames * space.size).reshape(frames, -1), 0, {}
    for key, part in space.parts if isinstance(space, Group) else [(None, space)]:
        own, offset = flat[:, offset : offset + part.size], offset + part.size
        if isinstance(part, Box) and part.shape:
            own = np.concatenate(own.reshape(frames, *part.shape), axis=-1)
        places[key] = np.moveaxis(own, -1, 0) if key in images else own
    return Inputs(space, frames, [Part(k, x, k in pixels, places[k]) for k, x in single.items()])


def _one_frame(space: Box | Discrete, is_image: bool, frames: int) -> Box | Discrete:
    if isinstance(space, Discrete) and frames == 1:
        return space
    shape = (*space.shape[1:], space.shape[0]) if is_image else space.shape
    if frames > 1:
        if isinstance(space, Discrete) or not shape or shape[-1] % frames:
            raise InputError(f"its observations of shape {space.shape} are not {frames} frames.")
        shape = (*shape[:-1], shape[-1] // frames)
    return Image(shape) if is_image else Box(shape)
