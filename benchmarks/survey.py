"""Time every feature, on a small input and on one ten times larger, each in a new process.

`cold` runs from the launch, `again` is the same call repeated in that process, and `command` and
`cached` are the command line with an empty compilation cache and with a filled one.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import pdjax


class Feature(NamedTuple):
    call: Callable[[int], object]  # Given the scale: 1 or 10.
    command: Callable[[int], list[str]] | None = None


def job(name: str, subject: str, env: str | None, samples: int, **options: Any) -> Feature:
    """`distill`, `train` or `train_team`, for a fixed number of samples."""
    method = {"method": options.pop("method")} if "method" in options else {}

    def sized(scale: int) -> dict[str, Any]:
        size = {"updates" if method.get("method") == "bpd" else "max_samples": samples * scale}
        return options | size | {"patience": None}

    def call(scale: int) -> object:
        first = pdjax.demo_teacher() if subject == "demo" else subject
        return getattr(pdjax, name)(first, env, progress=False, **method, **sized(scale))

    def command(scale: int) -> list[str]:
        flag = {"distill": ["--teacher"], "train": [], "train_team": ["--algorithm"]}[name]
        flags = [*(["--env", env] if env else []), *(f"--method={x}" for x in method.values())]
        return [
            name.replace("_", "-"),
            *flag,
            subject,
            *flags,
            "--options",
            json.dumps(sized(scale)),
        ]

    return Feature(call, command)


def engine(task: str, steps: int, **options: Any) -> Feature:
    def call(scale: int) -> object:
        env = pdjax.make_env(task, max_episode_steps=steps, **options)
        if task not in IDLE:
            IDLE[task] = pdjax.from_function(lambda obs: [0.0] * env.action_space.size, env)
        return pdjax.evaluate(IDLE[task], env, episodes=100 * scale)

    return Feature(call)


def sized_policy(scale: int) -> "pdjax.Policy":
    """About 4,500 parameters for each unit of scale."""
    import jax

    teacher, width = pdjax.demo_teacher(), int(64 * scale**0.5)
    network = type(teacher.network)(teacher.network.module.clone(hidden=(width, width)))
    return teacher.replace(network=network, params=network.init(jax.random.key(0), 3))


def export(name: str, int8: bool = False) -> Feature:
    return Feature(lambda scale: pdjax.export(sized_policy(scale), name, int8=int8, progress=False))


def act(scale: int) -> None:
    teacher = pdjax.demo_teacher()
    for _ in range(10_000 * scale):
        teacher.act([1.0, 0.0, 0.0])


def teaching(scale: int) -> dict[str, Any]:
    return {"lifetime_rounds": 5 * scale, "generations": 1, "num_envs": 2, "uniform_rounds": 1}


def steps(scale: int) -> "pdjax.Dataset":
    return pdjax.collect(pdjax.demo_teacher(), samples=20_000 * scale, noise=0.1)


IDLE: dict[str, Any] = {}
QUIET = {"progress": False}
FEATURES = {
    "import": Feature(lambda scale: pdjax.distill, lambda scale: ["--help"]),
    "act": Feature(act),
    "engine gymnax": engine("Pendulum-v1", 200),
    "engine gymnasium": engine("Pendulum-v1", 200, engine="gymnasium"),
    "engine mujoco": engine("HalfCheetah-v5", 100, engine="mujoco"),
    "engine mjx": engine("InvertedPendulum-v5", 20, engine="mjx"),
    "engine brax": engine("brax:inverted_pendulum", 20),
    "engine playground": engine("playground:CartpoleBalance", 20),
    "evaluate": Feature(
        lambda scale: pdjax.evaluate(pdjax.demo_teacher(), episodes=1000 * scale),
        lambda scale: ["evaluate", "demo", "--episodes", str(1000 * scale)],
    ),
    "collect": Feature(
        steps, lambda scale: ["collect", "demo", "--out=d.npz", f"--samples={20_000 * scale}"]
    ),
    **{
        f"distill {method}": job("distill", "demo", None, 20_480, method=method)
        for method in ("supervised", "cloning", "dagger", "dart", "ppd", "kickstart")
    },
    "distill bpd": job("distill", "demo", None, 640, method="bpd"),
    "distill gru": job("distill", "demo", None, 8192, memory="gru", student_obs=[0, 1]),
    "distill dataset": Feature(
        lambda scale: pdjax.distill(steps(scale), max_samples=49_152, **QUIET)
    ),
    **{f"train {x}": job("train", x, "Acrobot-v1", 40_960) for x in ("ppo", "pg", "gasil")},
    **{f"train {x}": job("train", x, "Acrobot-v1", 5120) for x in ("dqn", "gumbel_td3")},
    **{f"train {x}": job("train", x, "Pendulum-v1", 5120) for x in ("td3", "ddpg", "sac")},
    "train team": job("train_team", "td3", "pdjax:PredatorPrey", 2560, random_samples=0),
    "teach": Feature(
        lambda scale: pdjax.teach(
            pdjax.demo_team(), lifetimes=2, baselines=[], **teaching(scale), **QUIET
        ),
        lambda scale: [
            "teach",
            "demo-team",
            "--lifetimes=2",
            "--options",
            json.dumps(teaching(scale)),
            "--baselines",
        ],
    ),
    "meta_learn": Feature(
        lambda scale: pdjax.meta_learn(pdjax.drifting_agents(20 * scale), **QUIET)
    ),
    "sweep": Feature(
        lambda scale: pdjax.sweep(
            pdjax.demo_teacher(), seeds=range(4 * scale), hidden=(16,), max_samples=49_152, **QUIET
        ),
        lambda scale: [
            "sweep",
            "--teacher=demo",
            f"--seeds={4 * scale}",
            "--hidden=16",
            '--options={"max_samples": 49152}',
        ],
    ),
    "shrink": Feature(
        lambda scale: pdjax.shrink(pdjax.demo_teacher(), hidden=(4 * scale,), **QUIET)
    ),
    "export onnx": export("policy.onnx"),
    "export c": export("policy.c"),
    "export int8": export("policy.c", int8=True),
}


def launched(arguments: list[str], folder: str) -> tuple[float, float, str]:
    """Seconds, peak megabytes and output."""
    started, environment = time.time(), os.environ | {"XDG_CACHE_HOME": folder}
    with tempfile.TemporaryFile("w+") as output:
        child = subprocess.Popen(
            [sys.executable, *arguments], cwd=folder, env=environment, stdout=output, stderr=output
        )
        _, status, usage = os.wait4(child.pid, 0)
        output.seek(0)
        text = output.read()
    if status:
        sys.exit(f"{arguments} failed:\n{text}")
    return time.time() - started, usage.ru_maxrss / 1024, text


def measured(name: str, scale: int, commands: bool) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        own = [str(Path(__file__).resolve()), "--one", name, str(scale), str(time.time())]
        _, peak, output = launched(own, folder)
        row = {"feature": name, "scale": scale, "peak_mb": peak} | json.loads(
            output.splitlines()[-1]
        )
        if commands and (command := FEATURES[name].command):
            for column in ("command", "cached"):
                row[column] = launched(["-m", "pdjax", *command(scale)], folder)[0]
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a regular expression for the features")
    parser.add_argument("--commands", type=int, nargs="*", default=[1, 10], help="at which scales")
    parser.add_argument("--json", type=Path, help="also write every figure here")
    parser.add_argument("--one", nargs=3, help=argparse.SUPPRESS)
    args, rows = parser.parse_args(), []
    if args.one:
        (name, scale, started), ends = args.one, []
        for _ in range(2):
            FEATURES[name].call(int(scale))
            ends.append(time.time())
        print(json.dumps({"cold": ends[0] - float(started), "again": ends[1] - ends[0]}))
        return
    for name in filter(re.compile(args.only).search, FEATURES):
        for scale in (1, 10):
            rows.append(measured(name, scale, scale in args.commands))
            print(
                {k: round(x, 2) if isinstance(x, float) else x for k, x in rows[-1].items()},
                flush=True,
            )
    if args.json:
        args.json.write_text(json.dumps(rows, indent=1))


if __name__ == "__main__":
    main()
