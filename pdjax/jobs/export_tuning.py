"""Quantisation-aware fine-tuning, for a policy that rounding has cost return."""

import jax
import numpy as np
from jax import Array

from pdjax.core import losses
from pdjax.core.seeds import Stream
from pdjax.distillation.config import SupervisedConfig
from pdjax.distillation.supervised import supervised_distillation
from pdjax.envs.base import Env
from pdjax.evaluation.evaluator import MOST_EPISODES, RANDOM, TEACHER
from pdjax.evaluation.share_kept import lead_over_floor
from pdjax.evaluation.statistics import standard_error
from pdjax.formats.export import int8
from pdjax.jobs.evaluate import POLICY, evaluator_for, measure
from pdjax.jobs.phases import trained_aside
from pdjax.policy.heads import Head, Prediction
from pdjax.policy.networks import FeedForward
from pdjax.policy.policy import Policy
from pdjax.policy.spaces import Discrete
from pdjax.runtime.context import Runtime
from pdjax.runtime.progress import Progress

_TOLERANCE = 0.01  # Of the float policy's lead over the floor.
_ROUNDS = 24
_LEARNING_RATE = 3e-4


def recover(
    rounded: Policy,
    grid: int8.Grid,
    policy: Policy,
    env: Env,
    seed: int,
    runtime: Runtime,
    progress: Progress,
) -> tuple[Policy, str | None]:
    """The better int8 policy on validation episodes, and a note if there were two."""
    evaluator = evaluator_for(env.exact, [policy])

    def returns(student: Policy, *players: str) -> list[np.ndarray]:
        wanted = dict.fromkeys(players, MOST_EPISODES)
        played = measure(runtime, evaluator, student, wanted, seed, stream=Stream.VALIDATION)
        return list(map(played.returns, players))

    progress.show("validating int8")
    plain, wanted, random = returns(rounded, POLICY, TEACHER, RANDOM)
    lost = (wanted - plain).mean()
    if lost <= standard_error(wanted - plain):  # No more than chance would give.
        return rounded, None
    lead = lead_over_floor(wanted, random)[0]
    if lead <= 0 or lost <= _TOLERANCE * lead:
        return rounded, None
    tuned = fine_tune(rounded, grid, policy, env, seed, runtime, progress)
    progress.show("validating the fine-tuned int8")
    gained = (returns(tuned, POLICY, RANDOM)[0] - plain).mean()
    note = f"Rounding lost {lost / lead:.1%} on validation episodes, and fine-tuning "
    if gained <= 0:
        return rounded, note + "did no better, so it was not used."
    return tuned, note + f"won back {gained / lead:.1%}."


def fine_tune(
    rounded: Policy,
    grid: int8.Grid,
    policy: Policy,
    env: Env,
    seed: int,
    runtime: Runtime,
    progress: Progress,
) -> Policy:
    """`rounded`, trained to act like `policy` while its weights stay int8."""
    assert isinstance(policy.network, FeedForward)
    config = SupervisedConfig(
        learning_rate=_LEARNING_RATE,
        loss=_tempered_kl if isinstance(policy.action_space, Discrete) else None,
        first_stage_rounds=_ROUNDS,
    )
    config = config.with_options(max_samples=_ROUNDS * config.samples_per_round)
    start = rounded.replace(network=int8.Rounding(policy.network.module, grid))
    recipe = jax.tree_util.Partial(supervised_distillation, policy, env, config, start)
    tuned, _ = trained_aside(runtime, recipe, config, "fine-tuning", seed, progress)
    params = jax.tree.map(np.asarray, tuned.params)
    return rounded.replace(params=jax.device_put(int8.nearest(params, grid)))


def _tempered_kl(student: Prediction, teacher: Prediction, _: Head, temperature: Array) -> Array:
    """Both sides are tempered, so that the policy's own scores are already the best answer."""
    kl = losses.policy_kl(student.location / temperature, teacher.location / temperature)
    return kl.reshape(len(kl), -1).sum(-1)
