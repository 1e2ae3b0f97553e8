"""Turning what the user passed into policies and an environment that fit each other."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from pdjax.core.dataset import Dataset
from pdjax.core.python.policy import PythonPolicy
from pdjax.core.python.wrap import built_teacher, from_python, is_python_teacher
from pdjax.envs.base import Env
from pdjax.envs.registry import LIBRARIES, make_env
from pdjax.envs.team_env import TeamEnv
from pdjax.errors import InputError, for_interface, option
from pdjax.formats.files import PathLike
from pdjax.formats.fitting import fitted
from pdjax.formats.loading import load
from pdjax.jobs.readings import best_reading
from pdjax.policy.multi_task import MultiTaskPolicy
from pdjax.policy.policy import Policy
from pdjax.policy.spaces import ActionSpace, Box, Group, Image, Space
from pdjax.policy.task import TIME_FEATURE, Task
from pdjax.user_code import named_object, names_code


class Model(Protocol):
    """A live Stable-Baselines3 model."""

    def predict(self, observation: Any) -> Any: ...


class Session(Protocol):
    """Of onnxruntime."""

    def get_inputs(self) -> Any: ...


PolicyLike = Policy | PathLike | Callable[..., Any] | Model | Session
# A further colon would make Gymnasium import a module that a file has named.
_PLAIN_TASK = re.compile(rf"(({'|'.join(LIBRARIES)}):)?[\w./-]+")


def paired(
    policies: PolicyLike | Sequence[PolicyLike], env: Any = None, /, **options: Any
) -> tuple[tuple[Policy, ...], Env]:
    """The policies and their environment. One whose file names no spaces takes the task's."""
    players = as_players(policies)
    built = env_for(players, env, **options)
    return tuple(_ready(player, built) for player in players), built


def _ready(player: Any, env: Env) -> Policy:
    if isinstance(player, PythonPolicy):
        player.controller.start_job()
    if not isinstance(player, Policy):
        return from_python(player, env)
    return best_reading(_fitted(player, env), env)


def as_players(policies: PolicyLike | Sequence[PolicyLike]) -> tuple[Any, ...]:
    """Each is a policy, or a Python teacher that becomes one when it meets its task."""
    listed: Sequence[Any] = policies if isinstance(policies, list | tuple) else [policies]
    if not listed:
        raise InputError("The list of teachers is empty. Pass at least one.")
    return tuple(map(_one_player, listed))


def as_policies(policies: PolicyLike | Sequence[PolicyLike]) -> tuple[Policy, ...]:
    """For a call that needs their weights, or has no task to give a Python teacher."""
    players = as_players(policies)
    if not all(isinstance(player, Policy) for player in players):
        raise InputError("This needs a policy or its file, not Python code. Distil that first.")
    return players


def _one_player(source: Any) -> Any:
    source = built_teacher(named_object(source) if names_code(source) else source)
    is_ready = isinstance(source, Policy | MultiTaskPolicy | Mapping) or is_python_teacher(source)
    policy = source if is_ready else load(source)
    if isinstance(policy, MultiTaskPolicy):
        choice = for_interface("for_task", "--task")
        raise InputError(f"{policy} serves several tasks. Choose one with {choice}.")
    if isinstance(policy, Mapping):
        raise InputError(
            f"This call takes one policy, but got a team of {', '.join(map(str, policy))}. "
            f"{_team_advice()}"
        )
    return policy


def _team_advice() -> str:
    return for_interface(
        "Use train_team or evaluate_team; or choose one agent, with team[agent] as the policy and "
        "seat(team, agent) as the task.",
        "Use train-team, or choose one agent with --agent.",
    )


def env_for(players: Sequence[Any], env: Any = None, /, **options: Any) -> Env:
    """The environment to run `players` in; by default the task that the first was trained on.

    The bare name of that task also brings its arguments and wrappers. `options` go to `make_env`.
    """
    if not (policies := [player for player in players if isinstance(player, Policy)]):
        if env is None:
            raise InputError(f"There is no task. Name one with {option('env')}.")
        return _for_one_agent(make_env(env, **options))
    task = next((policy.task for policy in policies if policy.task), None)
    if env is None and len(ids := {policy.task.id for policy in policies if policy.task}) > 1:
        tasks = " and ".join(sorted(ids))
        raise InputError(
            f"These policies are for different tasks, {tasks}. Name one with {option('env')}."
        )
    if env is None or _names(env, task):
        built = trained_on(task, options, is_trusted=env is not None)
    else:
        built = make_env(env, **options)
    built = _with_any_time_feature(_for_one_agent(built), task, policies[0].observation_space)
    for policy in policies:
        _check_fit(_fitted(policy, built), built)
    return built


def env_for_dataset(dataset: Dataset, env: Any, /, **options: Any) -> Env:
    """The bare name of the dataset's task also brings its arguments and time limit."""
    task = next((x for x in (dataset.eval_task, dataset.task) if _names(env, x)), None)
    built = env_for((), env, **(task.kwargs if task else {}) | options)
    return _with_any_time_feature(built, dataset.task, dataset.observation_space)


def _names(env: Any, task: Task | None) -> bool:
    if task is None or not isinstance(env, str):
        return False
    # In another letter case it would be another file.
    return env == task.id if names_code(task.id) else env.lower() == task.id.lower()


def _with_any_time_feature(env: Env, task: Task | None, read: Space) -> Env:
    if task and TIME_FEATURE in task.wrappers and _is_one_short(env.observation_space, read):
        return make_env(env, time_feature=True)
    return env


def _is_one_short(given: Space, read: Space) -> bool:
    if isinstance(given, Group) and isinstance(read, Group):
        given = Group(tuple(part for part in given.parts if part[0] in dict(read.parts)))
    return given.size + 1 == read.size


def _for_one_agent(env: Env) -> Env:
    if isinstance(env, TeamEnv):
        raise InputError(f"{env} is a task for {', '.join(env.agents)}. {_team_advice()}")
    return env


def _fitted(policy: Policy, env: Env) -> Policy:
    return fitted(policy, env.observation_space, env.action_space)


def trained_on(task: Task | None, options: dict[str, Any], is_trusted: bool = False) -> Env:
    """A task `is_trusted` if the user has named it too."""
    if task is None:
        raise InputError(
            f"The policy does not say which task it is for. Name one with {option('env')}."
        )
    if not is_trusted and names_code(task.id):
        raise InputError(
            f"The policy names the task {task.id!r}, which would run that file. If you trust it, "
            f"pass {option('env', task.id)}."
        )
    if not is_trusted and not _PLAIN_TASK.fullmatch(task.id):
        raise InputError(
            f"The policy names the task {task.id!r}, which would import code. If you trust it, "
            + for_interface(
                "pass pdjax.make_env(that name) as env.", "build it in Python with pdjax.make_env."
            )
        )
    if unknown := [name for name in task.wrappers if name != TIME_FEATURE]:
        raise InputError(
            f"The policy was trained behind {', '.join(unknown)}, which pdjax cannot rebuild. "
            "Wrap a Gymnasium environment that way in Python, and pass it as env."
        )
    return make_env(task.id, **task.kwargs | options)


def _check_fit(policy: Policy, env: Env) -> None:
    if "VecNormalize" in env.wrappers and policy.origin and policy.origin.normalizer_file:
        raise InputError(
            f"The policy normalises with {policy.origin.normalizer_file}, and the task is wrapped "
            "in VecNormalize too. Pass the environment inside that wrapper."
        )
    if (found := clash(policy, env, env.observation_space, env.action_space)) is None:
        return
    fix = "Use the task, version and wrappers that it was trained with."
    if policy.task and policy.task.differs_from(env.task):
        fix = f"It was trained on {policy.task}; leave out {option('env')} to use that."
    frames, left = divmod(policy.observation_space.size, env.observation_space.size)
    if frames > 1 and not left:
        fix += f" If it read stacked frames, load it with {option('frame_stack', frames)}."
    if _is_one_short(env.observation_space, policy.observation_space) and not env.time_feature:
        timed = for_interface(
            "make_env(..., time_feature=True)", """--env-kwargs '{"time_feature": true}'"""
        )
        fix += f" If its last input is the time that remains, use {timed}."
    raise InputError(f"The policy {found}. {fix}")


def clash(policy: Policy, env: Env, observations: Space, actions: ActionSpace) -> str | None:
    """How the policy fails to fit these spaces of `env`, if it does."""
    if not _can_read(policy.observation_space, observations):
        return f"reads {policy.observation_space} observations, but {env} gives {observations}"
    if not _can_take(policy.action_space, actions):
        return f"gives {policy.action_space} actions, but {env} takes {actions}"
    return None


def _can_read(read: Space, given: Space) -> bool:
    if isinstance(read, Group) and isinstance(given, Group):
        parts = dict(given.parts)
        return all(key in parts and _can_read(part, parts[key]) for key, part in read.parts)
    if isinstance(read, Image) and isinstance(given, Box):
        return given.shape in read.layouts
    return read == given


def _can_take(given: ActionSpace, taken: ActionSpace) -> bool:
    """A policy without bounds leaves clipping to the task, and a task without any takes all."""
    if isinstance(given, Box) and isinstance(taken, Box) and given.shape == taken.shape:
        unbounded = any(not np.isfinite(each.low + each.high).any() for each in (given, taken))
        return unbounded or np.allclose(given.bounds, taken.bounds, rtol=1e-6, atol=0)
    return given == taken
