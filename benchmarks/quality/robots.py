"""The command line on real robots: share kept in the simulator's own loop, seconds and memory."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import pdjax
from benchmarks.harness.robots import ROBOTS, Judge
from benchmarks.harness.scoring import arguments, finish


def run(command: list[str]) -> dict[str, Any]:
    """Its report, with the wall time and the peak memory of a cold process."""
    started = time.time()
    with tempfile.TemporaryDirectory() as cache:
        settings = os.environ | {"JAX_COMPILATION_CACHE_DIR": cache}
        process = subprocess.Popen(command, stdout=subprocess.PIPE, env=settings)
        assert process.stdout is not None
        report, usage = json.load(process.stdout), os.wait4(process.pid, 0)[2]
    return report | {"seconds": time.time() - started, "megabytes": usage.ru_maxrss / 1024}


def main() -> None:
    parser = arguments(__doc__, zoo=False)
    parser.add_argument("--teachers", type=Path, required=True, help="the policies' folder")
    parser.add_argument("--robots", nargs="+", choices=ROBOTS, default=list(ROBOTS))
    parser.add_argument("--job", choices=("distill", "shrink"), default="distill")
    parser.add_argument("--first-seed", type=int, default=0)
    args, flags = parser.parse_known_args()
    rows, folder = [], tempfile.TemporaryDirectory()
    for robot in args.robots:
        reports = {}
        file, task = ROBOTS[robot]
        scene = json.dumps({"model": str(args.teachers / "unitree_h1/scene.xml")})
        # Before the judge is built, since a child's peak memory starts at its parent's.
        for seed in range(args.first_seed, args.seeds):
            out = Path(folder.name, f"{robot}_{seed}.safetensors")
            command = [sys.executable, "-m", "pdjax", args.job, "--json", f"--seed={seed}", *flags]
            command += ["--teacher", str(args.teachers / file), "--env", task, "--out", str(out)]
            reports[seed, out] = run(command + ["--env-kwargs", scene] * (robot == "h1"))
        rows += [(robot, *key, report) for key, report in reports.items()]
    judges, figures = {}, []
    for robot, seed, out, report in rows:
        judges[robot] = judge = judges.get(robot) or Judge(robot, args.teachers)
        kept, error = judge.kept(student := pdjax.load(out))
        row = {"robot": robot, "seed": seed, "kept": kept, "standard_error": error}
        row |= {"reported": report["kept"], "teacher": float(judge.returns.mean())}
        row |= {"parameters": student.num_params, "samples": report["log"][-1]["samples"]}
        figures.append(row | {x: report[x] for x in ("seconds", "compile_seconds", "megabytes")})
        print(figures[-1], flush=True)
    finish(figures, args.json)


if __name__ == "__main__":
    main()
