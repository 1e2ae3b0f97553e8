"""A file that reads a stack of frames, as a policy that takes single frames and stacks them."""

import dataclasses
from collections.abc import Sequence
from typing import Literal

import jax.numpy as jnp
import numpy as np

from pdjax.errors import InputError, option, require_choice, require_count
from pdjax.policy.normalizer import Normalizer
from pdjax.policy.policy import Policy
from pdjax.policy.spaces import Box
from pdjax.policy.view import MAX_FRAMES, View

Layout = Literal["frame", "term"]
Padding = Literal["first", "zeros"]


@dataclasses.dataclass(frozen=True)
class History:
    """What the user says about the stack."""

    frames: int | None = None
    layout: Layout | None = None
    term_sizes: Sequence[int] | None = None
    padding: Padding = "first"

    def __post_init__(self) -> None:
        require_choice(option("history_padding"), self.padding, ("first", "zeros"))
        if self.layout is not None:
            require_choice(option("history_layout"), self.layout, ("frame", "term"))
        if self.layout is not None and (self.layout == "term") != (self.term_sizes is not None):
            raise InputError(
                f"{option('history_layout', 'term')} and {option('term_sizes')} go together. Give "
                "the size of each term in one frame, or neither."
            )
        if self.is_laid_out:
            require_count("frame_stack", self.frames, most=MAX_FRAMES)

    @property
    def is_laid_out(self) -> bool:
        return self.layout is not None or self.term_sizes is not None


def from_single_frames(policy: Policy, history: History) -> Policy:
    frames, space = history.frames, policy.observation_space
    if frames in (None, 1):
        return policy
    require_count("frame_stack", frames, most=MAX_FRAMES)
    assert frames is not None
    if not history.is_laid_out:
        raise InputError(
            f"it does not record how its {frames} frames are laid out. If whole frames follow one "
            f"another, add {option('history_layout', 'frame')}. If each term's frames are "
            "together, as in Isaac Lab and mjlab, give the size of each term in one frame, as in "
            f"{option('term_sizes', (3, 3, 12))}."
        )
    if not isinstance(space, Box) or space.size % frames or policy.view != View():
        raise InputError(f"it reads {space}, which is not {frames} frames in one array.")
    frame = Box((space.size // frames,))
    terms = () if history.term_sizes is None else history.term_sizes
    view = View.of(frame, None, frames, history.padding, terms)
    normalizer = policy.normalizer
    if normalizer is not None:  # A policy normalises its frames before it lays them out.
        places = np.argsort(view.stack_order(frame.size)).reshape(frames, -1)
        normalizer = Normalizer(*(jnp.asarray(x)[places] if np.ndim(x) else x for x in normalizer))
    reading = dataclasses.replace(policy.reading, is_open=True)
    return policy.replace(
        observation_space=frame, view=view, normalizer=normalizer, reading=reading, task=None
    )
