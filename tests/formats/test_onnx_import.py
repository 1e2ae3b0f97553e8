import itertools
import json
import re
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import onnxruntime
import pytest

import pdjax
from pdjax.cli import main
from pdjax.formats import fitting
from pdjax.formats.export import c_writer, onnx_writer, runtimes
from pdjax.formats.export.lowering import lower
from pdjax.formats.graph.operators import OPERATORS
from pdjax.formats.onnx import parsing as onnx_parsing
from pdjax.jobs.pairing import paired
from pdjax.policy.heads import Head
from pdjax.policy.networks import FeedForward
from pdjax.policy.spaces import Box, Discrete, Group
from pdjax.policy.task import Task
from support.any_spaces import Showing
from support.common import DATA, QUICK
from support.probes import Noise
from support.sb3 import TEACHERS, needs_teachers

ONNX = DATA / "onnx"
TORQUE = Box.between(-2, 2, (1,))


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(0, 1.5, shape).astype(np.float32)


def ints(*values):
    return np.array(values, np.int64)


@pytest.fixture
def write(tmp_path):
    """Saves a graph in ONNX's text syntax, with the keywords that it names as its constants."""

    def write(body, inputs="float[1,3] x", outputs="float[] y", opset=23, **constants):
        graph = onnx.parser.parse_graph(f"g ({inputs}) => ({outputs}) {{ {body} }}")
        read = {name for node in graph.node for name in node.input}
        for name in constants.keys() & read:
            graph.initializer.append(onnx.numpy_helper.from_array(np.array(constants[name]), name))
        opsets = [onnx.helper.make_opsetid("", opset)]
        path = tmp_path / "model" / "policy.onnx"
        path.parent.mkdir(exist_ok=True)
        onnx.save(onnx.helper.make_model(graph, opset_imports=opsets, ir_version=10), path)
        return path

    return write


def in_onnxruntime(path, obs):
    """The first output, for one observation at a time."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(path, options)
    named = obs if isinstance(obs, dict) else {session.get_inputs()[0].name: obs}
    rows = zip(*(x[:, None] for x in named.values()), strict=True)
    return np.array([session.run(None, dict(zip(named, row, strict=True)))[0] for row in rows])


def in_task(policy, observations, actions):
    return paired(policy, Showing(observations, actions))[0][0]


def dense(*sizes):
    return sum((a + 1) * b for a, b in itertools.pairwise(sizes))


# name: what it offers, its parameters, its action space
EXPORTS = {
    "keras_softmax": ("deterministic", dense(4, 7, 2) + 2 * 7, Box((2,))),
    "playground": ("deterministic", dense(5, 7, 5, 2), Box((2,))),
    "rsl_rl": ("deterministic", dense(5, 16, 5, 2), Box((2,))),
    "sb3_dqn": ("q_values", dense(4, 7, 5, 2), Discrete(2)),
    "sb3_trpo": ("logits", dense(4, 7, 5, 2), Discrete(2)),
    "sb3_ppo_dynamo": ("deterministic", dense(3, 7, 5, 1), Box((1,))),
    "sb3_sac": ("deterministic", dense(3, 7, 5, 1), Box((1,))),
    "torch_two_inputs": ("deterministic", dense(2 * 3 * 3, 2) + dense(10, 5, 2) + 10, Box((2,))),
}


@pytest.mark.parametrize("name", EXPORTS)
def test_a_real_export_acts_as_in_onnxruntime(name):
    path = ONNX / f"{name}.onnx"
    policy = pdjax.load(path)
    assert (policy.offers, policy.num_params, policy.action_space) == EXPORTS[name]
    space = policy.observation_space
    if isinstance(space, Group):
        obs = {key: normal(24, *part.shape) for key, part in space.parts}
    else:
        obs = normal(24, *space.shape)
    expected = in_onnxruntime(path, obs)[:, 0]
    assert expected.std() > 0.05
    actions = policy.act(jax.tree.map(lambda x: x.reshape(4, 6, *x.shape[1:]), obs))
    np.testing.assert_allclose(actions.reshape(expected.shape), expected, atol=1e-5)


def test_the_fixtures_hold_no_machine_paths():
    for file in ONNX.iterdir():
        assert b".py" not in file.read_bytes()


IMAGE = "float[1,2,4,5] x"
CONSTANTS = {
    "v": normal(5, seed=1),
    "positive": 1 + np.abs(normal(5, seed=2)),
    "channel": normal(2, seed=3),
    "scales": np.float32([0.03, 0.2]),
    "zeros": np.int8([3, -7]),
    "matrix": normal(3, 5, seed=4),
    "kernel": normal(2, 1, 2, 3, seed=5),
    "half": np.float32(0.5),
    "two": np.float32(2),
    "off_on": np.float32([-1, 4]),
    "first": ints(0),
    "second": ints(1),
    "last": ints(-1),
    "end": ints(2**63 - 1),
    "before_start": ints(-(2**63)),
    "sizes": ints(1, 4),
    "shape": ints(0, -1, 5),
    "repeats": ints(1, 2, 1, 1),
    "pads": ints(0, 0, 1, 0, 0, 0, 2, -1),
    "indices": ints(4, -2).reshape(1, 1, 2, 1),
    "corners": ints(0, 1, 3, 4, 0, 0, 0, -2).reshape(1, 2, 4),
    "sides": ints(2, 1),
    "one": np.int64(1),
    "three": np.int64(3),
    "fifteen": np.int64(15),
    "h": normal(1, 4, 3, seed=6),
    "hh": normal(2, 4, 3, seed=7),
    **{
        f"{name}{gates}": normal(ways, *shape, seed=8) / 3
        for gates, ways in ((1, 1), (3, 1), (4, 2))
        for name, shape in (("w", (3 * gates, 5)), ("r", (3 * gates, 3)), ("b", (6 * gates,)))
    },
}
UNARY = "Abs Atan Ceil Celu Cos Elu Erf Exp Floor Gelu HardSigmoid HardSwish Identity LeakyRelu"
UNARY += " LogSoftmax Mish Neg Relu Round Selu Sigmoid Sign Sin Softmax Softplus Softsign Tanh"
BINARY = "Add Div Greater GreaterOrEqual Less LessOrEqual Max Min Mul PRelu Sub Sum"
# Each group is one graph, since compiling takes most of the time. Each line gives a `y`.
CASES = {
    ("elementwise", 23): [
        *(f"y = {name}(x)" for name in UNARY.split()),
        *(f"y = {name}(x, v)" for name in BINARY.split()),
        *(f"a = Abs(x) y = {name}(a)" for name in ("Log", "Reciprocal", "Sqrt")),
        *(f"a = Less(x, v) b = Less(x, two) y = {name}(a, b)" for name in ("And", "Or")),
        *(f"y = {name}<alpha=0.3>(x)" for name in ("Celu", "Elu", "HardSigmoid", "LeakyRelu")),
        'y = Gelu<approximate="tanh">(x)',
        "y = Pow(x, two)",
        "y = Mod<fmod=1>(x, half)",
        "a = Mul(x, two) b = CastLike(a, one) y = Mod(b, three)",
        "y = Clip(x, , half)",
        "a = Round(x) y = Equal(a, two)",
        "a = Sqrt(x) b = IsNaN(a) c = Not(b) y = Where(c, a, v)",
        "a = Mul(x, two) b = CastLike(a, one) y = Div(b, three)",
        "y, mask = Dropout(x, half)",
    ],
    ("reductions", 23): [
        *(f"y = {name}(x, last)" for name in OPERATORS if name.startswith("Reduce")),
        "y = ReduceMean<keepdims=0>(x)",
        "y = ReduceSum<noop_with_empty_axes=1>(x)",
        "y = ArgMax<axis=2, keepdims=0>(x)",
        "a = Round(x) y = ArgMax<axis=-1, select_last_index=1>(a)",
        "y = ArgMin<axis=-1>(x)",
        "y = Softmax<axis=1>(x)",
    ],
    ("shapes", 23): [
        "y = Reshape(x, shape)",
        "y = Flatten<axis=-1>(x)",
        "a = Squeeze(x, first) y = Unsqueeze(a, last)",
        "y = Transpose<perm=[0, 3, 1, 2]>(x)",
        "y = Concat<axis=-1>(x, x)",
        "a, y = Split<axis=3, num_outputs=2>(x)",
        "a, y = Split<axis=-1>(x, sizes)",
        "y = Slice(x, second, end, last)",
        "y = Slice(x, last, before_start, last, last)",
        "y = Gather<axis=3>(x, indices)",
        "y = GatherElements<axis=3>(x, indices)",
        "a = Slice(x, first, second, last) b = Squeeze(a, last) c = ReduceSum<keepdims=0>(b, last)"
        " y = ScatterND(x, corners, c)",
        "y = Tile(x, repeats)",
        "y = Pad(x, pads, half)",
        *(f'y = Pad<mode="{mode}">(x, sides, , last)' for mode in ("edge", "reflect", "wrap")),
        "a = Shape<start=2>(x) y = Expand(v, a)",
        "a = Shape(x) y = ConstantOfShape<value=float[1]{3}>(a)",
        "y = Range(one, fifteen, three)",
        "y = Constant<value_floats=[1.0, 2.5]>()",
        "a = Cast<to=7>(x) y = OneHot(a, three, off_on)",
    ],
    ("layers", 23): [
        "a = Flatten<axis=3>(x) y = Gemm<transB=1, alpha=0.5, beta=2.0>(a, matrix, half)",
        "a = Flatten<axis=3>(x) y = Gemm<transA=1>(a, a)",
        "y = MatMul(x, v)",
        "y = Conv<group=2, strides=[2, 1], pads=[1, 0, 0, 2]>(x, kernel, channel)",
        "y = Conv<group=2, dilations=[2, 1]>(x, kernel)",
        'y = Conv<group=2, auto_pad="SAME_UPPER">(x, kernel)',
        'y = Conv<group=2, auto_pad="SAME_LOWER">(x, kernel)',
        "y = MaxPool<kernel_shape=[2, 2], strides=[2, 2], pads=[1, 1, 0, 0]>(x)",
        'y = AveragePool<kernel_shape=[2, 3], auto_pad="SAME_UPPER">(x)',
        "y = AveragePool<kernel_shape=[2, 2], pads=[1, 0, 0, 1], count_include_pad=1>(x)",
        "y = GlobalAveragePool(x)",
        "y = BatchNormalization(x, channel, off_on, channel, scales)",
        "y = LayerNormalization<epsilon=0.1>(x, positive, v)",
        "y = RMSNormalization(x, positive)",
        "a = QuantizeLinear(x, scales, zeros) y = DequantizeLinear(a, scales, zeros)",
        "y = QuantizeLinear(x, half)",
    ],
    ("cells", 23): [
        f"a = Squeeze(x, first) {line}"
        for line in (
            "y = RNN<hidden_size=3>(a, w1, r1)",
            'b, y = RNN<hidden_size=3,activations=["Relu"], direction="reverse">(a, w1, r1, , , h)',
            "y = GRU<hidden_size=3>(a, w3, r3, b3, , h)",
            "y = GRU<hidden_size=3, linear_before_reset=1>(a, w3, r3, b3, , h)",
            'y = LSTM<hidden_size=3, direction="bidirectional">(a, w4, r4, b4)',
            'b, c, y = LSTM<hidden_size=3, direction="bidirectional">(a, w4, r4, b4, , hh, hh)',
        )
    ],
    ("attributes of old opsets", 9): [
        "y = Clip<min=-0.5, max=1.0>(x)",
        "y = Softmax<axis=2>(x)",
        "y = LogSoftmax(x)",
        "y = ReduceSum<axes=[1, 3]>(x)",
        "y = Slice<starts=[1], ends=[3], axes=[2]>(x)",
        "a, y = Split<axis=3, split=[2, 3]>(x)",
        "a = Squeeze(x) y = Unsqueeze<axes=[0, 2]>(a)",
        "y = Pad<pads=[0, 0, 0, 1, 0, 0, 0, 0], value=2.0>(x)",
    ],
    ("new operators", 24): ["y = Swish<alpha=0.7>(x)"],
}


def test_every_operator_has_a_case():
    used = re.findall(r"= (\w+)", " ".join(line for lines in CASES.values() for line in lines))
    assert set(used) == set(OPERATORS)


def all_cases(group, opset, write):
    """A graph in which each result is followed by its shape, with inputs and their answers."""
    lines, body = CASES[group, opset], ""
    for i, line in enumerate(lines):
        line += " s = Shape(y)"
        for name in "ys":
            line += f" {name}_real = Cast<to=1>({name}) {name}_row = Flatten<axis=0>({name}_real)"
        body += re.sub(r"\b([abcsy](_real|_row)?|mask)\b", rf"\1_{i}", line) + "\n"
    body += f"y = Concat<axis=1>({', '.join(f'y_row_{i}, s_row_{i}' for i in range(len(lines)))})"
    path, obs = write(body, IMAGE, opset=opset, **CONSTANTS), normal(2, 2, 4, 5)
    return pdjax.load(path), obs, in_onnxruntime(path, obs)[:, 0]


@pytest.mark.parametrize(("group", "opset"), CASES)
def test_operators_agree_with_onnxruntime(group, opset, write):
    policy, obs, expected = all_cases(group, opset, write)
    np.testing.assert_allclose(policy.act(obs), expected, rtol=2e-5, atol=2e-5)


@pytest.mark.slow
@pytest.mark.parametrize(("group", "opset"), CASES)
def test_operators_agree_once_saved_and_exported(group, opset, write, tmp_path):
    policy, obs, expected = all_cases(group, opset, write)
    pdjax.save(policy, tmp_path / "p.safetensors")
    policy = pdjax.load(tmp_path / "p.safetensors")
    steps, flat, memory = lower(policy, {}), obs.reshape(2, -1), np.zeros((2, 0), np.float32)
    model, files = (
        onnx_writer.write(policy, steps)[0],
        c_writer.write(policy, steps, Path("p.c"))[0],
    )
    in_c = runtimes.run_c(files, "p", flat, memory, expected.shape[1])
    for answers in (runtimes.run_onnx(model, flat, memory), in_c):
        np.testing.assert_allclose(answers, expected, rtol=2e-5, atol=2e-5)


W = normal(3, 2)


@pytest.mark.parametrize(
    ("inputs", "dtype"),
    [
        ("double[1,3] x", np.float64),
        ("float16[N,3] x", np.float16),
        ("float[3] x", np.float32),
        ("float[4,3] x", np.float32),
    ],
)
def test_other_floats_and_batches_read_alike(inputs, dtype, write):
    policy = pdjax.load(write("y = MatMul(x, w)", inputs, w=W.astype(dtype)))
    assert (policy.observation_space, policy.action_space) == (Box((3,)), Box((2,)))
    obs = normal(5, 3)
    np.testing.assert_allclose(policy.act(obs), obs @ W.astype(dtype), rtol=1e-5)


def test_what_the_action_does_not_need_is_ignored(write):
    body = 'critic = Einsum<equation="bi->b">(hint) noise = RandomNormalLike(x)'
    body += " action = MatMul(x, w)"
    outputs = "float[1] critic, float[1,3] noise, float[1,2] action"
    policy = pdjax.load(write(body, "float[1,3] x, float[1,9] hint", outputs, w=W))
    assert (policy.observation_space, policy.num_params) == (Box((3,)), 6)


BRANCHES = """y = If(c) <
    then_branch = yes () => (float[] a) <int64[1] axes = {1}> { a = Squeeze(h, axes) },
    else_branch = no () => (float[] b) { b = Identity(h) }>"""


@pytest.mark.parametrize(("width", "shape"), [(1, ()), (2, (2,))])
def test_an_if_on_a_shape_takes_its_branch(width, shape, write):
    body = f"h = MatMul(x, w) s = Shape<start=1>(h) c = Equal(s, one) {BRANCHES}"
    assert pdjax.load(write(body, w=W[:, :width], one=ints(1))).action_space == Box(shape)


def test_a_weight_that_is_stored_once_counts_for_each_layer(write):
    body = "a = Gemm(x, w, b) h = Relu(a) y = Gemm(h, w, b)"
    assert pdjax.load(write(body, w=normal(3, 3), b=normal(3))).num_params == dense(3, 3, 3)


@pytest.mark.parametrize(
    ("ending", "offers"),
    [("Softmax", "logits"), ("LogSoftmax", "logits"), ("Identity", "q_values")],
)
def test_outputs_as_wide_as_the_choices_are_scores(ending, offers, write):
    path = write(f"h = MatMul(x, w) y = {ending}(h)", w=W)
    policy, obs = in_task(path, Box((3,)), Discrete(2, start=5)), normal(9, 3)
    prediction, _ = jax.jit(policy.forward)(obs)
    assert policy.offers == offers
    np.testing.assert_allclose(prediction.location, obs @ W, atol=1e-5)
    np.testing.assert_array_equal(prediction.action, 5 + (obs @ W).argmax(-1))


@pytest.mark.parametrize(
    "body", ["a = Greater(x, z) y = Cast<to=7>(a)", "a = Sigmoid(x) b = Round(a) y = Expand(b, s)"]
)
def test_a_whole_number_is_the_choice_itself(body, write):
    path = write(body, z=np.float32(0), s=ints(1, 3))
    policy, obs = in_task(path, Box((3,)), Discrete((2, 2, 2))), normal(9, 3)
    assert policy.offers == "deterministic"
    np.testing.assert_array_equal(policy.act(obs), obs > 0)


@pytest.mark.parametrize(
    ("ending", "bounding", "expected", "noted"),
    [
        ("y = Identity(h)", None, lambda h: np.clip(h, -2, 2), False),
        ("y = Identity(h)", "tanh", lambda h: 2 * np.tanh(h), False),
        ("t = Tanh(h) y = Flatten(t)", None, lambda h: 2 * np.tanh(h), True),
        ("y = Tanh(h)", "clip", np.tanh, False),
        ("t = Tanh(h) y = Add(t, t)", None, lambda h: 2 * np.tanh(h), False),
        ("y = Clip<min=-1.0, max=1.0>(h)", "scale", lambda h: 2 * np.clip(h, -1, 1), False),
    ],
)
def test_real_outputs_take_the_tasks_bounds(ending, bounding, expected, noted, write):
    path, obs = write(f"h = MatMul(x, w) {ending}", opset=9, w=W[:, :1]), normal(30, 3)
    policy = in_task(pdjax.load(path, bounding=bounding), Box((3,)), TORQUE)
    assert (policy.action_space, bool(fitting.assumed(policy))) == (TORQUE, noted)
    np.testing.assert_allclose(policy.act(obs), expected(obs @ W[:, :1]), atol=1e-5)


def aiming(wanted, wage=1):
    """A task that pays for the action that `wanted` makes of the layer's output."""
    return Noise(TORQUE, lambda obs, action: wage - ((action - wanted(obs @ W[:, :1])) ** 2).sum())


@pytest.mark.parametrize(
    ("ending", "wanted", "bounding", "note"),
    [
        ("y = Identity(h)", lambda h: jnp.clip(h, -2, 2), "clip", None),
        ("y = Identity(h)", lambda h: 2 * jnp.tanh(h), "tanh", "read as values that still need"),
        ("y = Identity(h)", lambda h: jnp.clip(2 * h, -2, 2), "scale", "read as [-1, 1] stretched"),
        ("y = Tanh(h)", jnp.tanh, "clip", "read as actions as they stand"),
    ],
)
def test_a_graph_with_several_readings_takes_the_one_that_earns_most(
    ending, wanted, bounding, note, write
):
    path, env = write(f"h = MatMul(x, w) {ending}", w=W[:, :1]), aiming(wanted)
    (policy,), _ = paired(path, env)
    assert policy.head.bounding == bounding
    assert [note in x for x in fitting.assumed(policy)] == [True] * bool(note)
    assert len(fitting.readings_of(policy)) == 1


def test_a_reading_that_is_only_a_little_better_is_named_and_not_taken(write):
    env = aiming(lambda h: 2 * jnp.tanh(h), wage=100)
    (policy,), _ = paired(write("y = MatMul(x, w)", w=W[:, :1]), env)
    assert policy.head.bounding == "clip" and 'bounding="tanh"' in fitting.assumed(policy)[0]


@pytest.mark.parametrize(
    ("body", "bounding"),
    [
        ("y = MatMul(x, action_net_weight)", "clip"),
        ("h = MatMul(x, w) y = Clip<min=-2.0, max=2.0>(h)", "clip"),
        ("h = MatMul(x, latent_pi_weight) y = Clip<min=-2.0, max=2.0>(h)", "tanh"),
        ("h = MatMul(x, latent_pi_weight) t = Tanh(h) y = Add(t, t)", "clip"),
    ],
)
def test_a_graph_that_shows_its_meaning_is_not_played(body, bounding, write):
    weights = dict.fromkeys(("w", "action_net_weight", "latent_pi_weight"), W[:, :1])
    policy = fitting.fitted(pdjax.load(write(body, opset=9, **weights)), Box((3,)), TORQUE)
    assert [x.head.bounding for x in fitting.readings_of(policy)] == [bounding]


@needs_teachers
def test_sac_exported_without_its_tanh_earns_what_it_did():
    path = TEACHERS / "sac_no_tanh.onnx"
    found, right, wrong = (
        pdjax.evaluate(pdjax.load(path, bounding=bounding), "Pendulum-v1").mean
        for bounding in (None, "tanh", "clip")
    )
    assert found == right > wrong + 10


def test_statistics_beside_a_graph_that_lacks_them_are_not_passed_over(write):
    path = write("y = MatMul(x, w)", w=W)
    file = shutil.copy(DATA / "sb3/ppo_normalized/vecnormalize.pkl", path.parent)
    with pytest.raises(pdjax.InputError, match="not part of its graph"):
        pdjax.load(path)
    assert pdjax.load(path, normalizer=False).normalizer is None
    mean = np.asarray(pdjax.load(path, normalizer=file).normalizer.mean)
    assert pdjax.load(write("c = Sub(x, m) y = MatMul(c, w)", w=W, m=mean)).normalizer is None


def test_a_clip_to_one_is_ambiguous_only_under_other_bounds(write):
    path = write("y = Clip(x, low, high)", low=np.float32(-1), high=np.float32(1))
    assert not fitting.assumed(in_task(path, Box((3,)), Box.between(-1, 1, (3,))))
    with pytest.raises(pdjax.InputError, match=r'clips its outputs.*bounding="scale"'):
        in_task(path, Box((3,)), Box.between(-2, 2, (3,)))


@pytest.mark.parametrize(
    ("inputs", "space", "obs", "fed"),
    [
        ("float[1,3] x", Discrete(3, start=1), 2, [0, 1, 0]),
        ("float[1,1,2] x", Box((2,)), np.float32([4, 5]), [4, 5]),
        ("int64[1] x", Discrete(3, start=1), 2, [2]),
        ("float[1,2] x", Group.of({0: Discrete(9), 1: Discrete(5)}), (7, 3), [7, 3]),
        ("float[1,1] x", Group.of({"a": Box((2,)), "b": Box((1,))}), {"b": np.ones(1)}, [1]),
    ],
)
def test_the_tasks_observations_are_fed_as_the_input_is_shaped(inputs, space, obs, fed, write):
    policy = in_task(write("y = Cast<to=1>(x)", inputs), space, Box((len(fed),)))
    assert policy.act(obs).tolist() == fed


@pytest.mark.parametrize(
    ("name", "space", "actions", "message"),
    [
        ("sb3_sac", Box((4,)), TORQUE, r"reads real \(3,\) observations"),
        ("sb3_sac", Box((3,)), Discrete(2), r"gives real \(1,\) actions"),
        ("sb3_dqn", Box((4,)), Discrete(3), "gives discrete 2 actions"),
        ("sb3_dqn", Box((4,)), TORQUE, "gives discrete 2 actions"),
    ],
)
def test_a_task_that_does_not_fit_is_refused(name, space, actions, message):
    with pytest.raises(pdjax.InputError, match=message):
        in_task(ONNX / f"{name}.onnx", space, actions)


def test_a_vecnormalize_file_can_be_put_in_front():
    folder, obs = DATA / "sb3/ppo_normalized", np.load(DATA / "sb3/ppo_normalized/reference.npz")
    policy = pdjax.load(ONNX / "sb3_ppo_dynamo.onnx", normalizer=folder / "vecnormalize.pkl")
    actions = in_task(policy, Box((3,)), TORQUE).act(obs["obs"])
    np.testing.assert_allclose(actions, obs["action"], atol=1e-4)


def test_a_student_inherits_the_stretched_bounds_and_the_report_says_so():
    env = Noise(TORQUE, lambda obs, action: -abs(action[0] - 1))
    result = pdjax.distill(
        ONNX / "sb3_sac.onnx", env, progress=False, **QUICK | {"max_samples": 3200}
    )
    obs = normal(200, 3) / 1.5
    errors = result.policy.act(obs) - 2 * in_onnxruntime(ONNX / "sb3_sac.onnx", obs)[:, 0]
    assert np.abs(errors).mean() < 0.1
    assert result.policy.action_space == TORQUE
    assert "ends in a tanh" in str(result)


@pytest.mark.parametrize(
    ("module", "space", "head", "int8"),
    [
        (pdjax.MLP((5,), 1, "gelu", norm="layer"), Box((3,)), Head(TORQUE, bounding="tanh"), False),
        (
            pdjax.MLP((5,), 5, "mish"),
            Group.of({"door": Discrete(3, start=1), "time": Box((2,))}),
            Head(Discrete((2, 3), start=1), "logits"),
            False,
        ),
        (
            pdjax.CNN((), 3, "elu", image=(4, 4, 2), convolutions=((2, 3, 1),)),
            Box((4, 4, 2)),
            Head(Discrete(3), "q_values"),
            True,
        ),
    ],
)
def test_pdjaxs_own_export_comes_back_with_its_spaces(module, space, head, int8, tmp_path):
    network, made_for = FeedForward(module), Task("Some-v0", '{"g": 9}')
    shapes = jax.eval_shape(lambda: network.init(jax.random.key(0), space.size))
    params = jax.tree.map(lambda x: normal(*x.shape) / 3, shapes)
    original = pdjax.Policy(params, None, network, head, space, made_for)
    exported = pdjax.export(original, tmp_path / "p.onnx", int8=int8).policy
    policy = pdjax.load(tmp_path / "p.onnx", bounding="tanh")  # Which only other files take.
    assert (policy.observation_space, policy.action_space) == (space, head.space)
    assert (policy.task, policy.num_params) == (made_for, original.num_params)
    if isinstance(space, Box):
        obs = normal(40, *space.shape)
    else:
        obs = {"door": 1 + np.arange(40) % 3, "time": normal(40, 2)}
    np.testing.assert_allclose(policy.act(obs), exported.act(obs), atol=1e-5)


def test_training_or_rounding_a_graph_points_to_distilling(tmp_path):
    policy = pdjax.load(ONNX / "sb3_sac.onnx")
    with pytest.raises(pdjax.InputError, match="Leave out int8, or distil it"):
        pdjax.export(policy, tmp_path / "policy.c", int8=True)
    with pytest.raises(pdjax.InputError, match="Distil it"):
        pdjax.train("ppo", Noise(TORQUE), init=policy)


def test_an_export_names_the_operator_that_it_cannot_spell_out(write, tmp_path):
    path = write("i = ArgMax<axis=1>(x) y = GatherElements<axis=1>(x, i)")
    with pytest.raises(pdjax.InputError, match="indices of its GatherElements"):
        pdjax.export(path, tmp_path / "policy.c")


def played(policy, observations):
    memory, actions = policy.initial_memory(), []
    for obs in observations:
        action, memory = policy.step(obs, memory)
        actions.append(action)
    return np.array(actions)


def summing(write, memory, following, flag="float[1,1] unused", action="action"):
    """Its action is the sum of the episode's observations, and ten more at the flag."""
    name = flag.split()[1]
    body = f"{following} = Add(x, {memory}) f = Cast<to=1>({name}) g = Mul(f, ten)"
    body += f" {action} = " + (f"Neg({following})" if name == "unused" else f"Sub(g, {following})")
    inputs, outputs = f"float[1,2] {memory}, float[1,2] x, {flag}", f"float[1,2] {following}"
    return write(body, inputs, f"{outputs}, float[1,2] {action}", ten=np.float32(10))


@pytest.mark.parametrize(
    ("names", "asked", "options"),
    [
        (("h_in", "h_out"), None, {}),
        (("prevState", "nextState", "float[1,1] episode_start"), None, {}),
        (("a", "b"), "state=", {"state": {"a": "b"}}),
        (("a", "b", "float[1,1] unused", "c"), "action_output=", {"state": {"a": 0}}),
        (("h_in", "h_out", "bool[1] arg1"), 'start_flag="arg1"', {"start_flag": "arg1"}),
    ],
)
def test_memory_is_wired_by_its_names_or_asked_for(names, asked, options, write):
    path, obs = summing(write, *names), normal(3, 2)
    if asked:
        with pytest.raises(pdjax.InputError, match=asked):
            pdjax.load(path)
    expected = -obs.cumsum(0)
    expected[0] += 10 * ("unused" not in str(names) and len(names) > 2)
    np.testing.assert_allclose(played(pdjax.load(path, **options), obs), expected, atol=1e-5)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_settings_beside_a_graph_wire_it(encoding, write):
    path = summing(write, "a", "b", "bool[1] arg1", "c")
    keys = {"in_keys": ["hx", "policy", "is_init"], "out_keys": [["next", "hx"], "action"]}
    own = {"state": {"a": "b"}, "start_flag": "arg1", "input_keys": {"x": "policy"}}
    for name, settings in (("policy.json", keys), ("policy.pdjax.json", own)):
        path.with_name(name).write_text(json.dumps(settings, indent=1), encoding, newline="\r\n")
        program = pdjax.load(path).network.program
        assert (program.output, program.keys) == ("c", ("policy",))
        assert [state.name for state in program.states] == ["a", "arg1#started"]
        path.with_name(name).unlink()


@pytest.mark.parametrize(
    ("options", "settings", "message"),
    [
        ({"state": {"h": "b"}}, "{}", "Unknown input 'h'.*a, unused, x"),
        ({"state": {"a": 2}}, "{}", "position of an output must be a whole number from 0 to 1"),
        ({"state": ["a"]}, "{}", "state must be a dict"),
        ({"input_shapes": {"x": [0]}}, "{}", "each length in input_shapes"),
        ({}, '{"states": {}}', "Unknown setting in policy.pdjax.json: 'states'"),
        ({}, "state: {}", "policy.pdjax.json is not a JSON object"),
    ],
)
def test_wiring_that_does_not_fit_is_refused(options, settings, message, write):
    path = summing(write, "a", "b")
    path.with_name("policy.pdjax.json").write_text(settings)
    with pytest.raises(pdjax.InputError, match=message):
        pdjax.load(path, **options)


def test_a_free_size_can_be_stated(write):
    policy = pdjax.load(write("y = Relu(x)", "float[N,M] x"), input_shapes={"x": [4]})
    assert policy.observation_space == policy.action_space == Box((4,))


def test_inputs_take_the_parts_that_alone_fit_them_or_that_are_named(write):
    path = write("y = Concat<axis=1>(a, b)", "float[1,1] a, float[1,2] b")
    parts, obs = {"z": Box((1,)), "y": Box((2,))}, {"z": [1.0], "y": [2.0, 3.0], "x": [4.0, 5.0]}
    policy = in_task(path, Group.of(parts), Box((3,)))
    assert policy.act(obs).tolist() == [1, 2, 3] and "a is fed z" in fitting.assumed(policy)[0]
    both = Group.of(parts | {"x": Box((2,))})
    with pytest.raises(pdjax.InputError, match=r"input b could be fed x or y.*input_keys="):
        in_task(path, both, Box((3,)))
    named = pdjax.load(path, input_keys={"a": "z", "b": "x"})
    assert in_task(named, both, Box((3,))).act(obs).tolist() == [1, 4, 5]


def test_one_input_is_not_given_one_of_several_parts_that_fit(write):
    path, space = write("y = Neg(x)"), Group.of({"actor": Box((3,)), "critic": Box((3,))})
    with pytest.raises(pdjax.InputError, match="could be fed actor or critic"):
        in_task(path, space, Box((3,)))
    policy = in_task(pdjax.load(path, input_keys={"x": "actor"}), space, Box((3,)))
    assert policy.observation_space == Group.of({"actor": Box((3,))})


@needs_teachers
def test_a_public_graph_with_generated_names_acts_as_in_onnxruntime():
    path = TEACHERS / "go2_recurrent.onnx"
    with pytest.raises(pdjax.InputError, match="action_output="):
        pdjax.load(path)
    obs = [{"l_kwargs_policy_": x[:117], "l_kwargs_command_": x[117:]} for x in normal(3, 133)]
    session, hidden, expected = onnxruntime.InferenceSession(path), np.zeros((1, 128), "f4"), []
    for step, parts in enumerate(obs):
        fed = {"l_kwargs_adapt_hx_": hidden, "arg1": np.array([not step])}
        outputs = session.run(None, fed | {name: x[None] for name, x in parts.items()})
        hidden, expected = outputs[4], [*expected, outputs[10][0]]
    np.testing.assert_allclose(played(pdjax.load(path, action_output=10), obs), expected, atol=1e-4)


def test_the_command_line_evaluates_probabilities(write, capfd):
    lean = np.float32([[0, 0], [0, 0], [0, 1], [0, 0.5]])
    path = write("h = MatMul(x, w) y = Softmax(h)", "float[1,4] x", w=lean)
    assert main(["evaluate", str(path.parent), "--env", "CartPole-v1", "--json"]) == 0
    assert json.loads(capfd.readouterr().out)["mean"] == 500


@pytest.mark.parametrize(
    ("body", "options", "message"),
    [
        ("a = Cosh(x) b = my.Relu(a) y = Acos(b)", {}, "does not have: Acos, Cosh, my.Relu"),
        ("y = Loop(x, w, w)", {}, r"does not have: Loop.*pdjax.distill\(module, env\)"),
        ("y = RandomNormalLike(x)", {}, "random.*deterministic=True"),
        ("y = Dropout(x, p, on)", {"p": np.float32(0.5), "on": True}, r"random.*model.eval\(\)"),
        (
            "next = Add(x, memory) action = MatMul(next, w)",
            {
                "inputs": "float[1,3] memory, float[1,3] x",
                "outputs": "float[1,2] action, float[1,3] next",
            },
            r"input memory \(1, 3\) may be memory.*state=",
        ),
        (
            "a = Relu(x) b = Tanh(x)",
            {"outputs": "float[1,3] a, float[1,3] b"},
            r"which of its outputs is the action \(0: a .*; 1: b .*action_output=0",
        ),
        ("y = MatMul(x, bad)", {"bad": W * np.inf}, "bad holds NaN or infinity"),
        ("y = Sub(x, bad)", {"bad": np.float32(np.nan)}, "bad holds NaN or infinity"),
        ("y = Gemm(w, x)", {}, "Gemm node that gives y cannot be evaluated"),
        ("s = Cast<to=7>(x) y = Reshape(x, s)", {}, "the observation decides its shape"),
        ("y = Relu(x)", {"inputs": "float[N,M] x"}, "size of its input x is not fixed"),
        (f"h = ReduceSum(x) c = IsNaN(h) {BRANCHES}", {}, "decides which branch of an If"),
        ("y = Relu(w)", {}, "reads no observation"),
        ("y = Relu(x)", {"inputs": "float[1,100000,100000] x"}, "limit of 67,108,864"),
        ("a = ConstantOfShape(s) y = Add(x, a)", {"s": ints(10**6, 10**6, 1)}, "array a.*limit"),
        ("y = Tile(x, s)", {"s": ints(10**5, 10**5)}, "array y.*limit"),
    ],
)
def test_a_graph_that_is_not_a_usable_policy_is_refused(body, options, message, write):
    with pytest.raises(pdjax.InputError, match=message):
        pdjax.load(write(body, w=W, **options))


@pytest.mark.parametrize("limit", ["MAX_FILE_BYTES", "MAX_NODES"])
def test_a_file_over_a_limit_is_refused(limit, monkeypatch):
    monkeypatch.setattr(onnx_parsing, limit, 3)
    with pytest.raises(pdjax.InputError, match="over the limit of 3 "):
        pdjax.load(ONNX / "sb3_sac.onnx")


def test_a_truncated_file_is_refused(tmp_path):
    whole = (ONNX / "sb3_sac.onnx").read_bytes()
    for length in (11, 40, len(whole) // 2, len(whole) - 4):
        (tmp_path / "cut.onnx").write_bytes(whole[:length])
        with pytest.raises(pdjax.InputError, match="truncated or damaged"):
            pdjax.load(tmp_path / "cut.onnx")


def test_external_weights_must_be_whole_and_in_the_models_folder(write, tmp_path):
    path = write("y = MatMul(x, w)", w=W)
    (tmp_path / "outside").write_bytes(W.tobytes())
    (path.parent / "link").symlink_to(tmp_path / "outside")
    (path.parent / "short").write_bytes(W.tobytes()[:-1])
    refusals = dict.fromkeys(("../outside", str(tmp_path / "outside"), "link"), "outside its own")
    for location, message in (refusals | {"short": "truncated", "absent": "missing"}).items():
        model = onnx.load(path)
        weights = model.graph.initializer[0]
        weights.ClearField("raw_data")
        weights.data_location = onnx.TensorProto.EXTERNAL
        weights.external_data.add(key="location", value=location)
        (path.parent / "external.onnx").write_bytes(model.SerializeToString())
        with pytest.raises(pdjax.InputError, match=message):
            pdjax.load(path.parent / "external.onnx")
