"""Whether a Stable-Baselines3 agent was trained behind VecNormalize, and with what statistics.

The zip does not hold the statistics, and an agent run without them fails silently.
"""

import re
from pathlib import Path
from typing import Any, Literal

import numpy as np

from pdjax.errors import InputError
from pdjax.formats.archives import MAX_MEMBER_BYTES
from pdjax.formats.files import PathLike, read_input
from pdjax.formats.sb3.archive import Agent
from pdjax.formats.sb3.folder import Folder
from pdjax.formats.sb3.inputs import Inputs, Part
from pdjax.formats.torch import pickles
from pdjax.policy.normalizer import Normalizer
from pdjax.policy.spaces import Box, Discrete, Image

Choice = PathLike | Literal[False] | None  # A file; none, on the user's word; or find out.
Found = tuple[Normalizer | None, Any]
_LEAST_VARIANCE = 1e-76  # Any less gives a scale beyond float32.
_FIX = (
    "Pass normalizer= (--normalizer) the file that VecNormalize.save() wrote, or False "
    "(--normalizer none) if its observations were not normalised."
)


def find(agent: Agent, folder: Folder, given: Choice, inputs: Inputs) -> Found:
    """VecNormalize's statistics and the scaling of any pixels; and the file that was used."""
    found, file = _from_files(agent, folder, given, inputs)
    if found is None and any(part.pixels for part in inputs.parts):
        return _assembled(inputs, {}, np.inf), None
    return found, None if found is None else str(file)


def _from_files(agent: Agent, folder: Folder, given: Choice, inputs: Inputs) -> Found:
    if given is False:
        return None, None
    if given is not None:
        return read(Path(given).expanduser(), inputs), given
    needed = _configured(folder.config) if folder.config else None
    if needed is None:
        needed = False if isinstance(inputs.space, Discrete) else _left_traces(agent)
    if needed is False:
        return None, None

    files = folder.normalizers
    if folder.normalizer_is_unclear:
        names = ", ".join(map(str, files))
        raise InputError(f"it is unclear which, if any, of {names} is its own. {_FIX}")
    if not files:
        if needed:
            raise InputError(
                "it was trained with VecNormalize, and there is no vecnormalize.pkl beside it. "
                + _FIX
            )
        return None, None
    normalizer = read(files[0], inputs)
    plain = type(inputs.space) is Box and inputs.frames == 1
    if not needed and normalizer and plain and not _explains_last_step(agent, normalizer):
        raise InputError(f"it is unclear whether {files[0]} belongs to it. {_FIX}")
    return normalizer, files[0]


def _configured(config: dict[str, Any]) -> bool | None:
    """The zoo's `normalize` is a bool, a dict, or Python source for a dict."""
    setting = config.get("normalize")
    if isinstance(setting, dict):
        return bool(setting.get("norm_obs", True))
    if isinstance(setting, str):
        return not re.search(r"norm_obs['\"]?\s*[=:]\s*False|^False$", setting)
    return True if setting else None


def _left_traces(agent: Agent) -> bool | None:
    """What the agent's last observations show; None if they do not settle it."""
    if agent.value("_last_original_obs") is None:
        return None if agent.value("_last_obs") is None else False
    if "buffer_size" not in agent.data:  # On-policy agents keep a raw copy only when normalising.
        return True
    last = agent.value("_last_obs"), agent.value("_last_original_obs")
    for key, space in agent.observed_spaces().items() if last[0] is not None else ():
        seen, raw = (pickles.to_array(x if key is None else pickles.to_dict(x)[key]) for x in last)
        if isinstance(space, Box) and (seen.size != raw.size or _cannot_be_raw(seen, raw, space)):
            return True
    return None


def _cannot_be_raw(seen: np.ndarray, raw: np.ndarray, space: Box) -> bool:
    """Off-policy agents always keep a raw copy, so look for what normalising would have broken."""
    low, high = space.bounds
    unit = (low == -1) & (high == 1)
    seen, raw = (obs.reshape(-1, space.size) for obs in (seen, raw))

    def in_range(obs: np.ndarray) -> bool:
        return bool(np.all((obs >= low - 1e-5) & (obs <= high + 1e-5)))

    def off_circle(obs: np.ndarray) -> np.ndarray:
        return np.asarray(np.abs(np.hypot(obs[:, :-1], obs[:, 1:]) - 1))

    # Neighbouring inputs that are the cosine and sine of an angle.
    angles = unit[:-1] & unit[1:] & (off_circle(raw) < 1e-6) & (raw[:, :-1] * raw[:, 1:] != 0)
    return bool(
        seen.dtype != raw.dtype
        or (in_range(raw) and not in_range(seen))
        or np.any(off_circle(seen)[angles] > 1e-3)
    )


def _explains_last_step(agent: Agent, normalizer: Normalizer) -> bool:
    seen, raw = agent.array("_last_obs"), agent.array("_last_original_obs")
    if seen is None or raw is None:
        return True
    expected = normalizer(raw.reshape(len(raw), -1))  # type: ignore[arg-type]
    return bool(np.allclose(expected, seen.reshape(len(raw), -1), rtol=0.1, atol=0.1))


def read(path: Path, inputs: Inputs) -> Normalizer | None:
    data = read_input(path, MAX_MEMBER_BYTES)
    try:
        state = pickles.loads(data).state
        if not state["norm_obs"]:
            return None
        epsilon, limit = (pickles.to_array(state[name]).item() for name in ("epsilon", "clip_obs"))
        records = (
            state["obs_rms"] if isinstance(state["obs_rms"], dict) else {None: state["obs_rms"]}
        )
        stored = {
            key: [pickles.to_array(record.state[name]) for name in ("mean", "var")]
            for key, record in records.items()
        }
    except Exception as error:
        raise InputError(f"{path} is not a whole VecNormalize file ({error}). {_FIX}") from None
    sizes = {part.key: (part.space.size, part.places.size) for part in inputs.parts}
    moments = {}
    for key, (mean, variance) in stored.items():
        if mean.size not in sizes.get(key, ()):
            raise InputError(
                f"{path} has statistics for {mean.size} inputs, but the agent reads "
                f"{sizes.get(key, (0,))[-1]}. It belongs to another agent, or frames were stacked "
                f"(say so with frame_stack=, --frame-stack). {_FIX}"
            )
        if not (
            mean.shape == variance.shape
            and np.all(np.abs([mean, variance]) <= np.finfo(np.float32).max)
            and np.all(variance.astype(float) + epsilon > _LEAST_VARIANCE)
            and limit > 0
        ):
            raise InputError(f"{path} holds NaN or impossible statistics. {_FIX}")
        moments[key] = mean.astype(float), np.sqrt(variance.astype(float) + epsilon)
    return _assembled(inputs, moments, limit)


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
