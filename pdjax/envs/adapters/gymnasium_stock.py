"""Whether a registered id still builds the task that Gymnasium ships under it."""

import ast
import contextlib
import functools
import inspect
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, load_env_creator

from pdjax.envs.stock import is_stock
from pdjax.policy.task import Task


def stock_class(spec: EnvSpec) -> type | None:
    """The class that it builds, if that is Gymnasium's own and nothing patches or wraps it."""
    creator: Any = spec.entry_point
    if isinstance(creator, str) and creator.startswith("gymnasium.envs."):
        try:
            creator = load_env_creator(creator)
        except (gym.error.DependencyNotInstalled, ImportError):  # Building it explains that.
            return None
    is_own = isinstance(creator, type) and creator.__module__.startswith("gymnasium.envs.")
    is_plain = not spec.additional_wrappers and is_stock(gym.wrappers.TimeLimit)
    return creator if is_own and is_plain and is_stock(creator) else None


def task_of(spec: EnvSpec, name: str, kwargs: dict[str, Any]) -> Task | None:
    """What builds it in a process where Gymnasium's ids mean what they usually do."""
    if (shipped := _shipped_specs().get(spec.id)) is None:
        return Task.of(name, kwargs)
    cls = stock_class(spec)
    if cls is None or cls is not stock_class(shipped) or shipped.kwargs.keys() - spec.kwargs.keys():
        return None
    usual, own = (x.kwargs | {"max_episode_steps": x.max_episode_steps} for x in (shipped, spec))
    changed = {key: x for key, x in own.items() if key not in usual or repr(x) != repr(usual[key])}
    if changed.get("max_episode_steps", 1) is None and "max_episode_steps" not in kwargs:
        return None  # No argument takes a time limit away.
    return Task.of(name, changed | kwargs)


def ships(spec: EnvSpec) -> bool:
    """Whether its id is one of Gymnasium's."""
    return spec.id in _shipped_specs()


@functools.cache
def _shipped_specs() -> dict[str, EnvSpec]:
    """From Gymnasium's source, since its registry forgets a task that is registered over."""
    specs = {}
    for node in ast.walk(ast.parse(inspect.getsource(gym.envs))):
        if isinstance(node, ast.Call) and ast.unparse(node.func) == "register":
            with contextlib.suppress(ValueError):  # A retired task's entry point is a function.
                fields: Any = {x.arg: ast.literal_eval(x.value) for x in node.keywords}
                specs[fields["id"]] = EnvSpec(**fields)
    return specs
