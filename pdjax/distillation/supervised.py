"""Supervised distillation: collect states, have the teacher label them, fit the student."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from pdjax.core.algorithm import Algorithm, Metrics
from pdjax.core.rollout import RolloutState, Sensed, rows, unroll
from pdjax.core.store import Store, row_bytes
from pdjax.core.teacher import TeacherLike
from pdjax.distillation import actors
from pdjax.distillation.augmentation import augmented
from pdjax.distillation.config import SupervisedConfig
from pdjax.distillation.fitting import Fitter, StageProgress
from pdjax.distillation.objectives import SHARPNESS, score_gap
from pdjax.distillation.students import FeedForwardStudent, Row, StudentSpec
from pdjax.envs.base import Env
from pdjax.envs.masks import finite_rows
from pdjax.errors import InputError, option
from pdjax.policy.normalizer import Moments
from pdjax.policy.policy import Policy
from pdjax.policy.spaces import Discrete

_MOST_AUGMENTED = 2**16  # Rows in a round.


class SupervisedState(NamedTuple):
    policy: Policy
    opt_state: optax.OptState
    rollout: RolloutState
    store: Store  # Of `Row`.
    inputs: Moments
    score_gaps: Moments
    dart_noise: Array
    round: Array


def supervised_distillation(
    teachers: TeacherLike, env: Env, config: SupervisedConfig, init: Policy | None = None
) -> Algorithm:
    """`step` is one round. Its metrics are the mean `loss` and `reward`, and the `faulty` count.

    `teachers` is a policy, or a list of them to pool. `init` is a student to continue from. It
    keeps its network, head, normaliser and pruning.
    """
    distillation = DistillationRound(teachers, env, config, init)

    def step(key: Array, state: SupervisedState) -> tuple[SupervisedState, Metrics]:
        progress = distillation.fitter.progress(state.round)
        return distillation.step(key, state, progress, refit=progress.early)

    return Algorithm(distillation.init, step)


class DistillationRound:
    """Collecting and fitting, on whatever schedule the caller keeps."""

    def __init__(
        self, teachers: TeacherLike, env: Env, config: SupervisedConfig, init: Policy | None = None
    ) -> None:
        self._teacher, self._env, self._config = actors.teacher_for(teachers, config), env, config
        self._space, self._init = self._teacher.heads[0].space, init
        if self._teacher.has_memory and (config.label_share < 1 or config.augmentation):
            name = option("augmentation" if config.augmentation else "label_share")
            raise InputError(f"A teacher with memory must see each step in turn. Leave {name} out.")
        self.spec, self.fitter = StudentSpec(self._teacher.heads, env, config), Fitter(config)

    def init(self, key: Array) -> SupervisedState:
        env, config = self._env, self._config
        params_key, env_key = jax.random.split(key)
        inputs, noise = Moments.empty(self.spec.frame_size), actors.no_dart_noise(self._space)
        policy = self._init or self.spec.new_policy(params_key, inputs.normalizer())
        act, memory = actors.collecting_actor(self._teacher, policy, config, jnp.int32(0), noise)
        keys = jax.random.split(env_key, config.num_envs)
        rollout = RolloutState.before_start(env, keys, memory, staggered=config.is_wide)

        def first_rows() -> Row:
            step = act(key, Sensed(rollout.env.obs, rollout.env.obs), memory)[2], rollout.ended
            labelled, flags = jax.tree.map(lambda x: x[None], step)
            return self.spec.student(policy, jnp.ones(())).to_store(_row(labelled), flags, flags)[0]

        row = jax.eval_shape(first_rows)
        capacity = min(config.capacity, config.max_samples, config.store_bytes // row_bytes(row))
        return SupervisedState(
            policy=policy,
            opt_state=self.fitter.init(policy.params),
            rollout=rollout,
            store=Store.empty(row, max(capacity, config.samples_per_round)),
            inputs=inputs,
            score_gaps=Moments.empty(1),
            dart_noise=noise,
            round=jnp.int32(0),
        )

    def step(
        self, key: Array, state: SupervisedState, progress: StageProgress, refit: Array
    ) -> tuple[SupervisedState, Metrics]:
        """`refit` says whether the normaliser and the temperature follow the new samples."""
        collect_key, learn_key = jax.random.split(key)
        state, metrics = self.collect(collect_key, state, refit)
        config, store = self._config, state.store
        if config.augmentation:
            count = min(config.updates_per_round * config.batch_size // 6 + 2, _MOST_AUGMENTED)
            players, noise_key = (self._teacher, state.policy), jax.random.fold_in(key, 2)
            store = augmented(noise_key, store, *players, config.augmentation, count)
        policy, opt_state, loss = self.fitter.fit_policy(
            learn_key, self.student(state), state.opt_state, store, progress
        )
        learned = state._replace(policy=policy, opt_state=opt_state, round=state.round + 1)
        return learned, metrics | {"loss": loss}

    def student(self, state: SupervisedState) -> FeedForwardStudent:
        config, temperature = self._config, SHARPNESS * state.score_gaps.mean[0] + 1e-12
        if config.temperature is not None:
            temperature = jnp.asarray(config.temperature)
        elif config.stochastic and all(head.kind == "logits" for head in self._teacher.heads):
            temperature = jnp.array(1.0)
        return self.spec.student(state.policy, temperature)

    def collect(
        self, key: Array, state: SupervisedState, refit: Array
    ) -> tuple[SupervisedState, Metrics]:
        env, config, policy = self._env, self._config, state.policy
        actor = actors.collecting_actor(
            self._teacher, policy, config, state.round, state.dart_noise
        )
        rollout, played = unroll(
            key, actor, env, state.rollout, config.steps_per_round, privileged=True
        )
        labelled, faulty = rows((played.extras, played.step.faulty))
        obs, label = labelled.given.obs, labelled.label
        valid = labelled.asked & ~faulty & finite_rows((labelled.given, label.action))
        valid &= ~jnp.isnan(label.location).reshape(len(valid), -1).any(-1)
        if config.actor == "dart":  # These states are still unseen, so the errors are honest.
            noise = actors.dart_noise(self._space, labelled.students_action, label.action, valid)
            state = state._replace(dart_noise=jnp.where(state.round > 0, noise, 0))
        if isinstance(self._space, Discrete):
            gaps = state.score_gaps.update(score_gap(label), valid & refit)
            state = state._replace(score_gaps=gaps)
        if self._init is None:
            frames = policy.view.frame(env.observation_space, env.observation_space.flatten(obs))
            inputs = state.inputs.update(frames, valid & refit)
            policy = policy.replace(normalizer=self.spec.encoder.normalizer(inputs))
            state = state._replace(policy=policy, inputs=inputs)
        done = played.step.done
        stored = self.student(state).to_store(_row(played.extras), done, valid.reshape(done.shape))
        # A round without one sound label is wholly faulty, however few were asked for.
        faults = ~valid & ~rows(played.step.resetting) & (labelled.asked | ~valid.any())
        metrics = {"faulty": faults.sum(), "reward": played.step.reward.mean()}
        return state._replace(rollout=rollout, store=state.store.add(*stored)), metrics


def _row(step: actors.LabelledStep) -> Row:
    return Row(step.given.obs, step.label, step.given.memory)
