"""`stress`: a student and its teacher under each kind and strength of disturbance."""

import contextlib
from collections.abc import Sequence
from typing import Any

from pdjax.core.seeds import Stream, require_seed
from pdjax.envs.base import Env
from pdjax.envs.disturbances.kinds import PLAIN, Disturbances, Kind, alone
from pdjax.envs.disturbed import DisturbedEnv
from pdjax.errors import InputError, option, require_count
from pdjax.evaluation.conditions import Conditions, extremes
from pdjax.evaluation.evaluator import RANDOM, TEACHER, Evaluator
from pdjax.jobs.disturbing import calibrate, wanted_for
from pdjax.jobs.evaluate import POLICY, evaluator_for
from pdjax.jobs.pairing import PolicyLike, as_players, paired
from pdjax.policy.policy import Policy
from pdjax.reports.measured import Measured
from pdjax.reports.stress_result import StressResult
from pdjax.runtime import playing
from pdjax.runtime.context import Runtime
from pdjax.runtime.progress import Progress
from pdjax.runtime.state import JobState, Selection

_MOST_EPISODES = 10_000
_SLICES = 20  # Of the episodes, for showing progress.


def stress(
    student: PolicyLike,
    teacher: PolicyLike | Sequence[PolicyLike],
    env: Any = None,
    *,
    disturb: Disturbances | bool = True,
    episodes: int = 40,
    seed: int = 0,
    progress: bool = True,
) -> StressResult:
    """Play both from the same starts: plainly, and under one disturbance at a time.

    Args:
        student: A policy or its path.
        teacher: The same, or a list of them whose mean return counts.
        env: Anything that `make_env` takes; by default the task that the student was trained on.
        disturb: The kinds, and the most of each. By default all that the task can take, around
            the strengths at which the teacher starts to fail.
        episodes: For each policy in each row.
        seed: Decides the episodes.
        progress: Whether to show progress on standard error.
    """
    check_stress_episodes(episodes)
    require_seed(seed)
    (player, *teachers), env = paired([student, *as_players(teacher)], env)
    if not (wanted := wanted_for(disturb, env)).kinds:
        raise InputError(f"A stress test needs a disturbance. Leave {option('disturb')} out.")
    with contextlib.closing(env.exact) as exact, Progress(progress) as shown:
        return measure_stress(Runtime(), exact, player, teachers, wanted, episodes, seed, shown)


def check_stress_episodes(episodes: int) -> None:
    require_count("episodes", episodes, least=5, most=_MOST_EPISODES)


def measure_stress(
    runtime: Runtime,
    env: Env,
    student: Policy,
    teachers: Sequence[Policy],
    wanted: Disturbances,
    episodes: int,
    seed: int,
    progress: Progress,
) -> StressResult:
    runs, plain = runtime.single_run(), evaluator_for(env, teachers)
    progress.show("calibrating")
    disturbed, _ = calibrate(runs, plain, student, wanted)
    plain, rows = plain.disturbed_by(disturbed), _rows(disturbed, wanted)
    table = PLAIN, *(alone(*row) for row in rows)
    stressed, total = plain.under(Conditions(table, episodes), "stressed"), len(table) * episodes
    state = JobState(None, Selection(None))

    def play(evaluator: Evaluator, counts: dict[str, int]) -> JobState:
        games = evaluator.games(Stream.STRESS, state.selection.validation, counts)
        return state.played(*playing.play(runs, {0: (evaluator.request(student, games), seed)})[0])

    state, batch = play(plain, {RANDOM: episodes}), env.episode_batch
    size = total if plain.together else batch * max(2, total // (_SLICES * batch))
    for done in range(0, total, size):
        progress.show("stressing", done, total)
        state = play(stressed, dict.fromkeys((POLICY, TEACHER), min(done + size, total)))
    measured = Measured(stressed, POLICY, student, state.selection.validation)
    return StressResult.of(measured, rows, seed, runtime.compiler.clock().times)


def _rows(env: DisturbedEnv, wanted: Disturbances) -> list[tuple[Kind, float]]:
    """Half of each limit and the whole; and beyond one that was calibrated, unless a factor's."""
    rows = [
        (kind, limit * share)
        for kind, limit in extremes(env.limits)
        for share in (0.5, 1, 1.5)[: 2 + (not kind.is_factor and wanted.limits(kind) is None)]
    ]
    kinds = list(dict.fromkeys(kind for kind, _ in rows))
    return sorted(dict.fromkeys(rows), key=lambda row: (kinds.index(row[0]), row[1]))
