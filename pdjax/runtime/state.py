"""A job's progress, as a value. A checkpoint is this tree."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from pdjax.core.rollout import Episodes
from pdjax.core.seeds import Stream
from pdjax.evaluation.evaluator import RANDOM, TEACHER, Game, Played, player_of

_NONE_YET: Mapping[str, Any] = {}  # Never changed in place.


class Clock(NamedTuple):
    """Since the job began."""

    seconds: float = 0.0
    compile_seconds: float = 0.0

    @property
    def run_seconds(self) -> float:
        return self.seconds - self.compile_seconds

    @property
    def times(self) -> dict[str, Any]:
        """As results have them."""
        return {"compile_seconds": self.compile_seconds, "run_seconds": self.run_seconds}


class Training(NamedTuple):
    """How far the job's current algorithm has come."""

    phase: int = 0  # Which of the job's algorithms it is.
    started: bool = False
    rounds: int = 0
    first_round: int = 0  # Of the current stage.
    totals: Mapping[str, float] = _NONE_YET  # The stage's summed metrics.
    loss: float = math.nan  # The mean over the last chunk of rounds.
    faulty: int = 0  # Samples.
    diverged: bool = False  # In any stage.
    stalled: bool = False  # Whether it stopped for want of gain, which more samples do not undo.
    began: Clock = Clock()  # The stage's training.
    ended: Clock = Clock()

    @property
    def stage_diverged(self) -> bool:
        return self.rounds > self.first_round and not math.isfinite(self.loss)


class Selection(NamedTuple):
    """All that choosing and stopping go by. Each stage ends with a candidate, such as a policy."""

    rule: Any  # The state of the job's stopping rule or search.
    training: Training = Training()
    phases: tuple[int, ...] = ()  # Of each stage so far.
    candidates: Mapping[str, Any] = _NONE_YET  # Those that are still needed.
    pending: str | None = None  # The candidate that is being validated.
    best: str | None = None
    validation: Played = _NONE_YET


def candidate_name(stage: int) -> str:
    return f"stage_{stage}"


class JobState(NamedTuple):
    learner: Any  # The algorithm's state.
    selection: Selection
    log: tuple[Any, ...] = ()
    report: Played = _NONE_YET  # Episodes that nothing is chosen by.
    sequential_steps: int = 0  # Environment steps that had to wait for one another.
    # For each chunk, a row for each round: its number, its loss and what was earned in it.
    rounds: tuple[np.ndarray, ...] = ()

    def with_rounds(self, metrics: Mapping[str, np.ndarray]) -> Self:
        """Before `trained`. A learner earns its episodes' mean return, and a student a reward."""
        losses = metrics["loss"]
        earned = metrics.get("reward", np.full(len(losses), np.nan))
        if "returns" in metrics and "episodes" in metrics:
            earned = metrics["returns"] / np.where(metrics["episodes"], metrics["episodes"], np.nan)
        numbers = self.selection.training.rounds + 1 + np.arange(len(losses))
        return self._replace(rounds=(*self.rounds, np.column_stack([numbers, losses, earned])))

    def begun(self, learner: Any, clock: Clock) -> Self:
        """At the start of a stage."""
        return self._replace(learner=learner).with_training(started=True, began=clock)

    def trained(self, learner: Any, rounds: int, sums: Mapping[str, float], steps: int) -> Self:
        """After a chunk of `rounds` that took `steps` each, with these summed metrics."""
        before = self.selection.training
        loss = sums["loss"] / rounds
        later = self.with_training(
            rounds=before.rounds + rounds,
            totals={name: before.totals.get(name, 0) + value for name, value in sums.items()},
            loss=loss,
            faulty=before.faulty + int(sums.get("faulty", 0)),
            diverged=before.diverged or not math.isfinite(loss),
        )
        steps_so_far = self.sequential_steps + rounds * steps
        return later._replace(learner=learner, sequential_steps=steps_so_far)

    def with_candidate(self, candidate: Any, clock: Clock) -> Self:
        """At the end of a stage's training."""
        before = self.selection
        name = candidate_name(len(before.phases))
        selection = before._replace(
            training=before.training._replace(ended=clock),
            phases=(*before.phases, before.training.phase),
            candidates={**before.candidates, name: candidate},
            pending=name,
        )
        return self._replace(selection=selection)

    def played(self, games: Mapping[Game, Episodes], steps: int) -> Self:
        validation, report = dict(self.selection.validation), dict(self.report)
        for game, episodes in games.items():
            kept = report if game.stream == Stream.REPORT else validation
            if game.key in kept:
                episodes = Episodes(
                    *map(np.concatenate, zip(kept[game.key], episodes, strict=True))
                )
            kept[game.key] = episodes
        return self._replace(
            selection=self.selection._replace(validation=validation),
            report=report,
            sequential_steps=self.sequential_steps + steps,
        )

    def concluded(self, rule: Any, best: str | None, entry: Any, keep_all: bool = False) -> Self:
        """After a validation. Only the candidates that `best` or `rule` name are kept."""
        before = self.selection
        needed = {best, *jax.tree.leaves(rule), *(before.candidates if keep_all else ())}

        def still_needed(played: Played) -> Played:
            return {
                key: episodes
                for key, episodes in played.items()
                if player_of(key) in needed or key.startswith((RANDOM, TEACHER))
            }

        selection = before._replace(
            rule=rule,
            training=before.training._replace(first_round=before.training.rounds, totals={}),
            candidates={name: x for name, x in before.candidates.items() if name in needed},
            pending=None,
            best=best,
            validation=still_needed(before.validation),
        )
        log = self.log if entry is None else (*self.log, entry)
        return self._replace(selection=selection, log=log, report=still_needed(self.report))

    def in_next_phase(self) -> Self:
        training = Training(phase=self.selection.training.phase + 1)
        return self._replace(learner=None, selection=self.selection._replace(training=training))

    def with_training(self, **fields: Any) -> Self:
        training = self.selection.training._replace(**fields)
        return self._replace(selection=self.selection._replace(training=training))
