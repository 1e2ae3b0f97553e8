"""The user's vector environment, which steps all of its rows at once and may reset them itself.

A measured episode starts with a seeded reset of every row, and each row counts only its first
episode after that. So returns do not depend on the autoreset mode, or favour short episodes.
"""

import dataclasses
import numbers
import sys
from collections.abc import Hashable, Mapping
from typing import Any

import gymnasium as gym
import jax
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from pdjax.envs.host.envpools import envpool_limit, is_envpool
from pdjax.envs.host.identity import constructor_settings, numeric_settings
from pdjax.envs.host.pool import (
    Batch,
    Controls,
    Description,
    Pool,
    Results,
    require_pictures,
    write_rows,
)
from pdjax.envs.host.simulator import Normalisers, layers_of, name_of
from pdjax.envs.host.stable_baselines import FromStableBaselines
from pdjax.envs.host.success import successes
from pdjax.errors import InputError
from pdjax.policy.spaces import is_tensor

_OF_SINGLE_ENVS = SyncVectorEnv, AsyncVectorEnv
_LIMIT = "_max_episode_steps"  # Of Gymnasium's TimeLimit.


def is_vector(env: Any) -> bool:
    """Isaac Lab's are `gymnasium.Env`s that have a batch in each array."""
    if isinstance(env, gym.Env):
        return hasattr(env.unwrapped, "num_envs") and hasattr(env.unwrapped, "single_action_space")
    return isinstance(env, VectorEnv)


@dataclasses.dataclass(eq=False)
class _Rows(Batch):
    latest: Any = None  # The observations that the environment last gave, after its own resets.


class VectorPool(Pool[_Rows]):
    skips_inactive = False
    width: int

    def __init__(self, env: Any) -> None:
        super().__init__()
        self._env, core = env, env.unwrapped
        if getattr(core, "closed", False):
            raise InputError(f"{name_of(env)} has been closed. Build it again.")
        self.width = self.episode_batch = int(core.num_envs)
        self._layers = core.layers if isinstance(core, FromStableBaselines) else layers_of(env)
        inner = [x for each in getattr(core, "envs", ()) for x in layers_of(each)]
        self._normalisers = Normalisers([*self._layers, *inner])
        outer = env if isinstance(env, VectorEnv) else core
        self.description = Description(
            name_of(env),
            outer.single_observation_space,
            outer.single_action_space,
            _time_limit(core),
            env.metadata.get("render_fps"),
            tuple(type(layer).__name__ for layer in self._layers),
        )
        mode = _declared_mode(env)
        usual = AutoresetMode.NEXT_STEP if isinstance(env, VectorEnv) else AutoresetMode.SAME_STEP
        self._mode, self._is_assumed = AutoresetMode(mode or usual), mode is None
        is_copied = isinstance(core, AsyncVectorEnv) and not core.shared_memory
        if is_copied and self._mode is not AutoresetMode.SAME_STEP:
            raise InputError(
                "With shared_memory=False, Gymnasium's AsyncVectorEnv does not forget at a reset "
                "that an episode had ended. Leave that out, or use AutoresetMode.SAME_STEP."
            )
        # Others may take a `reset_mask`, ignore it and reset every row.
        self._resets_rows = self._mode is AutoresetMode.DISABLED or type(env) in _OF_SINGLE_ENVS
        self._device: Any = None  # Of its tensors, if it works in torch's.
        self._unstepped, self._ended, self._truncated = np.zeros((3, self.width), bool)

    @property
    def resource(self) -> Hashable:
        return id(self._layers[-1])

    def _lend(self, count: int) -> _Rows:
        return _Rows(count, takes_turns=True)

    def _reset(
        self, batch: _Rows, rows: np.ndarray, seeds: np.ndarray, obs: Any, is_measured: bool
    ) -> None:
        """A row that cannot be reset now goes on from where it is."""
        if self._is_waiting(batch):
            started, _ = self._normalisers.frozen(self._env.reset, seed=self._seed(seeds))
            first = jax.tree.leaves(started)[0]
            self._device = first.device if is_tensor(first) else None
            self._unstepped[:], self._ended[:], self._truncated[:] = True, False, False
            batch.latest = jax.tree.map(np.empty_like, obs)
            write_rows(batch.latest, ..., _numpy(started, slice(batch.count)))
        elif self._resets_rows:
            self._reset_rows(batch, rows[~self._unstepped[rows]])
        write_rows(obs, ..., batch.latest)

    def _seed(self, seeds: np.ndarray) -> list[int] | int | None:
        if isinstance(self._env.unwrapped, _OF_SINGLE_ENVS):
            return list(map(int, np.resize(seeds, self.width)))
        if is_envpool(self._env.unwrapped):
            return None
        return int(np.random.SeedSequence(seeds).generate_state(1)[0] >> 1)

    def _reset_rows(self, batch: _Rows, rows: np.ndarray) -> None:
        if len(rows):
            options = {"reset_mask": np.isin(np.arange(self.width), rows)}
            started, _ = self._normalisers.frozen(self._env.reset, options=options)
            self._unstepped[rows], self._ended[rows] = True, False
            own = rows[rows < batch.count]
            write_rows(batch.latest, own, _numpy(started, own))

    def _step(self, batch: _Rows, rows: np.ndarray, controls: Controls, out: Results) -> None:
        if self._mode is AutoresetMode.DISABLED:  # Idle rows are stepped too.
            self._reset_rows(batch, self._ended.nonzero()[0])
        sent = controls.actions[np.arange(self.width) % batch.count]
        if self._device is not None:
            sent = sys.modules["torch"].as_tensor(sent, device=self._device)
        obs, reward, *flags, info = self._normalisers.frozen(self._env.step, sent)
        reward = np.zeros(self.width) if reward is None else _numpy(reward).reshape(self.width)
        terminated, truncated = (_numpy(x).reshape(self.width).astype(bool) for x in flags)
        final = (
            info.get("final_obs", info.get("final_observation"))
            if info and isinstance(info, Mapping)
            else None
        )
        if self._is_assumed:
            self._check_mode(reward, terminated, truncated, final is not None)
        done, own = terminated | truncated, slice(batch.count)
        signals = reward, terminated, truncated, self._ended, successes(info, self.width, _numpy)
        for column, values in zip(out[1:], signals, strict=True):
            column[:] = values[own]
        write_rows(out.obs, ..., _numpy(obs, own))
        before, batch.latest = batch.latest, jax.tree.map(np.copy, out.obs)
        if self._mode is not AutoresetMode.SAME_STEP:
            self._unstepped, self._ended = self._ended, done
            return
        self._unstepped = done
        for row in done[own].nonzero()[0].tolist():
            write_rows(out.obs, row, _row_of(before if final is None else final, row))
            if final is None and not self.notes:
                self.notes = (
                    f'{self.description.name} gives no "final_obs" in its info, so the one before '
                    "stands for the last observation of each episode. Returns are not affected.",
                )

    def _check_mode(
        self, reward: np.ndarray, terminated: np.ndarray, truncated: np.ndarray, has_final: bool
    ) -> None:
        """A reset earns nothing and ends nothing, and a new episode is not yet out of time."""
        if has_final and not self._ended.any():
            self._mode, self._is_assumed = AutoresetMode.SAME_STEP, False
        elif np.any(self._ended & ((reward != 0) | terminated) | self._truncated & truncated):
            when = "next" if self._mode is AutoresetMode.NEXT_STEP else "same"
            raise InputError(
                f"{self.description.name} does not say how it resets, and it does not do so in the "
                f'{when} step. Set its metadata["autoreset_mode"] to a gymnasium.vector.'
                "AutoresetMode."
            )
        self._truncated = truncated

    def _draw(self, batch: _Rows) -> np.ndarray:
        require_pictures(self._env, self.description.name)
        pictures = self._env.render()
        is_one = not isinstance(pictures, list | tuple) and pictures.ndim == 3
        return np.asarray(_numpy(pictures if is_one else pictures[0]))

    def probe(self) -> dict[str, list[float]]:
        return numeric_settings(constructor_settings(self._layers))

    def close(self) -> None:
        pass


def _declared_mode(env: Any) -> Any:
    """SyncVectorEnv writes its mode in the metadata of a class, where others then find it."""
    metadata = {} if env.metadata is gym.Env.metadata else env.metadata
    return getattr(env.unwrapped, "autoreset_mode", None) or metadata.get("autoreset_mode")


def _time_limit(core: Any) -> int | None:
    if isinstance(core, _OF_SINGLE_ENVS):
        return max(core.get_attr(_LIMIT)) if all(core.call("has_wrapper_attr", _LIMIT)) else None
    if is_envpool(core):
        return envpool_limit(core)
    stated = [getattr(x, "max_episode_steps", None) for x in (core, core.spec)]
    stated.append(getattr(core, "max_episode_length", None))  # Isaac Lab's name.
    return next((int(x) for x in stated if isinstance(x, numbers.Integral) and int(x) > 0), None)


def _numpy(batch: Any, rows: Any = ...) -> Any:
    if isinstance(batch, Mapping):
        return {key: _numpy(part, rows) for key, part in batch.items()}
    if isinstance(batch, tuple) and rows is not ...:
        return tuple(_numpy(part, rows) for part in batch)
    return np.asarray(batch.detach().cpu() if is_tensor(batch) else batch)[rows]


def _row_of(final: Any, row: int) -> Any:
    """Final observations come as a batch, or as a sequence that has None for other rows."""
    return final[row] if isinstance(final, list) else _numpy(final, row)
