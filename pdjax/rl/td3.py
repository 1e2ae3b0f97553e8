"""The one actor-critic update. How actions reach the critics makes it TD3, DDPG or another."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from pdjax.core.algorithm import Algorithm
from pdjax.core.descent import Descent, polyak
from pdjax.core.returns import td_target
from pdjax.envs.base import Env
from pdjax.policy.heads import Head, Prediction
from pdjax.policy.networks import Params, Spread
from pdjax.policy.policy import Policy
from pdjax.policy.spaces import Box, Discrete
from pdjax.rl.config import GumbelTD3Config, TD3Config, TD3FamilyConfig
from pdjax.rl.experience import action_features
from pdjax.rl.exploration import Explorer, epsilon_explorer, noisy_explorer
from pdjax.rl.networks import Critic, Networks
from pdjax.rl.off_policy import Agent, Context, Noise, Rule, Transitions, off_policy

# Where a tanh, a clip or a softmax saturates, only this pull gives the actor a gradient.
_PULL_BACK, _SATURATED = 1e-2, {"tanh": 2.5, "logits": 3.0}


class Choice(NamedTuple):
    action: Array  # As a critic reads it.
    log_density: Array | None = None  # Of an actor that is paid for its entropy.


Chooser = Callable[[Array, Head, Prediction], Choice]  # Given `[batch, action size]` noise first.


class Temperature(NamedTuple):
    """The price of entropy, in units of the size of rewards."""

    initial: float
    learning_rate: float
    target_entropy: float


class ActorKind(NamedTuple):
    head: Head
    explorer: Explorer
    for_actor: Chooser  # Differentiable.
    for_target: Chooser
    noise: Noise = jax.random.normal
    spread: Spread | None = None
    temperature: Temperature | None = None  # With one, targets use the actor itself, not a copy.


def actor_critic(
    env: Env, config: TD3FamilyConfig, networks: Networks, kind: ActorKind
) -> Algorithm:
    critic = Critic(networks.dense(config.critic_hidden, 1, norm="rms"))
    critics, soft = jax.vmap(critic, (0, None, None)), kind.temperature
    descent, critic_descent = Descent(config.optimizer), Descent(config.optimizer, stacked=True)

    def init(key: Array) -> tuple[Policy, Agent]:
        keys = jax.random.split(key, 1 + config.critics)
        policy = networks.policy(keys[0], kind.head, kind.spread)
        size = networks.space.size + env.action_space.size
        critic_params = jax.vmap(lambda key: critic.init(key, size))(keys[1:])
        return policy, Agent(
            actor=descent.start(policy.params),
            critics=critic_descent.start(critic_params),
            targets=(None if soft else policy.params, critic_params),
            log_temperature=soft and jnp.log(jnp.float32(soft.initial)),
        )

    def update(
        agent: Agent, batch: Transitions, noise: Array, context: Context, count: Array
    ) -> tuple[Agent, Array]:
        head, inputs = context.policy.head, context.normalizer(batch.inputs)

        def values(params: Params, inputs: Array, choice: Choice) -> Array:
            q_values = critics(params, inputs, choice.action)
            if agent.log_temperature is None or choice.log_density is None:
                return q_values
            price = jnp.exp(agent.log_temperature) * context.reward_size
            return q_values - price * choice.log_density[None]

        target_actor, target_critics = agent.targets
        later = context.predict(agent.actor.params if soft else target_actor, batch.next_inputs)
        next_inputs = context.normalizer(batch.next_inputs)
        next_values = values(target_critics, next_inputs, kind.for_target(noise[0], head, later))
        target = td_target(batch.reward, batch.discount, next_values)

        def critic_loss(params: Params) -> Array:
            errors = critics(params, inputs, batch.action) - target[None]
            return jnp.square(errors / context.value_size).mean()

        assert agent.critics is not None
        rates = critic.rates(agent.critics.params, config.critic_learning_rate, context.value_size)
        trained, loss = critic_descent.step(agent.critics, critic_loss, rates)

        def actor_loss(params: Params) -> tuple[Array, Choice]:
            prediction = context.predict(params, batch.inputs)
            choice = kind.for_actor(noise[1], head, prediction)
            judges = trained.params if soft else jax.tree.map(lambda x: x[:1], trained.params)
            value = values(judges, inputs, choice).min(0)
            loss = _PULL_BACK * _saturation(head, prediction) - value / context.value_size
            return loss.mean(), choice

        def improve_actor(agent: Agent) -> Agent:
            actor, (_, choice) = descent.step(agent.actor, actor_loss, config.learning_rate, True)
            if soft is None or agent.log_temperature is None:
                return agent._replace(actor=actor)
            shortfall = soft.target_entropy + choice.log_density.mean() / head.space.size
            change = (soft.learning_rate * jnp.clip(shortfall, -1, 1)).astype(jnp.float32)
            return agent._replace(actor=actor, log_temperature=agent.log_temperature + change)

        due = context.actor_learns & ((count + 1) % config.policy_delay == 0)
        agent = jax.lax.cond(due, improve_actor, lambda agent: agent, agent)
        online = None if soft else agent.actor.params, trained.params
        targets = polyak(agent.targets, online, config.tau)
        return agent._replace(critics=trained, targets=targets), loss

    return off_policy(env, config, networks, Rule(init, kind.explorer, update, kind.noise))


def _saturation(head: Head, prediction: Prediction) -> Array:
    location = prediction.location
    if isinstance(head.space, Discrete):
        size, limit = jnp.abs(head.space.untable(location)), _SATURATED["logits"]
    elif head.bounding == "tanh":
        size, limit = jnp.abs(location), _SATURATED["tanh"]
    else:
        size, limit = jnp.abs(head.space.to_unit(head.unclipped(location))), 1
    return jnp.square(jax.nn.relu(size - limit)).sum(-1)


def td3(env: Env, config: TD3Config, networks: Networks) -> Algorithm:
    """TD3, and with one critic, no delay and no target noise, DDPG."""
    space = env.action_space
    assert isinstance(space, Box)

    def plain(noise: Array, head: Head, prediction: Prediction) -> Choice:
        return Choice(action_features(space, prediction.action))

    def smoothed(noise: Array, head: Head, prediction: Prediction) -> Choice:
        action, limit = action_features(space, prediction.action), config.target_noise_clip
        return Choice(
            jnp.clip(action + jnp.clip(config.target_noise * noise, -limit, limit), -1, 1)
        )

    kind = ActorKind(Head(space, bounding="tanh"), noisy_explorer(space, config), plain, smoothed)
    return actor_critic(env, config, networks, kind)


def hard_gumbel_softmax(logits: Array, gumbel_noise: Array) -> Array:
    """A one-hot sample of `softmax(logits)`, with the gradient of the soft sample."""
    noisy = logits + gumbel_noise
    soft = jax.nn.softmax(noisy)
    hard = jax.nn.one_hot(noisy.argmax(-1), logits.shape[-1], dtype=logits.dtype)
    return hard + (soft - jax.lax.stop_gradient(soft))


def gumbel_td3(env: Env, config: GumbelTD3Config, networks: Networks) -> Algorithm:
    space = env.action_space
    assert isinstance(space, Discrete)

    def sampled(noise: Array, head: Head, prediction: Prediction) -> Choice:
        return Choice(space.untable(hard_gumbel_softmax(prediction.location, space.table(noise))))

    def greedy(noise: Array, head: Head, prediction: Prediction) -> Choice:
        return Choice(action_features(space, prediction.action))

    explorer = epsilon_explorer(space, config, networks.init is not None)
    kind = ActorKind(Head(space, "logits"), explorer, sampled, greedy, jax.random.gumbel)
    return actor_critic(env, config, networks, kind)
