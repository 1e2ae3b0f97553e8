"""Serving requests for episodes: like ones share a compiled call."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from pdjax.core.rollout import Episodes
from pdjax.core.seeds import Stream, key_data
from pdjax.envs.disturbed import DisturbedEnv
from pdjax.evaluation.episodes import (
    SHADOWED,
    Block,
    Sampling,
    play_one,
    play_shadowed,
    play_together,
)
from pdjax.evaluation.evaluator import Evaluate, Game
from pdjax.runtime.runs import Runs


class Answer(NamedTuple):
    games: dict[Game, Episodes]
    sequential_steps: int


class Piece(NamedTuple):
    """The part of a game that fits one block."""

    game: Game
    numbers: range


class _Call(NamedTuple):
    function: Any
    arguments: tuple[Any, ...]
    same: tuple[Any, ...]  # Last arguments, which a pack of calls must have in common.
    pieces: dict[tuple[int, ...], Piece]  # By their places in its result.


def play(runs: Runs, requests: Mapping[int, tuple[Evaluate, int]]) -> dict[int, Answer]:
    """Each run's request comes with its seed."""
    alike = defaultdict[Any, list[tuple[int, _Call]]](list)
    for run, (request, seed) in requests.items():
        program = program_of(request)
        calls_of = _calls_in_turn if request.env.width else _calls
        for call in calls_of(request, seed):
            alike[program, call.function, call.same].append((run, call))
    pieces: dict[int, dict[Piece, Episodes]] = {run: {} for run in requests}
    steps = dict.fromkeys(requests, 0)
    for calls in alike.values():
        function, _, same, _ = calls[0][1]
        results = runs.play(function, [call.arguments for _, call in calls], *same)
        for (run, call), result in zip(calls, results, strict=True):
            steps[run] += int(result.lengths.max())
            for place, piece in call.pieces.items():
                pieces[run][piece] = Episodes(*(x[place] for x in result))
    return {run: Answer(joined(pieces[run]), steps[run]) for run in requests}


def expect(runs: Runs, request: Evaluate) -> None:
    call = next(_calls(request, 0))
    runs.expect(call.function, *call.arguments, *call.same)


def program_of(request: Evaluate) -> Any:
    """What requests must have in common to be played by one compiled program."""
    leaves, structure = jax.tree.flatten((request.env, request.players))
    return structure, tuple(leaf.shape for leaf in leaves), request.blocks, request.sample


def pieces_of(request: Evaluate) -> list[Piece]:
    size = request.env.episode_batch
    return [
        Piece(game, game.numbers[first : first + size])
        for game in request.games
        for first in range(0, len(game.numbers), size)
    ]


def joined(blocks: Mapping[Piece, Episodes]) -> dict[Game, Episodes]:
    """Whole games, from the blocks of their pieces in order."""
    parts = defaultdict[Game, list[list[np.ndarray]]](list)
    for (game, numbers), episodes in blocks.items():
        parts[game].append([x[: len(numbers)] for x in episodes])
    return {x: Episodes(*map(np.concatenate, zip(*each, strict=True))) for x, each in parts.items()}


def _calls_in_turn(request: Evaluate, seed: int) -> list[_Call]:
    """Simulators that players share may change as they are played, so they alternate by blocks.

    If their statistics are rewound, the teachers go first and so decide how they move. Otherwise
    the order is random, so that no change favours a player.
    """
    is_compared = len(request.games) > 1 or any(x.stream != Stream.REPORT for x in request.games)
    rewinds, lots = is_compared and request.env.prepare_comparison(), np.random.default_rng(seed)

    def turn(call: _Call) -> tuple[int, float]:
        ((game, numbers),) = call.pieces.values()
        return numbers.start, -game.player if rewinds else lots.random()

    calls = sorted(_calls(request, seed), key=turn)
    return [call._replace(arguments=call.arguments + call.same, same=()) for call in calls]


def _calls(request: Evaluate, seed: int) -> Iterator[_Call]:
    fixed = request.env, request.players, Sampling(request.sample)

    def block(piece: Piece) -> Block:
        bounds = np.int32(piece.numbers.start), np.int32(piece.numbers.stop)
        plain = Block(key_data(seed, piece.game.stream), *bounds)
        if not isinstance(request.env, DisturbedEnv):
            return plain
        numbers = bounds[0] + np.arange(request.env.episode_batch, dtype=np.int32)
        own = piece.game.conditions
        return plain._replace(starts=own.start_numbers(numbers), conditions=own.given(numbers))

    pieces = []
    for piece in pieces_of(request):
        if piece.game.player == SHADOWED:
            yield _Call(play_shadowed, (*fixed, block(piece)), (), {(): piece})
        elif not request.blocks:
            player = np.int32(piece.game.player)
            yield _Call(play_one, (*fixed, block(piece)), (player,), {(): piece})
        else:
            pieces.append(piece)
    if not pieces:
        return
    shape = len(request.players) + 1, request.blocks
    waiting: list[list[Piece]] = [[] for _ in range(shape[0])]
    for piece in pieces:
        waiting[piece.game.player].append(piece)
    for first in range(0, max(map(len, waiting)), request.blocks):
        places: dict[tuple[int, ...], Piece] = {
            (player, slot): waiting[player][first + slot]
            for player, slot in itertools.product(*map(range, shape))
            if first + slot < len(waiting[player])
        }
        blocks = jax.tree.map(lambda x: np.zeros((*shape, *x.shape), x.dtype), block(pieces[0]))
        for place, piece in places.items():
            for column, value in zip(*map(jax.tree.leaves, (blocks, block(piece))), strict=True):
                column[place] = value
        yield _Call(play_together, (*fixed, blocks), (), places)
