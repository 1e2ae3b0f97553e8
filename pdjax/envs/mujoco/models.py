"""Loading a MuJoCo model, and building a PD controller into it."""

import copy
import hashlib
import os
from pathlib import Path

import mujoco
import numpy as np
from numpy.typing import ArrayLike

from pdjax.errors import InputError

type ModelLike = str | os.PathLike[str] | mujoco.MjModel | mujoco.MjSpec
_SCALAR_JOINTS = int(mujoco.mjtJoint.mjJNT_HINGE), int(mujoco.mjtJoint.mjJNT_SLIDE)


def load_model(source: ModelLike) -> mujoco.MjModel:
    """A model that nobody else holds."""
    if isinstance(source, mujoco.MjModel):
        model = copy.copy(source)
    elif isinstance(source, str | os.PathLike | mujoco.MjSpec):
        model = _compiled(source)
    else:
        raise InputError(
            f"The model must be an MJCF file, an MjModel or an MjSpec, not {source!r:.60}."
        )
    bits = mujoco.mjtEnableBit
    if model.opt.enableflags & (int(bits.mjENBL_SLEEP) | int(bits.mjENBL_IPC)):
        raise InputError(
            "The model enables sleep or IPC, which keep state outside MuJoCo's state vector. "
            "Disable them in its <flag>."
        )
    return model


def _compiled(source: str | os.PathLike[str] | mujoco.MjSpec) -> mujoco.MjModel:
    is_text = isinstance(source, str) and source.lstrip("\ufeff \t\r\n").startswith("<")
    is_spec = isinstance(source, mujoco.MjSpec)
    if not (is_text or is_spec or (path := Path(source).expanduser()).is_file()):
        raise InputError(f"There is no model file {source}.")
    try:
        if isinstance(source, mujoco.MjSpec):
            return source.compile()
        if is_text:
            return mujoco.MjModel.from_xml_string(source)
        return mujoco.MjModel.from_xml_path(str(path))
    except ValueError as error:
        what = "the model" if is_text or is_spec else source
        raise InputError(f"MuJoCo cannot load {what}: {' '.join(str(error).split())}") from None


def model_digest(model: mujoco.MjModel) -> bytes:
    saved = np.zeros(mujoco.mj_sizeModel(model), np.uint8)
    mujoco.mj_saveModel(model, buffer=saved)
    return hashlib.sha256(saved.data).digest()


def driven_joints(model: mujoco.MjModel) -> np.ndarray:
    """For each actuator, the hinge or slide joint that it drives, or -1."""
    direct = int(mujoco.mjtTrn.mjTRN_JOINT), int(mujoco.mjtTrn.mjTRN_JOINTINPARENT)
    scalar = np.flatnonzero(np.isin(model.jnt_type, _SCALAR_JOINTS))
    targets = model.actuator_trnid[:, 0]
    return np.where(np.isin(model.actuator_trntype, direct) & np.isin(targets, scalar), targets, -1)


def add_pd_control(model: mujoco.MjModel, kp: ArrayLike, kd: ArrayLike) -> np.ndarray:
    """Make each actuator's torque `kp * (ctrl - q) - kd * qdot`, within the limits that it had.

    Those whose gains are both zero stay as they are. It gives the indices of the others.
    """
    stiffness, damping = _gains("kp", kp, model.nactuator), _gains("kd", kd, model.nactuator)
    changed, joints = np.flatnonzero(stiffness + damping), driven_joints(model)
    clamps = not model.opt.disableflags & int(mujoco.mjtDisableBit.mjDSBL_CLAMPCTRL)
    for index in changed:
        gain, gear = model.actuator_gainprm[index, 0], model.actuator_gear[index, 0]
        bias = model.actuator_biastype[index]
        is_motor = bias == mujoco.mjtBias.mjBIAS_NONE
        is_servo = (
            bias == mujoco.mjtBias.mjBIAS_AFFINE and model.actuator_biasprm[index, 1] == -gain
        )
        if not (
            (is_motor or is_servo)
            and joints[index] >= 0
            and gear != 0
            and model.actuator_gaintype[index] == mujoco.mjtGain.mjGAIN_FIXED
            and model.actuator_dyntype[index] == mujoco.mjtDyn.mjDYN_NONE
        ):
            raise InputError(
                f"PD control needs a <motor> or <position> actuator on a hinge or slide joint, and "
                f"actuator {model.actuator(index).name or index} is not one. Set its kp and kd to "
                "0 to leave it as it is."
            )
        control = model.actuator_ctrladr[index]
        if is_servo:
            model.actuator_ctrlrange[control] = np.sort(model.actuator_ctrlrange[control] / gear)
        elif model.actuator_ctrllimited[control] and clamps:  # It was the force that this limited.
            forces = np.sort(gain * model.actuator_ctrlrange[control])
            if model.actuator_forcelimited[index]:
                forces = forces.clip(*model.actuator_forcerange[index])
            model.actuator_forcerange[index], model.actuator_forcelimited[index] = forces, True
            model.actuator_ctrllimited[control] = False
        # The gear scales an actuator's length and velocity, and then its force.
        model.actuator_biastype[index] = mujoco.mjtBias.mjBIAS_AFFINE
        model.actuator_gainprm[index, 0] = stiffness[index] / gear
        model.actuator_biasprm[index, :3] = np.array([0, -stiffness[index], -damping[index]])
        model.actuator_biasprm[index, :3] /= gear**2
    return changed


def _gains(name: str, value: ArrayLike, count: int) -> np.ndarray:
    try:
        gains = np.broadcast_to(np.asarray(value, float), count)
    except (TypeError, ValueError):
        raise InputError(
            f"{name} must be a number, or one for each of the model's {count} actuators."
        ) from None
    if not (np.isfinite(gains) & (gains >= 0)).all():
        raise InputError(f"{name} must be finite and not negative.")
    return gains
