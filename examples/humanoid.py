"""Unitree's H1 follows a velocity command, as in unitree_rl_gym's deployment on MuJoCo.

    pdjax distill --teacher motion.pt --env examples/humanoid.py:make \\
        --env-kwargs '{"model": "resources/robots/h1/scene.xml"}' --out h1.safetensors
"""

from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import pdjax

DEFAULT_MODEL = Path(__file__).resolve().parents[2] / "shared/teachers/unitree_h1/scene.xml"
# For each leg: hip yaw, hip roll, hip pitch, knee, ankle.
POSE = np.tile([0, 0, -0.1, 0.3, -0.2], 2)
KP = np.tile([150, 150, 150, 200, 40], 2)
KD = np.tile([2, 2, 2, 4, 2], 2)
GAIT_SECONDS = 0.8


def command(key: Array) -> Array:
    """Forward and sideways speeds in m/s, and a rate of turn in rad/s."""
    low, high = jnp.array([-0.3, -0.3, -0.5]), jnp.array([0.8, 0.3, 0.5])
    return jax.random.uniform(key, (3,), minval=low, maxval=high)


def control(data: Any, action: Array) -> Array:
    return POSE + 0.25 * action


def observe(data: Any) -> Array:
    phase = 2 * jnp.pi * data.time / GAIT_SECONDS
    return jnp.hstack(
        [
            0.25 * data.base_ang_vel,
            data.projected_gravity,
            data.command * jnp.array([2, 2, 0.25]),
            data.joint_pos - POSE,
            0.05 * data.joint_vel,
            data.last_action,
            jnp.sin(phase),
            jnp.cos(phase),
        ]
    )


def reward(data: Any) -> Array:
    return jnp.exp(-4 * jnp.square(data.base_lin_vel[:2] - data.command[:2]).sum())


def has_fallen(data: Any) -> Array:
    return (data.qpos[2] < 0.6) | (data.projected_gravity[2] > -0.5)


def make(model: str | Path = DEFAULT_MODEL, **options: Any) -> pdjax.MujocoTask:
    """`model` is the H1's scene.xml. `options` go to the task, as `command_steps=250` does."""
    if not Path(model).expanduser().is_file():
        raise pdjax.InputError(
            f"There is no file {model}. Get resources/robots/h1 from unitree_rl_gym, and give the "
            """path of its scene.xml: --env-kwargs '{"model": "h1/scene.xml"}'"""
        )
    return pdjax.MujocoTask(
        model,
        command=command,
        control=control,
        observe=observe,
        reward=reward,
        terminate=has_fallen,
        **{"kp": KP, "kd": KD, "frame_skip": 10, "name": "Unitree H1"} | options,
    )
