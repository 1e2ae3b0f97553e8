"""OpenGL for drawing MuJoCo scenes, also on a machine without a screen."""

import atexit
import contextlib
import ctypes.util
import functools
import importlib
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from pdjax.errors import InputError

_NO_OPENGL = "Drawing MuJoCo without a screen needs OpenGL. Run: apt install libosmesa6"


@contextlib.contextmanager
def offscreen_opengl() -> Iterator[None]:
    """For building and drawing environments that may use MuJoCo's renderer or Gymnasium's."""
    if not _is_headless():
        yield
        return
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="glfw")
            if backend := _installed_backend():
                os.environ["MUJOCO_GL"] = backend
                # If MuJoCo was imported before, it chose GLFW. That only warns when it cannot open
                # a window, and `mujoco.Renderer` then draws in whatever context is current.
                if "mujoco.glfw" in sys.modules and _contexts(backend):
                    _contexts(backend)[0].make_current()
            yield
    except Exception as error:
        if type(error).__name__ == "FatalError" and "OpenGL" in str(error):
            raise InputError(_NO_OPENGL) from error
        raise
    finally:
        os.environ.pop("MUJOCO_GL", None)


def draw_scene(render: Callable[[], object]) -> np.ndarray:
    """Call a Gymnasium renderer, whose default backend aborts the process if there is no screen."""
    with offscreen_opengl():
        if _is_headless():
            raise InputError(_NO_OPENGL)
        return np.asarray(render())


def _is_headless() -> bool:
    """And the user has not chosen a backend."""
    chosen = {"MUJOCO_GL", "DISPLAY", "WAYLAND_DISPLAY"} & os.environ.keys()
    return sys.platform == "linux" and not chosen


@functools.cache
def _installed_backend() -> str | None:
    libraries = {"osmesa": "OSMesa", "egl": "EGL"}
    return next((k for k, x in libraries.items() if ctypes.util.find_library(x)), None)


@functools.cache
def _contexts(backend: str) -> list[Any]:
    """One, if it can be had. It outlives the renderers, which draw in buffers of their own."""
    try:
        contexts = [importlib.import_module(f"mujoco.{backend}").GLContext(1, 1)]
    except (ImportError, RuntimeError):  # The task may not need one.
        return []
    atexit.register(contexts.clear)  # Or its destructor would run after OpenGL is unloaded.
    return contexts
