"""The one policy type: teachers, students and imports are all a `Policy`."""

from typing import Any

import jax
import numpy as np
from flax import struct, traverse_util
from jax import Array

from pdjax.errors import InputError
from pdjax.policy.heads import Head, Prediction
from pdjax.policy.networks import MLP, SPREAD, Memory, Network, Params, dense_layers
from pdjax.policy.normalizer import Normalizer
from pdjax.policy.spaces import ActionSpace, Observation, Shape, Space
from pdjax.policy.task import Task


class Policy(struct.PyTreeNode):
    """Raw observations in, the environment's actions out.

    An observation is flattened as `observation_space` says, normalised, passed through
    `network` and turned into an action by `head`. Weights and normaliser are the pytree's
    leaves; the rest is static.
    """

    params: Params
    normalizer: Normalizer | None
    network: Network = struct.field(pytree_node=False)
    head: Head = struct.field(pytree_node=False)
    observation_space: Space = struct.field(pytree_node=False)
    task: Task | None = struct.field(pytree_node=False, default=None)

    @property
    def action_space(self) -> ActionSpace:
        return self.head.space

    @property
    def offers(self) -> str:
        """One of deterministic, gaussian, squashed_gaussian, logits and q_values."""
        squashed = self.head.kind == "gaussian" and self.head.bounding == "tanh"
        return "squashed_gaussian" if squashed else self.head.kind

    @property
    def is_pruned(self) -> bool:
        module = getattr(self.network, "module", None)
        return isinstance(module, MLP) and module.pruned

    @property
    def num_params(self) -> int:
        """The weights and biases that the deterministic action needs; not pruned weights."""
        named = traverse_util.flatten_dict(self.params)
        count = sum(int(np.size(leaf)) for path, leaf in named.items() if path[0] != SPREAD)
        pruned = dense_layers(self.params) if self.is_pruned else []
        return count - sum(int(np.sum(np.asarray(named[name, "kernel"]) == 0)) for name in pruned)

    def initial_memory(self, batch_shape: Shape = ()) -> Memory:
        return self.network.initial_memory(tuple(batch_shape))

    def predict(self, obs: Observation, memory: Memory = ()) -> tuple[Prediction, Memory]:
        return self.predict_flat(self.observation_space.flatten(obs), memory)

    def predict_flat(self, inputs: Array, memory: Memory = ()) -> tuple[Prediction, Memory]:
        if self.normalizer is not None:
            inputs = self.normalizer(inputs)
        # Accelerators round float32 products by default, which changes actions.
        with jax.default_matmul_precision("highest"):
            outputs, memory = self.network.apply(self.params, inputs, memory)
        return self.head.predict(outputs), memory

    def step(
        self, obs: Observation, memory: Memory, *, key: Array | None = None
    ) -> tuple[Any, Memory]:
        """The action and the next memory; sampled if there is a `key`.

        JAX arrays give a JAX action. Anything else gives NumPy, which Gymnasium accepts.
        """
        obs = np.asarray(obs) if isinstance(obs, list) else obs
        action, memory = _step(self, obs, memory, key)
        given = jax.tree.leaves(obs)
        if isinstance(action, jax.core.Tracer) or any(isinstance(x, Array) for x in given):
            return action, memory
        return np.array(action)[()], memory

    def act(self, obs: Observation, *, key: Array | None = None) -> Any:
        """The action for one observation, or for any batch of them."""
        if jax.tree.leaves(self.initial_memory()):
            raise InputError(
                "This policy has memory, so act() cannot serve it. Use memory = "
                "policy.initial_memory(), then action, memory = policy.step(obs, memory)."
            )
        return self.step(obs, (), key=key)[0]

    def __repr__(self) -> str:
        return (
            f"Policy({self.observation_space} -> {self.action_space}, {self.offers}, "
            f"{self.num_params:,} parameters" + (f", for {self.task})" if self.task else ")")
        )


@jax.jit
def _step(
    policy: Policy, obs: Observation, memory: Memory, key: Array | None
) -> tuple[Array, Memory]:
    prediction, memory = policy.predict(obs, memory)
    return prediction.action if key is None else policy.head.sample(key, prediction), memory
