"""Time for a cold process to keep 97% of the SAC HalfCheetah teacher: pdjax and `imitation`."""

import tempfile
from pathlib import Path
from typing import Any

from judge import Judge, arguments, finish
from races import MARK, launch, peer_students, run_pdjax

import pdjax

TASK = "HalfCheetah-v4"


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--peer-python", required=True, help="the Python that has imitation")
    parser.add_argument("--peer-seconds", type=float, default=300, help="when to stop the peer")
    args = parser.parse_args()
    path = args.zoo / "sac/HalfCheetah-v3_1/HalfCheetah-v3.zip"
    teacher = pdjax.load(path)
    judge = Judge(teacher.act, TASK, {})

    def share(student: pdjax.Policy) -> float:
        """Twenty episodes are enough to pass over a student that is far from the mark."""
        screened, error = judge.kept(student.act, episodes=20)
        return screened if screened + 2 * error < MARK else judge.kept(student.act)[0]

    rows: list[dict[str, Any]] = []
    for seed in range(args.seeds):
        with tempfile.TemporaryDirectory() as scratch:
            ours, theirs = Path(scratch, "pdjax"), Path(scratch, "peer")
            run = run_pdjax(path, TASK, seed, ours)
            options = {"teacher": path, "out": theirs, "seed": seed, "seconds": args.peer_seconds}
            launch(args.peer_python, "peers/imitation_dagger.py", **options)
            stages = [(s["clock"], share(pdjax.load(s["file"]))) for s in run["stages"]]
            curve = []
            for student, saved in peer_students(theirs, teacher, "clip"):
                curve.append((float(saved["seconds"]), share(student)))
                if curve[-1][1] >= MARK:
                    break
            row = {
                "seed": seed,
                "pdjax_seconds": next((clock for clock, kept in stages if kept >= MARK), None),
                "pdjax_compile_seconds": run["compile_seconds"],
                "pdjax_process_seconds": run["process_seconds"],
                "pdjax_kept": judge.kept(pdjax.load(ours / "best.safetensors").act)[0],
                "peer_reached": curve[-1][1] >= MARK,
                "peer_seconds": curve[-1][0],
                "peer_best_kept": max(kept for _, kept in curve),
            }
        print(row, flush=True)
        rows.append(row | {"pdjax_curve": stages, "peer_curve": curve})
    finish(rows, args.json)


if __name__ == "__main__":
    main()
