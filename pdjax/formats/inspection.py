"""What a policy file holds, in words: its kind, inputs, layers, memory and normaliser."""

import contextlib
import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from pdjax.errors import InputError
from pdjax.formats import loading
from pdjax.formats.checkpoints import reading as checkpoint_reading
from pdjax.formats.files import PathLike, printable
from pdjax.formats.graph.policy import GraphNetwork
from pdjax.formats.graph.program import Program
from pdjax.formats.sb3.archive import Agent
from pdjax.policy.encoders import Encoders
from pdjax.policy.multi_task import MultiTaskPolicy
from pdjax.policy.networks import CNN, dense_layers
from pdjax.policy.policy import Policy
from pdjax.policy.recurrent import Recurrent
from pdjax.policy.team import Team

Facts = dict[str, Any]
_KINDS = {
    "brax": "brax checkpoint",
    "checkpoint": "torch file",
    "onnx": "ONNX graph",
    "pdjax": "pdjax file",
    "sb3": "Stable-Baselines3 agent",
    "torchscript": "TorchScript module",
}
_STAND_IN = "elu"  # For an unknown activation. No checkpoint has one that its settings do not name.
_MOST_ARRAYS = 100


def inspect(source: PathLike, options: loading.Options) -> Facts:
    """As much as can be told, with what `load` would ask for as a note."""
    with loading.opened(source) as (path, as_known):
        kind = loading.kind_of(path)
        facts: Facts = {"file": path, "kind": _KINDS[kind]}
        try:
            found = _described(loading.read(path, options))
        except InputError as error:
            if (known := _partly(path, kind, options)) is None:
                raise
            found = known | {"note": f"It does not load as it is: {error}"}
        if kind == "checkpoint" and "arrays" not in found:
            library, actor = checkpoint_reading.read_actor(path, None, options.settings)
            facts |= {"kind": f"{library} checkpoint", "settings": actor.settings.path or "none"}
        if kind == "sb3":
            facts["kind"] += f" ({Agent.read(path, weights=False).policy_class()})"
        facts |= found
        return {k: as_known(x) if isinstance(x, str | Path) else x for k, x in facts.items()}


def _partly(path: Path, kind: loading.Kind, options: loading.Options) -> Facts | None:
    with contextlib.suppress(InputError):
        if kind != "checkpoint":
            policy = loading.read(path, dataclasses.replace(options, normalizer=False))
            return _described(policy) | {"normalizer": "unknown"}
        found = _described(loading.read(path, dataclasses.replace(options, activation=_STAND_IN)))
        unknown = "activation, not recorded"
        return found | {"layers": [unknown if x == _STAND_IN else x for x in found["layers"]]}
    shapes = checkpoint_reading.array_shapes(path) if kind == "checkpoint" else {}
    lines = [f"{name} {shape}" for name, shape in shapes.items()]
    more = [f"and {len(lines) - _MOST_ARRAYS:,} more"] * (len(lines) > _MOST_ARRAYS)
    return {"arrays": lines[:_MOST_ARRAYS] + more} if lines else None


def _described(policy: Policy | MultiTaskPolicy | Team) -> Facts:
    if isinstance(policy, MultiTaskPolicy):
        tasks = {name: _described(policy.for_task(name)) for name in policy.tasks}
        return {"parameters": policy.num_params, "tasks": tasks}
    if isinstance(policy, Team):
        worker = {} if policy.worker is None else {"worker": {"": _described(policy.worker)}}
        members = {name: _described(member) for name, member in policy.items()}
        return {"parameters": policy.num_params, "agents": members} | worker
    view = policy.view
    chosen = {} if view.selection is None else {"reads": ", ".join(map(str, view.selection))}
    return {
        "task": str(policy.task or "not recorded"),
        "inputs": str(policy.observation_space),
        **chosen,
        "normalizer": _normalizer(policy),
        "layers": list(_layers(policy)),
        "memory": _memory(policy),
        "actions": f"{policy.action_space}, {policy.offers}",
        "parameters": policy.num_params,
    }


def _layers(policy: Policy) -> Iterator[str]:
    network, params, module = policy.network, policy.params, policy.built_in
    if isinstance(network, GraphNetwork):
        yield from network.layers()
    if module is None:
        return
    if isinstance(network, Recurrent):
        size = policy.seen_space.size * policy.view.history
        yield f"{network.cell.upper()} {size} -> {network.units}"
    if isinstance(module, Encoders):
        for _, height, width, channels, features in module.images:
            yield f"Nature CNN {(height, width, channels * module.frames)} -> {features}"
    for channels, side, stride in module.convolutions if isinstance(module, CNN) else ():
        yield f"convolution to {channels} channels, kernel {(side, side)}, stride {stride}"
        yield module.activation
    for name in dense_layers(params):
        yield "dense {} -> {}".format(*params[name]["kernel"].shape)
        if name != module.output_layer:
            yield module.activation
            yield from {"layer": ["layer norm"], "rms": ["RMS norm"], None: []}[module.norm]


def _memory(policy: Policy) -> str:
    size = sum(map(np.size, jax.tree.leaves(policy.initial_memory())))
    terms = ", ".join(map(str, policy.view.term_sizes))
    frames = f"{policy.view.history} frames" + (f" by term ({terms})" if terms else "")
    parts = [frames] if policy.history_size else []
    if size > policy.history_size:
        parts.append(f"a state of {size - policy.history_size:,} numbers")
    return " and ".join(parts) or "none"


def _normalizer(policy: Policy) -> str:
    if policy.normalizer is None:
        network = policy.network
        is_inside = isinstance(network, GraphNetwork) and _rescales_inputs(network.program)
        return "in the graph" if is_inside else "none"
    limit, file = (
        np.asarray(policy.normalizer.limit),
        policy.origin and policy.origin.normalizer_file,
    )
    clipped = (
        ""
        if limit.min() > 1e30
        else ", clipped"
        if np.ptp(limit)
        else f", clipped at {limit.max():g}"
    )
    return f"mean and std{clipped}" + (f", from {file}" if file else "")


def _rescales_inputs(program: Program) -> bool:
    """Whether a constant for each input is applied before any layer."""
    raw = {each.name for each in program.inputs}
    for node in program.nodes:
        if raw.isdisjoint(node.inputs) or node.operator in (
            "Conv",
            "Gemm",
            "GRU",
            "LSTM",
            "MatMul",
        ):
            continue
        sizes = [program.constants[x].size for x in node.inputs if x in program.constants]
        if (
            node.operator in ("BatchNormalization", "Div", "Mul", "Sub")
            and max(sizes, default=0) > 1
        ):
            return True
        raw.update(node.outputs)
    return False


def as_text(facts: Facts, indent: str = "") -> str:
    lines = []
    for name, value in facts.items():
        if isinstance(value, dict):
            for key, inner in value.items():
                lines += [f"{name.removesuffix('s')} {key}".strip(), as_text(inner, "  ")]
            continue
        listed = (
            value
            if isinstance(value, list)
            else [f"{value:,}" if isinstance(value, int) else value]
        )
        labels = [name.replace("normalizer", "normaliser"), *[""] * len(listed)]
        lines += [f"{indent}{label:<11} {x}" for label, x in zip(labels, listed, strict=False)]
    return printable("\n".join(lines))
