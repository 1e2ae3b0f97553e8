"""Steps a second that pdjax collects from a host simulator, as a share of its bare speed.

For envpool, the bare speed counts only the time inside `step`, on all cores, while the same teacher
acts. For a slow Gymnasium task it is one core's bare speed times the number of cores.
"""

import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import envpool
import gymnasium as gym
import jax
import jax.numpy as jnp

import pdjax
from benchmarks.harness.scoring import arguments, finish
from pdjax.core.rollout import RolloutState, policy_actor, unroll
from pdjax.envs.base import Env
from pdjax.jobs.pairing import paired
from pdjax.machine import core_count
from pdjax.runtime.compiler import Compiler

ROBOTS = {
    "Go1JoystickFlatTerrain-v1": "playground_go1.onnx",
    "BerkeleyHumanoidJoystickFlatTerrain-v1": "playground_berkeley_humanoid.onnx",
    "LeapCubeReorient-v1": "playground_leap.onnx",
}
SLOW_TASK = "Humanoid-v5"
Timed = Callable[[], float]  # Takes some steps, and gives the seconds that count.


def collecting(policy: pdjax.Policy, env: Env, count: int, steps: int) -> Timed:
    """As training and `collect` do it, with the policy's own time."""

    @jax.jit
    def chunk(env: Env, policy: pdjax.Policy, state: RolloutState) -> Any:
        return unroll(jax.random.key(0), policy_actor(policy, count), env, state, steps)

    def run() -> float:
        nonlocal state
        started = time.perf_counter()
        state, _ = compiler.call(chunk, env, policy, state)
        return time.perf_counter() - started

    keys, compiler = jax.random.split(jax.random.key(0), count), Compiler()
    state = RolloutState.before_start(env, keys, policy_actor(policy, count).initial_memory)
    return run


def bare_envpool(name: str, policy: pdjax.Policy, count: int, steps: int) -> Timed:
    def run() -> float:
        nonlocal obs
        seconds = 0.0
        for _ in range(steps):
            action = jax.device_get(act(obs))
            started = time.perf_counter()
            obs = pool.step(action)[0]
            seconds += time.perf_counter() - started
        return seconds

    pool = envpool.make_gymnasium(name, num_envs=count, num_threads=core_count())
    act, (obs, _) = jax.jit(policy.act), pool.reset()
    return run


def bare_gymnasium(count: int, steps: int) -> Timed:
    def run() -> float:
        started = time.perf_counter()
        for _ in range(count * steps):
            if any(env.step(still)[2:4]):
                env.reset()
        return (time.perf_counter() - started) / core_count()

    env = gym.make(SLOW_TASK, disable_env_checker=True)
    still = 0 * env.action_space.sample()
    env.reset(seed=0)
    return run


def compared(name: str, own: Timed, bare: Timed, samples: int, repeats: int) -> dict[str, Any]:
    """They take turns, after one run each that builds and compiles."""
    times = [(own(), bare()) for _ in range(1 + repeats)][1:]
    speed, bare_speed = (samples / statistics.median(x) for x in zip(*times, strict=True))
    row = {"task": name, "steps_a_second": speed, "bare": bare_speed, "share": speed / bare_speed}
    print(row, flush=True)
    return row


def robot(name: str, file: Path, steps: int, repeats: int) -> dict[str, Any]:
    (policy,), env = paired([file], f"envpool:{name}")
    count = env.width
    own, bare = collecting(policy, env, count, steps), bare_envpool(name, policy, count, steps)
    return compared(name, own, bare, count * steps, repeats) | {"envs": count}


def slow_task(steps: int, repeats: int) -> dict[str, Any]:
    env, count = pdjax.make_env(SLOW_TASK, engine="gymnasium"), 16
    still = pdjax.from_function(lambda obs: jnp.zeros(env.action_space.shape), env)
    own, bare = collecting(still, env, count, steps), bare_gymnasium(count, steps)
    return compared(SLOW_TASK, own, bare, count * steps, repeats) | {"envs": count}


def main() -> None:
    parser = arguments(__doc__, zoo=False)
    parser.add_argument("--teachers", type=Path, required=True, help="a folder of the ONNX files")
    parser.add_argument("--robots", nargs="*", default=list(ROBOTS), choices=ROBOTS)
    parser.add_argument("--steps", type=int, default=500)
    args = parser.parse_args()
    rows = [robot(x, args.teachers / ROBOTS[x], args.steps, args.seeds) for x in args.robots]
    finish([*rows, slow_task(args.steps, args.seeds)], args.json)


if __name__ == "__main__":
    main()
