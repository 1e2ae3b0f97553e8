"""Recorded arrays as other programs lay them out, turned into one row for each step."""

import math
from typing import Any

import jax
import numpy as np

from pdjax.errors import InputError
from pdjax.policy.spaces import ActionSpace

Fields = dict[str, Any]  # By `Dataset`'s names, and perhaps "dones". Each an array or a dict.
FLAGS = ("terminations", "truncations", "dones")


def has_episode_axis(fields: Fields, actions: ActionSpace | None) -> bool:
    """Whether the arrays are `[episode, step, ...]`, or `[step, environment, ...]`."""
    shape, observed = fields["actions"].shape, jax.tree.leaves(fields["observations"])
    if len(shape) < 2 or shape[1] < 2 or not observed:
        return False
    if any(x.shape[:2] not in (shape[:2], (shape[0], shape[1] + 1)) for x in observed):
        return False
    if scalars := [fields[name] for name in ("rewards", *FLAGS) if name in fields]:
        return all(x.shape in (shape[:2], (*shape[:2], 1)) for x in scalars)
    if actions is not None:
        return math.prod(shape[2:]) == math.prod(actions.shape)
    if len(shape) > 2:
        return True
    # One action a step, or one step of many actions. Those would be few, beside the steps.
    few_rows = fields["actions"].dtype.kind != "f" or shape[0] < 20 * shape[1]
    return shape[1] >= 8 and few_rows and any(x.ndim > 2 for x in observed)


def joined(fields: Fields) -> Fields:
    """One episode after another, without padding. Each row's last step ends an episode."""
    fields, shape = dict(fields), fields["actions"].shape[:2]
    whole = fields["observations"]
    if all(x.shape[1] > shape[1] for x in jax.tree.leaves(whole)):  # With the final observation.
        fields["observations"] = jax.tree.map(lambda x: x[:, :-1], whole)
        fields.setdefault("next_observations", jax.tree.map(lambda x: x[:, 1:], whole))
    for name, field in fields.items():
        if any(x.shape[:2] != shape for x in jax.tree.leaves(field)):
            raise InputError(f"{name} does not have the episodes and steps of actions, {shape}.")
    if _is_time_major(fields):
        fields = jax.tree.map(lambda x: x.swapaxes(0, 1), fields)
    kept = ~_padding(fields)
    cut = _last_of(kept) & ~_ended(fields)
    fields = jax.tree.map(lambda x: x[kept], fields)
    if not fields.keys() & {"dones", "terminations"}:
        fields["terminations"] = np.zeros(kept.sum(), bool)
    return with_both_flags(fields, cut[kept])


def with_both_flags(fields: Fields, cut: np.ndarray | None = None) -> Fields:
    """With "dones" told apart into terminations and truncations, and truncations where `cut`."""
    flags = {name: fields[name].ravel() == 1 for name in FLAGS if name in fields}
    if (dones := flags.pop("dones", None)) is not None:
        if "truncations" not in flags:
            stated = flags.get("terminations")
            flags["truncations"] = _time_limits(dones, cut) if stated is None else dones & ~stated
        flags.setdefault("terminations", dones & ~flags["truncations"])
    if cut is not None:
        flags["truncations"] = flags.get("truncations", False) | cut
    return {name: x for name, x in fields.items() if name != "dones"} | flags


def _ended(fields: Fields) -> np.ndarray:
    shape = fields["actions"].shape[:2]
    flags = [fields[name].reshape(shape) == 1 for name in FLAGS if name in fields]
    return np.asarray(np.any([np.zeros(shape, bool), *flags], axis=0))


def _last_of(kept: np.ndarray) -> np.ndarray:
    return np.asarray(kept & ~np.pad(kept[:, 1:], ((0, 0), (0, 1))))


def _is_time_major(fields: Fields) -> bool:
    """By where episodes end, or else by the axis along which some input changes least."""
    ended, kept = _ended(fields), ~_padding(fields)
    if len(ended) < 2 or ended[:, -1].all():
        return False
    if ended[-1].all():
        return True
    if not np.any(ended & kept & ~_last_of(kept)):
        return False
    parts = [x[:128, :128] for x in jax.tree.leaves(fields["observations"])]
    obs = np.concatenate([x.reshape(*x.shape[:2], -1)[..., :256] for x in parts], -1, dtype=float)
    down, across = (np.nanmean(np.abs(np.diff(obs, axis=x)), (0, 1)) + 1e-9 for x in (0, 1))
    return bool(np.max(across / down) > 1.5 * np.max(down / across))


def _padding(fields: Fields) -> np.ndarray:
    """The steps at the end of a row that hold nothing, or that come after its episode is over."""

    def until_the_end(flags: np.ndarray) -> np.ndarray:
        return np.logical_and.accumulate(flags[:, ::-1], axis=1)[:, ::-1]

    ended = _ended(fields)
    held = jax.tree.leaves([fields.get(x) for x in ("observations", "actions", "rewards")])
    empty = [((x == 0) | np.isnan(x)).reshape(*ended.shape, -1).all(-1) for x in held]
    after_an_end = np.pad(ended[:, :-1], ((0, 0), (1, 0)))
    # The final observation may stand in the first step of padding.
    idle = np.all(empty[len(jax.tree.leaves(fields["observations"])) :], axis=0) & after_an_end
    return until_the_end(np.all(empty, axis=0) | idle | (ended & after_an_end))


def _time_limits(dones: np.ndarray, cut: np.ndarray | None) -> np.ndarray:
    """Which episodes a limit ended: the longest, if more have that length than nearly so."""
    ends = np.flatnonzero(dones if cut is None else dones | cut)
    lengths, limited = np.diff(ends, prepend=-1), np.zeros(len(dones), bool)
    longest = lengths == lengths.max(initial=0)
    nearly = ~longest & (lengths >= 0.9 * lengths.max(initial=0))
    limited[ends[longest]] = longest.sum() > max(int(nearly.sum()), 1)
    return limited
