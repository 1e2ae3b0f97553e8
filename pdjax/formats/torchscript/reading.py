"""Importing a policy from a TorchScript file, without torch and without running its code."""

import zipfile
from pathlib import Path

import numpy as np

from pdjax.formats.archives import Archive
from pdjax.formats.graph import importing
from pdjax.formats.graph.memory import cell_inputs
from pdjax.formats.graph.program import Program
from pdjax.formats.graph.wiring import Port, Wiring, connect
from pdjax.formats.sb3.vec_normalize import Choice
from pdjax.formats.torchscript.archive import Script
from pdjax.formats.torchscript.shapes import Search
from pdjax.formats.torchscript.step import Step
from pdjax.formats.torchscript.tensors import Budget, UnsupportedError
from pdjax.policy.heads import Bounding
from pdjax.policy.policy import Policy


def is_one(path: Path) -> bool:
    """Of zips. What `torch.save` writes has no constants."""
    with zipfile.ZipFile(path) as opened:
        return Archive(opened).folder_holding("constants.pkl") is not None


def read(path: Path, normalizer: Choice, bounding: Bounding | None, wiring: Wiring) -> Policy:
    with zipfile.ZipFile(path) as opened:
        program = _translate(Script(opened), wiring.with_settings_beside(path))
    return importing.imported(program, path, normalizer, bounding)


def _translate(script: Script, wiring: Wiring) -> Program:
    budget, buffers = Budget(), dict[str, np.ndarray]()
    search = Search(lambda: Step(script, budget, buffers), wiring.shapes)
    step = search.find()
    if step.changed:  # Only now is it known which of its tensors are memory.
        changed, shapes = step.changed, step.shapes
        buffers |= _first_values(Step(script, budget, {}), changed, set())
        cells = cell_inputs(_traced(search, shapes, changed).trace.builder.nodes, changed)
        buffers |= _first_values(Step(script, budget, {}), changed, cells)
        step = _traced(search, shapes, changed)
    program = _connected(step, wiring)
    needed = [x.name for x in program.inputs] + [x.name for x in program.states]
    shapes = search.settled(step, needed, bool(program.states))
    if shapes == step.shapes:
        return program
    return _connected(_traced(search, shapes, step.changed), wiring)


def _first_values(step: Step, paths: list[str], cells: set[str]) -> dict[str, np.ndarray]:
    """What the module's `reset` gives. Failing that a cell starts from zeros, as in training."""
    cells = cells - step.reset()
    values = {path: step.held()[path].known("its reset") for path in paths}
    return {path: np.zeros_like(x) if path in cells else x for path, x in values.items()}


def _traced(search: Search, shapes: dict[str, tuple[int, ...]], buffers: list[str]) -> Step:
    step, error = search.attempt(shapes)
    if error is not None or step.changed != buffers:
        raise UnsupportedError(f"does not take the same course at each step ({error})")
    return step


def _connected(step: Step, wiring: Wiring) -> Program:
    builder = step.trace.builder
    inputs = [Port(name, name, shape, np.dtype(np.float32)) for name, shape in step.shapes.items()]
    program = connect(builder.nodes, inputs, step.outputs, wiring, step.states)
    return program.with_constants(builder.constants)
