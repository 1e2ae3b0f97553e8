"""The rules of Gymnasium's MuJoCo tasks, v4 and v5: starts, observations, rewards and ends.

They are the functions of a `MujocoTask`.
"""

from __future__ import annotations

import abc
import inspect
from typing import TYPE_CHECKING, Any

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

if TYPE_CHECKING:  # It imports MuJoCo, which is slow.
    from pdjax.envs.mujoco.data import Data, Fields


def _within(value: Array, limits: tuple[float, float]) -> Array:
    return jnp.all((limits[0] < value) & (value < limits[1]))


class Rules(abc.ABC):
    """`options` holds Gymnasium's keyword arguments, with the defaults of the installed version."""

    fields: tuple[str, ...] = ("qpos", "qvel")  # In the order that checkpoints hold them.
    normal_start_velocity = False
    fixed_start_noise = 0.01  # Where the task has no `reset_noise_scale`.
    mjx_is_exact = True

    def __init__(self, reference: gym.Env[Any, Any]) -> None:
        assert reference.spec is not None
        core: Any = reference.unwrapped
        self.model, self.frame_skip, self.dt = core.model, core.frame_skip, core.dt
        self.v5 = type(core).__module__.endswith("_v5")
        signature = inspect.signature(type(core)).parameters.values()
        self.options = {p.name: p.default for p in signature} | reference.spec.kwargs

    def reset(self, data: Data, key: Array) -> Fields:
        scale = self.options.get("reset_noise_scale", self.fixed_start_noise)
        nq, nv = self.model.nq, self.model.nv
        noise = jax.random.uniform(key, (nq + nv,), jnp.float32, -1 + 1e-7, 1)
        velocity = noise[nq:]
        if self.normal_start_velocity:
            velocity = 2**0.5 * jax.scipy.special.erfinv(velocity)
        position = self.model.qpos0.astype(np.float32) + scale * noise[:nq]
        return {"qpos": position, "qvel": scale * velocity}

    @abc.abstractmethod
    def observe(self, now: Data) -> Array: ...

    @abc.abstractmethod
    def reward(self, now: Data) -> Array: ...

    @abc.abstractmethod
    def terminate(self, now: Data) -> Array: ...


class Locomotion(Rules):
    """Move forward cheaply and, where the task can end, stay healthy."""

    root_coordinates = 1
    speed_limit = np.inf

    def observe(self, now: Data) -> Array:
        skipped = self.root_coordinates * self.options["exclude_current_positions_from_observation"]
        velocity = jnp.clip(now.qvel, -self.speed_limit, self.speed_limit)
        return jnp.concatenate([now.qpos[skipped:], velocity, *map(jnp.ravel, self.extras(now))])

    def reward(self, now: Data) -> Array:
        speed = (self.progress(now) - self.progress(now.previous)) / self.dt
        # v4 also pays for the step that ends an episode.
        paid = self.healthy(now) | (self.terminate(now) & (not self.v5))
        return (
            self.options.get("forward_reward_weight", 1.0) * speed
            + self.options.get("healthy_reward", 0.0) * paid
            - self.options["ctrl_cost_weight"] * jnp.square(now.last_action).sum()
            - self.contact_cost(now)
        )

    def terminate(self, now: Data) -> Array:
        return ~self.healthy(now) & bool(self.options.get("terminate_when_unhealthy"))

    def extras(self, now: Data) -> list[Array]:
        return []

    def progress(self, now: Data) -> Array:
        return now.qpos[0]

    def healthy(self, now: Data) -> Array:
        return jnp.array(True)

    def contact_cost(self, now: Data) -> Array | float:
        return 0.0


class HalfCheetah(Locomotion):
    normal_start_velocity = True


class Swimmer(Locomotion):
    root_coordinates = 2


class Walker2d(Locomotion):
    speed_limit = 10.0

    def healthy(self, now: Data) -> Array:
        upright = _within(now.qpos[2], self.options["healthy_angle_range"])
        return upright & _within(now.qpos[1], self.options["healthy_z_range"])


class Hopper(Walker2d):
    def healthy(self, now: Data) -> Array:
        state = jnp.concatenate([now.qpos[2:], now.qvel])
        return super().healthy(now) & _within(state, self.options["healthy_state_range"])


class Ant(Locomotion):
    root_coordinates = 2
    normal_start_velocity = True
    mjx_is_exact = False  # MJX picks other friction frames for steep capsules.

    def __init__(self, reference: gym.Env[Any, Any]) -> None:
        super().__init__(reference)
        self._body = self.model.body(self.options.get("main_body", "torso")).id
        self._pays_for_contact = self.v5 or self.options["use_contact_forces"]
        low, high = self.options["contact_force_range"]
        self.fields += ("xpos", "cfrc_ext") if self._pays_for_contact and low < high else ("xpos",)

    def _forces(self, now: Data) -> Array:
        nothing = jnp.zeros((self.model.nbody, 6), jnp.float32)
        forces = now.cfrc_ext if "cfrc_ext" in self.fields else nothing
        return jnp.clip(forces, *self.options["contact_force_range"])

    def extras(self, now: Data) -> list[Array]:
        seen = self.options["include_cfrc_ext_in_observation" if self.v5 else "use_contact_forces"]
        return [self._forces(now)[int(self.v5) :]] if seen else []

    def progress(self, now: Data) -> Array:
        return now.xpos[self._body, 0]

    def healthy(self, now: Data) -> Array:
        low, high = self.options["healthy_z_range"]
        return (low <= now.qpos[2]) & (now.qpos[2] <= high)

    def contact_cost(self, now: Data) -> Array | float:
        weight: float = self.options["contact_cost_weight"] * self._pays_for_contact
        return weight * jnp.square(self._forces(now)).sum()


class Humanoid(Locomotion):
    fields = ("qpos", "qvel", "xipos", "cinert", "cvel", "qfrc_actuator", "cfrc_ext")
    root_coordinates = 2
    mjx_is_exact = False  # MJX lacks the PGS solver.

    def extras(self, now: Data) -> list[Array]:
        # v5 drops the entries that are always zero: the world body's and the free joint's.
        always_zero = {"cinert": 1, "cvel": 1, "qfrc_actuator": 6, "cfrc_ext": 1}
        return [
            getattr(now, name)[count * self.v5 :]
            for name, count in always_zero.items()
            if self.options.get(f"include_{name}_in_observation", True)
        ]

    def progress(self, now: Data) -> Array:
        mass = self.model.body_mass
        return (now.xipos[:, 0] * np.float32(mass / mass.sum())).sum()

    def healthy(self, now: Data) -> Array:
        return _within(now.qpos[2], self.options["healthy_z_range"])

    def contact_cost(self, now: Data) -> Array | float:
        if not self.v5:
            return 0.0
        cost = self.options["contact_cost_weight"] * jnp.square(now.cfrc_ext).sum()
        return jnp.clip(cost, *self.options["contact_cost_range"])


class InvertedPendulum(Rules):
    def observe(self, now: Data) -> Array:
        return jnp.concatenate([now.qpos, now.qvel])

    def reward(self, now: Data) -> Array:
        return 1.0 - (self.terminate(now) & self.v5)

    def terminate(self, now: Data) -> Array:
        return jnp.abs(now.qpos[1]) > 0.2


class InvertedDoublePendulum(Rules):
    fields = ("qpos", "qvel", "qfrc_constraint", "site_xpos")
    normal_start_velocity = True
    fixed_start_noise = 0.1

    def observe(self, now: Data) -> Array:
        cart, angles = now.qpos[:1], now.qpos[1:]
        forces = now.qfrc_constraint[: 1 if self.v5 else None]
        clipped = jnp.clip(jnp.concatenate([now.qvel, forces]), -10, 10)
        return jnp.concatenate([cart, jnp.sin(angles), jnp.cos(angles), clipped])

    def reward(self, now: Data) -> Array:
        tip_x, _, tip_height = now.site_xpos[0]
        alive = self.options.get("healthy_reward", 10.0) * ~(self.terminate(now) & self.v5)
        distance = 0.01 * tip_x**2 + (tip_height - 2) ** 2
        return alive - distance - 1e-3 * now.qvel[1] ** 2 - 5e-3 * now.qvel[2] ** 2

    def terminate(self, now: Data) -> Array:
        return now.site_xpos[0, 2] <= 1


RULES: dict[str, type[Rules]] = {
    rules.__name__: rules
    for rules in (
        Ant,
        HalfCheetah,
        Hopper,
        Humanoid,
        InvertedDoublePendulum,
        InvertedPendulum,
        Swimmer,
        Walker2d,
    )
}


def rules_for(cls: type) -> type[Rules] | None:
    """Of one of Gymnasium's own classes."""
    is_known = cls.__module__.endswith(("_v4", "_v5"))
    return RULES.get(cls.__name__.removesuffix("Env")) if is_known else None
