"""Seeded mutations of each kind of input file, and the process that tries them under caps.

A case is named `READER:SEED`, or by the path of a file. To replay some:

    python tests/support/fuzzing.py onnx:17 sb3:204
"""

import base64
import contextlib
import faulthandler
import functools
import io
import json
import os
import pickle
import pickletools
import random
import re
import resource
import subprocess
import sys
import tempfile
import time
import warnings
import zipfile
from pathlib import Path

import jax
import numpy as np
import onnx
import yaml

import pdjax
from pdjax.formats.graph.operators import OPERATORS
from pdjax.formats.torchscript import interpreter, plain
from pdjax.policy.spaces import Box, Group

DATA = Path(__file__).parents[1] / "data"
SECONDS, SPARE_BYTES = 20, 2**30  # For one case, beyond what the process takes at rest.
GOOD = ("loaded", "refused")
MARKER = "code-ran"  # Every payload would make this folder.
PAYLOAD = b"cos\nmkdir\n(V%b\ntR." % MARKER.encode()

NUMBERS = [0, 1, -1, 2, 3, 7, 255, 10**4, 2**20, 2**26, 2**31 - 1, 2**31, 2**40, 2**63 - 1]
REALS = [0.0, -1.0, 0.5, 2.0, 1e-40, 1e30, 1e300, float("inf"), float("nan")]
WORDS = "box discrete group image mlp cnn encoders gru lstm logits q_values gaussian gsde layer rms"
OTHERS = [
    None,
    True,
    False,
    "",
    "é\0",
    "\ud800",
    "x" * 10**4,
    [],
    {},
    [[]],
    [None],
    {"a": 1},
    10**30,
]
OPCODES = [operation.code.encode("latin1") for operation in pickletools.opcodes]
YAML_PIECES = [
    f"!!python/object/apply:os.mkdir [{MARKER}]",
    "!!python/name:os.mkdir ''",
    "!!python/object/apply:collections.OrderedDict [1]",
    "!!python/tuple {a: 1}",
    "!!binary aGk=",
    "!!set {a, b}",
    "2020-01-01",
    "&a [*a]",
    "*missing",
    "{<<: {a: 1}, 1: 2}",
    "[" * 3000,
]
CONFIG = {
    "normalize": True,
    "frame_stack": 1,
    "env_wrapper": [{"sb3_contrib.common.wrappers.TimeFeatureWrapper": {"test_mode": False}}],
}
CODE_PIECES = [
    f'__import__("os").mkdir("{MARKER}")',
    f'ops.prim.PythonOp("os.mkdir", "{MARKER}")',
    "self.__class__.__init__.__globals__",
    "(self).forward(self)",
    "torch.mul([0], 1000000000000)",
    "torch.zeros([1000000, 1000000])",
    "(" * 3000,
]
WIRING = {
    "action_output": 0,
    "state": {"h_in": "h_out"},
    "input_shapes": {"obs": [5]},
    "input_keys": {"obs": "policy"},
}
KEYS = {"in_keys": ["policy", "hx"], "out_keys": ["action", ["next", "hx"]]}
ARGS = {"env": "Pendulum-v0", "env_kwargs": {"g": 9.0}, "seed": 1}


def zipped(members, method=zipfile.ZIP_STORED):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, data in members.items():
            archive.writestr(zipfile.ZipInfo(name), data, method)
    return buffer.getvalue()


def unzipped(data):
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def split_safetensors(data):
    """The header, the description that was in it, and the arrays' bytes."""
    end = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:end])
    return header, json.loads(header.pop("__metadata__")["pdjax"]), data[end:]


def joined_safetensors(header, description_text, body):
    text = json.dumps({"__metadata__": {"pdjax": description_text}} | header).encode()
    return len(text).to_bytes(8, "little") + text + body


def npy_bytes(array):
    buffer = io.BytesIO()
    np.save(buffer, array)
    return buffer.getvalue()


def npy_with_header(header, body=b""):
    text = repr(header).encode()
    return b"\x93NUMPY\x01\x00" + len(text).to_bytes(2, "little") + text + body


def yaml_bomb(levels, width, leaf="x"):
    anchors = [f"&a{i + 1} [{', '.join([f'*a{i}'] * width)}]" for i in range(levels)]
    return f"[&a0 {leaf}, {', '.join(anchors)}]"


def doubling_tuple(levels):
    """Opcodes for a tuple whose hash takes `2**levels` steps."""
    return b"N" + b"2\x86" * levels


def mutate_bytes(rng, data):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 1, 2, 8])):
        # Both ends hold the indexes and headers.
        near = min(int(rng.expovariate(1 / 200)), len(data))
        at = rng.choice([rng.randint(0, len(data)), near, len(data) - near])
        width, source = rng.choice([1, 2, 4, 8]), rng.randint(0, len(data))
        number = (rng.choice(NUMBERS) % 256**width).to_bytes(width, "little")
        replaced, new = rng.choice(
            [
                (1, rng.randbytes(1)),
                (1, bytes(x ^ 1 << rng.randrange(8) for x in data[at : at + 1])),
                (width, number),
                (0, data[source : source + 40]),
                (width, b""),
                (len(data), b""),
            ]
        )
        data[at : at + replaced] = new
    return bytes(data)


def places_in(value):
    keys = (
        value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    )
    for key in keys:
        yield value, key
        yield from places_in(value[key])


def mutate_tree(rng, tree):
    """Of JSON's types. A value is removed, repeated, nested or replaced, often by one like it."""
    tree = json.loads(json.dumps(tree))
    for _ in range(rng.choice([1, 1, 1, 2, 3])):
        if not (places := list(places_in(tree))):
            break
        (holder, key), (other, other_key) = rng.choice(places), rng.choice(places)
        old = holder[key]
        if rng.random() < 0.1:
            del holder[key]
            continue
        similar = WORDS.split() if isinstance(old, str) else NUMBERS
        repeats = rng.choice([2, 5000]) if len(json.dumps(old)) < 60 else 2
        nested = functools.reduce(lambda x, _: [x], range(rng.choice([1, 40, 150])), old)
        options = [
            similar,
            similar,
            NUMBERS,
            REALS,
            OTHERS,
            [other[other_key], [old] * repeats, nested],
        ]
        holder[key] = json.loads(json.dumps(rng.choice(rng.choice(options))))
    return tree


def mutate_json(rng, tree):
    if rng.random() < 0.02:
        return json.dumps(tree).replace("[", "[" * 10**5, 1)
    return json.dumps(mutate_tree(rng, tree))


def mutate_pickle(rng, data):
    """Whole operations are replaced, with values that the reader then has to use."""
    operations = list(pickletools.genops(data))
    starts = [position for *_, position in operations]
    pieces = [data[start:end] for start, end in zip(starts, [*starts[1:], None], strict=True)]
    values = [i for i, (x, *_) in enumerate(operations) if x.stack_after and not x.stack_before]
    for _ in range(rng.choice([1, 1, 2])):
        value = pickle.dumps(rng.choice(rng.choice([NUMBERS, NUMBERS, REALS, OTHERS])), 3)
        hostile = [
            PAYLOAD[:-1],
            doubling_tuple(60),
            b"}" + doubling_tuple(60) + b"Ns",
            b"}N" + b"\x85" * 500 + b"Ns",
            b"]2a",
            b"\x82\x01",
            b"\x8e" + (2**40).to_bytes(8, "little"),
        ]
        at, anywhere = rng.choice(values), rng.randrange(len(pieces))
        place, piece = rng.choice(
            [
                *[(at, pickletools.optimize(value)[2:-1])] * 3,
                (at, pieces[rng.choice(values)]),
                (at, pieces[at][:-1] + rng.randbytes(1)),
                (at, rng.choice(hostile)),
                (anywhere, rng.choice([b"", pieces[anywhere] * 2, rng.choice(OPCODES)])),
            ]
        )
        pieces[place] = piece
    return b"".join(pieces)


def mutate_yaml(rng, settings):
    if rng.random() < 0.5:
        return yaml.safe_dump(mutate_tree(rng, settings)).encode()
    tree = json.loads(json.dumps(settings))
    holder, key = rng.choice(list(places_in(tree)))
    holder[key] = "HERE"
    bombs = [yaml_bomb(rng.randint(1, 30), rng.randint(1, 9)), yaml_bomb(7, 3, "x" * 10**4)]
    piece = rng.choice(rng.choice([YAML_PIECES, YAML_PIECES, bombs]))
    return yaml.safe_dump(tree).replace("HERE", piece).encode()


def mutate_members(rng, members):
    """The zip that comes out is sound, with valid checksums."""
    members, name = dict(members), rng.choice(sorted(members))
    data = members.pop(name)
    renamed = rng.choice(["../", "/", "a/", "a\\", "._", "x/" * 200]) + name
    members |= rng.choice(
        [
            {},
            {renamed: data},
            {name: data, renamed: data},
            {name: data, f"{name}/{name}": data},
            {name: rng.choice([b"", PAYLOAD, *members.values()])},
            *[{name: mutate_bytes(rng, data)}] * 3,
        ]
    )
    return zipped(
        members, rng.choice([zipfile.ZIP_STORED] * 6 + [zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2])
    )


def mutate_code(rng, data):
    """TorchScript's text. Most changes keep it well formed, so that the reader has to follow it."""
    text = data.decode()
    operations = [f"torch.{name}" for name in sorted(interpreter.OPERATIONS | plain.OPERATIONS)]
    values = [*map(repr, [*NUMBERS, *REALS, None, True, "", [], [-1, -1]]), *CODE_PIECES]
    for _ in range(rng.choice([1, 1, 2])):
        pattern, options = rng.choice(
            [
                (r"torch\.\w+(?=\()", operations),
                *[(r"(?<=[(\[ ])(-?\d[\d.e-]*|True|False|None)(?=[,)\]\n])", values)] * 2,
                (r"(?<=[( ])[a-z_]\w*(?=[,)\n])", None),
                (r"(?m)^    \w.*[^:,]\n", None),
            ]
        )
        if found := list(re.finditer(pattern, text)):
            start, end = rng.choice(found).span()
            text = text[:start] + rng.choice(options or [x[0] for x in found]) + text[end:]
    return text.encode()


def mutate_message(rng, root):
    """One field anywhere in a protobuf message."""
    fields, messages = [], [root]
    for message in messages:
        for field, value in message.ListFields():
            if field.name not in ("value_info", "doc_string"):
                fields.append((message, field, value))
                if field.message_type:
                    messages += value if field.is_repeated else [value]
    message, field, old = rng.choice(fields)
    alike = [x for _, f, v in fields if f is field for x in (v if f.is_repeated else [v])]
    if field.message_type:
        new = rng.choice(alike)
    elif field.type == field.TYPE_STRING:
        new = rng.choice(sorted(OPERATORS) if field.name == "op_type" else [*alike, ""])
    elif field.type == field.TYPE_BYTES:
        new = mutate_bytes(rng, rng.choice(alike))
    else:
        new = rng.choice(REALS if field.type == field.TYPE_FLOAT else NUMBERS)
    if rng.random() < 0.1 or (field.message_type and not field.is_repeated):
        return message.ClearField(field.name)
    with contextlib.suppress(ValueError):  # The number does not fit the field.
        if not field.is_repeated:
            return setattr(message, field.name, new)
        at = rng.randrange(len(old))
        old.insert(at, new)
        if rng.random() < 0.7:
            del old[at + 1]


@functools.cache
def originals(*patterns):
    return [path for pattern in patterns for path in sorted(DATA.glob(pattern))]


def policy_case(rng):
    data = rng.choice(originals("*.safetensors")).read_bytes()
    header, description, body = split_safetensors(data)
    text, name, roll = json.dumps(description), rng.choice(sorted(header)), rng.random()
    if roll < 0.2:
        return {"a.safetensors": mutate_bytes(rng, data)}
    if roll < 0.75:
        text = mutate_json(rng, description)
    elif roll < 0.82:
        header = mutate_tree(rng, header)
    elif roll < 0.87:
        body = mutate_bytes(rng, body)[: len(body)].ljust(len(body), b"\xff")
    elif roll < 0.94:  # These keep the container sound.
        size = int(np.prod(header[name]["shape"]))
        shapes = [{"shape": shape} for shape in ([size], [size, 1], [1, size], [1, 1, size])]
        header[name] |= rng.choice([*shapes, {"dtype": "I32"}, {"dtype": "BOOL"}])
    else:
        parts = name.split("/")
        parts[rng.randrange(len(parts))] = rng.choice(
            ["", "1", "9", "a/" * 2000, "bias", "layer_7"]
        )
        header["/".join(parts)] = header.pop(name)
    return {"a.safetensors": joined_safetensors(header, text, body)}


def sb3_case(rng):
    path, roll = rng.choice(originals("sb3/*/model.zip", "sb3_stacks/*/model.zip")), rng.random()
    beside = {file.name: file.read_bytes() for file in path.parent.glob("*.pkl")}
    if "stack" in path.parent.name:
        beside |= {
            "args.yml": b"{}",
            "config.yml": b"frame_stack: " + path.parent.name[-1].encode(),
        }
    members = unzipped(path.read_bytes())
    data, weights = json.loads(members["data"]), unzipped(members["policy.pth"])
    read = [name for name in data if name.startswith(("policy_", "_last_o")) or "space" in name]
    if roll < 0.1:
        return {"a.zip": mutate_bytes(rng, path.read_bytes())} | beside
    if roll < 0.17:
        return {"a.zip": mutate_members(rng, members)} | beside
    if roll < 0.22:
        return {"a.zip": mutate_members(rng, {"model.zip": path.read_bytes()} | beside)}
    if roll < 0.32:
        members["data"] = mutate_json(
            rng, {k: data[k] for k in [*read, "exploration_rate"] if k in data}
        )
    elif roll < 0.65:
        pickled = rng.choice([data[k] for k in read if ":serialized:" in str(data[k])])
        mutated = mutate_pickle(rng, base64.b64decode(pickled[":serialized:"]))
        pickled[":serialized:"] = base64.b64encode(mutated).decode()
        members["data"] = json.dumps(data)
    elif roll < 0.9:
        (name,) = (name for name in weights if name.endswith("data.pkl"))
        members["policy.pth"] = zipped(weights | {name: mutate_pickle(rng, weights[name])})
    else:
        members["policy.pth"] = mutate_members(rng, weights)
    return {"a.zip": zipped(members)} | beside


def side_files_case(rng):
    """VecNormalize's pickle and the zoo's YAML, beside a sound agent."""
    folder = DATA / rng.choice(["sb3/ppo_normalized", "sb3/sac_normalized"])
    files = {name: (folder / name).read_bytes() for name in ("model.zip", "vecnormalize.pkl")}
    settings = {"config.yml": CONFIG, "args.yml": ARGS}
    files |= {name: yaml.safe_dump(tree).encode() for name, tree in settings.items()}
    name = rng.choice(["vecnormalize.pkl", "vecnormalize.pkl", *settings])
    if rng.random() < 0.3:
        return files | {name: mutate_bytes(rng, files[name])}
    if name in settings:
        return files | {name: mutate_yaml(rng, settings[name])}
    return files | {name: mutate_pickle(rng, files[name])}


def onnx_case(rng):
    path = rng.choice(originals("onnx/*.onnx", "*.onnx", "graphs/*.onnx"))
    beside = {file.name: file.read_bytes() for file in path.parent.glob(f"{path.name}.data")}
    if rng.random() < 0.3:
        return {"a.onnx": mutate_bytes(rng, path.read_bytes())} | beside
    model = onnx.ModelProto.FromString(path.read_bytes())
    described = [entry for entry in model.metadata_props if entry.key == "pdjax"]
    if described and rng.random() < 0.4:
        described[0].value = mutate_json(rng, json.loads(described[0].value))
    else:
        for _ in range(rng.choice([1, 1, 2, 3])):
            mutate_message(rng, model)
    return {"a.onnx": model.SerializeToString()} | beside


def wiring_case(rng):
    """The JSON beside a sound graph."""
    name, settings = rng.choice([("a.pdjax.json", WIRING), ("a.json", KEYS)])
    text = mutate_json(rng, settings).encode()
    graph = (DATA / "graphs/rsl_rl_gru.onnx").read_bytes()
    return {"a.onnx": graph, name: mutate_bytes(rng, text) if rng.random() < 0.1 else text}


def torchscript_case(rng):
    data, roll = rng.choice(originals("graphs/*.pt")).read_bytes(), rng.random()
    members = unzipped(data)
    if roll < 0.05:
        return {"a.pt": mutate_bytes(rng, data)}
    if roll < 0.15:
        return {"a.pt": mutate_members(rng, members)}
    suffix, mutate = (".pkl", mutate_pickle) if roll < 0.4 else (".py", mutate_code)
    names = [name for name in members if name.endswith(suffix)]
    (name,) = rng.choices(names, [len(members[name]) for name in names])
    return {"a.pt": zipped(members | {name: mutate(rng, members[name])})}


def checkpoint_case(rng):
    """A run of rsl_rl, rl_games or skrl: its checkpoint, or the settings beside it."""
    path, roll = rng.choice(originals("runs/**/*.pt", "runs/**/*.pth")), rng.random()
    run = DATA / "runs" / path.relative_to(DATA / "runs").parts[0]
    name, data = str(path.relative_to(run)), path.read_bytes()
    beside = {str(file.relative_to(run)): file.read_bytes() for file in run.glob("params/*.yaml")}
    if beside and roll < 0.35:
        file = rng.choice(sorted(beside))
        untagged = re.sub(rb"!!python/\S+", b"", beside[file])
        return {name: data} | beside | {file: mutate_yaml(rng, yaml.safe_load(untagged))}
    if roll > 0.9 or not data.startswith(b"PK"):
        return {name: mutate_bytes(rng, data)} | beside
    members = unzipped(data)
    if roll > 0.8:
        return {name: mutate_members(rng, members)} | beside
    (pickled,) = (each for each in members if each.endswith("data.pkl"))
    return {name: zipped(members | {pickled: mutate_pickle(rng, members[pickled])})} | beside


def dataset_case(rng):
    members, roll = unzipped((DATA / "dataset_version_1.npz").read_bytes()), rng.random()
    if roll < 0.3:
        description = json.loads(np.load(io.BytesIO(members["pdjax.npy"])).item())
        return {"a.npz": zipped(members | {"pdjax.npy": npy_bytes(mutate_json(rng, description))})}
    if rng.random() < 0.5:  # As others write it, perhaps with a dict and choices.
        del members["pdjax.npy"], members["teacher_actions.npy"]
        if rng.random() < 0.5:
            members = {k.replace("observations", "observations/x"): v for k, v in members.items()}
            members["actions.npy"] = npy_bytes(np.arange(20) % 3)
    if roll < 0.45:
        return {"a.npz": mutate_bytes(rng, zipped(members, rng.choice([0, zipfile.ZIP_DEFLATED])))}
    if roll < 0.6:
        return {"a.npz": mutate_members(rng, members)}
    name = rng.choice(sorted(members))
    array = np.load(io.BytesIO(members[name]))
    descr = rng.choice(
        [array.dtype.str] * 6 + ["O", "V0", "S0", ">f4", "u1", "i4", "c8", "M8", "U99"]
    )
    header = {"descr": descr, "fortran_order": rng.random() < 0.2, "shape": list(array.shape)}
    header = mutate_tree(rng, header) if rng.random() < 0.6 else header
    if isinstance(header.get("shape"), list):
        header["shape"] = tuple(header["shape"])
    body = PAYLOAD if descr == "O" else array.tobytes()
    return {
        "a.npz": zipped(
            members
            | {name: npy_with_header(header, body) if len(repr(header).encode()) < 2**16 else body}
        )
    }


READERS = {
    "policy": policy_case,
    "sb3": sb3_case,
    "side_files": side_files_case,
    "onnx": onnx_case,
    "wiring": wiring_case,
    "torchscript": torchscript_case,
    "checkpoint": checkpoint_case,
    "dataset": dataset_case,
}


def written(case, folder):
    """The path to load, which is the first of the case's files."""
    reader, _, seed = case.partition(":")
    if reader not in READERS:
        return Path(case)
    files = READERS[reader](random.Random(int(seed)))
    for name, data in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(data)
    return folder / next(iter(files))


def zeros_of(space):
    if isinstance(space, Group):
        return {key: zeros_of(part) for key, part in space.parts}
    is_real = isinstance(space, Box)
    return np.full(space.shape, 0 if is_real else space.start, np.float32 if is_real else np.int32)


def policies_in(loaded):
    if isinstance(loaded, pdjax.Team):
        return [*loaded.values(), *filter(None, [loaded.worker])]
    return [loaded.for_task(x) for x in loaded.tasks] if hasattr(loaded, "tasks") else [loaded]


@jax.jit
def first_action(policy, obs):
    return policy.step(obs, policy.initial_memory())[0]


def use(loaded, really_act):
    repr(loaded).encode()
    if isinstance(loaded, pdjax.Dataset):
        loaded.episodes()
        rows = loaded.take(np.arange(len(loaded)))
        assert all(len(x) == len(loaded) and np.isfinite(x).all() for x in jax.tree.leaves(rows))
        return
    for policy in policies_in(loaded):
        repr(policy).encode()
        # Compiling takes far longer than tracing, and most faults show in both.
        act = first_action if really_act else first_action.eval_shape
        action = jax.block_until_ready(act(policy, zeros_of(policy.observation_space)))
        assert action.shape == policy.action_space.shape


def outcome(path, really_act):
    try:
        loaded = (pdjax.load_dataset if path.suffix == ".npz" else pdjax.load)(path)
    except pdjax.InputError as error:
        text = str(error)
        if any(sign in text for sign in ("more memory", "RESOURCE_EXHAUSTED", "bad_alloc")):
            return "memory", text
        return "refused" if len(text.encode()) < 20_000 else "error", text
    use(loaded, really_act)
    return "loaded", ""


def try_under_caps(cases):
    """Print a line of JSON for each case. One that takes too long ends the process."""
    warnings.simplefilter("ignore")
    events, watched = [], ("os.system", "os.exec", "subprocess.Popen", "pickle.find_class")
    use(pdjax.load(DATA / "version_1.safetensors"), really_act=True)  # JAX starts its threads.
    pdjax.load_dataset(DATA / "dataset_version_1.npz")  # Importing MuJoCo starts a process.
    sys.addaudithook(lambda event, _: event in watched and events.append(event))
    for count, case in enumerate(cases, 1):
        if count % 500 == 0:
            jax.clear_caches()
        cap = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (cap + SPARE_BYTES, resource.RLIM_INFINITY))
        with tempfile.TemporaryDirectory(suffix="-case") as folder, contextlib.chdir(folder):
            (inner := Path(folder, "agent")).mkdir()
            path, started = written(case, inner), time.perf_counter()
            faulthandler.dump_traceback_later(SECONDS, exit=True)
            try:
                kind, detail = outcome(path, really_act=count % 20 == 0)
            except Exception as error:
                kind, detail = "error", repr(error)
            faulthandler.cancel_dump_traceback_later()
            if events or Path(MARKER).exists():
                kind, detail = "code", repr(events)
                events.clear()
        print(json.dumps([kind, detail[:2000], time.perf_counter() - started]), flush=True)


def outcomes(cases):
    """For each case in order: its kind of outcome, the message and the seconds that it took."""
    found = []
    while len(found) < len(cases):
        command = [sys.executable, __file__, *map(str, cases[len(found) :][:2500])]
        environment = os.environ | {"JAX_PLATFORMS": "cpu"}
        process = subprocess.run(command, capture_output=True, text=True, env=environment)
        found += map(json.loads, process.stdout.splitlines())
        if process.returncode:
            kind = "hang" if "Timeout (" in process.stderr else "crash"
            found.append([kind, process.stderr[-2000:], SECONDS])
    return found


if __name__ == "__main__":
    try_under_caps(sys.argv[1:])
