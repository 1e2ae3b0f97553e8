"""Whether a policy that was read from a file is whole, and can act."""

import functools
from typing import Any

import jax
import numpy as np
from flax import traverse_util

from pdjax.errors import InputError, require_between, require_count
from pdjax.formats.descriptions import require_usable_bounds
from pdjax.policy.heads import Head
from pdjax.policy.networks import FeedForward
from pdjax.policy.policy import Policy
from pdjax.policy.recurrent import Recurrent
from pdjax.policy.spaces import Box, Group, Space


def array_tree(policy: Policy) -> dict[str, Any]:
    normalizer = policy.normalizer._asdict() if policy.normalizer is not None else {}
    return {"params": policy.params, "normalizer": normalizer}


def by_name(tree: dict[str, Any]) -> dict[str, Any]:
    return dict(traverse_util.flatten_dict(tree, sep="/"))


def require_finite(arrays: dict[str, np.ndarray]) -> None:
    for name, array in arrays.items():
        if not np.isfinite(array).all():
            raise InputError(f"{name} holds NaN or infinity. Use a policy from before it diverged.")


def check_arrays(policy: Policy) -> None:
    """Refuse a policy whose arrays are not finite, or not as its description says."""
    network, size = policy.network, policy.seen_space.size
    _check_head(policy.head)
    tree, wanted, outputs = array_tree(policy), dict[str, Any](), policy.head.input_size
    if isinstance(network, FeedForward | Recurrent):
        weights, outputs = _shapes(network, size * policy.view.history)
        wanted |= weights
    else:
        del tree["params"]  # A graph's are checked as it is built.
    if policy.normalizer is not None:
        allowed = (), (size,), (policy.view.history, size)
        for name, field in policy.normalizer._asdict().items():
            wanted[f"normalizer/{name}"] = (
                np.shape(field) if np.shape(field) in allowed else (size,)
            )
    arrays = by_name(tree)
    require_finite(arrays)
    found = {name: array.shape for name, array in arrays.items()}
    for name in sorted(wanted | found):
        if wanted.get(name) != found.get(name):
            raise InputError(f"{name} has shape {found.get(name)} in place of {wanted.get(name)}.")
    if outputs != policy.head.input_size:
        raise InputError(f"its {outputs} outputs do not fit {policy.action_space} actions.")
    check_acts(policy)


def check_acts(policy: Policy) -> None:
    """Trace one sampled step, so that a contradiction shows while the file can still be blamed."""
    key = jax.ShapeDtypeStruct((2,), np.uint32)
    _sampled_step.eval_shape(policy.replace(task=None), _like(policy.observation_space), key)


@jax.jit
def _sampled_step(policy: Policy, obs: Any, key: jax.Array) -> Any:
    return policy.step(obs, policy.initial_memory(), key=jax.random.wrap_key_data(key))


def _like(space: Space) -> Any:
    if isinstance(space, Group):
        return {key: _like(part) for key, part in space.parts}
    return jax.ShapeDtypeStruct(space.shape, np.float32 if isinstance(space, Box) else np.int32)


@functools.lru_cache(maxsize=64)  # A team's members, and a student's tasks, mostly share one.
def _shapes(network: FeedForward | Recurrent, inputs: int) -> tuple[dict[str, Any], int]:
    """Of the network's weights, by name; and the count of its outputs."""

    def variables_and_outputs(row: jax.Array) -> tuple[Any, jax.Array]:
        params = network.init(jax.random.key(0), inputs)
        return {"params": params}, network.apply(params, row, network.initial_memory((1,)))[0]

    row = jax.ShapeDtypeStruct((1, inputs), np.float32)
    variables, outputs = jax.eval_shape(variables_and_outputs, row)
    return {name: x.shape for name, x in by_name(variables).items()}, outputs.shape[-1]


def _check_head(head: Head) -> None:
    is_real = isinstance(head.space, Box)
    require_usable_bounds(head.space)
    require_count("quantiles", head.quantiles, most=1 if is_real else 2**31 - 1)
    require_between("epsilon", head.epsilon, 0, 1)
    if head.mean_limit is not None and not head.mean_limit >= 0:
        raise InputError(f"the limit on its mean is {head.mean_limit}.")
    if head.kind in (("logits", "q_values") if is_real else ("gaussian",)):
        raise InputError(f"a {head.kind} head cannot give {head.space} actions.")
