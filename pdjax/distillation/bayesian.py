"""Bayesian Policy Distillation (Kim et al., 2026): TD3 and cloning, with a self-pruning actor."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from pdjax.core.algorithm import Algorithm
from pdjax.core.dataset import Dataset
from pdjax.core.pruning import marked_as_pruned
from pdjax.core.rollout import Actor
from pdjax.core.teacher import Teacher, TeacherLike
from pdjax.distillation import actors
from pdjax.distillation.config import BPDConfig
from pdjax.distillation.variational import VariationalMLP
from pdjax.envs.base import Env
from pdjax.envs.masks import finite_rows, select
from pdjax.errors import InputError, option
from pdjax.policy.networks import Memory
from pdjax.policy.policy import Policy
from pdjax.policy.spaces import Box, Observation, Shape
from pdjax.policy.wrap import HasSpaces
from pdjax.rl.actor_critic import Choice, Training, Value, actor_critic, deterministic_actor
from pdjax.rl.experience import action_features
from pdjax.rl.exploration import Explorer
from pdjax.rl.networks import Networks
from pdjax.rl.off_policy import Agent, Context, Rule, Transitions, off_policy
from pdjax.rl.offline import offline

_TEACHERS_SHARE = 0.05  # Of a live run, before the student takes the controls.


def kl_share(progress: Array, ramp: float | Array) -> Array:
    """How much of the KL penalty applies, `progress` of the way through the run."""
    return jnp.minimum(progress / ramp, 1)


def bayesian_distillation(
    source: Dataset | TeacherLike, env: Env | None, config: BPDConfig
) -> Algorithm:
    """From a dataset, which needs no `env`; or from teachers, who label the student's own states.

    `step` is one round, and its `loss` is the critics'. `state.policy` is the pruned actor.
    """
    if isinstance(source, Dataset):
        return offline(source, config, _rule(source, config, Networks(source, config, None)))
    assert env is not None
    teacher, networks = actors.teacher_for(source, config), Networks(env, config, None)
    rule = _rule(env, config, networks)
    rule = rule._replace(explorer=_labelling(rule.explorer, teacher, config), labelled=True)
    return off_policy(env, config, networks, rule)


def _rule(spaces: HasSpaces, config: BPDConfig, networks: Networks) -> Rule:
    space = spaces.action_space
    if not isinstance(space, Box) or not space.is_bounded:
        raise InputError(
            f"bpd needs bounded real actions, not {space}. For a dataset that does not record "
            f"its bounds, pass {option('env')}; for other actions, use shrink."
        )
    kind, updates = deterministic_actor(space, config), config.rounds * config.updates_per_round

    def loss(
        actor: VariationalMLP,
        batch: Transitions,
        normal: Array,
        context: Context,
        count: Array,
        value: Value,
    ) -> Array:
        assert batch.label is not None
        inputs = context.normalizer(batch.inputs)
        action = jnp.tanh(actor.sample(normal, inputs, config.activation))
        q_values = value(Choice(action))
        size = jax.lax.stop_gradient(jnp.abs(q_values).mean()) + 1e-3 * context.value_size
        penalty = config.kl_weight * kl_share(count / updates, config.kl_ramp) * actor.kl()
        error = jnp.square(action - batch.label).mean()
        return error - config.value_weight * q_values.mean() / size + penalty

    def pace(count: Array) -> Array:
        left = (1 - count / updates) / jnp.maximum(1 - config.kl_ramp, 1e-6)
        return config.final_pace + (1 - config.final_pace) * jnp.clip(left, 0, 1)

    def noise(key: Array, shape: Shape) -> tuple[Array, Array]:
        """For the target, and for the actor's units. Theirs meets other rows at each update."""
        (count, _, batch, size), (target_key, actor_key) = shape, jax.random.split(key)
        units = kind.noise(actor_key, (1, batch, sum(config.hidden) + size))
        return kind.noise(target_key, (count, batch, size)), units

    training = Training(
        start=lambda key, policy: VariationalMLP.like(key, policy.params),
        acting=lambda actor: actor.pruned(config.threshold),
        loss=loss,
        pace=pace,
    )
    rule = actor_critic(config, networks, kind._replace(noise=noise, training=training))

    def init(key: Array) -> tuple[Policy, Agent]:
        policy, agent = rule.init(key)
        return marked_as_pruned(policy), agent

    return rule._replace(init=init)


def _labelling(explorer: Explorer, teacher: Teacher, config: BPDConfig) -> Explorer:
    def labelling_explorer(student: Policy, samples: Array) -> Actor:
        own = explorer(student, samples)
        teachers_turn = samples <= _TEACHERS_SHARE * config.rounds * config.samples_per_round

        def act(key: Array, obs: Observation, memory: Memory) -> tuple[Array, Memory, Any]:
            action, noise, _ = own.act(key, obs, memory[0])
            label, memories = teacher.label(jax.random.fold_in(key, 2), obs, memory[1])
            # A label that is not finite is also the action, which marks the step as faulty.
            action = select(teachers_turn | ~finite_rows(label.action), label.action, action)
            return action, (noise, memories), action_features(student.action_space, label.action)

        return Actor(act, (own.initial_memory, teacher.initial_memory(config.num_envs)))

    return labelling_explorer
