"""Importing a policy from an ONNX file."""

from pathlib import Path

from pdjax.errors import InputError
from pdjax.formats.checks import check_acts
from pdjax.formats.descriptions import METADATA_KEY, read_action_space, read_space, read_task
from pdjax.formats.graph.importing import imported
from pdjax.formats.graph.policy import fitted
from pdjax.formats.graph.wiring import Wiring
from pdjax.formats.limits import read_json
from pdjax.formats.onnx.parsing import parse
from pdjax.formats.sb3.vec_normalize import Choice
from pdjax.policy.heads import Bounding
from pdjax.policy.policy import Policy


def read(path: Path, normalizer: Choice, bounding: Bounding | None, wiring: Wiring) -> Policy:
    program, metadata = parse(path, wiring)
    if METADATA_KEY not in metadata:
        return imported(program, path, normalizer, bounding)
    # pdjax wrote it, with its normaliser and bounds inside.
    policy = _as_described(imported(program, path, False, "clip"), metadata)
    check_acts(policy)
    return policy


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
