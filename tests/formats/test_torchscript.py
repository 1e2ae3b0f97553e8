"""TorchScript and recurrent ONNX against torch's own answers; and saving and exporting them."""

import json

import jax
import numpy as np
import onnxruntime
import pytest
import safetensors

import pdjax
from pdjax.cli import main
from pdjax.formats.graph.program import Input, Program
from pdjax.formats.torchscript.tensors import Budget, Trace
from pdjax.jobs.pairing import paired
from pdjax.policy.heads import Head
from pdjax.policy.recurrent import Recurrent
from pdjax.policy.spaces import Box, Group
from pdjax.policy.view import View
from support.any_spaces import Showing
from support.common import DATA
from support.fuzzing import unzipped
from support.sb3 import TEACHERS, needs_teachers

GRAPHS = DATA / "graphs"
SHAPES = {"camera": {"images.0": (2, 6, 8)}, "from_the_end": {"x": 13}}
FILES = sorted(
    x.name for x in GRAPHS.iterdir() if x.suffix != ".npz" and x.with_suffix(".npz").exists()
)
PUBLIC = "booster_t1 himloco_go2 isaaclab_g1_lstm isaaclab_go2 tracking_g1 unitree_h1"


def episode(path):
    """The observations, as a dict if there are several, and torch's actions."""
    obs = dict(np.load(path.with_suffix(".npz")))
    actions = obs.pop("action")
    return obs if len(obs) > 1 else next(iter(obs.values())), actions


def load(name):
    return pdjax.load(GRAPHS / name, input_shapes=SHAPES.get(name.partition(".")[0]))


@jax.jit
def played(policy, obs, memory=None):
    """Time is the first axis."""

    def step(memory, obs):
        return policy.step(obs, memory)[::-1]

    return jax.lax.scan(step, policy.initial_memory() if memory is None else memory, obs)[1]


@pytest.mark.parametrize("name", FILES)
def test_a_file_acts_as_in_torch(name):
    obs, expected = episode(GRAPHS / name)
    assert expected.std(0).max() > 1e-3
    np.testing.assert_allclose(played(load(name), obs), expected, rtol=1e-5, atol=1e-5)


@needs_teachers
@pytest.mark.slow
@pytest.mark.parametrize("name", PUBLIC.split())
def test_a_public_file_acts_as_in_torch(name):
    obs, expected = episode(path := TEACHERS / f"{name}.pt")
    np.testing.assert_allclose(played(pdjax.load(path), obs), expected, atol=1e-4)


def test_the_fixtures_hold_no_machine_paths():
    for file in GRAPHS.glob("*.pt"):
        assert not any(b".py" in data for data in unzipped(file.read_bytes()).values())
    assert not any(b".py" in file.read_bytes() for file in GRAPHS.glob("*.onnx"))


def test_each_environment_has_its_own_memory():
    policy, (obs, expected) = load("learned_start.pt"), episode(GRAPHS / "learned_start.pt")
    both = played(policy, np.stack([obs[::-1], obs], 1), policy.initial_memory((2,)))
    np.testing.assert_allclose(both[:, 1], expected, atol=1e-5)
    assert np.abs(both[::-1, 0] - expected).max() > 0.01


def test_weights_are_counted_without_the_normaliser():
    policy = load("buffered_lstm.pt")
    cells = sum(4 * 4 * (inputs + 4 + 2) for inputs in (5, 4))
    assert policy.num_params == cells + 5 * 6 + 7 * 2
    layers = ["LSTM 5 -> 4", "LSTM 4 -> 4", "dense 4 -> 6", "elu", "dense 6 -> 2"]
    assert policy.network.layers() == layers


def test_its_input_takes_the_part_of_a_dict_that_fits_and_its_actions_are_not_bounded():
    space = Group.of({"policy": Box((12,)), "critic": Box((20,))})
    (policy,), _ = paired(GRAPHS / "estimator.pt", Showing(space, Box((2,))))
    obs = {"policy": np.full(12, 100, np.float32), "critic": np.zeros(20, np.float32)}
    assert np.abs(policy.act(obs)).max() > 1
    np.testing.assert_allclose(policy.act(obs), load("estimator.pt").act(obs["policy"]), rtol=1e-6)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("unknown", {}, r"operation torch.lgamma.*pdjax.distill\(module, env\)"),
        ("branching", {}, "lets the observation or its memory decide a branch"),
        ("counting", {}, "keeps memory in self.calls"),
        ("from_the_end", {}, "input x of more than one size.*input_shapes="),
        ("any_length", {}, "input x of more than one size"),
        ("camera", {}, "convolution needs 4 axes.*input_shapes=.*images.0"),
        ("estimator", {"input_shapes": {"history": [11]}}, "fails on inputs of.*does not fit 12"),
        ("estimator", {"input_shapes": {"x": [12]}}, "Unknown input 'x'.*history"),
    ],
)
def test_what_cannot_be_read_is_named_with_the_way_round(name, options, message):
    with pytest.raises(pdjax.InputError, match=message):
        pdjax.load(GRAPHS / f"{name}.pt", **options)


def test_a_command_names_its_own_ways_round(capfd):
    for name, advice in (("unknown", "--teacher file.py:name"), ("from_the_end", ".pdjax.json")):
        assert main(["evaluate", str(GRAPHS / f"{name}.pt"), "--env", "Pendulum-v1"]) == 2
        assert advice in capfd.readouterr().err


@pytest.mark.parametrize("name", ["learned_start.pt", "keyed.pt"])
def test_a_saved_graph_gives_the_same_answers(name, tmp_path):
    policy, (obs, expected) = load(name), episode(GRAPHS / name)
    pdjax.save(policy, path := tmp_path / "p.safetensors")
    with safetensors.safe_open(path, "numpy") as file:
        assert json.loads(file.metadata()["pdjax"])["version"] == 3
    saved = pdjax.load(path)
    assert repr(saved) == repr(policy)
    np.testing.assert_allclose(played(saved, obs), expected, atol=1e-5)


def test_a_version_3_file_still_opens():
    obs, expected = episode(GRAPHS / "learned_start.pt")
    policy = pdjax.load(DATA / "graph_version_3.safetensors")
    np.testing.assert_allclose(played(policy, obs), expected, atol=1e-5)


def in_onnxruntime(path, obs):
    """An episode, in each of two rows."""
    session, actions = onnxruntime.InferenceSession(path), []
    memory = np.zeros((2, session.get_inputs()[1].shape[1]), np.float32)
    for row in obs:
        action, memory = session.run(None, {"obs": np.stack([row, row]), "memory": memory})
        actions.append(action[1])
    return np.array(actions)


@pytest.mark.parametrize(
    "name",
    [
        "buffered_lstm.pt",
        *(pytest.param(x, marks=pytest.mark.slow) for x in ("learned_start.pt", "stacking.pt")),
    ],
)
def test_a_graph_with_memory_is_exported_as_it_is(name, tmp_path):
    obs, expected = episode(GRAPHS / name)
    policy = load(name)
    pdjax.export(policy, tmp_path / "p.onnx")
    np.testing.assert_allclose(in_onnxruntime(tmp_path / "p.onnx", obs), expected, atol=1e-5)
    in_c = pdjax.export(policy, tmp_path / "p.c")  # The check covers the next memory too.
    assert in_c.checked_with and in_c.max_action_error < 1e-5


@pytest.mark.parametrize(
    ("cell", "history"), [("lstm", 3), pytest.param("gru", 1, marks=pytest.mark.slow)]
)
def test_pdjaxs_own_export_with_memory_comes_back(cell, history, tmp_path):
    network, rng = Recurrent(pdjax.MLP((5,), 2), cell, 4), np.random.default_rng(0)
    shapes = jax.eval_shape(lambda: network.init(jax.random.key(0), 3 * history))
    params = jax.tree.map(lambda x: rng.standard_normal(x.shape, np.float32) / 2, shapes)
    original = pdjax.Policy(params, None, network, Head(Box((2,))), Box((3,)))
    original = original.replace(view=View(history=history))
    pdjax.export(original, tmp_path / "p.onnx")
    (tmp_path / "p.pdjax.json").write_text('{"start_flag": "of the file that it came from"}')
    obs = rng.standard_normal((6, 3), np.float32)
    actions = played(pdjax.load(tmp_path / "p.onnx"), obs)
    np.testing.assert_allclose(actions, played(original, obs), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("run", ["rsl_rl_3.3.0_lstm_2", "rl_games_1.6.5_lstm_norm"])
def test_a_checkpoint_that_became_a_graph_is_saved_and_exported(run, tmp_path):
    policy = pdjax.load(DATA / "runs" / run)
    pdjax.save(policy, tmp_path / "p.safetensors")
    pdjax.export(tmp_path / "p.safetensors", tmp_path / "p.onnx")
    obs = np.random.default_rng(0).standard_normal((6, policy.observation_space.size), np.float32)
    actions = in_onnxruntime(tmp_path / "p.onnx", obs)
    np.testing.assert_allclose(actions, played(policy, obs), atol=1e-5)


@pytest.mark.parametrize("seed", range(3))
def test_writes_through_views_reach_the_same_elements_as_in_numpy(seed):
    rng, trace = np.random.default_rng(seed), Trace(Budget())
    given = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
    moves = [
        np.transpose,
        np.copy,
        lambda x: x[..., ::2],
        lambda x: x[len(x) // 2 :],
        lambda x: x.reshape(len(x), -1),  # A copy, unless its elements lie evenly.
    ]
    pairs = [(trace.input("x", given.shape), given.copy())]
    for step in range(16):
        (tensor, array), move = pairs[rng.integers(len(pairs))], moves[rng.integers(len(moves))]
        pairs.append((tensor := tensor.rearranged(move), array := move(array)))
        if step % 3 == 0:
            tensor.write(trace.emit("Add", tensor, 100.0))
            array += 100
    output = trace.emit("Concat", *(x.rearranged(np.ravel) for x, _ in pairs), axis=0).value
    inputs = (Input("x", (), given.shape, given.dtype),)
    program = Program(inputs, tuple(trace.builder.nodes), trace.builder.constants, output)
    found, _ = jax.jit(lambda x: program.run({}, [x], (), output))(given)
    np.testing.assert_array_equal(found, np.concatenate([x.ravel() for _, x in pairs]))
