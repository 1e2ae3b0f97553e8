"""Supervised distillation: collect states, have the teacher label them, fit the student."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from pdjax.core.algorithm import Algorithm, Metrics
from pdjax.core.rollout import RolloutState, rows, unroll
from pdjax.core.store import Store, row_bytes
from pdjax.distillation import actors
from pdjax.distillation.config import SupervisedConfig
from pdjax.distillation.fitting import Fitter
from pdjax.envs.base import Env, finite_rows
from pdjax.errors import InputError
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
    pool = (teachers,) if isinstance(teachers, Policy) else tuple(teachers)
    if config.num_envs < len(pool):
        raise InputError(f"Each teacher needs an environment: set num_envs to {len(pool)} or more.")
    heads = [teacher.head for teacher in pool]
    fitter, space = Fitter(heads, env, config, init), heads[0].space

    def start(key: Array) -> SupervisedState:
        params_key, env_key = jax.random.split(key)
        inputs = Moments.empty(env.observation_space.size)
        policy, opt_state = fitter.start(params_key, inputs.normalizer())
        memories = actors.teacher_memories(pool, config.num_envs)
        rollout = RolloutState.before_start(
            env, jax.random.split(env_key, config.num_envs), memories
        )
        obs = rollout.env.obs
        row = obs, jax.eval_shape(actors.pooled_labels, pool, obs, memories)[0]
        capacity = min(config.capacity, config.max_samples, _STORE_BYTES // row_bytes(row))
        return SupervisedState(
            policy=policy,
            opt_state=opt_state,
            rollout=rollout,
            store=Store.empty(row, max(capacity, config.samples_per_round)),
            inputs=inputs,
            score_gaps=Moments.empty(1),
            dart_noise=actors.no_dart_noise(space),
            round=jnp.int32(0),
        )

    def collect(key: Array, state: SupervisedState, refit: Array) -> tuple[SupervisedState, Array]:
        actor = actors.collecting_actor(pool, state.policy, config, state.round, state.dart_noise)
        rollout, trajectory = unroll(key, actor, env, state.rollout, config.steps_per_round)
        obs, label, faulty = rows((trajectory.obs, trajectory.extras, trajectory.step.faulty))
        valid = ~faulty & finite_rows((obs, label.action))
        valid &= ~jnp.isnan(label.location).reshape(len(valid), -1).any(-1)
        if config.actor == "dart":  # These states are still unseen, so the errors are honest.
            noise = actors.dart_noise(space, state.policy.act(obs), label.action, valid)
            state = state._replace(dart_noise=jnp.where(state.round > 0, noise, 0))
        if isinstance(space, Discrete):
            gaps = state.score_gaps.update(_score_gap(label), valid & refit)
            state = state._replace(score_gaps=gaps)
        inputs = state.inputs.update(env.observation_space.flatten(obs), valid & refit)
        return state._replace(
            policy=state.policy if init else state.policy.replace(normalizer=inputs.normalizer()),
            rollout=rollout,
            store=state.store.add((obs, label), valid),
            inputs=inputs,
        ), (~valid).sum()

    def temperature(state: SupervisedState) -> Array:
        if config.temperature is not None:
            return jnp.asarray(config.temperature)
        if config.stochastic and all(teacher.kind == "logits" for teacher in heads):
            return jnp.array(1.0)
        return _SHARPNESS * state.score_gaps.mean[0] + 1e-12

    def step(key: Array, state: SupervisedState) -> tuple[SupervisedState, Metrics]:
        collect_key, learn_key = jax.random.split(key)
        place = fitter.place(state.round)
        # The normaliser moves only while the rate is high enough for the weights to follow it.
        state, faulty = collect(collect_key, state, refit=2 * place.elapsed < place.length)
        policy, opt_state, loss = fitter.learn(
            learn_key, state.policy, state.opt_state, state.store, temperature(state), place
        )
        state = state._replace(policy=policy, opt_state=opt_state, round=state.round + 1)
        return state, {"loss": loss, "faulty": faulty}

    return Algorithm(start, step)


def _score_gap(label: Prediction) -> Array:
    """How far each row's best score is ahead of the runner-up, as `[N, 1]`."""
    scores = label.location
    is_best = jax.nn.one_hot(scores.argmax(-1), scores.shape[-1], dtype=bool)
    gap = scores.max(-1) - jnp.where(is_best, -jnp.inf, scores).max(-1)
    return jnp.where(jnp.isfinite(gap), gap, 0).reshape(len(gap), -1).mean(-1, keepdims=True)
