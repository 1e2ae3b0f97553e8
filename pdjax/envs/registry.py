"""`make_env`: from a name or an object to that task on the fastest faithful engine."""

import copy
import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from pdjax.envs.adapters import gymnasium_stock, gymnasium_tasks
from pdjax.envs.adapters.host import HostEnv
from pdjax.envs.base import Env
from pdjax.envs.host.copy_pool import CopyPool, Factory
from pdjax.envs.host.envpools import GivenEnvpool, NamedEnvpool, is_envpool
from pdjax.envs.host.stable_baselines import FromStableBaselines, is_vec_env
from pdjax.envs.host.vector_pool import VectorPool, is_vector
from pdjax.envs.mujoco.gymnasium_rules import rules_for
from pdjax.envs.small_tasks import small_task
from pdjax.envs.stock import Origin
from pdjax.errors import InputError, for_interface, option, require_choice, require_count
from pdjax.policy.task import Task
from pdjax.user_code import named_object, names_code

LIBRARIES = ("brax", "envpool", "gymnasium", "gymnax", "pdjax", "playground")
_MOST_WORKERS = 64


def make_env(
    env: Any,
    /,
    *,
    engine: str | None = None,
    time_feature: bool = False,
    reward_delay: int | None = None,
    workers: int | None = None,
    **kwargs: Any,
) -> Env:
    """Build an environment.

    Args:
        env: A Gymnasium id; a name after "envpool:", "gymnax:", "brax:", "playground:",
            "gymnasium:" or "pdjax:"; an environment of one of those libraries, vector ones too (for
            gymnax, also `(env, params)`, and for Playground `(env, randomizer)`); a function that
            builds one; or "file.py:name", for either of the last two in a file, which is run.
            An object that lives on the host is stepped itself, and is left open.
        engine: For a Gymnasium id: "gymnax", "mujoco", "mjx" or "gymnasium" (on the host).
            For a `MujocoTask`: "mujoco" or "mjx".
        time_feature: Append the share of the episode that remains to each observation.
        reward_delay: Save rewards up, and pay them every so many steps and at the end.
        workers: How many other processes step copies of a Gymnasium environment. By default none
            if its steps are fast, and otherwise one for each other core.
        **kwargs: The named task's own keyword arguments, and `max_episode_steps`.
    """
    if names_code(env):
        built = _from_file(str(env), engine, kwargs)
    elif isinstance(env, str):
        built = _from_name(env, engine, kwargs)
    elif kwargs:
        given = for_interface("A keyword argument", "--env-kwargs")
        raise InputError(f"{given} goes with a task's name, not with an object.")
    else:
        built = _on_engine(_from_object(env), engine)
    if workers is not None:
        _use_workers(built, workers)
    if reward_delay is not None:
        built = built.with_reward_delay(reward_delay)
    if time_feature and not built.time_feature:
        built = built.with_time_feature()
    return built.refreshed()


def _use_workers(env: Env, count: int) -> None:
    require_count("workers", count, least=0, most=_MOST_WORKERS)
    if isinstance(env, HostEnv) and isinstance(env.pool, CopyPool) and env.width is None:
        env.pool.use_workers(count)
    elif count:
        raise InputError(
            f"Workers step independent copies of a Gymnasium environment, and {env} on "
            f"{env.engine} has none. Leave workers out."
        )


def _from_name(full_name: str, engine: str | None, kwargs: dict[str, Any]) -> Env:
    if "max_episode_steps" in kwargs:
        require_count("max_episode_steps", kwargs["max_episode_steps"])
    library, separator, name = full_name.partition(":")
    if not separator:
        return _gymnasium_task(full_name, engine, kwargs)
    library = library.lower()
    require_choice("library", library, LIBRARIES)
    if engine not in (None, library):
        raise InputError(
            f"{library}:{name} already names its engine; leave out {option('engine', engine)}."
        )
    if library == "gymnasium":
        return _gymnasium_task(name, library, kwargs)
    if library == "envpool":
        return _envpool_task(name, kwargs)
    env, origin = _library_task(library, name, kwargs)
    env.task = None if origin is Origin.REPLACED else Task.of(f"{library}:{name}", kwargs)
    env.cache_key = () if env.task and origin is Origin.STOCK else None
    return env


def _from_file(reference: str, engine: str | None, kwargs: dict[str, Any]) -> Env:
    found = named_object(reference)
    if _is_factory(found) and engine and "engine" in inspect.signature(found).parameters:
        built = _from_function(reference, found, kwargs | {"engine": engine})
    elif _is_factory(found):
        built = _on_engine(_from_function(reference, found, kwargs), engine)
    elif kwargs:
        raise InputError(f"{reference} is not a function, so it takes no {', '.join(kwargs)}.")
    else:
        built = _on_engine(_from_object(found), engine)
    built = copy.copy(built)  # It may be the user's own.
    built.task = Task.of(reference, kwargs, built.task.wrappers if built.task else ())
    return built


def _on_engine(env: Any, engine: str | None) -> Env:
    if engine and not hasattr(env, "with_engine"):
        raise InputError(f"{option('engine')} goes with a task's name, or with a MujocoTask.")
    moved: Env = env.with_engine(engine) if engine else env
    return moved


def _from_function(name: str, function: Callable[..., Any], kwargs: dict[str, Any]) -> Env:
    signature, kwargs, limit = inspect.signature(function), dict(kwargs), None
    if "max_episode_steps" in kwargs:
        require_count("max_episode_steps", kwargs["max_episode_steps"])
        if not any(x.kind is x.VAR_KEYWORD for x in signature.parameters.values()):
            is_own = "max_episode_steps" in signature.parameters
            limit = None if is_own else kwargs.pop("max_episode_steps")
    try:
        signature.bind(**kwargs)
    except TypeError as error:
        given = for_interface("keyword arguments of make_env", "--env-kwargs")
        raise InputError(f"{name}{signature}: {error}. It is called with the {given}.") from None
    factory = functools.partial(function, **kwargs)
    filming = functools.partial(factory, render_mode="rgb_array")
    factories = [factory, filming] if "render_mode" in signature.parameters else [factory]
    return _from_factory(*(_limited(name, x, limit) if limit else x for x in factories))


def _limited(name: str, factory: Factory, steps: int) -> Factory:
    def build() -> gym.Env[Any, Any]:
        if not _is_single(env := factory()):
            raise InputError(f"{name} takes no max_episode_steps. Set the time limit inside it.")
        return gym.wrappers.TimeLimit(env, steps)

    return build


def _envpool_task(name: str, kwargs: dict[str, Any]) -> Env:
    filming = kwargs | {"render_mode": "rgb_array", "num_envs": 1}
    env = HostEnv(NamedEnvpool(name, kwargs), lambda: NamedEnvpool(name, filming))
    env.task = Task.of(f"envpool:{name}", kwargs)
    return env


def _library_task(library: str, name: str, kwargs: dict[str, Any]) -> tuple[Env, Origin]:
    adapter: Any
    if library == "pdjax":
        return small_task(name, **kwargs), Origin.STOCK
    if library == "gymnax":
        from pdjax.envs.adapters.gymnax import GymnaxEnv as adapter
    elif library == "brax":
        from pdjax.envs.adapters.brax import BraxEnv as adapter
    else:
        from pdjax.envs.adapters.playground import PlaygroundEnv as adapter
    env = adapter.named(name, **kwargs)
    return env, env.origin(name)


def _gymnasium_task(name: str, engine: str | None, kwargs: dict[str, Any]) -> Env:
    spec = gymnasium_tasks.find_spec(name)
    fast = [] if engine == "gymnasium" else _fast_engines(spec, kwargs)
    engines = [*fast, "gymnasium"]  # The first is the default.
    if engine in ("gymnax", "mujoco", "mjx") and not fast:
        raise InputError(
            f"{spec.id} is not a task that the {engine} engine was checked against, as it is "
            f"registered here. Leave out {option('engine')}."
        )
    engine = engine or engines[0]
    require_choice(f"engine for {spec.id}:", engine, engines)
    env: Env
    if engine == "gymnax":
        from pdjax.envs.adapters.classic_control import ClassicControlEnv

        env = ClassicControlEnv(spec, kwargs)
    elif engine == "gymnasium":
        env = HostEnv.named(spec, kwargs)
    else:
        from pdjax.envs.mujoco.gymnasium_task import GymnasiumMujocoTask

        env = GymnasiumMujocoTask(spec, kwargs, engine)
    full_name = f"gymnasium:{name}" if ":" in name else spec.id
    env.task = gymnasium_stock.task_of(spec, full_name, kwargs)
    # A model file may change between two calls, and a host environment holds simulators.
    is_known = env.task and "xml_file" not in env.task.kwargs and gymnasium_stock.ships(spec)
    env.cache_key = () if is_known and env.pure else None
    return env


def _fast_engines(spec: EnvSpec, kwargs: dict[str, Any]) -> list[str]:
    """They go by the class that is built, whatever its id."""
    cls = gymnasium_stock.stock_class(spec)
    if cls is None or not kwargs.get("max_episode_steps", spec.max_episode_steps):
        return []
    if cls.__module__.startswith("gymnasium.envs.classic_control."):
        from pdjax.envs.adapters.classic_control import has_twin

        return ["gymnax"] if has_twin(cls) else []
    return ["mujoco", "mjx"] if rules_for(cls) else []  # Sooner than wide MJX, even beside a GPU.


def _is_factory(source: Any) -> bool:
    is_built = isinstance(source, Env | gym.Env) or hasattr(source, "step")
    return isinstance(source, type) or (callable(source) and not is_built)


def _is_single(env: Any) -> bool:
    return isinstance(env, gym.Env) and not is_vector(env)


def _from_factory(factory: Callable[[], Any], filming: Factory | None = None) -> Env:
    """Only a single Gymnasium environment is built more than once."""
    if not _is_single(first := factory()):
        if first is None or _is_factory(first):
            raise InputError(f"The function must return an environment, not {first!r}.")
        return _from_object(first)
    return HostEnv.of_copies(first, factory, filming)


def _from_object(env: Any) -> Env:
    if isinstance(env, Env):
        return env
    if _is_factory(env):
        return _from_factory(env)
    if is_envpool(env):
        return HostEnv(GivenEnvpool(env))
    if is_vec_env(env):
        return HostEnv(VectorPool(FromStableBaselines(env)))
    if is_vector(env):
        return HostEnv(VectorPool(env))
    if isinstance(env, gym.Env):
        return HostEnv(CopyPool(env))
    first, *params = env if isinstance(env, tuple) and len(env) == 2 else (env,)
    if hasattr(first, "step_env"):
        from pdjax.envs.adapters.gymnax import GymnaxEnv

        settings = params[0] if params else first.default_params
        return GymnaxEnv(first, settings, truncates_itself=True)
    if "brax.envs" in sys.modules and isinstance(env, sys.modules["brax.envs"].Env):
        from pdjax.envs.adapters.brax import BraxEnv

        return BraxEnv(env)
    if hasattr(first, "mjx_model"):
        from pdjax.envs.adapters.playground import PlaygroundEnv

        return PlaygroundEnv(first, *params)
    raise InputError(
        f"A {type(env).__name__} is not an environment. Pass a task's name, or a Gymnasium, "
        "envpool, gymnax, brax or Playground environment."
    )
