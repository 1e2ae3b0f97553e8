"""Pictures of a model in a given pose."""

from collections.abc import Mapping
from typing import Any

import mujoco
import numpy as np

from pdjax.envs.mujoco_drawing import draw_scene
from pdjax.errors import require_choice

_SIDE = 480


class Camera:
    """It opens a renderer at its first picture."""

    def __init__(self, model: mujoco.MjModel, name: str | None) -> None:
        if name is not None:
            require_choice("camera", name, [model.camera(i).name for i in range(model.ncam)])
        self.fields = ("qpos", "mocap_pos", "mocap_quat") if model.nmocap else ("qpos",)
        self._model, self._name = model, name
        self._renderer: Any = None

    def picture(self, fields: Mapping[str, np.ndarray]) -> np.ndarray:
        return draw_scene(lambda: self._render(fields))

    def close(self) -> None:
        if self._renderer is not None:
            self._renderer.close()
            self._renderer = None

    def _render(self, fields: Mapping[str, np.ndarray]) -> Any:
        model = self._model
        if self._renderer is None:
            size = model.vis.global_
            self._renderer = mujoco.Renderer(
                model, min(_SIDE, size.offheight), min(_SIDE, size.offwidth)
            )
            self._data, self._view = mujoco.MjData(model), self._name or _following(model)
        for name, value in fields.items():
            getattr(self._data, name)[...] = value
        mujoco.mj_fwdPosition(model, self._data)
        self._renderer.update_scene(self._data, self._view)
        return self._renderer.render()


def _following(model: mujoco.MjModel) -> mujoco.MjvCamera:
    """A camera on the body of the first joint, far enough away to show what that body carries."""
    camera, data = mujoco.MjvCamera(), mujoco.MjData(model)
    mujoco.mjv_defaultFreeCamera(model, camera)
    if not model.njnt:
        return camera
    mujoco.mj_fwdPosition(model, data)
    root = model.body_rootid[model.jnt_bodyid[0]]
    own = model.body_rootid[model.geom_bodyid] == root
    reach = np.linalg.norm(data.geom_xpos - data.subtree_com[root], axis=1) + model.geom_rbound
    camera.type, camera.trackbodyid = mujoco.mjtCamera.mjCAMERA_TRACKING, root
    camera.distance = 3.5 * reach[own].max() if own.any() else camera.distance
    return camera
