"""What each library's reader finds in a checkpoint: the actor, in terms that they all share."""

import dataclasses
import math
from typing import Any, NamedTuple

import numpy as np

from pdjax.errors import InputError
from pdjax.formats.checkpoints.settings import Settings
from pdjax.formats.checks import require_finite
from pdjax.formats.torch import pickles
from pdjax.formats.torch.layers import PASS_IT_LIVE, Chain, Weights, input_size
from pdjax.formats.torch.state_dict import TorchFile, is_mapping
from pdjax.policy.heads import Bounding, Head
from pdjax.policy.spaces import Box


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    file: TorchFile

    def names(self, part: str | None = None) -> list[str]:
        """Of the file's parts, or of the entries in one. They are not yet read."""
        state = self._state(part)
        return [_uncompiled(str(x)) for x in pickles.to_dict(state)] if is_mapping(state) else []

    def weights(self, part: str | None) -> Weights:
        """The state dict under that name; or for None, the whole file."""
        arrays = self.file.arrays(self._state(part), lambda name: True)
        require_finite(arrays)
        return {_uncompiled(name): array for name, array in arrays.items()}

    def _state(self, part: str | None) -> Any:
        saved = self.file.saved
        return saved if part is None else is_mapping(saved) and pickles.to_dict(saved).get(part)


def _uncompiled(name: str) -> str:
    return name.replace("_orig_mod.", "")  # torch.compile's wrapper adds it.


class Statistics(NamedTuple):
    """`clip((x - mean) / std, -limit, limit)`"""

    mean: np.ndarray
    std: np.ndarray
    limit: float = math.inf


@dataclasses.dataclass(frozen=True)
class Actor:
    chain: Chain
    head: Head
    statistics: Statistics | None
    settings: Settings
    # What the real outputs may mean once the task's bounds are known, the likeliest first. With
    # none, the head's own bounds hold.
    boundings: tuple[Bounding, ...] = ("clip",)
    observation_limit: float = math.inf  # Raw observations are clipped to it first.
    groups: tuple[str, ...] = ()  # The parts of a dict observation that it reads, in order.
    needs_bounding: bool = False  # None of `boundings` is likely enough to go on with.

    @property
    def inputs(self) -> int:
        return input_size(self.chain.layers[0])


def real_head(chain: Chain, limit: float = math.inf, bounding: Bounding = "clip") -> Head:
    shape = chain.output.bias.shape
    space = Box(shape) if math.isinf(limit) else Box.between(-limit, limit, shape)
    return Head(space, "gaussian" if chain.spread else "deterministic", bounding)


def take_moments(weights: Weights, prefix: str, *names: str) -> list[np.ndarray] | None:
    """The first two of a normaliser's arrays, flat, if it has any. All of `names` are taken."""
    found = [weights.pop(prefix + name, None) for name in names]
    if found[0] is None:
        return None
    if found[1] is None or found[0].shape != found[1].shape or np.any(found[1] < 0):
        raise InputError(f"its normaliser is not the library's own. {PASS_IT_LIVE}")
    return [x.astype(float).ravel() for x in (found[0], found[1])]


def require_normalizer(settings: Settings, name: str, statistics: Statistics | None) -> None:
    if settings.get(name) is True and statistics is None:
        settings.require_same(name, True, "no normaliser")
