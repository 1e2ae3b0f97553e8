"""The trials of a size search, as a job: each prunes a student, which is then tested."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from pdjax.core.pruning import without_dead_units
from pdjax.distillation.config import SupervisedConfig
from pdjax.distillation.gradual_pruning import PruningSchedule, PruningState
from pdjax.envs.disturbances.kinds import Disturbances
from pdjax.evaluation.action_match import require_reward
from pdjax.evaluation.evaluator import Evaluate, Evaluator, Missing
from pdjax.evaluation.teacher_record import require_recorded_returns
from pdjax.evaluation.threshold import ThresholdResult, ThresholdTest
from pdjax.evaluation.validation import ValidationEpisodes
from pdjax.jobs.size_search import SearchState, SizeSearch, smallest
from pdjax.jobs.stage_results import training_notes
from pdjax.jobs.stages import ALL_FAULTY, teachers_episodes
from pdjax.policy.networks import dense_layers
from pdjax.policy.policy import Policy
from pdjax.reports.shrink_result import Trial
from pdjax.runtime.job import Conclude, Job, Recipe, RecipeFor, Stop, Train
from pdjax.runtime.learners import copied
from pdjax.runtime.state import Clock, JobState, Selection, candidate_name


@dataclasses.dataclass(frozen=True)
class ShrinkJob(Job):
    """A phase is a starting network. Candidates keep their dead units, to fit the compiled code."""

    recipe_for: RecipeFor
    config: SupervisedConfig
    search: SizeSearch
    evaluators: tuple[Evaluator]
    episodes: int
    seed: int
    check_teacher: bool
    validation: type[ValidationEpisodes] = ValidationEpisodes
    disturbances: tuple[Disturbances, ...] = ()
    calibration_steps: int = 0
    entry_type = Trial

    @property
    def evaluator(self) -> Evaluator:
        return self.evaluators[0]

    @property
    def options(self) -> Mapping[str, Any]:
        return {"disturb": self.disturbances or False}

    @property
    def identity(self) -> tuple[Any, ...]:
        return self.config, self.recipe_for

    @property
    def initial_rule(self) -> SearchState:
        return self.search.first()

    def recipe(self, selection: Selection, phase: int) -> Recipe:
        hidden = selection.rule.networks[phase]
        return self.recipe_for(dataclasses.replace(self.config, hidden=hidden))

    def next_stage(self, selection: Selection) -> Train | Stop:
        search, training = selection.rule, selection.training
        if training.rounds and training.faulty == training.rounds * self.config.samples_per_round:
            return ALL_FAULTY
        if search.ended:
            return Stop("time ran out" if search.out_of_time else "nothing smaller passed")
        until = training.first_round + self._rounds(search)
        until = training.rounds if training.stage_diverged else until
        return Train(until, self.config.steps_per_round, f"{search.size:,} parameters")

    def before_training(self, selection: Selection) -> Evaluate | None:
        return teachers_episodes(self, selection, self._teachers_check(selection))

    def at_stage_start(self, selection: Selection, learner: PruningState) -> PruningState:
        search, supervised = selection.rule, learner.supervised
        sizes = selection.training.rounds, self._rounds(search), search.first_size, search.size
        if search.start is not None:
            start = selection.candidates[candidate_name(search.start)]
            supervised = supervised._replace(policy=copied(start))
        return PruningState(supervised, copied(PruningSchedule._make(np.array(sizes, np.int32))))

    def review(self, state: JobState) -> Evaluate | Conclude:
        selection, name = state.selection, state.selection.pending
        assert name is not None
        episodes = self.validation(self.evaluator, selection.validation)
        found = self._teachers_check(selection) or ThresholdTest(self.search.keep).review(
            episodes.for_confirmation() if selection.rule.ended else episodes, name
        )
        if isinstance(found, Missing):
            return self.evaluator.request(selection.candidates[name], found.games)
        return Conclude(found)

    def conclude(self, state: JobState, verdict: ThresholdResult, clock: Clock) -> JobState:
        before: SearchState = state.selection.rule
        trials, training = list(state.log), state.selection.training
        if before.ended:  # The smallest that passed was being tested again.
            index = self.search.choice(trials)
            trials[index] = trials[index]._replace(**verdict._asdict())
            search = before._replace(confirmed=verdict.passed)
        else:
            trials.append(self._trial(state, verdict, clock))
            longest = max(before.longest_trial, clock.run_seconds - training.began.run_seconds)
            search = self.search.after(before._replace(longest_trial=longest), trials)
        moves_on = len(search.networks) > len(before.networks)
        if moves_on or (search.ended and not before.ended):
            notes = training_notes(training, training.rounds * self.config.samples_per_round)
            search = search._replace(notes=(*search.notes, *notes))
        best = candidate_name(self.search.choice(trials))
        state = state.concluded(search, best, None, keep_all=True)._replace(log=tuple(trials))
        if search.ended and not search.confirmed and smallest(trials) is not None:
            return state._replace(selection=state.selection._replace(pending=best))
        return state.in_next_phase() if moves_on else state

    def report(self, state: JobState) -> Evaluate | None:
        best = state.selection.best
        assert best is not None
        games = self.evaluator.report_games(state.report, best, self.episodes)
        return self.evaluator.request(self.policy(state.selection, best), games) if games else None

    def first_evaluation(self, learner: PruningState) -> Evaluate:
        return self.evaluator.example(learner.policy)

    def policy(self, selection: Selection, name: str) -> Policy:
        return without_dead_units(selection.candidates[name])

    def _teachers_check(self, selection: Selection) -> Missing | None:
        episodes = self.validation(self.evaluator, selection.validation)
        missing = require_recorded_returns(episodes) if self.check_teacher else None
        return missing or require_reward(episodes)

    def _rounds(self, search: SearchState) -> int:
        return search.effort * self.config.first_stage_rounds

    def _trial(self, state: JobState, found: ThresholdResult, clock: Clock) -> Trial:
        selection, training = state.selection, state.selection.training
        assert selection.pending is not None
        policy, rounds = self.policy(selection, selection.pending), training.rounds
        rounds -= training.first_round
        samples, updates = state.log[-1][:2] if state.log else (0, 0)
        layers = dense_layers(policy.params)[:-1]
        return Trial(
            samples=samples + rounds * self.config.samples_per_round,
            updates=updates + self.config.updates_after(rounds),
            seconds=clock.seconds,
            hidden=tuple(len(policy.params[name]["bias"]) for name in layers),
            num_params=policy.num_params,
            **found._asdict(),
        )
