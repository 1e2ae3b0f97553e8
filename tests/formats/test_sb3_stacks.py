"""Agents of images, dicts and stacked frames, against episodes played through SB3's wrappers."""

import jax
import numpy as np
import onnxruntime
import pytest

import pdjax
from pdjax.formats.export.layout import pack
from pdjax.jobs import export_check
from pdjax.jobs.pairing import env_for
from pdjax.policy.spaces import Box, Group
from pdjax.policy.task import TIME_FEATURE, Task
from support.any_spaces import Showing
from support.common import DATA
from support.probes import Noise

AGENTS = DATA / "sb3_stacks"
NAMES = sorted(x.name for x in AGENTS.iterdir())


@pytest.fixture(autouse=True)
def few_images(monkeypatch):
    """An export checks itself on thousands, which takes half a minute without optimisation."""
    monkeypatch.setattr(export_check, "_MOST_VALUES", 2**18)


@pytest.mark.parametrize("name", NAMES)
def test_an_agent_acts_as_in_sb3_also_saved_and_exported(name, tmp_path):
    pdjax.save(pdjax.load(AGENTS / name, frame_stack=int(name[-1])), tmp_path / "a.safetensors")
    policy, parts = (
        pdjax.load(tmp_path / "a.safetensors"),
        dict(np.load(AGENTS / name / "reference.npz")),
    )
    actions, shown = parts.pop("action"), parts.get("obs", parts)
    assert len(np.unique(actions, axis=0)) > 1
    pdjax.export(policy, tmp_path / "a.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "a.onnx")
    memory = policy.initial_memory((3,))  # Three episodes of four steps, side by side.
    for time in range(4):
        obs = jax.tree.map(lambda x, time=time: x[time::4], shown)
        flat = pack(policy.observation_space, obs).reshape(3, *session.get_inputs()[0].shape[1:])
        feed = {"obs": flat} | ({"memory": np.asarray(memory)} if policy.has_memory else {})
        action, memory = policy.step(obs, memory)
        for found in (action, session.run(["action"], feed)[0]):
            np.testing.assert_allclose(found, actions[time::4], atol=1e-4)


def test_images_may_have_their_channels_first_or_last_and_export_to_c(tmp_path):
    policy, env = pdjax.load(AGENTS / "cnn_stack_2", frame_stack=2), Noise(Box.between(-9, 9, (2,)))
    image = np.load(AGENTS / "cnn_stack_2/reference.npz")["obs"][0]
    last, first = (
        policy.step(x, policy.initial_memory())[0] for x in (image, image.transpose(2, 0, 1))
    )
    np.testing.assert_allclose(first, last, atol=1e-6)
    env.observation_space = Box((2, 36, 44))
    assert env_for([policy], env).observation_space == env.observation_space
    with pytest.raises(pdjax.InputError, match="frame_stack=2"):
        env_for([pdjax.load(AGENTS / "cnn_stack_2")], env)
    assert pdjax.export(policy, tmp_path / "a.c").max_action_error < 1e-4


@pytest.mark.parametrize("frames", [1, 4])
def test_an_image_with_three_equal_sides_is_read_as_it_comes(frames):
    policy = pdjax.load(DATA / f"sb3_runs/cube_{frames}.zip", frame_stack=frames)
    reference, memory = np.load(DATA / f"sb3_runs/cube_{frames}.npz"), policy.initial_memory()
    for obs, expected in zip(reference["obs"], reference["action"], strict=True):
        action, memory = policy.step(obs, memory)
        np.testing.assert_allclose(action, expected, atol=1e-4)


def test_a_dict_agent_trained_with_a_time_feature_is_given_one():
    policy = pdjax.load(DATA / "sb3/td3")
    read = Group.of({"goal": Box((1,)), "observation": Box((2,))})
    shown = Group.of(dict.fromkeys(("goal", "observation", "other"), Box((1,))))
    env = Showing(shown, policy.action_space)
    with pytest.raises(pdjax.InputError, match="time_feature=True"):
        env_for([policy.replace(observation_space=read)], env)
    timed = policy.replace(observation_space=read, task=Task("Reach-v1", wrappers=(TIME_FEATURE,)))
    assert env_for([timed], env).observation_space["observation"] == Box((2,))


def test_a_wrong_count_of_frames_is_refused():
    with pytest.raises(pdjax.InputError, match="frames were stacked"):
        pdjax.load(AGENTS / "normalized_stack_3")
    with pytest.raises(pdjax.InputError, match="are not 2 frames"):
        pdjax.load(AGENTS / "normalized_stack_3", frame_stack=2)
