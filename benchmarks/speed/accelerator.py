"""Every goal on an accelerator, in under ten minutes. Seconds are of compiled code.

Each part has a process and a deadline of its own, so one that overruns costs only its figure.
"""

import argparse
import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import jax

import pdjax
from benchmarks.harness.launching import ROOT, kept_in_pdjax, launch, peer_students, reaches_mark
from benchmarks.harness.scoring import arguments, finish
from benchmarks.speed.sweeps import timed

Row = dict[str, Any]
BC_SETTINGS = {"envs": 16, "length": 256}, {"envs": 512, "length": 64}
HOPPER, CHEETAH = "ppo/Hopper-v3_1/Hopper-v3.zip", "sac/HalfCheetah-v3_1"


def sizes(args: argparse.Namespace) -> tuple[Row, Row]:
    """Options for a task, and for a run that a CPU would otherwise not make wide."""
    if not args.small:
        return {}, {}
    return {"max_episode_steps": 20}, {"num_envs": 256, "updates_per_round": 16, "patience": 1}


def sweep(args: argparse.Namespace) -> Row:
    teacher, count = pdjax.demo_teacher(), 4 if args.small else 256
    options = sizes(args)[1] | {"hidden": (32, 32), "progress": False}
    for first in (count, 0):  # The first time compiles.
        one, alone = timed(lambda x=first: pdjax.distill(teacher, seed=x, **options))
        seeds = range(first, first + count)
        many, runs = timed(lambda x=seeds: pdjax.sweep(teacher, seeds=x, **options))
    least = min(run.kept for run in runs)
    return {"seeds": count, "one": one, "seconds": many, "kept": least, "plan": alone.plan}


def brax(args: argparse.Namespace) -> Row:
    """Training time until a student keeps the mark. Validation is off both sides' clocks."""
    task, options = sizes(args)
    teacher, env = pdjax.load(args.zoo / HOPPER), pdjax.make_env("brax:hopper", **task)
    if args.part == "brax_cpu":  # The settings that suit a CPU best, as in the race there.
        options = {"num_envs": 4, "steps_per_round": 64, "first_stage_rounds": 12}
        options["max_samples"] = 36 * 256
    stages: list[tuple[pdjax.Stage, pdjax.Policy]] = []
    options |= {"disturb": False}  # The peer trains under no disturbances.
    options |= {"progress": False, "diagnose": False, "callback": lambda *x: stages.append(x)}
    result, idle = pdjax.distill(teacher, env, **options), 0.0
    kept = kept_in_pdjax(teacher, env)
    row = {"kept": result.kept, "plan": result.plan}
    stages.clear()
    row["whole_job"] = timed(lambda: pdjax.distill(teacher, env, **options))[0]
    for stage, student in stages:
        idle += stage.validation_seconds
        if reaches_mark(kept, student):
            return row | {"seconds": stage.seconds - idle}
    return row


def bc(args: argparse.Namespace) -> Row:
    """The soonest of its settings."""
    path, times = args.zoo / HOPPER, []
    teacher = pdjax.load(path)
    kept = kept_in_pdjax(teacher, pdjax.make_env("brax:hopper", **sizes(args)[0]))
    for settings in [{"length": 64, "steps": 3}] if args.small else BC_SETTINGS:
        with tempfile.TemporaryDirectory() as folder:
            launch(
                sys.executable, "peers.brax_bc", teacher=path, env="hopper", out=folder, **settings
            )
            passed = (
                x
                for one, x in peer_students(Path(folder), teacher, "tanh")
                if reaches_mark(kept, one)
            )
            if (saved := next(passed, None)) is not None:
                times.append(float(saved["seconds"] - saved["ready"] - saved["compile_seconds"]))
    return {"seconds": min(times)} if times else {}


def cheetah(args: argparse.Namespace) -> Row:
    """The whole job, with the plan that its engine gets by default."""
    task, options = sizes(args)
    teacher = pdjax.load(args.zoo / CHEETAH)
    env = pdjax.make_env(teacher.task.id, engine=args.part, **task)
    options = options | {"max_samples": 18_432} if args.small else options
    result = pdjax.distill(teacher, env, progress=False, diagnose=False, **options)
    figures = {"seconds": result.run_seconds, "compile_seconds": result.compile_seconds}
    return figures | {"kept": result.kept, "plan": result.plan}


# With deadlines in seconds from the start, so that each also has the time that earlier ones left.
PARTS = {
    "sweep": (sweep, 50),
    "mujoco": (cheetah, 100),
    "mjx": (cheetah, 215),
    "brax_cpu": (brax, 335),
    "brax": (brax, 450),
    "bc": (bc, 585),
}


def in_a_process(part: str, args: argparse.Namespace, limit: float) -> Row:
    command = [sys.executable, "-m", __spec__.name, f"--zoo={args.zoo.resolve()}", f"--part={part}"]
    settings = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}  # The peer shares the device.
    settings |= {"JAX_PLATFORMS": "cpu"} if part == "brax_cpu" else {}
    with subprocess.Popen(
        [*command, *["--small"] * args.small],
        cwd=ROOT,
        env=os.environ | settings,
        stdout=subprocess.PIPE,
        start_new_session=True,
    ) as process:
        try:
            output = process.communicate(timeout=limit)[0]
        except subprocess.TimeoutExpired:
            return {"failed": f"not finished in {limit:.0f} s"}
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # With any peer that it launched.
    return {"failed": "see above"} if process.returncode else json.loads(output.splitlines()[-1])


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--small", action="store_true", help="tiny sizes, to try it on a CPU")
    parser.add_argument("--part", choices=PARTS, help="run only this one, with no time limit")
    args = parser.parse_args()
    if args.part:
        print(json.dumps(PARTS[args.part][0](args) | {"device": jax.devices()[0].device_kind}))
        return
    rows, started = {}, time.monotonic()
    for part, (_, deadline) in PARTS.items():
        left = started + deadline * (5 if args.small else 1) - time.monotonic()
        rows[part] = in_a_process(part, args, left)
        print(part, rows[part], flush=True)
    seconds = {part: row.get("seconds", float("nan")) for part, row in rows.items()}
    for goal, ratio in {
        "a sweep, in single runs (at most 4)": seconds["sweep"] / rows["sweep"].get("one", 1),
        "lead over bc (at least 3)": seconds["bc"] / seconds["brax"],
        "lead over the CPU (at least 20)": seconds["brax_cpu"] / seconds["brax"],
        "MJX's lead over native MuJoCo (the default, if over 1)": seconds["mujoco"]
        / seconds["mjx"],
    }.items():
        print(f"{goal}: {ratio:.2f}")
    finish([{"part": part} | row for part, row in rows.items()], args.json)


if __name__ == "__main__":
    main()
