"""Steps a second of a policy acting in a MujocoTask, against MuJoCo alone on the same motion.

MuJoCo alone replays the policy's controls on all the cores: one call for each policy step, as any
controller must, and then open loop, in a single call.
"""

import itertools
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from mujoco.batch import Batch

import pdjax
from benchmarks.harness.scoring import arguments, finish
from examples import crawler, humanoid
from pdjax.core.rollout import RolloutState, policy_actor, unroll
from pdjax.machine import core_count
from pdjax.runtime.compiler import compiler_options


def robots(args: Any) -> list[tuple[pdjax.MujocoTask, pdjax.Policy]]:
    task = crawler.make()
    found = [(task, pdjax.from_function(crawler.controller, task))]
    if args.h1_teacher:
        found.append((humanoid.make(args.h1_model), pdjax.load(args.h1_teacher)))
    for model in args.models:
        task = pdjax.MujocoTask(model, frame_skip=args.frame_skip)
        found.append((task, pdjax.from_function(untrained_network(task), task)))
    return found


def untrained_network(task: pdjax.MujocoTask) -> Callable[[jax.Array], jax.Array]:
    sizes = task.observation_space.size, 128, 128, task.action_space.size
    random = np.random.default_rng(0)
    layers = [random.normal(0, a**-0.5, (a, b)) for a, b in itertools.pairwise(sizes)]

    def act(x: jax.Array) -> jax.Array:
        for weights in layers:
            x = jax.numpy.tanh(x @ weights)
        return x

    return act


def simulator_states(task: pdjax.MujocoTask, policy: Any, start: Any, steps: int) -> np.ndarray:
    """The rows of bits that the task carries, after each step. They begin with MuJoCo's state."""

    def step(state: RolloutState, _: None) -> tuple[RolloutState, jax.Array]:
        actor = policy_actor(policy, len(state.ended))
        state, _ = unroll(jax.random.key(0), actor, task, state, 1)
        return state, jax.tree.leaves(state.env.inner)[0]

    return np.asarray(jax.jit(lambda state: jax.lax.scan(step, state, None, steps)[1])(start))


def measure(task: pdjax.MujocoTask, policy: Any, count: int, steps: int, repeats: int) -> Any:
    actor, key = policy_actor(policy, count), jax.random.key(0)
    start = RolloutState.before_start(task, jax.random.split(key, count), actor.initial_memory)
    collect = jax.jit(lambda state: unroll(key, actor, task, state, steps)[1])
    collect = collect.lower(start).compile(compiler_options(False))

    batch = Batch(task.model, count, min(count, core_count()))
    states = simulator_states(task, policy, start, steps + 1)[..., : 2 * batch.nstate]
    states, ctrl, controls = states.view(np.float64), batch.ctrl, []
    for state in states[1:]:
        batch.state[:] = state
        controls.append(ctrl.copy())
    held = np.stack(controls, axis=1).repeat(task.frame_skip, axis=1)

    def by_steps() -> None:
        batch.state[:] = states[0]
        for control in controls:
            ctrl[:] = control
            batch.step(nstep=task.frame_skip)

    def open_loop() -> None:
        batch.state[:] = states[0]
        batch.rollout(steps * task.frame_skip, held, record=())

    runs = {"pdjax": lambda: jax.block_until_ready(collect(start))}
    runs |= {"mujoco_by_steps": by_steps, "mujoco_open_loop": open_loop}
    seconds: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(repeats):  # In turn, so that each meets the same machine.
        for name, run in runs.items():
            started = time.perf_counter()
            run()
            seconds[name].append(time.perf_counter() - started)
    speeds = {name: round(count * steps / min(each)) for name, each in seconds.items()}
    shares = {f"share_of_{x}": round(speeds["pdjax"] / speeds[x], 3) for x in list(runs)[1:]}
    return {"robot": task.name, "batch": count, **speeds, **shares}


def main() -> None:
    parser = arguments(__doc__, seeds=5, zoo=False)
    parser.add_argument("--h1-teacher", type=Path, help="also measure examples/humanoid.py")
    parser.add_argument("--h1-model", type=Path, default=humanoid.DEFAULT_MODEL)
    parser.add_argument("--models", type=Path, nargs="+", default=[], help="any MJCF files")
    parser.add_argument("--frame-skip", type=int, default=10, help="for --models")
    parser.add_argument("--batches", type=int, nargs="+", default=[16, 64, 256])
    parser.add_argument("--steps", type=int, default=200)
    args, rows = parser.parse_args(), []
    for task, policy in robots(args):
        for count in args.batches:
            rows.append(measure(task, policy, count, args.steps, repeats=args.seeds))
            print(rows[-1], flush=True)
    finish(rows, args.json)


if __name__ == "__main__":
    main()
