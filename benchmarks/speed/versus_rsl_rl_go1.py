"""Time for a cold process to keep 97% of MuJoCo Playground's Go1 on envpool: pdjax and rsl_rl.

Students are judged afterwards. The peer plays no episodes of its own, so pdjax's clock is given
with and without its validation.
"""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from benchmarks.harness.launching import first_stage, launch, peer_students, reaches_mark, run_pdjax
from benchmarks.harness.robots import Judge
from benchmarks.harness.scoring import arguments, finish

# The peer's student, and a first stage that is as short as is likely to be enough.
OPTIONS = {"hidden": [64, 64], "updates_per_round": 128, "first_stage_rounds": 24}
OPTIONS |= {"patience": None, "max_samples": 74_000}


def save_weights(model: Path, out: Path) -> None:
    """In the order that the graph uses them."""
    graph = onnx.load(model).graph
    arrays = {x.name: onnx.numpy_helper.to_array(x) for x in graph.initializer}
    np.savez(out, *(arrays[name] for node in graph.node for name in node.input if name in arrays))


def main() -> None:
    parser = arguments(__doc__, zoo=False)
    parser.add_argument("--teachers", type=Path, required=True, help="the policies' folder")
    parser.add_argument("--peer-python", required=True, help="the Python with rsl_rl and envpool")
    parser.add_argument("--peer-options", default="{}", help="as JSON")
    parser.add_argument("--peer-seconds", type=float, default=300)
    args, rows = parser.parse_args(), []
    judge = Judge("go1", args.teachers)

    for seed in range(args.seeds):
        row: dict[str, Any] = {"seed": seed}
        with tempfile.TemporaryDirectory() as scratch:
            ours, weights = Path(scratch, "pdjax"), Path(scratch, "teacher.npz")
            run = run_pdjax(judge.path, judge.task, seed, ours, apart=True, **OPTIONS)
            save_weights(judge.path, weights)
            job = {"teacher": weights, "task": judge.task.removeprefix("envpool:"), "seed": seed}
            job |= {"out": scratch, "seconds": args.peer_seconds, "options": args.peer_options}
            launch(args.peer_python, "peers.rsl_rl_envpool", **job)
            row |= first_stage(run, judge.kept)
            for student, saved in peer_students(Path(scratch), judge.teacher, "clip"):
                if reaches_mark(judge.kept, student):
                    row |= {f"peer_{x}": float(saved[x]) for x in ("seconds", "ready", "samples")}
                    break
        print(row, flush=True)
        rows.append(row)
    finish(rows, args.json)


if __name__ == "__main__":
    main()
