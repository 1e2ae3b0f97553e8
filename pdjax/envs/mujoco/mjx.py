"""MJX: MuJoCo's physics in JAX, for accelerators."""

import contextlib
import copy
import io
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import mujoco
from jax import Array

from pdjax.envs.disturbances.models import ModelChanges
from pdjax.envs.mujoco.data import BODY_FORCES, SETTABLE, SUBTREE_VELOCITIES, Fields
from pdjax.policy.spaces import Shape

with contextlib.redirect_stdout(io.StringIO()):  # MJX prints when Warp is absent.
    from mujoco import mjx

State = dict[str, Array]
_INTEGRATION = ("qpos", "qvel", "act", "qacc_warmstart")
_INPUTS = frozenset((*_INTEGRATION, *SETTABLE, "time"))


class MjxPhysics:
    """A state holds what the integrator carries and what the task uses, not a whole `Data`."""

    def __init__(self, model: mujoco.MjModel, frame_skip: int, shapes: Mapping[str, Shape]) -> None:
        model = copy.copy(model)
        if model.opt.solver == mujoco.mjtSolver.mjSOL_PGS:
            model.opt.solver = mujoco.mjtSolver.mjSOL_NEWTON
        self._model = mjx.put_model(model, impl="jax")
        self._blank = mjx.make_data(model, impl="jax")
        self._frame_skip, self._shapes, self._changes = frame_skip, shapes, ModelChanges(model)
        if missing := shapes.keys() - _public(self._blank).keys():
            raise NotImplementedError(f"it has no {' or '.join(sorted(missing))}")
        self.data_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves(self._blank))
        # Jitted so that the physics, which is slow to trace, is traced once for all its uses.
        self._start_one, self._step_one = jax.jit(self._start), jax.jit(self._step)

    def start(self, inputs: Fields, active: Array) -> State:
        return jax.vmap(self._start_one)(inputs)

    def step(
        self, state: State, inputs: Fields, active: Array, changes: Array | None = None
    ) -> State:
        return jax.vmap(self._step_one)(state, inputs, changes)

    def fields(self, state: State) -> Fields:
        return {
            name: state[name].reshape(len(state[name]), *shape).astype(jnp.float32)
            for name, shape in self._shapes.items()
        }

    def _start(self, inputs: Fields) -> State:
        data = mjx.forward(self._model, self._data(inputs))
        data = self._with_subtree_velocities(self._model, data)
        clock = ["time"] * ("sensordata" in self._shapes)
        state = {x: _public(data)[x] for x in (*_INTEGRATION, *self._shapes, *inputs, *clock)}
        return state | {"qacc_warmstart": jnp.zeros_like(data.qvel)}

    def _step(self, state: State, inputs: Fields, changes: Array | None) -> State:
        def substep(_: int, state: State) -> State:
            data = mjx.step(model, self._data({x: state[x] for x in state if x in _INPUTS}))
            data = self._with_subtree_velocities(model, data)
            if BODY_FORCES & state.keys():
                data = mjx.rne_postconstraint(model, data)
            return {name: _public(data)[name] for name in state}

        model, first = self._model, state | self._cast(inputs)
        if changes is not None:
            model = model.replace(**self._changes.fields(model, changes))
            first |= self._cast({"qvel": first["qvel"] + self._changes.velocity(changes)})
        later = jax.lax.fori_loop(0, self._frame_skip, substep, first)
        return {name: later[name] for name in state}

    def _with_subtree_velocities(self, model: Any, data: Any) -> Any:
        wanted = SUBTREE_VELOCITIES & self._shapes.keys()
        return mjx.subtree_vel(model, data) if wanted else data

    def _data(self, fields: Fields) -> Any:
        return self._blank.replace(**self._cast(fields))

    def _cast(self, fields: Fields) -> Fields:
        return {name: x.astype(getattr(self._blank, name).dtype) for name, x in fields.items()}


def _public(data: Any) -> State:
    return vars(data._impl) | vars(data)
