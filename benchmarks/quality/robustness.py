"""The share that students keep of their teacher's return, when both are disturbed in Gymnasium."""

import functools
import json
from pathlib import Path
from typing import Any

import numpy as np

import pdjax
from benchmarks.harness.disturbed_episodes import Episodes, build
from benchmarks.harness.scoring import WithMemory, arguments, finish

TEACHERS = {
    "cheetah": "sac/HalfCheetah-v3_1",
    "hopper": "ppo/Hopper-v3_1",
    "ant": "ppo/Ant-v3_1",
    "h1": "unitree_h1.pt",
}
DISTURBANCES = {
    "none": {},
    "mass x0.8": {"mass": 0.8},
    "mass x1.2": {"mass": 1.2},
    "friction x0.7": {"friction": 0.7},
    "friction x1.3": {"friction": 1.3},
    "push 0.5": {"push": 0.5},
    "push 0.7": {"push": 0.7},
    "noise": {"noise": 0.05},
}


class Judge:
    def __init__(self, name: str, zoo: Path, teachers: Path, episodes: int) -> None:
        self.teacher = pdjax.load((teachers if name == "h1" else zoo) / TEACHERS[name])
        self._task: Any = teachers / "unitree_h1/scene.xml", {}
        if name != "h1":
            self._task = self.teacher.task.id, self.teacher.task.kwargs
        # The H1 is trained in as an ordinary Gymnasium class, too.
        self.env = functools.partial(build, *self._task) if name == "h1" else None
        self._episodes, self._teachers = episodes, dict[str, Any]()
        lots, size = np.random.default_rng(0), self.teacher.action_space.size
        random = Episodes(*self._task).returns(lambda x: lots.uniform(-1, 1, (len(x), size)), 10)
        self._floor = random.mean()

    def row(self, student: pdjax.Policy, name: str) -> dict[str, Any]:
        episodes = Episodes(*self._task, **DISTURBANCES[name])
        if name not in self._teachers:
            self._teachers[name] = episodes.play(WithMemory(self.teacher), self._episodes)
        theirs, their_falls = self._teachers[name]
        own, falls = episodes.play(WithMemory(student), self._episodes)
        gaps = (own - theirs) / (theirs.mean() - self._floor)
        row = {"kept": 1 + gaps.mean(), "standard_error": gaps.std() / len(gaps) ** 0.5}
        row |= {"teacher": theirs.mean(), "falls": falls.sum(), "teacher_falls": their_falls.sum()}
        return {"disturbance": name} | {key: round(x.item(), 4) for key, x in row.items()}


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--teachers", type=Path, required=True, help="the folder with the H1")
    parser.add_argument("--tasks", nargs="+", choices=TEACHERS, default=list(TEACHERS))
    parser.add_argument("--job", choices=("distill", "shrink"), default="distill")
    parser.add_argument("--only", nargs="+", choices=DISTURBANCES, default=list(DISTURBANCES))
    parser.add_argument("--episodes", type=int, default=40)
    parser.add_argument("--options", type=json.loads, default={}, help="for the job, as JSON")
    args, rows = parser.parse_args(), []
    for task in args.tasks:
        judge = Judge(task, args.zoo, args.teachers, args.episodes)
        for seed in range(args.seeds):
            job = getattr(pdjax, args.job)
            result = job(judge.teacher, judge.env, seed=seed, progress=False, **args.options)
            run = {"task": task, "seed": seed, "samples": result.log[-1].samples}
            for name in args.only:
                rows.append(run | judge.row(result.policy, name))
                print(rows[-1], flush=True)
    finish(rows, args.json)


if __name__ == "__main__":
    main()
