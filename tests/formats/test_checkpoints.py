"""Importing the checkpoints of rsl_rl, rl_games and skrl, against each library's own answers."""

import os
import shutil

import jax
import numpy as np
import onnxruntime
import pytest

import pdjax
from pdjax.formats.fitting import assumed, fitted, readings_of
from pdjax.formats.loading import locate
from pdjax.policy.spaces import Box, Discrete, Group
from support.any_spaces import Showing
from support.hub import serve_as_hub
from support.probes import Noise
from support.runs import RUNS, assert_acts_like, contents, copied, torch_save
from support.sb3 import TEACHERS, needs_teachers

RSL_RL, RL_GAMES, SKRL = "rsl_rl_6.1.0_mlp", "rl_games_1.6.5_mlp", "skrl_2.1.1_separate"
OBS = np.load(RUNS / RSL_RL / "reference.npz")["obs"]


@jax.jit
def predictions(policy, obs):
    return jax.lax.scan(lambda m, x: policy.forward(x, m)[::-1], policy.initial_memory(), obs)[1]


@pytest.mark.parametrize("name", sorted(path.name for path in RUNS.iterdir()))
def test_a_run_acts_as_in_its_library(name):
    policy = pdjax.load(RUNS / name, activation="elu" if "by_hand" in name else None)
    reference = np.load(RUNS / name / "reference.npz")
    found = predictions(policy, reference["obs"])
    assert len(np.unique(reference["action"], axis=0)) > 1
    np.testing.assert_allclose(found.action, reference["action"], atol=1e-4, rtol=0)
    if "std" in reference:
        np.testing.assert_allclose(np.exp(found.log_std), reference["std"], rtol=1e-4)


@pytest.mark.parametrize(
    ("name", "activation"),
    [
        ("rsl_rl_2.1.1_mlp", "LeakyReLU"),
        ("rsl_rl_3.3.0_std_layer", "elu"),
        ("rsl_rl_6.1.0_student_lstm", "gelu"),
        ("rl_games_1.6.5_gru_last", "elu"),
        ("rl_games_1.6.5_sac", "relu"),
        ("skrl_1.4.3_discrete", "selu"),
        ("skrl_1.4.3_shared", "elu"),
    ],
)
def test_a_checkpoint_alone_needs_its_activation_and_no_more(name, activation, tmp_path):
    file = shutil.copy(locate(RUNS / name), tmp_path / "weights")
    with pytest.raises(pdjax.InputError, match=r'not record the activation.*activation="elu"'):
        pdjax.load(file)
    found = predictions(
        pdjax.load(file, activation=activation), np.load(RUNS / name / "reference.npz")["obs"]
    )
    np.testing.assert_allclose(
        found.action, np.load(RUNS / name / "reference.npz")["action"], atol=1e-4
    )


@needs_teachers
def test_a_public_rl_games_checkpoint_pushes_the_cart_under_its_pole():
    policy = pdjax.load(TEACHERS / "rl_games_cartpole.pth", activation="elu")
    left, right = policy.act([[0, 0, -0.2, 0], [0, 0, 0.2, 0]])[:, 0]
    assert (policy.num_params, np.sign(left)) == (1249, -np.sign(right))


@pytest.mark.parametrize(
    "name",
    [RL_GAMES, "rsl_rl_2.3.3_student_gru", "rsl_rl_6.1.0_squashed", "rl_games_1.6.5_lstm_norm"],
)
def test_a_checkpoint_is_saved_and_exported_as_it_is(name, tmp_path):
    policy, reference = pdjax.load(RUNS / name), np.load(RUNS / name / "reference.npz")
    pdjax.save(policy, tmp_path / "a.safetensors")
    saved = pdjax.load(tmp_path / "a.safetensors")
    assert_acts_like(saved, name)
    assert saved.reading == policy.reading
    pdjax.export(saved, tmp_path / "a.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "a.onnx")
    state = [np.asarray(x) for x in jax.tree.leaves(policy.initial_memory((1,)))]
    for obs, expected in zip(reference["obs"], reference["action"], strict=True):
        feed = dict(zip(("obs", "memory"), (obs[None], *state), strict=False))
        action, *state = session.run(None, feed)
        np.testing.assert_allclose(action[0], expected, atol=1e-4)


@pytest.mark.parametrize(
    ("names", "chosen"),
    [
        (["model_50.pt", "model_1499.pt", "model_900.pt", "exported/policy.pt"], 1),
        (["nn/last_Ant_ep_500_rew_9.5.pth", "nn/Ant.pth"], 1),
        (["nn/last_Ant_ep_500_rew_9.5.pth", "nn/last_Ant_ep_75_rew_10.pth"], 0),
        (["checkpoints/agent_4800.pt", "checkpoints/best_agent.pt"], 1),
        (["checkpoints/agent_4800.pt", "checkpoints/agent_960.pt"], 0),
        (["2026-01-01_10-00-00/model_0.pt"], 0),
        (["walk.pth"], 0),
        (["walk.pt", "run.pt"], None),
        (["model_5.pt", "student.safetensors"], None),
    ],
)
def test_a_runs_folder_stands_for_its_best_checkpoint_or_else_its_last(names, chosen, tmp_path):
    for name in names:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    if chosen is None:
        with pytest.raises(pdjax.InputError, match="Name the file that you mean"):
            locate(tmp_path)
    else:
        assert locate(tmp_path) == tmp_path / names[chosen]


def test_a_run_brings_its_settings_from_a_zip_or_from_the_hub(tmp_path, monkeypatch):
    assert_acts_like(
        pdjax.load(shutil.make_archive(tmp_path / "a", "zip", RUNS, RL_GAMES)), RL_GAMES
    )
    serve_as_hub(monkeypatch, RUNS / RL_GAMES, tmp_path / "cache")
    for file in ("", "/nn/Task.pth"):
        assert_acts_like(pdjax.load(f"hf://owner/repo{file}"), RL_GAMES)


def test_settings_are_found_under_any_name_or_named(tmp_path):
    run = copied(RL_GAMES, tmp_path)
    text = (run / "params/agent.yaml").read_text()
    shutil.rmtree(run / "params")
    (run / "notes.yml").write_text("{ not: yaml")
    nested = "train:\n" + "".join(f"  {line}\r\n" for line in text.splitlines())
    (run / "config.yaml").write_text(nested, "utf-8-sig")  # As IsaacGymEnvs nests them.
    assert_acts_like(pdjax.load(run), RL_GAMES)
    (run / "other.yaml").write_text(text.replace("elu", "relu"))
    with pytest.raises(pdjax.InputError, match=r"several settings.*settings=FILE"):
        pdjax.load(run)
    assert_acts_like(pdjax.load(run, settings=run / "config.yaml"), RL_GAMES)
    assert pdjax.load(run, settings=False, activation="tanh").built_in.activation == "tanh"
    with pytest.raises(pdjax.InputError, match="does not describe this kind"):
        pdjax.load(run, settings=RUNS / SKRL / "params/agent.yaml")


def setting(path, value):
    def change(settings):
        *inner, last = (int(x) if x.isdecimal() else x for x in path.split("."))
        for name in inner:
            settings = settings[name]
        settings[last] = value

    return change


@pytest.mark.parametrize(
    ("name", "path", "value", "message"),
    [
        (RSL_RL, "actor.hidden_dims", [6, 5], r"gives \[6, 5\] for the hidden layers.*\[6, 4\]"),
        (RSL_RL, "actor.activation", "prelu", "activation 'prelu'"),
        (RSL_RL, "actor.class_name", "my.models:Estimating", "class my.models:Estimating"),
        (RSL_RL, "actor.distribution_cfg.class_name", "TanhGaussian", "distribution TanhGaussian"),
        (RSL_RL, "clip_actions", "wide", "'wide' for clip_actions"),
        ("rsl_rl_2.1.1_mlp", "empirical_normalization", True, "has no normaliser"),
        (RL_GAMES, "params.network.name", "mine", "network mine"),
        ("rl_games_1.1.4_lstm", "params.network.rnn.before_mlp", False, "rnn"),
        (SKRL, "models.policy.output", "ACTIONS + 1", "cannot follow"),
        (SKRL, "models.policy.network.0.input", "OBSERVATIONS[:, ::-1]", "unlike a plain chain"),
        (SKRL, "models.policy.network.0.layers", [6], r"gives \[6\] for the layers"),
    ],
)
def test_settings_that_cannot_be_followed_are_refused(name, path, value, message, tmp_path):
    with pytest.raises(pdjax.InputError, match=message):
        pdjax.load(copied(name, tmp_path, setting(path, value)))


def test_a_python_tag_in_the_settings_is_not_run(tmp_path):
    run = copied(RSL_RL, tmp_path)
    with (run / "params/agent.yaml").open("a") as file:
        file.write(f"logger: !!python/object/apply:os.mkdir ['{tmp_path}/ran']\n")
        file.write("joints: !!python/object/apply:builtins.slice [null, null, null]\n")
    assert_acts_like(pdjax.load(run), RSL_RL)
    assert not (tmp_path / "ran").exists()


def test_what_only_the_settings_could_say_is_asked_for(tmp_path):
    with pytest.raises(pdjax.InputError, match=r"Beta.*settings=FILE"):
        pdjax.load(RUNS / "rsl_rl_6.1.0_beta", settings=False, activation="elu")
    saved = contents("skrl_1.1.0_by_hand")
    actor = {k: x for k, x in saved["policy"].items() if k.startswith(("trunk", "mean"))}
    td3 = torch_save({"policy": actor, "target_policy": actor, "critic_1": {}}, tmp_path / "a.pt")
    with pytest.raises(pdjax.InputError, match=r'after its last layer.*bounding="tanh"'):
        pdjax.load(td3, activation="elu")
    raw, bent = (pdjax.load(td3, activation="elu", bounding=x).act(OBS) for x in ("clip", "tanh"))
    np.testing.assert_allclose(bent, np.tanh(raw), atol=1e-6)
    square = {"rnn.rnn.weight_ih_l0": (9, 3), "rnn.rnn.weight_hh_l0": (9, 3), "sigma": (2,)}
    square |= {"actor_mlp.0.weight": (3, 3), "mu.weight": (2, 3)}
    model = {f"a2c_network.{name}": np.ones(shape) for name, shape in square.items()}
    with pytest.raises(pdjax.InputError, match="before or after its MLP"):
        pdjax.load(torch_save({"model": model}, tmp_path / "a.pth"), activation="elu")


@pytest.mark.parametrize(
    ("name", "part", "changed", "message"),
    [
        ("rsl_rl_3.3.0_mlp", "model_state_dict", {"estimator.0.weight": (3, 5)}, "estimator.0"),
        (RSL_RL, "actor_state_dict", {"mlp.7.weight": (2, 2)}, "steps before mlp.7"),
        (RSL_RL, "actor_state_dict", {"mlp.2.weight": (4, 7)}, "7 inputs follows 6 outputs"),
        (RSL_RL, "actor_state_dict", {"distribution.std_param": (3,)}, "std does not fit"),
        (RSL_RL, "obs_normalizer_state_dict", {"mean": (5,)}, "not a normaliser of rsl_rl's"),
        (RL_GAMES, "model", {"a2c_network.actor_cnn.0.weight": (1, 1, 3, 3)}, "actor_cnn"),
        (SKRL, "policy", {"skip.weight": (2, 5)}, "do not form one chain"),
    ],
)
def test_a_network_of_the_users_own_is_refused(name, part, changed, message, tmp_path):
    saved = contents(name)
    saved[part] = saved.get(part, {}) | {key: np.ones(shape) for key, shape in changed.items()}
    with pytest.raises(pdjax.InputError, match=f"{message}.*live module"):
        pdjax.load(torch_save(saved, tmp_path / "a.pt"), activation="elu")


@pytest.mark.parametrize("name", [RSL_RL, "rsl_rl_6.1.0_residual"])
def test_a_checkpoint_from_after_training_diverged_is_refused(name, tmp_path):
    for key in sorted(contents(name)["actor_state_dict"]):
        if key.endswith(("0.weight", "_mean", "std_param", "range_scale")):
            saved = contents(name)
            saved["actor_state_dict"][key].flat[0] = np.nan
            with pytest.raises(pdjax.InputError, match="NaN"):
                pdjax.load(torch_save(saved, tmp_path / "a.pt"), activation="elu")


class Module:
    """Pickled as a `torch.nn.Module` is, with code that runs if it is rebuilt."""

    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        return os.mkdir, (str(self.marker),), {"_modules": {}, "_parameters": {"w": np.ones(2)}}


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: {"model": x, "epoch": 3}])
def test_a_whole_pickled_module_is_refused_and_not_run(wrap, tmp_path):
    file = torch_save(wrap(Module(tmp_path / "ran")), tmp_path / "a.pt")
    with pytest.raises(pdjax.InputError, match=r"whole pickled module.*distill\(module, env\)"):
        pdjax.load(file, activation="elu")
    assert not (tmp_path / "ran").exists()


def test_weights_alone_and_python_files_are_refused_with_the_way_round(tmp_path):
    file = torch_save({"0.weight": np.ones((2, 3)), "0.bias": np.ones(2)}, tmp_path / "a.pt")
    with pytest.raises(pdjax.InputError, match=r"holds 0.weight, 0.bias.*live module"):
        pdjax.load(file, activation="elu")
    (tmp_path / "a.py").write_text("raise SystemExit")
    for source in (tmp_path / "a.py", f"{tmp_path}/a.py:teacher"):
        with pytest.raises(pdjax.InputError, match="loading never runs"):
            pdjax.load(source)


def test_skrl_layers_may_have_any_names(tmp_path):
    saved, name = contents("skrl_1.1.0_by_hand"), "skrl_1.1.0_by_hand"
    renamings = [
        {"trunk.0": "fc1", "trunk.2": "fc2", "value_layer": "critic_head", "mean_layer": "out"},
        {"trunk.0": "layers.0", "trunk.2": "layers.1", "value_layer": "b", "mean_layer": "a"},
    ]
    for names in renamings:
        split = ((*key.rpartition("."), x) for key, x in saved["policy"].items())
        model = {names.get(layer, layer) + dot + last: x for layer, dot, last, x in split}
        file = torch_save(saved | {"policy": model, "value": model}, tmp_path / "a.pt")
        assert_acts_like(pdjax.load(file, activation="elu"), name)


def test_a_policy_takes_the_parts_of_a_dict_that_it_was_trained_on(tmp_path):
    name, actions = "rsl_rl_3.3.0_mlp", Box((2,))
    reference = np.load(RUNS / name / "reference.npz")
    obs = {"state": reference["obs"][:, :3], "command": reference["obs"][:, 3:], "other": OBS}
    given = Group.of({key: Box(x.shape[1:]) for key, x in obs.items()})
    pdjax.save(fitted(pdjax.load(RUNS / name), given, actions), tmp_path / "a.safetensors")
    found = pdjax.load(tmp_path / "a.safetensors").act(obs)
    np.testing.assert_allclose(found, reference["action"], atol=1e-4)
    unnamed = fitted(pdjax.load(RUNS / SKRL), given, actions)
    assert unnamed.observation_space == Group.of({"other": Box((5,))})
    assert assumed(unnamed) == ("The policy's one input is fed {other: real (5,)}.",)


def test_rl_games_actions_are_stretched_over_the_task_unless_its_settings_say_otherwise():
    name, wide, unit = "rl_games_1.1.4_mlp", Box.between(0, 4, (2,)), Box.between(-1, 1, (2,))
    reference = np.load(RUNS / name / "reference.npz")

    def actions(space, **options):
        policy = fitted(pdjax.load(RUNS / name, **options), Box((5,)), space)
        return [each.act(reference["obs"]) for each in readings_of(policy)]

    alone = {"settings": False, "activation": "elu"}
    raw, played = pdjax.load(RUNS / name, **alone).act(reference["obs"]), reference["action"]
    np.testing.assert_allclose(actions(wide), [2 + 2 * played], atol=1e-4)
    np.testing.assert_allclose(actions(wide, **alone), [2 + 2 * played, raw.clip(0, 4)], atol=1e-4)
    np.testing.assert_allclose(actions(wide, bounding="clip"), [raw.clip(0, 4)], atol=1e-4)
    np.testing.assert_allclose(actions(unit, **alone), [played], atol=1e-4)
    np.testing.assert_allclose(actions(Box((2,)), **alone), [played, raw], atol=1e-4)


@pytest.mark.parametrize("bound", [0.3, 5, np.inf])
def test_clipping_in_the_settings_holds_on_any_task(bound):
    name = "rsl_rl_2.3.3_log_std"
    reference = np.load(RUNS / name / "reference.npz")
    policy = fitted(pdjax.load(RUNS / name), Box((5,)), Box.between(-bound, bound, (2,)))
    assert np.abs(reference["action"]).max() == pytest.approx(0.7)
    expected = reference["action"].clip(-bound, bound)
    np.testing.assert_allclose(policy.act(reference["obs"]), expected, atol=1e-4)


def test_scores_are_split_into_the_choices_of_the_task():
    policy = fitted(pdjax.load(RUNS / "skrl_1.4.3_discrete"), Box((5,)), Discrete((1, 2)))
    scores = pdjax.load(RUNS / "skrl_1.4.3_discrete").forward(OBS)[0].location
    np.testing.assert_array_equal(policy.act(OBS)[:, 1], scores[:, 1:].argmax(1))


def test_an_export_for_a_task_takes_its_dict_and_its_bounds(tmp_path):
    name, given = "rl_games_1.1.4_mlp", Group.of({"policy": Box((5,)), "critic": Box((7,))})
    env, reference = Showing(given, Box.between(0, 4, (2,))), np.load(RUNS / name / "reference.npz")
    pdjax.export(RUNS / name, tmp_path / "a.onnx", env=env)
    session = onnxruntime.InferenceSession(tmp_path / "a.onnx")
    (found,) = session.run(None, {"obs": reference["obs"]})
    np.testing.assert_allclose(found, 2 + 2 * reference["action"], atol=1e-4)


@pytest.mark.slow
def test_training_continues_from_a_checkpoint_in_the_tasks_bounds():
    env = Noise(Box.between(0, 4, (2,)), lambda obs, action: action.sum(-1), size=5)
    start = RUNS / "rl_games_1.1.4_mlp"
    options = {"num_envs": 8, "max_samples": 4096, "progress": False}
    policy = pdjax.train("ppo", env, init=start, **options).policy
    assert (policy.action_space, policy.head.bounding) == (env.action_space, "scale")
