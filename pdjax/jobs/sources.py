"""The teachers, task and recorded steps of a distillation."""

import dataclasses
from typing import Any, NamedTuple

import jax

from pdjax.core.dataset import Dataset
from pdjax.envs.adapters.host import HostEnv
from pdjax.envs.base import Env
from pdjax.envs.host.copy_pool import CopyPool
from pdjax.errors import InputError
from pdjax.evaluation import held_out
from pdjax.formats.datasets.files import load_dataset, names_dataset
from pdjax.formats.datasets.specs import task_of
from pdjax.jobs.pairing import env_for_dataset, paired
from pdjax.policy.policy import Policy
from pdjax.policy.task import TIME_FEATURE, Task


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
        parts = parts._replace(training=jax.device_put(parts.training))
        # The report compares where the steps were recorded with where the student plays.
        return cls(teachers, built, fitted.with_tasks(recorded.task, task_played(built)), parts)


def task_played(env: Env | None) -> Task | None:
    """An environment that the user built has no task, but may have Gymnasium's spec."""
    if isinstance(env, HostEnv) and isinstance(env.pool, CopyPool) and env.task is None:
        task = task_of(env.pool.example.env.spec)
        if task and env.time_feature:
            return dataclasses.replace(task, wrappers=(*task.wrappers, TIME_FEATURE))
        return task
    return None if env is None else env.task
