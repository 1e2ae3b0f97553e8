"""Nanoseconds for each `predict` of Stable-Baselines3 agents, one line for each.

Runs in the peer's own environment (see docs/benchmarks.md).
"""

import argparse
import timeit
from pathlib import Path

import gymnasium as gym
import numpy as np
import sb3_contrib
import stable_baselines3
import torch

_CALLS = 500


def nanoseconds(path: Path, inputs: int, outputs: int) -> float:
    name = path.parts[-3].upper()
    algorithm = getattr(stable_baselines3, name, None) or getattr(sb3_contrib, name)
    spaces = {  # The zoo's own are pickled for a Gym that is no longer installed.
        "observation_space": gym.spaces.Box(-np.inf, np.inf, (inputs,), np.float32),
        "action_space": gym.spaces.Box(-1, 1, (outputs,), np.float32),
    }
    unused = dict.fromkeys(("learning_rate", "clip_range", "lr_schedule"), lambda _: 0.0)
    agent = algorithm.load(path, custom_objects=spaces | unused | {"buffer_size": 1}, device="cpu")
    obs = np.random.default_rng(0).standard_normal(inputs, np.float32)
    timer = timeit.Timer(lambda: agent.predict(obs, deterministic=True))
    return min(timer.repeat(5, _CALLS)) / _CALLS * 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--agent", nargs=3, action="append", default=[], metavar=("ZIP", "INPUTS", "OUTPUTS")
    )
    torch.set_num_threads(1)  # The fastest for one observation.
    for path, inputs, outputs in parser.parse_args().agent:
        print("nanoseconds", nanoseconds(Path(path), int(inputs), int(outputs)))


if __name__ == "__main__":
    main()
