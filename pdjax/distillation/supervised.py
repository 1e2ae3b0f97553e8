"""Supervised distillation: collect states, have the teacher label them, fit the student."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from pdjax.core.algorithm import Algorithm, Metrics
from pdjax.core.descent import Descent, Trainee, unless_diverged
from pdjax.core.rollout import RolloutState, unroll
from pdjax.core.store import Store, row_bytes
from pdjax.distillation import actors
from pdjax.distillation.config import SupervisedConfig
from pdjax.distillation.objectives import choose_objective, student_head
from pdjax.envs.base import Env, finite_rows
from pdjax.errors import InputError
from pdjax.policy.heads import Head, Prediction
from pdjax.policy.networks import MLP, FeedForward, Params, Spread
from pdjax.policy.normalizer import Moments
from pdjax.policy.policy import Policy
from pdjax.policy.spaces import Discrete

_STORE_BYTES = 256 * 2**20
_WARMUP_UPDATES = 32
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
    teachers: Policy | Sequence[Policy], env: Env, config: SupervisedConfig
) -> Algorithm:
    """`step` is one round. Its metrics are the mean `loss` and the count of `faulty` samples."""
    pool = (teachers,) if isinstance(teachers, Policy) else tuple(teachers)
    if config.num_envs < len(pool):
        raise InputError(f"Each teacher needs an environment: set num_envs to {len(pool)} or more.")
    heads = [teacher.head for teacher in pool]
    loss_name, objective = choose_objective(heads, config)
    head = student_head(heads, objective)
    network = _student_network(head, loss_name, config, env)
    descent = Descent(config.optimizer)
    stage_lengths = np.array(config.stages(), np.int32)
    stage_starts = np.cumsum(stage_lengths, dtype=np.int32) - stage_lengths

    def init(key: Array) -> SupervisedState:
        params_key, env_key = jax.random.split(key)
        size = env.observation_space.size
        params, inputs = network.init(params_key, size), Moments.empty(size)
        memories = actors.teacher_memories(pool, config.num_envs)
        rollout = RolloutState.before_start(
            env, jax.random.split(env_key, config.num_envs), memories
        )
        obs = rollout.env.obs
        row = obs, jax.eval_shape(actors.pooled_labels, pool, obs, memories)[0]
        capacity = min(config.capacity, config.max_samples, _STORE_BYTES // row_bytes(row))
        return SupervisedState(
            policy=Policy(
                params, inputs.normalizer(), network, head, env.observation_space, env.task
            ),
            opt_state=descent.start(params).opt_state,
            rollout=rollout,
            store=Store.empty(row, max(capacity, config.samples_per_round)),
            inputs=inputs,
            score_gaps=Moments.empty(1),
            dart_noise=actors.no_dart_noise(head.space),
            round=jnp.int32(0),
        )

    def collect(key: Array, state: SupervisedState, refit: Array) -> tuple[SupervisedState, Array]:
        actor = actors.collecting_actor(pool, state.policy, config, state.round, state.dart_noise)
        rollout, trajectory = unroll(key, actor, env, state.rollout, config.steps_per_round)
        obs, label, faulty = jax.tree.map(
            lambda x: x.reshape(-1, *x.shape[2:]),
            (trajectory.obs, trajectory.extras, trajectory.step.faulty),
        )
        valid = ~faulty & finite_rows((obs, label.action))
        valid &= ~jnp.isnan(label.location).reshape(len(valid), -1).any(-1)
        if config.actor == "dart":  # These states are still unseen, so the errors are honest.
            noise = actors.dart_noise(head.space, state.policy.act(obs), label.action, valid)
            state = state._replace(dart_noise=jnp.where(state.round > 0, noise, 0))
        if isinstance(head.space, Discrete):
            gaps = state.score_gaps.update(_score_gap(label), valid & refit)
            state = state._replace(score_gaps=gaps)
        inputs = state.inputs.update(env.observation_space.flatten(obs), valid & refit)
        return state._replace(
            policy=state.policy.replace(normalizer=inputs.normalizer()),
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

    def learn(key: Array, state: SupervisedState, rates: Array) -> tuple[SupervisedState, Array]:
        def mean_loss(params: Params, indices: Array) -> Array:
            obs, label = state.store.take(indices)
            prediction, _ = state.policy.replace(params=params).predict(obs)
            return objective.loss(prediction, label, head, temperature(state)).mean()

        def update(student: Trainee, inputs: tuple[Array, Array]) -> tuple[Trainee, Array]:
            indices, rate = inputs
            return descent.step(student, lambda params: mean_loss(params, indices), rate)

        indices = state.store.draw_indices(key, (config.updates_per_round, config.batch_size))
        start = Trainee(state.policy.params, state.opt_state)
        student, losses = jax.lax.scan(update, start, (indices, rates * (state.store.size > 0)))
        (params, opt_state), loss = unless_diverged(start, student, student.params, losses.mean())
        return state._replace(policy=state.policy.replace(params=params), opt_state=opt_state), loss

    def step(key: Array, state: SupervisedState) -> tuple[SupervisedState, Metrics]:
        collect_key, learn_key = jax.random.split(key)
        stage = (state.round >= stage_starts).sum() - 1
        elapsed = state.round - jnp.asarray(stage_starts)[stage]
        length = jnp.asarray(stage_lengths)[stage]
        updates = elapsed * config.updates_per_round + jnp.arange(
            config.updates_per_round, dtype=float
        )
        decay = jnp.maximum(1 - updates / config.updates_per_round / length, 0)
        rates = config.learning_rate * decay * jnp.minimum((updates + 1) / _WARMUP_UPDATES, 1)
        # The normaliser moves only while the rate is high enough for the weights to follow it.
        state, faulty = collect(collect_key, state, refit=2 * elapsed < length)
        state, loss = learn(learn_key, state, rates.astype(jnp.float32))
        return state._replace(round=state.round + 1), {"loss": loss, "faulty": faulty}

    return Algorithm(init, step)


def _student_network(head: Head, loss_name: str, config: SupervisedConfig, env: Env) -> FeedForward:
    if config.network is None:
        spread: Spread | None = None
        if head.kind == "gaussian":  # Under NLL a per-state std would excuse the hardest states.
            spread = "constant" if loss_name == "nll" else "layer"
        return FeedForward(MLP(config.hidden, head.space.size, config.activation, spread=spread))
    return config.own_network(env.observation_space.size, head)


def _score_gap(label: Prediction) -> Array:
    """How far each row's best score is ahead of the runner-up, as `[N, 1]`."""
    scores = label.location
    is_best = jax.nn.one_hot(scores.argmax(-1), scores.shape[-1], dtype=bool)
    gap = scores.max(-1) - jnp.where(is_best, -jnp.inf, scores).max(-1)
    return jnp.where(jnp.isfinite(gap), gap, 0).reshape(len(gap), -1).mean(-1, keepdims=True)
