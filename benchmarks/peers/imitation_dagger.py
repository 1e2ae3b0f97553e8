"""`imitation`'s DAgger on a SAC teacher, saving the student and the clock after every round.

Runs in the peer's own environment (see docs/benchmarks.md). Judging is left to the caller,
so the peer pays nothing for evaluation.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from imitation.algorithms import bc, dagger
from imitation.policies.base import NormalizeFeaturesExtractor
from imitation.util import logger, networks, util
from stable_baselines3 import SAC
from stable_baselines3.common.policies import ActorCriticPolicy


def save_student(policy: ActorCriticPolicy, path: Path, seconds: float) -> None:
    layers = [*policy.mlp_extractor.policy_net[::2], policy.action_net]
    norm = policy.features_extractor.normalize
    arrays = {"mean": norm.running_mean, "std": torch.sqrt(norm.running_var + norm.eps)}
    for index, layer in enumerate(layers):
        arrays |= {f"kernel_{index}": layer.weight.T, f"bias_{index}": layer.bias}
    np.savez(path, seconds=seconds, **{k: v.detach().numpy() for k, v in arrays.items()})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--teacher", required=True)
    parser.add_argument("--env", default="HalfCheetah-v4")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--started", type=float, required=True, help="Unix time of the launch")
    parser.add_argument("--seconds", type=float, required=True)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--envs", type=int, default=8)
    parser.add_argument("--epochs", type=int, default=8)
    parser.add_argument("--batch-size", type=int, default=128)
    parser.add_argument("--learning-rate", type=float, default=2e-2)
    parser.add_argument("--decay", type=float, default=0.72, help="of the rate, per round")
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()

    torch.set_num_threads(args.threads)
    torch.manual_seed(args.seed)
    rng = np.random.default_rng(args.seed)
    venv = util.make_vec_env(args.env, rng=rng, n_envs=args.envs)
    spaces = {"observation_space": venv.observation_space, "action_space": venv.action_space}
    unused = {"learning_rate": 0.0, "lr_schedule": lambda _: 0.0, "buffer_size": 1}
    teacher = SAC.load(args.teacher, custom_objects=spaces | unused, device="cpu")
    student = ActorCriticPolicy(
        **spaces,
        lr_schedule=lambda _: 0.0,
        net_arch={"pi": [64, 64], "vf": []},
        activation_fn=torch.nn.SiLU,
        features_extractor_class=NormalizeFeaturesExtractor,
        features_extractor_kwargs={"normalize_class": networks.RunningNorm},
    )
    with tempfile.TemporaryDirectory() as scratch:
        quiet = logger.configure(scratch, [])
        learner = bc.BC(
            **spaces,
            policy=student,
            rng=rng,
            batch_size=args.batch_size,
            optimizer_kwargs={"lr": args.learning_rate},
            ent_weight=0.0,
            custom_logger=quiet,
        )
        trainer = dagger.SimpleDAggerTrainer(
            venv=venv,
            scratch_dir=scratch,
            expert_policy=teacher.policy,
            rng=rng,
            bc_trainer=learner,
            beta_schedule=dagger.LinearBetaSchedule(1),
            custom_logger=quiet,
        )
        args.out.mkdir(parents=True, exist_ok=True)
        while time.time() - args.started < args.seconds:
            trainer.train(
                1,
                rollout_round_min_episodes=args.envs,
                bc_train_kwargs={
                    "n_epochs": args.epochs,
                    "progress_bar": False,
                    "log_rollouts_venv": None,
                },
            )
            path = args.out / f"round_{trainer.round_num:04}.npz"
            save_student(student, path, time.time() - args.started)
            learner.optimizer.param_groups[0]["lr"] *= args.decay


if __name__ == "__main__":
    main()
