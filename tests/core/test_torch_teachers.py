"""Against the real libraries, where they are installed. pdjax does not depend on them."""

import gymnasium as gym
import numpy as np
import pytest

import pdjax
from pdjax.policy.spaces import Box, Discrete, Group
from support.probes import Noise

torch = pytest.importorskip("torch")
nn = torch.nn
OBS = np.random.default_rng(0).normal(size=(4, 5, 3)).astype(np.float32)  # Steps, then episodes.
ENV = Noise()


def played(policy, obs=OBS):
    memory, actions = policy.initial_memory(obs.shape[1:2]), []
    for step in obs:
        action, memory = policy.step(step, memory)
        actions.append(action)
    return np.array(actions)


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, torch.as_tensor(expected).detach().numpy(), atol=1e-5)


def test_a_module_in_training_acts_as_it_would_in_evaluation_and_is_left_alone():
    module = nn.Sequential(nn.BatchNorm1d(3), nn.Dropout(), nn.Linear(3, 2)).double()
    policy = pdjax.from_python(module, ENV)
    actions = policy.act(OBS[0])
    assert module.training and not module[0].running_mean.any()
    assert (policy.num_params, policy.network.batched, policy.has_memory) == (14, True, False)
    assert_close(actions, module.eval()(torch.tensor(OBS[0]).double()))


class Wrapped(nn.Module):
    def __init__(self, around):
        super().__init__()
        self.layer, self.around = nn.Linear(3, 2), around

    def forward(self, x):
        return self.around(self.layer, x)


@pytest.mark.parametrize(
    "around",
    [
        lambda layer, x: layer(x.view(1, 3)),
        lambda layer, x: torch.mv(layer.weight, x) + layer.bias,
        lambda layer, x: layer(x + x.sum() - x.sum(-1, keepdim=True)),  # It mixes a batch's rows.
        lambda layer, x: (x.sum(-1), layer(x)),
        lambda layer, x: torch.distributions.Normal(layer(x), 1),
    ],
)
def test_modules_of_other_shapes_give_their_actions(around):
    module = Wrapped(around)
    assert_close(pdjax.from_python(module, ENV).act(OBS[0]), module.layer(torch.tensor(OBS[0])))


def test_a_module_takes_its_part_of_a_dict_and_gives_logits():
    env, module = Noise(Discrete(4)), nn.Linear(3, 4)
    env.observation_space = Group.of({"state": Box((3,)), "privileged": Box((7,))})
    prediction, _ = pdjax.from_python(module, env).forward({"state": OBS[0]})
    assert_close(prediction.location, module(torch.tensor(OBS[0])))
    with pytest.raises(pdjax.TeacherError, match=r"Linear raised RuntimeError for real \(3,\)"):
        pdjax.from_python(nn.Linear(4, 2), ENV)


class Explicit(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.LSTM(3, 2, 2)

    def forward(self, x, state):
        out, state = self.cell(x[None], state)
        return out[0], state


class InBuffers(nn.Module):
    def __init__(self, cell):
        super().__init__()
        self.cell = cell
        self.register_buffer("h", torch.zeros(2, 1, 2))
        self.register_buffer("c", torch.zeros(2, 1, 2))

    def forward(self, x):
        out, (h, c) = self.cell(x[None], (self.h, self.c))
        self.h[:], self.c[:] = h, c
        return out[0]


class Resettable(InBuffers):
    def reset_memory(self):
        self.h[:], self.c[:] = 0.0, 0.0


def test_an_lstm_remembers_each_episode_wherever_it_keeps_its_state():
    explicit, zeros = Explicit(), torch.zeros(2, 1, 2)
    expected, kept = explicit.cell(torch.tensor(OBS))[0], InBuffers(explicit.cell)
    used = Resettable(explicit.cell)
    with torch.no_grad():
        used(torch.ones(1, 3))
    for module in (kept, used):
        assert_close(played(pdjax.from_python(module, ENV)), expected)
    assert_close(played(pdjax.from_python(explicit, ENV, memory=(zeros, zeros))), expected)
    assert not kept.h.any()
    with pytest.raises(pdjax.TeacherError, match="keeps state"):
        pdjax.evaluate(lambda obs: used(torch.tensor(obs)[None]), ENV)


class InAnAttribute(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.state = nn.LSTM(3, 2, 2), None

    def reset(self):
        self.state = None

    def forward(self, x):
        out, self.state = self.cell(x[None], self.state)
        self.distribution = torch.distributions.Normal(out, 1)
        return out[0]


def test_a_module_that_still_holds_a_training_batch_starts_afresh_and_is_left_alone():
    module = InAnAttribute()
    module(torch.ones(8, 3))
    state = module.state
    assert_close(played(pdjax.from_python(module, ENV)), module.cell(torch.tensor(OBS))[0])
    assert module.state is state


def test_trying_a_module_without_a_reset_does_not_move_its_start():
    module = InAnAttribute()
    module.reset = None
    assert_close(played(pdjax.from_python(module, ENV)), module.cell(torch.tensor(OBS))[0])
    assert module.state is None


@pytest.mark.parametrize("recurrent", [False, True])
def test_a_live_model_acts_through_its_normaliser(recurrent, tmp_path):
    sb3, contrib = map(pytest.importorskip, ("stable_baselines3", "sb3_contrib"))
    vectors = sb3.common.vec_env
    wrapped = vectors.VecNormalize(vectors.DummyVecEnv([lambda: gym.make("Pendulum-v1")]))
    kind, network = (contrib.RecurrentPPO, "MlpLstmPolicy") if recurrent else (sb3.PPO, "MlpPolicy")
    model, state, expected = kind(network, wrapped, n_steps=32, batch_size=32).learn(32), None, []
    for step in OBS:
        action, state = model.predict(wrapped.normalize_obs(step), state, deterministic=True)
        expected.append(action)
    assert_close(played(pdjax.from_python(model, "Pendulum-v1")), np.array(expected))
    normalised = np.stack([wrapped.normalize_obs(step) for step in OBS])
    assert_close(played(pdjax.from_python(model, wrapped), normalised), np.array(expected))
    model.save(tmp_path / "model.zip")
    with pytest.raises(pdjax.InputError, match="VecNormalize"):
        pdjax.evaluate(kind.load(tmp_path / "model.zip"), "Pendulum-v1")
