"""Collecting, storing and reading datasets, and distilling from them."""

import json
import math
import warnings

import gymnasium as gym
import jax
import jax.numpy as jnp
import minari
import numpy as np
import pytest

import pdjax
from pdjax.cli import main
from pdjax.evaluation.held_out import split
from pdjax.evaluation.share_kept import share_of_recorded
from pdjax.policy.spaces import Box, Discrete
from support.common import DATA, QUICK
from support.probes import Corridor, Noise, Poisoned

ENV = Noise(reward=lambda obs, action: -jnp.square(action - obs[:2]).sum(), steps=7)
TEACHER = pdjax.from_function(lambda obs: obs[:2], ENV)


@pytest.fixture(scope="module")
def clean():
    return pdjax.collect(TEACHER, ENV, samples=3000)


def saved_arrays(dataset, path):
    pdjax.save_dataset(dataset, path)
    return dict(np.load(path))


def assert_same(dataset, other):
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(a, b, strict=True), dataset, other)


def test_collected_steps_chain_into_whole_episodes(clean):
    assert len(clean) == 3000 and clean.teacher_actions is None
    np.testing.assert_array_equal(clean.actions, clean.observations[:, :2])
    chained = (clean.next_observations[:-1] == clean.observations[1:]).all(1)
    np.testing.assert_array_equal(chained, ~clean.truncations[:-1])
    returns, lengths = clean.episodes()
    assert lengths.tolist() == [7] * 428 and not returns.any()
    assert len(np.unique(clean.observations[:, 0])) > 2990


def test_noise_moves_the_actions_and_not_the_labels():
    noisy = pdjax.collect(TEACHER, ENV, samples=3000, noise=0.1)
    np.testing.assert_array_equal(noisy.teacher_actions, noisy.observations[:, :2])
    assert (noisy.actions - noisy.teacher_actions).std() == pytest.approx(1, abs=0.05)


def test_faulty_steps_are_left_out_and_end_their_episodes():
    env = Poisoned(Discrete(4))
    data = pdjax.collect(pdjax.from_function(lambda obs: 1, env), env, samples=4000, noise=0.4)
    assert np.mean(data.actions != 1) == pytest.approx(0.3, abs=0.03)
    chained = (data.next_observations[:-1] == data.observations[1:]).all(1)
    np.testing.assert_array_equal(chained, ~data.truncations[:-1])


def test_dict_observations_survive_a_file_and_teach_several_choices(tmp_path):
    env = pdjax.make_env(lambda: gym.wrappers.TimeLimit(Corridor(), 9))
    teacher = pdjax.from_function(lambda obs: jnp.stack([obs["door"] % 2, obs["door"] - 1]), env)
    data = pdjax.collect(teacher, env, samples=300)
    assert data.episodes()[0].tolist() == [3] * 100 and data.terminations.sum() == 100
    pdjax.save_dataset(data, tmp_path / "é x.npz")
    assert_same(pdjax.load_dataset(tmp_path / "é x.npz"), data)
    result = pdjax.distill(tmp_path / "é x.npz", progress=False, **QUICK)
    assert result.action_error == 0 and "0.00% of choices" in str(result)


def test_a_version_1_dataset_still_opens_whole():
    data = pdjax.load_dataset(DATA / "dataset_version_1.npz")
    assert (len(data), len(data.fields), str(data.task)) == (20, 7, "Pendulum-v1")
    assert data.action_space == Box.between(-2, 2, (1,))
    np.testing.assert_array_equal(data.next_observations[:-1], data.observations[1:])


def test_float64_other_order_other_names_and_extra_arrays_read_like_a_clean_file(clean, tmp_path):
    path = tmp_path / "data.npz"
    arrays = saved_arrays(clean, path)
    wide = {k: x if k == "pdjax" else x.astype("f8") for k, x in reversed(arrays.items())}
    np.savez_compressed(path, **wide)
    assert_same(pdjax.load_dataset(path), clean)
    d4rl = {"terminals": wide["terminations"], "timeouts": wide["truncations"]}
    d4rl |= {name: wide[name] for name in ("observations", "actions", "next_observations")}
    np.savez(path, **d4rl, rewards=wide["rewards"][:, None], infos=np.array([{}], object))
    assert_same(pdjax.load_dataset(path).for_task(ENV), clean)


@pytest.mark.parametrize(
    "name", ["observations", "actions", "rewards", "next_observations", "terminations"]
)
def test_a_bad_field_is_named(name, clean, tmp_path):
    path = tmp_path / "data.npz"
    arrays = saved_arrays(clean, path)
    poisoned = arrays[name].astype("f8")
    poisoned[1234] = np.nan
    for values, message in [
        (None, f"{name} is missing"),
        (poisoned, f"{name} holds NaN or infinity in row 1,234"),
        (np.full(poisoned.shape, 1e300), f"{name} holds NaN or infinity"),
        (arrays[name][:-1], f"{name} has 2,999"),
        (arrays[name].astype(object), f"{name} is not a plain array"),
        (np.zeros((3000, 5)), f"{name} has rows of shape"),
    ]:
        np.savez(path, **{k: x for k, x in (arrays | {name: values}).items() if x is not None})
        with pytest.raises(pdjax.InputError, match=message):
            pdjax.load_dataset(path)


def test_damaged_newer_and_oversized_files_are_refused(clean, tmp_path, monkeypatch):
    path = tmp_path / "data.npz"
    arrays = saved_arrays(clean, path)
    path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(pdjax.InputError, match="truncated"):
        pdjax.load_dataset(path)
    np.savez(path, **arrays | {"pdjax": json.dumps({"version": 2})})
    with pytest.raises(pdjax.InputError, match="Upgrade"):
        pdjax.load_dataset(path)
    monkeypatch.setattr("pdjax.formats.datasets.files.MAX_BYTES", 1000)
    with pytest.raises(pdjax.InputError, match="over the limit"):
        pdjax.load_dataset(path)


@pytest.mark.parametrize("data_format", ["hdf5", "arrow"])
def test_a_minari_dataset_reads_as_it_was_played(data_format, tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    env, steps = minari.DataCollector(gym.make("CartPole-v1"), data_format=data_format), []
    for seed in range(3):
        (obs, _), done = env.reset(seed=seed), False
        while not done:
            before, action = obs, len(steps) % 3 % 2
            obs, _, done, _, _ = env.step(action)
            steps.append((before, action, obs, done))
    with warnings.catch_warnings(action="ignore"):  # It asks for an author and a description.
        made = env.create_dataset("tests/cart-v0")
    for source in (made, "minari:tests/cart-v0", tmp_path / "tests/cart-v0"):
        data = pdjax.load_dataset(source)
        fields = data.observations, data.actions, data.next_observations, data.terminations
        for found, played in zip(fields, zip(*steps, strict=True), strict=True):
            np.testing.assert_array_equal(found, played)
        assert (data.action_space, str(data.task)) == (Discrete(2), "CartPole-v1")

    with pytest.raises(pdjax.InputError, match="minari download tests/other-v0"):
        pdjax.load_dataset("minari:tests/other-v0")
    metadata = tmp_path / "tests/cart-v0/data/metadata.json"
    described = json.loads(metadata.read_text())
    metadata.write_text(json.dumps({k: x for k, x in described.items() if k != "action_space"}))
    with pytest.raises(pdjax.InputError, match="would run the code"):
        pdjax.load_dataset("minari:tests/cart-v0")


@pytest.mark.parametrize("count", [20, 39, 199, 1000, 12_345])
def test_held_out_steps_are_apart_from_training_and_from_each_other(count):
    parts = split(pdjax.Dataset(np.arange(count), np.zeros(count)))
    assert sorted(np.concatenate([part.observations for part in parts])) == list(range(count))
    assert min(map(len, parts)) >= 1 and len(parts.training) >= 0.89 * count


def test_without_an_environment_the_report_gives_the_error_and_no_return(clean, tmp_path):
    labels = clean.actions + 0.3 * np.random.default_rng(0).normal(size=clean.actions.shape)
    result = pdjax.distill(pdjax.Dataset(clean.observations, labels), progress=False, **QUICK)
    assert result.action_error == pytest.approx(0.3, abs=0.04)
    assert math.isnan(result.kept) and "Return was not measured" in str(result)
    assert json.loads(json.dumps(result.to_dict(), allow_nan=False))["student"]["mean"] is None
    assert result.plot(tmp_path / "curve.png").axes[0].get_ylabel() == "action error"


def test_with_an_environment_only_a_noise_free_dataset_stands_for_its_teacher(clean):
    result = pdjax.distill(clean, ENV, progress=False, **QUICK)
    assert result.kept > 0.999 and len(result.teacher.returns) == 428
    noisy = pdjax.collect(TEACHER, ENV, samples=3000, noise=0.3)
    result = pdjax.distill(noisy, ENV, progress=False, **QUICK)
    assert math.isnan(result.kept) and result.student.mean > -0.1
    assert pdjax.distill(TEACHER, ENV, dataset=noisy, progress=False, **QUICK).kept > 0.999
    with pytest.raises(pdjax.InputError, match=r"does not fit.*observations has rows"):
        pdjax.distill(clean, Noise(size=4))
    with pytest.raises(pdjax.InputError, match="live teacher"):
        pdjax.distill(clean, method="dagger")


def test_a_share_of_recorded_episodes_has_the_width_that_their_count_gives():
    def share(pairs):
        recorded = 10 + np.tile([-1.0, 1.0], pairs)
        kept, (low, high), *_ = share_of_recorded(np.full(10_000, 5.0), recorded, np.zeros(10_000))
        return low, kept, high

    low, kept, high = share(8)  # So few also leave room for a fall that none of them shows.
    assert low < 5 / 10.5 and kept == 0.5 and high > 5 / 9.5
    assert share(800) == pytest.approx((5 / 10.05, 0.5, 5 / 9.95), abs=0.001)


def test_the_commands_collect_and_distil(tmp_path, capsys, loose_broadcasting):
    data, options = str(tmp_path / "data.npz"), json.dumps(QUICK)
    assert main(["collect", "demo", "--out", data, "--samples", "4000", "--noise", "0.2"]) == 0
    assert "4,000 steps" in capsys.readouterr().out
    assert main(["distill", "--dataset", data, "--options", options, "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["kept"] is None and 0 < report["action_error"] < 0.6
    assert main(["distill", "--dataset", data, "--out", data]) == 2
    assert main(["distill"]) == 2
    assert len(pdjax.load_dataset(data)) == 4000
