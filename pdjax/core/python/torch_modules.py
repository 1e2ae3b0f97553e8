"""A live `torch.nn.Module` as a function of NumPy arrays. pdjax never imports torch itself."""

import contextlib
import copy
import dataclasses
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from pdjax.core.python.adapted import (
    Adapted,
    Reading,
    example,
    offers_by_size,
    only_fitting,
    parts_of,
)
from pdjax.core.python.calls import rows_of
from pdjax.core.python.episodes import copy_of, reset_of
from pdjax.errors import TeacherError
from pdjax.policy.networks import Memory
from pdjax.policy.spaces import ActionSpace, Box, Observation, as_arrays, is_tensor
from pdjax.policy.wrap import HasSpaces


def is_module(value: Any) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].nn.Module)


class _Axes(NamedTuple):
    """Whether the module's arguments have a batch axis."""

    obs: bool
    memory: bool


@dataclasses.dataclass(frozen=True)
class _Forward:
    """Takes and gives batches, which have one row if the module takes no more."""

    method: Any  # The module, or one of its methods.
    reading: Reading
    axes: _Axes
    actions: ActionSpace | None  # To find the action among several outputs.

    @property
    def module(self) -> Any:
        return getattr(self.method, "__self__", self.method)

    def __call__(self, obs: Observation, *memory: Memory) -> Any:
        count, torch = len(jax.tree.leaves(obs)[0]), sys.modules["torch"]
        weight = next((x for x in self.module.parameters() if x.is_floating_point()), torch.ones(0))

        def tensors(tree: Any, has_axis: bool) -> Any:
            def tensor(x: np.ndarray) -> Any:
                dtype = torch.int64 if x.dtype == np.int32 else weight.dtype
                return torch.tensor(x if has_axis else x[0], dtype=dtype, device=weight.device)

            return jax.tree.map(tensor, tree)

        given = tensors(self.reading.of(obs), self.axes.obs), *tensors(memory, self.axes.memory)
        # Dropout is off and normalisers stand still, but the user may go on training it.
        training = [x for x in self.module.modules() if getattr(x, "training", False)]
        try:
            for part in training:
                part.training = False
            with torch.no_grad():
                answer = self.method(*given)
        finally:
            for part in training:
                part.training = True
        if not memory:
            return self._action(answer, count)
        answer, later = answer
        later = jax.tree.unflatten(jax.tree.structure(memory[0]), jax.tree.leaves(later))
        later = jax.tree.map(lambda x, old: _numpy(x).reshape(old.shape), later, memory[0])
        return self._action(answer, count), later

    @property
    def reset(self) -> Callable[[], Any] | None:
        return reset_of(self.module)

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Forward":
        """torch refuses to copy what a forward pass with gradients has left in a module."""
        for part in self.module.modules():
            for held in jax.tree.leaves([*vars(part).values()]):
                if isinstance(held, sys.modules["torch"].distributions.Distribution):
                    memo[id(held)] = held
                elif is_tensor(held) and not held.is_leaf:
                    memo[id(held)] = held.detach().clone()
        return dataclasses.replace(self, method=copy.deepcopy(self.method, memo))

    def _action(self, answer: Any, count: int) -> Any:
        if isinstance(answer, sys.modules["torch"].distributions.Distribution):
            answer = answer.mode
        outputs = [_numpy(x).reshape(count, -1) for x in jax.tree.leaves(answer) if is_tensor(x)]
        if len(outputs) > 1 and self.actions is not None:
            fitting = [x for x in outputs if x.shape[1] == self.actions.size]
            if len(fitting) != 1:
                sizes = " and ".join(str(x.shape[1]) for x in outputs)
                raise ValueError(f"of its outputs, of sizes {sizes}, no one is clearly the action")
            outputs = fitting
        return outputs[0] if len(outputs) == 1 else tuple(outputs) or answer


def adapt(method: Any, env: HasSpaces, name: str, offers: str | None, memory: Memory) -> Adapted:
    """It is tried on made-up observations, to find what it reads and whether it takes batches."""
    actions = None if offers and "gaussian" in offers else env.action_space
    memories = (memory,) if jax.tree.leaves(memory) else ()
    layouts = [_Axes(True, True), *[_Axes(True, False)] * len(memories), _Axes(False, False)]
    fitting: dict[Reading, _Forward] = {}
    errors: list[Exception] = []
    whole = Reading(env.observation_space)
    for reading in (whole, *parts_of(env.observation_space)):
        for axes in layouts if whole not in fitting else ():
            try:
                _answers(forward := _Forward(method, reading, axes, actions), memories, [0])
            except Exception as error:
                errors.append(error)
            else:
                fitting[reading] = forward
                break
    if not fitting:
        raise TeacherError(
            f"The teacher {name} raised {type(errors[0]).__name__} for {env.observation_space} "
            f"observations: {errors[0]}"
        ) from errors[0]
    reading, forward = only_fitting(fitting, name)
    random_state = sys.modules["torch"].get_rng_state()
    singly = _answers(forward, memories, [0, 1, 0])
    samples = not random_state.equal(sys.modules["torch"].get_rng_state())
    keeps_state = not samples and not np.array_equal(singly[0], singly[2], equal_nan=True)
    batched = False
    if all(forward.axes) and not keeps_state:
        with contextlib.suppress(Exception):  # Many are traced for a batch of one.
            (together,) = _answers(forward, memories, [slice(2)])
            alike = np.allclose(together, np.concatenate(singly[:2]), atol=1e-4, rtol=1e-3)
            batched = samples or alike
    offers = offers or offers_by_size(singly[0].size, env.action_space) or "deterministic"
    size = sum(x.numel() for x in forward.module.parameters())
    return Adapted(forward, reading.space, batched, offers, memory, keeps_state, size, True)


def _answers(forward: _Forward, memories: tuple[Memory, ...], batches: list[Any]) -> list[Any]:
    """To these rows of the made-up observations in turn."""
    obs, answers = example(forward.reading.space, 2), []
    memories = jax.tree.map(lambda x: np.stack([x, x]), memories)
    forward = _at_the_start(forward)
    with _left_as_it_was(forward):
        for rows in batches:
            answer = forward(*rows_of((obs, *memories), np.atleast_1d(np.arange(2)[rows])))
            answers.append(np.hstack(jax.tree.leaves(answer[0] if memories else answer)))
    return answers


def _at_the_start(forward: _Forward) -> _Forward:
    """A copy, reset if it can be. A module may still hold its state from training."""
    with contextlib.suppress(Exception):
        forward = copy_of(forward)
        if forward.reset:
            forward.reset()
    return forward


@contextlib.contextmanager
def _left_as_it_was(forward: _Forward) -> Iterator[None]:
    saved = [x.clone() for x in forward.module.buffers()]
    try:
        yield
    finally:
        with sys.modules["torch"].no_grad():
            for now, before in zip(forward.module.buffers(), saved, strict=False):
                if now.shape == before.shape and not now.equal(before):
                    now.copy_(before)


def _numpy(tensor: Any) -> np.ndarray:
    return np.array(as_arrays(tensor, Box(())))
