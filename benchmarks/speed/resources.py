"""Peak memory of runs and of ten times longer ones, and memory over 1,000 calls in a process."""

import json
import os
import subprocess
import sys
import time

from benchmarks.harness.scoring import arguments, finish

_DISTILL = """
import sys, pdjax
longer = {"max_samples": int(sys.argv[2]), "patience": None} if len(sys.argv) > 2 else {}
print(pdjax.distill(sys.argv[1], progress=False, **longer).log[-1].samples)
"""
_TRAIN = """
import sys, pdjax
options = {"max_samples": int(sys.argv[1]), "patience": None, "capacity": 20_000}
print(pdjax.train("dqn", "CartPole-v1", progress=False, **options).log[-1].samples)
"""
_REPEAT = """
import json, sys, gymnasium as gym, psutil, pdjax
from pdjax.runtime.memory import mappings
short = {"max_episode_steps": 20}
env = {
    "object": lambda: gym.make("Pendulum-v1", **short),
    "factory": lambda: lambda: gym.make("Pendulum-v1", **short),
    "gymnasium id": lambda: pdjax.make_env("gymnasium:Pendulum-v1", **short),
    "native MuJoCo": lambda: pdjax.make_env("Hopper-v5", **short),
}[sys.argv[1]]
policy = pdjax.load(sys.argv[2]) if sys.argv[1] == "native MuJoCo" else pdjax.demo_teacher()
readings = {}
for call in range(1, 1001):
    pdjax.evaluate(policy, env(), episodes=5)
    if call in (10, 1000):
        readings[f"MB after {call}"] = psutil.Process().memory_info().rss >> 20
        readings[f"mappings after {call}"] = mappings()
print(json.dumps(readings))
"""


def measure(*command: str) -> tuple[str, float, int]:
    """A Python process's output, seconds and peak megabytes."""
    started = time.perf_counter()
    with subprocess.Popen([sys.executable, *command], stdout=subprocess.PIPE, text=True) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{command} failed")
    return output, time.perf_counter() - started, usage.ru_maxrss // 1024


def main() -> None:
    args = arguments(__doc__).parse_args()
    rows = []
    teacher, longer = str(args.zoo / "sac/HalfCheetah-v3_1"), []
    for job in ("default", "ten times longer"):
        samples, seconds, megabytes = measure("-c", _DISTILL, teacher, *longer)
        rows.append({"job": job, "samples": int(samples), "seconds": seconds, "MB": megabytes})
        longer = [str(10 * int(samples))]
    for budget in ("30000", "300000"):
        samples, seconds, megabytes = measure("-c", _TRAIN, budget)
        rows.append({"job": "dqn", "samples": int(samples), "seconds": seconds, "MB": megabytes})
    for form in ("object", "factory", "gymnasium id", "native MuJoCo"):
        readings, seconds, _ = measure("-c", _REPEAT, form, str(args.zoo / "sac/Hopper-v3_1"))
        rows.append({"job": f"1,000 calls, {form}", "seconds": seconds} | json.loads(readings))
    print(*rows, sep="\n")
    finish(rows, args.json)


if __name__ == "__main__":
    main()
