"""One student for several tasks."""

from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from flax import struct

from pdjax.errors import InputError, require_choice
from pdjax.policy.networks import Params, dense_layers
from pdjax.policy.policy import Policy

TASK_INPUT = "task_input"


class MultiTaskPolicy(struct.PyTreeNode):
    """An MLP whose inputs are padded to the largest task's, with one more input for each task.

    `shared` holds its layers. A task's entry is its policy with only the weights that are its
    own: those of its input and, if tasks have heads, the last layer.
    """

    shared: Params
    own: dict[str, Policy]

    @property
    def tasks(self) -> tuple[str, ...]:
        return tuple(self.own)

    @property
    def num_params(self) -> int:
        return sum(x.size for x in jax.tree.leaves(self.weights))

    @property
    def weights(self) -> Params:
        return self.shared, {name: policy.params for name, policy in self.own.items()}

    def with_weights(self, weights: Params) -> "MultiTaskPolicy":
        shared, own = weights
        return MultiTaskPolicy(shared, {k: x.replace(params=own[k]) for k, x in self.own.items()})

    def for_task(self, name: str) -> Policy:
        """An ordinary policy, to act, evaluate, save or export."""
        require_choice("task", name, self.own)
        policy = self.own[name]
        params = self.shared | policy.params
        task_input, (first, *_, last) = params.pop(TASK_INPUT), dense_layers(params)
        inputs = policy.seen_space.size * policy.view.history
        params[first] = {
            "kernel": params[first]["kernel"][:inputs],
            "bias": params[first]["bias"] + task_input,
        }
        outputs = policy.head.input_size
        params[last] = jax.tree.map(lambda x: jnp.asarray(x)[..., :outputs], params[last])
        return policy.replace(params=params)

    def act(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise InputError(f"This policy serves {', '.join(self.tasks)}. Choose with for_task(name).")

    predict = act

    def __repr__(self) -> str:
        return f"MultiTaskPolicy({', '.join(self.tasks)}; {self.num_params:,} parameters)"
