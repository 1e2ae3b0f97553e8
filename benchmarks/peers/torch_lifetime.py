"""One always-advised student lifetime on the one-box task, in plain PyTorch and NumPy.

It has pdjax's networks and counts of episodes and updates, and plays its episodes in batches.
"""

import argparse
import copy
import json
import time
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

RADII, MASSES = np.array([0.1, 0.1, 0.25]), np.array([1.0, 1.0, 7.0])[:, None]
TARGETS = np.array([-0.85, 0, 0.85, 0])


def frozen(arrays: dict[str, np.ndarray], name: str) -> nn.Module:
    """A saved ReLU policy, with its normaliser folded into the first layer."""
    layers: list[nn.Module] = []
    for index in range(3):
        kernel, bias = arrays[f"{name}/kernel_{index}"], arrays[f"{name}/bias_{index}"]
        if index == 0:
            kernel = kernel * arrays[f"{name}/scale"][:, None]
            bias = bias - arrays[f"{name}/mean"] @ kernel
        layer = nn.Linear(*kernel.shape)
        layer.load_state_dict({"weight": torch.tensor(kernel.T), "bias": torch.tensor(bias)})
        layers += [layer, nn.ReLU() if index < 2 else nn.Tanh()]
    return nn.Sequential(*layers).requires_grad_(False)


def mlp(inputs: int, outputs: int, critic: bool) -> nn.Module:
    def hidden(size: int) -> list[nn.Module]:
        norm = [nn.RMSNorm(32, 1e-6, elementwise_affine=False)] if critic else []
        return [nn.Linear(size, 32), nn.ReLU(), *norm]

    last = nn.Linear(32, outputs)
    nn.init.zeros_(last.weight), nn.init.zeros_(last.bias)
    return nn.Sequential(*hidden(inputs), *hidden(32), last, *([] if critic else [nn.Tanh()]))


def contacts(position: np.ndarray) -> np.ndarray:
    offsets = position[:, :, None] - position[:, None]
    distances = np.linalg.norm(offsets, axis=-1, keepdims=True)
    depths = 1e-3 * np.logaddexp(0, ((RADII[:, None] + RADII)[..., None] - distances) / 1e-3)
    return 100 * depths * offsets / np.maximum(distances, 1e-12)


@torch.no_grad()
def play(count: int, worker: nn.Module, expert: nn.Module, student: nn.Module) -> list[Tensor]:
    """Observations, goals, rewards, continuation flags and next observations, flat."""
    position, velocity = (
        np.random.default_rng().uniform(-1, 1, (count, 3, 2)),
        np.zeros((count, 3, 2)),
    )
    position[:, 2] = -0.25, 0

    def observed(decision: int) -> Tensor:
        rest = np.tile(TARGETS, (count, 1)), np.full((count, 1), 1 - decision / 5)
        views = [
            (velocity[:, i], position[:, i], position[:, 2], rest[0], position[:, 1 - i], rest[1])
            for i in (0, 1)
        ]
        return torch.tensor(np.hstack(sum(views, ())), dtype=torch.float32)

    steps, obs = [], observed(0)
    for decision in range(10):
        goals, reward = torch.stack([expert(obs[:, :13]), student(obs[:, 13:])], 1), np.zeros(count)
        for _ in range(5):
            pushes = worker(
                torch.cat([torch.tensor(position[:, :2], dtype=torch.float32), goals], 2)
            )
            force = contacts(position).sum(2)
            force[:, :2] += 2 * pushes.numpy()
            moved = 0.75 * velocity + 0.1 * force / MASSES
            velocity[:, :2] = moved[:, :2]
            position[:, :2] += 0.1 * moved[:, :2]
            gripped = (np.abs(contacts(position)[:, 2, :2, 0]) >= 0.005).all(1)
            velocity[gripped, 2] = moved[gripped, 2]
            position[gripped, 2] += 0.1 * moved[gripped, 2]
            reward -= np.square(position[:, 2] - TARGETS[:2]).sum(1)
        earned, later = torch.tensor(reward, dtype=torch.float32), observed(decision + 1)
        steps.append((obs, goals.flatten(1), earned, torch.full((count,), decision < 9), later))
        obs = later
    return [torch.cat(part) for part in zip(*steps, strict=True)]


class Student:
    def __init__(self) -> None:
        self.actor = mlp(13, 2, critic=False)
        self.critics = nn.ModuleList(mlp(30, 1, critic=True) for _ in range(2))
        self.targets = copy.deepcopy(nn.ModuleList([self.actor, self.critics])).requires_grad_(
            False
        )
        self.actor_steps = torch.optim.Adam(self.actor.parameters(), 1e-4, fused=True)
        self.critic_steps = torch.optim.Adam(self.critics.parameters(), 1e-3, fused=True)

    def learn(self, replay: list[Tensor], expert: nn.Module, updates: int, batch: int) -> None:
        online = [*self.actor.parameters(), *self.critics.parameters()]
        targets = list(self.targets.parameters())
        for index, rows in enumerate(torch.randint(len(replay[0]), (updates, batch))):
            obs, goals, reward, goes_on, later = (part[rows] for part in replay)
            with torch.no_grad():
                noise = (0.2 * torch.randn(batch, 2)).clamp(-0.5, 0.5)
                own = (self.targets[0](later[:, 13:]) + noise).clamp(-1, 1)
                joint = torch.cat([later, expert(later[:, :13]), own], 1)
                value = torch.minimum(*(critic(joint)[:, 0] for critic in self.targets[1]))
                target = reward + 0.99 * goes_on * value
            joint = torch.cat([obs, goals], 1)
            self.critic_steps.zero_grad()
            sum(
                (critic(joint)[:, 0] - target).square().mean() for critic in self.critics
            ).backward()
            self.critic_steps.step()
            if index % 2:
                joint = torch.cat([obs, expert(obs[:, :13]), self.actor(obs[:, 13:])], 1)
                self.actor_steps.zero_grad()
                (-self.critics[0](joint).mean()).backward()
                self.actor_steps.step()
            with torch.no_grad():
                torch._foreach_lerp_(targets, online, 0.01)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--weights", type=Path, required=True)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--started", type=float, required=True)
    args = parser.parse_args()
    torch.set_num_threads(1)  # A second one only slows layers this small.
    arrays, began = dict(np.load(args.weights)), time.time()
    worker, expert = frozen(arrays, "worker"), frozen(arrays, "agent_0")
    student, replay, curve = Student(), None, []

    def advised(obs: Tensor) -> Tensor:
        return (expert(obs) + 0.1 * torch.randn(len(obs), 2)).clamp(-1, 1)

    for _ in range(200):
        lesson, temporary = play(1, worker, expert, advised), copy.deepcopy(student)
        temporary.learn(lesson, expert, updates=50, batch=10)
        parts = [lesson, play(2, worker, expert, temporary.actor), *([replay] if replay else [])]
        replay = [torch.cat(part) for part in zip(*parts, strict=True)]
        student.learn(replay, expert, updates=150, batch=50)
        curve.append(float(play(10, worker, expert, student.actor)[2].sum() / 10))
    now = time.time()
    figures = {"seconds": now - began, "cold": now - args.started, "final": np.mean(curve[-10:])}
    args.out.write_text(json.dumps(figures))


if __name__ == "__main__":
    main()
