"""Supervised distillation from a dataset, with no teacher to ask and no environment."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import optax
from jax import Array

from pdjax.core.algorithm import Algorithm, Metrics
from pdjax.core.dataset import Dataset
from pdjax.core.store import Store
from pdjax.distillation.actors import as_label
from pdjax.distillation.config import SupervisedConfig
from pdjax.distillation.fitting import Fitter
from pdjax.policy.heads import Head
from pdjax.policy.normalizer import Moments
from pdjax.policy.policy import Policy


class OfflineState(NamedTuple):
    policy: Policy
    opt_state: optax.OptState
    round: Array


def offline_distillation(dataset: Dataset, config: SupervisedConfig) -> Algorithm:
    """`step` is one round of updates, on the schedule of a live run. Its metric is the `loss`."""
    recorded = Head(dataset.action_space)
    fitter = Fitter([recorded], dataset, config, None)

    def init(key: Array) -> OfflineState:
        inputs = Moments.of(dataset.observation_space.flatten(dataset.observations))
        return OfflineState(*fitter.start(key, inputs.normalizer()), jnp.int32(0))

    def loss_of(policy: Policy, rows: Any) -> Array:
        obs, actions = rows
        label = as_label(recorded.space, recorded.predict(recorded.space.flatten(actions)))
        return fitter.mean_loss(policy, (obs, label), jnp.ones(()))

    def step(key: Array, state: OfflineState) -> tuple[OfflineState, Metrics]:
        store = Store.holding((dataset.observations, dataset.labels))
        policy, opt_state, loss = fitter.learn(
            key, state.policy, state.opt_state, store, loss_of, fitter.place(state.round)
        )
        return OfflineState(policy, opt_state, state.round + 1), {"loss": loss}

    return Algorithm(init, step)
