"""Which loss compares student and teacher, and which head the student then needs."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pdjax.core import losses
from pdjax.distillation.config import SupervisedConfig
from pdjax.errors import InputError, require_choice
from pdjax.policy.heads import Head, Prediction
from pdjax.policy.spaces import Box

# The student's batch, the teacher's, the student's head and the temperature; one loss per row.
Loss = Callable[[Prediction, Prediction, Head, Array], Array]
SHARPNESS = 0.1  # The fitted temperature, as a share of the usual gap between the best two scores.
_LEAST_VARIANCE = 0.4  # Of the batch's mean, so that no error counts for too much.


class Objective(NamedTuple):
    loss: Loss
    student: str  # The kind of head that the loss trains.
    teachers: tuple[str, ...] | None = None  # The kinds that can teach by it; None for all.


def _unit_actions(student: Prediction, teacher: Prediction, head: Head) -> tuple[Array, Array]:
    """In units of half their range. Overshooting a bound that the teacher is on is free."""
    assert isinstance(head.space, Box)
    action = head.unclipped(student.location)
    target = teacher.action.reshape(action.shape)
    low, high, radius = (
        np.broadcast_to(x, action.shape)
        for x in (*head.space.bounds, head.space.center_and_radius[1])
    )
    if head.bounding != "tanh":
        action = jnp.where(target >= high, jnp.minimum(action, high), action)
        action = jnp.where(target <= low, jnp.maximum(action, low), action)
    return action / radius, target / radius


def _action_error(student: Prediction, teacher: Prediction, head: Head, _: Array) -> Array:
    return losses.mse(*_unit_actions(student, teacher, head))


def _weighted_error(student: Prediction, teacher: Prediction, head: Head, _: Array) -> Array:
    """A teacher that is paid for its entropy keeps its spread small where errors cost return."""
    assert teacher.log_std is not None
    std = jnp.exp(teacher.log_std)
    if head.bounding == "tanh":
        std *= 1 - jnp.square(jnp.tanh(teacher.location))
    variance = jnp.square(std) + 1e-12
    roots = jax.lax.rsqrt(variance / variance.mean() + _LEAST_VARIANCE)
    action, target = _unit_actions(student, teacher, head)
    return losses.mse(roots * action, roots * target)


def _on_gaussians(loss: Callable[..., Array]) -> Loss:
    def objective(student: Prediction, teacher: Prediction, head: Head, _: Array) -> Array:
        return loss(student.location, student.log_std, teacher.location, teacher.log_std)

    return objective


def _nll(student: Prediction, teacher: Prediction, head: Head, _: Array) -> Array:
    assert student.log_std is not None
    return losses.gaussian_nll(student.location, student.log_std, teacher.location)


def _on_scores(loss: Callable[..., Array], tempered: bool = False) -> Loss:
    def objective(student: Prediction, teacher: Prediction, _: Head, temperature: Array) -> Array:
        scores = teacher.location / temperature if tempered else teacher.location
        return loss(student.location, scores).reshape(len(scores), -1).sum(-1)

    return objective


_SCORED = ("logits", "q_values")
REAL_OBJECTIVES = {
    "mse": Objective(_action_error, "deterministic"),
    "weighted_mse": Objective(_weighted_error, "deterministic"),
    "nll": Objective(_nll, "gaussian"),
    "kl": Objective(_on_gaussians(losses.gaussian_kl), "gaussian", ("gaussian",)),
    "reverse_kl": Objective(_on_gaussians(losses.gaussian_reverse_kl), "gaussian", ("gaussian",)),
    "wasserstein": Objective(_on_gaussians(losses.gaussian_wasserstein), "gaussian"),
}
DISCRETE_OBJECTIVES = {
    "cross_entropy": Objective(_on_scores(losses.cross_entropy), "logits"),
    "kl": Objective(_on_scores(losses.policy_kl, tempered=True), "logits", _SCORED),
    "reverse_kl": Objective(_on_scores(losses.policy_reverse_kl, tempered=True), "logits", _SCORED),
    "q_regression": Objective(_on_scores(losses.q_regression), "q_values", ("q_values",)),
}


def choose_objective(teachers: Sequence[Head], config: SupervisedConfig) -> tuple[str, Objective]:
    """The loss's name and how to apply it. Refuses one that these teachers cannot serve."""
    real = isinstance(teachers[0].space, Box)
    objectives = REAL_OBJECTIVES if real else DISCRETE_OBJECTIVES
    kinds = {head.kind for head in teachers}
    usable = [name for name, o in objectives.items() if kinds <= set(o.teachers or kinds)]
    if real and not config.stochastic:
        default = "mse"
    else:
        default = "kl" if "kl" in usable else "nll" if real else "cross_entropy"
    if callable(config.loss):
        return "custom", objectives[default]._replace(loss=config.loss)

    name = config.loss or default
    require_choice(f"loss for {'real' if real else 'discrete'} actions:", name, objectives)
    if name not in usable:
        raise InputError(
            f"The loss {name!r} needs a teacher that offers "
            f"{' or '.join(objectives[name].teachers or ())}, not {' and '.join(sorted(kinds))}. "
            f"Choose from: {', '.join(usable)}."
        )
    if config.temperature is not None and (real or "kl" not in name):
        raise InputError(
            "A temperature applies only to the KL losses of discrete actions. Leave it out."
        )
    gaussian = objectives[name].student == "gaussian"
    if real and config.stochastic is not None and config.stochastic != gaussian:
        raise InputError(
            f"The loss {name!r} trains a {'stochastic' if gaussian else 'deterministic'} student. "
            "Leave out either the loss or the stochastic option."
        )
    return name, objectives[name]


def student_head(teachers: Sequence[Head], objective: Objective) -> Head:
    first = teachers[0]
    if objective.student == "gaussian":
        if any(head.bounding != first.bounding for head in teachers):
            raise InputError(
                "Some of these teachers squash their actions and some clip them, so their "
                'Gaussians are not comparable. Use the loss "mse".'
            )
        return Head(first.space, "gaussian", first.bounding, first.mean_limit)
    if objective.student == "deterministic":
        squashed = all(head.bounding == "tanh" for head in teachers)
        return Head(first.space, bounding="tanh" if squashed else "scale")
    if objective.student == "q_values":
        return dataclasses.replace(first, quantiles=1)
    return Head(first.space, "logits")


def score_gap(label: Prediction) -> Array:
    """How far each row's best score is ahead of the runner-up, as `[N, 1]`."""
    scores = label.location
    is_best = jax.nn.one_hot(scores.argmax(-1), scores.shape[-1], dtype=bool)
    gap = scores.max(-1) - jnp.where(is_best, -jnp.inf, scores).max(-1)
    return jnp.where(jnp.isfinite(gap), gap, 0).reshape(len(gap), -1).mean(-1, keepdims=True)
