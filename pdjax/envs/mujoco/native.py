"""Native MuJoCo on the host's cores, as a pure function of the whole integration state."""

import functools
import math
import threading
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
from jax import Array
from jax.experimental.buffer_callback import buffer_callback
from mujoco.batch import Batch

from pdjax.envs.disturbances.models import CHANGES, PUSHED, SCALED, ModelChanges
from pdjax.envs.mujoco.data import BODY_FORCES, SUBTREE_VELOCITIES, Fields
from pdjax.machine import core_count
from pdjax.policy.spaces import Shape

Columns = dict[str, slice]
_CHANGES = "changes"  # Among the inputs.
_DIVERGED = slice(int(mujoco.mjtWarning.mjWARN_BADQPOS), int(mujoco.mjtWarning.mjWARN_BADQACC) + 1)


class NativePhysics:
    """A state is one row of bits: MuJoCo's float64 state, then the task's float32 fields.

    Every array that crosses a callback costs about as much as a simulation step, hence one row.
    """

    def __init__(self, model: mujoco.MjModel, frame_skip: int, shapes: Mapping[str, Shape]) -> None:
        self._model, self._frame_skip, self._shapes = model, frame_skip, shapes
        self._state_width = 2 * mujoco.mj_stateSize(model, mujoco.mjtState.mjSTATE_INTEGRATION)
        self._columns = _columns(shapes, self._state_width)
        self._width = self._state_width + sum(map(math.prod, shapes.values()))
        self._at_start = SUBTREE_VELOCITIES & shapes.keys()
        self._after_step = (SUBTREE_VELOCITIES | BODY_FORCES) & shapes.keys()
        self._batch: Batch | None = None
        self._views: dict[str, np.ndarray] = {}
        self._lock = threading.Lock()
        self._changes = ModelChanges(model)
        self._applied: np.ndarray | None = None  # To each simulation's model, once any has been.

    def start(self, inputs: Fields, active: Array) -> Array:
        return self._call(jnp.zeros((len(active), 0), jnp.uint32), inputs, active)

    def step(
        self, state: Array, inputs: Fields, active: Array, changes: Array | None = None
    ) -> Array:
        inputs = inputs if changes is None else inputs | {_CHANGES: changes}
        return self._call(state[:, : self._state_width], inputs, active)

    def fields(self, state: Array) -> Fields:
        values = jax.lax.bitcast_convert_type(state, jnp.float32)
        return {
            name: values[:, self._columns[name]].reshape(len(state), *shape)
            for name, shape in self._shapes.items()
        }

    def _call(self, state: Array, inputs: Fields, active: Array) -> Array:
        columns = _columns({name: x.shape[1:] for name, x in inputs.items()}, state.shape[1])
        steps = state.shape[1] > 0

        def in_place(context: Any, out: Any, packed: Any) -> None:
            out, packed = np.asarray(out), np.asarray(packed)
            rows = packed.reshape(-1, packed.shape[-1])  # Merges any vmapped axes.
            with self._lock:
                self._simulate(steps, columns, rows, out.reshape(-1, self._width))

        def allocating(packed: Any) -> np.ndarray:
            out = np.empty((*packed.shape[:-1], self._width), np.uint32)
            in_place(None, out, np.ascontiguousarray(packed))
            return out

        # Integers, because no backend may flush or canonicalise their bits.
        floats = [x.reshape(len(x), -1).astype(jnp.float32) for x in (*inputs.values(), active)]
        result = jax.ShapeDtypeStruct((len(active), self._width), jnp.uint32)
        # On a CPU the buffers are already the host's, and sharing them saves a third of a step.
        return jax.lax.platform_dependent(
            jnp.concatenate([state, *(x.view(jnp.uint32) for x in floats)], axis=1),
            cpu=buffer_callback(in_place, result, vmap_method="expand_dims"),
            default=lambda x: jax.pure_callback(allocating, result, x, vmap_method="expand_dims"),
        )

    def _simulate(self, steps: bool, inputs: Columns, rows: np.ndarray, out: np.ndarray) -> None:
        count, width = len(rows), self._state_width
        batch, active = self._batch_of(count), rows[:, -1].nonzero()[0]
        ids = None if len(active) == batch.nsim else active
        if steps:
            batch.state[:count] = rows[:, :width].view(np.float64)
        else:
            batch.reset(ids, stage=mujoco.mjtStage.mjSTAGE_NONE)
        given, fields = rows.view(np.float32), out.view(np.float32)
        for name, columns in inputs.items():
            if name != _CHANGES:
                self._view(name)[:count] = given[:, columns]
        if _CHANGES in inputs:
            self._disturb(batch, active, given[:, inputs[_CHANGES]])
        elif self._applied is not None:
            self._disturb(batch, active, np.zeros((count, CHANGES), np.float32))
        if steps:
            batch.step(ids, self._frame_skip)
        else:
            batch.forward(ids)
        out[:, :width] = batch.state[:count].view(np.uint32)
        for name, columns in self._columns.items():
            fields[:, columns] = self._view(name)[:count]
        if missing := self._after_step if steps else self._at_start:
            self._complete(batch, missing, active, fields)
        if np.count_nonzero(batch.warning[:count]):
            # MuJoCo resets a simulation that diverges, and the episode must not go on from there.
            fields[batch.warning[:count, _DIVERGED].any((1, 2)), width:] = np.nan
            batch.warning[:] = 0

    def _disturb(self, batch: Batch, rows: np.ndarray, changes: np.ndarray) -> None:
        if np.count_nonzero(changes[:, PUSHED]):
            self._view("qvel")[: len(changes)] += self._changes.velocity(changes)
        if self._applied is None:
            if not np.count_nonzero(changes[:, SCALED]):
                return
            self._applied = np.zeros((batch.nsim, CHANGES), np.float32)
        for row in rows[(self._applied[rows, SCALED] != changes[rows, SCALED]).any(1)]:
            self._applied[row] = changes[row]
            for name, values in self._changes.fields(self._model, changes[row]).items():
                batch.expand(name)[row] = values

    def _complete(
        self, batch: Batch, names: frozenset[str], rows: np.ndarray, fields: np.ndarray
    ) -> None:
        """Compute what mj_step leaves out. A sensor would give it a stage early."""
        data, calls = self._scratch, []
        calls += [mujoco.mj_subtreeVel] * bool(names & SUBTREE_VELOCITIES)
        calls += [mujoco.mj_rnePostConstraint] * bool(names & BODY_FORCES)
        parts = [(fields[:, self._columns[name]], getattr(data, name).ravel()) for name in names]
        for row in rows:
            batch.get_data(row, data)
            for call in calls:
                call(self._model, data)
            if self._applied is not None:  # The one result that scales with the model's masses.
                data.subtree_angmom *= 1 + self._applied[row, SCALED][0]
            for column, values in parts:
                column[row] = values

    @functools.cached_property
    def _scratch(self) -> mujoco.MjData:
        return mujoco.MjData(self._model)

    def _batch_of(self, count: int) -> Batch:
        """One serves every size, as each holds a copy of the model and its meshes."""
        if self._batch is None or self._batch.nsim < count:
            self._batch, self._views = None, {}  # Frees the smaller one first.
            self._applied = None
            threads = min(count, core_count())
            self._batch = Batch(self._model, count, threads, persistent=bool(self._after_step))
            for name in self._shapes:  # A field is filled in only once it is bound.
                self._view(name)
        return self._batch

    def _view(self, name: str) -> np.ndarray:
        """A live `[simulations, size]` array of a field."""
        if name not in self._views:
            assert self._batch is not None
            field = self._batch.bind(name)
            self._views[name] = field.reshape(len(field), field[0].size)
        return self._views[name]


def _columns(shapes: Mapping[str, Shape], start: int) -> Columns:
    columns = {}
    for name, shape in shapes.items():
        columns[name] = slice(start, start := start + math.prod(shape))
    return columns
