"""Whether an episode has succeeded, where a step's `info` says."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

_KEYS = "is_success", "success"


def success_in(info: Any) -> float:
    """1 or 0; or NaN, if it does not say."""
    return _number(next((info[key] for key in _KEYS if info and key in info), None))


def successes(info: Any, width: int, as_array: Callable[[Any], Any] = np.asarray) -> np.ndarray:
    """Of a vector environment. A row that it has just reset has its own in "final_info"."""
    found = np.full(width, np.nan)
    infos = (info, info.get("final_info")) if isinstance(info, Mapping) else ()
    for each in (x for x in infos if isinstance(x, Mapping)):
        for key in filter(each.__contains__, _KEYS[::-1]):
            if np.shape(values := as_array(each[key])) == (width,):
                # Gymnasium keeps NumPy's booleans as objects.
                numbers = list(map(_number, values)) if values.dtype.kind not in "biuf" else values
                found = np.where(each.get(f"_{key}", True), numbers, found)
    return found


def _number(value: Any) -> float:
    return float(value) if isinstance(value, int | float | np.number | np.bool_) else math.nan
