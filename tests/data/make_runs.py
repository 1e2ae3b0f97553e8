"""Write tiny checkpoints with rsl_rl, rl_games and skrl themselves, and record how they act.

Run it once for each release below, with torch and that release installed:

    python tests/data/make_runs.py rsl-rl-lib   # 2.1.1, 2.3.3, 3.3.0, 4.0.1, 6.1.0
    python tests/data/make_runs.py rl-games     # 1.1.4, 1.6.5 (which needs a torch with torch.jit)
    python tests/data/make_runs.py skrl         # 1.1.0, 1.4.3, 2.1.1

Each run is laid out as Isaac Lab does it. `reference.npz` has the observations of one episode.
"""

import copy
import importlib.metadata
import shutil
import sys
import tempfile
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
import yaml
from torch import nn

LIBRARY = sys.argv[1]
OUT = Path(sys.argv[2] if len(sys.argv) > 2 else Path(__file__).with_name("runs"))
RELEASE = importlib.metadata.version(LIBRARY)
VERSION = tuple(map(int, RELEASE.split(".")[:2]))
INPUTS, ACTIONS, HIDDEN, UNITS, ENVS = 5, 2, [6, 4], 3, 4
torch.manual_seed(0)


def observations(count):
    """Of unlike scales, so that a normaliser and its epsilon matter."""
    return torch.randn(count, INPUTS) * torch.tensor([1, 3, 0.02, 1, 0.5]) + torch.arange(INPUTS)


EPISODE = observations(8)
EPISODE[3:5] += torch.tensor([[9.0, 0, 0, -9, 0], [0, -25, 0, 4, 0]])  # Beyond any clipping.


def shake(module, size=0.3):
    """As training would, so that no layer is left at zero or one."""
    for name, weights in module.named_parameters():
        weights.data += torch.randn_like(weights) * (0.1 if "std" in name else size)
    for name, buffer in module.named_buffers():
        if "norm" in name and name.endswith(("running_mean", "running_var")):
            buffer.data += torch.rand_like(buffer)


def run_folder(name, settings, inner=""):
    folder = OUT / f"{LIBRARY.removesuffix('-lib').replace('-', '_')}_{RELEASE}_{name}"
    shutil.rmtree(folder, ignore_errors=True)
    (folder / inner).mkdir(parents=True)
    if settings is not None:
        (folder / "params").mkdir()
        (folder / "params/agent.yaml").write_text(yaml.dump(settings, sort_keys=False))
    return folder


def record(folder, answer):
    """`answer` gives the action for a batch of one, and any std or logits, by name."""
    with torch.no_grad():
        rows = [answer(obs[None].clone()) for obs in EPISODE]
    found = {key: np.stack([row[key][0].numpy() for row in rows]) for key in rows[0]}
    np.savez_compressed(folder / "reference.npz", obs=EPISODE.numpy(), **found)


class RslRlTask:
    num_envs, num_actions, num_obs, num_privileged_obs = ENVS, ACTIONS, INPUTS, None
    max_episode_length, device, cfg = 10, "cpu", {}
    episode_length_buf = torch.zeros(ENVS, dtype=torch.long)

    def pack(self, obs):
        from tensordict import TensorDict

        groups = {"policy": obs, "state": obs[:, :3], "command": obs[:, 3:]}
        return TensorDict(groups, [len(obs)])

    def get_observations(self):
        obs = observations(ENVS)
        return self.pack(obs) if VERSION >= (3, 0) else (obs, {"observations": {"teacher": obs}})

    def step(self, actions):
        seen, results = self.get_observations(), (torch.randn(ENVS), torch.zeros(ENVS).long())
        return (seen, *results, {}) if VERSION >= (3, 0) else (seen[0], *results, seen[1])


def rsl_rl_run(name, activation="elu", normalized=True, student=False, groups=("policy",), **own):
    from rsl_rl import runners

    role, kind = ("student", "StudentTeacher") if student else ("actor", "ActorCritic")
    other, clip = "teacher" if student else "critic", own.pop("clip_actions", None)
    ppo = {"class_name": "PPO", "num_mini_batches": 1, "num_learning_epochs": 1}
    settings = {
        "num_steps_per_env": 8,
        "save_interval": 100,
        "clip_actions": clip,
        "algorithm": {"class_name": "Distillation", "gradient_length": 4} if student else ppo,
    }
    if "rnn_type" in own:
        own["rnn_hidden_dim" if VERSION >= (2, 3) else "rnn_hidden_size"] = UNITS
    if VERSION >= (3, 0):
        settings["obs_groups"] = {role if VERSION >= (4, 0) else "policy": groups}
        settings["obs_groups"][other] = ("policy",)
    if VERSION < (4, 0):
        settings["policy"] = own | {
            "class_name": kind + "Recurrent" * ("rnn_type" in own),
            "activation": activation,
            f"{role}_hidden_dims": HIDDEN,
            f"{other}_hidden_dims": [2],
        }
        if VERSION < (3, 0):
            settings["empirical_normalization"] = normalized
        else:
            settings["policy"][f"{role}_obs_normalization"] = normalized
    else:
        gaussian = {"distribution_cfg": {"class_name": "GaussianDistribution"}}
        settings[role] = {
            "class_name": "RNNModel" if "rnn_type" in own else "MLPModel",
            "hidden_dims": tuple(HIDDEN),
            "activation": activation,
            "obs_normalization": normalized,
            **(gaussian if VERSION >= (5, 0) else {"stochastic": True}),
            **own,
        }
        settings[other] = {"class_name": "MLPModel", "hidden_dims": [2]}
        settings["policy"] = {}  # How Isaac Lab writes a setting that is left out.
    folder, task = run_folder(name, settings), RslRlTask()
    is_apart = student and VERSION >= (3, 0)
    kind = runners.DistillationRunner if is_apart else runners.OnPolicyRunner
    runner = kind(task, copy.deepcopy(settings), tempfile.mkdtemp())
    model = next(
        getattr(runner.alg, x) for x in (role, "policy", "actor_critic") if x in dir(runner.alg)
    )
    model.loaded_teacher = runner.alg.teacher_loaded = True
    runner.git_status_repos = getattr(runner, "logger", runner).git_status_repos = []
    runner.learn(1)
    with torch.inference_mode():
        shake(model)
        runner.save(str(file := folder / "model_10.pt"))
        if VERSION < (2, 2) and not normalized:  # In the container of torch before 1.6.
            torch.save(torch.load(file), file, _use_new_zipfile_serialization=False)
        policy = runner.get_inference_policy()
        model.reset(torch.ones(ENVS, dtype=torch.bool if VERSION < (2, 3) else torch.long))

    def answer(obs):
        obs = obs.expand(ENVS, -1)
        obs = task.pack(obs) if VERSION >= (3, 0) else obs
        with torch.inference_mode():
            found = {"action": policy(obs).clamp(-(clip or np.inf), clip or np.inf)}
            if "rnn_type" in own or "Beta" in str(own):
                return found
            if VERSION >= (4, 0):
                model(obs, stochastic_output=True)
                return found | {"std": model.output_std.clone()}
            model.act(obs)
            return found | {"std": model.action_std.clone()}

    record(folder, answer)


def rsl_rl():
    def distribution(name, **options):
        return {"distribution_cfg": {"class_name": f"{name}Distribution", **options}}

    if VERSION < (2, 3):  # Without a normaliser, this is legged_gym's layout too.
        rsl_rl_run("mlp", "lrelu", normalized=False)
        rsl_rl_run("lstm", rnn_type="lstm")
    elif VERSION < (3, 0):
        rsl_rl_run("log_std", "selu", noise_std_type="log", clip_actions=0.7)
        rsl_rl_run("student_gru", student=True, rnn_type="gru")
    elif VERSION < (4, 0):
        rsl_rl_run("mlp", groups=("state", "command"))
        rsl_rl_run("student", "tanh", student=True)
        rsl_rl_run("lstm_2", rnn_type="lstm", rnn_num_layers=2)
        if VERSION >= (3, 2):
            rsl_rl_run("std_layer", state_dependent_std=True, noise_std_type="log")
    elif VERSION < (5, 0):
        rsl_rl_run("mlp", "swish")
    else:
        rsl_rl_run("mlp")
        rsl_rl_run("student_lstm", "gelu", student=True, rnn_type="lstm")
        rsl_rl_run("std_layer", **distribution("HeteroscedasticGaussian", std_type="log"))
        if VERSION >= (6, 1):
            squashed = distribution("SquashedGaussian", action_range=([-2.0, 0.0], [2.0, 1.0]))
            residual = {"class_name": "ResidualMLP", "hidden_dim": 4, "expansion": 2}
            rsl_rl_run("beta", **distribution("Beta", action_range=(-1.0, 3.0)))
            rsl_rl_run("squashed", **squashed)
            rsl_rl_run("residual", normalized=False, network_cfg=residual, **squashed)


def rl_games_run(name, actions=None, activation="elu", own=(), space=(), env=None, **network):
    from rl_games.algos_torch import players, torch_ext
    from rl_games.algos_torch.model_builder import ModelBuilder

    spaces = getattr(players, "gym", gym).spaces
    kind = {int: "discrete", list: "multi_discrete"}.get(type(actions), "continuous")
    is_sac, default = name == "sac", {"name": "default"}
    real = {"mu_activation": "None", "sigma_activation": "None", "fixed_sigma": True}
    real |= {"mu_init": default, "sigma_init": default, **dict(space)}
    model = "continuous_a2c_logstd" if kind == "continuous" else f"{kind}_a2c"
    params = {
        "model": {"name": "soft_actor_critic" if is_sac else model},
        "network": {
            "name": "soft_actor_critic" if is_sac else "actor_critic",
            "separate": is_sac,
            "space": {kind: real if kind == "continuous" else None},
            "mlp": {"units": HIDDEN, "activation": activation, "initializer": default},
            **network,
        },
        "config": {"name": "Task", "env_name": "none", "normalize_input": True, **dict(own)},
    } | ({"env": env} if env else {})
    folder = run_folder(name, {"params": params}, "nn")
    # Isaac Lab's wrapper clips what passes through it, and gives that range as the actions'.
    seen, reach = (env["clip_observations"], env["clip_actions"]) if env else (np.inf, 1.0)
    action_space = spaces.Box(-reach, reach, (ACTIONS,))
    if kind != "continuous":
        action_space = (
            spaces.Discrete(actions)
            if kind == "discrete"
            else spaces.Tuple([spaces.Discrete(n) for n in actions])
        )
    info = {"observation_space": spaces.Box(-np.inf, np.inf, (INPUTS,)), "agents": 1}
    params["config"] |= {"env_info": info | {"action_space": action_space}, "device_name": "cpu"}
    make = players.PpoPlayerContinuous if kind == "continuous" else players.PpoPlayerDiscrete
    if VERSION < (1, 4):
        player = make(params["config"] | {"network": ModelBuilder().load(params)})
    else:
        player = (players.SACPlayer if is_sac else make)(params)
    shake(player.model)
    normalizer = getattr(player, "running_mean_std", None) or player.model.running_mean_std
    normalizer.train()(observations(100))
    normalizer.eval()
    # What each agent's get_weights() gives. The runner compiles the model from 1.6.5 on.
    if is_sac:
        parts = ("actor", "critic", "critic_target")
        state = {x: getattr(player.model.sac_network, x).state_dict() for x in parts}
    else:
        state = {
            "model": (
                torch.compile(player.model) if VERSION >= (1, 6) else player.model
            ).state_dict()
        }
    if is_sac or VERSION < (1, 4):
        state["running_mean_std"] = normalizer.state_dict()
    state |= {"epoch": 10, "last_mean_rewards": np.float32(1.5), "env_state": None}
    torch_ext.save_checkpoint(str(folder / "nn/Task"), state)
    player.has_batch_dimension = True
    player.reset()

    def answer(obs):
        obs = obs.clamp(-seen, seen)
        found = {}
        if is_sac:
            found["std"] = player.model.actor(player.model.norm_obs(obs)).scale
        elif kind == "continuous" and VERSION >= (1, 4):
            inputs = {"is_train": False, "obs": obs, "rnn_states": player.states}
            found["std"] = player.model(inputs)["sigmas"] * reach
        action = player.get_action(obs, True)
        if kind != "continuous":
            return {"action": action[None]}
        return found | {"action": action.clamp(-reach, reach) if env else action}

    record(folder, answer)


def rl_games():
    def rnn(name, layers=1, units=UNITS, **options):
        return {"rnn": {"name": name, "units": units, "layers": layers, **options}}

    unclipped = {"clip_actions": False}
    if VERSION < (1, 4):
        rl_games_run("mlp")
        rl_games_run("lstm", **rnn("lstm", before_mlp=True))
        return
    rl_games_run("mlp", env={"clip_observations": 5.0, "clip_actions": 2.0})
    rl_games_run("separate", None, "swish", unclipped, {"fixed_sigma": False}, separate=True)
    rl_games_run("tanh", own=unclipped, space={"mu_activation": "tanh"})
    rl_games_run("discrete", 3, "relu")
    rl_games_run("multi_discrete", [2, 3], "tanh", separate=True)
    rl_games_run("lstm_norm", own=unclipped, **rnn("lstm", 2, before_mlp=True, layer_norm=True))
    joined = rnn("gru", concat_input=True, concat_output=True, layer_norm=True)
    rl_games_run("gru_last", own=unclipped, separate=True, **joined)
    rl_games_run("sac", None, "relu", log_std_bounds=[-5, 2])


class SkrlTask:
    num_envs, num_agents, device, state_space = 1, 1, torch.device("cpu"), None
    observation_space = gym.spaces.Box(-np.inf, np.inf, (INPUTS,))

    def __init__(self, action_space):
        self.action_space = action_space


def skrl_record(folder, agent, role="policy"):
    new = VERSION >= (2, 0)
    normalizer = agent._observation_preprocessor if new else agent._state_preprocessor
    normalizer(observations(100), train=True)
    shake(model := agent.models[role], 1.0)
    agent.save(str(folder / "checkpoints/best_agent.pt"))
    states = [torch.zeros(x) for x in model.get_specification().get("rnn", {}).get("sizes", [])]

    def answer(obs):
        inputs = {"observations" if new else "states": normalizer(obs), "rnn": states}
        action, *_, outputs = model.act(inputs, role=role)
        states[:] = outputs.get("rnn", [])
        if "net_output" in outputs or role == "q_network":
            return {"action": outputs.get("net_output", action).argmax(-1)}
        if "mean_actions" not in outputs:
            return {"action": action}
        return {"action": outputs["mean_actions"], "std": model.distribution(role=role).stddev}

    record(folder, answer)


def skrl_run(name, separate, policy, layers, actions=None, scaler=None):
    """Models that skrl builds from its settings."""
    from skrl.utils.runner.torch import Runner

    value = {"class": "DeterministicMixin", "network": layers, "output": "ONE"}
    policy = {"class": "GaussianMixin", "network": layers, "output": "ACTIONS"} | policy
    scaled = "observation_preprocessor" if VERSION >= (2, 0) else "state_preprocessor"
    agent = {"class": "PPO", "rollouts": 4, scaled: "RunningStandardScaler"}
    agent[f"{scaled}_kwargs"] = scaler
    settings = {
        "seed": 0,
        "models": {"separate": separate, "policy": policy, "value": copy.deepcopy(value)},
        "memory": {"class": "RandomMemory", "memory_size": -1},
        "agent": agent,
        "trainer": {
            "class": "SequentialTrainer",
            "timesteps": 1,
            "close_environment_at_exit": False,
        },
    }
    folder = run_folder(name, settings, "checkpoints")
    agent["experiment"] = {"directory": tempfile.mkdtemp()}
    task = SkrlTask(actions or gym.spaces.Box(-np.inf, np.inf, (ACTIONS,)))
    skrl_record(folder, Runner(task, settings).agent)


def skrl_by_hand(name, recurrent=False):
    """A shared model as skrl's examples write them, with no settings."""
    from skrl.agents.torch import ppo
    from skrl.models.torch import GaussianMixin, Model
    from skrl.resources.preprocessors.torch import RunningStandardScaler

    task = SkrlTask(gym.spaces.Box(-np.inf, np.inf, (ACTIONS,)))
    spaces = {"observation_space": task.observation_space, "action_space": task.action_space}
    new = VERSION >= (2, 0)

    class Shared(GaussianMixin, Model):
        def __init__(self):
            Model.__init__(self, **spaces, device="cpu")
            GaussianMixin.__init__(self)
            self.lstm = nn.LSTM(INPUTS, UNITS) if recurrent else None
            first = nn.Linear(UNITS if recurrent else INPUTS, 6)
            self.trunk = nn.Sequential(first, nn.ELU(), nn.Linear(6, 4), nn.ELU())
            self.value_layer = nn.Linear(4, 1)
            self.mean_layer = nn.Linear(4, ACTIONS)
            self.log_std_parameter = nn.Parameter(torch.zeros(ACTIONS))

        def get_specification(self):
            return {"rnn": {"sizes": [(1, UNITS)] * 2}} if recurrent else {}

        def compute(self, inputs, role):
            x, extra = inputs["observations" if new else "states"], {}
            if recurrent:
                x, extra["rnn"] = self.lstm(x, tuple(inputs["rnn"]))
            mean, log_std = self.mean_layer(self.trunk(x)), self.log_std_parameter
            return (mean, extra | {"log_std": log_std}) if new else (mean, log_std, extra)

    scaled, model = "observation_preprocessor" if new else "state_preprocessor", Shared()
    settings = {scaled: RunningStandardScaler, f"{scaled}_kwargs": {"size": INPUTS}}
    agent = ppo.PPO(models={"policy": model, "value": model}, cfg=settings, **spaces, device="cpu")
    skrl_record(run_folder(name, None, "checkpoints"), agent)


def skrl_early():
    """From settings as Isaac Lab wrote them before skrl 1.3."""
    from skrl.agents.torch.ppo import PPO
    from skrl.resources.preprocessors.torch import RunningStandardScaler
    from skrl.utils.model_instantiators.torch import Shape, shared_model

    task = SkrlTask(gym.spaces.Box(-np.inf, np.inf, (ACTIONS,)))
    spaces = {"observation_space": task.observation_space, "action_space": task.action_space}
    policy = {"hiddens": HIDDEN, "hidden_activation": ["elu", "tanh"], "output_activation": "tanh"}
    policy |= {"output_scale": 1.5, "clip_actions": False, "clip_log_std": True}
    policy |= {"min_log_std": -20, "max_log_std": 2, "initial_log_std": 0}
    shapes = [{"input_shape": Shape.STATES, "output_shape": x} for x in (Shape.ACTIONS, Shape.ONE)]
    written = policy | {name: str(shape) for name, shape in shapes[0].items()}
    folder = run_folder("hiddens", {"models": {"policy": written}}, "checkpoints")
    roles = {"roles": ["policy", "value"], "parameters": [policy | x for x in shapes]}
    model = shared_model(**spaces, device="cpu", **roles)
    scaler = {"state_preprocessor_kwargs": {"size": INPUTS}}
    scaler["state_preprocessor"] = RunningStandardScaler
    skrl_record(folder, PPO({"policy": model, "value": model}, cfg=scaler, **spaces, device="cpu"))


def skrl():
    def block(layers, activations, name="net", input=None):
        input = input or ("OBSERVATIONS" if VERSION >= (2, 0) else "STATES")
        return {"name": name, "input": input, "layers": layers, "activations": activations}

    if VERSION < (1, 3):
        skrl_early()
        return skrl_by_hand("by_hand")
    if VERSION < (2, 0):
        skrl_run("shared", False, {"max_log_std": 0.0}, [block(HIDDEN, "elu")])
        return skrl_run(
            "discrete",
            True,
            {"class": "CategoricalMixin"},
            [block(HIDDEN, "selu")],
            gym.spaces.Discrete(3),
        )
    skrl_run("separate", True, {}, [block(HIDDEN, "elu")], scaler={"clip_threshold": 3.0})
    blocks = [block([6], "relu", "features"), block([4, 3], ["tanh", "selu"], "net", "features")]
    skrl_run("blocks", False, {"output": "2 * tanh(ACTIONS)"}, blocks)
    return skrl_by_hand("lstm_by_hand", recurrent=True)


{"rsl-rl-lib": rsl_rl, "rl-games": rl_games, "skrl": skrl}[LIBRARY]()
