"""Records `mpe_steps.npz` from PettingZoo 1.22.3, whose `simple_tag` is OpenAI's.

Later releases move a disc before they change its velocity.
"""

from pathlib import Path

import numpy as np
from pettingzoo.mpe import simple_tag_v2

env = simple_tag_v2.raw_env(num_adversaries=2, max_cycles=1000, continuous_actions=True)
rng, steps = np.random.default_rng(0), []
for episode in range(4):
    env.reset(seed=episode)
    for _ in range(60):
        discs = env.world.entities
        position = np.array([disc.state.p_pos for disc in discs])
        velocity = np.array([disc.state.p_vel for disc in discs])
        # Predators give chase; the prey runs into an obstacle, or out of the square.
        aims = np.array([position[2], position[2], position[3] if episode % 2 else (9, -9)])
        actions = np.clip(4 * (aims - position[:3]) + rng.normal(0, 0.7, (3, 2)), -1, 1)
        for x, y in actions:
            env.step(np.maximum([0, x, -x, y, -y], 0).astype(np.float32))
        obs = np.concatenate([env.observe(name) for name in env.agents])
        steps.append((position, velocity, actions, obs, [env.rewards[name] for name in env.agents]))
names = "position", "velocity", "action", "obs", "reward"
arrays = {k: np.array(x, np.float32) for k, x in zip(names, zip(*steps, strict=True), strict=True)}
np.savez_compressed(Path(__file__).with_name("mpe_steps.npz"), **arrays)
