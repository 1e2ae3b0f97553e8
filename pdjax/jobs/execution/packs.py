"""Runs of one shape, stacked in packs of a fixed width so that each program is compiled once."""

import dataclasses
import functools
import operator
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.custom_batching import custom_vmap
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from pdjax.core.rollout import Episodes
from pdjax.core.sharding import AXIS
from pdjax.jobs.execution.devices import on_host
from pdjax.jobs.execution.driver import Recipe, initial_state, run_chunk
from pdjax.jobs.execution.episodes import play_batch
from pdjax.jobs.execution.executor import Executor
from pdjax.jobs.execution.seeds import Stream, bits_of, key_data, key_of, typed_like

Flags = tuple[bool, ...]  # For each leaf of a tree: whether it has an axis of runs.


class Start(NamedTuple):
    recipe: Recipe
    seed: int


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Stacked:
    """The leaves of several like trees. Those that all have in common are held once."""

    leaves: list[Any]
    structure: Any = dataclasses.field(metadata={"static": True})
    flags: Flags = dataclasses.field(metadata={"static": True})

    @property
    def tree(self) -> Any:
        return jax.tree.unflatten(self.structure, self.leaves)

    @property
    def axes(self) -> Any:
        return dataclasses.replace(self, leaves=[0 if flag else None for flag in self.flags])

    def placed(self, mesh: Mesh | None) -> "_Stacked":
        """On a mesh, each device holds its share of the runs."""
        if mesh is None:
            return self
        specs = (PartitionSpec(AXIS) if flag else PartitionSpec() for flag in self.flags)
        shardings = [NamedSharding(mesh, spec) for spec in specs]
        return dataclasses.replace(self, leaves=jax.device_put(self.leaves, shardings))


@functools.partial(jax.jit, static_argnames="mesh")
def _start_pack(starts: _Stacked, mesh: Mesh | None) -> _Stacked:
    flags = _varying(starts)

    def start(one: _Stacked) -> list[Any]:
        recipe, key, _ = one.tree
        states.append(initial_state(recipe, key_of(key)))
        return jax.tree.leaves(states[0])

    states: list[Any] = []
    leaves = jax.vmap(start, (starts.axes,), [0 if flag else None for flag in flags])(starts)
    return _Stacked(leaves, jax.tree.structure(states[0]), flags).placed(mesh)


def _varying(starts: _Stacked) -> Flags:
    """Which parts of a state ever differ between runs. If its counters did, every `cond` on them
    would run both branches."""
    found: list[Flags] = []

    @custom_vmap
    def probe(leaves: list[Any]) -> list[Any]:
        return leaves

    @probe.def_vmap
    def _(size: int, varies: list[list[bool]], leaves: list[Any]) -> tuple[list[Any], list[bool]]:
        found.append(tuple(varies[0]))
        return leaves, varies[0]

    def whole_run(one: _Stacked) -> list[Any]:
        recipe, init_key, key = one.tree
        state = initial_state(recipe, key_of(init_key))
        state, _ = run_chunk(recipe, key_of(key), state, np.int32(0), np.int32(0))
        return probe(jax.tree.leaves(state))

    jax.eval_shape(jax.vmap(whole_run, (starts.axes,)), starts)
    return found[0]


@functools.partial(jax.jit, donate_argnames="states", static_argnames="mesh")
def _advance_pack(
    starts: _Stacked, states: _Stacked, first: Any, last: Any, mesh: Mesh | None
) -> tuple[_Stacked, Any]:
    def advance(one: _Stacked, state: _Stacked) -> tuple[_Stacked, Any]:
        recipe, _, key = one.tree
        later, metrics = run_chunk(recipe, key_of(key), state.tree, first, last)
        return dataclasses.replace(state, leaves=jax.tree.leaves(later)), metrics

    states, metrics = jax.vmap(advance, (starts.axes, states.axes), (states.axes, 0))(
        starts, states
    )
    return states.placed(mesh), metrics


@jax.jit
def _play_pack(games: _Stacked, player: Any) -> Episodes:
    def play(one: _Stacked) -> Episodes:
        env, players, sampling, stream, first, last = one.tree
        episodes: Episodes = play_batch(env, players, sampling, stream, player, first, last)
        return episodes

    return jax.vmap(play, (games.axes,))(games)


class _Pack(NamedTuple):
    lanes: list[int]
    starts: _Stacked
    states: _Stacked


class Packs:
    """Serves the requests of a batch. Both they and the answers are dicts by lane."""

    def __init__(self, executor: Executor, mesh: Mesh | None, width: int, shared: set[int]) -> None:
        """`shared` holds the ids of arrays that every run has, such as one teacher's."""
        self._executor, self._mesh, self._width, self._shared = executor, mesh, width, shared
        self._packs: list[_Pack] = []
        self._starts: dict[int, Any] = {}
        self._steps = 0

    def start(self, requests: Mapping[int, Start]) -> dict[int, None]:
        for lane, (recipe, seed) in requests.items():
            self._executor.starting(recipe, seed)
            self._starts[lane] = (
                recipe,
                key_data(seed, Stream.INIT),
                key_data(seed, Stream.TRAINING),
            )
        for lanes in self._batched(list(requests)):
            starts = self._stacked([self._starts[lane] for lane in lanes])
            states = self._executor.compute(_start_pack, starts, runs_once=True, mesh=self._mesh)
            self._packs.append(_Pack(lanes, starts, states))
        arguments = self._packs[0].starts, self._packs[0].states, np.int32(0), np.int32(0)
        self._executor.prepare(_advance_pack, *arguments, mesh=self._mesh)
        return dict.fromkeys(requests)

    def advance(self, requests: Mapping[int, int]) -> dict[int, tuple[int, dict[str, Any]]]:
        """Every run goes as far as the nearest of their aims."""
        self._drop_all_but(list(requests))
        steps = np.int32(self._steps), np.int32(min(requests.values()))
        calls = [(pack.starts, pack.states, *steps) for pack in self._packs]
        executor, mesh = self._executor, self._mesh

        def chunk() -> Any:
            self.state, metrics = zip(
                *executor.compute_each(_advance_pack, calls, mesh=mesh), strict=True
            )
            return on_host(list(metrics))

        def shapes() -> Any:
            return [executor.shapes(_advance_pack, *calls[0], mesh=mesh)[1]] * len(calls)

        answers = _by_lane(
            [pack.lanes for pack in self._packs], executor.advance(self, chunk, shapes)
        )
        self._steps = int(steps[1])
        return {lane: (self._steps, answers[lane]) for lane in requests}

    def play(self, requests: Mapping[int, tuple[Any, ...]]) -> dict[int, Episodes]:
        """The arguments are those of `play_batch`."""
        games, alike = {}, defaultdict[Any, list[int]](list)
        for lane, (env, players, sampling, stream, player, first, last) in requests.items():
            games[lane] = env, players, sampling, stream, first, last
            shapes = tuple(np.shape(leaf) for leaf in jax.tree.leaves(players))
            alike[int(player), jax.tree.structure(games[lane]), shapes].append(lane)
        answers: dict[int, Episodes] = {}
        for (player, *_), lanes in alike.items():
            packs = self._batched(lanes)
            spare = (*games[lanes[0]][:-1], np.int32(0))  # It wants no episodes.
            calls = [
                (self._stacked([games[x] for x in pack], spare), np.int32(player)) for pack in packs
            ]
            answers |= _by_lane(packs, self._played(calls))
        return answers

    def _played(self, calls: list[tuple[_Stacked, Any]]) -> Any:
        return self._executor.answer(
            lambda: on_host(self._executor.compute_each(_play_pack, calls)),
            lambda: [self._executor.shapes(_play_pack, *calls[0])] * len(calls),
        )

    def snapshot(self, requests: Mapping[int, None]) -> dict[int, Any]:
        like, policies = self._packs[0].states, [pack.states.tree.policy for pack in self._packs]
        flags = jax.tree.unflatten(like.structure, like.flags).policy
        fetched = self._executor.answer(lambda: on_host(policies), lambda: policies)
        return {
            lane: jax.tree.map(functools.partial(_row, place), policy, flags)
            for pack, policy in zip(self._packs, fetched, strict=True)
            for place, lane in enumerate(pack.lanes)
            if lane in requests
        }

    @property
    def state(self) -> Sequence[_Stacked]:
        return [pack.states for pack in self._packs]

    @state.setter
    def state(self, states: Sequence[_Stacked]) -> None:
        self._packs = [pack._replace(states=x) for pack, x in zip(self._packs, states, strict=True)]

    def resume(self, saved: Sequence[_Stacked]) -> None:
        self.state = [states.placed(self._mesh) for states in saved]

    def _drop_all_but(self, lanes: list[int]) -> None:
        """Runs that have stopped ride along, until the rest fit in fewer packs."""
        self._packs = [pack for pack in self._packs if set(pack.lanes) & set(lanes)]
        if len(self._batched(lanes)) == len(self._packs):
            return
        like, rows = self._packs[0].states, {}
        for pack in self._packs:
            raw = on_host([bits_of(leaf) for leaf in pack.states.leaves])
            for place, lane in enumerate(pack.lanes):
                rows[lane] = [_row(place, *each) for each in zip(raw, like.flags, strict=True)]

        def joined(lanes: list[int]) -> _Stacked:
            columns = zip(*self._padded([rows[lane] for lane in lanes]), strict=True)
            leaves = [
                typed_like(old, np.stack(column) if flag else column[0])
                for old, flag, column in zip(like.leaves, like.flags, columns, strict=True)
            ]
            return dataclasses.replace(like, leaves=leaves).placed(self._mesh)

        self._packs = [
            _Pack(lanes, self._stacked([self._starts[lane] for lane in lanes]), joined(lanes))
            for lanes in self._batched(lanes)
        ]

    def _batched(self, lanes: list[int]) -> list[list[int]]:
        return [lanes[i : i + self._width] for i in range(0, len(lanes), self._width)]

    def _padded(self, items: Sequence[Any], spare: Any = None) -> list[Any]:
        return [*items, *[spare or items[0]] * (self._width - len(items))]

    def _stacked(self, trees: Sequence[Any], spare: Any = None) -> _Stacked:
        columns = list(zip(*map(jax.tree.leaves, self._padded(trees, spare)), strict=True))
        flags = tuple(id(column[0]) not in self._shared for column in columns)
        leaves = [_column(x) if flag else x[0] for x, flag in zip(columns, flags, strict=True)]
        return _Stacked(leaves, jax.tree.structure(trees[0]), flags).placed(self._mesh)


def _column(values: Sequence[Any]) -> np.ndarray:
    """A config's numbers are floats, however they were written."""
    return np.array(values, np.float32 if type(values[0]) in (int, float) else None)


def _row(place: int, values: np.ndarray, varies: bool) -> np.ndarray:
    return np.array(values[place] if varies else values)


def _by_lane(packs: list[list[int]], trees: list[Any]) -> dict[int, Any]:
    return {
        lane: jax.tree.map(operator.itemgetter(place), tree)
        for lanes, tree in zip(packs, trees, strict=True)
        for place, lane in enumerate(lanes)
    }
