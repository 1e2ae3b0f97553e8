"""Native MuJoCo on the host's cores, as a pure function of the whole integration state."""

import math
import threading
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
from jax import Array
from jax.experimental.buffer_callback import buffer_callback
from mujoco.batch import Batch

from pdjax.envs.mujoco.tasks import Fields, Rules
from pdjax.machine import core_count


class NativePhysics:
    """A state is one row of bits: MuJoCo's float64 state, then the rules' float32 fields.

    Every array that crosses a callback costs about as much as a simulation step, hence one row.
    """

    def __init__(self, rules: Rules) -> None:
        self._model, self._frame_skip = rules.model, rules.frame_skip
        self._scratch = mujoco.MjData(self._model)
        self._shapes = {name: getattr(self._scratch, name).shape for name in rules.fields}
        self._state_width = 2 * mujoco.mj_stateSize(
            self._model, mujoco.mjtState.mjSTATE_INTEGRATION
        )
        self._columns, self._width = {}, self._state_width
        for name, shape in self._shapes.items():
            self._columns[name] = slice(self._width, self._width + math.prod(shape))
            self._width += math.prod(shape)
        self._batches: dict[int, Batch] = {}
        self._lock = threading.Lock()

    def start(self, qpos: Array, qvel: Array) -> Array:
        return self._call(self._start_on_host, qpos, qvel)

    def step(self, state: Array, action: Array, active: Array) -> Array:
        return self._call(self._step_on_host, state, action, active[:, None])

    def fields(self, state: Array) -> Fields:
        values = jax.lax.bitcast_convert_type(state, jnp.float32)
        return {
            name: values[:, self._columns[name]].reshape(-1, *shape)
            for name, shape in self._shapes.items()
        }

    def _call(self, function: Callable[[Batch, np.ndarray], np.ndarray], *parts: Array) -> Array:
        def on_host(packed: Any) -> np.ndarray:
            packed = np.asarray(packed)
            rows = packed.reshape(-1, packed.shape[-1])  # Merges any vmapped axes.
            with self._lock:
                return function(self._batch(len(rows)), rows).reshape(*packed.shape[:-1], -1)

        def in_place(context: Any, out: Any, packed: Any) -> None:
            np.asarray(out)[...] = on_host(packed)

        # Integers, because no backend may flush or canonicalise their bits.
        bits = [
            part if part.dtype == jnp.uint32 else part.astype(jnp.float32).view(jnp.uint32)
            for part in parts
        ]
        result = jax.ShapeDtypeStruct((len(parts[0]), self._width), jnp.uint32)
        # On a CPU the buffers are already the host's, and sharing them saves a third of a step.
        return jax.lax.platform_dependent(
            jnp.concatenate(bits, axis=1),
            cpu=buffer_callback(in_place, result, vmap_method="expand_dims"),
            default=lambda x: jax.pure_callback(on_host, result, x, vmap_method="expand_dims"),
        )

    def _batch(self, count: int) -> Batch:
        if count not in self._batches:
            threads = min(count, core_count())
            batch = Batch(self._model, count, threads, persistent="cfrc_ext" in self._shapes)
            for name in self._shapes:
                batch.bind(name)
            self._batches[count] = batch
        return self._batches[count]

    def _start_on_host(self, batch: Batch, rows: np.ndarray) -> np.ndarray:
        batch.reset(stage=mujoco.mjtStage.mjSTAGE_NONE)
        batch.qpos, batch.qvel = np.split(rows.view(np.float32), [self._model.nq], axis=1)
        batch.forward()
        return self._pack(batch)

    def _step_on_host(self, batch: Batch, rows: np.ndarray) -> np.ndarray:
        active = rows[:, -1] != 0
        batch.state[:] = rows[:, : self._state_width].view(np.float64)
        batch.ctrl = rows[:, self._width : -1].view(np.float32)
        batch.step(active, self._frame_skip)
        packed = self._pack(batch)
        # mj_step leaves it out, and a sensor would be a stage early.
        if "cfrc_ext" in self._shapes:
            forces = packed.view(np.float32)[:, self._columns["cfrc_ext"]]
            for row in np.flatnonzero(active):
                batch.get_data(row, self._scratch)
                mujoco.mj_rnePostConstraint(self._model, self._scratch)
                forces[row] = self._scratch.cfrc_ext.ravel()
        return packed

    def _pack(self, batch: Batch) -> np.ndarray:
        packed = np.empty((batch.nsim, self._width), np.uint32)
        packed[:, : self._state_width] = batch.state.view(np.uint32)
        for name, columns in self._columns.items():
            packed.view(np.float32)[:, columns] = batch.bind(name).reshape(batch.nsim, -1)
        return packed
