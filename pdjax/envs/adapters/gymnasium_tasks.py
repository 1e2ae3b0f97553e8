"""Finding and building Gymnasium's own environments. Workers do so too, without JAX."""

import contextlib
import importlib
import sys
import warnings
from collections.abc import Iterator
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from pdjax.errors import InputError, missing_extra, require_extra, suggest


def find_spec(env_id: str) -> EnvSpec:
    """The registered task, in any letter case. As in Gymnasium, `module:Id` imports first."""
    module, _, name = env_id.rpartition(":")
    if module:
        _import_registering(module, name)
    elif "bulletenv" in name.lower():
        require_extra("bullet", "pybullet_envs_gymnasium")
    # Retired versions stay registered, with an entry point that only raises.
    specs = {
        key: spec
        for key, spec in gym.registry.items()
        if getattr(spec.entry_point, "__module__", "") != "gymnasium.envs"
    }
    found = specs.get(name) or {key.lower(): spec for key, spec in specs.items()}.get(name.lower())
    if found is None:
        raise InputError(f"Gymnasium has no task {name!r}. {suggest(name, specs)}")
    return found


def _import_registering(module: str, name: str) -> None:
    """The current folder is searched too, as `python -m` does and an installed command does not."""
    package, folder = module.partition(".")[0], str(Path.cwd())
    importlib.invalidate_caches()
    if PathFinder.find_spec(package, [folder]) and not {"", folder} & {*sys.path}:
        sys.path.append(folder)  # It stays, for the modules that the task imports later.
    try:
        importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name == package:
            raise InputError(
                f"There is no module {package} to register {name}. Install it, or run pdjax in "
                f"the folder of {package}.py."
            ) from None
        raise InputError(f"{name} needs a missing package ({error}). Install it.") from error


@contextlib.contextmanager
def without_mujoco_log() -> Iterator[None]:
    """MuJoCo remarks on standard model files, on the console and in a file that it creates."""
    import mujoco

    previous = mujoco.get_mju_user_warning()
    mujoco.set_mju_user_warning(lambda message: None)
    try:
        yield
    finally:
        mujoco.set_mju_user_warning(previous)


def build(spec: EnvSpec, kwargs: dict[str, Any]) -> gym.Env[Any, Any]:
    """An exception in the user's own code is left as it is."""
    is_own = str(getattr(spec.entry_point, "__module__", spec.entry_point)).startswith("gymnasium.")
    quiet = without_mujoco_log if "mujoco" in str(spec.entry_point) else contextlib.nullcontext
    try:
        with quiet(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*is out of date")
            env = gym.make(spec, **{"disable_env_checker": True, **kwargs})
        # A task does not read its own values until a step.
        if is_own and kwargs.keys() - {"max_episode_steps", "render_mode"}:
            env.reset(seed=0)
            env.step(env.action_space.sample())
        return env
    except (gym.error.DependencyNotInstalled, ImportError) as error:
        if "box2d" in str(spec.entry_point):
            raise missing_extra("box2d", "Box2D") from None
        raise InputError(f"{spec.id} needs a package that is missing. {error}") from error
    except (TypeError, ValueError, OSError, AssertionError, gym.error.Error) as error:
        if not is_own and "unexpected keyword argument" not in str(error):
            raise
        cause = str(error).split(" was raised from the environment creator")[0]
        raise InputError(f"{spec.id} cannot be built with {kwargs}: {cause}.") from None
