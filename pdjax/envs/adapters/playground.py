"""MuJoCo Playground's tasks, on MJX's JAX physics, with a newly randomised model each episode."""

import copy
import subprocess
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax import Array

from pdjax.envs.adapters.brax import BraxEnv
from pdjax.envs.stock import Origin, origin_of
from pdjax.errors import InputError, require_choice, require_extra

# As Playground has them: a model and a batch of keys give a batch of models and its axes.
Randomizer = Callable[[Any, Array], tuple[Any, Any]]
_SUITES = ("manipulation", "locomotion", "dm_control_suite")  # In the order that it searches.


class _Episode(NamedTuple):
    state: Any
    model_fields: list[Array | None]  # Of each leaf of the model, if it was drawn.

    def __getattr__(self, name: str) -> Any:
        return getattr(self.state, name)


class _Randomized:
    def __init__(self, env: Any, randomizer: Randomizer) -> None:
        self._env, self._randomizer = env, randomizer

    def reset(self, key: Array) -> _Episode:
        model_key, start_key = jax.random.split(key)
        models, axes = self._randomizer(self._env.mjx_model, model_key[None])
        structure: Any = jax.tree.structure(models)
        pairs = zip(jax.tree.leaves(models), structure.flatten_up_to(axes), strict=True)
        fields = [None if axis is None else leaf.take(0, axis) for leaf, axis in pairs]
        return _Episode(self._with(fields).reset(start_key), fields)

    def step(self, episode: _Episode, action: Array) -> _Episode:
        return episode._replace(state=self._with(episode.model_fields).step(episode.state, action))

    def _with(self, fields: list[Array | None]) -> Any:
        leaves, structure = jax.tree.flatten(self._env.mjx_model)
        drawn = [
            leaf if field is None else field for leaf, field in zip(leaves, fields, strict=True)
        ]
        env = copy.copy(self._env)
        env._mjx_model = jax.tree.unflatten(structure, drawn)  # As Playground's wrapper does.
        return env

    def __getattr__(self, name: str) -> Any:
        return getattr(self._env, name)


class PlaygroundEnv(BraxEnv):
    def __init__(
        self, env: Any, randomize: Randomizer | None = None, max_episode_steps: int | None = None
    ) -> None:
        if env.unwrapped is not env:
            raise InputError("pdjax resets and batches by itself. Pass env.unwrapped.")
        if env.mjx_model.impl.value != "jax":
            raise InputError(
                'pdjax runs Playground on MJX\'s JAX physics. Load it with impl="jax".'
            )
        settings = env._config
        repeat = settings.get("action_repeat", 1)
        steps = max_episode_steps or -(-settings.get("episode_length", 1000) // repeat)
        super().__init__(env if randomize is None else _Randomized(env, randomize), steps, repeat)
        self.name, self.engine = f"playground:{type(env).__name__}", "mjx"

    @classmethod
    def named(
        cls,
        name: str,
        /,
        max_episode_steps: int | None = None,
        randomize: bool | Randomizer = False,
        **overrides: Any,
    ) -> "PlaygroundEnv":
        registry = require_extra("playground", "mujoco_playground").registry
        # `registry.ALL_ENVS` lacks those that were registered since its import.
        names = [x for suite in _SUITES for x in getattr(registry, suite).ALL_ENVS]
        require_choice("Playground task", name, names)
        randomizer = registry.get_domain_randomizer(name) if randomize is True else randomize
        if randomize and not callable(randomizer):
            raise InputError(f"{name} has no randomiser of its own. Pass a function as randomize.")
        try:
            loaded = registry.load(name, config_overrides={"impl": "jax"} | overrides)
        except subprocess.CalledProcessError:
            raise InputError(
                f"{name} needs MuJoCo Menagerie's robots, which Playground could not clone. "
                "Try again with a network and git."
            ) from None
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(
                f"playground:{name} cannot be built with {overrides}: {error}"
            ) from None
        env = cls(loaded, randomizer or None, max_episode_steps)
        env.name = f"playground:{name}"
        return env

    def origin(self, name: str) -> Origin:
        registry = require_extra("playground", "mujoco_playground").registry
        suites = (getattr(registry, suite) for suite in _SUITES)
        suite = next(x for x in suites if name in x.ALL_ENVS)
        tables = filter(vars(suite).__contains__, ("_envs", "_cfgs", "_randomizer"))
        return origin_of(name, type(self._env.unwrapped), suite.__name__, *tables)

    def _scene(self, inner: Any) -> tuple[Any, Array] | None:
        return self._env.mj_model, inner.data.qpos[0]
