"""OpenGL for drawing MuJoCo scenes, also on a machine without a screen."""

import ctypes.util
import functools
import os
import sys
from collections.abc import Callable

import numpy as np

from pdjax.errors import InputError


@functools.cache
def _installed(library: str) -> bool:
    return ctypes.util.find_library(library) is not None


def headless_backend() -> str | None:
    """The value that MUJOCO_GL needs here; None if the default or the user's choice will do."""
    if sys.platform != "linux" or {"MUJOCO_GL", "DISPLAY", "WAYLAND_DISPLAY"} & os.environ.keys():
        return None
    for backend, library in (("osmesa", "OSMesa"), ("egl", "EGL")):
        if _installed(library):
            return backend
    raise InputError("Drawing MuJoCo without a screen needs OpenGL. Run: apt install libosmesa6")


def draw_scene(render: Callable[[], object]) -> np.ndarray:
    """Call a Gymnasium renderer, whose default backend aborts the process if there is no screen."""
    backend = headless_backend()
    if backend is None:
        return np.asarray(render())
    os.environ["MUJOCO_GL"] = backend
    try:
        return np.asarray(render())
    finally:
        del os.environ["MUJOCO_GL"]
