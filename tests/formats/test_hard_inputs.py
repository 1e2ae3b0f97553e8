"""Files as people have them, files that ask for too much, and seeded mutations of each kind."""

import base64
import json
import pickle
import random
import shutil
import sys
import zipfile

import gymnasium as gym
import jax
import numpy as np
import onnx
import pytest

import pdjax
from pdjax.formats import descriptions
from pdjax.formats.torch import pickles
from pdjax.policy.spaces import Box, Discrete, Group, Image
from support import fuzzing
from support.common import DATA
from support.fuzzing import doubling_tuple, unzipped, zipped

AGENT = DATA / "sb3/ppo_normalized"
MODEL, STATISTICS = ((AGENT / name).read_bytes() for name in ("model.zip", "vecnormalize.pkl"))
MEMBERS, ARRAYS = unzipped(MODEL), unzipped((DATA / "dataset_version_1.npz").read_bytes())
ZOO_FOLDER = {
    "Pendulum-v0.zip": MODEL,
    "Pendulum-v0/vecnormalize.pkl": STATISTICS,
    "Pendulum-v0/args.yml": b"env: Pendulum-v0\nenv_kwargs:\n  g: 9.0\n",
    "Pendulum-v0/config.yml": b"normalize: true\n",
}


def write(folder, files):
    """The path of the first."""
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder / next(iter(files))


def inside(folder, files):
    return {f"{folder}/{name}": data for name, data in files.items()}


def packed_on_a_desktop(rng, files):
    if rng.random() < 0.7:
        files = {"mon modèle/": b""} | inside("mon modèle", files)
    for name in [name for name in files if not name.endswith("/")]:
        folder, slash, base = name.rpartition("/")
        twin = f"{folder}{slash}._{base}"
        files = files | {rng.choice([twin, f"__MACOSX/{twin}", ".DS_Store"]): b"\0\5\26\7"}
    separator, names = rng.choice("/\\"), rng.sample(sorted(files), len(files))
    method = rng.choice([zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
    return zipped({name.replace("/", separator): files[name] for name in names}, method)


def assert_is_the_agent(policy):
    reference = np.load(AGENT / "reference.npz")
    actions = policy.replace(task=None).act(reference["obs"])
    np.testing.assert_allclose(actions, reference["action"], atol=1e-4)


@pytest.mark.parametrize("seed", range(8))
def test_a_zip_packed_again_reads_the_same(seed, tmp_path):
    rng, folder = random.Random(seed), tmp_path / "größer [1] 模型"
    suffix, given = rng.choice([(".zip", ""), (".ZIP", ""), (".Zip", ".Zip")])
    agent = {f"a.v2{suffix}": packed_on_a_desktop(rng, MEMBERS), f"._a.v2{suffix}": b"\0"}
    write(folder, agent | {"VecNormalize.PKL": STATISTICS, "._VecNormalize.PKL": b"\0"})
    for source in (folder, folder / f"a.v2{given}"):
        assert_is_the_agent(pdjax.load(source))

    whole = write(tmp_path, {"Pendulum-v0_1.zip": packed_on_a_desktop(rng, ZOO_FOLDER)})
    policy = pdjax.load(whole.with_suffix(""))
    assert_is_the_agent(policy)
    assert str(policy.task) == "Pendulum-v1(g=9.0)"

    write(folder, {"é.NPZ": packed_on_a_desktop(rng, ARRAYS)})
    read, known = map(pdjax.load_dataset, (folder / "é", DATA / "dataset_version_1.npz"))
    jax.tree.map(np.testing.assert_array_equal, read, known)


def test_an_unpacked_agent_loads_with_statistics_in_it_or_beside_it(tmp_path):
    statistics = {"vecnormalize.pkl": STATISTICS}
    write(tmp_path / "in", inside("a.v2", MEMBERS | statistics))
    write(tmp_path / "beside", inside("a", MEMBERS) | statistics)
    write(tmp_path, {"flat.zip": zipped(MEMBERS | statistics)})
    for source in ("in", "in/a.v2", "beside", "beside/a", "flat"):
        assert_is_the_agent(pdjax.load(tmp_path / source))


def test_a_zipped_folder_is_refused_in_its_own_name_and_writes_nothing_outside(tmp_path):
    path = write(tmp_path, {"all.zip": zipped({"a.zip": MODEL, "vecnormalize.pkl": b"?"})})
    with pytest.raises(pdjax.InputError, match=r"all\.zip/vecnormalize\.pkl is not a whole"):
        pdjax.load(path)
    path.write_bytes(zipped({f"{tmp_path}/escaped.zip": MODEL}))
    with pytest.raises(pdjax.InputError, match="leads outside"):
        pdjax.load(path)
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_settings_from_windows_are_read(encoding, tmp_path):
    text = "# é\r\nenv: PENDULUM-V0\r\nenv_kwargs:\r\n  g: 9.0\r\n"
    files = {"a.zip": MODEL, "vecnormalize.pkl": STATISTICS, "args.YML": text.encode(encoding)}
    assert str(pdjax.load(write(tmp_path, files)).task) == "Pendulum-v1(g=9.0)"


@pytest.mark.parametrize(
    ("name", "task"),
    [
        ("ppo_pendulum-v0.zip", "Pendulum-v1"),
        ("halfcheetah-V3_1/best.zip", "HalfCheetah-v4"),
        ("MyTask-v2.zip", "MyTask-v2"),
        ("final-v2.zip", "None"),
        ("sac_Pendulum-v1_seed3_100k_steps.zip", "Pendulum-v1"),
        ("ppo-seals-CartPole-v0.zip", "None"),
        ("seals-CartPole-v0_1/best_model.zip", "None"),
        ("CartPole-v1/MiniGrid-Unlock-v0.zip", "None"),
        ("noisyCartPole-v1.zip", "None"),
        ("Pendulum-v1_low_gravity.zip", "None"),
        ("Hopper-v4_to_Walker2d-v4.zip", "None"),
    ],
)
def test_a_name_gives_the_task_in_any_letter_case(name, task, tmp_path):
    assert str(pdjax.load(write(tmp_path, {name: MODEL}), normalizer=False).task) == task


@pytest.mark.parametrize("name", ["pruned_version_1.safetensors", "own_export.onnx"])
def test_a_folder_gives_its_file_in_any_letter_case(name, tmp_path):
    shutil.copy(DATA / name, tmp_path / f"É {name.upper()}")
    assert pdjax.load(tmp_path).action_space == Box((2,))


def random_space(rng, depth):
    shape = tuple(rng.randint(1, 3) for _ in range(rng.randint(0, 3)))
    if depth and rng.random() < 0.6:
        keys = rng.sample(rng.choice([["é x", "a/b", "c\\d", "._e", "actions"], [0, 1, 10, 2]]), 2)
        return Group.of({key: random_space(rng, depth - 1) for key in keys})
    boxes = [Box(shape), Box.between(-np.inf, rng.random(), shape), Image((2, 3, 1))]
    return rng.choice([*boxes, Discrete(shape or 4, rng.randint(-2, 2))])


@pytest.mark.parametrize("seed", range(20))
def test_a_dataset_of_any_space_comes_back_as_it_was_saved(seed, tmp_path):
    space = random_space(random.Random(seed), depth=3)
    rows = jax.tree.map(lambda x: np.stack([x] * 3), fuzzing.zeros_of(space))
    saved = pdjax.Dataset(rows, np.arange(3), observation_space=space)
    pdjax.save_dataset(saved, tmp_path / "a.npz")
    jax.tree.map(np.testing.assert_array_equal, pdjax.load_dataset(tmp_path / "a.npz"), saved)


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_plain_values_are_unpickled_exactly_also_when_shared(protocol):
    shared = [1, (2.5, "é"), {"a": None, (1, 2): [True, 2**70]}]
    value = {"first": shared, "again": [shared] * 50, "long": list(range(2500))}
    assert pickles.loads(pickle.dumps(value, protocol)) == value


def test_a_frame_cannot_hide_operations_from_the_scan():
    # Were the frame believed, its last 3 bytes would be dropped and other operations would run.
    framed = b"\x80\x04\x95" + (4).to_bytes(8, "little") + b"J\x01\0\0\0."
    assert pickles.loads(framed) == 1


def policy_with(source="version_1", **changes):
    data = (DATA / f"{source}.safetensors").read_bytes()
    header, description, body = fuzzing.split_safetensors(data)
    for name, value in changes.items():
        description[name] = description[name] | value if isinstance(value, dict) else value
    return {"a.safetensors": fuzzing.joined_safetensors(header, json.dumps(description), body)}


def agent_with(**members):
    return {"a.zip": zipped(MEMBERS | members), "vecnormalize.pkl": STATISTICS}


def agent_with_pickle(data):
    return agent_with() | {"vecnormalize.pkl": data}


def agent_with_settings(text):
    return agent_with() | {"args.yml": f"env: A-v0\nenv_kwargs:\n  a: {text}".encode()}


def agent_with_choices(count):
    space = {":serialized:": base64.b64encode(pickle.dumps(gym.spaces.Discrete(count))).decode()}
    return agent_with(data=json.dumps(json.loads(MEMBERS["data"]) | {"observation_space": space}))


def agent_with_empty_storage():
    weights = unzipped(MEMBERS["policy.pth"])
    emptied = {name: b"" if "/data/" in name else data for name, data in weights.items()}
    return agent_with(**{"policy.pth": zipped(emptied)})


def graph(body):
    start = '<ir_version: 8, opset_import: ["": 17]> g (float[1,1,1,1] x) => (float[1,1] y)'
    return {"a.onnx": onnx.parser.parse_model(f"{start} {{ {body} }}").SerializeToString()}


def graph_that_reuses(side, times):
    steps = " ".join(f"h{i + 1} = MatMul(h{i}, w)" for i in range(times))
    return graph(
        f"s = Constant<value_ints=[{side},{side}]>() w = ConstantOfShape(s) "
        f"r = Constant<value_ints=[1,{side}]>() h0 = Expand(x, r) {steps} y = Identity(h{times})"
    )


def script(*lines):
    """A TorchScript file whose `forward` has these lines."""
    members = unzipped((DATA / "graphs/unknown.pt").read_bytes())
    (name,) = (name for name in members if name.endswith(".py"))
    code = members[name].decode().replace("torch.lgamma(x)", "x")
    body = "".join(f"    {line}\n" for line in lines)
    return {"a.pt": zipped(members | {name: code.replace("    return", f"{body}    return")})}


def dataset_with(name, data):
    return {"a.npz": zipped(ARRAYS | {f"{name}.npy": data})}


def excessive_files():
    """Small files that would take too much memory or time, with what their refusal says."""
    huge_box = descriptions.describe_space(Box((2**20, 2**20)))
    wide_cnn = {"image": [4096, 4096, 2], "convolutions": [[1000, 1, 1]]}
    claim = fuzzing.npy_with_header({"descr": "<f4", "fortran_order": False, "shape": (2**40,)})
    text = b"X" + (2**20).to_bytes(4, "little") + b"x" * 2**20 + b"\x94"
    lists = b"".join(b"h%ch%c\x86a0h%c" % (i + 1, i + 1, i + 1) for i in range(40))
    pool = "y = MaxPool<kernel_shape=[2000,2000], pads=[1999,1999,1999,1999]>(x)"
    return [
        (policy_with(observation_space=huge_box), "numbers in an observation"),
        (policy_with(network={"hidden": [1] * 10**5}), "10,000 layers"),
        (policy_with(task={"kwargs_json": "[" * 10**5}), "levels of nesting"),
        (policy_with(head={"epsilon": "x" * 10**6}), "epsilon must be"),
        (policy_with("cnn_version_1", network=wide_cnn), "numbers in a convolution"),
        (agent_with(data=b"[" + b"[]," * 2**21 + b"0]"), "lists and objects"),
        (agent_with_choices(2**30), "numbers in an observation"),
        (agent_with_empty_storage(), "within its storage"),
        ({"a.zip": zipped(MEMBERS, zipfile.ZIP_BZIP2)}, "neither stored nor deflated"),
        (agent_with_pickle(b"}" + doubling_tuple(60) + b"Ns."), "bytes repeated"),
        (agent_with_pickle(b"}N" + b"\x85" * 99_000 + b"Ns."), "levels of nesting"),
        (agent_with_pickle(text + b"h\0h\0\x93" * 5000 + b"."), "bytes repeated"),
        (agent_with_pickle(b"]\x94" * 41 + b"h\0" + lists + b"h\0."), "1,048,576 values"),
        (agent_with_settings(fuzzing.yaml_bomb(8, 3, "x" * 200_000)), "aliases spelt out"),
        (agent_with_settings("[" * 200_000), "levels of nesting"),
        (graph_that_reuses(side=2048, times=70), "at each use"),
        ({"a.onnx": b"\x08\x07\x3a\x80\x80\x80\x10" + b"\x0a\0" * 2**24}, "1,048,576 fields"),
        (graph(pool), "products for one observation"),
        (script("while True: pass"), "steps of its code"),
        (script("x = (self).forward(x, )"), "levels of calls"),
        (script("a = 2", "while True: a = torch.mul(a, a)"), "bits in a number"),
        (script("a = [1]", "while True: a = torch.add(a, a)"), "entries in a list"),
        (script("a = 1", "for _ in range(60): a = [a, a]", "x = torch.tensor(a)"), "10,000 values"),
        (script("x = torch.repeat(x, [100000, 100000])"), "numbers in one array"),
        (script("# " + "x" * 2**21), "bytes of code"),
        (script(f'__import__("os").mkdir("{fuzzing.MARKER}")'), "calls __import__"),
        (dataset_with("actions", claim), "too short for its shape"),
        (dataset_with("observations" + "/a" * 500, ARRAYS["actions.npy"]), "levels in"),
    ]


@pytest.mark.skipif(sys.platform != "linux", reason="the cap on memory is Linux's")
def test_excessive_and_mutated_files_stay_within_caps_on_memory_and_time(tmp_path):
    excessive = excessive_files()  # In one test, because a process takes seconds to start.
    paths = [write(tmp_path / str(index), files) for index, (files, _) in enumerate(excessive)]
    mutated = [f"{reader}:{seed}" for reader in fuzzing.READERS for seed in range(30)]
    found = dict(zip(paths + mutated, fuzzing.outcomes(paths + mutated), strict=True))
    assert {case: x for case, x in found.items() if x[0] not in fuzzing.GOOD} == {}
    refusals = ((cause, found[path][1]) for path, (_, cause) in zip(paths, excessive, strict=True))
    assert [(cause, message) for cause, message in refusals if cause not in message] == []
    reached = {(case.partition(":")[0], found[case][0]) for case in mutated}
    assert reached == {(reader, kind) for reader in fuzzing.READERS for kind in fuzzing.GOOD}
