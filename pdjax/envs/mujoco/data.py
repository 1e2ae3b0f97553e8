"""What a task's functions see of one robot: MjData's fields as JAX arrays, and the episode."""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import mujoco
import numpy as np
from jax import Array
from mujoco.batch import DATA_FIELDS

from pdjax.envs.mujoco.models import driven_joints
from pdjax.errors import InputError, suggest

Fields = dict[str, Array]
SETTABLE: tuple[str, ...] = ("qpos", "qvel", "act", "ctrl", "qfrc_applied", "xfrc_applied")
SETTABLE += ("mocap_pos", "mocap_quat", "userdata")
# mj_step leaves these out. MuJoCo and MJX each have a call for either group.
BODY_FORCES = frozenset({"cacc", "cfrc_ext", "cfrc_int"})
SUBTREE_VELOCITIES = frozenset({"subtree_angmom", "subtree_linvel"})
_NOT_COMPUTED = {"energy", "qfrc_inverse", "solver_fwdinv", "time"}
_EPISODE = ("command", "key", "last_action", "previous", "step")
_PREFIXES = {"actuator": "actuator_", "body": "", "camera": "cam_", "geom": "geom_", "joint": ""}
_PREFIXES |= {"sensor": "sensor", "site": "site_", "tendon": "ten_"}


class Layout:
    """Where a model's MjData keeps what."""

    def __init__(self, model: mujoco.MjModel, frame_skip: int) -> None:
        self.model, self.frame_skip = model, frame_skip
        self._indices = mujoco.MjData(model)  # Each field is filled with its own flat indices.
        arrays = {name: getattr(self._indices, name) for name in DATA_FIELDS - _NOT_COMPUTED}
        self.shapes = {k: x.shape for k, x in arrays.items() if np.asarray(x).dtype.kind == "f"}

    def element(self, kind: str, name: str | int) -> Any:
        """MuJoCo's own view of a named body, joint and so on."""
        try:
            return getattr(self._indices, kind)(name)
        except (KeyError, IndexError) as error:  # MuJoCo lists the names.
            raise InputError(f"The model has no {kind} {name!r}. {error.args[0]}") from None

    def locate(self, kind: str, element: Any, attribute: str) -> tuple[str, np.ndarray]:
        """The field that holds an element's attribute, and the flat indices into it."""
        fields = {x: y for x in dir(element) for y in (x, _PREFIXES[kind] + x) if y in self.shapes}
        fields.pop("moment", None)  # It is not a slice.
        if attribute not in fields:
            raise InputError(f"A {kind} has no {attribute}. {suggest(attribute, fields)}")
        whole = getattr(self._indices, fields[attribute])
        whole[...] = np.arange(whole.size).reshape(whole.shape)
        return fields[attribute], getattr(element, attribute).astype(int)


class Data:
    """One robot at one step. It has MjData's real arrays, such as `qpos` and `sensordata`, and
    its named views, such as `body("torso").xpos`. It also has:

    Attributes:
        command: What the task's `command` last drew.
        last_action: The action that led here; zeros at the start.
        step: The number of policy steps so far in the episode.
        key: A random key, new at each step and for each function.
        previous: In `reward` and `terminate`, the data before the step.
        model: The MjModel.
    """

    __slots__ = "_layout", "_read"

    def __init__(self, layout: Layout, read: Callable[[str], Any]) -> None:
        self._layout, self._read = layout, read

    def __getattr__(self, name: str) -> Any:
        if name in _PREFIXES:
            return functools.partial(_Element, self, name)
        if name in self._layout.shapes or name in _EPISODE:
            return self._read(name)
        if name.startswith("_"):
            raise AttributeError(name)
        if name in ("contact", "ncon"):
            raise InputError(
                f"data.{name} is not available, as contacts vary in number. Add a <touch> or "
                "<contact> sensor to the model, and read data.sensor(name).data."
            )
        if name == "replace":  # As in MJX.
            raise InputError('Return the fields to set as a dict, such as {"qpos": ...}.')
        own = [x for x in vars(Data) if not x.startswith("_")]
        known = [*self._layout.shapes, *_EPISODE, *_PREFIXES, *own]
        raise InputError(f"data has no field {name}. {suggest(name, known)}")

    @property
    def model(self) -> mujoco.MjModel:
        return self._layout.model

    @property
    def dt(self) -> float:
        """Seconds in a policy step."""
        return float(self.model.opt.timestep) * self._layout.frame_skip

    @property
    def time(self) -> Array:
        """Seconds since the episode began."""
        return jnp.float32(self.step) * self.dt

    @property
    def joint_pos(self) -> Array:
        """Of the joint that each actuator drives, in the actuators' order."""
        return jnp.asarray(self.qpos[self.model.jnt_qposadr[self._driven_joints()]])

    @property
    def joint_vel(self) -> Array:
        return jnp.asarray(self.qvel[self.model.jnt_dofadr[self._driven_joints()]])

    @property
    def base_lin_vel(self) -> Array:
        """In the frame of the base, which is the first body with a free joint."""
        return self._in_base_frame(self._base().qvel[:3])

    @property
    def base_ang_vel(self) -> Array:
        return jnp.asarray(self._base().qvel[3:])

    @property
    def projected_gravity(self) -> Array:
        """The unit vector that points down, in the base's frame."""
        return self._in_base_frame(jnp.array([0, 0, -1], jnp.float32))

    def _driven_joints(self) -> np.ndarray:
        joints = driven_joints(self.model)
        if (joints < 0).any():
            raise InputError(
                "data.joint_pos and data.joint_vel need every actuator to drive a hinge or slide "
                "joint. Use data.joint(name) or data.actuator_length."
            )
        return joints

    def _base(self) -> "_Element":
        free = np.flatnonzero(self.model.jnt_type == int(mujoco.mjtJoint.mjJNT_FREE))
        if not len(free):
            raise InputError("The model has no free joint, and so no base. Use data.body(name).")
        return _Element(self, "joint", int(free[0]))

    def _in_base_frame(self, vector: Array) -> Array:
        quaternion = self._base().qpos[3:]
        real, axis = quaternion[0], -quaternion[1:]
        turn = 2 * jnp.cross(axis, vector) / jnp.square(quaternion).sum()
        return jnp.asarray(vector + real * turn + jnp.cross(axis, turn))


class _Element:
    def __init__(self, data: Data, kind: str, name: str | int) -> None:
        self._data, self._kind, self._view = data, kind, data._layout.element(kind, name)
        self.id, self.name = self._view.id, self._view.name

    def __getattr__(self, attribute: str) -> Any:
        if attribute.startswith("_"):
            raise AttributeError(attribute)
        field, indices = self._data._layout.locate(self._kind, self._view, attribute)
        start = int(indices.flat[0])
        flat = getattr(self._data, field).ravel()
        return flat[start : start + indices.size].reshape(indices.shape)
