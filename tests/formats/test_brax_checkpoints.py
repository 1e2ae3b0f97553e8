"""Checkpoints that brax's own code writes, against brax's own inference function."""

import functools
import json
import shutil

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from brax.training.acme import running_statistics, specs
from brax.training.agents.ppo import checkpoint as ppo_checkpoint, networks as ppo_networks
from brax.training.agents.sac import checkpoint as sac_checkpoint, networks as sac_networks

import pdjax
from pdjax.formats import brax as brax_checkpoint
from pdjax.jobs.pairing import env_for
from pdjax.policy.spaces import Box, Group
from support.any_spaces import Showing
from support.hub import serve_as_hub

pytestmark = pytest.mark.usefixtures("loose_broadcasting")
KEY = jax.random.key(0)
AGENTS = {
    "ppo": (ppo_checkpoint, ppo_networks, ppo_networks.make_ppo_networks),
    "sac": (sac_checkpoint, sac_networks, sac_networks.make_sac_networks),
}


def write(folder, agent="ppo", normalize=True, sizes=4, step=100, **options):
    """Save a random agent as its trainer would; give observations and brax's policy factory."""
    checkpoint, module, factory = AGENTS[agent]
    factory, rng = functools.partial(factory, **options), np.random.default_rng(step)
    obs = jax.tree.map(lambda n: jnp.asarray(rng.normal(2, 3, (64, n)), "f4"), sizes)
    shapes = jax.tree.map(lambda n: specs.Array((n,), jnp.dtype("f4")), sizes)
    statistics = running_statistics.update(running_statistics.init_state(shapes), obs)
    preprocess = running_statistics.normalize if normalize else lambda x, _: x
    networks = factory(sizes, 1, preprocess_observations_fn=preprocess)
    actor = jax.tree.map(
        lambda x: jnp.asarray(rng.normal(0, max(x.shape[0], 4) ** -0.5, x.shape), "f4"),
        jax.eval_shape(networks.policy_network.init, KEY),
    )
    params = (statistics, actor, {"value": jnp.ones(3)}) if agent == "ppo" else (statistics, actor)
    config = checkpoint.network_config(shapes if agent == "ppo" else sizes, 1, normalize, factory)
    checkpoint.save(folder, step, params, config)
    return obs, functools.partial(module.make_inference_fn(networks), params)


NORMAL = {"distribution_type": "normal"}


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"normalize": False, "activation": nn.gelu},
        {"policy_hidden_layer_sizes": (64,) * 11, "activation": nn.selu},
        {
            "sizes": {"privileged": 7, "joints": 4},
            "policy_obs_key": "joints",
            "value_obs_key": "joints",
        },
        NORMAL | {"mean_clip_scale": 5.0, "activation": nn.elu},
        NORMAL | {"noise_std_type": "log"},
        NORMAL | {"noise_std_type": "log", "state_dependent_std": True},
        {"agent": "sac"},
        {"agent": "sac", "policy_network_layer_norm": True, "hidden_layer_sizes": (32,) * 2},
    ],
)
@jax.default_matmul_precision("highest")  # For brax, on an accelerator.
def test_a_checkpoint_acts_and_samples_as_in_brax(options, tmp_path):
    obs, make_policy = write(tmp_path / "run", **options)
    pdjax.save(pdjax.load(tmp_path / "run"), tmp_path / "again.safetensors")
    policy = pdjax.load(tmp_path / "again.safetensors")
    expected = jax.jit(make_policy(deterministic=True))(obs, KEY)[0]
    assert expected.std() > 0.003
    np.testing.assert_allclose(policy.act(obs), expected, atol=2e-5)
    sampled = jax.jit(make_policy())(obs, KEY)[0]
    if "noise_std_type" in options or "distribution_type" not in options:
        np.testing.assert_allclose(policy.act(obs, key=KEY), sampled, atol=1e-4)
    else:  # A raw std may have either sign.
        spreads = (np.abs(x - expected) for x in (policy.act(obs, key=KEY), sampled))
        np.testing.assert_allclose(*spreads, atol=1e-4)


@jax.default_matmul_precision("highest")
def test_the_last_finished_step_is_read_and_any_other_can_be_named(tmp_path):
    runs = {step: write(tmp_path, step=step) for step in (90, 1000)}
    shutil.copytree(tmp_path / "000000000090", tmp_path / "000000002000")
    (tmp_path / "000000002000/ppo_network_config.json").unlink()
    for path, (obs, make_policy) in [(tmp_path, runs[1000]), (tmp_path / "000000000090", runs[90])]:
        expected = make_policy(deterministic=True)(obs, KEY)[0]
        np.testing.assert_allclose(pdjax.load(path).act(obs), expected, atol=1e-5)
    with pytest.raises(pdjax.InputError, match="normaliser are unknown"):
        pdjax.load(tmp_path / "000000002000")


@pytest.mark.parametrize("agent", AGENTS)
@jax.default_matmul_precision("highest")
def test_settings_from_before_brax_named_the_activation_mean_its_default(agent, tmp_path):
    obs, make_policy = write(tmp_path, agent)
    (file,) = tmp_path.glob("*/*_config.json")
    settings = json.loads(file.read_text())
    del settings["network_factory_kwargs"]["activation"]
    file.write_text(json.dumps(settings))
    expected = make_policy(deterministic=True)(obs, KEY)[0]
    np.testing.assert_allclose(pdjax.load(tmp_path).act(obs), expected, atol=1e-5)
    file.write_text(json.dumps(settings | {"network_factory_kwargs": {}}))
    with pytest.raises(pdjax.InputError, match="factory of your own"):
        pdjax.load(tmp_path)


def test_a_checkpoint_loads_from_the_hubs_cache(tmp_path, monkeypatch):
    write(tmp_path / "repo/checkpoints")
    serve_as_hub(monkeypatch, tmp_path / "repo", tmp_path / "cache")
    local = pdjax.load(tmp_path / "repo")
    for address in ("hf://owner/repo/checkpoints", "hf://owner/repo"):
        jax.tree.map(np.testing.assert_array_equal, pdjax.load(address), local)


def test_a_checkpoint_fits_a_task_that_shows_more_than_it_reads(tmp_path):
    write(tmp_path, sizes={"state": 4, "privileged": 7}, **NORMAL, state_dependent_std=True)
    policy, actions = pdjax.load(tmp_path), Box.between(-1, 1, (1,))
    shown = Group.of({"state": Box((4,)), "privileged": Box((7,))})
    assert env_for([policy], Showing(shown, actions)).observation_space == shown
    assert policy.offers == "deterministic"
    with pytest.raises(pdjax.InputError, match="reads"):
        env_for([policy], Showing(Group.of({"state": Box((5,))}), actions))


def test_damage_and_foreign_networks_are_named(tmp_path, monkeypatch):
    write(tmp_path)
    step = tmp_path / "000000000100"
    file = step / "ppo_network_config.json"
    settings = json.loads(file.read_text())
    for change, message in [
        ({"network_factory_kwargs": {"activation": "glu"}}, "activation is glu"),
        ({"action_size": 3}, "do not fit"),
    ]:
        file.write_text(json.dumps(settings | change))
        with pytest.raises(pdjax.InputError, match=message):
            pdjax.load(tmp_path)
    with pytest.raises(pdjax.InputError, match="not a plain MLP"):
        brax_checkpoint._network({"CNN_0": {}, "MLP_0": {}}, {})
    with monkeypatch.context() as patch:
        patch.setattr(brax_checkpoint, "_MAX_ARRAY_BYTES", 1000)
        with pytest.raises(pdjax.InputError, match="over the limit"):
            pdjax.load(tmp_path)
    for path in step.rglob("d/*"):
        path.write_bytes(path.read_bytes()[:10])
    with pytest.raises(pdjax.InputError, match="truncated or damaged"):
        pdjax.load(tmp_path)
