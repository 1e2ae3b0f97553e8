"""Host Gymnasium, gymnax and brax environments, and `make_env` itself."""

import gymnasium as gym
import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnax.wrappers import FlattenObservationWrapper

import pdjax
from support.probes import Corridor

pytestmark = pytest.mark.usefixtures("loose_broadcasting")
KEYS = jax.random.split(jax.random.key(0), 3)


def random_steps(env, steps):
    def one_step(state, key):
        action = env.action_space.sample(key, (len(KEYS),))
        following, step = env.step(state, action)
        return following, (state.obs, action, step)

    keys = jax.random.split(jax.random.key(1), steps)
    return jax.device_get(jax.jit(lambda: jax.lax.scan(one_step, env.reset(KEYS), keys)[1])())


class RecordSeeds(gym.Wrapper):
    def reset(self, *, seed=None, options=None):
        self.seeds.append(seed)
        return super().reset(seed=seed)


@pytest.mark.parametrize("task", ["LunarLander-v3", "Reacher-v5", "Blackjack-v1"])
def test_host_steps_match_gymnasium(task):
    made = []

    def factory():
        made.append(RecordSeeds(gym.make(task)))
        made[-1].seeds = []
        return made[-1]

    def flat(tree, *index):
        return np.hstack([leaf[index] for leaf in map(np.asarray, jax.tree.leaves(tree))])

    env = pdjax.make_env(factory)
    for probed in made:
        probed.seeds.clear()
    obs, action, step = random_steps(env, 160)
    assert step.done[:, 0].any()
    reference, seeds, done = gym.make(task), iter(made[1].seeds), True
    for time in range(160):
        if done:
            np.testing.assert_allclose(
                flat(obs, time, 0), flat(reference.reset(seed=next(seeds))[0])
            )
        final, reward, terminated, truncated, _ = reference.step(action[time, 0])
        np.testing.assert_allclose(flat(step.final_obs, time, 0), flat(final), rtol=1e-6)
        assert step.reward[time, 0] == pytest.approx(reward, rel=1e-6)
        assert (step.terminated[time, 0], step.truncated[time, 0]) == (terminated, truncated)
        done = terminated or truncated
    every_seed = [seed for env in made for seed in env.seeds]
    assert len(set(every_seed)) == len(every_seed)


def test_an_environment_object_keeps_its_wrappers_and_changes():
    corridor = Corridor()
    corridor.pay = 2.0
    env = pdjax.make_env(gym.wrappers.TransformReward(corridor, lambda reward: 5 * reward))
    knows_the_door = pdjax.from_function(lambda obs: jnp.array([0, obs["door"] - 1]), env)
    assert pdjax.evaluate(knows_the_door, env, episodes=30).returns.tolist() == [30] * 30
    assert not env.pool._batches


@pytest.mark.parametrize("name", sorted(set(gymnax.registered_envs) - {"MNISTBandit-bsuite"}))
def test_every_gymnax_task_traces_with_the_shapes_it_declares(name):
    env = pdjax.make_env(f"gymnax:{name}")
    policy = pdjax.from_function(lambda obs: env.action_space.sample(KEYS[0]), env)
    run = jax.eval_shape(lambda: pdjax.rollout(KEYS[0], policy, env, steps=4, num_envs=2))
    assert run.step.final_obs.shape == (4, 2, *env.observation_space.shape)
    assert run.step.reward.shape == run.step.terminated.shape == (4, 2)


def test_gymnax_params_and_wrappers_are_honoured():
    _, _, step = random_steps(pdjax.make_env("gymnax:Pendulum-v1", max_episode_steps=4, dt=0.0), 8)
    assert step.truncated[:, 0].tolist() == [False, False, False, True] * 2
    np.testing.assert_array_equal(step.final_obs[0], step.final_obs[3])

    catch, params = gymnax.make("Catch-bsuite")
    _, _, plain = random_steps(pdjax.make_env((catch, params)), 12)
    _, _, flat = random_steps(pdjax.make_env(FlattenObservationWrapper(catch)), 12)
    assert plain.terminated.any()
    np.testing.assert_array_equal(flat.final_obs, plain.final_obs.reshape(12, 3, 50))


def test_brax_steps_are_braxs_own_with_fresh_starts():
    from brax import envs

    raw = envs.get_environment("inverted_pendulum", backend="spring")
    wrapped = envs.create("inverted_pendulum", backend="spring", episode_length=30, batch_size=7)
    env = pdjax.make_env(wrapped)
    assert (env.max_episode_steps, env.engine) == (30, "brax-spring")
    obs, action, step = random_steps(env, 60)
    state, advance = jax.jit(raw.reset)(KEYS[0]), jax.jit(raw.step)
    for time in range(step.done[:, 0].argmax() + 1):
        state = advance(state, action[time, 0])
        np.testing.assert_allclose(step.final_obs[time, 0], state.obs, atol=2e-3)
        assert (step.reward[time, 0], step.terminated[time, 0]) == (state.reward, state.done)
    assert state.done
    restarts = obs[1:][step.done[:-1]]
    assert len(np.unique(restarts[:, 0])) == len(restarts) > 3
    assert np.abs(restarts).max() <= 0.011


def test_the_time_feature_counts_down_and_restarts():
    obs, _, step = random_steps(
        pdjax.make_env("Pendulum-v1", time_feature=True, max_episode_steps=4), 5
    )
    np.testing.assert_allclose(obs[:, 0, 3], [1, 0.75, 0.5, 0.25, 1])
    assert step.final_obs[3, 0, 3] == 0


def test_the_time_feature_of_a_dict_goes_after_its_observation():
    def with_goal():
        env, goal = gym.make("Pendulum-v1", max_episode_steps=4), gym.spaces.Box(0, 1, (2,))
        space = gym.spaces.Dict({"observation": env.observation_space, "goal": goal})
        return gym.wrappers.TransformObservation(
            env, lambda obs: {"observation": obs, "goal": goal.high}, space
        )

    env = pdjax.make_env(with_goal, time_feature=True)
    assert (env.observation_space["observation"].size, env.observation_space.size) == (4, 6)
    obs, _, _ = random_steps(env, 5)
    np.testing.assert_allclose(obs["observation"][:, 0, 3], [1, 0.75, 0.5, 0.25, 1])
    np.testing.assert_array_equal(obs["goal"], np.ones((5, 3, 2)))
    with pytest.raises(pdjax.InputError, match='a dict with an "observation" vector'):
        pdjax.make_env(Corridor, time_feature=True)


def test_a_name_picks_the_engine():
    names = ["cartpole-V1", "gymnasium:CartPole-v1", "Hopper-v5", "Reacher-v5", "Brax:fast"]
    engines = [pdjax.make_env(name).engine for name in names]
    assert engines[:4] == ["gymnax", "gymnasium", "mujoco", "gymnasium"]
    assert engines[4].startswith("brax")


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        ("HalfCheeta-v4", {}, "Did you mean HalfCheetah-v4"),
        ("HalfCheetah-v3", {}, "HalfCheetah-v[45]"),
        ("gymnax:Brakeout-MinAtar", {}, "Did you mean Breakout-MinAtar"),
        ("brax:hoper", {}, "hopper"),
        ("bracks:hopper", {}, "Unknown library"),
        ("brax:hopper", {"backend": "x"}, "backend"),
        ("Hopper-v4", {"engine": "brax"}, "Choose from: gymnasium, mjx, mujoco"),
        ("Hopper-v4", {"gravity": 1}, "gravity"),
        ("Hopper-v4", {"healthy_z_range": "high"}, "healthy_z_range"),
        ("Pendulum-v1", {"g": "high"}, "high"),
        ("gymnax:CartPole-v1", {"gravitation": 1}, "gravity"),
        ("Pendulum-v1", {"max_episode_steps": 0}, "max_episode_steps"),
        (3, {}, "not an environment"),
    ],
)
def test_a_wrong_task_is_refused_with_the_fix(env, options, message):
    with pytest.raises(pdjax.InputError, match=message):
        pdjax.make_env(env, **options)
