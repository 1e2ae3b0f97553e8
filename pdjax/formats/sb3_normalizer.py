"""Whether a Stable-Baselines3 agent was trained behind VecNormalize, and with what statistics.

The zip does not hold the statistics, and an agent run without them fails silently.
"""

import re
from pathlib import Path
from typing import Any, Literal

import numpy as np

from pdjax.errors import InputError
from pdjax.formats import pickles
from pdjax.formats.archives import MAX_MEMBER_BYTES
from pdjax.formats.files import PathLike, read_input
from pdjax.formats.sb3_archive import Agent
from pdjax.formats.sb3_folder import Folder
from pdjax.policy.normalizer import Normalizer
from pdjax.policy.spaces import Box

Choice = PathLike | Literal[False] | None  # A file; none, on the user's word; or find out.
_FIX = (
    "Pass normalizer= (--normalizer) the file that VecNormalize.save() wrote, or False "
    "(--normalizer none) if its observations were not normalised."
)


def find(agent: Agent, folder: Folder, given: Choice) -> Normalizer | None:
    space = agent.space("observation_space")
    if given is False:
        return None
    if given is not None:
        return read(Path(given).expanduser(), space.size)
    needed = _configured(folder.config) if folder.config else None
    if needed is None:
        needed = _left_traces(agent) if isinstance(space, Box) else False
    if needed is False:
        return None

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
        return None
    normalizer = read(files[0], space.size)
    if not needed and normalizer is not None and not _explains_last_step(agent, normalizer):
        raise InputError(f"it is unclear whether {files[0]} belongs to it. {_FIX}")
    return normalizer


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
    seen, raw = agent.array("_last_obs"), agent.array("_last_original_obs")
    if raw is None:
        return None if seen is None else False
    if "buffer_size" not in agent.data:  # On-policy agents keep a raw copy only when normalising.
        return True
    space = agent.space("observation_space")
    assert isinstance(space, Box)
    return True if seen is not None and _cannot_be_raw(seen, raw, space) else None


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


def read(path: Path, size: int) -> Normalizer | None:
    data = read_input(path, MAX_MEMBER_BYTES)
    try:
        state = pickles.loads(data).state
        if not state["norm_obs"]:
            return None
        mean, variance, epsilon, limit = (
            pickles.to_array(value).astype(np.float64).ravel()
            for value in (
                *(state["obs_rms"].state[name] for name in ("mean", "var")),
                *(state[name] for name in ("epsilon", "clip_obs")),
            )
        )
    except Exception as error:
        raise InputError(f"{path} is not a whole VecNormalize file ({error}). {_FIX}") from None
    if not len(mean) == len(variance) == size:
        raise InputError(
            f"{path} has statistics for {len(mean)} inputs, but the agent reads {size}. It belongs "
            f"to another agent, or frames were stacked, which cannot be imported. {_FIX}"
        )
    if not (np.isfinite([mean, variance]).all() and np.all(variance + epsilon > 0) and limit > 0):
        raise InputError(f"{path} holds NaN or impossible statistics. {_FIX}")
    limit = np.minimum(limit, np.finfo(np.float32).max)
    return Normalizer.from_float64(mean, np.sqrt(variance + epsilon), limit.item())
