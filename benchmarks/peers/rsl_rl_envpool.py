"""rsl_rl's distillation of a MuJoCo Playground policy into a 64x64 MLP, on envpool."""

import argparse
import itertools
import json
import time
from pathlib import Path

import envpool
import numpy as np
import torch
from rsl_rl.algorithms import Distillation
from rsl_rl.models import MLPModel
from rsl_rl.storage import RolloutStorage
from tensordict import TensorDict

SETTINGS = {"envs": 32, "steps": 16, "epochs": 2, "gradient_length": 1, "rate": 5e-3, "halving": 30}
_SPACING = 1.15  # Of the times at which it saves a student.


class Teacher(torch.nn.Module):
    """A normaliser, SiLU layers, and a tanh of the first half of their outputs."""

    def __init__(self, arrays: list[np.ndarray]) -> None:
        super().__init__()
        self.mean, self.scale, *layers = map(torch.as_tensor, arrays)
        self.layers = list(itertools.batched(layers, 2, strict=True))

    def forward(self, obs: TensorDict) -> torch.Tensor:
        x = (obs["state"] - self.mean) * self.scale
        for index, (kernel, bias) in enumerate(self.layers):
            x = torch.addmm(bias, torch.nn.functional.silu(x) if index else x, kernel)
        return x.chunk(2, -1)[0].tanh()

    def reset(self, dones: torch.Tensor) -> None:
        pass


def grouped(obs: dict[str, np.ndarray]) -> TensorDict:
    state = torch.as_tensor(obs["state"], dtype=torch.float32)
    return TensorDict({"state": state}, [len(state)])


def save(student: MLPModel, path: Path, **figures: float) -> None:
    normalizer = student.obs_normalizer
    arrays = {"mean": normalizer.mean, "std": normalizer.std + normalizer.eps}
    layers = [x for x in student.mlp.modules() if isinstance(x, torch.nn.Linear)]
    for index, layer in enumerate(layers):
        arrays |= {f"kernel_{index}": layer.weight.T, f"bias_{index}": layer.bias}
    np.savez(path, **{name: x.detach().numpy() for name, x in arrays.items()}, **figures)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    kinds = {"teacher": Path, "task": str, "out": Path, "seed": int}
    for name, kind in (kinds | {"started": float, "seconds": float}).items():
        parser.add_argument(f"--{name}", type=kind, required=True)
    parser.add_argument("--options", type=json.loads, default={})
    args = parser.parse_args()
    settings = SETTINGS | args.options
    torch.manual_seed(args.seed)
    torch.set_num_threads(1)  # A second one only slows layers this small.
    envs = envpool.make_gymnasium(args.task, num_envs=settings["envs"], seed=1000 * args.seed)
    obs, actions = grouped(envs.reset()[0]), envs.action_space.shape
    shape = {"hidden_dims": (64, 64), "activation": "swish", "obs_normalization": True}
    student = MLPModel(obs, {"student": ["state"]}, "student", *actions, **shape)
    algorithm = Distillation(
        student,
        Teacher(list(np.load(args.teacher).values())),
        RolloutStorage("distillation", settings["envs"], settings["steps"], obs, actions, "cpu"),
        num_learning_epochs=settings["epochs"],
        gradient_length=settings["gradient_length"],
        learning_rate=settings["rate"],
        max_grad_norm=1.0,
    )
    # The rate has halved after so many rounds, and then falls as their inverse.
    schedule = torch.optim.lr_scheduler.LambdaLR(
        algorithm.optimizer, lambda rounds: 1 / (1 + rounds / settings["halving"])
    )
    ready = saved_at = time.time() - args.started
    for rounds in itertools.count(1):
        with torch.inference_mode():
            for _ in range(settings["steps"]):
                action = algorithm.act(obs).clamp(-1, 1).double().numpy()
                seen, reward, terminated, truncated, _ = envs.step(action)
                obs, dones = grouped(seen), torch.as_tensor(terminated | truncated)
                algorithm.process_env_step(obs, torch.as_tensor(reward), dones.long(), {})
        algorithm.update()
        schedule.step()
        if (seconds := time.time() - args.started) > min(_SPACING * saved_at, args.seconds):
            saved_at, samples = seconds, rounds * settings["envs"] * settings["steps"]
            path = args.out / f"round_{rounds:07}.npz"
            save(student, path, seconds=seconds, ready=ready, samples=samples)
        if seconds > args.seconds:
            return


if __name__ == "__main__":
    main()
