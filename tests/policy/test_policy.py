import types

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pdjax
from pdjax.policy.normalizer import Moments, Normalizer
from pdjax.policy.spaces import Box, Discrete, Group
from support.common import DATA
from support.probes import Corridor, Noise

KEY = jax.random.key(0)


def test_act_takes_any_batch_shape_and_works_under_jit_and_vmap():
    policy = pdjax.load(DATA / "sb3/td3")
    obs = np.random.default_rng(0).normal(size=(4, 5, 3))
    actions = policy.act(obs)
    assert actions.shape == (4, 5, 1)
    np.testing.assert_allclose(policy.act(obs[2, 3].tolist()), actions[2, 3], atol=1e-6)
    traced = jax.jit(jax.vmap(pdjax.Policy.act, (None, 0)))(policy, obs)
    np.testing.assert_allclose(traced, actions, atol=1e-6)
    with pytest.raises(pdjax.InputError, match=r"shape \(3,\).*got \(4,\)"):
        policy.act(np.zeros(4))


@pytest.mark.parametrize(
    ("agent", "task"),
    [("dqn", "CartPole-v1"), ("td3", "Pendulum-v1"), ("a2c_discrete_obs", "FrozenLake-v1")],
)
def test_gymnasium_accepts_an_action_as_it_is(agent, task):
    env = gym.make(task)
    action = pdjax.load(DATA / "sb3" / agent).act(env.reset(seed=0)[0])
    assert env.action_space.contains(action)
    assert env.observation_space.contains(env.step(action)[0])


def test_sampling_follows_the_declared_distribution():
    obs = np.zeros((20_000, 3))
    answer = jnp.array([0.5, -1.0]), jnp.log(jnp.array([0.1, 0.3]))
    gaussian = pdjax.from_function(lambda obs: answer, Noise(), offers="gaussian")
    np.testing.assert_allclose(gaussian.act(obs[0]), [0.5, -1])
    np.testing.assert_allclose(gaussian.act(obs, key=KEY).std(0), [0.1, 0.3], rtol=0.03)

    env = Noise(Box.between(0, 4, (2,)))
    squashed = pdjax.from_function(lambda obs: answer, env, offers="squashed_gaussian")
    unsquashed = np.arctanh(squashed.act(obs, key=KEY) / 2 - 1)
    np.testing.assert_allclose(unsquashed.mean(0), [0.5, -1], atol=0.01)

    logits = jnp.log(jnp.array([0.2, 0.5, 0.3]))
    categorical = pdjax.from_function(lambda obs: logits, Noise(Discrete(3)), offers="logits")
    shares = np.bincount(categorical.act(obs, key=KEY)) / len(obs)
    np.testing.assert_allclose(shares, [0.2, 0.5, 0.3], atol=0.01)

    greedy = categorical.replace(head=type(categorical.head)(Discrete(3), "q_values", epsilon=0.3))
    shares = np.bincount(greedy.act(obs, key=KEY)) / len(obs)
    np.testing.assert_allclose(shares, [0.1, 0.8, 0.1], atol=0.01)


def test_a_policy_with_memory_steps_and_refuses_act():
    policy = pdjax.from_function(lambda o, m: (m, m + o[:2]), Noise(), memory=jnp.ones(2))
    action, memory = policy.step(np.full((4, 3), 2.0), policy.initial_memory((4,)))
    np.testing.assert_array_equal([action, memory], [np.ones((4, 2)), np.full((4, 2), 3)])
    with pytest.raises(pdjax.InputError, match="initial_memory"):
        policy.act(np.zeros(3))


def test_a_wrapped_function_sees_the_observation_as_the_environment_gives_it():
    env = pdjax.make_env(Corridor())
    policy = pdjax.from_function(lambda o: jnp.array([o["time"][0] > 1, o["door"] - 1]), env)
    np.testing.assert_array_equal(policy.act({"time": np.float32([2]), "door": 3}), [1, 2])
    with pytest.raises(pdjax.InputError, match="door"):
        policy.act({"time": np.float32([2])})
    with pytest.raises(pdjax.InputError, match=r"returns 3 numbers.*needs 2"):
        pdjax.from_function(lambda obs: obs, Noise()).act(np.zeros(3))


def test_moments_ignore_batching_and_invalid_rows():
    rng = np.random.default_rng(0)
    data, valid = rng.normal(3, 2, (90, 4)).astype("f4"), rng.random(90) < 0.7
    valid[:10], data[:, 3] = False, 8.9
    data[~valid] = np.nan
    moments = Moments.empty(4)
    for rows in np.split(np.arange(90), [10, 11, 50]):
        moments = moments.update(jnp.asarray(data[rows]), jnp.asarray(valid[rows]))
    np.testing.assert_allclose(moments.mean, data[valid].mean(0), rtol=1e-5)
    np.testing.assert_allclose(moments.variance[:3], data[valid].var(0)[:3], rtol=1e-5)
    assert abs(moments.normalizer()(jnp.full(4, 8.91))[3]) < 0.01  # A constant is not magnified.


@pytest.mark.parametrize("mean", [47.37, -1234.5, 0.3])
def test_an_input_is_scaled_if_it_varies_by_more_than_rounding(mean):
    noise = np.random.default_rng(0).normal(size=20_000)
    jitter = np.spacing(np.float32(mean)) * (noise > 0)
    data = jnp.asarray(mean + np.stack([2e-6 * mean * noise, jitter, 0 * noise], 1), jnp.float32)
    moments = Moments.empty(3)
    for rows in np.split(data, 4):
        moments = moments.update(rows, jnp.ones(len(rows), bool))
    scaled = moments.normalizer()(data)
    np.testing.assert_allclose(np.sqrt(np.mean(scaled**2, 0)), [1, 0, 0], atol=0.06)


class Tensor:
    """As a torch tensor with a gradient is: NumPy cannot read it until it is detached."""

    def __init__(self, values):
        self.values = values

    def __array__(self, dtype=None, copy=None):
        raise RuntimeError("It requires a gradient.")

    def is_floating_point(self):
        return True

    def float(self):
        return self

    def detach(self):
        return types.SimpleNamespace(cpu=lambda: self.values)


def test_act_takes_tensors_and_names_what_is_no_observation():
    policy, obs = pdjax.load(DATA / "sb3/td3"), np.float32([0.6, 0.8, 1])
    action = policy.act(Tensor(obs))
    assert isinstance(action, np.ndarray) and action == policy.act(obs)
    parts = policy.replace(observation_space=Group.of({"a": Box((2,)), "b": Box((1,))}))
    assert parts.act({"a": Tensor(obs[:2]), "b": [1], "mission": "swing up"}) == action
    for wrong in ((obs, {}), None):  # The first is all that reset() gave.
        with pytest.raises(pdjax.InputError, match="Expected an array"):
            policy.act(wrong)


@pytest.mark.parametrize(
    "env", ["CartPole-v1", gym.make("CartPole-v1"), lambda: gym.make("CartPole-v1")]
)
def test_a_function_takes_its_spaces_from_a_task_in_any_form(env):
    policy = pdjax.from_function(lambda obs: jnp.int32(obs[2] > 0), env)
    assert policy.act(np.float32([[0, 0, 1, 0], [0, 0, -1, 0]])).tolist() == [1, 0]


def test_a_float64_normalizer_survives_float32():
    normalizer = Normalizer.from_float64(np.array([8.3]), np.array([1e-4]), 10.0)
    value = np.float32(8.3002)
    assert normalizer(jnp.array([value]))[0] == pytest.approx((float(value) - 8.3) / 1e-4, abs=1e-5)


@pytest.mark.parametrize("agent", ["dqn", "td3", "a2c_discrete_obs", "ppo_multi_discrete"])
def test_predict_answers_one_observation_or_a_batch_as_stable_baselines3_does(agent):
    policy, reference = (
        pdjax.load(DATA / "sb3" / agent),
        np.load(DATA / "sb3" / agent / "reference.npz"),
    )
    for rows in (slice(None), 0):
        starts = np.ones(len(reference["obs"]), bool)[rows]
        action, state = policy.predict(reference["obs"][rows], None, starts)
        assert state is None
        assert isinstance(action, np.ndarray)
        assert action.shape == reference["action"][rows].shape
        np.testing.assert_allclose(action, reference["action"][rows], atol=1e-4)


def test_predict_restarts_the_memory_of_the_episodes_that_start():
    spaces = Group.of({"a": Box((2,)), "b": Box(())}), Box((1,))
    env = types.SimpleNamespace(observation_space=spaces[0], action_space=spaces[1], task=None)
    counter = pdjax.from_function(
        lambda obs, seen: (seen["count"] + obs["b"], {"count": seen["count"] + 1}),
        env,
        memory={"count": np.float32(10)},
    )
    obs, state, actions = {"a": np.zeros((3, 2)), "b": np.arange(3.0)}, None, []
    for starts in ([1, 1, 1], [0, 0, 0], [0, 1, 0], None):
        action, state = counter.predict(obs, state, starts and np.array(starts, bool))
        actions.append(action[:, 0].tolist())
    assert actions == [[10, 11, 12], [11, 12, 13], [12, 11, 14], [13, 12, 15]]
    one = {"a": [0, 0], "b": 0}
    _, state = counter.predict(one)
    assert counter.predict(one, state, np.array([False]))[0].tolist() == [11]
    assert counter.predict(one, state, np.array([True]))[0].tolist() == [10]
    with pytest.raises(pdjax.InputError, match="episode_start has 2 entries"):
        counter.predict(one, state, [True, False])


def test_predict_samples_afresh_at_each_call_and_follows_numpys_seed():
    policy, obs = pdjax.load(DATA / "sb3/sac"), np.zeros((4000, 2, 3))
    draws = []
    for _ in range(2):
        np.random.seed(0)  # noqa: NPY002
        draws += [policy.predict(obs, deterministic=False)[0] for _ in range(2)]
    np.testing.assert_array_equal(draws[:2], draws[2:])
    assert abs(np.corrcoef(draws[0][:, 0], draws[1][:, 0])[0, 1]) < 0.06
    expected = policy.act(obs, key=KEY)
    np.testing.assert_allclose(draws[0].std(), expected.std(), rtol=0.06)
