"""Gymnasium environments as users write them, and the loop that users would play them with."""

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np

import pdjax
from pdjax.core.seeds import Stream, stream_key
from pdjax.evaluation.episodes import episode_keys

STEPS = 8
# One small program serves every job on a `Slide`.
BRIEF = {"hidden": (), "optimizer": "adam", "num_envs": 4, "steps_per_round": 8, "batch_size": 32}
BRIEF |= {"first_stage_rounds": 8, "max_samples": 768, "updates_per_round": 16, "progress": False}
BRIEF |= {"learning_rate": 0.1}


class Slide(gym.Env):
    """Costs the distance of a point from 0. `seen` is a view of its state."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (1,))
    action_space = gym.spaces.Box(-1, 1, (1,))

    def __init__(self, g=0.0):
        self.g, self.state = g, np.zeros(2)
        self.seen = self.state[:1]

    def start(self):
        return self.np_random.uniform(-2, 2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state[:] = self.start(), 0
        return np.float32(self.seen), {}

    def step(self, action):
        self.state += action[0] + self.g, 1
        return np.float32(self.seen), -abs(self.state[0]), False, self.state[1] >= STEPS, {}


def slide_like(**members):
    """A subclass under the same name, so that it shares compiled code."""
    return type("Slide", (Slide,), members)


def act(obs):
    return np.clip(-0.5 * obs, -1, 1)


TEACHER = pdjax.from_function(lambda obs: jnp.clip(-0.5 * obs, -1, 1), pdjax.make_env(Slide))


def report_seeds(episodes):
    keys = episode_keys(stream_key(0, Stream.REPORT), jnp.arange(episodes))
    return jax.vmap(lambda key: jax.random.bits(key, (), jnp.uint32))(keys).tolist()


def plain_loop(env, episodes, act=act):
    """The returns from the seeds that pdjax reports on."""
    returns = np.zeros(episodes)
    for episode, seed in enumerate(report_seeds(episodes)):
        (obs, _), done = env.reset(seed=seed), False
        while not done:
            obs, reward, terminated, truncated, _ = env.step(act(np.float32(obs)))
            returns[episode], done = returns[episode] + reward, terminated or truncated
    return returns


def assert_plays_as_a_plain_loop(env, reference, episodes=25, policy=TEACHER, act=act):
    expected = plain_loop(reference, episodes, act)
    result = pdjax.evaluate(policy, env, episodes=episodes)
    np.testing.assert_allclose(result.returns, expected, rtol=1e-4, atol=1e-4)
    return result


def register(monkeypatch, name, entry_point, **fields):
    monkeypatch.setitem(
        gym.registry, name, gym.envs.registration.EnvSpec(name, entry_point, **fields)
    )
    return name
