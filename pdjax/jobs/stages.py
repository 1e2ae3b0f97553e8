"""A job that trains one algorithm in stages, validates after each, and keeps its best policy."""

import dataclasses
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, Protocol, Self

from pdjax.core.pruning import without_dead_units
from pdjax.core.seeds import Stream
from pdjax.envs.base import Env
from pdjax.envs.disturbances.kinds import Disturbances
from pdjax.errors import option
from pdjax.evaluation.evaluator import Evaluate, Evaluator, Missing
from pdjax.evaluation.plateau import PlateauStopper
from pdjax.evaluation.stopping import Candidate, Stopper, Verdict
from pdjax.evaluation.teacher_record import require_recorded_returns
from pdjax.evaluation.validation import ValidationEpisodes
from pdjax.reports.results import DIVERGED, Stage
from pdjax.runtime.job import Conclude, Job, Recipe, RecipeFor, Stop, Train
from pdjax.runtime.learners import blank_policy, parts_of
from pdjax.runtime.state import Clock, JobState, Selection, Training

_OUT_OF_SAMPLES = Stop("max_samples was reached", could_go_on=True)
_AT_TARGET = Stop("target_return was reached")
MATCHED = Stop("the student matched the teacher")
_STALLED = Stop("validation return stopped improving")
_STAGE_GROWTH = 0.2  # A learner's stage, as a share of the run so far.
_SHORTEST_STAGE = 1 / 1000  # Of `max_samples`.
_HOST_EPISODES = 10
_RIVALS_STAGES = 10
ALL_FAULTY = Stop(
    "Every sample had a NaN or infinity, from the task or from the teacher or policy. Check the "
    "observations, the rewards and the actions.",
    failed=True,
)


class Schedule(Protocol):
    def __call__(self, job: "StagedJob", selection: Selection) -> int | Stop:
        """The round at which the current stage ends, or why there is none."""


@dataclasses.dataclass(frozen=True)
class StagedJob(Job):
    recipe_for: RecipeFor
    config: Any
    evaluators: tuple[Evaluator, ...]  # One for each task. A dataset may have none.
    stopper: Stopper
    schedule: Schedule
    episodes: int  # Of each player in the report.
    seed: int
    reports_floor: bool = True  # Whether the report has the teachers and the uniform policy.
    recorded_samples: int | None = None  # A run that learns from these collects none.
    target_return: float | None = None
    trims: bool = False  # Whether its policies are pruned.
    check_teacher: bool = True  # Whether teachers must earn about what their files record.
    validation: type[ValidationEpisodes] = ValidationEpisodes
    disturbances: tuple[Disturbances, ...] = ()  # That were asked for, for each task.
    calibration_steps: int = 0
    entry_type = Stage

    @property
    def identity(self) -> tuple[Any, ...]:
        # A run on a dataset has its task and teachers only in its evaluators.
        measured_by = [(x.env, *x.teachers) for x in self.evaluators if self.recorded_samples]
        return self.config, self.recipe_for, *itertools.chain(*measured_by)

    @property
    def options(self) -> Mapping[str, Any]:
        goal = {"episodes": self.episodes, "target_return": self.target_return}
        return goal | {"disturb": self.disturbances or False}

    @property
    def initial_rule(self) -> Any:
        return self.stopper.initial_state

    @property
    def envs(self) -> list[Env]:
        """That it trains in."""
        return parts_of(self.recipe_for, Env)

    def with_limits(self, max_samples: int, patience: int | None) -> Self:
        config = dataclasses.replace(self.config, max_samples=max_samples, patience=patience)
        return dataclasses.replace(self, config=config)

    def recipe(self, selection: Selection, phase: int) -> Recipe:
        return self.recipe_for(self.config)

    def next_stage(self, selection: Selection) -> Train | Stop:
        training, tasks = selection.training, max(len(self.evaluators), 1)
        if training.rounds and training.faulty == tasks * self.samples(training):
            return ALL_FAULTY
        if isinstance(until := self.schedule(self, selection), Stop):
            return until
        steps = 0 if self.recorded_samples else tasks * self.config.steps_per_round
        return Train(until, steps, f"stage {len(selection.phases) + 1}")

    def before_training(self, selection: Selection) -> Evaluate | None:
        return teachers_episodes(self, selection, self._teachers_check(selection))

    def review(self, state: JobState) -> Evaluate | Conclude:
        selection, training = state.selection, state.selection.training
        name = selection.pending
        assert name is not None
        exploring = training.totals.get("returns", 0) / (
            training.totals.get("episodes") or math.nan
        )
        candidate = Candidate(name, selection.candidates[name], training.loss, exploring)
        tasks = [self.validation(each, selection.validation) for each in self.evaluators]
        found = self.stopper.review(selection.rule, candidate, tasks)
        if not isinstance(found, Missing):
            found = self._teachers_check(selection) or found
        if not isinstance(found, Missing):
            return Conclude(found)
        evaluator, player = self.evaluators[found.evaluator.index], found.candidate or name
        games = found.games + evaluator.early_games(state.report, player, self.episodes)
        if evaluator.together:
            played, count = selection.validation, evaluator.batch
            games += evaluator.disturbed_games(Stream.VALIDATION, played, player, count)
        return evaluator.request(selection.candidates[player], tuple(dict.fromkeys(games)))

    def conclude(self, state: JobState, verdict: Verdict, clock: Clock) -> JobState:
        selection, training = state.selection, state.selection.training
        name = selection.pending
        assert name is not None
        stage = Stage(
            samples=self.samples(training),
            updates=self.config.updates_after(training.rounds),
            loss=training.loss,
            num_params=selection.candidates[name].num_params,
            validation_return=verdict.mean_return,
            validation_kept=verdict.kept,
            validation_episodes=verdict.episodes,
            validation_error=verdict.action_error,
            is_best=verdict.is_best,
            validation_seconds=clock.seconds - training.ended.seconds,
            compile_seconds=training.ended.compile_seconds,
            seconds=clock.seconds,
            validation_kept_disturbed=verdict.kept_disturbed,
        )
        state = state.concluded(verdict.state, name if verdict.is_best else selection.best, stage)
        return state.with_training(stalled=self.schedule(self, state.selection) is _STALLED)

    def report(self, state: JobState) -> Evaluate | None:
        best = state.selection.best
        assert best is not None
        for evaluator in self.evaluators:
            if self.reports_floor:
                games = evaluator.report_games(state.report, best, self.episodes)
            else:
                games = evaluator.games(Stream.REPORT, state.report, {best: self.episodes})
            games = games or evaluator.floor_games(state.report, best)
            if games := games or evaluator.error_games(state.report, best):
                return evaluator.request(self.final_policy(state), games)
        return None

    def first_evaluation(self, learner: Any) -> Evaluate | None:
        return self.evaluators[0].example(learner.policy) if self.evaluators else None

    def final_policy(self, state: JobState) -> Any:
        """The best. A student that pruned itself loses its dead units."""
        assert state.selection.best is not None
        policy = state.selection.candidates[state.selection.best]
        return without_dead_units(policy) if self.trims else policy

    def samples(self, training: Training) -> int:
        return self.recorded_samples or training.rounds * self.config.samples_per_round

    def _teachers_check(self, selection: Selection) -> Missing | None:
        tasks = (self.validation(each, selection.validation) for each in self.evaluators)
        checks = map(require_recorded_returns, tasks if self.check_teacher else ())
        return next(filter(None, checks), None)


def teachers_episodes(job: Job, selection: Selection, missing: Missing | None) -> Evaluate | None:
    """With a blank student among the players, so that validation reuses the program.

    If players share a batch, these episodes take as long as a stage, and go with its validation.
    """
    if missing is None or missing.evaluator.together:
        return None
    return missing.evaluator.request(blank_policy(job.recipe(selection, 0)), missing.games)


def fixed_stages(job: StagedJob, selection: Selection) -> int | Stop:
    """Those of a supervised config, until the student matches or stalls."""
    rule, patience = selection.rule, job.config.patience
    if selection.training.diverged:
        advice = f"Lower {option('learning_rate')}, or choose another loss."
        failure = f"The loss became NaN or infinite before there was a student to keep. {advice}"
        return Stop(DIVERGED) if selection.phases else Stop(failure, failed=True)
    if patience is not None and rule.matched:
        return MATCHED
    if patience is not None and rule.stages_without_gain >= patience:
        return Stop(f"validation {'return' if job.evaluators else 'error'} stopped improving")
    return _stage_end(job.config.stages(), selection.training) or _OUT_OF_SAMPLES


def whole_schedule(job: StagedJob, selection: Selection) -> int | Stop:
    found = fixed_stages(job, selection)
    return Stop("the schedule ended") if found == _OUT_OF_SAMPLES else found


def rivals_stages(job: StagedJob, selection: Selection) -> int | Stop:
    if not selection.phases:
        return 0
    if selection.training.diverged:
        return Stop(DIVERGED)
    if selection.rule.matched and len(selection.phases) > 1:
        return _AT_TARGET
    rounds, extra = divmod(job.config.rounds, _RIVALS_STAGES)
    stages = [rounds + (stage < extra) for stage in range(_RIVALS_STAGES)]
    return _stage_end(stages, selection.training) or _OUT_OF_SAMPLES


@dataclasses.dataclass(frozen=True)
class GrowingStages:
    """A learner's. The starting policy competes too."""

    continuing: bool  # From a trained policy.

    def __call__(self, job: StagedJob, selection: Selection) -> int | Stop:
        config, rule, training = job.config, selection.rule, selection.training
        if not selection.phases or training.stage_diverged:
            return training.rounds
        first, env = training.first_round, job.evaluators[0].env
        samples = first * config.samples_per_round
        stalled = config.patience is not None and rule.stages_without_gain >= config.patience
        if training.diverged:
            return Stop(DIVERGED)
        if rule.matched:
            return _AT_TARGET
        if stalled and (training.stalled or samples >= config.earliest_stall(self.continuing)):
            return _STALLED
        if first >= config.rounds:
            return _OUT_OF_SAMPLES
        # Validation must not cost more than training: in samples, or if wide, in sequence.
        cost = config.num_envs if config.is_wide else _HOST_EPISODES * env.skips_inactive
        shortest = max(_SHORTEST_STAGE * config.max_samples, cost * rule.episode_steps)
        rounds = config.rounds_for(math.ceil(max(_STAGE_GROWTH * samples, shortest)))
        return int(max(min(first + rounds, config.rounds), training.rounds))


def learners_stopper(evaluator: Evaluator, target_return: float | None) -> PlateauStopper:
    few = evaluator.env.skips_inactive and not evaluator.together
    return PlateauStopper(_HOST_EPISODES if few else evaluator.batch, target_return)


def _stage_end(stages: Sequence[int], training: Training) -> int | None:
    """If `max_samples` was raised, the stage in progress ends where one of the new ones does."""
    least = max(training.rounds, training.first_round + 1)
    return next((end for end in itertools.accumulate(stages) if end >= least), None)
