"""Stacks of frames by frame and by term, against a stack kept as Isaac Lab and mjlab keep it."""

import itertools
import json

import numpy as np
import onnxruntime
import pytest

import pdjax
from pdjax.cli import main
from pdjax.formats.fitting import fitted
from pdjax.policy.spaces import Box, Group
from support.common import DATA, QUICK
from support.probes import Noise
from support.runs import episode, torch_save

FRAMES = np.random.default_rng(0).normal(size=(6, 4)).astype(np.float32)


def stacks(frames, count, terms, padding="first"):
    """Each term has a buffer of its own, oldest first, and the buffers are joined."""
    past = [frames[0] * (padding == "first")] * (count - 1)
    padded, ends = np.array([*past, *frames]), np.cumsum([0, *terms])
    return np.array(
        [
            np.hstack([padded[t : t + count, a:b].ravel() for a, b in itertools.pairwise(ends)])
            for t in range(len(frames))
        ]
    )


def test_the_reference_stack_is_by_term():
    found = stacks(np.array([[1, 2, 3], [4, 5, 6]]), 2, (2, 1))
    assert found.tolist() == [[1, 2, 1, 2, 3, 3], [1, 2, 4, 5, 3, 6]]


@pytest.fixture
def checkpoint(tmp_path):
    """Of 12 inputs, each with its own statistics."""
    rng = np.random.default_rng(1)
    shapes = {"actor.0.weight": (5, 12), "actor.2.weight": (2, 5), "std": (2,)}
    shapes |= {f"actor_obs_normalizer._{name}": (1, 12) for name in ("mean", "std")}
    model = {
        k: rng.normal(0, 0.2, x) if "weight" in k else 0.5 + rng.random(x)
        for k, x in shapes.items()
    }
    return torch_save({"model_state_dict": model}, tmp_path / "model.pt")


@pytest.mark.parametrize(
    ("options", "terms"),
    [
        ({"term_sizes": [1, 2, 1]}, (1, 2, 1)),
        ({"history_layout": "frame", "history_padding": "zeros"}, (4,)),
    ],
)
def test_a_teacher_of_stacks_takes_single_frames(options, terms, checkpoint, tmp_path):
    whole = pdjax.load(checkpoint, activation="tanh")
    stacked = stacks(FRAMES, 3, terms, options.get("history_padding", "first"))
    policy = pdjax.load(checkpoint, activation="tanh", frame_stack=3, **options)
    pdjax.save(policy, tmp_path / "a.safetensors")
    saved = pdjax.load(tmp_path / "a.safetensors", frame_stack=3, **options)
    np.testing.assert_allclose(episode(saved, FRAMES), whole.act(stacked), atol=1e-5)
    np.testing.assert_allclose(
        saved.with_stacked_input().act(stacked), whole.act(stacked), atol=1e-5
    )
    assert pdjax.export(saved, tmp_path / "a.onnx").max_action_error < 1e-5


def test_a_graph_of_stacks_takes_the_part_of_a_dict_that_is_one_frame():
    whole = pdjax.load(file := DATA / "onnx/sb3_dqn.onnx")
    policy = pdjax.load(file, frame_stack=2, term_sizes=(1, 1))
    given = Group.of({"frame": Box((2,)), "other": Box((4,))})
    policy = fitted(policy, given, whole.action_space)
    found = episode(policy, [{"frame": x, "other": np.zeros(4)} for x in 3 * FRAMES[:, :2]])
    assert len(set(found)) > 1
    np.testing.assert_array_equal(found, whole.act(stacks(3 * FRAMES[:, :2], 2, (1, 1))))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"frame_stack": 3}, r'how its 3 frames are laid out.*history_layout="frame".*term_sizes'),
        ({"frame_stack": 5, "history_layout": "frame"}, "not 5 frames"),
        ({"frame_stack": 3, "term_sizes": (3, 9)}, "adds up to 12, but each of the 3 frames has 4"),
        ({"frame_stack": 3, "term_sizes": (5, -1)}, "term_sizes must be a whole number"),
        ({"frame_stack": 3, "term_sizes": 4}, "must be a list"),
        ({"frame_stack": 3, "history_layout": "term"}, "go together"),
        ({"term_sizes": (1, 3)}, "frame_stack must be"),
    ],
)
def test_a_layout_that_is_missing_or_does_not_fit_is_refused(options, message, checkpoint):
    with pytest.raises(pdjax.InputError, match=message):
        pdjax.load(checkpoint, activation="tanh", **options)


@pytest.mark.slow
def test_a_student_is_exported_for_the_users_own_stack(checkpoint, tmp_path):
    layout = {"term_sizes": (1, 2, 1)}
    teacher = pdjax.load(checkpoint, activation="tanh", frame_stack=3, **layout)
    options = QUICK | layout | {"updates_per_round": 400, "progress": False}
    result = pdjax.distill(teacher, Noise(size=4), history=3, **options)
    stacked, wanted = stacks(FRAMES[:5], 3, (1, 2, 1)), episode(teacher, FRAMES[:5])
    for suffix in (".c", ".onnx"):
        pdjax.export(result.policy, tmp_path / f"a{suffix}", inputs="stacked")
    (found,) = onnxruntime.InferenceSession(tmp_path / "a.onnx").run(None, {"obs": stacked})
    np.testing.assert_allclose(found, episode(result.policy, FRAMES[:5]), atol=1e-5)
    assert np.abs(found - wanted).mean() < 0.15 * wanted.std()


@pytest.mark.slow
def test_the_command_line_lays_out_a_students_history(tmp_path, capsys, loose_broadcasting):
    out, options = str(tmp_path / "a.safetensors"), json.dumps(QUICK | {"max_samples": 3200})
    command = "distill --teacher demo --history 2 --term-sizes 2 1 --quiet --out"
    assert main([*command.split(), out, "--options", options]) == 0
    assert main(["inspect", out]) == 0
    assert "2 frames by term (2, 1)" in capsys.readouterr().out
