"""Job states as checkpoint format 2 holds them: arrays by name, and plain values as JSON."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import quote

import jax
import numpy as np

from pdjax.core.config import hashable
from pdjax.core.rollout import Episodes
from pdjax.core.seeds import bits_of
from pdjax.core.store import Store
from pdjax.errors import InputError
from pdjax.runtime.job import Job
from pdjax.runtime.learners import state_shapes
from pdjax.runtime.state import Clock, JobState, Selection, Training, candidate_name

Arrays = Mapping[str, np.ndarray]


def to_tree(states: Mapping[int, JobState]) -> tuple[list[dict[str, Any]], dict[str, np.ndarray]]:
    """orbax takes milliseconds for each array, so where several runs have one, they are joined."""
    runs, columns = [], defaultdict[str, list[np.ndarray]](list)
    for run, state in states.items():
        selection = state.selection
        parts = {"learner": state.learner, "candidates": selection.candidates}
        parts["rounds"] = np.concatenate(state.rounds) if state.rounds else None
        arrays = _by_name(parts | {"validation": selection.validation, "report": state.report})
        layout = {}
        for name, array in arrays.items():
            layout[name] = array.dtype.name, array.shape
            if array.size:
                columns[name].append(array)
        runs.append(
            {
                "run": run,
                "has_learner": state.learner is not None,
                "rule": _plain(selection.rule),
                "training": selection.training._asdict(),
                **{name: getattr(selection, name) for name in ("phases", "pending", "best")},
                **{name: list(getattr(selection, name)) for name in ("candidates", "validation")},
                "report": list(state.report),
                "log": list(map(_plain, state.log)),
                "sequential_steps": state.sequential_steps,
                "arrays": layout,
            }
        )
    joined = {
        name: each[0] if len(each) == 1 else np.concatenate([x.ravel() for x in each])
        for name, each in columns.items()
    }
    return runs, joined


def from_tree(
    runs: Sequence[Mapping[str, Any]], arrays: Arrays, jobs: Sequence[Job]
) -> dict[int, JobState]:
    offsets, states = Counter[str](), {}
    for described in runs:
        own = {}
        for name, (dtype, shape) in described["arrays"].items():
            start, offsets[name] = offsets[name], offsets[name] + math.prod(shape)
            flat = np.ravel(arrays[name] if offsets[name] > start else [])[start : offsets[name]]
            own[name] = flat.astype(dtype, copy=False).reshape(shape)
        states[described["run"]] = _state(described, own, jobs[described["run"]])
    return states


def fitted(like: Any, leaves: Sequence[np.ndarray]) -> Any:
    """Saved arrays as a tree with the shapes of `like`, on the host. Stores may have grown."""

    def grown(wanted: Any, saved: Any) -> Any:
        roomier = isinstance(wanted, Store) and wanted.capacity > saved.capacity
        return saved.grown_to(wanted.capacity) if roomier else saved

    wanted, structure = jax.tree.flatten(bit_shapes(like))
    if len(wanted) == len(leaves):
        tree = jax.tree.map(
            grown,
            like,
            jax.tree.unflatten(structure, leaves),
            is_leaf=lambda x: isinstance(x, Store),
        )
        found = jax.tree.leaves(tree)
        if [(x.shape, x.dtype) for x in found] == [(x.shape, x.dtype) for x in wanted]:
            return tree
    raise InputError(
        "its arrays do not fit this job. Resume it with the task and the float width that wrote it."
    )


def bit_shapes(like: Any) -> Any:
    """Its shapes, with those of the data of any keys."""
    return jax.eval_shape(lambda tree: jax.tree.map(bits_of, tree), like)


def _state(described: Mapping[str, Any], arrays: Arrays, job: Job) -> JobState:
    def restored(like: Any, *path: str) -> Any:
        for part in reversed(path):
            like = {part: like}
        names = [_name(where) for where, _ in jax.tree.leaves_with_path(like)]
        tree = fitted(like, [arrays[name] for name in names if name in arrays])
        for part in path:
            tree = tree[part]
        return tree

    def episodes(part: str) -> dict[str, Episodes]:
        def played(prefix: str) -> Episodes:
            names = {x: f"{prefix}.{x}" for x in Episodes._fields}  # The later ones are optional.
            return Episodes.of(**{x: arrays[name] for x, name in names.items() if name in arrays})

        return {key: played(f"{part}.{_escaped(key)}") for key in described[part]}

    clocks = {name: Clock(*described["training"][name]) for name in ("began", "ended")}
    selection = Selection(
        _like(job.initial_rule, described["rule"]),
        Training(**described["training"] | clocks),
        tuple(described["phases"]),
        pending=described["pending"],
        best=described["best"],
        validation=episodes("validation"),
    )
    for stage, phase in enumerate(selection.phases):  # A recipe may need earlier candidates.
        if (name := candidate_name(stage)) in described["candidates"]:
            like = job.snapshot(phase)(state_shapes(job.recipe(selection, phase)))
            candidate = restored(like, "candidates", name)
            selection = selection._replace(candidates={**selection.candidates, name: candidate})
    learner = None
    if described["has_learner"]:
        learner = restored(state_shapes(job.recipe(selection, selection.training.phase)), "learner")
    log = tuple(job.entry_type(**dict(hashable(entry))) for entry in described["log"])
    rounds = (arrays["rounds"],) if "rounds" in arrays else ()
    steps = described["sequential_steps"]
    return JobState(learner, selection, log, episodes("report"), steps, rounds)


def _by_name(tree: Any) -> dict[str, np.ndarray]:
    return {_name(path): np.asarray(leaf) for path, leaf in jax.tree.leaves_with_path(tree)}


def _name(path: jax.tree_util.KeyPath) -> str:
    return ".".join(_escaped(jax.tree_util.keystr((part,), simple=True)) for part in path)


def _escaped(part: str) -> str:
    """Tasks, agents and layers have users' names."""
    return quote(part, safe="").replace(".", "%2E")


def _plain(value: Any) -> Any:
    if hasattr(value, "_asdict"):
        return {name: _plain(item) for name, item in value._asdict().items()}
    if isinstance(value, tuple):
        return list(map(_plain, value))
    return value.item() if isinstance(value, np.generic) else value


def _like(example: Any, value: Any) -> Any:
    """The inverse of `_plain`. A field that is newer than the checkpoint has its first value."""
    if hasattr(example, "_asdict"):
        return example._replace(**{k: _like(getattr(example, k), x) for k, x in value.items()})
    if isinstance(example, tuple) and example and hasattr(example[0], "_asdict"):
        return tuple(map(_like, example, value))
    return hashable(value)
