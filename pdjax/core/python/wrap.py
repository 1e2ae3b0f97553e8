"""Any Python teacher as a policy: finding what kind it is."""

import dataclasses
import inspect
from typing import Any

import jax
import numpy as np

from pdjax.core.python import onnx_sessions, sb3_models, torch_modules
from pdjax.core.python.adapted import Adapted
from pdjax.core.python.calls import Call
from pdjax.core.python.episodes import reset_of
from pdjax.core.python.policy import Controller, PythonPolicy
from pdjax.errors import InputError, require_flag
from pdjax.policy.networks import Memory
from pdjax.policy.spaces import Box, as_arrays
from pdjax.policy.wrap import HasSpaces, head_offering


def is_python_teacher(source: Any) -> bool:
    return callable(source) or sb3_models.is_model(source) or onnx_sessions.is_session(source)


def built_teacher(source: Any) -> Any:
    """A class, or a function that takes no observation, is called to get the teacher."""
    if inspect.isclass(source) or inspect.isfunction(source):
        parameters = inspect.signature(source).parameters.values()
        required = [x for x in parameters if x.default is x.empty and x.kind != x.VAR_KEYWORD]
        if inspect.isclass(source) and any(x.kind != x.VAR_POSITIONAL for x in required):
            raise InputError(f"The class {source.__name__} needs arguments. Pass an object of it.")
        if inspect.isclass(source) or not required:
            return source()
    return source


def from_python(
    source: Any,
    env: HasSpaces,
    *,
    batched: bool | None = None,
    offers: str | None = None,
    memory: Memory = (),
) -> PythonPolicy:
    if not is_python_teacher(source):
        raise InputError(
            "Expected a function, a torch module, a Stable-Baselines3 model or an onnxruntime "
            f"session, not a {type(source).__name__}."
        )
    name = getattr(source, "__qualname__", type(source).__name__).rpartition("<locals>.")[2]
    adapted = _adapted(source, env, name, offers, jax.tree.map(_narrowed, memory))
    if batched is not None:
        require_flag("batched", batched)
        adapted = dataclasses.replace(
            adapted, batched=batched, one_row=adapted.function is not source
        )
    head = head_offering(adapted.offers, env.action_space)
    call = Call(
        name, adapted.observation_space, head, adapted.batched, adapted.memory, adapted.one_row
    )
    controller = Controller(adapted.function, call, adapted.keeps_state, adapted.num_params)
    return PythonPolicy.of(controller, env)


def _adapted(source: Any, env: HasSpaces, name: str, offers: str | None, memory: Memory) -> Adapted:
    remembers, owner = bool(jax.tree.leaves(memory)), getattr(source, "__self__", source)
    is_model = sb3_models.is_model(owner) and (owner is source or source == owner.predict)
    if is_model or onnx_sessions.is_session(source):
        if remembers or (is_model and offers not in (None, "deterministic")):
            raise InputError(f"{name} says itself what it needs. Leave offers and memory out.")
        if is_model:
            return sb3_models.adapt(owner, env, type(owner).__name__)
        return onnx_sessions.adapt(source, env, name, offers)
    if torch_modules.is_module(owner):
        return torch_modules.adapt(source, env, name, offers, memory)
    keeps_state = not remembers and reset_of(source) is not None
    offers = offers or "deterministic"
    return Adapted(source, env.observation_space, False, offers, memory, keeps_state)


def _narrowed(memory: Any) -> np.ndarray:
    array = np.asarray(as_arrays(memory, Box(())))
    return array.astype(jax.dtypes.canonicalize_dtype(array.dtype))
