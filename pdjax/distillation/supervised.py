"""Supervised distillation: collect states, have the teacher label them, fit the student."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from pdjax.core.algorithm import Algorithm, Metrics
from pdjax.core.rollout import RolloutState, rows, unroll
from pdjax.core.store import Store, row_bytes
from pdjax.distillation import actors
from pdjax.distillation.config import SupervisedConfig
from pdjax.distillation.fitting import Fitter, Place
from pdjax.envs.base import Env, finite_rows
from pdjax.policy.heads import Prediction
from pdjax.policy.normalizer import Moments
from pdjax.policy.policy import Policy
from pdjax.policy.spaces import Discrete

_STORE_BYTES = 256 * 2**20
_SHARPNESS = 0.1  # The fitted temperature, as a share of the usual gap between the best two scores.


class SupervisedState(NamedTuple):
    policy: Policy
    opt_state: optax.OptState
    rollout: RolloutState
    store: Store  # Of (observation, label) rows.
    inputs: Moments
    score_gaps: Moments
    dart_noise: Array
    round: Array


def supervised_distillation(
    teachers: Policy | Sequence[Policy],
    env: Env,
    config: SupervisedConfig,
    init: Policy | None = None,
) -> Algorithm:
    """`step` is one round. Its metrics are the mean `loss` and the count of `faulty` samples.

    `init` is a student to continue from. It keeps its network, head, normaliser and pruning.
    """
    lessons = Lessons(teachers, env, config, init)

    def step(key: Array, state: SupervisedState) -> tuple[SupervisedState, Metrics]:
        place = lessons.fitter.place(state.round)
        # The normaliser moves only while the rate is high enough for the weights to follow it.
        return lessons.round(key, state, place, refit=2 * place.elapsed < place.length)

    return Algorithm(lessons.start, step)


class Lessons:
    """Rounds of collecting and fitting, on whatever schedule the caller keeps."""

    def __init__(
        self,
        teachers: Policy | Sequence[Policy],
        env: Env,
        config: SupervisedConfig,
        init: Policy | None = None,
    ) -> None:
        self._pool, self._env, self._config = actors.pool_of(teachers, config), env, config
        self._space, self._continuing = self._pool[0].action_space, init is not None
        self.fitter = Fitter([teacher.head for teacher in self._pool], env, config, init)

    def start(self, key: Array) -> SupervisedState:
        env, config = self._env, self._config
        params_key, env_key = jax.random.split(key)
        inputs = Moments.empty(env.observation_space.size)
        policy, opt_state = self.fitter.start(params_key, inputs.normalizer())
        memories = actors.teacher_memories(self._pool, config.num_envs)
        keys = jax.random.split(env_key, config.num_envs)
        rollout = RolloutState.before_start(env, keys, memories)
        obs = rollout.env.obs
        row = obs, jax.eval_shape(actors.pooled_labels, self._pool, obs, memories)[0]
        capacity = min(config.capacity, config.max_samples, _STORE_BYTES // row_bytes(row))
        return SupervisedState(
            policy=policy,
            opt_state=opt_state,
            rollout=rollout,
            store=Store.empty(row, max(capacity, config.samples_per_round)),
            inputs=inputs,
            score_gaps=Moments.empty(1),
            dart_noise=actors.no_dart_noise(self._space),
            round=jnp.int32(0),
        )

    def round(
        self, key: Array, state: SupervisedState, place: Place, refit: Array
    ) -> tuple[SupervisedState, Metrics]:
        """`refit` says whether the normaliser and the temperature follow the new samples."""
        collect_key, learn_key = jax.random.split(key)
        state, faulty = self._collect(collect_key, state, refit)

        def loss_of(policy: Policy, rows: Any) -> Array:
            return self.mean_loss(state, policy, rows)

        policy, opt_state, loss = self.fitter.learn(
            learn_key, state.policy, state.opt_state, state.store, loss_of, place
        )
        learned = state._replace(policy=policy, opt_state=opt_state, round=state.round + 1)
        return learned, {"loss": loss, "faulty": faulty}

    def mean_loss(self, state: SupervisedState, policy: Policy, rows: Any) -> Array:
        config, temperature = self._config, _SHARPNESS * state.score_gaps.mean[0] + 1e-12
        if config.temperature is not None:
            temperature = jnp.asarray(config.temperature)
        elif config.stochastic and all(teacher.head.kind == "logits" for teacher in self._pool):
            temperature = jnp.array(1.0)
        return self.fitter.mean_loss(policy, rows, temperature)

    def _collect(
        self, key: Array, state: SupervisedState, refit: Array
    ) -> tuple[SupervisedState, Array]:
        env, config, policy = self._env, self._config, state.policy
        actor = actors.collecting_actor(self._pool, policy, config, state.round, state.dart_noise)
        rollout, trajectory = unroll(key, actor, env, state.rollout, config.steps_per_round)
        obs, label, faulty = rows((trajectory.obs, trajectory.extras, trajectory.step.faulty))
        valid = ~faulty & finite_rows((obs, label.action))
        valid &= ~jnp.isnan(label.location).reshape(len(valid), -1).any(-1)
        if config.actor == "dart":  # These states are still unseen, so the errors are honest.
            noise = actors.dart_noise(self._space, policy.act(obs), label.action, valid)
            state = state._replace(dart_noise=jnp.where(state.round > 0, noise, 0))
        if isinstance(self._space, Discrete):
            gaps = state.score_gaps.update(_score_gap(label), valid & refit)
            state = state._replace(score_gaps=gaps)
        if not self._continuing:
            inputs = state.inputs.update(env.observation_space.flatten(obs), valid & refit)
            policy = policy.replace(normalizer=inputs.normalizer())
            state = state._replace(policy=policy, inputs=inputs)
        store = state.store.add((obs, label), valid)
        return state._replace(rollout=rollout, store=store), (~valid).sum()


def _score_gap(label: Prediction) -> Array:
    """How far each row's best score is ahead of the runner-up, as `[N, 1]`."""
    scores = label.location
    is_best = jax.nn.one_hot(scores.argmax(-1), scores.shape[-1], dtype=bool)
    gap = scores.max(-1) - jnp.where(is_best, -jnp.inf, scores).max(-1)
    return jnp.where(jnp.isfinite(gap), gap, 0).reshape(len(gap), -1).mean(-1, keepdims=True)
