"""Soft actor-critic: the TD3 update with a sampling actor that is paid for its entropy."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pdjax.core.algorithm import Algorithm
from pdjax.core.rollout import policy_actor
from pdjax.envs.base import Env
from pdjax.policy.heads import Head, Prediction
from pdjax.policy.spaces import Box
from pdjax.rl.config import SACConfig
from pdjax.rl.experience import action_features
from pdjax.rl.networks import Networks
from pdjax.rl.off_policy import off_policy
from pdjax.rl.td3 import ActorKind, Choice, Temperature, actor_critic


def unit_log_density(head: Head, prediction: Prediction, draw: Array) -> Array:
    """The log-density of a draw's action, with the bounds at -1 and 1. A clip is ignored."""
    assert isinstance(head.space, Box)
    log_density = head.log_probability(prediction, draw)
    if head.bounding == "tanh":  # This form of log(1 - tanh^2) does not overflow.
        return log_density - 2 * (math.log(2) - draw - jax.nn.softplus(-2 * draw)).sum(-1)
    radius = head.space.center_and_radius[1] if head.bounding == "clip" else 1
    return log_density + float(np.log(radius).sum())


def sac(env: Env, config: SACConfig, networks: Networks) -> Algorithm:
    def sampled(noise: Array, head: Head, prediction: Prediction) -> Choice:
        assert prediction.log_std is not None
        draw = prediction.location + jnp.exp(prediction.log_std) * noise
        action = action_features(env.action_space, head.action_of(draw))
        return Choice(action, unit_log_density(head, prediction, draw))

    kind = ActorKind(
        head=Head(env.action_space, "gaussian", "tanh"),
        explorer=lambda policy, _: policy_actor(policy, config.num_envs, deterministic=False),
        for_actor=sampled,
        for_target=sampled,
        spread="layer",
        temperature=Temperature(
            config.initial_temperature, config.temperature_learning_rate, config.target_entropy
        ),
    )
    return off_policy(env, config, networks, actor_critic(config, networks, kind))
