"""Policy distillation and teacher-student reinforcement learning in JAX."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pdjax.core import losses
    from pdjax.core.algorithm import Algorithm
    from pdjax.core.dataset import Dataset
    from pdjax.core.rollout import rollout
    from pdjax.core.soap import scale_by_soap
    from pdjax.distillation.bayesian import bayesian_distillation
    from pdjax.distillation.config import BPDConfig, GuidedConfig, MultiTaskConfig, SupervisedConfig
    from pdjax.distillation.guided import guided_distillation
    from pdjax.distillation.multi_task import multi_task_distillation
    from pdjax.distillation.offline import offline_distillation
    from pdjax.distillation.supervised import supervised_distillation
    from pdjax.envs.base import Env
    from pdjax.envs.make import make_env
    from pdjax.envs.team_env import TeamEnv
    from pdjax.errors import InputError, Interrupted, TrainingError
    from pdjax.formats.datasets import load_dataset, save_dataset
    from pdjax.formats.loading import load
    from pdjax.formats.native import save
    from pdjax.jobs.collect import collect
    from pdjax.jobs.demo import demo_teacher, demo_team
    from pdjax.jobs.distill import distill
    from pdjax.jobs.distill_tasks import MultiTaskResult
    from pdjax.jobs.evaluate import compare, evaluate
    from pdjax.jobs.export import export
    from pdjax.jobs.export_result import ExportResult
    from pdjax.jobs.meta_learning import MetaResult, drifting_agents, meta_learn
    from pdjax.jobs.opponents import OpponentResult, model_opponent
    from pdjax.jobs.play import play
    from pdjax.jobs.results import Comparison, DistillResult, Evaluation, Stage, TrainResult
    from pdjax.jobs.shrink import shrink
    from pdjax.jobs.shrink_result import ShrinkResult, Trial
    from pdjax.jobs.sweep import sweep
    from pdjax.jobs.sweep_result import SweepResult
    from pdjax.jobs.teach import advise, teach
    from pdjax.jobs.teach_results import TeachResult
    from pdjax.jobs.team_pairing import seat
    from pdjax.jobs.team_results import TeamEvaluation, TeamResult
    from pdjax.jobs.teams import evaluate_team, train_team
    from pdjax.jobs.train import train
    from pdjax.policy.multi_task import MultiTaskPolicy
    from pdjax.policy.networks import CNN, MLP
    from pdjax.policy.policy import Policy
    from pdjax.policy.team import Team
    from pdjax.policy.wrap import from_function
    from pdjax.rl.config import (
        DDPGConfig,
        DQNConfig,
        GASILConfig,
        GumbelTD3Config,
        PGConfig,
        PPOConfig,
        SACConfig,
        TD3Config,
    )
    from pdjax.rl.learners import learner
    from pdjax.teaching.config import MAMLConfig, TeachingConfig, TeamConfig
    from pdjax.teaching.team_learner import sync_agent, team_learner

# Imported on first use, so that `pdjax --help` does not wait for JAX.
_MODULES = {
    "Algorithm": "core.algorithm",
    "BPDConfig": "distillation.config",
    "CNN": "policy.networks",
    "Comparison": "jobs.results",
    "DDPGConfig": "rl.config",
    "DQNConfig": "rl.config",
    "Dataset": "core.dataset",
    "DistillResult": "jobs.results",
    "Env": "envs.base",
    "Evaluation": "jobs.results",
    "ExportResult": "jobs.export_result",
    "GASILConfig": "rl.config",
    "GuidedConfig": "distillation.config",
    "GumbelTD3Config": "rl.config",
    "InputError": "errors",
    "Interrupted": "errors",
    "MAMLConfig": "teaching.config",
    "MLP": "policy.networks",
    "MetaResult": "jobs.meta_learning",
    "MultiTaskConfig": "distillation.config",
    "MultiTaskPolicy": "policy.multi_task",
    "MultiTaskResult": "jobs.distill_tasks",
    "OpponentResult": "jobs.opponents",
    "PGConfig": "rl.config",
    "PPOConfig": "rl.config",
    "Policy": "policy.policy",
    "SACConfig": "rl.config",
    "ShrinkResult": "jobs.shrink_result",
    "Stage": "jobs.results",
    "SupervisedConfig": "distillation.config",
    "SweepResult": "jobs.sweep_result",
    "TD3Config": "rl.config",
    "TeachResult": "jobs.teach_results",
    "TeachingConfig": "teaching.config",
    "Team": "policy.team",
    "TeamConfig": "teaching.config",
    "TeamEnv": "envs.team_env",
    "TeamEvaluation": "jobs.team_results",
    "TeamResult": "jobs.team_results",
    "TrainResult": "jobs.results",
    "TrainingError": "errors",
    "Trial": "jobs.shrink_result",
    "advise": "jobs.teach",
    "bayesian_distillation": "distillation.bayesian",
    "collect": "jobs.collect",
    "compare": "jobs.evaluate",
    "demo_teacher": "jobs.demo",
    "demo_team": "jobs.demo",
    "distill": "jobs.distill",
    "drifting_agents": "jobs.meta_learning",
    "evaluate": "jobs.evaluate",
    "evaluate_team": "jobs.teams",
    "export": "jobs.export",
    "from_function": "policy.wrap",
    "guided_distillation": "distillation.guided",
    "learner": "rl.learners",
    "load": "formats.loading",
    "load_dataset": "formats.datasets",
    "losses": "core.losses",
    "make_env": "envs.make",
    "meta_learn": "jobs.meta_learning",
    "model_opponent": "jobs.opponents",
    "multi_task_distillation": "distillation.multi_task",
    "offline_distillation": "distillation.offline",
    "play": "jobs.play",
    "rollout": "core.rollout",
    "save": "formats.native",
    "save_dataset": "formats.datasets",
    "scale_by_soap": "core.soap",
    "seat": "jobs.team_pairing",
    "shrink": "jobs.shrink",
    "supervised_distillation": "distillation.supervised",
    "sweep": "jobs.sweep",
    "sync_agent": "teaching.team_learner",
    "teach": "jobs.teach",
    "team_learner": "teaching.team_learner",
    "train": "jobs.train",
    "train_team": "jobs.teams",
}
if not TYPE_CHECKING:
    __all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'pdjax' has no attribute {name!r}")
    module = importlib.import_module(f"pdjax.{_MODULES[name]}")
    globals()[name] = module if name == "losses" else getattr(module, name)
    return globals()[name]


def __dir__() -> list[str]:
    return list(_MODULES)
