"""Who holds the controls while data is collected. Labels are always the teacher's own."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from pdjax.core.config import Config
from pdjax.core.linalg import eigh
from pdjax.core.rollout import Actor, PolicyInput, Sensed, policy_actor
from pdjax.core.teacher import Teacher, TeacherLike, as_teacher
from pdjax.distillation.config import SupervisedConfig
from pdjax.envs.masks import select
from pdjax.errors import InputError, option
from pdjax.policy.heads import Prediction, epsilon_greedy
from pdjax.policy.networks import Memory
from pdjax.policy.policy import Policy
from pdjax.policy.spaces import ActionSpace, Box


class LabelledStep(NamedTuple):
    given: PolicyInput
    label: Prediction
    students_action: Array
    asked: Array  # Whether there is a label.


def teacher_for(source: TeacherLike, config: Config) -> Teacher:
    teacher = as_teacher(source)
    if 1 < config.num_envs < (count := len(teacher.heads)):
        raise InputError(
            f"Each teacher needs an environment: set {option('num_envs')} to {count} or more."
        )
    return teacher


def no_dart_noise(space: ActionSpace) -> Array:
    return jnp.zeros((space.size, space.size) if isinstance(space, Box) else (), jnp.float32)


def dart_noise(space: ActionSpace, student: Array, teacher: Array, valid: Array) -> Array:
    """The second moment of the student's errors; for discrete actions, its error rate."""
    count = jnp.maximum(valid.sum(), 1)
    if not isinstance(space, Box):
        return (student != teacher).reshape(len(valid), -1).mean(-1).sum(where=valid) / count
    error = jnp.where(valid[:, None], (teacher - student).reshape(len(valid), -1), 0)
    return jnp.matmul(error.T, error, precision="highest") / count


def collecting_actor(
    teacher: Teacher,
    student: Policy,
    config: SupervisedConfig,
    round: Array,
    noise: Array,
) -> Actor:
    """It is privileged, and its extras are a `LabelledStep`. The student always follows along."""
    # A student that will sample its actions has to learn the states that sampling leads to.
    follower = policy_actor(student, config.num_envs, deterministic=not config.stochastic)
    space = student.action_space
    if config.actor == "dart" and isinstance(space, Box):
        # Unlike a Cholesky factor, this root exists for singular and zero matrices.
        variances, axes = eigh(noise)
        root = jnp.sqrt(jnp.maximum(variances, 0))[:, None] * axes.T

    def perturbed(key: Array, action: Array) -> Array:
        if not isinstance(space, Box):
            return epsilon_greedy(key, space, action, noise)
        flat = action.reshape(len(action), -1)
        shift = jnp.matmul(
            jax.random.normal(key, flat.shape, flat.dtype), root, precision="highest"
        )
        return space.clip(flat + shift)

    def teachers_turn(key: Array) -> Array:
        if config.actor == "dagger":
            return jax.random.uniform(key, (config.num_envs,)) < config.dagger_decay**round
        return jnp.full(config.num_envs, config.actor != "student" or round == 0)

    def act(key: Array, sensed: Sensed, memories: Memory) -> tuple[Array, Memory, LabelledStep]:
        choice_key, own_key = jax.random.split(key)
        turn, asked = teachers_turn(choice_key), jnp.ones(config.num_envs, bool)
        if config.label_share < 1:
            lots = jax.random.uniform(jax.random.fold_in(key, 3), turn.shape)
            asked = turn | (lots < config.label_share)
        label_key = jax.random.fold_in(key, 2)
        label, theirs = teacher.only_for(asked).label(label_key, sensed.true_obs, memories[0])
        own, memory, given = follower.act(own_key, sensed.obs, memories[1])
        action = perturbed(choice_key, label.action) if config.actor == "dart" else label.action
        return select(turn, action, own), (theirs, memory), LabelledStep(given, label, own, asked)

    return Actor(act, (teacher.initial_memory(config.num_envs), follower.initial_memory))
