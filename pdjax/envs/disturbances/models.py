"""What pushes, mass, friction and motor strength do to a MuJoCo model, on any engine.

A step's `changes` are the speed of its push along x and y, then the change of each factor.
"""

import contextlib
from collections.abc import Iterator
from typing import Any, Self

import mujoco
import numpy as np

from pdjax.envs.disturbances.kinds import FACTORS, FRICTION, MASS, MOTOR, PUSH, Kind

CHANGES = 2 + len(FACTORS)
PUSHED, SCALED = slice(2), slice(2, None)
_JOINT, _GAIN, _BIAS = mujoco.mjtJoint, mujoco.mjtGain, mujoco.mjtBias


class ModelChanges:
    """Its methods take NumPy's arrays or JAX's, with any leading axes."""

    def __init__(self, model: mujoco.MjModel) -> None:
        self._pushes = _push_directions(model)
        # A muscle's parameters are not forces.
        is_linear = np.isin(model.actuator_gaintype, [_GAIN.mjGAIN_FIXED, _GAIN.mjGAIN_AFFINE])
        is_linear &= np.isin(model.actuator_biastype, [_BIAS.mjBIAS_NONE, _BIAS.mjBIAS_AFFINE])
        collides = (model.geom_contype | model.geom_conaffinity) != 0
        entries: dict[str, tuple[Kind, Any]] = {
            "body_mass": (MASS, True),
            "body_inertia": (MASS, True),
            "body_subtreemass": (MASS, True),
            # MuJoCo takes a simple body's inertia from here. A rotor's does not change.
            "dof_M0": (MASS, 1 - model.dof_armature / np.maximum(model.dof_M0, mujoco.mjMINVAL)),
            "geom_friction": (FRICTION, collides[:, None] & (np.arange(3) < 1)),
            "pair_friction": (FRICTION, np.arange(5) < 2),
            "actuator_gainprm": (MOTOR, is_linear[:, None]),
            "actuator_biasprm": (MOTOR, is_linear[:, None]),
            "actuator_forcerange": (MOTOR, is_linear[:, None]),
        }
        self._entries = {
            name: (FACTORS.index(kind), np.broadcast_to(mask, getattr(model, name).shape))
            for name, (kind, mask) in entries.items()
            if (mask * getattr(model, name)).any()
        }
        touches = model.npair or (model.geom_contype.any() and model.geom_conaffinity.any())
        scaled = {FACTORS[index] for index, _ in self._entries.values()}
        scaled -= set() if touches else {FRICTION}
        self.kinds = (PUSH,) * bool(self._pushes.any()) + tuple(x for x in FACTORS if x in scaled)

    def velocity(self, changes: Any) -> Any:
        """What to add to `qvel`."""
        return changes[..., PUSHED] @ self._pushes

    def fields(self, model: Any, changes: Any) -> dict[str, Any]:
        """Those of `model` that have other values in one simulation."""
        factors = changes[SCALED]
        return {
            name: getattr(model, name) * (1 + mask * factors[index])
            for name, (index, mask) in self._entries.items()
        }


class Simulation:
    """The model and data that a user's own environment steps."""

    def __init__(self, model: mujoco.MjModel, data: mujoco.MjData) -> None:
        self._model, self._data, self._changes = model, data, ModelChanges(model)
        self.kinds = self._changes.kinds

    @classmethod
    def within(cls, env: Any) -> Self | None:
        """If the environment holds them, itself or in one of its attributes."""
        for holder in (env, *vars(env).values()):
            held = getattr(holder, "__dict__", {}).values()
            if (data := next((x for x in held if isinstance(x, mujoco.MjData)), None)) is not None:
                return cls(
                    next((x for x in held if isinstance(x, mujoco.MjModel)), data.model), data
                )
        return None

    @contextlib.contextmanager
    def changed(self, changes: np.ndarray) -> Iterator[None]:
        """For one step, so that no change outlives it."""
        model = self._model
        self._data.qvel += self._changes.velocity(changes)
        changed = self._changes.fields(model, changes) if changes[SCALED].any() else {}
        before = {name: getattr(model, name).copy() for name in changed}
        try:
            for name, values in changed.items():
                getattr(model, name)[:] = values
            yield
        finally:
            for name, values in changed.items():  # What the step itself set there stays.
                np.copyto(field := getattr(model, name), before[name], where=field == values)


def _push_directions(model: mujoco.MjModel) -> np.ndarray:
    """From a horizontal velocity to `qvel`. The robot is the heaviest thing that can move."""
    directions = np.zeros((2, model.nv))
    if not model.nv:
        return directions
    roots = np.unique(model.body_rootid[model.jnt_bodyid])
    root = roots[model.body_subtreemass[roots].argmax()]
    base = model.jnt_bodyid[model.body_rootid[model.jnt_bodyid] == root].min()
    data = mujoco.MjData(model)
    mujoco.mj_kinematics(model, data)
    for joint in np.flatnonzero(model.jnt_bodyid == base):
        dof, axis = model.jnt_dofadr[joint], data.xaxis[joint]
        if model.jnt_type[joint] == _JOINT.mjJNT_FREE:
            directions[:, dof : dof + 2] = np.eye(2)
        elif model.jnt_type[joint] == _JOINT.mjJNT_SLIDE and abs(axis[2]) < 0.5:
            directions[:, dof] = axis[:2]
    return directions
