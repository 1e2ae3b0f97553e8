"""Importing a feed-forward policy from an ONNX file."""

from pathlib import Path
from typing import Any

import numpy as np

from pdjax.errors import InputError
from pdjax.formats.checks import check_acts
from pdjax.formats.descriptions import METADATA_KEY, read_action_space, read_space, read_task
from pdjax.formats.limits import read_json
from pdjax.formats.onnx.parsing import parse
from pdjax.formats.onnx.policy import as_policy, fitted
from pdjax.formats.onnx.program import Program
from pdjax.formats.onnx.weights import separate
from pdjax.formats.sb3.inputs import Inputs, lay_out
from pdjax.formats.sb3.ownership import statistics_in
from pdjax.formats.sb3.vec_normalize import Choice, Statistics, advice
from pdjax.policy.heads import Bounding
from pdjax.policy.origin import Origin
from pdjax.policy.policy import Policy
from pdjax.policy.spaces import Group


def read(path: Path, normalizer: Choice, bounding: Bounding | None) -> Policy:
    policy = _convert(path, normalizer, bounding)
    check_acts(policy)
    return policy


def _convert(path: Path, normalizer: Choice, bounding: Bounding | None) -> Policy:
    parsed, metadata = parse(path)
    program, weights = separate(parsed.folded())
    if METADATA_KEY in metadata:  # pdjax wrote it, with its normaliser and bounds inside.
        return _as_described(as_policy(program, weights, "clip"), metadata)
    policy = as_policy(program, weights, bounding)
    if normalizer is False:
        return policy
    space = policy.observation_space
    parts: Any = dict(space.parts) if isinstance(space, Group) else {None: space}
    inputs = lay_out(parts, set(), set(), frames=1)
    if normalizer is None:
        _refuse_unused_statistics(path, program, inputs)
        return policy
    found = Statistics.read(Path(normalizer).expanduser()).normalizer(inputs)
    origin = None if found is None else Origin(normalizer_file=str(normalizer))
    return policy.replace(normalizer=found, origin=origin)


def _refuse_unused_statistics(path: Path, program: Program, inputs: Inputs) -> None:
    """Stable-Baselines3's recipe leaves them out, and a graph cannot show whose they are."""
    for file in statistics_in(path.parent):
        try:
            fits = (statistics := Statistics.read(file)).normalizer(inputs) is not None
        except InputError:
            continue
        if fits and not _holds_means(program, statistics):
            raise InputError(f"{file} lies beside it, and is not part of its graph. {advice()}")


def _holds_means(program: Program, statistics: Statistics) -> bool:
    return any(
        x.size == mean.size and np.allclose(np.abs(x.ravel()), np.abs(mean.ravel()), 1e-3, 1e-6)
        for x in program.constants.values()
        for mean, _ in statistics.moments.values()
    )


def _as_described(policy: Policy, metadata: dict[str, str]) -> Policy:
    described = read_json(metadata[METADATA_KEY])
    observed = read_space(described["observation_space"])
    actions = read_action_space(described["action_space"])
    policy = fitted(policy, observed, actions)
    if (policy.observation_space, policy.action_space) != (observed, actions):
        raise InputError(
            f"its graph does not map {observed} to {actions}, as its metadata says. "
            "Export it again."
        )
    return policy.replace(task=read_task(described["task"]))
