"""What the side-by-side benchmarks share: cold launches, and reading a peer's students."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

import pdjax
from pdjax.policy.heads import Bounding, Head
from pdjax.policy.networks import FeedForward
from pdjax.policy.normalizer import Normalizer

MARK = 0.97
ROOT = Path(__file__).parents[2]

# A student's share kept on so many episodes, and its standard error.
Kept = Callable[[pdjax.Policy, int], tuple[float, float]]


def launch(python: str, module: str, **options: Any) -> float:
    """Run a module of `benchmarks` alone in a new process, and give its wall time."""
    started = time.time()
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    command = [python, "-m", f"benchmarks.{module}", *flags, f"--started={started}"]
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    done = subprocess.run(
        command, capture_output=True, text=True, env=os.environ | {"PYTHONPATH": path}
    )
    if done.returncode:
        sys.exit(done.stderr)
    return time.time() - started


def run_pdjax(
    teacher: Path, env: str | None, seed: int, out: Path, apart: bool = False, **options: Any
) -> dict[str, Any]:
    seconds = launch(
        sys.executable,
        "harness.timed_distill",
        teacher=teacher,
        env=env or "",
        seed=seed,
        out=out,
        apart=int(apart),
        options=json.dumps({"disturb": False} | options),  # No peer trains under any.
    )
    return json.loads((out / "run.json").read_text()) | {"process_seconds": seconds}


def reaches_mark(kept: Kept, student: pdjax.Policy) -> bool:
    """On 100 episodes, unless the first few already rule it out. One fall in ten does not."""
    screens = (kept(student, episodes) for episodes in (10, 30))
    may_reach = all(share + 2 * error >= MARK - 0.01 for share, error in screens)
    return may_reach and kept(student, 100)[0] >= MARK


def kept_in_pdjax(teacher: pdjax.Policy, env: pdjax.Env) -> Kept:
    """In pdjax's own engine, for a task that Gymnasium lacks."""
    reference = pdjax.compare(teacher, teacher, env, seed=1000)
    floor, lead = reference.random.mean, reference.teacher.mean - reference.random.mean

    def kept(student: pdjax.Policy, episodes: int) -> tuple[float, float]:
        returns = pdjax.evaluate(student, env, episodes=episodes, seed=1000).returns
        return (returns.mean() - floor) / lead, returns.std() / episodes**0.5 / lead

    return kept


def first_stage(run: dict[str, Any], kept: Kept) -> dict[str, Any]:
    """When `run_pdjax` first had a student at the mark, or nothing if it never did."""
    validating = 0.0
    for stage in run["stages"]:
        validating += stage["validation_seconds"]
        if reaches_mark(kept, pdjax.load(stage["file"])):
            return {
                "pdjax_seconds": stage["clock"] - validating,
                "pdjax_compile_seconds": run["stages"][0]["compile_seconds"],
                "with_validation": stage["clock"],
                "pdjax_samples": stage["samples"],
            }
    return {}


def peer_students(
    folder: Path, teacher: pdjax.Policy, bounding: Bounding
) -> Iterator[tuple[pdjax.Policy, dict[str, np.ndarray]]]:
    """Each 64x64 SiLU student that a peer saved, in order, with the rest of its file."""
    space = teacher.action_space
    for path in sorted(folder.glob("round_*.npz")):
        saved = dict(np.load(path))
        params = {
            f"layer_{i}": {name: jnp.asarray(saved[f"{name}_{i}"]) for name in ("kernel", "bias")}
            for i in range(3)
        }
        normalizer = Normalizer.from_float64(saved["mean"], saved["std"], np.inf)
        network, head = FeedForward(pdjax.MLP((64, 64), space.size)), Head(space, bounding=bounding)
        yield pdjax.Policy(params, normalizer, network, head, teacher.observation_space), saved
