"""Time to keep 97% of a teacher on brax's hopper: pdjax and `brax.training.agents.bc`.

Neither side's clock includes evaluation, and both use settings tuned for this task.
"""

import sys
import tempfile
from pathlib import Path
from typing import Any

import pdjax
from benchmarks.harness.launching import (
    first_stage,
    kept_in_pdjax,
    launch,
    peer_students,
    reaches_mark,
    run_pdjax,
)
from benchmarks.harness.scoring import arguments, finish

OPTIONS = {"num_envs": 4, "steps_per_round": 64, "first_stage_rounds": 12}


def main() -> None:
    args = arguments(__doc__).parse_args()
    path = args.zoo / "ppo/Hopper-v3_1/Hopper-v3.zip"
    teacher, env = pdjax.load(path), pdjax.make_env("brax:hopper")
    kept = kept_in_pdjax(teacher, env)
    rows: list[dict[str, Any]] = []
    for seed in range(args.seeds):
        row: dict[str, Any] = {"seed": seed}
        with tempfile.TemporaryDirectory() as scratch:
            ours, theirs = Path(scratch, "pdjax"), Path(scratch, "peer")
            run = run_pdjax(path, "brax:hopper", seed, ours, apart=True, **OPTIONS)
            launch(
                sys.executable,
                "peers.brax_bc",
                teacher=path,
                env="hopper",
                out=theirs,
                seed=seed,
            )
            row |= {"pdjax_process_seconds": run["process_seconds"]} | first_stage(run, kept)
            once = None
            for student, saved in peer_students(theirs, teacher, "tanh"):
                # Pausing to show each student makes the trainer compile twice; it pays for one.
                once = once or float(saved["compile_seconds"])
                if reaches_mark(kept, student):
                    row["peer_seconds"] = float(saved["seconds"] - saved["compile_seconds"]) + once
                    row["peer_compile_seconds"] = once
                    break
        print(row, flush=True)
        rows.append(row)
    finish(rows, args.json)


if __name__ == "__main__":
    main()
