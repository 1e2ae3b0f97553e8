"""The one policy type: teachers, students and imports are all a `Policy`."""

import dataclasses
import functools
import math
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util
from jax import Array
from numpy.typing import ArrayLike

from pdjax.errors import InputError
from pdjax.policy.heads import Head, Prediction
from pdjax.policy.networks import LOG_STD, MLP, Memory, Network, Params, dense_layers
from pdjax.policy.normalizer import Normalizer
from pdjax.policy.origin import Origin
from pdjax.policy.reading import Reading
from pdjax.policy.recurrent import Recurrent
from pdjax.policy.spaces import (
    ActionSpace,
    Box,
    Observation,
    Shape,
    Space,
    as_arrays,
    batch_shape_of,
)
from pdjax.policy.task import Task
from pdjax.policy.view import Sensors, View, stack_frames, stack_memory_size

_STATIC = {"static": True}


@functools.partial(jax.tree_util.register_dataclass, drop_fields=["origin"])
@dataclasses.dataclass(frozen=True)
class Policy:
    """Raw observations in, the environment's actions out.

    An observation is flattened as `observation_space` says, cut down to `view`, normalised,
    passed through `network` and turned into an action by `head`. Weights and normaliser are the
    pytree's leaves; the rest is static. `origin` is no part of the pytree, so teachers of one
    shape share compiled code, and a policy that comes out of training has none.
    """

    params: Params
    normalizer: Normalizer | None
    network: Network = dataclasses.field(metadata=_STATIC)
    head: Head = dataclasses.field(metadata=_STATIC)
    observation_space: Space = dataclasses.field(metadata=_STATIC)
    task: Task | None = dataclasses.field(metadata=_STATIC, default=None)
    view: View = dataclasses.field(metadata=_STATIC, default=View())
    sensors: Sensors = dataclasses.field(metadata=_STATIC, default=Sensors())
    origin: Origin | None = None
    reading: Reading = dataclasses.field(metadata=_STATIC, default=Reading())

    def replace(self, **changes: Any) -> Self:
        """A copy with these fields changed. Other weights do not inherit the origin."""
        if "params" in changes:
            changes.setdefault("origin", None)
        return dataclasses.replace(self, **changes)

    @property
    def seen_space(self) -> Space:
        """The part of an observation that the policy reads."""
        return self.view.space(self.observation_space)

    @property
    def history_size(self) -> int:
        """How much of the memory, from its start, holds earlier frames."""
        return stack_memory_size(self.view.history, self.seen_space.size)

    @property
    def padding(self) -> Any:
        """The frame that stands for the time before an episode; None for its first."""
        if self.view.padding == "mean" and self.normalizer is not None:
            return self.normalizer.mean
        return None if self.view.padding == "first" else np.zeros((), np.float32)

    @property
    def has_memory(self) -> bool:
        return bool(jax.tree.leaves(self.initial_memory()))

    @property
    def action_space(self) -> ActionSpace:
        return self.head.space

    @property
    def offers(self) -> str:
        """One of deterministic, gaussian, squashed_gaussian, logits and q_values."""
        squashed = self.head.kind == "gaussian" and self.head.bounding == "tanh"
        return "squashed_gaussian" if squashed else self.head.kind

    @property
    def built_in(self) -> MLP | None:
        """The network's dense layers, unless it is the user's own or an imported graph."""
        module = getattr(self.network, "module", None)
        return module if isinstance(module, MLP) else None

    @property
    def is_pruned(self) -> bool:
        return self.built_in is not None and self.built_in.pruned

    @property
    def num_params(self) -> int:
        """The weights and biases that the deterministic action needs; not pruned weights."""
        named = traverse_util.flatten_dict(self.params)
        count = sum(int(np.size(leaf)) for path, leaf in named.items() if path[0] != LOG_STD)
        pruned = dense_layers(self.params) if self.is_pruned else []
        return count - sum(int(np.sum(np.asarray(named[name, "kernel"]) == 0)) for name in pruned)

    def initial_memory(self, batch_shape: Shape = ()) -> Memory:
        own = self.network.initial_memory(tuple(batch_shape))
        if not self.history_size:
            return own
        return _joined(jnp.zeros((*batch_shape, self.history_size), jnp.float32), own)

    def forward(self, obs: Observation, memory: Memory = ()) -> tuple[Prediction, Memory]:
        return self.forward_flat(self.observation_space.flatten(obs), memory)

    def forward_flat(self, inputs: Array, memory: Memory = ()) -> tuple[Prediction, Memory]:
        inputs, earlier, own = self.network_inputs(inputs, memory)
        # Accelerators round float32 products by default, which changes actions.
        with jax.default_matmul_precision("highest"):
            outputs, own = self.network.apply(self.params, inputs, own)
        return self.head.predict(outputs), own if earlier is None else _joined(earlier, own)

    def forward_sequence(self, inputs: Array, recorded: Memory, breaks: Array) -> Prediction:
        """For flat, time-major `inputs` of a recurrent policy, whose axes are merged in the answer.

        At the first step and at `breaks`, the `recorded` memory takes over.
        """
        assert isinstance(self.network, Recurrent)
        inputs, _, recorded = self.network_inputs(inputs, recorded)
        with jax.default_matmul_precision("highest"):
            outputs = self.network.unroll(self.params, inputs, recorded, breaks)
        return self.head.predict(outputs.reshape(-1, outputs.shape[-1]))

    def network_inputs(self, flat: Array, memory: Memory) -> tuple[Array, Array | None, Memory]:
        """What the network reads; the next memory of frames, if any; and the network's memory."""
        inputs, earlier, memory = self.frames(flat, memory)
        if self.normalizer is not None:
            inputs = self.normalizer(inputs)
        return self.view.laid_out(inputs) if self.history_size else inputs, earlier, memory

    def frames(self, flat: Array, memory: Memory) -> tuple[Array, Array | None, Memory]:
        """The same before the normaliser, and with an axis of frames if there is a history."""
        frame = self.view.frame(self.observation_space, flat)
        if not self.history_size:
            return frame, None, memory
        earlier, memory = jnp.split(memory, [self.history_size], -1)
        return *stack_frames(frame, earlier, self.padding), memory

    def with_stacked_input(self) -> Self:
        """The same network for a caller that keeps the history, and passes it as one vector."""
        if not self.history_size:
            raise InputError("This policy reads single frames. Distil one that has a history.")
        shape, normalizer = (self.view.history, self.seen_space.size), self.normalizer
        if normalizer is not None:
            fields = (self.view.laid_out(jnp.broadcast_to(x, shape)) for x in normalizer)
            normalizer = Normalizer(*fields)
        return self.replace(
            normalizer=normalizer,
            observation_space=Box((math.prod(shape),)),
            task=None,
            view=View(),
            sensors=Sensors(),
        )

    def step(
        self, obs: Observation, memory: Memory, *, key: Array | np.ndarray | None = None
    ) -> tuple[Any, Memory]:
        """The action and the next memory; sampled if there is a `key`.

        JAX arrays give a JAX action. Anything else gives NumPy, which Gymnasium accepts.
        """
        obs = as_arrays(obs, self.observation_space)
        action, memory = self._step(obs, memory, key)
        given = jax.tree.leaves(obs)
        if isinstance(action, jax.core.Tracer) or any(isinstance(x, Array) for x in given):
            return action, memory
        return np.array(action)[()], memory

    def _step(self, obs: Observation, memory: Memory, key: Any) -> tuple[Array, Memory]:
        answer: tuple[Array, Memory] = _compiled_step(self, obs, memory, key)
        return answer

    def act(self, obs: Observation, *, key: Array | None = None) -> Any:
        """The action for one observation, or for any batch of them."""
        if self.has_memory:
            raise InputError(
                "This policy has memory, so act() cannot serve it. Use memory = "
                "policy.initial_memory(), then action, memory = policy.step(obs, memory)."
            )
        return self.step(obs, (), key=key)[0]

    def predict(
        self,
        obs: Observation,
        state: Memory | None = None,
        episode_start: ArrayLike | None = None,
        deterministic: bool = True,
    ) -> tuple[np.ndarray, Memory | None]:
        """The action and the next state as NumPy, in Stable-Baselines3's convention.

        Args:
            obs: One observation, or a batch of them.
            state: What the last call returned; None at first, and for a policy without memory.
            episode_start: For each observation, whether an episode starts with it.
            deterministic: False samples, with noise that `numpy.random.seed` decides.
        """
        obs = as_arrays(obs, self.observation_space)
        restarts = episode_start is not None and np.any(episode_start)
        if state is None or restarts:
            state = self._restarted(
                batch_shape_of(obs, self.observation_space), state, episode_start
            )
        # The generator that Stable-Baselines3's set_random_seed seeds.
        key = None if deterministic else np.random.randint(2**32, size=2, dtype=np.uint32)  # noqa: NPY002
        action, state = jax.tree.map(np.array, self.step(obs, state, key=key))
        return action, state if jax.tree.leaves(state) else None

    def _restarted(self, batch_shape: Shape, memory: Memory | None, starts: Any) -> Memory:
        fresh = self.initial_memory(batch_shape)
        if memory is None:
            return fresh
        if np.size(starts) not in (1, math.prod(batch_shape)):
            raise InputError(
                f"episode_start has {np.size(starts)} entries. Give one for each of the "
                f"{math.prod(batch_shape)} observations."
            )
        starts = np.resize(starts, batch_shape)

        def chosen(new: Array, old: Array) -> np.ndarray:
            return np.where(starts.reshape(batch_shape + (1,) * (new.ndim - starts.ndim)), new, old)

        return jax.tree.map(chosen, fresh, memory)

    def __repr__(self) -> str:
        return (
            f"Policy({self.observation_space} -> {self.action_space}, {self.offers}, "
            f"{self.num_params:,} parameters" + (f", for {self.task})" if self.task else ")")
        )


def _joined(frames: Array, own: Memory) -> Array:
    """One flat array, as exports have it."""
    return jnp.concatenate([frames, *jax.tree.leaves(own)], -1)


def stepped(
    policy: Policy, obs: Observation, memory: Memory, key: Array | None
) -> tuple[Array, Memory]:
    prediction, memory = policy.forward(obs, memory)
    return prediction.action if key is None else policy.head.sample(key, prediction), memory


_compiled_step = jax.jit(stepped)
