"""A graph that another library wrote as a policy, with any statistics that lie outside it."""

from pathlib import Path
from typing import Any

import numpy as np

from pdjax.errors import InputError
from pdjax.formats.checks import check_acts
from pdjax.formats.graph.policy import as_policy
from pdjax.formats.graph.program import Program
from pdjax.formats.graph.weights import separate
from pdjax.formats.sb3.inputs import Inputs, lay_out
from pdjax.formats.sb3.ownership import statistics_in
from pdjax.formats.sb3.vec_normalize import Choice, Statistics, advice
from pdjax.policy.heads import Bounding
from pdjax.policy.origin import Origin
from pdjax.policy.policy import Policy
from pdjax.policy.spaces import Group


def imported(parsed: Program, path: Path, normalizer: Choice, bounding: Bounding | None) -> Policy:
    program, weights = separate(parsed.folded())
    policy = _normalized(as_policy(program, weights, bounding), program, path, normalizer)
    check_acts(policy)
    return policy


def _normalized(policy: Policy, program: Program, path: Path, normalizer: Choice) -> Policy:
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
