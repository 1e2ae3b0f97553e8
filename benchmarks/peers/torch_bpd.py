"""The BPD update in plain PyTorch, on a recorded dataset, for as many updates as fit the time."""

import argparse
import copy
import itertools
import json
import time
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn import functional


class Variational(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.mean = nn.Parameter(0.02 * torch.randn(inputs, outputs))
        self.log_sigma = nn.Parameter(torch.full((inputs, outputs), -5.0))
        self.bias = nn.Parameter(torch.zeros(outputs))

    def log_alpha(self) -> torch.Tensor:
        return (2 * self.log_sigma - 2 * (self.mean.abs() + 1e-16).log()).clamp(-10, 10)

    def pruned(self) -> torch.Tensor:
        return self.mean * (self.log_alpha() < 2)

    def kl(self) -> torch.Tensor:
        log_alpha = self.log_alpha()
        first = 0.63576 * torch.sigmoid(-1.8732 - 1.48695 * log_alpha)
        return (first + 0.5 * functional.softplus(-log_alpha)).sum()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if not self.training:
            return torch.addmm(self.bias, x, self.pruned())
        std = (x.square() @ (2 * self.log_sigma).exp() + 1e-8).sqrt()
        return torch.addmm(self.bias, x, self.mean) + std * torch.randn_like(std)


def network(layer: type, sizes: list[int]) -> nn.Sequential:
    pairs = ((layer(a, b), nn.SiLU()) for a, b in itertools.pairwise(sizes))
    return nn.Sequential(*list(itertools.chain(*pairs))[:-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dataset", required=True, help="an .npz with actions in [-1, 1]")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--started", type=float, required=True, help="Unix time of the launch")
    parser.add_argument("--seconds", type=float, required=True, help="what the schedule spans")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--options", type=json.loads, default={})
    args = parser.parse_args()
    options = {"rate": 3e-3, "tau": 0.05, "kl_weight": 2e-6} | args.options
    torch.manual_seed(args.seed)
    torch.set_num_threads(1)  # A second one only slows layers this small.
    torch.set_flush_denormal(True)

    data = np.load(args.dataset)
    mean, std = data["observations"].mean(0), data["observations"].std(0) + 1e-6
    rewards = data["rewards"] / np.sqrt(100 * np.square(data["rewards"]).mean())
    arrays = [(data[name] - mean) / std for name in ("observations", "next_observations")]
    arrays += [data["actions"], data["teacher_actions"], rewards, 0.99 * ~data["terminations"]]
    columns = [torch.as_tensor(np.float32(x)).reshape(len(x), -1) for x in arrays]
    inputs, outputs, hidden = len(mean), columns[2].shape[1], [64, 64]

    actor = network(Variational, [inputs, *hidden, outputs]).append(nn.Tanh())
    layers = [layer for layer in actor if isinstance(layer, Variational)]
    critics = nn.ModuleList(network(nn.Linear, [inputs + outputs, 32, 32, 1]) for _ in range(2))
    target_actor, target_critics = copy.deepcopy(actor).eval(), copy.deepcopy(critics)
    online = [*actor.parameters(), *critics.parameters()]
    targets = [*target_actor.parameters(), *target_critics.parameters()]
    actor_adam, critic_adam = (
        torch.optim.Adam(x.parameters(), options["rate"], eps=1e-12, fused=True)
        for x in (actor, critics)
    )

    update = 0
    while (progress := (time.time() - args.started) / args.seconds) < 1:
        update += 1
        rows = torch.randint(len(rewards), (128,))
        obs, next_obs, action, label, reward, discount = (x[rows] for x in columns)
        with torch.no_grad():
            noise = (0.2 * torch.randn_like(action)).clamp(-0.5, 0.5)
            later = torch.cat([next_obs, (target_actor(next_obs) + noise).clamp(-1, 1)], 1)
            target = reward + discount * torch.minimum(*(q(later) for q in target_critics))
        pair = torch.cat([obs, action], 1)
        critic_adam.zero_grad()
        sum(functional.mse_loss(q(pair), target) for q in critics).backward()
        critic_adam.step()
        action = actor(obs)
        value = critics[0](torch.cat([obs, action], 1))
        penalty = options["kl_weight"] * min(2 * progress, 1) * sum(x.kl() for x in layers)
        loss = functional.mse_loss(action, label) - 0.5 * value.mean() / value.abs().mean().detach()
        actor_adam.param_groups[0]["lr"] = options["rate"] * min(2 * (1 - progress), 1)
        actor_adam.zero_grad()
        (loss + penalty).backward(inputs=list(actor.parameters()))
        actor_adam.step()
        with torch.no_grad():
            torch._foreach_lerp_(targets, online, options["tau"])

    saved = {"mean": mean, "std": std, "updates": update}
    for index, layer in enumerate(layers):
        saved[f"kernel_{index}"] = layer.pruned().detach().numpy()
        saved[f"bias_{index}"] = layer.bias.detach().numpy()
    args.out.mkdir(parents=True, exist_ok=True)
    np.savez(args.out / "round_0.npz", **saved)


if __name__ == "__main__":
    main()
