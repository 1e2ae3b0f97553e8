"""The ways in which a graph's real outputs may stand for a task's actions."""

import re
from typing import Any

import numpy as np

from pdjax.errors import InputError, option
from pdjax.formats.graph.program import Node, Program
from pdjax.policy.heads import Bounding
from pdjax.policy.spaces import Box

_SELECTING = ("Concat", "Expand", "Gather", "Slice", "Split", "Transpose")


def boundings(program: Program, output: str, actions: Box) -> tuple[Bounding, ...]:
    """Those that the graph leaves open, the usual one first."""
    center, radius = actions.center_and_radius
    is_unit = not center.any() and np.all(radius == 1)
    last, clips = _last_step(program, output)
    # Stable-Baselines3's names for its layers say which algorithm they are from.
    names = " ".join(name for node in program.nodes for name in node.inputs)
    if last.operator == "Tanh":
        is_known = re.search(r"latent_pi|\bmu\.\d|action_net", names)
        return ("clip",) if is_unit else ("scale",) if is_known else ("scale", "clip")
    is_layer = last.operator in ("Gemm", "MatMul") and actions.is_bounded
    if is_layer and "latent_pi" in names:  # SAC's mean, which a recipe may export without its tanh.
        return ("tanh",)
    if [-1, 1] in clips and not is_unit:
        raise InputError(
            f"The policy clips its outputs to [-1, 1], but the task takes {actions}. If they "
            f"are actions as they stand, load it with {option('bounding', 'clip')}. If [-1, 1] "
            f"stands for the task's bounds, load it with {option('bounding', 'scale')}."
        )
    if clips or not is_layer or "action_net" in names:
        return ("clip",)
    return ("clip", "tanh") if is_unit else ("clip", "tanh", "scale")


def _last_step(program: Program, name: str) -> tuple[Node, list[list[Any]]]:
    """The last node that does more than select, clip or add a bias; and the clips' bounds."""
    clips = []
    while (last := program.source(name)).operator in (*_SELECTING, "Clip"):
        if last.operator == "Clip":
            bounds: list[Any] = [program.constants.get(x) for x in last.inputs[1:]]
            bounds = bounds or [last.attributes.get(edge) for edge in ("min", "max")]
            clips.append([x for bound in bounds for x in np.ravel(bound).tolist()])
        name = last.inputs[0]
    added_to = map(program.source, last.inputs if last.operator == "Add" else ())
    return next((x for x in added_to if x.operator in ("Gemm", "MatMul")), last), clips
