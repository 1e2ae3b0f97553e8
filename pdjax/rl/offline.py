"""An off-policy rule's updates on a fixed dataset, in place of a replay."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from pdjax.core.algorithm import Algorithm, Metrics
from pdjax.core.dataset import Dataset
from pdjax.core.store import Store
from pdjax.errors import InputError
from pdjax.policy.normalizer import Moments
from pdjax.policy.policy import Policy
from pdjax.rl.config import OffPolicyConfig
from pdjax.rl.experience import action_features
from pdjax.rl.off_policy import Agent, Context, Rule, Transitions, round_of_updates

_LONGEST_HORIZON = 1000


class OfflineState(NamedTuple):
    policy: Policy
    agent: Agent
    replay: Store
    rewards: Moments
    round: Array


def offline(dataset: Dataset, config: OffPolicyConfig, rule: Rule) -> Algorithm:
    for name in ("rewards", "next_observations", "terminations"):
        if name not in dataset.fields:
            raise InputError(f"{config.name} needs {name}, which the dataset is missing.")
    if config.n_step != 1:
        raise InputError("Targets from a dataset sum one reward. Leave n_step out.")

    def init(key: Array) -> OfflineState:
        flatten, space = dataset.observation_space.flatten, dataset.action_space
        steps = Transitions(
            inputs=flatten(dataset.observations),
            action=jnp.clip(action_features(space, dataset.actions), -1, 1),
            reward=jnp.asarray(dataset.rewards, jnp.float32),
            discount=jnp.where(dataset.fields["terminations"], 0, config.gamma).astype(jnp.float32),
            next_inputs=flatten(dataset.next_observations),
            label=jnp.clip(action_features(space, dataset.labels), -1, 1),
        )
        policy, agent = rule.init(key)
        policy = policy.replace(normalizer=Moments.of(steps.inputs).normalizer())
        rewards = Moments.of(steps.reward[:, None])
        return OfflineState(policy, agent, Store.holding(steps), rewards, jnp.int32(0))

    @jax.default_matmul_precision("highest")
    def step(key: Array, state: OfflineState) -> tuple[OfflineState, Metrics]:
        policy, horizon = state.policy, 1 / jnp.maximum(1 - config.gamma, 1 / _LONGEST_HORIZON)
        assert policy.normalizer is not None
        learns = state.round >= config.critic_only_rounds(continuing=False)
        context = Context.of(policy, policy.normalizer, state.rewards, horizon, learns)
        agent, loss = round_of_updates(
            key, state.agent, state.replay, context, state.round, config, rule
        )
        policy = policy.replace(params=rule.acting(agent.actor.params))
        return state._replace(policy=policy, agent=agent, round=state.round + 1), {"loss": loss}

    return Algorithm(init, step)
