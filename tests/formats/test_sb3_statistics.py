"""Which VecNormalize file, if any, an agent is run with."""

import contextlib
import itertools
import shutil
from pathlib import Path

import numpy as np
import pytest

import pdjax
from pdjax.errors import naming_flags
from pdjax.policy.spaces import Box
from support.common import DATA, ZOO, needs_zoo
from support.sb3 import TEACHERS, needs_teachers, with_values

RUNS = DATA / "sb3_runs"


def folder_of(folder, **files):
    """Copies of the runs' files, under other names."""
    for source, name in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        stem = source.rpartition("_")[0]
        shutil.copy(RUNS / (stem + Path(name).suffix), folder / name)
    return folder


def statistics_of(path, **options):
    return Path(pdjax.load(path, **options).origin.normalizer_file).name


@pytest.mark.parametrize("kind", ["plain", "dict", "stacked"])
@pytest.mark.parametrize("name", ["a_vec_normalize.pkl", "vecnormalize.pkl", "env.pkl"])
def test_of_two_agents_with_one_file_only_its_owner_runs(kind, name, tmp_path):
    files = {f"{kind}_0_zip": "a.zip", f"{kind}_0_pkl": name, f"{kind}_1_zip": "b.zip"}
    folder, frames = folder_of(tmp_path, **files), 1 + (kind == "stacked")
    assert statistics_of(folder / "a.zip", frame_stack=frames) == name
    with pytest.raises(pdjax.InputError, match=f"{name} belongs to another agent"):
        pdjax.load(folder / "b.zip", frame_stack=frames)
    (folder / "a.zip").unlink()
    with pytest.raises(pdjax.InputError, match="unclear whether"):
        pdjax.load(folder / "b.zip", frame_stack=frames)


def test_what_a_file_holds_counts_for_more_than_its_name(tmp_path):
    swapped = {"plain_0_pkl": "b_vecnormalize.pkl", "plain_1_pkl": "a_vecnormalize.pkl"}
    folder_of(tmp_path, plain_0_zip="a.zip", plain_1_zip="b.zip", **swapped)
    assert statistics_of(tmp_path / "a.zip") == "b_vecnormalize.pkl"


def test_a_best_model_shares_the_statistics_of_its_own_run_only(tmp_path):
    folder_of(tmp_path, plain_0_halfway_zip="best_model.zip", plain_0_pkl="vecnormalize.pkl")
    assert statistics_of(tmp_path / "best_model.zip") == "vecnormalize.pkl"
    folder_of(tmp_path, plain_0_zip="final.zip", plain_1_halfway_zip="other.zip")
    assert statistics_of(tmp_path / "best_model.zip") == "vecnormalize.pkl"
    with pytest.raises(pdjax.InputError, match="belongs to another agent"):
        pdjax.load(tmp_path / "other.zip")
    (tmp_path / "final.zip").unlink()  # Now either could be the owner.
    with pytest.raises(pdjax.InputError, match="unclear whether"):
        pdjax.load(tmp_path / "best_model.zip")


def test_a_name_with_other_words_is_no_claim(tmp_path):
    folder_of(tmp_path, plain_0_halfway_zip="ppo_arm.zip", plain_1_pkl="a2c_arm_vecnormalize.pkl")
    with pytest.raises(pdjax.InputError, match="unclear whether"):
        pdjax.load(tmp_path / "ppo_arm.zip")
    folder_of(tmp_path, plain_0_pkl="vec_normalize_stats_ppo.pkl")
    assert statistics_of(tmp_path / "ppo_arm.zip") == "vec_normalize_stats_ppo.pkl"


def test_a_checkpoint_finds_its_own_statistics_among_others(tmp_path):
    own, later = "run_vecnormalize_100_steps.pkl", "run_vecnormalize_256_steps.pkl"
    folder_of(tmp_path, plain_0_halfway_zip="run_100_steps.zip", plain_0_zip="run_256_steps.zip")
    folder_of(tmp_path, plain_0_halfway_pkl=own, plain_0_pkl=later)
    assert statistics_of(tmp_path / "run_100_steps.zip") == own
    with pytest.raises(pdjax.InputError, match="unclear which"):
        pdjax.load(shutil.copy(tmp_path / "run_100_steps.zip", tmp_path / "best_model.zip"))
    (tmp_path / own).unlink()
    with pytest.raises(pdjax.InputError, match="unclear whether"):
        pdjax.load(tmp_path / "run_100_steps.zip")


def test_a_raw_agent_runs_beside_another_agents_statistics(tmp_path):
    folder_of(tmp_path, plain_0_zip="a.zip", plain_0_pkl="vecnormalize.pkl", sac_raw_zip="b.zip")
    assert pdjax.load(tmp_path / "b.zip").normalizer is None


@pytest.mark.parametrize("algorithm", ["dqn", "sac", "td3"])
def test_an_off_policy_agent_is_refused_alone_only_if_it_was_normalized(algorithm, tmp_path):
    folder_of(tmp_path, **{f"{algorithm}_{x}_zip": f"{x}.zip" for x in ("raw", "normalized")})
    assert pdjax.load(tmp_path / "raw.zip").normalizer is None
    with pytest.raises(pdjax.InputError, match="seems to have been trained with VecNormalize"):
        pdjax.load(tmp_path / "normalized.zip")
    assert pdjax.load(tmp_path / "normalized.zip", normalizer=False).normalizer is None


def test_inputs_of_unit_scale_that_follow_each_other_are_raw(tmp_path):
    last = {"_last_original_obs": np.float32([[0.7, -1.2]]), "_last_obs": np.float32([[0.72, -1]])}
    path = with_values(RUNS / "sac_normalized.zip", tmp_path / "a.zip", **last)
    assert pdjax.load(path).normalizer is None


def test_the_advice_is_in_the_words_of_the_interface(tmp_path):
    path = folder_of(tmp_path, plain_0_zip="a.zip") / "a.zip"
    with pytest.raises(pdjax.InputError, match="normalizer=False") as python:
        pdjax.load(path)
    with naming_flags(["normalizer"]), pytest.raises(pdjax.InputError) as command:
        pdjax.load(path)
    assert "--normalizer" not in str(python.value) and "normalizer=" not in str(command.value)
    assert "--normalizer none" in str(command.value)


def test_an_early_her_agent_reads_the_observation_and_then_the_goal(tmp_path):
    last = {"achieved_goal": np.zeros((1, 1)), "desired_goal": np.zeros((1, 1))}
    last["observation"] = np.zeros((1, 2))
    values = {"goal_selection_strategy": "future", "_last_obs": last, "_last_original_obs": last}
    policy = pdjax.load(with_values(DATA / "sb3/td3/model.zip", tmp_path / "a.zip", **values))
    obs, action = map(np.load(DATA / "sb3/td3/reference.npz").get, ("obs", "action"))
    parts = {"observation": obs[:, :2], "desired_goal": obs[:, 2:], "achieved_goal": obs[:, :1]}
    np.testing.assert_allclose(policy.act(parts), action, atol=1e-4)


@needs_zoo
def test_the_zoos_two_cheetahs_do_not_share_statistics(tmp_path):
    for name in ("ppo", "a2c"):
        run = ZOO / name / "HalfCheetah-v3_1"
        shutil.copy(run / "HalfCheetah-v3.zip", tmp_path / f"{name}_cheetah.zip")
    shutil.copy(run / "HalfCheetah-v3/vecnormalize.pkl", tmp_path / "a2c_cheetah_vec_normalize.pkl")
    assert statistics_of(tmp_path / "a2c_cheetah.zip") == "a2c_cheetah_vec_normalize.pkl"
    with pytest.raises(pdjax.InputError, match="belongs to another agent"):
        pdjax.load(tmp_path / "ppo_cheetah.zip")


@needs_zoo
@pytest.mark.parametrize(("agent", "other"), list(itertools.permutations(["a2c", "ars", "ppo"], 2)))
def test_a_plain_name_does_not_give_an_agent_another_runs_statistics(agent, other, tmp_path):
    shutil.copy(ZOO / agent / "HalfCheetah-v3_1/HalfCheetah-v3.zip", tmp_path / "model.zip")
    for owner in (agent, other):
        shutil.copy(ZOO / owner / "HalfCheetah-v3_1/HalfCheetah-v3/vecnormalize.pkl", tmp_path)
        with pytest.raises(pdjax.InputError) if owner == other else contextlib.nullcontext():
            assert statistics_of(tmp_path / "model.zip") == "vecnormalize.pkl"


@needs_zoo
def test_frozen_statistics_must_suit_the_runs_length_too(tmp_path):
    shutil.copy(ZOO / "ars/Pendulum-v1_1/Pendulum-v1.zip", tmp_path / "model.zip")
    shutil.copy(ZOO / "a2c/Pendulum-v1_1/Pendulum-v1/vecnormalize.pkl", tmp_path)
    with pytest.raises(pdjax.InputError, match="unclear whether"):
        pdjax.load(tmp_path / "model.zip")


def test_the_zoos_task_arguments_may_be_python_source_that_is_never_run(tmp_path):
    model = shutil.copy(DATA / "sb3/td3/model.zip", tmp_path)
    (tmp_path / "args.yml").write_text("env: Pendulum-v1")
    (tmp_path / "config.yml").write_text("env_kwargs: dict(g=2.0)")
    assert pdjax.load(model).task.kwargs == {"g": 2.0}
    (tmp_path / "config.yml").write_text("env_kwargs: dict(g=print(2))")
    with pytest.raises(pdjax.InputError, match="would have to be run"):
        pdjax.load(model)


@needs_teachers
def test_a_trained_agent_that_lost_its_statistics_is_refused():
    with pytest.raises(pdjax.InputError, match="trained with VecNormalize"):
        pdjax.load(TEACHERS / "sac_lost_normaliser.zip")


@needs_teachers
def test_the_zoos_early_her_agent_moves_towards_its_goal():
    policy = pdjax.load(TEACHERS / "her_fetch_reach")
    assert policy.observation_space["observation"] == Box((10,))
    gripper, ways = np.array([1.34, 0.75, 0.53]), np.vstack([np.eye(3), -np.eye(3)])
    obs = {
        "observation": np.tile([*gripper, *[0] * 7], (6, 1)),
        "desired_goal": gripper + ways / 10,
    }
    assert np.all((policy.act(obs)[:, :3] * ways).sum(1) > 0.7)
