"""The search for the smallest student: prune each starting network for as long as it passes."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pdjax.evaluation.robustness import ALLOWANCE
from pdjax.reports.shrink_result import Trial

Hidden = tuple[int, ...]
_DEEP = (24, 24, 24), (48, 48, 48), (96, 96, 96)  # The first that can pass at all is pruned.
_DEPTHS = 3, 2, 1  # Then each of these has a turn.
_WIDTHS = range(4, 257)
_HEADROOM = 3  # A network prunes best from about this many times its final size.
_FIRST_RATIO, _FINEST_RATIO = 0.5, 0.93  # A trial's size, as a share of its parent's.
_UNDERCUT = 0.9  # Another depth has to pass at this share of the smallest size so far.
_MOST_EFFORT = 8  # A trial's rounds, in units of `first_stage_rounds`.


class Budget(NamedTuple):
    max_params: float
    seconds: float
    needs_a_pass: bool  # Whether to go on past `seconds` until some student has passed.


class SearchState(NamedTuple):
    """Where the search stands, and its next trial. Trials are named by their places in the log."""

    networks: tuple[Hidden, ...] = ()  # Those tried so far. The last is being pruned.
    turn: int = 0  # Of the next: 0 is linear, then come `_DEEP` and `_DEPTHS`.
    deep: Hidden = _DEEP[0]  # The last of them to have had its turn.
    had_rival: bool = False  # Whether any student had passed before this network.
    parent: int | None = None  # The smallest promising trial of this network.
    ratio: float = _FIRST_RATIO
    missed: int | None = None  # The size that last failed.
    start: int | None = None  # The trial that the next goes on from; None for new weights.
    first_size: int = 0
    size: int = 0
    effort: int = 1
    longest_trial: float = 0.0  # Seconds.
    out_of_time: bool = False
    ended: bool = False
    confirmed: bool = False
    notes: tuple[str, ...] = ()


def smallest(trials: Sequence[Trial]) -> int | None:
    """Of those that passed."""
    passed = (index for index, trial in enumerate(trials) if trial.passed)
    return min(passed, key=lambda index: trials[index].num_params, default=None)


@dataclasses.dataclass(frozen=True)
class SizeSearch:
    inputs: int
    outputs: int
    keep: float
    budget: Budget
    only: Hidden | None  # The one network to prune, if the user chose it.

    def first(self) -> SearchState:
        return self._next_network(SearchState(), (), late=False)

    def after(self, state: SearchState, trials: Sequence[Trial]) -> SearchState:
        """Halve the size while that passes; after a miss, take smaller steps with more effort."""
        last, late = len(trials) - 1, self._is_late(state, trials)
        promising, harder = self._promising(trials, last), min(2 * state.effort, _MOST_EFFORT)
        if state.parent is None:
            # Before any has passed, a miss is worth more training.
            persists = bool(state.networks[-1]) or self.only is not None
            if persists and not (state.had_rival or promising or late) and harder > state.effort:
                return state._replace(start=last, first_size=state.size, effort=harder)
            ratio = _FIRST_RATIO**0.5 if state.had_rival else _FIRST_RATIO
            state = state._replace(parent=last, ratio=ratio, missed=None)
            state = state._replace(out_of_time=late and persists and not promising)
        elif promising and trials[last].num_params < state.first_size:
            state = state._replace(parent=last)
        else:
            ratio = math.sqrt(state.size / state.first_size)
            state = state._replace(ratio=ratio, missed=state.size, effort=harder)
        assert state.parent is not None
        count = trials[state.parent].num_params
        size = max(int(state.ratio * count), self._fewest(state.networks[-1]))
        finer = state.ratio < _FINEST_RATIO and size < count and size != state.missed
        if finer and self._promising(trials, state.parent):
            if late:
                return state._replace(ended=True, out_of_time=True)
            return state._replace(start=state.parent, first_size=count, size=size)
        return self._next_network(state, trials, late)

    def choice(self, trials: Sequence[Trial]) -> int:
        """The smallest that passed, or else the one that earned most."""
        if (passed := smallest(trials)) is not None:
            return passed
        allowed = [i for i, x in enumerate(trials) if x.num_params <= self.budget.max_params]
        return max(allowed or range(len(trials)), key=lambda index: trials[index].mean_return)

    def _next_network(self, state: SearchState, trials: Sequence[Trial], late: bool) -> SearchState:
        rival = smallest(trials)
        for turn in range(state.turn, 1 if self.only is not None else 1 + len(_DEEP + _DEPTHS)):
            if (hidden := self._network(turn, state, trials)) is None:
                continue
            state = state._replace(deep=hidden) if 0 < turn <= len(_DEEP) else state
            size = min(full := self._full_size(hidden), self.budget.max_params)
            if rival is not None:
                size = min(size, int(_UNDERCUT * trials[rival].num_params))
            if trials and size < self._fewest(hidden):
                continue
            if late:
                return state._replace(ended=True, out_of_time=True)
            return state._replace(
                networks=(*state.networks, hidden),
                turn=turn + 1,
                had_rival=rival is not None,
                parent=None,
                start=None,
                first_size=full,
                size=int(size),
            )
        return state._replace(ended=True)

    def _network(self, turn: int, state: SearchState, trials: Sequence[Trial]) -> Hidden | None:
        """The one to try at that turn, if any is worth it."""
        if turn == 0:
            return self.only or ()
        best, most = smallest(trials), self.budget.max_params
        if turn <= len(_DEEP):
            # If the last was already cut down to `max_params`, width is not what it lacks.
            wide_enough = most < self._full_size(state.deep) or best is not None
            settled = turn > 1 and (wide_enough or math.isnan(trials[-1].kept))
            return None if settled else _DEEP[turn - 1]
        depth, size = (
            _DEPTHS[turn - 1 - len(_DEEP)],
            most if best is None else trials[best].num_params,
        )
        if size >= self._full_size(state.deep):
            return None
        shapes = [(width,) * depth for width in _WIDTHS]
        roomy = (shape for shape in shapes if self._full_size(shape) >= _HEADROOM * size)
        fitting = next(roomy, shapes[-1])
        return fitting if depth < len(state.deep) or fitting[0] < 0.8 * state.deep[0] else None

    def _promising(self, trials: Sequence[Trial], index: int) -> bool:
        """With an erratic teacher, many students that are good enough cannot be shown to be."""
        trial = trials[index]
        unproven = trial.kept >= self.keep and not trial.kept_disturbed < self.keep - ALLOWANCE
        return trial.passed or (unproven and smallest(trials) is None)

    def _is_late(self, state: SearchState, trials: Sequence[Trial]) -> bool:
        # Confirming and reporting play about as many episodes as three trials.
        over = trials[-1].seconds + 3 * state.longest_trial > self.budget.seconds
        return over and (smallest(trials) is not None or not self.budget.needs_a_pass)

    def _full_size(self, hidden: Hidden) -> int:
        sizes = np.array([self.inputs, *hidden, self.outputs])
        return int((sizes[:-1] + 1) @ sizes[1:])

    def _fewest(self, hidden: Hidden) -> int:
        """One path through it."""
        return len(hidden) * 2 + self.outputs + 1
