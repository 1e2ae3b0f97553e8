"""`export`: its check of itself, int8, refusals and the command."""

import json
import shutil

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
import pytest

import pdjax
from pdjax import MLP
from pdjax.cli import main
from pdjax.formats.export import c_functions, int8, onnx_writer
from pdjax.formats.export.int8_rounding import quantize
from pdjax.jobs import export_check, export_tuning
from pdjax.policy.heads import Head
from pdjax.policy.networks import FeedForward
from pdjax.policy.spaces import Box, Discrete, Group
from pdjax.runtime.compiler import Compiler
from pdjax.runtime.context import Runtime
from pdjax.runtime.progress import Progress
from support.common import DATA
from support.exportables import c_actions, onnx_actions, random_policy
from support.probes import Noise

SMALL = MLP((8,), 2, "tanh")


def linear(kernel, head=None):
    kernel = np.float32(kernel)
    policy = random_policy(MLP((), kernel.shape[1]), Box((len(kernel),)), head)
    return policy.replace(params={"layer_0": {"kernel": kernel, "bias": 0 * kernel[0]}})


@pytest.mark.parametrize("name", ["sac_normalized", "qrdqn", "a2c_discrete_obs"])
def test_an_agents_exports_act_as_it_does_in_sb3(name, tmp_path):
    reference = np.load(DATA / "sb3" / name / "reference.npz")
    obs, wanted = reference["obs"], reference["action"]
    model, c = (pdjax.export(DATA / "sb3" / name, tmp_path / out) for out in ("a.onnx", "a.c"))
    np.testing.assert_allclose(onnx_actions(model.files[0], obs), wanted, atol=1e-4)
    actions = c_actions(c.files[0], obs.reshape(len(obs), -1), wanted[0].size)
    np.testing.assert_allclose(actions.reshape(wanted.shape), wanted, atol=1e-4)
    imported = pdjax.load(model.files[0])
    np.testing.assert_allclose(imported.act(obs), wanted, atol=1e-4)
    again = pdjax.export(imported, tmp_path / "again.onnx")
    np.testing.assert_allclose(onnx_actions(again.files[0], obs), wanted, atol=1e-4)
    for result in (model, c):
        assert result.max_action_error < 1e-5
        assert result.share_differing == (None if name == "sac_normalized" else 0)
        assert result.file_bytes == sum(path.stat().st_size for path in result.files)


def test_the_check_draws_observations_around_the_normaliser():
    seen = Group.of({"a": Discrete(3, 4), "b": Box((2, 1))})
    policy = random_policy(SMALL, seen, normalized=True)
    obs = export_check.observations(policy, None, 0, Compiler()).obs
    assert set(obs["a"].tolist()) == {4, 5, 6}
    np.testing.assert_allclose(obs["b"].mean(0).ravel(), policy.normalizer.mean[3:], atol=0.15)
    np.testing.assert_allclose(obs["b"].std(0).ravel(), 1 / policy.normalizer.scale[3:], rtol=0.1)


def test_a_choice_may_differ_only_at_a_tie():
    policy, obs = linear([[1, 1, 0.99]], Head(Discrete(3, 7), "logits")), np.ones((1, 1))
    agreed = [export_check.agrees(policy, (obs, ()), np.array([[n]]), 1e-6) for n in (7, 8, 9, 10)]
    assert agreed == [True, True, False, False]


@pytest.mark.parametrize("out", ["p.c", "p.onnx"])
def test_a_wrong_export_is_an_error_and_replaces_nothing(out, tmp_path, monkeypatch):
    pdjax.export(linear([[1.0]]), tmp_path / out)
    earlier = {path: path.read_bytes() for path in tmp_path.iterdir()}
    monkeypatch.setitem(c_functions._EXPRESSIONS, "tanh", "1.001f * squash(x)")
    monkeypatch.setitem(onnx_writer._ACTIVATIONS, "tanh", lambda g, x: g("Softsign", x))
    with pytest.raises(pdjax.InputError, match="more than rounding"):
        pdjax.export(random_policy(SMALL, Box((3,))), tmp_path / out)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == earlier


def test_c_that_does_not_compile_is_an_error(tmp_path, monkeypatch):
    monkeypatch.setitem(c_functions._EXPRESSIONS, "tanh", "nonsense")
    with pytest.raises(pdjax.InputError, match=r"(?s)failed its check.*nonsense"):
        pdjax.export(random_policy(SMALL, Box((3,))), tmp_path / "p.c")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("compiler", ["no-such-compiler", "gcc -c"])
def test_without_a_usable_compiler_the_c_is_said_to_be_unchecked(compiler, tmp_path, monkeypatch):
    monkeypatch.setenv("CC", compiler)
    result = pdjax.export(random_policy(SMALL, Box((3,))), tmp_path / "p.c")
    assert (result.checked_with, result.max_action_error) == (None, None)
    assert "NOT CHECKED" in str(result)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["p.c", "p.h"]


def test_what_cannot_be_exported_is_named_before_any_file_is_written(tmp_path):
    sound = linear([[1.0]])
    (tmp_path / "blocked.h").mkdir()
    for policy, out, cause in [
        (pdjax.from_function(lambda obs: obs[:2], Noise()), "p.c", "a wrapped function"),
        (sound.replace(network=FeedForward(nn.Dense(1))), "p.onnx", "Flax module Dense"),
        (linear([[np.nan]]), "p.c", "holds NaN"),
        (sound, "p.h", r"\.onnx or \.c"),
        (sound, "missing/p.c", "folder that exists"),
        (sound, "blocked.c", "blocked.h: it is a folder"),
    ]:
        with pytest.raises(pdjax.InputError, match=cause):
            pdjax.export(policy, tmp_path / out)
    assert [path.name for path in tmp_path.iterdir()] == ["blocked.h"]


@pytest.mark.parametrize(("source", "out"), [("p.onnx", "p.onnx"), ("p.h", "p.c")])
def test_the_input_is_never_overwritten(source, out, tmp_path, capfd):
    shutil.copy(DATA / "version_1.safetensors", tmp_path / source)
    with pytest.raises(pdjax.InputError, match="overwrite the input"):
        pdjax.export(tmp_path / source, tmp_path / out)
    assert main(["export", str(tmp_path / source), str(tmp_path / out)]) == 2
    assert "overwrite the input" in capfd.readouterr().err
    assert (tmp_path / source).read_bytes() == (DATA / "version_1.safetensors").read_bytes()


def test_only_pdjaxs_own_header_is_replaced(tmp_path):
    for _ in range(2):
        pdjax.export(linear([[1.0]]), tmp_path / "robot.c")
    (tmp_path / "robot.h").write_text("int precious;")
    with pytest.raises(pdjax.InputError, match="would be lost"):
        pdjax.export(linear([[2.0]]), tmp_path / "robot.c")
    assert (tmp_path / "robot.h").read_text() == "int precious;"


def test_each_output_has_its_own_scale():
    kernel = np.float32([[127, 0, -0.254], [-50.4, 0, 0.1]])
    scales = int8.Scales.of_outputs(kernel)
    np.testing.assert_array_equal(scales.whole(kernel), [[127, 0, -127], [-50, 0, 50]])
    np.testing.assert_allclose(scales.outputs[[0, 2]], [1, 0.002], rtol=1e-6)


def test_inputs_of_unlike_sizes_all_keep_their_precision():
    rng, sizes = np.random.default_rng(0), np.float32([1e-3, 1, 1, 1e3, 1])
    kernel = rng.uniform(0.5, 1, (5, 6)) / sizes[:, None]
    kernel[4], kernel[:, 5] = 0, 0
    rounded, _ = quantize(linear(kernel), rng.standard_normal((64, 5), np.float32), False)
    np.testing.assert_allclose(rounded.params["layer_0"]["kernel"], kernel, rtol=0.005)


def test_rounding_errors_are_made_up_for_and_pruned_weights_stay_zero():
    rng = np.random.default_rng(0)
    policy = random_policy(MLP((12, 12), 2), Box((20,)), density=0.6)
    obs, unseen = np.float32(1 + rng.standard_normal((2, 1000, 3)) @ rng.standard_normal((3, 20)))
    (careful, grid), (plain, _) = (quantize(policy, obs, realistic) for realistic in (True, False))
    errors = [np.abs(each.act(unseen) - policy.act(unseen)).mean() for each in (careful, plain)]
    assert errors[0] < errors[1] / 3
    for name, scales in grid.items():
        kernel = np.asarray(careful.params[name]["kernel"])
        assert not kernel[policy.params[name]["kernel"] == 0].any()
        np.testing.assert_allclose(scales.nearest(kernel), kernel, rtol=1e-6)


def test_fine_tuning_wins_back_what_rounding_lost(monkeypatch):
    monkeypatch.setattr(export_tuning, "_ROUNDS", 6)
    policy = linear([[1], [0], [0.5]], Head(Box.between(-10, 10, (1,))))
    policy = policy.replace(network=FeedForward(MLP((), 1, pruned=True)))
    env = Noise(policy.action_space, lambda obs, a: -jnp.tanh(5 * abs(a[0] - obs[0] - obs[2] / 2)))
    damaged = policy.replace(params=linear([[0.96], [0], [0.54]]).params)
    grid = {"layer_0": int8.Scales(np.ones(3, np.float32), np.float32([0.02]))}
    tuned, note = export_tuning.recover(damaged, grid, policy, env, 0, Runtime(), Progress(False))
    assert "won back" in note
    np.testing.assert_allclose(tuned.params["layer_0"]["kernel"], [[1], [0], [0.5]], rtol=1e-6)

    monkeypatch.setattr(export_tuning, "fine_tune", lambda *_: damaged)
    close = policy.replace(params=linear([[0.98], [0], [0.5]]).params)
    kept, note = export_tuning.recover(close, grid, policy, env, 0, Runtime(), Progress(False))
    assert kept is close
    assert "did no better" in note


def test_the_command_reports_int8s_return_only_when_given_a_task(tmp_path, capfd):
    out = str(tmp_path / "demo.c")
    assert main(["export", "demo", out, "--int8", "--env", "Pendulum-v1", "--json"]) == 0
    report = json.loads(capfd.readouterr().out)
    assert report["comparison"]["kept"] == pytest.approx(1, abs=0.02)
    assert report["files"] == [out, str(tmp_path / "demo.h")]
    assert 0 < report["max_action_error"] < 0.3
    assert 1 < report["weight_bytes"] / pdjax.demo_teacher().num_params < 1.2
    assert main(["export", "demo", str(tmp_path / "demo.onnx"), "--int8"]) == 0
    assert "return was not measured" in capfd.readouterr().out
    assert main(["export", "demo", out, "--engine", "gymnax"]) == 2
