"""A `Policy` whose answers come from Python code, called from inside compiled programs."""

import dataclasses
import functools
import itertools
import weakref
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_batching import custom_vmap

from pdjax.core.python.calls import Call, rows_of
from pdjax.core.python.episodes import EpisodeCopies
from pdjax.core.python.hidden_state import HiddenStateCheck
from pdjax.envs.callbacks import Guard, call_host, is_tracing
from pdjax.errors import InputError
from pdjax.policy.heads import Head, Prediction
from pdjax.policy.networks import Memory
from pdjax.policy.policy import Policy, stepped
from pdjax.policy.spaces import Observation, Shape, Space, as_arrays
from pdjax.policy.wrap import HasSpaces, unflatten

_numbers = itertools.count()
# Compiled code knows a controller only by its number, so it serves others and keeps none alive.
_controllers = weakref.WeakValueDictionary[int, "Controller"]()


class Controller:
    """The user's function, and all that is known of it on the host."""

    def __init__(
        self, function: Callable[..., Any], call: Call, keeps_state: bool, num_params: int
    ) -> None:
        self.call, self.num_params, self.number = call, num_params, next(_numbers)
        self.guard: Guard | None = None
        self._function, self._check = function, HiddenStateCheck(function, call)
        self._copies = EpisodeCopies(function, call) if keeps_state else None
        self.initial_memory = np.zeros((), np.int32) if keeps_state else call.memory
        _controllers[self.number] = self

    def start_job(self) -> None:
        """The user may have changed the function since the last one."""
        self._check = HiddenStateCheck(self._function, self.call)
        self._copies = self._copies and EpisodeCopies(self._function, self.call)

    def answer(
        self, results: Any, obs: Observation, memory: Memory, wanted: np.ndarray, is_evaluated: bool
    ) -> None:
        """Fills in the `wanted` rows. One with a NaN is the task's fault, and is not asked."""
        for part in jax.tree.leaves(obs):
            wanted = wanted & np.isfinite(part).reshape(len(part), -1).all(1)
        jax.tree.map(np.copyto, results[1], memory)
        if not len(rows := wanted.nonzero()[0]):
            return
        obs, memory = rows_of((obs, memory), rows)
        if self._copies is not None:
            answers = self._copies.answer(obs, memory, rows, is_evaluated)
        elif self.guard is not None:
            answers = self._check.answer(obs, memory)
        else:  # The user's own loop.
            answers = self.call(self._function, obs, memory)
        for result, answer in zip(*map(jax.tree.leaves, (results, answers)), strict=True):
            result[rows] = answer


@dataclasses.dataclass(frozen=True)
class PythonNetwork:
    """All that compiled code depends on."""

    width: int  # Of an answer.
    chooses: bool
    batched: bool
    is_evaluated: bool = False


@functools.partial(jax.tree_util.register_dataclass, drop_fields=["origin", "own"])
@dataclasses.dataclass(frozen=True, repr=False)
class PythonPolicy(Policy):
    """Its params are its controller's number, its initial memory and any rows that are wanted."""

    network: PythonNetwork = dataclasses.field(metadata={"static": True})  # type: ignore[assignment]
    own: Controller | None = None  # Only its number passes through `jit`.

    on_the_host = True

    @staticmethod
    def of(controller: Controller, env: HasSpaces) -> "PythonPolicy":
        call = controller.call
        params = {"number": np.int32(controller.number), "memory": controller.initial_memory}
        network = PythonNetwork(call.width, call.chooses, call.batched)
        space = call.observation_space
        return PythonPolicy(params, None, network, call.head, space, env.task, own=controller)

    @property
    def controller(self) -> Controller:
        return self.own or _numbered(self.params["number"])

    @property
    def num_params(self) -> int:
        return self.controller.num_params

    def initial_memory(self, batch_shape: Shape = ()) -> Memory:
        return jax.tree.map(
            lambda x: jnp.broadcast_to(x, (*batch_shape, *x.shape)), self.params["memory"]
        )

    def guard_with(self, guard: Guard | None) -> None:
        self.controller.guard = guard

    def forward(self, obs: Observation, memory: Memory = ()) -> tuple[Prediction, Memory]:
        """Observations reach the function with their own structure and dtypes."""
        obs = as_arrays(obs, self.observation_space)
        wanted = np.ones(_batch_shape(self.observation_space, obs), bool)
        given = self.params["number"], obs, memory, self.params.get("wanted", wanted)
        if is_tracing() or any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(given)):
            outputs, memory = self._staged()(*given)
        else:
            outputs, memory = self._ask(*given)
        return _predict(self.head, self.network.chooses, outputs), memory

    def forward_flat(self, inputs: Array, memory: Memory = ()) -> tuple[Prediction, Memory]:
        rows = inputs.reshape(-1, inputs.shape[-1])
        obs = jax.vmap(functools.partial(unflatten, self.observation_space))(rows)
        shaped = jax.tree.map(lambda x: x.reshape(*inputs.shape[:-1], *x.shape[1:]), obs)
        return self.forward(shaped, memory)

    def _step(self, obs: Observation, memory: Memory, key: Any) -> tuple[Array, Memory]:
        """Not compiled, so that an exception reaches the caller as it is."""
        return stepped(self, obs, memory, key)

    def _staged(self) -> Callable[..., Any]:
        """Under `vmap` it is still one call, with a larger batch."""
        staged = custom_vmap(self._ask)

        @staged.def_vmap
        def merged(size: int, is_mapped: Any, number: Array, *rest: Any) -> tuple[Any, Any]:
            if is_mapped[0]:
                raise InputError("Python policies cannot be stacked for vmap.")
            rest = jax.tree.map(
                lambda x, mapped: x if mapped else jnp.broadcast_to(x, (size, *x.shape)),
                rest,
                tuple(is_mapped[1:]),
            )
            answer = staged(number, *rest)
            return answer, jax.tree.map(lambda _: True, answer)

        return staged

    def _ask(self, number: Array, obs: Observation, memory: Memory, wanted: Array) -> Any:
        def on_host(results: Any, number: np.ndarray, *leaves: np.ndarray) -> None:
            results, given = jax.tree.map(
                lambda x: x.reshape(-1, *x.shape[rank:]), (results, structure.unflatten(leaves))
            )
            controller = own or _numbered(number)
            obs, memory, wanted = given
            run = functools.partial(controller.answer, results, obs, memory, wanted, is_evaluated)
            if controller.guard is None:
                run()
            else:
                controller.guard.run(run)

        # A program that closes over the policy keeps its controller alive.
        own, is_evaluated, rank = self.own, self.network.is_evaluated, wanted.ndim
        leaves = jax.tree.leaves((obs, memory, wanted))
        structure: Any = jax.tree.structure((obs, memory, wanted))
        outputs = jax.ShapeDtypeStruct((*wanted.shape, self.network.width), np.float32)
        later = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), memory)
        return call_host(on_host, (outputs, later), number, *leaves)


def only_for[PolicyT](policy: PolicyT, rows: Array, is_evaluated: bool = False) -> PolicyT:
    """Say which rows of its next batch matter. A Python policy is not asked about the others."""
    if not isinstance(policy, PythonPolicy):
        return policy
    params = {**policy.params, "wanted": rows & policy.params.get("wanted", True)}
    network = dataclasses.replace(policy.network, is_evaluated=is_evaluated)
    return policy.replace(params=params, network=network)


def python_policies(tree: Any) -> list[PythonPolicy]:
    nodes = jax.tree.leaves(tree, lambda node: isinstance(node, PythonPolicy))
    return [node for node in nodes if isinstance(node, PythonPolicy)]


def _numbered(number: Any) -> Controller:
    if (controller := _controllers.get(int(number))) is None:
        raise InputError("This Python policy is gone. Keep it for as long as you use it.")
    return controller


@functools.lru_cache(maxsize=64)
def _batch_shape_of(space: Space, shapes: Any, structure: Any) -> Shape:
    obs = structure.unflatten([jax.ShapeDtypeStruct(shape, np.int32) for shape in shapes])
    return tuple(jax.eval_shape(space.flatten, obs).shape[:-1])


def _batch_shape(space: Space, obs: Observation) -> Shape:
    leaves, structure = jax.tree.flatten(obs)
    return _batch_shape_of(space, tuple(x.shape for x in leaves), structure)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _predict(head: Head, chooses: bool, outputs: Array) -> Prediction:
    if chooses:
        choices = outputs.astype(jnp.int32).reshape(*outputs.shape[:-1], *head.space.shape)
        outputs = head.space.flatten(choices)
    return head.predict(outputs)
