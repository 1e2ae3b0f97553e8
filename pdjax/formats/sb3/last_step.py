"""What an agent's last observations show about whether it was trained behind VecNormalize.

Its zip keeps the observation that it last saw, and a raw copy. In an off-policy agent that copy
is of the same observation behind VecNormalize, and otherwise of the one before.
"""

import numpy as np

from pdjax.formats.sb3.archive import Agent
from pdjax.policy.spaces import Box


def was_wrapped(agent: Agent) -> bool | None:
    """True or False where the observations prove it, and otherwise None."""
    seen, raw = agent.last_observations()
    if not raw:
        return False if seen else None
    if not agent.is_off_policy:  # The others keep a raw copy only behind VecNormalize.
        return True
    for key, space in agent.observed_spaces().items():
        if key in seen and isinstance(space, Box) and _cannot_be_raw(seen[key], raw[key], space):
            return True
    return None


def looks_normalized(agent: Agent) -> bool:
    """Whether it learned from inputs of unit scale, and its last is no step on from the raw one."""
    last_seen, last_raw = agent.last_observations()
    spaces = {key: x for key, x in agent.observed_spaces().items() if isinstance(x, Box)}
    # VecNormalize gives floats, and only float32 in the versions that have this attribute.
    types = ["float32"] if "_stats_window_size" in agent.data else ["float32", "float64"]
    keys = [
        key
        for key in spaces
        if key in last_seen and last_seen[key].dtype.name in types
        if np.any(last_seen[key] != last_raw[key])
    ]
    if not keys or (by_key := agent.input_scales()) is None:
        return False
    seen, raw = (
        np.hstack([obs[key].reshape(-1, spaces[key].size) for key in keys])
        for obs in (last_seen, last_raw)
    )
    narrow = np.hstack([np.abs(spaces[key].bounds).max(0) <= 1 for key in keys])
    # Normalised, inputs that are declared within [-1, 1] would seldom all stay there.
    if narrow.sum() > 1 and np.all(np.abs(seen[:, narrow]) <= 1):
        return False
    scales = np.hstack([by_key[key] for key in keys])
    varies = (seen != 0).any(0) | (raw != 0).any(0)
    return _are_unit(scales[varies]) and not _could_be_raw(seen[:, varies], raw[:, varies])


def _are_unit(scales: np.ndarray) -> bool:
    """Inputs that hardly varied stay small when normalised, so a few may be."""
    typical = np.median(scales)
    alike = np.mean(scales > typical / 2.5) >= 0.8 and scales.max() < 3.5 * typical
    return bool(alike and 0.2 < typical < 1.5)


def _could_be_raw(seen: np.ndarray, raw: np.ndarray) -> bool:
    """A step moves all inputs a little, or at least the positions among them.

    And normalising leaves no value as it was, none at exactly zero, and no angle on the circle.
    """
    change = np.abs(seen - raw)
    return bool(
        change.max() < 0.25
        or np.mean(change < 0.15 * np.abs(raw)) > 1 / 3
        or np.isin(seen[seen != 0], raw).any()
        or np.any((seen == 0) & (raw != 0))
        or np.any(_are_angles(seen) & _are_angles(raw))
    )


def _cannot_be_raw(seen: np.ndarray, raw: np.ndarray, space: Box) -> bool:
    if seen.size != raw.size or seen.dtype != raw.dtype:
        return True
    low, high = space.bounds
    seen, raw = (obs.reshape(-1, space.size) for obs in (seen, raw))

    def in_range(obs: np.ndarray) -> bool:
        return bool(np.all((obs >= low - 1e-5) & (obs <= high + 1e-5)))

    unit = (low == -1) & (high == 1)
    angles = unit[:-1] & unit[1:] & _are_angles(raw)
    return (in_range(raw) and not in_range(seen)) or bool(np.any(_off_circle(seen)[angles] > 1e-3))


def _are_angles(obs: np.ndarray) -> np.ndarray:
    """Which neighbouring inputs are the cosine and sine of an angle."""
    return np.asarray((_off_circle(obs) < 1e-6) & (obs[:, :-1] * obs[:, 1:] != 0))


def _off_circle(obs: np.ndarray) -> np.ndarray:
    return np.asarray(np.abs(np.hypot(obs[:, :-1], obs[:, 1:]) - 1))
