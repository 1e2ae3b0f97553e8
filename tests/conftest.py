import contextlib
import csv
import gc
import os
import tempfile
from pathlib import Path

import gymnasium as gym
import jax
import numpy as np
import pytest

import pdjax
from pdjax.jobs.execution.executor import _CPU_OPTIONS

gc.set_threshold(100_000)  # JAX's caches make a full collection slow.
# Most tests are brief, and unoptimised code compiles three times as fast.
_USUAL_OPTIONS = dict(_CPU_OPTIONS)
_CPU_OPTIONS["xla_backend_optimization_level"] = 0
os.environ["XLA_FLAGS"] = " ".join(f"--{k}={v}".lower() for k, v in _CPU_OPTIONS.items())
# One cache for the whole run, its workers and its commands, and never the user's own.
if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
    _CACHE = tempfile.TemporaryDirectory()
    os.environ["JAX_COMPILATION_CACHE_DIR"] = _CACHE.name
os.environ["XLA_FLAGS"] += " --xla_cpu_parallel_codegen_split_count=1"  # Every core has a worker.
jax.config.update("jax_compilation_cache_dir", os.environ["JAX_COMPILATION_CACHE_DIR"])
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
jax.config.update("jax_numpy_rank_promotion", "raise")

DATA = Path(__file__).parent / "data"
ZOO = Path(__file__).parents[2] / "shared" / "zoo"
ZOO_INDEX = list(csv.DictReader((ZOO / "index.csv").open())) if ZOO.is_dir() else []
needs_zoo = pytest.mark.skipif(not ZOO_INDEX, reason="the zoo is not beside the checkout")

# A run that takes well under a second once compiled.
QUICK = {
    "hidden": (16,),
    "num_envs": 8,
    "steps_per_round": 50,
    "updates_per_round": 50,
    "batch_size": 64,
    "first_stage_rounds": 8,
    "max_samples": 9600,
}


def train(teachers, env, rounds, **options):
    """The state after one stage of the pure algorithm, under the caller's own jit and scan."""
    config = pdjax.SupervisedConfig(**QUICK | options)
    config = config.replace(
        first_stage_rounds=rounds, max_samples=rounds * config.samples_per_round
    )
    init, step = pdjax.supervised_distillation(teachers, env, config)

    def run(key):
        keys = jax.random.split(key, rounds)
        return jax.lax.scan(lambda state, key: step(key, state), init(key), keys)

    return jax.jit(run)(jax.random.key(0))


def gymnasium_returns(policy, task, episodes):
    env, returns = gym.make(task), np.zeros(episodes)
    for seed in range(episodes):
        (obs, _), done = env.reset(seed=seed), False
        while not done:
            obs, reward, terminated, truncated, _ = env.step(policy.act(obs))
            returns[seed], done = returns[seed] + reward, terminated or truncated
    return returns


@pytest.fixture
def optimised(monkeypatch):
    """Jobs compile as they do for users."""
    for name, value in _USUAL_OPTIONS.items():
        monkeypatch.setitem(_CPU_OPTIONS, name, value)


def pytest_sessionfinish():
    gc.freeze()  # Or pytest scans the whole heap five times.


@pytest.fixture
def loose_broadcasting():
    """brax, gymnax and MJX broadcast implicitly in their own code."""
    with jax.numpy_rank_promotion("allow"):
        yield


@contextlib.contextmanager
def compilations():
    """The programs that are compiled, or fetched from the cache, meanwhile."""
    names = []

    def note(event, seconds, **details):
        if event == "/jax/core/compile/backend_compile_duration":
            names.append(details["fun_name"])

    jax.monitoring.register_event_duration_secs_listener(note)
    try:
        yield names
    finally:
        jax.monitoring.unregister_event_duration_listener(note)
