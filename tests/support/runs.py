"""The runs that rsl_rl, rl_games and skrl wrote, and changed copies of them."""

import io
import pickle
import shutil
import sys
import types
import zipfile
from unittest import mock

import numpy as np
import yaml

from pdjax.formats.loading import locate
from pdjax.formats.torch import pickles
from pdjax.formats.torch.state_dict import TorchFile, is_mapping, is_tensor
from support.common import DATA

RUNS = DATA / "runs"


def episode(policy, obs):
    """The actions along one episode."""
    actions, state = [], None
    for each in obs:
        action, state = policy.predict(each, state)
        actions.append(action)
    return np.array(actions)


def assert_acts_like(policy, name):
    reference = np.load(RUNS / name / "reference.npz")
    found = episode(policy, reference["obs"])
    np.testing.assert_allclose(found, reference["action"], atol=1e-4, rtol=0)


def copied(name, folder, change=None):
    """The run, with `change` applied to its settings."""
    run = shutil.copytree(RUNS / name, folder / "run")
    if change is not None:
        settings = yaml.full_load((file := run / "params/agent.yaml").read_text())
        change(settings)
        file.write_text(yaml.dump(settings))
    return run


def contents(name):
    """The state dicts in a run's checkpoint, as arrays."""
    file = TorchFile.of(locate(RUNS / name).read_bytes())
    parts = {k: x for k, x in file.saved.items() if is_mapping(x) and "optimizer" not in k}
    flat = {k: x for k, x in parts.items() if all(map(is_tensor, pickles.to_dict(x).values()))}
    return {key: file.arrays(part, lambda name: True) for key, part in flat.items()}


def torch_save(saved, path):
    """In the layout of `torch.save`, with float32 arrays for tensors."""
    torch, utils = types.ModuleType("torch"), types.ModuleType("torch._utils")
    torch.FloatStorage = type("FloatStorage", (), {"__module__": "torch"})
    utils._rebuild_tensor_v2 = type("_rebuild_tensor_v2", (), {"__module__": "torch._utils"})
    storages = []

    class Pickler(pickle.Pickler):
        def persistent_id(self, value):
            if isinstance(value, memoryview):
                storages.append(value)
                return "storage", torch.FloatStorage, str(len(storages) - 1), "cpu", len(value) // 4

        def reducer_override(self, value):
            if not isinstance(value, np.ndarray):
                return NotImplemented
            array = np.array(value, np.float32, order="C")
            strides = tuple(x // 4 for x in array.strides)
            return utils._rebuild_tensor_v2, (memoryview(array.tobytes()), 0, array.shape, strides)

    with mock.patch.dict(sys.modules, {"torch": torch, "torch._utils": utils}):
        Pickler(data := io.BytesIO(), 2).dump(saved)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("model/data.pkl", data.getvalue())
        for index, storage in enumerate(storages):
            archive.writestr(f"model/data/{index}", storage)
    return path
