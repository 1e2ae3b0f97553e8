"""Pruned networks. A pruned weight is an exact zero in the kernel of a dense layer."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pdjax.policy.networks import ACTIVATIONS, MLP, FeedForward, Params, dense_layers
from pdjax.policy.policy import Policy


def marked_as_pruned(policy: Policy) -> Policy:
    assert policy.built_in is not None
    return policy.replace(network=FeedForward(policy.built_in.clone(pruned=True)))


def sparing_pruned(policy: Policy, params: Params, rate: Any) -> Any:
    """`rate`, a number or one for each part of `params`, made zero for each pruned weight."""
    if not policy.is_pruned:
        return rate
    rates = jax.tree.broadcast(rate, params)
    for name in dense_layers(params):
        rates[name]["kernel"] *= params[name]["kernel"] != 0
    return rates


def pruned_to(params: Params, importance: Params, size: Array) -> Params:
    """`params` without its least important weights, so that at most `size` parameters are left.

    A unit that nothing reads will be removed, so its bias does not count.
    """
    names = dense_layers(params)
    kernels = [params[name]["kernel"] for name in names]
    scores = [
        jnp.where(k != 0, importance[n]["kernel"], -1) for n, k in zip(names, kernels, strict=True)
    ]
    # A hidden bias ranks just ahead of the best weight that reads its unit.
    biases = [score.max(1) for score in scores[1:]]
    ranks = jnp.argsort(jnp.argsort(-jnp.concatenate([x.ravel() for x in (*biases, *scores)])))
    fits = ranks[sum(map(len, biases)) :] < size - kernels[-1].shape[1]
    kept = jnp.split(fits, np.cumsum([kernel.size for kernel in kernels[:-1]], dtype=int))
    return params | {
        name: params[name] | {"kernel": jnp.where(keep.reshape(kernel.shape), kernel, 0)}
        for name, kernel, keep in zip(names, kernels, kept, strict=True)
    }


def without_dead_units(policy: Policy) -> Policy:
    """The same function from a plain MLP, less the units that are constant or are never read."""
    assert isinstance(policy.network, FeedForward) and type(policy.network.module) is MLP
    module, names = policy.network.module, dense_layers(policy.params)
    kernels, biases = (
        [np.array(policy.params[name][part]) for name in names] for part in ("kernel", "bias")
    )
    for index in range(len(module.hidden)):
        constant = ~kernels[index].any(0)
        outputs = np.asarray(ACTIVATIONS[module.activation](jnp.asarray(biases[index])))
        biases[index + 1] += outputs[constant] @ kernels[index + 1][constant]
        kernels[index + 1][constant] = 0
    for index in reversed(range(len(module.hidden))):
        read = np.asarray(kernels[index + 1].any(1))
        kernels[index][:, ~read] = 0
        read[0] |= not read.any()  # A layer cannot be empty.
        kernels[index], biases[index] = kernels[index][:, read], biases[index][read]
        kernels[index + 1] = kernels[index + 1][read]
    params = {
        name: {"kernel": kernel, "bias": bias}
        for name, kernel, bias in zip(names, kernels, biases, strict=True)
    }
    module = module.clone(hidden=tuple(map(len, biases[:-1])), pruned=True)
    return policy.replace(params=jax.device_put(params), network=FeedForward(module))
