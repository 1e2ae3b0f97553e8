"""One Gymnasium environment as pdjax steps it, fairly even if its wrappers' statistics drift."""

import contextlib
import copy
import functools
import itertools
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium.wrappers import vector

from pdjax.envs.disturbances.kinds import Kind
from pdjax.envs.host.snapshots import Snapshot, frozen
from pdjax.envs.host.success import success_in

GymEnv = gym.Env[Any, Any]
PROBE_STEPS, _TIMED_STEPS = 200, 16
_FITTED_FROM = 100  # Samples in a normaliser's statistics.
_NORMALISERS = (
    gym.wrappers.NormalizeObservation,
    gym.wrappers.NormalizeReward,
    vector.NormalizeObservation,
    vector.NormalizeReward,
)
_BOOKKEEPING = ("gymnasium.wrappers.common", "gymnasium.wrappers.rendering")


class ProbeStep(NamedTuple):
    obs: Any
    reward: float
    done: bool


def layers_of(env: Any) -> list[Any]:
    """From the outermost wrapper to the task itself."""
    is_wrapper = isinstance(env, gym.Wrapper | gym.vector.VectorWrapper)
    return [env, *layers_of(env.env)] if is_wrapper else [env]


def name_of(env: Any) -> str:
    return getattr(env.spec, "id", None) or type(env.unwrapped).__name__


def time_limit(env: GymEnv) -> int | None:
    limits = [x for x in layers_of(env) if isinstance(x, gym.wrappers.TimeLimit)]
    return min((x._max_episode_steps for x in limits), default=None)


class Normalisers:
    """Gymnasium's and Stable-Baselines3's keep the statistics that they came with, if any."""

    def __init__(self, layers: list[Any]) -> None:
        self._switches = [(x, name) for x in layers if (name := _switch_if_fitted(x))]

    def frozen(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        learning = [switch for switch in self._switches if getattr(*switch)]
        try:
            for wrapper, name in learning:
                setattr(wrapper, name, False)
            return method(*args, **kwargs)
        finally:
            for wrapper, name in learning:
                setattr(wrapper, name, True)


class Simulator:
    """But for those of `Normalisers`, statistics drift as in the user's own loop.

    Once `find_drift` has seen them do so, an episode that is played again starts from the
    statistics that it first started from.
    """

    def __init__(self, env: GymEnv) -> None:
        self.env = env
        self.layers = [x for x in layers_of(env) if type(x).__module__ not in _BOOKKEEPING]
        self._normalisers = Normalisers(self.layers)
        self._histories: list[_History] = []
        self._first_probe: tuple[list[Snapshot], list[Any]] | None = None

    def reset(self, seed: int, is_measured: bool = False) -> Any:
        vars(self).pop("_simulation", None)  # It may build another model.
        for history in self._histories:
            history.begin(seed, is_measured)
        return self._normalisers.frozen(self.env.reset, seed=seed)[0]

    def step(
        self, action: Any, changes: np.ndarray | None = None
    ) -> tuple[Any, float, bool, bool, float]:
        """As Gymnasium's, with the episode's success in place of `info`."""
        is_plain = changes is None or not np.count_nonzero(changes)
        with contextlib.nullcontext() if is_plain else self._simulation.changed(changes):
            obs, reward, *ends, info = self._normalisers.frozen(self.env.step, action)
        reward = 0.0 if reward is None else np.asarray(reward).item()
        return obs, reward, bool(ends[0]), bool(ends[1]), success_in(info)

    @property
    def physical_kinds(self) -> tuple[Kind, ...]:
        return self._simulation.kinds if self._simulation else ()

    @functools.cached_property
    def _simulation(self) -> Any:
        if "mujoco" not in sys.modules:  # Then it has none, and the import is slow.
            return None
        from pdjax.envs.disturbances.models import Simulation

        return Simulation.within(self.env.unwrapped)

    def probe(self, seed: int = 0, steps: int = PROBE_STEPS) -> Iterator[ProbeStep]:
        """Random steps, and the starts between them, which the seed alone should decide."""
        actions, seeds = copy.deepcopy(self.env.action_space), itertools.count(1000 * seed)
        actions.seed(seed)
        done = True
        for _ in range(steps):
            if done:
                obs, reward, done = self.reset(next(seeds)), 0.0, False
            else:
                obs, reward, terminated, truncated, _ = self.step(actions.sample())
                done = terminated or truncated
            yield ProbeStep(obs, reward, done)

    def record(self, seed: int = 0, steps: int = PROBE_STEPS) -> list[Any]:
        return list(map(frozen, self.probe(seed, steps)))

    def step_seconds(self) -> float:
        """The median of a few, which a busy machine does not change."""
        times = [time.perf_counter() for _ in self.probe(steps=_TIMED_STEPS)]
        return float(np.median(np.diff(times)))

    def find_drift(self) -> bool:
        """Whether a probe goes otherwise than the first did, because of what the wrappers hold.

        Noise that ignores the seed changes a probe too, but rewinding does not undo that.
        """
        for history in self._histories:
            history.next_comparison()
        wrappers = self.layers[:-1]
        if self._histories or not wrappers:
            return bool(self._histories)
        now = [Snapshot([wrapper]) for wrapper in wrappers]
        first, steps = self._first_probe = self._first_probe or (now, self.record())
        if self.record() == steps:
            return False

        def replay(snapshots: list[Snapshot]) -> list[Any]:
            for snapshot in snapshots:
                snapshot.restore()
            return self.record()

        if replay(first) == steps:
            later = [Snapshot([wrapper]) for wrapper in wrappers] if first is now else now
            histories = []
            for index, wrapper in enumerate(wrappers):
                moved = replay([*first, later[index]])
                changes_rewards = [x[1:] for x in moved] != [x[1:] for x in steps]
                histories.append(_History(wrapper, lasts=changes_rewards or moved == steps))
            self._histories = histories
        for snapshot in now:
            snapshot.restore()
        return bool(self._histories)

    def forget(self) -> None:
        """At the end of a job, with the statistics as its newest episode left them."""
        for history in self._histories:
            history.resume()
        self._histories, self._first_probe = [], None


class _History:
    """A wrapper's statistics at the start of each measured episode, by its seed."""

    def __init__(self, wrapper: GymEnv, lasts: bool) -> None:
        """It `lasts` for the job unless it changes observations alone, which a policy in training
        has to see as they are now."""
        self._wrapper, self._lasts = wrapper, lasts
        self._starts: dict[int, Snapshot] = {}
        self._newest: Snapshot | None = None  # Set aside while episodes are played again.

    def begin(self, seed: int, is_measured: bool) -> None:
        if seed in self._starts:
            self._newest = self._newest or Snapshot([self._wrapper])
            self._starts[seed].restore()
            return
        self.resume()
        if is_measured:
            self._starts[seed] = Snapshot([self._wrapper])

    def resume(self) -> None:
        if self._newest is not None:
            self._newest.restore()
        self._newest = None

    def next_comparison(self) -> None:
        if not self._lasts:
            self._starts.clear()


def _switch_if_fitted(layer: Any) -> str | None:
    """The attribute that says whether a normaliser goes on learning."""
    if isinstance(layer, _NORMALISERS):
        switch = "update_running_mean"
    elif hasattr(layer, "normalize_obs") and "training" in vars(layer):  # VecNormalize.
        switch = "training"
    else:
        return None
    statistics = [vars(layer).get(name) for name in ("obs_rms", "return_rms", "ret_rms")]
    return switch if any(getattr(x, "count", 0) >= _FITTED_FROM for x in statistics) else None
