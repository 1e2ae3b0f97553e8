"""A live model with Stable-Baselines3's `predict`."""

import dataclasses
from typing import Any

import jax
import numpy as np

from pdjax.core.python.adapted import Adapted, example
from pdjax.errors import InputError, TeacherError
from pdjax.policy.networks import Memory
from pdjax.policy.spaces import Group, Observation, Space
from pdjax.policy.wrap import HasSpaces


def is_model(value: Any) -> bool:
    return callable(getattr(value, "predict", None)) and hasattr(value, "observation_space")


@dataclasses.dataclass(frozen=True)
class _Predict:
    model: Any
    normalizer: Any  # Its VecNormalize, which `predict` does not apply.

    def __call__(self, obs: Observation, *memory: Memory) -> Any:
        if not memory:
            return self.with_state(obs, None)[0]
        # Its states have the batch on their second axis.
        action, state = self.with_state(obs, _swapped(memory[0]))
        return action, _swapped(state)

    def with_state(self, obs: Observation, state: Any) -> Any:
        obs = obs if self.normalizer is None else self.normalizer.normalize_obs(obs)
        return self.model.predict(obs, state=state, deterministic=True)


def adapt(model: Any, env: HasSpaces, name: str) -> Adapted:
    normalizer = getattr(model, "get_vec_normalize_env", lambda: None)()
    if "VecNormalize" in getattr(env, "wrappers", ()):  # The task has applied it already.
        normalizer = None
    elif normalizer is None and getattr(model, "_last_original_obs", None) is not None:
        raise InputError(
            f"{name} was trained behind VecNormalize, and has not been given it. Load it with "
            "env=VecNormalize.load(...), or pass the path of its zip in place of the model."
        )
    predict, space = _Predict(model, normalizer), _read_part(model, env.observation_space)
    try:
        _, state = predict.with_state(example(space, 1), None)
    except Exception as error:
        raise TeacherError(
            f"The teacher {name} raised {type(error).__name__} for {space} observations: {error}"
        ) from error
    memory = jax.tree.map(lambda x: np.zeros_like(x[0]), _swapped(state or ()))
    return Adapted(predict, space, True, "deterministic", memory)


def _read_part(model: Any, space: Space) -> Space:
    keys = getattr(model.observation_space, "spaces", None)
    if isinstance(space, Group) and keys is not None:
        return Group(tuple(part for part in space.parts if part[0] in keys))
    return space


def _swapped(state: Any) -> Any:
    return jax.tree.map(lambda x: np.swapaxes(x, 0, 1), state)
