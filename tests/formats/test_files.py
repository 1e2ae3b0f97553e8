"""pdjax's own file."""

import json
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

import pdjax
from support.common import DATA
from support.probes import Noise

GOLDEN = DATA / "version_1.safetensors"


def rewritten(path, drop=None, **changes):
    with safetensors.safe_open(GOLDEN, "numpy") as file:
        description, arrays = json.loads(file.metadata()["pdjax"]), file.get_tensors()
    arrays.pop(drop, None)
    safetensors.numpy.save_file(arrays, path, {"pdjax": json.dumps(description | changes)})
    return path


def test_a_version_1_file_still_opens_whole():
    policy, reference = pdjax.load(GOLDEN), np.load(DATA / "sb3/ppo_normalized/reference.npz")
    np.testing.assert_allclose(policy.act(reference["obs"]), reference["action"], atol=1e-4)
    assert (policy.offers, policy.num_params, str(policy.task)) == (
        "gaussian",
        74,
        "Pendulum-v1(g=9.0)",
    )


@pytest.mark.parametrize(
    ("kind", "count", "expected"),
    [
        ("recurrent", 123, [[-0.23889, 0.49573], [0.09613, 0.18864], [-0.12208, -0.0616]]),
        ("pruned", 83, [[0.65864, 2.05592], [0.27078, 1.27339], [-0.51733, 0.86581]]),
        ("cnn", 89, [[0.5727, 0.54002, -0.68314], [0.67858, 0.38472, -1.02961]]),
    ],
)
def test_a_version_1_file_of_each_kind_gives_its_known_outputs(kind, count, expected):
    policy = pdjax.load(DATA / f"{kind}_version_1.safetensors")
    memory, predict = policy.initial_memory(), jax.jit(policy.forward_flat)
    for time, location in enumerate(expected):
        inputs = np.sin(np.arange(policy.observation_space.size, dtype=np.float32) + time)
        prediction, memory = predict(inputs, memory)
        np.testing.assert_allclose(prediction.location, location, atol=1e-4)
    assert policy.num_params == count


@pytest.mark.parametrize("path", sorted(DATA.glob("*version_*.safetensors")), ids=lambda x: x.stem)
def test_a_file_is_saved_again_in_the_oldest_version_that_holds_it(path, tmp_path):
    pdjax.save(pdjax.load(path), tmp_path / path.name)
    with safetensors.safe_open(tmp_path / path.name, "numpy") as file:
        assert json.loads(file.metadata()["pdjax"])["version"] == int(path.stem[-1])
        np.testing.assert_equal(file.get_tensors(), safetensors.numpy.load_file(path))


def test_saving_and_loading_changes_nothing(tmp_path):
    policy = pdjax.load(GOLDEN)
    pdjax.save(policy, tmp_path / "é x.safetensors")
    loaded = pdjax.load(tmp_path / "é x.safetensors")
    assert jax.tree.structure(loaded) == jax.tree.structure(policy)
    jax.tree.map(np.testing.assert_array_equal, loaded, policy)


def test_a_policy_that_would_not_load_does_not_replace_a_file(tmp_path):
    policy, path = pdjax.load(DATA / "version_1.safetensors"), tmp_path / "p.safetensors"
    pdjax.save(policy, path)
    earlier = path.read_bytes()
    broken = policy.replace(params=policy.params | {"layer_0": policy.params["layer_1"]})
    with pytest.raises(pdjax.InputError, match=r"Nothing was saved.*layer_0"):
        pdjax.save(broken, path)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [earlier]


def test_an_existing_file_survives_a_failed_save(tmp_path, monkeypatch):
    path, policy = tmp_path / "policy.safetensors", pdjax.load(GOLDEN)
    path.write_bytes(precious := (DATA / "pruned_version_1.safetensors").read_bytes())
    with pytest.raises(pdjax.InputError, match="NaN"):
        pdjax.save(jax.tree.map(lambda x: x * jnp.nan, policy), path)
    with pytest.raises(pdjax.InputError, match="wrapped function"):
        pdjax.save(pdjax.from_function(lambda obs: obs[:2], Noise()), path)

    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        pdjax.save(policy, path)
    assert path.read_bytes() == precious
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"version": 4}, "version 4.*up to 3.*Upgrade"),
        ({"version": "1"}, "version must be a whole number"),
        ({"drop": "params/layer_1/bias"}, "params/layer_1/bias"),
        ({"observation_space": {"type": "discrete", "count": 5, "start": 0}}, "shape"),
        ({"head": None}, "damaged"),
    ],
)
def test_a_file_that_contradicts_itself_is_refused(changes, message, tmp_path):
    with pytest.raises(pdjax.InputError, match=message):
        pdjax.load(rewritten(tmp_path / "policy.safetensors", **changes))


@pytest.mark.parametrize("source", [GOLDEN, DATA / "sb3/sac/model.zip"])
def test_every_truncation_is_refused(source, tmp_path):
    data, path = source.read_bytes(), tmp_path / source.name
    for length in np.random.default_rng(0).integers(9, len(data), 25):
        path.write_bytes(data[:length])
        with pytest.raises(pdjax.InputError, match="truncated"):
            pdjax.load(path)
