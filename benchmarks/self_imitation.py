"""GASIL against PPO with the same settings, seeds and samples, when rewards are delayed."""

import numpy as np
from judge import arguments, finish, in_parallel

import pdjax
from pdjax.jobs.statistics import mean_interval


def returns(algorithm: str, task: str, delay: int, samples: int, seeds: range) -> list[float]:
    env = pdjax.make_env(task, reward_delay=delay)
    options = {"max_samples": samples, "patience": None, "progress": False}
    return [pdjax.train(algorithm, env, seed=seed, **options).mean for seed in seeds]


def main() -> None:
    parser = arguments(__doc__, seeds=10, zoo=False)
    parser.add_argument("--task", default="pdjax:PointMass")
    parser.add_argument("--delay", type=int, default=20)
    parser.add_argument("--samples", type=int, default=200_000)
    parser.add_argument("--first-seed", type=int, default=0)
    args = parser.parse_args()
    seeds = range(args.first_seed, args.first_seed + args.seeds)
    jobs = [(name, args.task, args.delay, args.samples, seeds) for name in ("gasil", "ppo")]
    gasil, ppo = map(np.array, in_parallel(returns, jobs, workers=2))
    rows = []
    for name, values in {"gasil": gasil, "ppo": ppo, "difference": gasil - ppo}.items():
        low, high = mean_interval(values)
        print(f"{name:<10} {values.mean():.1f} [{low:.1f}, {high:.1f}]")
        rows.append({"name": name, "by_seed": values.tolist(), "interval": [low, high]})
    finish(rows, args.json)


if __name__ == "__main__":
    main()
