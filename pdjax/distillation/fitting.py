"""Fitting a student to stored labels, whether they came from a live teacher or from a dataset."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from pdjax.core.descent import Descent, Trainee, unless_diverged
from pdjax.core.pruning import sparing_pruned
from pdjax.core.store import Store
from pdjax.distillation.config import SupervisedConfig
from pdjax.distillation.objectives import choose_objective, student_head
from pdjax.policy.heads import Head
from pdjax.policy.networks import MLP, FeedForward, Params, Spread
from pdjax.policy.normalizer import Normalizer
from pdjax.policy.policy import Policy
from pdjax.policy.wrap import HasSpaces

_WARMUP_UPDATES = 32


class Place(NamedTuple):
    """Where a round stands in its stage, in rounds."""

    elapsed: Array
    length: Array


class Fitter:
    """`init` is a student to continue from."""

    def __init__(
        self,
        teachers: Sequence[Head],
        spaces: HasSpaces,
        config: SupervisedConfig,
        init: Policy | None,
    ) -> None:
        self._spaces, self._config, self._init = spaces, config, init
        self._loss_name, self._objective = choose_objective(teachers, config)
        self._head = student_head(teachers, self._objective)
        self._network, self._descent = self._new_network(), Descent(config.optimizer)

    def _new_network(self) -> FeedForward:
        config, head = self._config, self._head
        if config.network is not None:
            return config.own_network(self._spaces.observation_space.size, head)
        spread: Spread | None = None
        if head.kind == "gaussian":  # Under NLL a per-state std would excuse the hardest states.
            spread = "constant" if self._loss_name == "nll" else "layer"
        return FeedForward(MLP(config.hidden, head.space.size, config.activation, spread=spread))

    def start(self, key: Array, normalizer: Normalizer) -> tuple[Policy, optax.OptState]:
        policy, space = self._init, self._spaces.observation_space
        if policy is None:
            params = self._network.init(key, space.size)
            policy = Policy(params, normalizer, self._network, self._head, space, self._spaces.task)
        return policy, self._descent.start(policy.params).opt_state

    def place(self, round: Array) -> Place:
        lengths = np.array(self._config.stages(), np.int32)
        starts = np.cumsum(lengths, dtype=np.int32) - lengths
        stage = (round >= starts).sum() - 1
        return Place(round - jnp.asarray(starts)[stage], jnp.asarray(lengths)[stage])

    def mean_loss(self, policy: Policy, rows: Any, temperature: Array) -> Array:
        obs, label = rows
        return self._objective.loss(policy.predict(obs)[0], label, policy.head, temperature).mean()

    def learn(
        self,
        key: Array,
        policy: Policy,
        opt_state: optax.OptState,
        store: Store,
        loss_of: Callable[[Policy, Any], Array],
        place: Place,
    ) -> tuple[Policy, optax.OptState, Array]:
        """One round of updates, at a rate that falls to zero over the stage; and its mean loss."""
        count = self._config.updates_per_round
        updates = place.elapsed * count + jnp.arange(count, dtype=float)
        decay = jnp.maximum(1 - updates / count / place.length, 0) * (store.size > 0)
        rates = self._config.learning_rate * decay * jnp.minimum((updates + 1) / _WARMUP_UPDATES, 1)

        def update(student: Trainee, inputs: tuple[Array, Array]) -> tuple[Trainee, Array]:
            indices, rate = inputs

            def loss_fn(params: Params) -> Array:
                return loss_of(policy.replace(params=params), store.take(indices))

            rates = sparing_pruned(policy, policy.params, rate)
            (params, opt_state), loss = self._descent.step(student, loss_fn, rates)
            shrunk = (1 - self._config.weight_decay * rate).astype(jnp.float32)
            return Trainee(jax.tree.map(lambda x: shrunk * x, params), opt_state), loss

        indices = store.draw_indices(key, (count, self._config.batch_size))
        start = Trainee(policy.params, opt_state)
        student, losses = jax.lax.scan(update, start, (indices, rates.astype(jnp.float32)))
        (params, opt_state), loss = unless_diverged(start, student, student.params, losses.mean())
        return policy.replace(params=params), opt_state, loss
