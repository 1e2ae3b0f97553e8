"""Importing Stable-Baselines3 agents, against SB3's own answers."""

import base64
import collections
import json
import os
import pickle
import shutil
import zipfile

import huggingface_hub
import jax
import numpy as np
import pytest

import pdjax
from pdjax.formats.torch import pickles
from pdjax.jobs.pairing import env_for
from support.common import DATA, ZOO, ZOO_INDEX, needs_zoo
from support.sb3 import repacked, with_values

AGENTS = DATA / "sb3"
NORMALIZED = AGENTS / "ppo_normalized"
each_zoo_agent = pytest.mark.parametrize("row", ZOO_INDEX, ids=lambda row: row["path"])


def assert_acts_like_sb3(policy, folder):
    reference = np.load(folder / "reference.npz")
    np.testing.assert_allclose(policy.act(reference["obs"]), reference["action"], atol=1e-4, rtol=0)
    if "std" in reference:
        std = np.exp(policy.forward(reference["obs"])[0].log_std)
        np.testing.assert_allclose(std, reference["std"], rtol=1e-4)


def zoo_folder(root, config="[normalize, true]", env="Pendulum-v0", kwargs="null"):
    """The RL Zoo's layout around the normalised agent."""
    settings = root / f"{env}_1" / env
    settings.mkdir(parents=True)
    tag = "!!python/object/apply:collections.OrderedDict\n"
    (settings / "config.yml").write_text(f"{tag}- [{config}]\n")
    (settings / "args.yml").write_text(f"{tag}- [[env, '{env}'], [env_kwargs, {kwargs}]]\n")
    shutil.copy(NORMALIZED / "vecnormalize.pkl", settings)
    shutil.copy(NORMALIZED / "model.zip", f"{settings}.zip")
    return settings


@pytest.mark.parametrize("name", sorted({p.name for p in AGENTS.iterdir()} - {"ppo_recurrent"}))
def test_todays_agents_act_as_in_sb3_also_once_saved(name, tmp_path):
    policy = pdjax.load(AGENTS / name / "model.zip")
    assert_acts_like_sb3(policy, AGENTS / name)
    pdjax.save(policy, tmp_path / "policy.safetensors")
    loaded = pdjax.load(tmp_path / "policy.safetensors")
    assert loaded.head == policy.head
    assert_acts_like_sb3(loaded, AGENTS / name)


@needs_zoo
@each_zoo_agent
def test_zoo_agents_act_as_in_sb3_and_know_their_task(row, tmp_path):
    path = ZOO / row["path"]
    policy = pdjax.load(path)
    assert_acts_like_sb3(policy, path.parent)
    assert policy.num_params == int(row["actor_params"])
    assert policy.task.id == row["gymnasium_id"]
    assert policy.task.kwargs == json.loads(row["gymnasium_kwargs"])
    assert "".join(policy.task.wrappers) == row["wrappers"].rpartition(".")[2]

    alone = shutil.copy(path, tmp_path)
    if row["normalized"] == "True":
        with pytest.raises(pdjax.InputError, match="VecNormalize"):
            pdjax.load(alone)
    else:
        assert_acts_like_sb3(pdjax.load(alone), path.parent)


@needs_zoo
@pytest.mark.parametrize("agent", ["sac/HalfCheetah", "ppo/Hopper", "ars/Ant", "ppo/LunarLander"])
def test_zoo_agents_earn_what_they_earn_in_gymnasium(agent):
    (row,) = (row for row in ZOO_INDEX if row["path"].startswith(agent))
    result = pdjax.evaluate(ZOO / row["path"], episodes=10)
    assert result.mean == pytest.approx(
        float(row["return_mean"]), abs=1.5 * float(row["return_std"])
    )


@pytest.mark.parametrize("name", ["ppo_normalized", "sac_normalized"])
def test_an_agent_without_its_normalizer_is_refused(name, tmp_path):
    alone = shutil.copy(AGENTS / name / "model.zip", tmp_path)
    with pytest.raises(pdjax.InputError, match=r"VecNormalize.*normalizer=FILE"):
        pdjax.load(alone)
    given = pdjax.load(alone, normalizer=AGENTS / name / "vecnormalize.pkl")
    assert_acts_like_sb3(given, AGENTS / name)
    assert pdjax.load(alone, normalizer=False).normalizer is None


@pytest.mark.parametrize(
    ("seen", "refused"),
    [([0.8, -0.6, 3.0], False), ([0.3, 0.4, 1.0], True), ([0.8, 0.6, 9.0], True)],
)
def test_an_off_policy_agents_last_observation_betrays_normalizing(seen, refused, tmp_path):
    last = {"_last_original_obs": np.float32([[0.6, 0.8, 2.0]]), "_last_obs": np.float32([seen])}
    path = with_values(AGENTS / "td3/model.zip", tmp_path / "model.zip", **last)
    if refused:
        with pytest.raises(pdjax.InputError, match="VecNormalize"):
            pdjax.load(path)
    else:
        assert pdjax.load(path).normalizer is None


def test_another_agents_normalizer_is_never_applied(tmp_path):
    shutil.copy(NORMALIZED / "vecnormalize.pkl", tmp_path)
    on_policy = shutil.copy(AGENTS / "trpo/model.zip", tmp_path / "a.zip")
    assert pdjax.load(on_policy).normalizer is None
    with pytest.raises(pdjax.InputError, match="unclear whether"):
        pdjax.load(shutil.copy(AGENTS / "td3/model.zip", tmp_path / "b.zip"))
    with pytest.raises(pdjax.InputError, match="statistics for 3 inputs, but the agent reads 4"):
        pdjax.load(on_policy, normalizer=tmp_path / "vecnormalize.pkl")


def test_a_zoo_folder_names_the_task_however_the_path_is_given(tmp_path):
    settings = zoo_folder(tmp_path / "mes modèles", kwargs="{g: 9.0, render_mode: human}")
    config = settings / "config.yml"
    config.write_bytes(b"\xef\xbb\xbf" + config.read_bytes().replace(b"\n", b"\r\n"))
    assert_acts_like_sb3(pdjax.load(settings.parent), NORMALIZED)
    best = repacked(f"{settings}.zip", settings.parent / "best_model.zip", prefix="best/")
    with pytest.raises(pdjax.InputError, match=r"best_model\.zip\. Name the file"):
        pdjax.load(settings.parent)
    for source in (f"{settings}.zip", settings, best):
        policy = pdjax.load(source)
        assert_acts_like_sb3(policy, NORMALIZED)
        assert str(policy.task) == "Pendulum-v1(g=9.0)"


@pytest.mark.parametrize("run", ["Pendulum-v0_1_0a1b2c3d-0000-4abc-8def-0123456789ab", "renamed"])
def test_a_best_model_finds_its_settings_whatever_the_run_is_called(run, tmp_path, monkeypatch):
    settings = zoo_folder(tmp_path, kwargs="{g: 2.0}")
    shutil.move(f"{settings}.zip", settings.parent / "best_model.zip")
    monkeypatch.chdir(settings.parent.rename(tmp_path / run))
    for source in (tmp_path / run / "best_model.zip", "best_model.zip"):
        assert str(pdjax.load(source).task) == "Pendulum-v1(g=2.0)"


def test_a_hub_folder_keeps_the_arguments_of_training_and_only_for_its_own_agent(tmp_path):
    settings = zoo_folder(tmp_path, config="[env_kwargs, {g: 2.0}]")
    (settings / "env_kwargs.yml").write_text("render_mode: rgb_array\n")
    assert str(pdjax.load(shutil.copy(f"{settings}.zip", settings)).task) == "Pendulum-v1(g=2.0)"
    other = shutil.copy(AGENTS / "trpo/model.zip", settings / "trpo-CartPole-v1.zip")
    assert str(pdjax.load(other).task) == "CartPole-v1"


def test_the_zoo_can_say_that_only_rewards_were_normalized(tmp_path):
    settings = zoo_folder(tmp_path, config="[normalize, \"{'norm_obs': False}\"]")
    (settings / "vecnormalize.pkl").unlink()
    assert pdjax.load(settings).normalizer is None


def test_a_wrapper_that_cannot_be_rebuilt_is_never_skipped(tmp_path):
    policy = pdjax.load(zoo_folder(tmp_path, config="[env_wrapper, [{my.Delay: {steps: 2}}]]"))
    for env in (None, "Pendulum-v1"):
        with pytest.raises(pdjax.InputError, match="behind Delay"):
            env_for([policy], env)


def test_a_hub_repository_loads_with_its_side_files(tmp_path, monkeypatch):
    settings = zoo_folder(tmp_path)
    shutil.move(f"{settings}.zip", settings / "ppo-Pendulum-v0.zip")
    (settings / "vecnormalize.pkl").rename(settings / "vec_normalize.pkl")
    (settings / "train_eval_metrics.zip").touch()
    (settings / "replay.mp4").touch()

    def snapshot_download(repo, revision, allow_patterns):
        if (repo, revision) != ("owner/ppo-Pendulum-v0", "v2"):
            raise OSError("404 Not Found")
        (tmp_path / "cache").mkdir()
        names = [path.name for path in settings.iterdir()]
        for name in huggingface_hub.utils.filter_repo_objects(names, allow_patterns=allow_patterns):
            (tmp_path / "cache" / name).symlink_to(settings / name)
        return str(tmp_path / "cache")

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    policy = pdjax.load("hf://owner/ppo-Pendulum-v0@v2")
    assert_acts_like_sb3(policy, NORMALIZED)
    assert policy.task.id == "Pendulum-v1"
    assert not (tmp_path / "cache/replay.mp4").exists()
    for address, message in [("hf://owner/other", "404.*HF_TOKEN"), ("hf://owner", "owner/repo")]:
        with pytest.raises(pdjax.InputError, match=message):
            pdjax.load(address)


EPISODES = [{"r": np.float32(-3.5), "l": np.int64(7), "t": 0.1}, {"r": 2, "l": 9, "t": 0.2}]


@pytest.mark.parametrize(
    ("buffer", "recorded"),
    [
        (collections.deque(EPISODES, 100), ((-3.5, 2.0), (7, 9))),
        (EPISODES, ((-3.5, 2.0), (7, 9))),  # As ARS keeps them.
        (collections.deque(maxlen=100), ((), ())),
        (None, ((), ())),
        ([{"r": np.nan, "l": 3}], ((), ())),
        ([{"r": np.ones(2), "l": 3}], ((), ())),
        ([{"score": 1}], ((), ())),
    ],
)
def test_an_agent_brings_the_returns_that_it_recorded(buffer, recorded, tmp_path):
    path = with_values(AGENTS / "td3/model.zip", tmp_path / "a.zip", ep_info_buffer=buffer)
    origin = pdjax.load(path).origin
    assert (origin.returns, origin.lengths, origin.normalizer_file) == (*recorded, None)


def test_the_origin_names_the_statistics_and_stays_with_those_weights(tmp_path):
    policy, file = pdjax.load(NORMALIZED), str(NORMALIZED / "vecnormalize.pkl")
    assert policy.origin.normalizer_file == file
    assert pdjax.load(DATA / "onnx/sb3_sac.onnx", normalizer=file).origin.normalizer_file == file
    zipped = shutil.make_archive(tmp_path / "run", "zip", NORMALIZED)
    assert pdjax.load(zipped).origin.normalizer_file == f"{zipped}/vecnormalize.pkl"
    assert jax.tree.structure(policy) == jax.tree.structure(policy.replace(origin=None))
    assert policy.replace(task=None).origin == policy.origin
    assert policy.replace(params=policy.params).origin is None
    assert jax.tree.map(np.negative, policy).origin is None


def test_another_kind_of_zip_is_refused_by_name(tmp_path):
    (tmp_path / "policy.pt").write_bytes(
        zipfile.ZipFile(NORMALIZED / "model.zip").read("policy.pth")
    )
    with pytest.raises(pdjax.InputError, match="only the weights of a Stable-Baselines3 agent"):
        pdjax.load(tmp_path / "policy.pt")
    with pytest.raises(pdjax.InputError, match="as a dataset does"):
        pdjax.load(DATA / "dataset_version_1.npz")


def test_a_recurrent_agent_starts_from_an_empty_memory():
    reference = np.load(AGENTS / "ppo_recurrent/reference.npz")
    action, state = pdjax.load(AGENTS / "ppo_recurrent").predict(reference["obs"])
    np.testing.assert_array_equal(action, reference["action"])
    assert state.shape == (len(action), 4)


def test_no_part_of_an_agent_can_run_code(tmp_path):
    marker = tmp_path / "ran"

    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(marker),)

    payload, model = pickle.dumps(MakesAFolder()), NORMALIZED / "model.zip"
    data = json.loads(zipfile.ZipFile(model).read("data"))
    attempts = [repacked(model, tmp_path / "weights.zip", **{"policy.pth": payload * 5})]
    for name in ("policy_class", "policy_kwargs", "action_space", "_last_original_obs"):
        changed = data | {name: {":serialized:": base64.b64encode(payload).decode()}}
        attempts.append(repacked(model, tmp_path / f"{name}.zip", data=json.dumps(changed)))
    attempts.append(zoo_folder(tmp_path / "statistics"))
    (attempts[-1] / "vecnormalize.pkl").write_bytes(payload)
    for attempt in attempts:
        with pytest.raises(pdjax.InputError):
            pdjax.load(attempt)

    tagged = f"[x, !!python/object/apply:os.mkdir ['{marker}']]"
    policy = pdjax.load(zoo_folder(tmp_path / "yaml", config=tagged, env="gymnasium:this:Zen-v0"))
    with pytest.raises(pdjax.InputError, match="would import code"):
        env_for([policy])
    assert not marker.exists()


@pytest.mark.parametrize("protocol", [3, 4, 5])
def test_pickled_arrays_are_read_exactly(protocol):
    table = np.arange(6).reshape(2, 3)
    for array in (table, np.asfortranarray(table, ">f4"), table[:, ::2] > 2, np.float64(0.1)):
        read = pickles.to_array(pickles.loads(pickle.dumps(array, protocol)))
        np.testing.assert_array_equal(read, array)
    with pytest.raises(pdjax.InputError, match="not a type of number"):
        pickles.to_array(pickles.loads(pickle.dumps(np.array([None]), protocol)))


def test_oversized_parts_are_refused(tmp_path):
    with pytest.raises(pdjax.InputError, match="over 100,000 parts"):
        pickles.loads(b"\x80\x02Nr\xff\xff\xff\x7f.")
    huge = repacked(NORMALIZED / "model.zip", tmp_path / "huge.zip", data=b" " * (2**26 + 1))
    with pytest.raises(pdjax.InputError, match="over the limit"):
        pdjax.load(huge)
