"""Students that see less, remember, or have flawed sensors."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import onnxruntime
import pytest

import pdjax
from pdjax.cli import main
from pdjax.formats.export.layout import pack
from pdjax.policy.heads import Head
from pdjax.policy.networks import FeedForward
from pdjax.policy.normalizer import Normalizer
from pdjax.policy.recurrent import Recurrent
from pdjax.policy.spaces import Box, Discrete, Group
from pdjax.policy.view import Sensors, View
from support.common import QUICK
from support.exportables import compiled
from support.probes import Noise

PARTS = Group.of({"door": Discrete(3, 1), "secret": Box((2,)), "touch": Box((2, 1))})


def random_student(space, selection=None, history=1, cell=None, head=None):
    rng, view = np.random.default_rng(0), View.of(space, selection, history)
    head, size = head or Head(Box((2,))), view.space(space).size
    module = pdjax.MLP((6,), head.space.size)
    network = Recurrent(module, cell, 5) if cell else FeedForward(module)
    shapes = jax.eval_shape(lambda: network.init(jax.random.key(0), size * history))
    params = jax.tree.map(lambda x: np.float32(rng.normal(0, 0.5, x.shape)), shapes)
    normalizer = Normalizer(*np.float32(rng.uniform(0.3, 1, (3, size))), np.float32(3))
    return pdjax.Policy(params, normalizer, network, head, space, view=view)


def passing_on(size, **fields):
    """A policy whose action is whatever its network is given."""
    params = {"layer_0": {"kernel": np.eye(size, dtype="f4"), "bias": np.zeros(size, "f4")}}
    network = FeedForward(pdjax.MLP((), size))
    return pdjax.Policy(params, None, network, Head(Box((size,))), Box((3,)), **fields)


def test_history_is_oldest_first_and_starts_full_of_the_first_frame():
    policy = passing_on(6, view=View.of(Box((3,)), [-1, 0], 3))
    memory, seen = policy.initial_memory(), []
    for time in (1, 2, 3, 4):
        action, memory = policy.step([time, np.nan, 10 * time], memory)
        seen.append(action.tolist())
    assert seen == [
        [10, 1] * 3,
        [10, 1, 10, 1, 20, 2],
        [10, 1, 20, 2, 30, 3],
        [20, 2, 30, 3, 40, 4],
    ]
    with pytest.raises(pdjax.InputError, match="has memory"):
        policy.act([0, 0, 0])


@pytest.mark.parametrize("cell", ["gru", "lstm"])
def test_the_cells_are_those_of_onnx(cell):
    """ONNX orders its gates differently, and holds each kernel transposed."""
    policy, order = random_student(Box((3,)), cell=cell), {"gru": [1, 0, 2], "lstm": [0, 3, 1, 2]}
    policy, xs = policy.replace(normalizer=None), np.float32(np.arange(24).reshape(8, 1, 3) % 5 - 2)
    (w, w_bias), (r, r_bias) = (
        [
            np.concatenate([np.split(layer[k].T, len(order[cell]))[i] for i in order[cell]])
            for k in ("kernel", "bias")
        ]
        for layer in (policy.params["cell_input"], policy.params["cell_state"])
    )
    arrays = {"w": w[None], "r": r[None], "b": np.append(w_bias, r_bias)[None]}
    options = {"linear_before_reset": 1} if cell == "gru" else {}
    node = onnx.helper.make_node(cell.upper(), ["x", *arrays], ["y"], hidden_size=5, **options)
    ports = [[onnx.helper.make_tensor_value_info(name, 1, None)] for name in "xy"]
    constants = [onnx.numpy_helper.from_array(x, name) for name, x in arrays.items()]
    graph, opset = (
        onnx.helper.make_graph([node], "cell", *ports, constants),
        onnx.helper.make_opsetid("", 14),
    )
    model = onnx.helper.make_model(graph, ir_version=8, opset_imports=[opset])
    (expected,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": xs})
    memory = policy.initial_memory((1,))
    for x, output in zip(xs, expected, strict=True):
        _, memory = policy.step(x, memory)
        np.testing.assert_allclose(memory[:, :5], output[0], atol=1e-5)


def test_sensors_delay_and_blur_what_a_policy_gets_in_simulation_only():
    policy = passing_on(2, view=View((0, 2)), sensors=Sensors((0.0, 0.5), delay=2))
    played = pdjax.rollout(jax.random.key(0), policy, Noise(Box((2,))), steps=10, num_envs=200)
    late = played.obs[np.array([0, 0, 0, 1, 2, 5, 5, 5, 6, 7])]  # Episodes have 5 steps.
    np.testing.assert_array_equal(played.action[..., 0], late[..., 0])
    assert (played.action[..., 1] - late[..., 2]).std() == pytest.approx(0.5, abs=0.03)
    assert policy.act([1, 2, 3]).tolist() == [1, 3]


@pytest.mark.parametrize(
    ("student", "options"),
    [
        ((Box((2, 3)), [4, 1], 3), {}),
        ((Box((4,)), [3, 0], 1, "gru"), {"inputs": "student"}),
        ((PARTS, ["touch", "door"], 2, "lstm", Head(Discrete(3), "logits")), {}),
        ((PARTS, ["touch"], 2, "gru"), {"int8": True, "inputs": "student"}),
    ],
)
def test_files_and_exports_act_alike_over_episodes_with_resets(student, options, tmp_path):
    original = random_student(*student).replace(sensors=Sensors((0.1,), 1))
    pdjax.save(original, tmp_path / "s.safetensors")
    loaded = pdjax.load(tmp_path / "s.safetensors")
    assert jax.tree.structure(loaded) == jax.tree.structure(original)
    jax.tree.map(np.testing.assert_array_equal, loaded, original)
    policy = pdjax.export(loaded, tmp_path / "s.c", **options).policy
    pdjax.export(loaded, tmp_path / "s.onnx", **options)
    library, session = compiled(tmp_path / "s.c"), onnxruntime.InferenceSession(tmp_path / "s.onnx")
    size, rng = policy.initial_memory().size, np.random.default_rng(0)
    assert f"S_MEMORY_SIZE {size}\n" in (tmp_path / "s.h").read_text()

    space, c_memory = policy.observation_space, np.full(size, np.nan, "f4")
    for time in range(40):
        if time in (0, 1, 17):
            memory, onnx_memory = policy.initial_memory((1,)), np.zeros((1, size), "f4")
            library.s_reset(c_memory.ctypes)
        if space == PARTS:
            obs = {"door": rng.integers(1, 4, 1), "touch": rng.normal(size=(1, 2, 1))}
            obs["secret"] = np.full((1, 2), np.nan)
            seen = pack(policy.seen_space, obs)
        else:
            seen, obs = np.float32(rng.normal(size=(1, 2))), np.full((1, *space.shape), np.nan)
            obs.reshape(-1)[student[1]] = seen[0]
        given = seen if "inputs" in options else pack(space, obs)
        action, memory = policy.step(obs, memory)
        assert np.isfinite(action).all()
        feed = {"obs": given.reshape(1, *session.get_inputs()[0].shape[1:]), "memory": onnx_memory}
        onnx_action, onnx_memory = session.run(["action", "next_memory"], feed)
        c_action = np.empty(action.size, "f4")
        library.s_step(given.ctypes, c_memory.ctypes, c_action.ctypes)
        for found in (onnx_action, c_action.reshape(action.shape)):
            np.testing.assert_allclose(found, action, atol=2e-3 if "int8" in options else 2e-5)


def echo(obs, earlier):
    """What was shown two steps ago in this episode, or 0."""
    return earlier[:1], jnp.append(earlier[1:], obs[0])


def echo_of_first(obs, earlier):
    return echo(obs, jnp.where(jnp.isnan(earlier), obs[0], earlier))


@pytest.mark.parametrize("options", [{"memory": "gru"}, {"memory": "lstm"}, {"history": 3}])
def test_a_student_learns_to_remember_and_to_forget_at_resets(options):
    env = Noise(Box.between(-4, 4, (1,)), steps=7)
    teacher = pdjax.from_function(echo, env, memory=jnp.zeros(2))
    if "history" in options:  # Its first frame, not 0, stands for the time before.
        teacher = pdjax.from_function(echo_of_first, env, memory=jnp.full(2, jnp.nan))
    config = pdjax.SupervisedConfig(**QUICK | options, student_obs=(0,), memory_size=8)
    init, step = pdjax.supervised_distillation(teacher, env, config.replace(first_stage_rounds=24))

    @jax.jit
    def errors(key):
        state, _ = jax.lax.scan(lambda s, k: step(k, s), init(key), jax.random.split(key, 24))
        ours, theirs = (
            pdjax.rollout(jax.random.key(1), policy, env, steps=14, num_envs=100).action
            for policy in (state.policy, teacher)
        )
        return jnp.abs(ours - theirs).mean((1, 2))

    assert errors(jax.random.key(0)).max() < 0.15  # Without memory it is 0.8.


@pytest.mark.parametrize(
    ("space", "options", "message"),
    [
        (Box((3,)), {"student_obs": [0, 3]}, "3, which is no index.*0 to 2"),
        (Box((3,)), {"student_obs": ["state"]}, "0 to 2"),
        (Box((3,)), {"student_obs": [True, False, True]}, "no index"),
        (Box((3,)), {"student_obs": []}, "empty.*0 to 2"),
        (Box((3,)), {"student_obs": np.array([2, -1])}, "repeats"),
        (PARTS, {"student_obs": "sekret"}, "door, secret, touch"),
        (PARTS, {"student_obs": ()}, "empty.*door, secret, touch"),
        (Box((3,)), {"history": 0}, "history"),
        (Box((3,)), {"memory": "rnn"}, "gru, lstm"),
        (Box((3,)), {"observation_noise": [0.1, 0.1]}, "each of the student's 3"),
        (Box((3,)), {"observation_delay": -1}, "observation_delay"),
    ],
)
def test_a_bad_view_is_refused_with_the_valid_choices(space, options, message):
    env = Noise()
    env.observation_space, env._draw = space, jax.vmap(space.sample)
    with pytest.raises(pdjax.InputError, match=message):
        pdjax.distill(pdjax.from_function(lambda obs: jnp.zeros(2), env), env, **options)


def test_a_gru_swings_the_pendulum_up_without_its_velocity(tmp_path, capsys, loose_broadcasting):
    out, options = str(tmp_path / "s.safetensors"), json.dumps({"memory_size": 16})
    flags = ["--student-obs", "0", "1", "--memory", "gru", "--hidden", "32", "--options", options]
    assert (
        main(
            [
                "distill",
                "--teacher",
                "demo",
                *flags,
                "--max-samples",
                "50000",
                "--out",
                out,
                "--json",
            ]
        )
        == 0
    )
    assert json.loads(capsys.readouterr().out)["kept"] > 0.95
    assert (
        main(["export", out, str(tmp_path / "s.c"), "--int8", "--env", "Pendulum-v1", "--json"])
        == 0
    )
    assert json.loads(capsys.readouterr().out)["comparison"]["kept"] > 0.97
