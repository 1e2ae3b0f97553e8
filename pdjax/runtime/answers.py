"""Telling a checkpoint's functions and tasks from others by what they do, as names cannot."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pdjax.core.config import Settings
from pdjax.core.python.policy import python_policies
from pdjax.envs.base import Env, EnvState
from pdjax.envs.disturbed import DisturbedEnv
from pdjax.envs.host.identity import STEPS
from pdjax.errors import InputError, TeacherError
from pdjax.policy.heads import Prediction
from pdjax.policy.multi_task import MultiTaskPolicy
from pdjax.policy.policy import Policy
from pdjax.policy.spaces import Box
from pdjax.policy.wrap import WrappedFunction
from pdjax.runtime.job import Job
from pdjax.runtime.learners import parts_of, state_shapes

_PROBES, _PROBED_EPISODES, _PROBED_STEPS = 64, 8, 3
_PYTHON_PROBES = 4


def answers_of(job: Job) -> dict[str, list[float]]:
    """A name is that of a function; or "task", its index and what was probed."""
    teachers = [x for x in parts_of(job.identity, Policy) if isinstance(x.network, WrappedFunction)]
    answers = {"teacher": [_prediction(x).location for x in teachers], **dict(_students(job))}
    answers["teacher"] += map(_repeatable_answers, python_policies(job.identity))
    for index, env in enumerate(parts_of(job.identity, Env)):
        env = env.env if isinstance(env, DisturbedEnv) else env
        found: dict[str, Any] = env.probe()
        if env.pure and env.cache_key is None:
            # Physics rounds too differently on another kind of device.
            found[f"{STEPS} on a {jax.default_backend()}"] = _first_steps(env)
        answers |= {f"task {index} {name}": x for name, x in found.items()}
    return {
        k: [y for x in jax.tree.leaves(v) for y in np.ravel(x).tolist()] for k, v in answers.items()
    }


def require_same_answers(saved: Mapping[str, Any], ours: Mapping[str, Any]) -> None:
    """Within what another processor might round."""
    for name in filter(saved.__contains__, ours):
        theirs, own = saved[name], ours[name]
        if len(theirs) == len(own) and np.allclose(theirs, own, 1e-3, 1e-4, equal_nan=True):
            continue
        what, *probed = name.split()
        if not probed:
            found = "was another function"
        elif probed[1] == STEPS:
            found = "gave other steps"
        else:
            theirs, own = (", ".join(f"{x:g}" for x in each) for each in (theirs, own))
            found = f"had {probed[1]}={theirs}, but this job's has {own}"
        raise InputError(f"its {what} {found}. Use that one, or another folder.")


def _students(job: Job) -> Iterator[tuple[str, Any]]:
    """What the user's own network and loss make of fixed weights and inputs."""
    for config in parts_of(job.identity, Settings):
        network, loss = getattr(config, "network", None), getattr(config, "loss", None)
        if network is None and not callable(loss):
            continue
        shapes = state_shapes(job.recipe(job.initial_state().selection, 0)).policy
        student = jax.tree.map(lambda x: (0.3 * _scattered(x.shape)).astype(x.dtype), shapes)
        if isinstance(student, MultiTaskPolicy):
            student = student.for_task(student.tasks[0])
        own = _prediction(student.replace(normalizer=None))
        if network is not None:
            yield "network", own.location
        if callable(loss):
            label = jax.tree.map(lambda x: x[::-1], own)
            if isinstance(student.action_space, Box) and label.log_std is None:
                label = label._replace(log_std=jnp.zeros_like(label.location))
            yield "loss", loss(own, label, student.head, jnp.float32(0.5))


def _repeatable_answers(policy: Policy) -> Any:
    """None if it is random, or takes only observations that its task can give."""
    try:
        once, again = (_prediction(policy, _PYTHON_PROBES).location for _ in range(2))
    except TeacherError:
        return None
    return once if np.allclose(once, again, 1e-4, 1e-5) else None


def _prediction(policy: Policy, count: int = _PROBES) -> Prediction:
    """For inputs from a tenth to thirty in size, so as to meet any clipping and thresholds."""
    inputs = _scattered((count, policy.observation_space.size))
    inputs *= np.logspace(-1, 1.5, count)[:, None]
    return policy.forward_flat(jnp.float32(inputs), policy.initial_memory((count,)))[0]


def _scattered(shape: tuple[int, ...]) -> np.ndarray:
    return np.sin(np.arange(1.0, 1 + math.prod(shape)) ** 2).reshape(shape)


@jax.jit
def _first_steps(env: Env) -> Any:
    """The rewards and the mean observations of a few uniform actions."""

    def step(state: EnvState, key: Array) -> tuple[EnvState, Any]:
        action = env.action_space.sample(key, (_PROBED_EPISODES,))
        state, outcome = env.advance(state, action, jnp.ones(_PROBED_EPISODES, bool))
        return state, (outcome.reward, jax.tree.map(jnp.mean, state.obs))

    starts, steps = jax.random.split(jax.random.key(0), (2, _PROBED_EPISODES))
    return jax.lax.scan(step, env.reset(starts), steps[:_PROBED_STEPS])[1]
