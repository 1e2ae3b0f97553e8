"""brax environments, without brax's own reset wrapper, which repeats one start for ever."""

import contextlib
import copy
import io
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
from gymnasium.envs.mujoco.mujoco_rendering import MujocoRenderer
from jax import Array

from pdjax.envs.adapters.gymnasium_tasks import without_mujoco_log
from pdjax.envs.base import Env, EnvState, Outcome
from pdjax.envs.mujoco_drawing import draw_scene
from pdjax.envs.stock import Origin, origin_of
from pdjax.errors import InputError, require_choice
from pdjax.policy.spaces import Box, Observation, observation_space_like

with contextlib.redirect_stdout(io.StringIO()):  # MJX prints when Warp is absent.
    from brax import envs
    from brax.envs.wrappers import training

_BOOKKEEPING = (training.AutoResetWrapper, training.VmapWrapper, training.EvalWrapper)
_USUAL_STEPS = 1000


def _timers(env: Any) -> list[Any]:
    """The `EpisodeWrapper`s in it, however deep."""
    inner = [x for x in vars(env).values() if isinstance(x, envs.Env)]
    own = [env] if isinstance(env, training.EpisodeWrapper) else []
    return own + _timers(inner[0]) if inner else own


def _unbatched(env: Any) -> Any:
    """Without brax's batching and restarting, wherever they are among the user's wrappers."""
    if type(env) in _BOOKKEEPING:
        return _unbatched(env.env)
    if isinstance(env, (*_BOOKKEEPING, training.DomainRandomizationVmapWrapper)):
        raise InputError(f"pdjax resets and batches by itself. Leave out {type(env).__name__}.")
    if not isinstance(env, envs.Wrapper) or (inner := _unbatched(env.env)) is env.env:
        return env
    wrapper = copy.copy(env)  # Its methods are pure, and the user's own stays as it is.
    wrapper.env = inner
    return wrapper


class BraxEnv(Env):
    _renderer: MujocoRenderer | None = None

    def __init__(
        self, env: Any, max_episode_steps: int | None = None, action_repeat: int = 1
    ) -> None:
        """The limit and the repeat are for a task that has no `EpisodeWrapper`."""
        self._source, self._defaults = env, (max_episode_steps or _USUAL_STEPS, action_repeat)
        self._adapt()
        self.name = f"brax:{type(env.unwrapped).__name__.lower()}"
        if not max_episode_steps and not _timers(env):
            self.notes = (
                f"{self.name} states no time limit, so episodes are cut at {_USUAL_STEPS:,} "
                "steps; brax's EpisodeWrapper sets another.",
            )
        self.engine = f"brax-{env.backend}" if hasattr(env, "backend") else "brax"
        self.frames_per_second = 1 / float(getattr(env, "dt", 1 / 30)) / self._repeat
        self._expect_slow_steps_on_a_cpu()
        self.action_space = Box.between(-1, 1, (env.action_size,))
        with jax.default_matmul_precision("highest"):
            example = jax.eval_shape(self._reset, jax.random.key(0))
        self.observation_space = observation_space_like(example.obs)

    def _adapt(self) -> None:
        env, (self.max_episode_steps, self._repeat) = _unbatched(self._source), self._defaults
        if timers := _timers(env):
            self.max_episode_steps = min(-(-x.episode_length // x.action_repeat) for x in timers)
        # With nothing around it, pdjax's own limit and repeat do the same with less state.
        if timers == [env] and type(env) is training.EpisodeWrapper:
            env, self._repeat, timers = env.env, env.action_repeat, []
        self._env, self.truncates_itself = env, bool(timers)
        # Jitted so that the physics, which is slow to trace, is traced once for all its uses. JAX
        # would know the bound methods again, even if their object had changed.
        self._reset = jax.jit(lambda key: env.reset(key))
        self._step = jax.jit(lambda state, action: env.step(state, action))

    def _take_fingerprint(self) -> Hashable:
        self._adapt()
        return super()._take_fingerprint()

    def origin(self, name: str) -> Origin:
        return origin_of(name, type(self._env.unwrapped), "brax.envs", "_envs")

    @classmethod
    def named(cls, name: str, /, max_episode_steps: int = _USUAL_STEPS, **kwargs: Any) -> "BraxEnv":
        require_choice("brax task", name, envs._envs)
        try:
            with without_mujoco_log():
                return cls(envs.create(name, **{"episode_length": max_episode_steps, **kwargs}))
        except (TypeError, ValueError) as error:
            if not kwargs:  # Then the fault is in a registered task's own code.
                raise
            raise InputError(f"brax:{name} cannot be built with {kwargs}: {error}") from error

    def _start(self, keys: Array) -> tuple[Any, Observation]:
        inner = jax.vmap(self._reset)(keys)
        return inner, inner.obs

    def _advance(self, state: EnvState, action: Array, active: Array) -> Outcome:
        def repeat(inner: Any, _: None) -> tuple[Any, Array]:
            inner = jax.vmap(self._step)(inner, action)
            return inner, inner.reward

        inner, rewards = jax.lax.scan(repeat, state.inner, length=self._repeat)
        done = jnp.asarray(inner.done) > 0
        truncated = done & (inner.info.get("truncation", 0) > 0)
        return Outcome(inner, inner.obs, rewards.sum(0), done & ~truncated, truncated)

    def _scene(self, inner: Any) -> tuple[Any, Array] | None:
        """The MuJoCo model, and the positions in the first episode."""
        physics = inner.pipeline_state
        return None if physics is None else (self._env.sys.mj_model, physics.q[0])

    def close(self) -> None:
        if self._renderer is not None:
            self._renderer.close()
        self._renderer = None

    def draw(self, state: EnvState) -> np.ndarray:
        if (scene := self._scene(state.inner)) is None:
            return super().draw(state)
        model, positions = scene
        renderer = self._renderer or MujocoRenderer(
            model, mujoco.MjData(model), width=480, height=480
        )
        self._renderer, renderer.data.qpos = renderer, positions
        mujoco.mj_forward(renderer.model, renderer.data)
        return draw_scene(lambda: renderer.render("rgb_array"))
