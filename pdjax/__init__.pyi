from .core import losses as losses
from .core.algorithm import Algorithm as Algorithm
from .core.dataset import Dataset as Dataset
from .core.rollout import rollout as rollout
from .core.soap import scale_by_soap as scale_by_soap
from .distillation.bayesian import bayesian_distillation as bayesian_distillation
from .distillation.config import (
    BPDConfig as BPDConfig,
    GuidedConfig as GuidedConfig,
    MultiTaskConfig as MultiTaskConfig,
    SupervisedConfig as SupervisedConfig,
)
from .distillation.guided import guided_distillation as guided_distillation
from .distillation.multi_task import multi_task_distillation as multi_task_distillation
from .distillation.offline import offline_distillation as offline_distillation
from .distillation.supervised import supervised_distillation as supervised_distillation
from .envs.base import Env as Env
from .envs.disturbances.kinds import Disturbances as Disturbances
from .envs.mujoco.task import MujocoTask as MujocoTask
from .envs.registry import make_env as make_env
from .envs.team_env import TeamEnv as TeamEnv
from .errors import (
    InputError as InputError,
    Interrupted as Interrupted,
    TeacherError as TeacherError,
    TrainingError as TrainingError,
)
from .formats.datasets.files import load_dataset as load_dataset, save_dataset as save_dataset
from .formats.loading import load as load
from .formats.native.saving import save as save
from .jobs.collect import collect as collect
from .jobs.demo import (
    demo_teacher as demo_teacher,
    demo_team as demo_team,
    drifting_agents as drifting_agents,
)
from .jobs.distill import distill as distill
from .jobs.evaluate import compare as compare, evaluate as evaluate
from .jobs.export import export as export
from .jobs.functions import from_function as from_function, from_python as from_python
from .jobs.multi_agent.meta_learning import meta_learn as meta_learn
from .jobs.multi_agent.opponents import (
    OpponentResult as OpponentResult,
    model_opponent as model_opponent,
)
from .jobs.multi_agent.pairing import seat as seat
from .jobs.multi_agent.teach import advise as advise, teach as teach
from .jobs.multi_agent.teams import evaluate_team as evaluate_team, train_team as train_team
from .jobs.play import play as play
from .jobs.shrink import shrink as shrink
from .jobs.stress import stress as stress
from .jobs.sweep import sweep as sweep
from .jobs.train import train as train
from .policy.multi_task import MultiTaskPolicy as MultiTaskPolicy
from .policy.networks import CNN as CNN, MLP as MLP
from .policy.policy import Policy as Policy
from .policy.team import Team as Team
from .reports.export_result import ExportResult as ExportResult
from .reports.meta_result import MetaResult as MetaResult
from .reports.multi_task_result import MultiTaskResult as MultiTaskResult
from .reports.results import (
    Comparison as Comparison,
    DistillResult as DistillResult,
    Evaluation as Evaluation,
    Stage as Stage,
    TrainResult as TrainResult,
)
from .reports.shrink_result import ShrinkResult as ShrinkResult, Trial as Trial
from .reports.stress_result import StressResult as StressResult
from .reports.sweep_result import SweepResult as SweepResult
from .reports.teach_results import TeachResult as TeachResult
from .reports.team_results import TeamEvaluation as TeamEvaluation, TeamResult as TeamResult
from .rl.dqn import DQNConfig as DQNConfig
from .rl.gasil import GASILConfig as GASILConfig
from .rl.gumbel_td3 import GumbelTD3Config as GumbelTD3Config
from .rl.learners import learner as learner
from .rl.ppo import PGConfig as PGConfig, PPOConfig as PPOConfig
from .rl.sac import SACConfig as SACConfig
from .rl.td3 import DDPGConfig as DDPGConfig, TD3Config as TD3Config
from .teaching.config import (
    MAMLConfig as MAMLConfig,
    TeachingConfig as TeachingConfig,
    TeamConfig as TeamConfig,
)
from .teaching.team_learner import sync_agent as sync_agent, team_learner as team_learner
