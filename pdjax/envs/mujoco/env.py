"""Gymnasium's MuJoCo tasks: one set of rules on either physics engine."""

import hashlib
import pickle
from collections.abc import Hashable
from typing import Any, Protocol

import jax
import numpy as np
from gymnasium.envs.registration import EnvSpec
from jax import Array

from pdjax.envs.adapters import gymnasium_tasks
from pdjax.envs.adapters.gymnasium import HostEnv
from pdjax.envs.base import Env, EnvState, Outcome
from pdjax.envs.host.identity import numeric_settings
from pdjax.envs.mujoco.tasks import Fields, rules_for
from pdjax.errors import InputError, option
from pdjax.policy.spaces import Observation


class Physics(Protocol):
    def start(self, qpos: Array, qvel: Array) -> Any: ...

    def step(self, state: Any, action: Array, active: Array) -> Any: ...

    def fields(self, state: Any) -> Fields: ...


class MujocoEnv(Env):
    def __init__(self, spec: EnvSpec, kwargs: dict[str, Any], engine: str) -> None:
        reference = gymnasium_tasks.build(spec, kwargs)
        assert reference.spec is not None
        self.name, self.engine = spec.id, engine
        self.max_episode_steps = reference.spec.max_episode_steps or 0
        self.observation_space = gymnasium_tasks.observation_space(reference.observation_space)
        self.action_space = gymnasium_tasks.action_space(reference.action_space)
        self._spec, self._kwargs = spec, kwargs
        rules = rules_for(type(reference.unwrapped))
        assert rules is not None
        self._rules = rules(reference)
        self._physics: Physics
        if engine == "mjx":
            from pdjax.envs.mujoco.mjx import MjxPhysics

            self._expect_slow_steps_on_a_cpu()
            try:
                self._physics = physics = MjxPhysics(self._rules)
            except NotImplementedError as error:
                fix = option("engine", "mujoco")
                raise InputError(f"MJX cannot run {spec.id} ({error}); use {fix}.") from None
            self.step_bytes = 4 * physics.data_bytes  # The solver keeps several copies.
        else:
            from pdjax.envs.mujoco.native import NativePhysics

            self._physics = NativePhysics(self._rules)
            self.skips_inactive = self.on_the_host = True

    def _start(self, keys: Array) -> tuple[Any, Observation]:
        inner = self._physics.start(*jax.vmap(self._rules.start)(keys))
        return inner, jax.vmap(self._rules.observe)(self._physics.fields(inner))

    def _advance(self, state: EnvState, action: Array, active: Array) -> Outcome:
        inner = self._physics.step(state.inner, action, active)
        before, now = self._physics.fields(state.inner), self._physics.fields(inner)
        reward, terminated = jax.vmap(self._rules.reward_and_termination)(before, now, action)
        return Outcome(inner, jax.vmap(self._rules.observe)(now), reward, terminated)

    @property
    def exact(self) -> Env:
        # Only Gymnasium's own model files have been compared.
        is_compared = "xml_file" not in self._spec.kwargs | self._kwargs
        if self.engine == "mujoco" or (self._rules.mjx_is_exact and is_compared):
            return self
        native = self._wrapped_like_self(MujocoEnv(self._spec, self._kwargs, "mujoco"))
        native.task, native.cache_key = self.task, self.cache_key
        return native.refreshed()

    def probe(self) -> dict[str, list[float]]:
        return numeric_settings(self._rules.options)

    def _take_fingerprint(self) -> Hashable:
        import mujoco  # Slow to import.

        model = self._rules.model
        saved = np.zeros(mujoco.mj_sizeModel(model), np.uint8)
        mujoco.mj_saveModel(model, buffer=saved)
        rules = type(self._rules), self._rules.v5, pickle.dumps(self._rules.options)
        return rules, hashlib.sha256(saved.data).digest()

    def for_video(self) -> Env:
        return self._wrapped_like_self(HostEnv.named(self._spec, self._kwargs).for_video())
