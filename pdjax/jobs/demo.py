"""A teacher that needs no file, for trying pdjax out."""

import jax.numpy as jnp
from jax import Array

from pdjax.envs.make import make_env
from pdjax.policy.policy import Policy
from pdjax.policy.wrap import from_function


def _swing_up(obs: Array) -> Array:
    """Pump energy until the pendulum can reach the top, and balance it once it is near."""
    cos, sin, speed = obs
    missing_energy = 15 * (1 - cos) - 0.5 * speed**2  # Gravity accelerates it by 15 sin(angle).
    pump = missing_energy * jnp.tanh(4 * speed)
    balance = -10 * jnp.arctan2(sin, cos) - 2.5 * speed
    return jnp.where(cos > 0.9, balance, pump)[None]


def demo_teacher() -> Policy:
    """A scripted swing-up controller for Pendulum-v1."""
    return from_function(_swing_up, make_env("Pendulum-v1"))
