"""HMAT's teacher: TD3 over *what* and *when* to advise, from a batch of student lifetimes.

The teacher is an ordinary policy. Its action is *what*, then a score each for keeping the
student's action and for advising.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from pdjax.core.algorithm import Algorithm, Metrics
from pdjax.core.rollout import rows
from pdjax.core.store import Store
from pdjax.envs.team_env import AgentSpaces
from pdjax.policy.heads import Head, Prediction
from pdjax.policy.normalizer import Moments
from pdjax.policy.policy import Policy
from pdjax.policy.spaces import Box, Shape
from pdjax.rl.config import TD3Config
from pdjax.rl.networks import Networks
from pdjax.rl.off_policy import Agent, Context, Rule, Transitions, round_of_updates
from pdjax.rl.td3 import Choice, actor_critic, deterministic_actor, hard_gumbel_softmax
from pdjax.teaching.classroom import Advice, Advisor, Briefing, Classroom, Lifetime, Report
from pdjax.teaching.config import TeachingConfig

_REACH = 0.5  # How far *what* can move the adviser's own choice, in units of half the range.
_FIRST_GROUPS = 50  # The teacher learns once it has more.


class HMATState(NamedTuple):
    policy: Policy  # The teacher.
    agent: Agent
    replay: Store  # A row is a group: one student's decisions in one round.
    inputs: Moments
    rewards: Moments
    lifetimes: Lifetime
    round: Array


def teacher_spaces(classroom: Classroom) -> AgentSpaces:
    actions = Box.between(-1, 1, (classroom.action_size + 2,))
    return AgentSpaces(Box((classroom.observation_size,)), actions, None)


def taught(teacher: Policy, config: TeachingConfig) -> Advisor:
    """A trained teacher keeps the noise on *what*, since students learn from its variety."""
    return jax.tree_util.Partial(_advise, teacher, config, 0.0, False)


def _advise(
    teacher: Policy,
    config: TeachingConfig,
    redraw: Any,
    uniform: Any,
    key: Array,
    briefing: Briefing,
) -> Advice:
    action, keys = teacher.act(briefing.observation), jax.random.split(key, 4)
    what, shape = action[:, :-2], action.shape[:1]
    noisy = what + config.teacher_noise / _REACH * jax.random.normal(
        keys[0], what.shape, jnp.float32
    )
    anywhere = jax.random.uniform(keys[1], what.shape, jnp.float32, -1, 1)
    what = jnp.where(uniform, anywhere, jnp.clip(noisy, -1, 1)).astype(jnp.float32)
    redrawn = uniform | jax.random.bernoulli(keys[2], redraw, shape)
    given = jnp.where(
        redrawn, jax.random.bernoulli(keys[3], 0.5, shape), action[:, -1] > action[:, -2]
    )
    advised = jnp.clip(briefing.suggested + _REACH * what, -1, 1)
    return Advice(given, advised, _choice(what, jnp.stack([~given, given], -1).astype(jnp.float32)))


def _choice(what: Array, when: Array) -> Array:
    return jnp.concatenate([what, when], axis=-1)


def _teachers_rule(networks: Networks, space: Box, config: TD3Config, anchor: Any) -> Rule:
    """Updates take batches of groups. *What* is smoothed in targets; *when* is a Gumbel sample."""
    kind = deterministic_actor(space, config)

    def sampled(noise: Array, head: Head, prediction: Prediction) -> Choice:
        when = hard_gumbel_softmax(prediction.location[:, -2:], noise[:, -2:])
        return Choice(_choice(prediction.action[:, :-2], when))

    def greedy(noise: Array, head: Head, prediction: Prediction) -> Choice:
        when = jax.nn.one_hot(prediction.location[:, -2:].argmax(-1), 2, dtype=jnp.float32)
        return Choice(_choice(kind.for_target(noise, head, prediction).action[:, :-2], when))

    def straying(prediction: Prediction) -> Array:
        return jnp.asarray(anchor * jnp.square(prediction.action[:, :-2]).sum(-1))

    def noise(key: Array, shape: Shape) -> Array:
        normal_key, gumbel_key = jax.random.split(key)
        half = shape[0], *shape[2:]
        target = jax.random.normal(normal_key, half, jnp.float32)
        return jnp.stack([target, jax.random.gumbel(gumbel_key, half, jnp.float32)], axis=1)

    return actor_critic(
        config,
        networks,
        kind._replace(for_actor=sampled, for_target=greedy, noise=noise, penalty=straying),
    )


def groups_of(report: Report, last: Array, gamma: Any) -> Transitions:
    """`[lifetimes * students, decisions, ...]`, from a batch of reports."""
    inputs, action, next_inputs = (
        jnp.concatenate(jax.tree.leaves(part))
        for part in (report.observations, report.choices, report.next_observations)
    )
    reward = jnp.tile(report.reward, len(report.observations))[:, None]
    reward = jnp.broadcast_to(reward, inputs.shape[:2])
    return Transitions(inputs, action, reward, jnp.full_like(reward, gamma * ~last), next_inputs)


def hmat(classroom: Classroom, config: TeachingConfig) -> Algorithm:
    """`step` is one round of `num_envs` lifetimes, which restart together.

    Its metrics are those of `Report.metrics`.
    """
    spaces, count = teacher_spaces(classroom), config.num_envs
    learning = TD3Config(
        hidden=config.teacher_hidden,
        critic_hidden=config.teacher_hidden,
        optimizer=config.optimizer,
        learning_rate=config.teacher_learning_rate,
        critic_learning_rate=config.teacher_critic_learning_rate,
        tau=config.tau,
        batch_size=config.teacher_groups,
        updates_per_round=config.teacher_updates,
    )
    assert isinstance(spaces.action_space, Box)
    rule = _teachers_rule(
        Networks(spaces, learning, None), spaces.action_space, learning, config.anchor
    )

    def init(key: Array) -> HMATState:
        policy, agent = rule.init(key)
        lives = jax.tree.map(jnp.zeros_like, jax.eval_shape(classroom.start_batch, key))
        round = jnp.int32(0)
        example = jax.eval_shape(
            lambda: groups_of(
                classroom.batch_round(key, lives, round, taught(policy, config))[1], round > 0, 0
            )
        )
        replay = Store.empty(example, config.capacity or config.rounds * len(example.reward))
        inputs, rewards = Moments.empty(spaces.observation_space.size), Moments.empty(1)
        return HMATState(policy, agent, replay, inputs, rewards, lives, round)

    def learn(key: Array, state: HMATState) -> Agent:
        """Rewards are centred, which changes nothing that a teacher can: lifetimes are equal."""
        decisions, mean = state.replay.rows.reward.shape[1], state.rewards.mean[0]

        def update(agent: Agent, groups: Transitions, *rest: Any) -> tuple[Agent, Array]:
            batch = rows(groups)
            return rule.update(agent, batch._replace(reward=batch.reward - mean), *rest)

        def noise(key: Array, shape: Shape) -> Any:
            return rule.noise and rule.noise(key, (*shape[:2], shape[2] * decisions))

        horizon = 1 / jnp.maximum(1 - config.teacher_gamma, 1 / config.lifetime_rounds)
        centred = state.rewards._replace(mean=jnp.zeros(1, jnp.float32))
        context = Context.of(
            state.policy, state.inputs.normalizer(), centred, horizon, jnp.array(True)
        )
        # As many updates for each lifetime as if they ran one after another.
        calls = state.round * count // config.teacher_every
        grouped = rule._replace(update=update, noise=noise)

        def call(index: Array, agent: Agent) -> Agent:
            own_key = jax.random.fold_in(key, index)
            return round_of_updates(
                own_key, agent, state.replay, context, index, learning, grouped
            )[0]

        first = (state.round - 1) * count // config.teacher_every
        last = jnp.where(state.replay.size > _FIRST_GROUPS, calls, first)
        agent: Agent = jax.lax.fori_loop(first, last, call, state.agent)
        return agent

    @jax.default_matmul_precision("highest")
    def step(key: Array, state: HMATState) -> tuple[HMATState, Metrics]:
        start_key, round_key, learn_key = jax.random.split(key, 3)
        round = state.round % config.lifetime_rounds
        lives = jax.lax.cond(
            round == 0, lambda: classroom.start_batch(start_key), lambda: state.lifetimes
        )
        uniform = (
            state.inputs.weight < config.teacher_uniform_groups * state.replay.rows.reward.shape[1]
        )
        advisor = jax.tree_util.Partial(_advise, state.policy, config, config.redraw, uniform)
        lives, report = classroom.batch_round(round_key, lives, round, advisor)
        groups = groups_of(report, round == config.lifetime_rounds - 1, config.teacher_gamma)
        flat, valid = rows(groups), jnp.ones(groups.reward.size, bool)
        inputs = state.inputs.update(flat.inputs, valid)
        state = state._replace(
            policy=state.policy.replace(normalizer=inputs.normalizer()),
            replay=state.replay.add(groups, valid[: len(groups.reward)]),
            inputs=inputs,
            rewards=state.rewards.update(flat.reward[:, None], valid),
            lifetimes=lives,
            round=state.round + 1,
        )
        agent = learn(learn_key, state)
        state = state._replace(policy=state.policy.replace(params=agent.actor.params), agent=agent)
        return state, report.metrics

    return Algorithm(init, step)
