"""Every learner by name, and which actions each can serve."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from pdjax.core.algorithm import Algorithm
from pdjax.envs.base import Env
from pdjax.errors import InputError, require_choice
from pdjax.policy.policy import Policy
from pdjax.policy.spaces import ActionSpace, Box, Discrete
from pdjax.rl import config as configs
from pdjax.rl.config import LearnerConfig
from pdjax.rl.dqn import dqn
from pdjax.rl.gasil import gasil
from pdjax.rl.networks import Networks
from pdjax.rl.on_policy import on_policy
from pdjax.rl.sac import sac
from pdjax.rl.td3 import gumbel_td3, td3

_SERVES: dict[str, Callable[[ActionSpace], bool]] = {
    "any": lambda space: True,
    "discrete": lambda space: isinstance(space, Discrete),
    "single discrete": lambda space: isinstance(space, Discrete) and not space.shape,
    "bounded real": lambda space: isinstance(space, Box) and bool(np.isfinite(space.bounds).all()),
}


class _Learner(NamedTuple):
    config: LearnerConfig
    build: Callable[[Env, Any, Networks], Algorithm]
    actions: str


_LEARNERS = {
    learner.config.name: learner
    for learner in (
        _Learner(configs.PPOConfig(), on_policy, "any"),
        _Learner(configs.PGConfig(), on_policy, "any"),
        _Learner(configs.GASILConfig(), gasil, "any"),
        _Learner(configs.DQNConfig(), dqn, "single discrete"),
        _Learner(configs.TD3Config(), td3, "bounded real"),
        _Learner(configs.DDPGConfig(), td3, "bounded real"),
        _Learner(configs.GumbelTD3Config(), gumbel_td3, "discrete"),
        _Learner(configs.SACConfig(), sac, "bounded real"),
    )
}


def names_learner(subject: object) -> bool:
    return isinstance(subject, LearnerConfig) or (isinstance(subject, str) and subject in _LEARNERS)


def config_for(algorithm: str | LearnerConfig) -> LearnerConfig:
    if isinstance(algorithm, LearnerConfig):
        return algorithm
    require_choice("algorithm", algorithm, _LEARNERS)
    return _LEARNERS[algorithm].config


def learner(algorithm: str | LearnerConfig, env: Env, init: Policy | None = None) -> Algorithm:
    """The pure `(init, step)` pair for a name or a config. `step` is one round.

    `state.policy` is the current policy. The metrics are the mean `loss` (NaN for a round that
    diverged and was undone), the count of `faulty` samples, and the count of `episodes` that
    ended with the sum of their `returns`.
    """
    config = config_for(algorithm)
    require_choice("learner for one agent", config.name, _LEARNERS)
    _, build, actions = _LEARNERS[config.name]
    if not _SERVES[actions](env.action_space):
        able = [name for name, each in _LEARNERS.items() if _SERVES[each.actions](env.action_space)]
        raise InputError(
            f"{config.name} needs {actions} actions, but {env} takes {env.action_space}. "
            f"Choose from: {', '.join(able)}."
        )
    return build(env, config, Networks(env, config, init))
