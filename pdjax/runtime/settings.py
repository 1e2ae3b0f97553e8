"""Telling whether a checkpoint is of this job, and naming what differs."""

import hashlib
import re
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
import optax

from pdjax.core.config import Settings
from pdjax.core.optimizers import describe_optimizer
from pdjax.core.python.policy import PythonPolicy
from pdjax.envs.base import Env
from pdjax.errors import InputError, option
from pdjax.runtime.learners import parts_of

FREE_TO_CHANGE = ("max_samples", "patience")  # They only say when to stop.
_DIGEST = "teacher, starting policy or dataset"
_WITHOUT_WEIGHTS = Settings | Env | PythonPolicy
_MOST_NAMED = 4
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")


def settings_of(tree: Any) -> dict[str, str]:
    """The tasks and configs in `tree` as text, and a digest of its arrays."""
    envs = parts_of(tree, Env)
    settings = {
        "env": ", ".join(map(repr, envs)),
        "max_episode_steps": ", ".join(str(env.max_episode_steps) for env in envs),
        "wrappers": ", ".join(" around ".join(env.wrappers) or "none" for env in envs),
    }
    for config in parts_of(tree, Settings):
        settings["config"] = type(config).__name__
        settings |= as_settings(config.as_dict())
    digest = hashlib.sha256()
    for leaf in jax.tree.leaves(tree, lambda node: isinstance(node, _WITHOUT_WEIGHTS)):
        if not isinstance(leaf, _WITHOUT_WEIGHTS):
            digest.update(np.ascontiguousarray(leaf).data)
    return settings | {_DIGEST: digest.hexdigest()[:12]}


def as_settings(values: Mapping[str, Any]) -> dict[str, str]:
    return {name: _text(value) for name, value in values.items()}


def require_same(saved: Mapping[str, str], ours: Mapping[str, str]) -> None:
    """A setting that is newer than the checkpoint cannot differ."""
    saved, ours = ({k: _ADDRESS.sub("", x) for k, x in each.items()} for each in (saved, ours))
    differing = [name for name in saved if saved[name] != ours.get(name)]
    differing = [name for name in differing if name not in FREE_TO_CHANGE]
    if "config" in differing:  # Its fields would only distract.
        differing = ["config"]
    if differing:
        found = "; ".join(
            f"{option(name)}={saved[name]}, but this job has {ours.get(name)}"
            for name in differing[:_MOST_NAMED]
        )
        raise InputError(f"it has {found}. Use its settings, or another folder.")
    if int(ours.get("max_samples", 0)) < int(saved.get("max_samples", 0)):
        raise InputError(
            f"it has {option('max_samples', int(saved['max_samples']))}, but this job has "
            f"{ours['max_samples']}. A job can go on with a higher one, and not with a lower one."
        )


def _text(value: Any) -> str:
    if isinstance(value, optax.GradientTransformation):
        return describe_optimizer(value)
    if isinstance(value, tuple) and any(map(callable, value)):  # Their reprs hold addresses.
        return f"({', '.join(map(_text, value))})"
    return getattr(value, "__qualname__", None) or repr(
        value.item() if isinstance(value, np.generic) else value
    )
