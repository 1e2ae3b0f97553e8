"""The one on-policy learner: PPO, and with other settings or hooks, REINFORCE, GASIL and PPD."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from pdjax.core import returns
from pdjax.core.algorithm import Algorithm, Metrics
from pdjax.core.optimizers import Optimizer, TrainState, unless_diverged
from pdjax.core.pruning import sparing_pruned
from pdjax.core.rollout import Actor
from pdjax.core.store import take
from pdjax.envs.base import Env
from pdjax.errors import InputError
from pdjax.policy.heads import Head, Prediction
from pdjax.policy.networks import LOG_STD, Memory, Params
from pdjax.policy.normalizer import Normalizer
from pdjax.policy.policy import Policy
from pdjax.policy.spaces import Box, Observation
from pdjax.rl import replaying
from pdjax.rl.config import OnPolicyConfig
from pdjax.rl.experience import Collector, Experience
from pdjax.rl.networks import Critic, Networks, log_stds

_CONTINUED_PACE = 0.02  # A trained policy with a small std can be undone by one full step.


class Bonus(NamedTuple):
    """A hook that adds to the rewards that are learned from, never to reported returns."""

    init: Callable[[Array], Any]
    step: Callable[[Array, Any, Experience, Normalizer], tuple[Any, Array]]


class Guide(NamedTuple):
    """A hook through which a teacher adds to the loss and to the rewards. Rounds come last."""

    initial_memory: Memory
    # Given a key, observations, memory and the actor's head, prediction and draw: a label, a
    # reward and the next memory.
    advise: Callable[..., tuple[Any, Array, Memory]]
    # From a key, the experience and the advised rewards: the rewards to learn from.
    reward: Callable[[Array, Experience, Array, Array], Array]
    # For each row, from the prediction, label, log ratio and what advantages were divided by.
    loss: Callable[[Prediction, Any, Array, Array, Array], Array]


class _Extras(NamedTuple):
    draw: Array
    log_probability: Array
    label: Any = None
    advised_reward: Array | None = None
    given: replaying.Given | None = None  # If the policy has memory, noise or delay.


class OnPolicyState(NamedTuple):
    policy: Policy
    train_state: TrainState  # Of the pair (the actor's parameters, the critic's).
    collector: Collector
    bonus: Any
    pace: Array  # The share of its learning rate that the actor is allowed.
    round: Array


class _Batch(NamedTuple):
    inputs: Array
    draw: Array
    log_probability: Array
    advantage: Array
    target: Array
    weight: Array
    label: Any
    given: replaying.Given | None
    after_end: Array


def clipped_surrogate(log_ratio: Array, advantage: Array, clip: float | Array) -> Array:
    """PPO's loss for each row. At a ratio of 1 its gradient is REINFORCE's."""
    ratio = jnp.exp(jnp.minimum(log_ratio, 20))
    return -jnp.minimum(ratio * advantage, jnp.clip(ratio, 1 - clip, 1 + clip) * advantage)


def on_policy(
    env: Env,
    config: OnPolicyConfig,
    networks: Networks,
    bonus: Bonus | None = None,
    guide: Guide | None = None,
) -> Algorithm:
    space, real = networks.space, isinstance(env.action_space, Box)
    if not real and not (config.initial_std is None and config.final_std is None):
        raise InputError(f"{env} has discrete actions, which have no std. Leave that option out.")
    head = Head(env.action_space, "gaussian", "scale") if real else Head(env.action_space, "logits")
    critic = Critic(networks.dense(config.critic_hidden, 1))
    optimizer = Optimizer(config.optimizer, (config.learning_rate, config.critic_learning_rate))
    default_entropy_weight = 0 if real else 0.01
    entropy_weight = (
        default_entropy_weight if config.entropy_weight is None else config.entropy_weight
    )
    scheduled = config.final_std is not None
    first_std = networks.default_std if config.initial_std is None else config.initial_std
    restarted_std = first_std if scheduled or config.initial_std is not None else None
    waiting_rounds = config.critic_only_rounds(networks.init is not None and config.baseline)

    memory = guide.initial_memory if guide else ()
    length = replaying.sequence_length(networks.init, config.steps_per_round)
    if networks.is_limited:
        assert networks.init is not None and guide is None
        memory = replaying.initial_memory(networks.init, config.num_envs)

    def init(key: Array) -> OnPolicyState:
        policy_key, critic_key, env_key, bonus_key = (jax.random.fold_in(key, i) for i in range(4))
        policy = networks.policy(policy_key, head, "constant" if real else None, restarted_std)
        critic_params = critic.init(critic_key, space.size) if config.baseline else {}
        return OnPolicyState(
            policy=policy,
            train_state=optimizer.start((policy.params, critic_params)),
            collector=Collector.start(env_key, env, space, config.num_envs, memory, config.is_wide),
            bonus=bonus and bonus.init(bonus_key),
            pace=jnp.float32(_CONTINUED_PACE if networks.init else 1),
            round=jnp.int32(0),
        )

    def sampling_actor(policy: Policy) -> Actor:
        def act(key: Array, obs: Observation, memory: Memory) -> tuple[Array, Memory, Any]:
            if networks.is_limited:
                prediction, given, memory = replaying.answer(key, policy, obs, memory)
            else:
                prediction, given = policy.forward(obs)[0], None
            draw = policy.head.draw(key, prediction)
            extras = _Extras(draw, policy.head.log_probability(prediction, draw), given=given)
            action = policy.head.action_of(draw)
            if guide is not None:
                label, reward, memory = guide.advise(
                    jax.random.fold_in(key, 1), obs, memory, policy.head, prediction, draw
                )
                extras = extras._replace(label=label, advised_reward=reward)
            return action, memory, extras

        return Actor(act, memory)

    def rows_to_learn(
        state: OnPolicyState, experience: Experience, normalizer: Normalizer
    ) -> tuple[_Batch, Array]:
        """The rows, and what their advantages were divided by."""
        values = jnp.zeros((2, *experience.reward.shape), jnp.float32)
        if config.baseline:
            both = jnp.stack([experience.inputs, experience.next_inputs])
            values = critic(state.train_state.params[1], normalizer(both))
        value, next_value = values
        gae_lambda = config.gae_lambda if config.baseline else 1
        advantage = returns.advantages(
            experience.reward,
            value,
            next_value,
            experience.terminated,
            experience.cut,
            config.gamma,
            gae_lambda,
        )
        target, valid = advantage + value, experience.valid
        if config.baseline:
            advantage -= _mean(advantage, valid)
        (draw, log_probability, label, _, given), unit = experience.extras, _size(advantage, valid)
        batch = experience.inputs, draw, log_probability, advantage / unit, target, valid, label
        steps = _Batch(*batch, given, jnp.roll(experience.done, 1, axis=0))
        return replaying.in_sequences(steps, length), unit

    def learn(
        key: Array, state: OnPolicyState, data: _Batch, unit: Array, normalizer: Normalizer
    ) -> tuple[OnPolicyState, Array]:
        remaining = optax.linear_schedule(1, 0, config.rounds)(state.round)
        scale = _size(data.target, data.weight)
        actor_params, critic_params = state.train_state.params
        actor_learns = state.round >= waiting_rounds
        actor_rate = config.learning_rate * remaining * state.pace * actor_learns
        by_part = {
            name: 0 if scheduled and name == LOG_STD else actor_rate for name in actor_params
        }
        rates = (
            sparing_pruned(state.policy, actor_params, by_part),
            critic.rates(critic_params, config.critic_learning_rate * remaining, scale),
        )

        def loss_fn(params: Params, batch: _Batch) -> tuple[Array, Array]:
            policy = state.policy.replace(params=params[0])
            given = batch.given or replaying.Given(batch.inputs, ())
            prediction = replaying.replayed(policy, given, batch.after_end, length)
            batch = replaying.as_rows(batch, length)
            log_ratio = policy.head.log_probability(prediction, batch.draw) - batch.log_probability
            loss = clipped_surrogate(log_ratio, batch.advantage, config.clip)
            loss -= entropy_weight * policy.head.entropy(prediction)
            if guide is not None:
                loss += guide.loss(prediction, batch.label, log_ratio, unit, state.round)
            if config.baseline:
                value = critic(params[1], normalizer(batch.inputs))
                loss += 0.5 * jnp.square((value - batch.target) / scale)
            return (loss * batch.weight).mean(), _mean(0.5 * log_ratio**2, batch.weight)

        def update(train_state: TrainState, indices: Array) -> tuple[TrainState, Any]:
            batch = take(data, indices)
            return optimizer.step(
                train_state, lambda params: loss_fn(params, batch), rates, has_aux=True
            )

        count = config.samples_per_round // length
        order = _minibatches(key, count, min(config.batches_per_epoch, count), config.epochs)
        train_state, outputs = jax.lax.scan(update, state.train_state, order)
        losses, kls = outputs
        # The first KL is the normaliser's doing, not the updates'.
        change = jnp.sqrt(config.max_kl / jnp.maximum(kls[-1] - kls[0], 1e-12))
        pace = state.pace * jnp.where(actor_learns, jnp.clip(change, 0.3, 1.3), 1)
        learned = train_state, jnp.minimum(pace, 1).astype(jnp.float32)
        (train_state, pace), loss = unless_diverged(
            (state.train_state, state.pace), learned, train_state.params, losses.mean()
        )
        return state._replace(train_state=train_state, pace=pace), loss

    @jax.default_matmul_precision("highest")
    def step(key: Array, state: OnPolicyState) -> tuple[OnPolicyState, Metrics]:
        collect_key, bonus_key, learn_key = jax.random.split(key, 3)
        collector, experience, metrics = state.collector.collect(
            collect_key, sampling_actor(state.policy), env, space, config.steps_per_round
        )
        normalizer, bonus_state = networks.normalizer(collector.inputs), state.bonus
        if bonus is not None:
            bonus_state, extra = bonus.step(bonus_key, bonus_state, experience, normalizer)
            experience = experience._replace(reward=experience.reward + extra)
        if guide is not None:
            reward = guide.reward(
                bonus_key, experience, experience.extras.advised_reward, state.round
            )
            experience = experience._replace(
                reward=jnp.where(experience.valid, reward, 0).astype(jnp.float32)
            )
        state = state._replace(policy=networks.refitted(state.policy, collector.inputs))
        state, loss = learn(
            learn_key, state, *rows_to_learn(state, experience, normalizer), normalizer
        )
        train_state = state.train_state
        params = train_state.params[0]
        if config.final_std is not None:
            done = jnp.minimum((state.round + 1) / config.rounds, 1)
            std = first_std * (config.final_std / first_std) ** done
            params = params | {LOG_STD: log_stds(state.policy.head, std)}
            train_state = train_state._replace(params=(params, train_state.params[1]))
        policy = state.policy.replace(params=params)
        state = OnPolicyState(
            policy, train_state, collector, bonus_state, state.pace, state.round + 1
        )
        return state, metrics | {"loss": loss}

    return Algorithm(init, step)


def _mean(values: Array, valid: Array) -> Array:
    return values.sum(where=valid) / jnp.maximum(valid.sum(dtype=values.dtype), 1)


def _size(values: Array, valid: Array) -> Array:
    return jnp.sqrt(_mean(jnp.square(values), valid)) + 1e-8


def _minibatches(key: Array, count: int, batches: int, epochs: int) -> Array:
    """Row indices for each update. An epoch uses every row; a few repeat to fill its last batch."""
    # A fixed shuffle on each side of a random rotation: sorting would take a tenth of a round.
    shuffle = jnp.asarray(np.random.default_rng(0).permutation(count), jnp.int32)
    order = shuffle[(shuffle[None] + jax.random.randint(key, (epochs, 1), 0, count)) % count]
    return jnp.pad(order, ((0, 0), (0, -count % batches)), "wrap").reshape(epochs * batches, -1)
