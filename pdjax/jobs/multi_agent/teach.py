"""`teach` trains an HMAT teacher, and `advise` sets one to work on new students."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from pdjax.core.algorithm import Algorithm
from pdjax.core.seeds import Stream, key_data, stream_key
from pdjax.envs.team_env import TeamEnv
from pdjax.errors import InputError, option, require_choice, require_count
from pdjax.jobs.multi_agent.pairing import TeamLike, paired_team, team_env
from pdjax.jobs.pairing import PolicyLike, as_policies, clash
from pdjax.jobs.phases import Means, Phase, PhasedJob, outputs_of
from pdjax.jobs.planning import configured
from pdjax.policy.policy import Policy
from pdjax.policy.team import Team
from pdjax.reports.teach_results import Generation, TeachResult
from pdjax.runtime.context import Runtime, long_job
from pdjax.runtime.job import Recipe
from pdjax.runtime.loop import run_job
from pdjax.runtime.memory import check_room
from pdjax.runtime.progress import Progress
from pdjax.teaching import advisors
from pdjax.teaching.config import TeachingConfig, TeamConfig
from pdjax.teaching.experts import Experts, study
from pdjax.teaching.hmat import hmat
from pdjax.teaching.lifetimes import lifetimes as lifetimes_under
from pdjax.teaching.student_lifetime import Advisor, StudentLifetime
from pdjax.teaching.teacher import taught, teacher_spaces

Students = Sequence[str] | Mapping[str, PolicyLike | None] | None
_UNUSED = {"capacity", "critic_warmup", "frozen", "max_samples", "noise", "patience", "plan"}
_UNUSED |= {"random_samples", "steps_per_round", "store_bytes", "sync", "sync_every"}
_DIVERGED = "The students' loss became NaN or infinite. Lower their rates."


@long_job
def teach(
    runtime: Runtime,
    team: TeamLike,
    env: Any = None,
    *,
    students: Students = None,
    lifetimes: int = 16,
    baselines: Sequence[str] = advisors.BASELINES,
    seed: int = 0,
    progress: bool = True,
    **options: Any,
) -> TeachResult:
    """Train a teacher that advises learning teammates, and judge it on fresh lifetimes.

    Args:
        team: Agents that know the task, or its file. They advise, and play unless they learn.
        env: A cooperative team task; by default the one that the team was trained on.
        students: The agents that learn, from new weights; or a dict from them to the policies
            that they start from. By default, the last agent.
        lifetimes: How many fresh lifetimes the teacher and each baseline are judged on.
        baselines: Any of "no_teaching", "always", "early" and "importance".
        seed: Decides everything random.
        progress: Whether to show progress on standard error.
        **options: Fields of `TeachingConfig`, such as `reward="dr"` or `generations=8`.
    """
    teaching = _Teaching(runtime, team, env, students, lifetimes, baselines, seed, options)
    teaching.check_room(teaching.config.num_envs, teaching=True)
    return teaching.run(Progress(progress), trains=True)


@long_job
def advise(
    runtime: Runtime,
    teacher: PolicyLike | None,
    team: TeamLike,
    env: Any = None,
    *,
    students: Students = None,
    lifetimes: int = 16,
    baselines: Sequence[str] = ("no_teaching",),
    seed: int = 0,
    progress: bool = True,
    **options: Any,
) -> TeachResult:
    """Have students learn under a trained `teacher`, or its file, and under `baselines`.

    The other arguments are those of `teach`. With no teacher, only the baselines run.
    """
    teaching = _Teaching(runtime, team, env, students, lifetimes, baselines, seed, options)
    if teacher is None and not baselines:
        raise InputError("There is no teacher and no baseline. Pass one of them.")
    policy = None if teacher is None else teaching.checked(as_policies([teacher])[0])
    return teaching.run(Progress(progress), teacher=policy)


def _studying(env: TeamEnv, team: Team, config: TeamConfig) -> Algorithm:
    return Algorithm(lambda key: study(key, env, team, config), lambda key, state: (state, {}))


def _training(env: TeamEnv, experts: Experts, students: Any, config: TeachingConfig) -> Algorithm:
    return hmat(StudentLifetime(env, experts, students, config), config)


def _judging(
    env: TeamEnv, experts: Experts, students: Any, config: TeachingConfig, advisor: Advisor
) -> Algorithm:
    return lifetimes_under(StudentLifetime(env, experts, students, config), advisor, config)


class _Teaching:
    """One job's checked arguments. Its phases fit the experts' critics, train, and judge."""

    def __init__(
        self,
        runtime: Runtime,
        team: TeamLike,
        env: Any,
        students: Students,
        lifetimes: int,
        baselines: Sequence[str],
        seed: int,
        options: dict[str, Any],
    ) -> None:
        self._runtime, self._seed = runtime, seed
        self.config = configured(runtime, TeachingConfig(), options)
        if unused := sorted(options.keys() & _UNUSED):
            raise InputError(f"Teaching has no use for {unused[0]}. Leave it out.")
        require_count("lifetimes", lifetimes, least=2, most=65_536)
        self._lifetimes, self._baselines = lifetimes, _listed(baselines)
        for name in self._baselines:
            require_choice("baseline", name, advisors.BASELINES)
        self._team, self._env = paired_team(team, env)
        self.config.check_agents(self._env.agents)
        self._students, self._members = _starts(self._env, students), Team(self._team.members)
        unstudied = Experts.unstudied(self._members)
        self._spaces = teacher_spaces(
            StudentLifetime(self._env, unstudied, self._students, self.config)
        )
        self.check_room(lifetimes, teaching=False)

    def check_room(self, lifetimes: int, teaching: bool) -> None:
        config, decisions = self.config, self._env.max_episode_steps * self.config.lifetime_rounds
        floats = (1 + config.trial_episodes) * 3 * self._env.observation_space.size
        if teaching:
            seen = self._spaces.observation_space.size
            floats += config.generations * len(self._students) * 3 * seen
        fix = f"Lower {option('lifetimes')}, num_envs, generations or lifetime_rounds."
        check_room(f"{lifetimes:,} lifetimes need", 4 * floats * decisions * lifetimes, fix)

    def checked(self, teacher: Policy) -> Policy:
        spaces = self._spaces
        found = clash(teacher, self._env, spaces.observation_space, spaces.action_space)
        if found or teacher.has_memory:
            raise InputError(
                f"The teacher is {teacher}, but one for {self._env} maps "
                f"{spaces.observation_space} to {spaces.action_space}. Train it there with teach."
            )
        return teacher

    def run(
        self, progress: Progress, teacher: Policy | None = None, trains: bool = False
    ) -> TeachResult:
        names = ["hmat"] * (trains or teacher is not None) + list(self._baselines)
        phases = [self._study(), *[self._train()] * trains]
        phases += [self._judge(name, teacher) for name in names]
        arguments = self._env, self.config, self._members, self._students, teacher
        with progress:
            job = PhasedJob(phases, self._seed, arguments, Generation)
            state = run_job(self._runtime, job, progress).state
        outputs, means = outputs_of(state.selection), state.selection.rule.means
        judged = dict(zip(names, jax.device_get(outputs[-len(names) :]), strict=True))
        config = self.config
        return TeachResult(
            env=str(self._env),
            engine=self._env.engine,
            **self._runtime.compiler.clock().times,
            notes=(),
            teacher=outputs[1] if trains else teacher,
            students=tuple(self._students),
            team_return=float(outputs[0].team_return),
            episodes=(1 + config.trial_episodes) * np.arange(1, config.lifetime_rounds + 1),
            curves={name: np.asarray(curves, np.float64) for name, (curves, _) in judged.items()},
            advised={
                k: dict(x)["advised"] for k, x in zip(names, means[-len(names) :], strict=True)
            },
            teams={name: self._teams(teams) for name, (_, teams) in judged.items()},
            log=state.log,
        )

    def _study(self) -> Phase:
        recipe = jax.tree_util.Partial(_studying, self._env, self._members, self.config.for_study())
        key = key_data(self._seed, Stream.VALIDATION)
        return Phase("watching the team", lambda _: recipe, 0, lambda state: state, keys=(key, key))

    def _train(self) -> Phase:
        config = self.config

        def recipe(outputs: Sequence[Any]) -> Recipe:
            return jax.tree_util.Partial(_training, self._env, outputs[0], self._students, config)

        def entry(generation: int, means: Means, seconds: float) -> Generation:
            lives = generation * config.num_envs
            return Generation(lives, means["progress"], means["advised"], seconds)

        rounds, stages = config.lifetime_rounds, config.generations
        return Phase("teacher", recipe, rounds, stages=stages, log_entry=entry, failure=_DIVERGED)

    def _judge(self, name: str, teacher: Policy | None) -> Phase:
        config = dataclasses.replace(self.config, num_envs=self._lifetimes)

        def recipe(outputs: Sequence[Any]) -> Recipe:
            is_taught = name not in advisors.BASELINES
            advisor = (
                taught(teacher or outputs[1], config)
                if is_taught
                else advisors.baseline(name, config)
            )
            arguments = self._env, outputs[0], self._students, config, advisor
            return jax.tree_util.Partial(_judging, *arguments)

        def output(state: Any) -> Any:
            return state.progress, state.lifetimes.team

        keys = jax.random.key_data(jax.random.split(stream_key(self._seed, Stream.REPORT)))
        first, second = np.asarray(keys)
        label, rounds = f"judging {name}", config.lifetime_rounds
        return Phase(label, recipe, rounds, output, keys=(first, second), failure=_DIVERGED)

    def _teams(self, stacked: Team) -> tuple[Team, ...]:
        def one(index: int) -> Team:
            return self._team | {
                k: jax.tree.map(lambda x: x[index], stacked[k]) for k in self._students
            }

        return tuple(map(one, range(self._lifetimes)))


def _listed(names: Sequence[str]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(dict.fromkeys(names))


def _starts(env: TeamEnv, students: Students) -> dict[str, Policy | None]:
    if not isinstance(students, Mapping):
        return dict.fromkeys(env.agents[-1:] if students is None else _listed(students))
    given = {name: as_policies([x])[0] for name, x in students.items() if x is not None}
    team_env(Team(given), env)  # Refuses a policy that does not fit.
    return {name: given.get(name) for name in students}
