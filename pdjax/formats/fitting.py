"""Giving an imported policy the spaces of its task, and what had to be assumed for that."""

import dataclasses
from typing import Any

import numpy as np

from pdjax.formats.graph import policy as graph
from pdjax.policy.heads import Bounding, Head
from pdjax.policy.policy import Policy
from pdjax.policy.reading import Reading
from pdjax.policy.spaces import ActionSpace, Box, Discrete, Group, Space


def fitted(policy: Policy, observed: Space, actions: ActionSpace) -> Policy:
    """With a task's spaces for its own, as far as it fits them. Most policies know theirs."""
    if policy.reading.is_open:
        space, note = _vector_in(observed, policy)
        head, *others = _heads(policy.head, policy.reading.boundings, actions)
        reading = Reading(other_heads=tuple(others), input_note=note)
        policy = policy.replace(observation_space=space, head=head, reading=reading)
    return graph.fitted(policy, observed, actions)


def _vector_in(given: Space, policy: Policy) -> tuple[Space, str]:
    parts, groups = dict(given.parts) if isinstance(given, Group) else {}, policy.reading.groups
    size = policy.observation_space.size
    if groups and parts.keys() >= set(groups):
        named = Group(tuple((key, parts[key]) for key in groups))  # In their order.
        return named if named.size == size else policy.observation_space, ""
    if len(groups) > 1 and parts:  # Their order here is unknown.
        return policy.observation_space, ""
    found = graph.fitting_part(given, lambda space: space.size == size)
    return found or (policy.observation_space, "")


def _heads(own: Head, boundings: tuple[Bounding, ...], actions: ActionSpace) -> list[Head]:
    """Those that act differently on the task."""
    if type(own.space) is not type(actions) or own.space.size != actions.size:
        return [own]
    if isinstance(own.space, Discrete) or isinstance(actions, Discrete):
        # A flat list of scores does not show how it splits into several choices.
        is_same = not own.space.shape or own.space == actions
        return [dataclasses.replace(own, space=actions) if is_same else own]
    low, high = actions.bounds
    if np.all(low == -1) and np.all(high == 1):
        boundings = tuple(dict.fromkeys("clip" if x == "scale" else x for x in boundings))
    return [_real_head(own, own.space, x, actions) for x in boundings] or [own]


def _real_head(own: Head, space: Box, bounding: Bounding, actions: Box) -> Head:
    head = Head(actions, own.kind, bounding)
    if not np.isfinite(actions.low + actions.high).any():
        limit = space.high[0] if bounding == "clip" else 1
        bounded = Box.between(-limit, limit, actions.shape)
        return head if np.isinf(limit) else dataclasses.replace(head, space=bounded)
    is_tighter = own.bounding == bounding == "clip" and space.high[0] < np.abs(actions.bounds).max()
    return dataclasses.replace(head, mean_limit=space.high[0]) if is_tighter else head


def assumed(policy: Policy) -> tuple[str, ...]:
    """What `fitted` had to assume about a policy, as notes for a report."""
    return tuple(filter(None, (policy.reading.input_note, policy.reading.bounding_note)))


def readings_of(policy: Policy) -> list[Policy]:
    """A policy for each head that is still open, its own first. In them the choice is made."""
    if not (others := policy.reading.other_heads):
        return [policy]
    settled = _with(policy, other_heads=())
    return [settled.replace(head=head) for head in (policy.head, *others)]


def with_bounding_note(policy: Policy, note: str) -> Policy:
    return _with(policy, bounding_note=note)


def _with(policy: Policy, **changes: Any) -> Policy:
    return policy.replace(reading=dataclasses.replace(policy.reading, **changes))
