"""The task that a Gymnasium `EnvSpec` describes."""

import json

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from pdjax.policy.task import Task

# These change neither what is seen nor what is paid.
_PASSIVE = ("Monitor", "OrderEnforcing", "RecordEpisodeStatistics", "RecordVideo", "TimeLimit")


def task_of(spec: EnvSpec | None) -> Task | None:
    """With the arguments, time limit included, that the task's id does not already give."""
    if spec is None:
        return None
    usual = _arguments(gym.registry.get(spec.id, EnvSpec(spec.id)))
    kwargs = {
        name: value
        for name, value in _arguments(spec).items()
        if name != "render_mode" and (name not in usual or _differs(value, usual[name]))
    }
    wrappers = tuple(x.name for x in spec.additional_wrappers if x.name not in _PASSIVE)
    return Task.of(spec.id, kwargs, wrappers)


def _arguments(spec: EnvSpec) -> dict[str, object]:
    limit = {"max_episode_steps": spec.max_episode_steps} if spec.max_episode_steps else {}
    return spec.kwargs | limit


def _differs(value: object, other: object) -> bool:
    """As JSON has them, since a stored spec has lists for tuples."""
    return json.dumps(value, default=repr) != json.dumps(other, default=repr)
