"""The teachers, task and recorded steps of a distillation."""

from typing import Any, NamedTuple

import gymnasium as gym
import jax

from pdjax.core.dataset import Dataset
from pdjax.envs.base import Env
from pdjax.errors import InputError
from pdjax.evaluation import held_out
from pdjax.formats.datasets.files import load_dataset, names_dataset
from pdjax.formats.datasets.specs import task_of
from pdjax.jobs.pairing import env_for_dataset, paired
from pdjax.policy.policy import Policy


class Sources(NamedTuple):
    """What a student learns from and is measured against. A sweep's runs share them."""

    teachers: tuple[Policy, ...]
    env: Any
    dataset: Dataset | None = None
    parts: held_out.Split | None = None  # Of the dataset. The one to train on is on the device.

    @classmethod
    def of(cls, teacher: Any, env: Any, dataset: Any) -> "Sources":
        teachers: tuple[Policy, ...] = ()
        built: Env | None
        if not names_dataset(teacher):
            teachers, built = paired(teacher, env)
        elif dataset is not None:
            raise InputError("There are two datasets. Pass one, and a policy as the teacher.")
        else:
            dataset = load_dataset(teacher)
            built = None if env is None else env_for_dataset(dataset, env)
        if dataset is None:
            return cls(teachers, built)
        recorded = load_dataset(dataset)
        fitted = recorded.for_task(built) if built else recorded
        parts = held_out.split(fitted)
        # The report compares where the steps were recorded with where the student plays.
        played = task_of(env.spec) if isinstance(env, gym.Env) else built.task if built else None
        training = jax.device_put(parts.training)
        return cls(
            teachers,
            built,
            fitted.with_tasks(recorded.task, played),
            parts._replace(training=training),
        )
