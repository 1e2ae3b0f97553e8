"""Distilling the teachers of several tasks into one student."""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from pdjax.core.algorithm import Algorithm, Metrics
from pdjax.core.store import Store
from pdjax.core.teacher import TeacherLike
from pdjax.distillation.config import MultiTaskConfig
from pdjax.distillation.fitting import Fitter
from pdjax.distillation.students import FeedForwardStudent, Row
from pdjax.distillation.supervised import DistillationRound, SupervisedState
from pdjax.envs.base import Env
from pdjax.errors import InputError
from pdjax.policy.multi_task import TASK_INPUT, MultiTaskPolicy
from pdjax.policy.networks import MLP, FeedForward, Params


class MultiTaskState(NamedTuple):
    policy: MultiTaskPolicy
    opt_state: optax.OptState
    tasks: dict[str, SupervisedState]  # For their episodes, stores and normalisers.
    round: Array


class MultiTaskStudent(NamedTuple):
    """Its loss is the sum of those of a batch from each task."""

    policy: MultiTaskPolicy
    tasks: dict[str, FeedForwardStudent]

    @property
    def params(self) -> Params:
        return self.policy.weights

    def batch(self, data: dict[str, Store], indices: dict[str, Array]) -> dict[str, Row]:
        return {name: task.batch(data[name], indices[name]) for name, task in self.tasks.items()}

    def loss(self, params: Params, key: Array, batch: dict[str, Row]) -> Array:
        joint, keys = self.policy.with_weights(params), jax.random.split(key, len(self.tasks))
        losses = [
            task.loss(joint.for_task(name).params, key, batch[name])
            for key, (name, task) in zip(keys, self.tasks.items(), strict=True)
        ]
        return jnp.stack(losses).sum()


def multi_task_distillation(
    teachers: Mapping[str, TeacherLike], envs: Mapping[str, Env], config: MultiTaskConfig
) -> Algorithm:
    """`step` is one round in every task. Each update sums the losses of a batch from each."""
    rounds = {k: DistillationRound(teachers[k], envs[k], config) for k in sorted(teachers)}
    specs, fitter = [each.spec for each in rounds.values()], Fitter(config)
    if any(spec.head.kind == "gaussian" for spec in specs):
        raise InputError("A student of several tasks is deterministic. Choose another loss.")

    def init(key: Array) -> MultiTaskState:
        keys = jax.random.split(key, 1 + len(rounds))
        tasks = {name: rounds[name].init(k) for name, k in zip(rounds, keys[1:], strict=True)}
        outputs = max(spec.head.input_size for spec in specs)
        inputs = config.history * max(spec.frame_size for spec in specs)
        module = MLP(config.hidden, outputs, config.activation)
        shared, heads = FeedForward(module).init(keys[0], inputs), []
        if config.task_heads:
            heads = [module.output_layer]
            del shared[module.output_layer]
        task_input = {TASK_INPUT: jnp.zeros(config.hidden[0], jnp.float32)}
        own = {
            name: policy.replace(params=task_input | {head: policy.params[head] for head in heads})
            for name, (policy, *_) in tasks.items()
        }
        policy = MultiTaskPolicy(shared, own)
        tasks = {name: state._replace(opt_state=()) for name, state in tasks.items()}
        return MultiTaskState(policy, fitter.init(policy.weights), tasks, jnp.int32(0))

    def step(key: Array, state: MultiTaskState) -> tuple[MultiTaskState, Metrics]:
        progress, keys = fitter.progress(state.round), jax.random.split(key, (len(rounds), 2))
        tasks, own, indices, faulty = {}, {}, {}, jnp.int32(0)
        for (name, each), (collect_key, draw_key) in zip(rounds.items(), keys, strict=True):
            task = state.tasks[name]._replace(policy=state.policy.for_task(name), round=state.round)
            tasks[name], found = each.collect(collect_key, task, progress.early)
            own[name] = state.policy.own[name].replace(normalizer=tasks[name].policy.normalizer)
            indices[name], faulty = (
                fitter.draw(draw_key, tasks[name].store),
                faulty + found["faulty"],
            )
        policy, stores = state.policy.replace(own=own), {k: x.store for k, x in tasks.items()}
        student = MultiTaskStudent(policy, {k: rounds[k].student(x) for k, x in tasks.items()})
        loss_key = jax.random.fold_in(key, keys.size)
        (weights, opt_state), loss = fitter.fit(
            loss_key, student, state.opt_state, stores, indices, progress
        )
        learned = MultiTaskState(policy.with_weights(weights), opt_state, tasks, state.round + 1)
        return learned, {"loss": loss, "faulty": faulty}

    return Algorithm(init, step)
