"""`MujocoTask`: a model and a few functions of one robot, as a batch of episodes."""

import copy
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, Protocol, Self

import gymnasium as gym
import jax
import jax.numpy as jnp
import mujoco
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from pdjax.envs.adapters import gymnasium_spaces
from pdjax.envs.base import Env, EnvState, Outcome
from pdjax.envs.disturbances.models import ModelChanges
from pdjax.envs.masks import in_any_run, select
from pdjax.envs.mujoco.camera import Camera
from pdjax.envs.mujoco.data import Data, Fields, Layout
from pdjax.envs.mujoco.functions import Functions, Moment
from pdjax.envs.mujoco.models import (
    ModelLike,
    add_pd_control,
    driven_joints,
    load_model,
    model_digest,
)
from pdjax.envs.mujoco.native import NativePhysics
from pdjax.errors import InputError, option, require_choice, require_count
from pdjax.policy.spaces import ActionSpace, Box, Observation, observation_space_like

ENGINES = ("mujoco", "mjx")


class Physics(Protocol):
    """A batch of simulations. `inputs` are written into their MjData first, by name.

    What comes back for a row that is not `active` is undefined.
    """

    def start(self, inputs: Fields, active: Array) -> Any: ...

    def step(
        self, state: Any, inputs: Fields, active: Array, changes: Array | None = None
    ) -> Any: ...

    def fields(self, state: Any) -> Fields: ...


class _Carried(NamedTuple):
    physics: Any
    episode: dict[str, Any]  # The command and the last action, where they are needed.


class MujocoTask(Env):
    """A task made of a MuJoCo model and JAX functions of one unbatched robot.

    Their `data` has MjData's arrays (`data.qpos`), its named views (`data.sensor("gyro").data`),
    `command`, `last_action`, `time`, and a few quantities in the frame of the robot's base.

    Args:
        model: An MJCF file or its text, an `MjModel` or an `MjSpec`. The task keeps its own copy.
        reset: `(data, key)` to the fields that an episode starts with, as `{"qpos": ...}`. `data`
            holds the model's first keyframe, or `qpos0`. By default, velocities get slight noise.
        observe: `(data)` to an array or a dict of them. By default `qpos`, `qvel` and the command.
        control: `(data, action)` to `ctrl`, or to a dict of fields such as `ctrl` and
            `xfrc_applied`. By default the action is `ctrl`.
        reward: `(data)` to a number, after each step. `data.previous` is from before the step.
        terminate: `(data)` to whether the episode has ended, as by a fall.
        command: `(key)` to an array or a dict of them, drawn at the start of each episode.
        command_steps: Draw a new command every so many steps.
        kp: With `kd`, PD gains: one number, or one for each actuator. `ctrl` is then the joints'
            target positions, and torques are computed at every physics step.
        kd: See `kp`.
        frame_skip: Physics steps for each action.
        max_episode_steps: Actions in an episode that does not terminate.
        action_space: A Gymnasium space. By default there is an action for each control, within
            `ctrlrange` if it is sent there as it is, and otherwise unbounded.
        engine: "mujoco", on the host's cores, or "mjx". Reported returns come from "mujoco".
        camera: The model's camera for videos. By default one follows the first moving body.
        name: For reports. By default the model's own.
    """

    _leading_fields: tuple[str, ...] = ("qpos", "qvel")  # Of a state, whether read or not.

    def __init__(
        self,
        model: ModelLike,
        *,
        reset: Callable[[Data, Array], Any] | None = None,
        observe: Callable[[Data], Observation] | None = None,
        control: Callable[[Data, Array], Any] | None = None,
        reward: Callable[[Data], ArrayLike] | None = None,
        terminate: Callable[[Data], ArrayLike] | None = None,
        command: Callable[[Array], Any] | None = None,
        command_steps: int | None = None,
        kp: ArrayLike | None = None,
        kd: ArrayLike | None = None,
        frame_skip: int = 1,
        max_episode_steps: int = 1000,
        action_space: gym.Space[Any] | None = None,
        engine: str = "mujoco",
        camera: str | None = None,
        name: str | None = None,
    ) -> None:
        require_count("frame_skip", frame_skip, most=10_000)
        require_count("max_episode_steps", max_episode_steps)
        if command_steps is not None:
            require_count("command_steps", command_steps)
            if command is None:
                raise InputError("command_steps needs a command to draw.")
        if (kp is None) != (kd is None):
            raise InputError("PD control needs both kp and kd.")
        self.model = model = load_model(model)
        self.name = name or model.names.partition(b"\0")[0].decode()
        self.frame_skip, self.max_episode_steps = int(frame_skip), int(max_episode_steps)
        self.command_steps, self.has_reward = command_steps, reward is not None
        self.frames_per_second = 1 / (model.opt.timestep * frame_skip)
        self._servos = (
            np.zeros(0, int) if kp is None or kd is None else add_pd_control(model, kp, kd)
        )
        self.action_space = _action_space(model, action_space, is_ctrl=control is None)
        self._camera = Camera(model, camera)

        layout = Layout(model, frame_skip)
        given: dict[str, Any] = {"reset": reset, "observe": observe, "control": control}
        given |= {"reward": reward, "terminate": terminate, "command": command}
        self._functions = Functions(layout, self.action_space, given)
        traced = self._functions.trace()
        self.observation_space = observation_space_like(traced.results["observe"])
        self._carries = ("command",) * (command is not None)
        self._carries += ("last_action",) * traced.carries_action
        names = *self._leading_fields, *sorted(traced.fields | set(self._camera.fields))
        self._shapes = {name: layout.shapes[name] for name in names}
        self._use(engine)

    def with_engine(self, engine: str) -> Self:
        """This task on "mujoco" or "mjx"."""
        if engine == self.engine:
            return self
        moved = copy.copy(self)
        moved._use(engine)
        return moved

    def _use(self, engine: str) -> None:
        require_choice("engine for a MuJoCo task:", engine, ENGINES)
        self.engine, self._model_digest = engine, model_digest(self.model)
        self.skips_inactive = self.on_the_host = engine == "mujoco"
        self.steps_are_slow, self.episode_batch, self.step_bytes = False, Env.episode_batch, 0
        self._physics: Physics
        self.physical_kinds = ModelChanges(self.model).kinds
        if engine == "mujoco":
            self._physics = NativePhysics(self.model, self.frame_skip, self._shapes)
            return
        from pdjax.envs.mujoco.mjx import MjxPhysics  # Slow to import.

        self._expect_slow_steps_on_a_cpu()
        try:
            self._physics = physics = MjxPhysics(self.model, self.frame_skip, self._shapes)
        except NotImplementedError as error:
            fix = option("engine", "mujoco")
            raise InputError(f"MJX cannot run {self.name} ({error}); use {fix}.") from None
        self.step_bytes = 4 * physics.data_bytes  # The solver keeps several copies.

    def _start(self, keys: Array) -> tuple[Any, Observation]:
        return self._start_where(keys, jnp.ones(len(keys), bool))

    def _restart(self, inner: Any, keys: Array, mask: Array) -> tuple[Any, Observation]:
        fresh, obs = self._start_where(keys, mask)
        return select(mask, fresh, inner), obs

    def _start_where(self, keys: Array, active: Array) -> tuple[Any, Observation]:
        physics = self._physics.start(jax.vmap(self._start_inputs)(keys), active)
        now = self._first_moment(self._physics.fields(physics), keys)
        return self._inner(physics, now), jax.vmap(self._functions.observe)(now)

    def _start_inputs(self, key: Array) -> Fields:
        inputs, model = self._functions.reset(key), self.model
        if len(self._servos):  # So that they exert no force before the first action.
            held = inputs["qpos"][model.jnt_qposadr[driven_joints(model)[self._servos]]]
            ctrl = inputs.get("ctrl", jnp.zeros(model.nu, jnp.float32))
            inputs["ctrl"] = ctrl.at[model.actuator_ctrladr[self._servos]].set(held)
        return inputs

    def _first_moment(self, fields: Fields, keys: Array) -> Moment:
        step = jnp.zeros(len(keys), jnp.int32)
        action = jax.vmap(lambda _: self._functions.no_action())(step)
        episode = {"key": keys, "step": step, "command": self._commands(keys, step)}
        return fields | episode | {"last_action": action}

    def _advance(self, state: EnvState, action: Array, active: Array) -> Outcome:
        physics, episode = state.inner if self._carries else (state.inner, {})
        episode = {"key": state.keys, "step": state.time, "command": None} | episode
        before = self._physics.fields(physics) | episode
        action = action.astype(jax.eval_shape(self._functions.no_action).dtype)
        inputs = jax.vmap(self._functions.control)(before, action)
        physics = self._physics.step(physics, inputs, active, state.changes)
        now = before | self._physics.fields(physics)
        now |= {"step": state.time + 1, "last_action": action}
        reward = jax.vmap(self._functions.reward)(now, before)
        terminated = jax.vmap(self._functions.terminate)(now, before)
        now["command"] = self._next_commands(now)  # The reward was for the one that was observed.
        obs = jax.vmap(self._functions.observe)(now)
        return Outcome(self._inner(physics, now), obs, reward, terminated)

    def _inner(self, physics: Any, now: Moment) -> Any:
        return _Carried(physics, {x: now[x] for x in self._carries}) if self._carries else physics

    def _commands(self, keys: Array, steps: Array) -> Any:
        if "command" not in self._carries:
            return None
        return jax.vmap(self._functions.command)({"key": keys, "step": steps})

    def _next_commands(self, now: Moment) -> Any:
        if self.command_steps is None:
            return now["command"]
        due = now["step"] % self.command_steps == 0
        return jax.lax.cond(
            in_any_run(due),
            lambda: select(due, self._commands(now["key"], now["step"]), now["command"]),
            lambda: now["command"],
        )

    def fields(self, state: EnvState) -> Fields:
        """A batch's `qpos` and `qvel`, and the other fields of MjData that the task reads."""
        return self._physics.fields(state.inner.physics if self._carries else state.inner)

    @property
    def exact(self) -> Env:
        return self if self.engine == "mujoco" else self.with_engine("mujoco").refreshed()

    def for_video(self) -> Env:
        return self.exact

    def for_replay(self) -> Env:
        return self.exact

    def draw(self, state: EnvState) -> np.ndarray:
        fields = self.fields(state)
        return self._camera.picture({x: np.asarray(fields[x][0]) for x in self._camera.fields})

    def close(self) -> None:
        self._camera.close()

    def probe(self) -> dict[str, list[float]]:
        model = self.model
        return {
            "frame_skip": [self.frame_skip],
            "command_steps": [self.command_steps or 0],
            "timestep": [model.opt.timestep],
            "mass": [model.body_mass.sum()],
            "friction": [model.geom_friction.sum()],
            "gains": [*model.actuator_gainprm[:, 0], *-model.actuator_biasprm[:, 2]],
        }

    def refreshed(self) -> Self:
        fresh = self
        if self.cache_key is None and model_digest(self.model) != self._model_digest:
            fresh = copy.copy(self)
            fresh._use(self.engine)  # Each engine has a copy of the model as it was.
        return Env.refreshed(fresh)

    def _take_fingerprint(self) -> Hashable:
        def moment() -> Moment:
            fields = {x: jnp.zeros((1, *shape), jnp.float32) for x, shape in self._shapes.items()}
            first = self._first_moment(fields, jax.random.split(jax.random.key(0), 1))
            return jax.tree.map(lambda x: x[0], first)

        programs = self._functions.digest(jax.eval_shape(moment))
        settings = self.frame_skip, self.command_steps, self.has_reward, tuple(self._servos)
        state = tuple(self._shapes), self._carries
        return programs and (programs, self._model_digest, settings, state)


def _action_space(model: mujoco.MjModel, given: Any, is_ctrl: bool) -> ActionSpace:
    if isinstance(given, gym.Space):
        return gymnasium_spaces.action_space(given)
    if given is not None:
        raise InputError("action_space must be a Gymnasium space, such as Box(-1, 1, (6,)).")
    if not model.nu:
        raise InputError("The model has no actuators. Add some, or give action_space and control.")
    limited = model.actuator_ctrllimited[:, None] & is_ctrl
    return Box.between(*np.where(limited, model.actuator_ctrlrange, [-np.inf, np.inf]).T)
