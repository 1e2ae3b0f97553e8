"""Runs of one shape, stacked in packs of a fixed width so that each program is compiled once."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.custom_batching import custom_vmap
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from pdjax.core.rollout import Episodes
from pdjax.core.seeds import bits_of, typed_like
from pdjax.core.sharding import AXIS
from pdjax.runtime.compiler import Compiler
from pdjax.runtime.devices import on_host
from pdjax.runtime.learners import Learning, initial_state, run_chunk
from pdjax.runtime.runs import ByRound

Flags = tuple[bool, ...]  # For each leaf of a tree: whether it has an axis of runs.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Stacked:
    """The leaves of several like trees. Those that all have in common are held once."""

    leaves: list[Any]
    structure: Any = dataclasses.field(metadata={"static": True})
    flags: Flags = dataclasses.field(metadata={"static": True})
    mesh: Mesh | None = dataclasses.field(metadata={"static": True})

    @property
    def tree(self) -> Any:
        return jax.tree.unflatten(self.structure, self.leaves)

    @property
    def axes(self) -> Any:
        return dataclasses.replace(self, leaves=[0 if flag else None for flag in self.flags])

    def placed(self) -> "_Stacked":
        """On a mesh, each device holds its share of the runs."""
        if self.mesh is None:
            return self
        specs = (PartitionSpec(AXIS) if flag else PartitionSpec() for flag in self.flags)
        shardings = [NamedSharding(self.mesh, spec) for spec in specs]
        return dataclasses.replace(self, leaves=jax.device_put(self.leaves, shardings))


@jax.jit
def start_pack(learnings: _Stacked) -> _Stacked:
    flags = varying(learnings)

    def start(one: _Stacked) -> list[Any]:
        states.append(initial_state(one.tree))
        return jax.tree.leaves(states[0])

    states: list[Any] = []
    leaves = jax.vmap(start, (learnings.axes,), [0 if x else None for x in flags])(learnings)
    return _Stacked(leaves, jax.tree.structure(states[0]), flags, learnings.mesh).placed()


def varying(learnings: _Stacked) -> Flags:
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
        state, _ = run_chunk(one.tree, initial_state(one.tree), np.int32(0), np.int32(0))
        return probe(jax.tree.leaves(state))

    jax.eval_shape(jax.vmap(whole_run, (learnings.axes,)), learnings)
    return found[0]


@functools.partial(jax.jit, donate_argnames="states")
def advance_pack(
    learnings: _Stacked, states: _Stacked, first: Any, last: Any
) -> tuple[_Stacked, Any]:
    def advance(one: _Stacked, state: _Stacked) -> tuple[_Stacked, Any]:
        later, metrics = run_chunk(one.tree, state.tree, first, last)
        return dataclasses.replace(state, leaves=jax.tree.leaves(later)), metrics

    advance_each = jax.vmap(advance, (learnings.axes, states.axes), (states.axes, 0))
    states, metrics = advance_each(learnings, states)
    return states.placed(), metrics


@functools.cache
def _for_a_pack(function: Any) -> Any:
    def play_pack(calls: _Stacked, *same: Any) -> Any:
        return jax.vmap(lambda one: function(*one.tree, *same), (calls.axes,))(calls)

    return jax.jit(play_pack)


@dataclasses.dataclass(frozen=True, eq=False)
class _Pack:
    learnings: _Stacked
    states: _Stacked


class _Row(NamedTuple):
    """One run's learner, while it is in a pack."""

    pack: _Pack
    place: int


class VmappedRuns:
    """On a `mesh`, the runs of a pack are sharded."""

    def __init__(self, compiler: Compiler, mesh: Mesh | None, width: int, shared: set[int]) -> None:
        """`shared` holds the ids of arrays that every run has, such as one teacher's."""
        self._compiler, self._mesh, self._width, self._shared = compiler, mesh, width, shared

    def start(self, learnings: Mapping[int, Learning], optimised: bool) -> dict[int, Any]:
        groups = self._in_packs(list(learnings))
        stacked = [self.stacked([learnings[run] for run in runs]) for runs in groups]
        if self._mesh is None:
            shapes = self._compiler.shapes(start_pack, stacked[0])
            self._compiler.prepare(advance_pack, stacked[0], shapes, np.int32(0), np.int32(0))
        calls = [(each,) for each in stacked]
        states = self._compiler.call_each(start_pack, calls, runs_once=not optimised)
        return _rows(groups, list(map(_Pack, stacked, states)))

    def advance(
        self, runs: Mapping[int, tuple[Learning, Any]], first: int, last: int
    ) -> dict[int, tuple[Any, ByRound]]:
        rows = self._packed(runs)
        packs = list(dict.fromkeys(row.pack for row in rows.values()))
        calls = [(pack.learnings, pack.states, np.int32(first), np.int32(last)) for pack in packs]
        states, metrics = zip(*self._compiler.call_each(advance_pack, calls), strict=True)
        later = {
            pack: (
                _Pack(pack.learnings, state),
                {k: x[:, : last - first] for k, x in found.items()},
            )
            for pack, state, found in zip(packs, states, on_host(metrics), strict=True)
        }
        return {
            run: (_Row(later[pack][0], place), {k: x[place] for k, x in later[pack][1].items()})
            for run, (pack, place) in rows.items()
        }

    def read(self, learners: Mapping[int, Any], part: Callable[[Any], Any]) -> dict[int, Any]:
        fetched: dict[_Pack, tuple[Any, list[tuple[np.ndarray, bool]]]] = {}
        copies = {}
        for run, learner in learners.items():
            if not isinstance(learner, _Row):
                copies[run] = jax.tree.map(lambda x: np.array(bits_of(x)), part(learner))
                continue
            pack, place = learner
            if pack not in fetched:
                leaves, structure = jax.tree.flatten(part(pack.states.tree))
                flags = part(jax.tree.unflatten(pack.states.structure, pack.states.flags))
                arrays = on_host(list(map(bits_of, leaves)))
                fetched[pack] = structure, list(zip(arrays, jax.tree.leaves(flags), strict=True))
            structure, columns = fetched[pack]
            copies[run] = structure.unflatten([np.array(x[place] if f else x) for x, f in columns])
        return copies

    def fetch(self, learners: Mapping[int, Any]) -> dict[int, Any]:
        return self.read(learners, lambda state: state)

    def play(self, function: Any, calls: Sequence[Sequence[Any]], *same: Any) -> list[Episodes]:
        *fixed, block = calls[0]
        spare = (*fixed, block._replace(stop=np.zeros_like(block.stop)))  # It wants no episodes.
        groups = self._in_packs(list(calls))
        packs = [(self.stacked(group, spare), *same) for group in groups]
        played = on_host(self._compiler.call_each(_for_a_pack(function), packs))
        return [
            Episodes(*(x[place] for x in episodes))
            for group, episodes in zip(groups, played, strict=True)
            for place in range(len(group))
        ]

    def expect(self, function: Any, *args: Any) -> None:
        pass

    def stacked(self, trees: Sequence[Any], spare: Any = None) -> _Stacked:
        columns = list(zip(*map(jax.tree.leaves, self._padded(trees, spare)), strict=True))
        flags = tuple(id(column[0]) not in self._shared for column in columns)
        leaves = [_column(x) if flag else x[0] for x, flag in zip(columns, flags, strict=True)]
        return _Stacked(leaves, jax.tree.structure(trees[0]), flags, self._mesh).placed()

    def _packed(self, runs: Mapping[int, tuple[Learning, Any]]) -> dict[int, _Row]:
        """Runs that have stopped ride along, until the rest fit in fewer packs."""
        learners = {run: learner for run, (_, learner) in runs.items()}
        groups = self._in_packs(list(runs))
        rows = [learner for learner in learners.values() if isinstance(learner, _Row)]
        if len(rows) == len(runs) and len({row.pack for row in rows}) == len(groups):
            return learners
        fetched, packs = self.fetch(learners), []
        for group in groups:
            learnings = self.stacked([runs[run][0] for run in group])
            like = self._compiler.shapes(start_pack, learnings)
            columns = zip(*self._padded([jax.tree.leaves(fetched[x]) for x in group]), strict=True)
            leaves = [
                typed_like(shape, np.stack(column) if flag else column[0])
                for shape, flag, column in zip(like.leaves, like.flags, columns, strict=True)
            ]
            packs.append(_Pack(learnings, dataclasses.replace(like, leaves=leaves).placed()))
        return _rows(groups, packs)

    def _in_packs(self, items: list[Any]) -> list[list[Any]]:
        return [items[i : i + self._width] for i in range(0, len(items), self._width)]

    def _padded(self, items: Sequence[Any], spare: Any = None) -> list[Any]:
        return [*items, *[spare or items[0]] * (self._width - len(items))]


def _rows(groups: list[list[int]], packs: list[_Pack]) -> dict[int, _Row]:
    return {
        run: _Row(pack, place)
        for group, pack in zip(groups, packs, strict=True)
        for place, run in enumerate(group)
    }


def _column(values: Sequence[Any]) -> np.ndarray:
    """A config's numbers are floats, however they were written."""
    return np.array(values, np.float32 if type(values[0]) in (int, float) else None)
