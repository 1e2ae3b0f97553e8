"""Starting and advancing any `(init, step)` algorithm, in compiled chunks of rounds."""

import functools
import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pdjax.core.algorithm import Metrics
from pdjax.core.python.policy import PythonPolicy
from pdjax.core.rollout import RolloutState
from pdjax.core.seeds import key_of
from pdjax.core.sharding import replicated
from pdjax.core.teacher import Teacher
from pdjax.envs.base import Env, EnvState
from pdjax.runtime.job import Job, Recipe
from pdjax.runtime.state import Selection

CHUNK_ROUNDS = 8


class Learning(NamedTuple):
    """An algorithm, with the data of its keys."""

    recipe: Recipe
    init_key: Any
    step_key: Any

    @classmethod
    def of(cls, job: Job, selection: Selection, phase: int | None = None) -> "Learning":
        """By default, of the current phase."""
        phase = selection.training.phase if phase is None else phase
        return cls(job.recipe(selection, phase), *job.keys(phase))


@jax.jit
def initial_state(learning: Learning) -> Any:
    return replicated(learning.recipe().init(key_of(learning.init_key)))


@functools.partial(jax.jit, donate_argnames="state")
def run_chunk(learning: Learning, state: Any, first: Array, last: Array) -> tuple[Any, Metrics]:
    """Rounds `first` to `last - 1`. Each metric has `CHUNK_ROUNDS` places, which they fill."""
    step, key = jax.jit(learning.recipe().step), key_of(learning.step_key)

    def one_step(index: Array, carry: tuple[Any, Metrics]) -> tuple[Any, Metrics]:
        state, metrics = step(jax.random.fold_in(key, index), carry[0])
        return state, jax.tree.map(lambda x, y: x.at[index - first].set(y), carry[1], metrics)

    shapes = jax.eval_shape(step, key, state)[1]
    zeros = jax.tree.map(lambda x: jnp.zeros(CHUNK_ROUNDS, x.dtype), shapes)
    done: tuple[Any, Metrics] = replicated(jax.lax.fori_loop(first, last, one_step, (state, zeros)))
    return done


def state_shapes(recipe: Recipe) -> Any:
    key = np.zeros(2, np.uint32)
    return initial_state.eval_shape(Learning(recipe, key, key))


def blank_policy(recipe: Recipe) -> Any:
    """With the shapes of those that it trains."""
    shapes = state_shapes(recipe).policy
    return jax.device_put(jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes))


def copied(tree: Any) -> Any:
    """For whatever must outlive a chunk, which overwrites the state's arrays."""
    return jax.device_put(jax.tree.map(np.array, tree))


def parts_of(tree: Any, kind: Any) -> list[Any]:
    """The nodes of that kind, such as the environments in a recipe."""
    nodes = jax.tree.leaves(tree, lambda node: isinstance(node, kind))
    return [node for node in nodes if isinstance(node, kind)]


def host_parts(tree: Any) -> list[Env | Teacher | PythonPolicy]:
    return [part for part in parts_of(tree, Env | Teacher | PythonPolicy) if part.on_the_host]


def is_pure(recipe: Recipe) -> bool:
    """Whether its state is all that it has, so that it can be batched."""
    return all(isinstance(part, Env) and part.pure for part in host_parts(recipe))


def release(recipe: Recipe, learner: Any) -> None:
    """Say that training is over, so that a host environment can reuse its simulators."""
    for env, state in zip(itertools.cycle(parts_of(recipe, Env)), parts_of(learner, EnvState)):
        env.release(state)


def with_fresh_episodes(saved: Any, first: Any) -> Any:
    """A host's simulators ended with its process, so their episodes are those of a new start."""
    return jax.tree.map(
        lambda new, old: new if isinstance(new, RolloutState) else old,
        first,
        saved,
        is_leaf=lambda node: isinstance(node, RolloutState),
    )
