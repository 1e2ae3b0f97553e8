"""Defaults of supervised distillation that depend on the teachers and the task."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from pdjax.core.config import Config
from pdjax.core.python.policy import python_policies
from pdjax.distillation.config import SupervisedConfig
from pdjax.envs.base import Env
from pdjax.policy.policy import Policy
from pdjax.policy.spaces import Box, Group

_FEWER_STEPS = {"steps_per_round": 32, "max_samples": 400_000}
# An update through time costs about four plain ones.
_FEWER_UPDATES = {"updates_per_round": 64, "first_stage_rounds": 12, "max_samples": 800_000}
# Neighbouring steps teach much the same, so it is better to skip labels than steps.
_FEWER_LABELS = {"label_share": 0.125}
# A validation takes 40,000 steps of a usual task, so a short first stage would save little.
_FEWER_VALIDATIONS = {
    "steps_per_round": 64,
    "first_stage_rounds": 72,
    "max_samples": 520_000,
    "capacity": 131_072,  # The simulators need the memory.
}
_AUGMENTED = {"augmentation": 0.8, "updates_per_round": 256}
_DEEPER: dict[str, Any] = {"hidden": (64, 64, 64, 64), "learning_rate": 1e-2}
_LEAST_COMPRESSION = 4


def by_cost(
    base: Config, given: Mapping[str, Any], teachers: Sequence[Policy], envs: Sequence[Env]
) -> dict[str, Any]:
    """For `distill`, where steps or updates cost more than usual."""
    if not isinstance(base, SupervisedConfig):
        return {}
    if any(env.is_costly for env in envs):
        return _FEWER_VALIDATIONS | _more_from_each_step(base, given, teachers, envs[0])
    if any(env.steps_are_slow for env in envs):
        return _FEWER_STEPS
    return _FEWER_UPDATES if given.get("memory", base.memory) else {}


def _more_from_each_step(
    base: SupervisedConfig, given: Mapping[str, Any], teachers: Sequence[Policy], env: Env
) -> dict[str, Any]:
    """Beside such steps a network is cheap, whether it is the teacher or the student."""
    if python_policies(teachers) or not isinstance(env.action_space, Box):
        return {}
    # Noise on an input that only the teacher reads would hide what the others say of it.
    limits = ("student_obs", "history", "memory", "observation_noise", "observation_delay")
    is_limited = any(given.get(x, getattr(base, x)) != getattr(SupervisedConfig, x) for x in limits)
    if is_limited or any(teacher.has_memory for teacher in teachers):
        return {}
    widths = teachers[0].seen_space.size, *_DEEPER["hidden"], env.action_space.size
    size = sum((inputs + 1) * outputs for inputs, outputs in itertools.pairwise(widths))
    is_small = _LEAST_COMPRESSION * size <= min(teacher.num_params for teacher in teachers)
    is_free = not given.keys() & {"hidden", "network", "optimizer"}
    return _AUGMENTED | (_DEEPER if is_small and is_free else {})


def for_slow_teachers(
    base: Config, given: Mapping[str, Any], teachers: Sequence[Policy]
) -> dict[str, Any]:
    """Python code that answers one observation at a time costs far more than a step."""
    slow = [teacher for teacher in python_policies(teachers) if not teacher.network.batched]
    if not slow or not isinstance(base, SupervisedConfig):
        return {}
    settings = base.as_dict() | dict(given)
    skips = settings["actor"] in ("student", "dagger") and not settings["memory"]
    return _FEWER_LABELS if skips and not any(x.has_memory for x in teachers) else _FEWER_STEPS


def for_memory(base: Config, given: Mapping[str, Any]) -> dict[str, Any]:
    """A hidden velocity is a small difference between frames, which a cell is slow to find."""
    has_cell = isinstance(base, SupervisedConfig) and given.get("memory", base.memory)
    return {"history": 2} if has_cell else {}


def for_teachers_inputs(
    base: Config, teachers: Sequence[Policy], envs: Sequence[Env]
) -> dict[str, Any]:
    """A student reads no part of a dict that its teachers do without. A robot may not have it."""
    if not isinstance(base, SupervisedConfig) or len(envs) != 1 or not teachers:
        return {}
    whole = envs[0].observation_space
    seen = [x.seen_space for x in teachers if isinstance(x.seen_space, Group)]
    if not isinstance(whole, Group) or len(seen) < len(teachers):
        return {}
    read = {key for space in seen for key, _ in space.parts}
    return {} if len(read) == len(whole.parts) else {"student_obs": tuple(sorted(read))}
