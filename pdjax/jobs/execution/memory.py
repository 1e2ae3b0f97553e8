"""Refusing a learner whose arrays cannot fit on the device, before anything is compiled."""

import jax
import psutil

from pdjax.core.store import row_bytes
from pdjax.envs.base import Env
from pdjax.errors import InputError
from pdjax.rl.config import LearnerConfig, OffPolicyConfig
from pdjax.rl.gasil import GASILConfig
from pdjax.rl.off_policy import example_transition, replay_capacity

_USABLE_SHARE = 0.75  # The rest is for networks, physics and the program itself.


def device_bytes() -> int:
    statistics = jax.local_devices()[0].memory_stats() or {}
    return int(statistics.get("bytes_limit", psutil.virtual_memory().total))


def usable_bytes() -> int:
    return int(_USABLE_SHARE * device_bytes())


def check_room(what: str, needed: int, fix: str) -> None:
    if needed > usable_bytes():
        raise _no_room(what, needed, fix)


def _no_room(what: str, needed: int, fix: str) -> InputError:
    room = _size(usable_bytes())
    return InputError(f"{what} {_size(needed)}, and the device has room for {room}. {fix}")


def check_fits(config: LearnerConfig, env: Env) -> None:
    example = example_transition(env.observation_space.size, env.action_space.size)
    row, room = row_bytes(example), usable_bytes()
    rows = 3 * config.samples_per_round  # Raw, cleaned and normalised.
    if isinstance(config, GASILConfig):
        steps = min(config.kept_steps, env.max_episode_steps)
        rows += steps * (config.best_episodes + config.num_envs)
    fix = "Lower num_envs or steps_per_round, or for gasil, best_episodes or kept_steps."
    check_room("A round needs", rows * row, fix)
    if isinstance(config, OffPolicyConfig):
        capacity, fitting = replay_capacity(config, example), room // row - rows
        if capacity > fitting:
            what = f"A replay of {capacity:,} transitions needs"
            raise _no_room(what, capacity * row, f"Set capacity to {fitting:,} or less.")
        if capacity >= 2**31:
            raise InputError(f"A replay holds under {2**31:,} transitions. Lower capacity.")


def _size(count: int) -> str:
    return f"{count / 2**30:,.1f} GiB"
