"""Measuring returns, on episodes that nothing was chosen by."""

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Any

from pdjax.core.rollout import Episodes
from pdjax.core.seeds import Stream
from pdjax.envs.base import Env
from pdjax.errors import InputError, option, require_count
from pdjax.evaluation.evaluator import FEWEST_EPISODES, RANDOM, TEACHER, Evaluator
from pdjax.evaluation.teacher_record import may_fall_short, require_recorded_returns, shortfall
from pdjax.evaluation.validation import ValidationEpisodes
from pdjax.jobs.pairing import PolicyLike, as_players, paired
from pdjax.policy.policy import Policy
from pdjax.reports.measured import Measured, comparisons
from pdjax.reports.results import Comparison, Evaluation
from pdjax.runtime import devices, playing
from pdjax.runtime.context import Runtime
from pdjax.runtime.state import JobState, Selection

MAX_EPISODES = 1_000_000
POLICY = "policy"  # The name that a given policy plays under.


def evaluate(
    policy: PolicyLike,
    env: Any = None,
    *,
    episodes: int = 100,
    seed: int = 0,
    deterministic: bool = True,
) -> Evaluation:
    """The policy's returns in `env`, by default the task that it was trained on."""
    require_count("episodes", episodes, most=MAX_EPISODES)
    (player,), env = paired([policy], env)
    with contextlib.closing(env.exact) as exact:
        runtime, evaluator = Runtime(), Evaluator(exact)
        played = measure(runtime, evaluator, player, {POLICY: episodes}, seed, not deterministic)
        earned, found = played.returns(POLICY), None
        if may_fall_short(player, earned, exact):
            wanted = {RANDOM: FEWEST_EPISODES}
            random = measure(runtime, evaluator, player, wanted, seed, not deterministic)
            found = shortfall(player, earned, random.returns(RANDOM), exact)
    result = played.evaluation(POLICY, POLICY, runtime.compiler.clock().times)
    return dataclasses.replace(result, notes=(*result.notes, *filter(None, [found])))


def compare(
    student: PolicyLike,
    teacher: PolicyLike | Sequence[PolicyLike],
    env: Any = None,
    *,
    episodes: int = 100,
    seed: int = 0,
    deterministic: bool = True,
) -> Comparison:
    """The share of the teacher's return that the student keeps; of several, their mean return."""
    check_comparison_episodes(episodes)
    players, env = paired([student, *as_players(teacher)], env)
    with contextlib.closing(env.exact) as exact:
        return measure_kept(Runtime(), exact, players, episodes, seed, not deterministic)


def check_comparison_episodes(episodes: int) -> None:
    require_count(f"For a share kept, {option('episodes')}", episodes, least=100, most=MAX_EPISODES)


def measure_kept(
    runtime: Runtime,
    env: Env,
    players: Sequence[Policy],
    episodes: int,
    seed: int,
    sample: bool = False,
) -> Comparison:
    """`players` holds the student, then its teachers."""
    wanted = dict.fromkeys((POLICY, TEACHER, RANDOM), episodes)
    played = measure(runtime, evaluator_for(env, players[1:]), players[0], wanted, seed, sample)
    return comparisons([played], runtime.compiler.clock().times)[0]


def check_record(env: Env, policy: Policy, seed: int) -> None:
    """Refuse a policy that earns far less than its file records, outside any job's loop."""
    evaluator, runs = evaluator_for(env, [policy]), Runtime().single_run()
    state = JobState(None, Selection(None))
    while missing := require_recorded_returns(
        ValidationEpisodes(evaluator, state.selection.validation)
    ):
        request = evaluator.request(policy, missing.games)
        state = state.played(*playing.play(runs, {0: (request, seed)})[0])


def evaluator_for(env: Env, teachers: Sequence[Policy]) -> Evaluator:
    """Outside a job's plan, players share a batch wherever its width costs nothing."""
    return Evaluator(env, tuple(teachers), devices.on_an_accelerator() and not env.on_the_host)


def measure(
    runtime: Runtime,
    evaluator: Evaluator,
    policy: Any,
    wanted: dict[str, int],
    seed: int,
    sample: bool = False,
    stream: Stream = Stream.REPORT,
) -> Measured:
    """So many episodes of each player."""
    played: dict[str, Episodes] = {}
    games = evaluator.games(stream, played, wanted)
    while games:
        request = evaluator.request(policy, games, sample)
        answer = playing.play(runtime.single_run(), {0: (request, seed)})[0]
        played |= {game.key: episodes for game, episodes in answer.games.items()}
        games = evaluator.floor_games(played, POLICY) or evaluator.error_games(played, POLICY)
    if all((each.faulty & (each.lengths == 1)).all() for each in played.values()):
        raise InputError(
            f"Every episode of {evaluator.env} had a NaN or infinity in its first step, even with "
            "random actions, so there is no return. Check its observations and rewards."
        )
    return Measured(evaluator, POLICY, policy, played)
