"""Supervised distillation from a dataset, with no teacher to ask and no environment."""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
import optax
from jax import Array

from pdjax.core.algorithm import Algorithm, Metrics
from pdjax.core.dataset import Dataset
from pdjax.core.store import Store
from pdjax.core.teacher import as_label
from pdjax.distillation.config import SupervisedConfig
from pdjax.distillation.fitting import Fitter
from pdjax.distillation.students import Row, StudentSpec
from pdjax.errors import InputError
from pdjax.policy.heads import Head, Prediction
from pdjax.policy.normalizer import Moments
from pdjax.policy.policy import Policy


class OfflineState(NamedTuple):
    policy: Policy
    opt_state: optax.OptState
    round: Array


def offline_distillation(dataset: Dataset, config: SupervisedConfig) -> Algorithm:
    """`step` is one round of updates, on the schedule of a live run. Its metric is the `loss`."""
    recorded = Head(dataset.action_space)
    spec, fitter = StudentSpec([recorded], dataset, config), Fitter(config)

    if config.memory or config.history > 1 or not config.sensors.perfect:
        raise InputError("Memory, history, noise and delay need a live teacher, not a dataset.")

    if config.augmentation or config.label_share < 1:
        raise InputError("augmentation and label_share need a live teacher, not a dataset.")

    def init(key: Array) -> OfflineState:
        space = dataset.observation_space
        inputs = Moments.of(spec.view.frame(space, space.flatten(dataset.observations)))
        policy = spec.new_policy(key, spec.encoder.normalizer(inputs))
        return OfflineState(policy, fitter.init(policy.params), jnp.int32(0))

    def step(key: Array, state: OfflineState) -> tuple[OfflineState, Metrics]:
        live = spec.student(state.policy, jnp.ones(()))

        def on_actions(prediction: Prediction, actions: Any, *rest: Any) -> Array:
            label = as_label(recorded, recorded.predict(recorded.space.flatten(actions)))
            return live.objective(prediction, label, *rest)

        student = dataclasses.replace(live, objective=on_actions)
        store = Store.holding(Row(dataset.observations, dataset.labels))
        policy, opt_state, loss = fitter.fit_policy(
            key, student, state.opt_state, store, fitter.progress(state.round)
        )
        return OfflineState(policy, opt_state, state.round + 1), {"loss": loss}

    return Algorithm(init, step)
