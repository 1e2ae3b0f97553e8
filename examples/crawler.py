"""A four-legged robot follows a command, and a scripted trot that reads its true speed teaches it.

pdjax distill --teacher examples/crawler.py:controller --env examples/crawler.py:make \\
    --student-obs state --out crawler.safetensors
"""

from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

import pdjax

MODEL = Path(__file__).with_name("crawler.xml")
GAIT_SECONDS = 0.4


def command(key: Array) -> Array:
    """A forward speed in m/s, and a rate of turn in rad/s."""
    limits = jnp.array([0.4, 0.8])
    return jax.random.uniform(key, (2,), minval=-limits, maxval=limits)


def observe(data: Any) -> dict[str, Array]:
    phase = 2 * jnp.pi * data.time / GAIT_SECONDS
    clock = jnp.sin(phase), jnp.cos(phase)
    sensed = data.sensor("gyro").data, data.projected_gravity, data.joint_pos, data.last_action
    return {"state": jnp.hstack([data.command, *clock, *sensed]), "privileged": data.base_lin_vel}


def reward(data: Any) -> Array:
    speed, turn = data.command
    error = 20 * (data.base_lin_vel[0] - speed) ** 2 + 2 * (data.base_ang_vel[2] - turn) ** 2
    return jnp.exp(-error)


def make(**options: Any) -> pdjax.MujocoTask:
    """`options` go to the task, as `max_episode_steps=100` does."""
    settings = {"kp": 12, "kd": 0.3, "frame_skip": 4, "command_steps": 100}
    return pdjax.MujocoTask(
        MODEL,
        command=command,
        observe=observe,
        control=lambda data, action: 0.5 * action,
        reward=reward,
        terminate=lambda data: data.projected_gravity[2] > -0.5,
        **settings | {"max_episode_steps": 300} | options,
    )


def controller(obs: dict[str, Array]) -> Array:
    """Diagonal legs step together. Strides grow with the command, and with any lag behind it."""
    speed, turn, sine, cosine = obs["state"][:4]
    left, diagonal = jnp.array([1, -1, 1, -1]), jnp.array([1, -1, -1, 1])
    stride = 1.2 * speed + 0.25 * (speed - obs["privileged"][0]) - 0.3 * turn * left
    return jnp.hstack([stride * diagonal * sine, 0.2 * diagonal * cosine])
