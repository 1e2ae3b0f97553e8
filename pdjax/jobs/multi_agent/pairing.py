"""Turning what the user passed into a team and a team task that fit each other."""

import os
from collections.abc import Mapping
from typing import Any

from pdjax.envs.base import Env
from pdjax.envs.particles.managed import Managed
from pdjax.envs.registry import make_env
from pdjax.envs.team_env import TeamEnv
from pdjax.envs.wrappers import Seat
from pdjax.errors import InputError, option, require_choice
from pdjax.formats.files import PathLike
from pdjax.formats.loading import load
from pdjax.jobs.pairing import PolicyLike, as_policies, clash, trained_on
from pdjax.policy.team import Team

TeamLike = Mapping[str, PolicyLike] | PathLike
_SINGLE_CALLS = "Use train, evaluate or distill."


def as_team(source: TeamLike) -> Team:
    team = load(source) if isinstance(source, str | os.PathLike) else source
    if not isinstance(team, Mapping):
        raise InputError(f"This call takes a team, a dict by agent, not {team}. {_SINGLE_CALLS}")
    members = {name: as_policies([member])[0] for name, member in team.items()}
    return Team(members, team.worker if isinstance(team, Team) else None)


def team_env(team: Team, env: Any = None, /, **options: Any) -> TeamEnv:
    """The task for these members, by default the one that they were trained on."""
    task = next((policy.task for policy in team.values() if policy.task), None)
    if env is None and task is None:
        raise InputError(f"There is no task. Name one with {option('env')}, such as pdjax:OneBox.")
    built = trained_on(task, options) if env is None else make_env(env, **options)
    if not isinstance(built, TeamEnv):
        raise InputError(f"{built} is a task for one agent, not for a team. {_SINGLE_CALLS}")
    if team.worker is not None and not isinstance(built, Managed):
        built = Managed(built, team.worker)
    for name, policy in team.items():
        require_choice(f"agent of {built}:", name, built.agents)
        if found := clash(policy, built, built.observation_space[name], built.action_space[name]):
            raise InputError(
                f"The policy of {name} {found}. Use the task that it was trained on, and its "
                "worker if it is a manager."
            )
    return built


def require_members(team: Team, env: TeamEnv, but: tuple[str, ...] = ()) -> None:
    if missing := [name for name in env.agents if name not in team and name not in but]:
        raise InputError(f"{env} needs a policy for {missing[0]}, and the team has none. Add one.")


def paired_team(source: TeamLike, env: Any = None) -> tuple[Team, TeamEnv]:
    team = as_team(source)
    built = team_env(team, env)
    require_members(team, built)
    return team, built


def seat(team: TeamLike, agent: str, env: Any = None) -> Env:
    """A team task as a single-agent task for `agent`, in which the team plays the others.

    With it, `distill`, `train`, `evaluate`, `collect` and the rest serve one member.
    """
    others = as_team(team)
    built = team_env(others, env)
    require_choice("agent", agent, built.agents)
    require_members(others, built, but=(agent,))
    if flawed := [name for name, x in others.items() if name != agent and not x.sensors.perfect]:
        raise InputError(f"{flawed[0]} has noise or delay, which a seat cannot simulate.")
    return Seat(built, agent, others)
