"""The file that `VecNormalize.save()` writes, and the normaliser that it stands for."""

import dataclasses
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np

from pdjax.errors import InputError, for_interface, option
from pdjax.formats.archives import MAX_MEMBER_BYTES
from pdjax.formats.files import PathLike, read_input
from pdjax.formats.sb3.archive import Parts, parts_of
from pdjax.formats.sb3.inputs import Inputs, Part
from pdjax.formats.torch import pickles
from pdjax.policy.normalizer import Normalizer
from pdjax.policy.spaces import Image

Choice = PathLike | Literal[False] | None  # A file; none, on the user's word; or find out.
USUAL_GAMMA = 0.99  # VecNormalize's own, unless it is given the agent's.
_LEAST_VARIANCE = 1e-76  # Any less gives a scale beyond float32.


def advice() -> str:
    named = for_interface("load it with normalizer=FILE", "pass --normalizer FILE")
    return (
        f"To name the file that VecNormalize.save() wrote for it, {named}. If its observations "
        f"were not normalised, use {for_interface('normalizer=False', '--normalizer none')}."
    )


@dataclasses.dataclass(frozen=True)
class Statistics:
    path: Path
    moments: dict[str | None, tuple[np.ndarray, np.ndarray]]  # Mean and std, of normalised parts.
    limit: float
    last_raw: Parts  # The observation that came through last.
    count: float | None  # Of observations, if any part is normalised.
    is_frozen: bool
    gamma: float

    @classmethod
    def read(cls, path: Path) -> Self:
        data = read_input(path, MAX_MEMBER_BYTES)
        try:
            state = pickles.loads(data).state
            records = state["obs_rms"] if state["norm_obs"] else {}
            records = records if isinstance(records, dict) else {None: records}
            epsilon, limit = (pickles.to_array(state[x]).item() for x in ("epsilon", "clip_obs"))
            stored = {
                key: [pickles.to_array(record.state[x]).astype(float) for x in ("mean", "var")]
                for key, record in records.items()
            }
            counts = [pickles.to_array(x.state["count"]).item() for x in records.values()]
            gamma = pickles.to_array(state.get("gamma", USUAL_GAMMA)).item()
            last_raw = parts_of(state.get("old_obs"))
        except Exception as error:
            raise InputError(
                f"{path} is not a whole VecNormalize file ({error}). {advice()}"
            ) from None
        for mean, variance in stored.values():
            if not (
                mean.shape == variance.shape
                and np.all(np.abs([mean, variance]) <= np.finfo(np.float32).max)
                and np.all(variance + epsilon > _LEAST_VARIANCE)
                and limit > 0
            ):
                raise InputError(f"{path} holds NaN or impossible statistics. {advice()}")
        moments = {key: (mean, np.sqrt(x + epsilon)) for key, (mean, x) in stored.items()}
        count, is_frozen = max(counts, default=None), not state.get("training")
        return cls(path, moments, limit, last_raw, count, is_frozen, gamma)

    def normalized(self, raw: Parts) -> Parts:
        """What VecNormalize gives for a batch; nothing, if that has other shapes."""
        seen = dict(raw)
        for key, (mean, std) in self.moments.items():
            if key not in raw or raw[key].shape[1:] != mean.shape:
                return {}
            seen[key] = np.clip((raw[key] - mean[None]) / std[None], -self.limit, self.limit)
        return seen

    def normalizer(self, inputs: Inputs) -> Normalizer | None:
        """None if only rewards were normalised."""
        sizes = {part.key: (part.space.size, part.places.size) for part in inputs.parts}
        # An agent need not read every part of a dict.
        moments = {key: x for key, x in self.moments.items() if key in sizes} or self.moments
        for key, (mean, _) in moments.items():
            if mean.size not in sizes.get(key, ()):
                reads = sizes[key][-1] if key in sizes else inputs.space
                raise InputError(
                    f"{self.path} has statistics for {mean.size} inputs"
                    f"{'' if key is None else f' in {key}'}, but the agent reads {reads}. It "
                    "belongs to another agent, or frames were stacked (say how many with "
                    f"{option('frame_stack')}). {advice()}"
                )
        return _assembled(inputs, moments, self.limit) if moments else None


def pixel_scaling(inputs: Inputs) -> Normalizer | None:
    """What is left of a normaliser without statistics."""
    return _assembled(inputs, {}, np.inf) if any(part.pixels for part in inputs.parts) else None


def _assembled(inputs: Inputs, moments: dict[str | None, Any], limit: float) -> Normalizer:
    """From each normalised part's mean and std, which are of one frame or of all of them."""
    size, largest = inputs.space.size, np.finfo(np.float32).max
    mean, std, limits = np.tile([[0.0], [1.0], [largest]], inputs.frames * size)
    for part in inputs.parts:
        if part.key in moments:
            mean[part.places], std[part.places] = (_like(part, x) for x in moments[part.key])
            limits[part.places] = min(limit, largest)
        elif part.pixels:
            std[part.places] = 255
    whole = inputs.frames > 1 and any(
        moments[part.key][0].size > part.space.size for part in inputs.parts if part.key in moments
    )
    mean, std, limits = (x.reshape(-1, size) if whole else x[:size] for x in (mean, std, limits))
    return Normalizer.from_float64(mean, std, limits if np.ptp(limits) else limits.max())


def _like(part: Part, values: np.ndarray) -> np.ndarray:
    """Statistics as the agent has the part: an image's channels first, and every frame."""
    shape, repeats = part.places.shape, part.places.size // values.size
    if not isinstance(part.space, Image):
        return np.tile(values.reshape(*shape[:-1], -1), repeats)
    channels_first = values if values.shape[1:] == shape[1:] else np.moveaxis(values, -1, 0)
    return np.tile(channels_first, (repeats, 1, 1))
