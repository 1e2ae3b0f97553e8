"""Jobs that release dc48daf ran otherwise: on 16 copies of an object, or on a longer schedule."""

import pdjax
from support.golden_jobs import ENV, TEACHER, job


def changed_jobs(task):
    """`task` is a class of Gymnasium environments."""
    teacher = pdjax.from_function(lambda obs: -0.5 * obs, pdjax.make_env(task))
    small = {"hidden": (), "optimizer": "adam", "steps_per_round": 2, "batch_size": 8}
    small |= {"patience": None, "max_samples": 1024}
    stages = {"first_stage_rounds": 8, "updates_per_round": 16, "learning_rate": 0.1}
    config = pdjax.SupervisedConfig(memory="gru", memory_size=2, sequence_length=3, capacity=8)
    config = config.replace(
        num_envs=2, steps_per_round=4, batch_size=6, hidden=(), optimizer="adam"
    )
    return {
        "distill": job("distill", teacher, task(), **small, **stages),
        "gasil": job("train", "gasil", task(), num_envs=16, critic_hidden=(2,), **small),
        "config": job("distill", TEACHER, ENV, method=config, diagnose=False),
    }
