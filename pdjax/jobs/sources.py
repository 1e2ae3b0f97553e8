"""The teachers, task and recorded steps of a distillation."""

from typing import Any, NamedTuple

import jax

from pdjax.core.dataset import Dataset
from pdjax.errors import InputError
from pdjax.evaluation import held_out
from pdjax.formats.datasets.files import load_dataset, names_dataset
from pdjax.jobs.pairing import env_for, paired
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
        if not names_dataset(teacher):
            teachers, env = paired(teacher, env)
        elif dataset is not None:
            raise InputError("There are two datasets. Pass one, and a policy as the teacher.")
        else:
            dataset, env = teacher, None if env is None else env_for((), env)
        if dataset is None:
            return cls(teachers, env)
        recorded = load_dataset(dataset).for_task(env) if env else load_dataset(dataset)
        parts = held_out.split(recorded)
        return cls(teachers, env, recorded, parts._replace(training=jax.device_put(parts.training)))
