"""`train_team` and `evaluate_team`."""

import contextlib
from collections.abc import Mapping
from typing import Any

from pdjax.envs.team_env import TeamEnv
from pdjax.errors import require_count
from pdjax.evaluation.evaluator import Evaluator
from pdjax.evaluation.plateau import TargetStopper
from pdjax.evaluation.stopping import Stopper
from pdjax.jobs import stage_results, stages
from pdjax.jobs.evaluate import MAX_EPISODES, POLICY, measure
from pdjax.jobs.multi_agent.pairing import TeamLike, as_team, paired_team, team_env
from pdjax.jobs.pairing import PolicyLike, as_policies
from pdjax.jobs.planning import planned
from pdjax.jobs.train import check_goal
from pdjax.policy.team import Team
from pdjax.reports.measured import Measured
from pdjax.reports.results import Evaluation
from pdjax.reports.team_results import TeamEvaluation, TeamResult
from pdjax.runtime.context import Runtime, long_job
from pdjax.runtime.job import RecipeFor
from pdjax.runtime.loop import Callback, run_job
from pdjax.runtime.progress import Progress
from pdjax.teaching.config import TeamConfig
from pdjax.teaching.team_learner import team_learner


@long_job
def train_team(
    runtime: Runtime,
    algorithm: str | Mapping[str, str] | TeamConfig,
    env: Any = None,
    *,
    init: TeamLike | None = None,
    worker: PolicyLike | None = None,
    target_return: float | None = None,
    seed: int = 0,
    episodes: int = 100,
    progress: bool = True,
    callback: Callback | None = None,
    **options: Any,
) -> TeamResult:
    """Train the agents of a team task together.

    Learners on one side stop as in `train`, by their mean return. Rivals have no best round, so
    they run to `max_samples` and the last team is returned.

    Args:
        algorithm: "td3" or "ddpg", a dict of those by agent, or a `TeamConfig`.
        env: A team task, such as "pdjax:PredatorPrey"; by default the one of `init`.
        init: Policies by agent, to continue from or, with `frozen=[agent]`, to play beside.
        worker: A policy for "pdjax:Reach". The team then learns to set its goals.
        target_return: Stop as soon as the learners' validation return reaches this.
        seed: Decides the first weights, the exploration and all episodes.
        episodes: How many fresh episodes the reported returns come from.
        progress: Whether to show progress on standard error.
        callback: Called after each stage with its log entry and its team.
        **options: Fields of the config, such as `critic={"prey": "independent"}`.
    """
    base = algorithm if isinstance(algorithm, TeamConfig) else TeamConfig(algorithm=algorithm)
    check_goal(target_return, episodes)
    given = as_team({} if init is None else init)
    if worker is not None:
        given = Team(given.members, as_policies([worker])[0])
    env = team_env(given, env)
    recipe_for = RecipeFor(team_learner, (env,), (given,))
    config = planned(runtime, base, options, [env], recipe_for)
    learners = [name for name in env.agents if name not in config.frozen]
    side = [name for name in learners if env.side(name) == env.side(learners[0])]
    evaluator = Evaluator(env, together=config.is_wide, side=tuple(map(env.agents.index, side)))
    stopper: Stopper = TargetStopper(target_return)
    schedule: stages.Schedule = stages.rivals_stages
    if side == learners:
        stopper = stages.learners_stopper(evaluator, target_return)
        schedule = stages.GrowingStages(continuing=any(name in given for name in learners))
    job = stages.StagedJob(
        recipe_for, config, (evaluator,), stopper, schedule, episodes, seed, reports_floor=False
    )
    with contextlib.closing(env), Progress(progress) as shown:
        finished = run_job(runtime, job, shown, callback)
    (played,) = stage_results.measured(finished)
    return TeamResult(
        **stage_results.run_fields(finished, _evaluation(runtime, env, played)),
        policy=played.policy,
        validated=tuple(side),
        diverged=finished.state.selection.training.diverged,
    )


def evaluate_team(
    team: TeamLike, env: Any = None, *, episodes: int = 100, seed: int = 0
) -> TeamEvaluation:
    """Each agent's returns in `env`, by default the task that the team was trained on."""
    require_count("episodes", episodes, most=MAX_EPISODES)
    team, env = paired_team(team, env)
    played = measure(runtime := Runtime(), Evaluator(env), team, {POLICY: episodes}, seed)
    return _evaluation(runtime, env, played)


def _evaluation(runtime: Runtime, env: TeamEnv, measured: Measured) -> TeamEvaluation:
    played = measured.played[measured.evaluator.key(measured.name)]
    faulty = int(played.faulty.sum())
    agents = {
        name: Evaluation.of(
            returns,
            played.lengths,
            str(env),
            engine=env.engine,
            num_params=measured.policy[name].num_params,
            faulty_episodes=faulty,
        )
        for name, returns in zip(env.agents, measured.returns(measured.name).T, strict=True)
    }
    notes = (f"A NaN or infinity cut short {faulty} episodes.",) if faulty else ()
    times = runtime.compiler.clock().times
    return TeamEvaluation(env=str(env), engine=env.engine, notes=notes, agents=agents, **times)
