"""envpool's tasks. It can step and reset any of its rows, but takes seeds only as it is built."""

import ctypes
import functools
import sys
import warnings
from collections.abc import Hashable
from typing import Any

import numpy as np
import psutil

from pdjax.envs.host.identity import numeric_settings
from pdjax.envs.host.pool import (
    Batch,
    Controls,
    Description,
    Pool,
    Results,
    require_pictures,
    write_rows,
)
from pdjax.envs.host.success import successes
from pdjax.errors import InputError, require_choice, require_count, require_extra
from pdjax.machine import core_count, memory_bytes

# The first that fits is used. They are few, so that noise in a size seldom changes the choice.
_WIDTHS = 20, 10, 4, 2
_MOST_BYTES = 760 * 2**20
_EPISODES_PER_BUILD = 100
_MOST_ENVS = 4096
_LARGE_BYTES = 80 * 2**20  # Building one briefly takes thrice its size, so these are built in turn.
_NO_LIMIT = 2**31 - 1
_OWN_ARGUMENTS = "seed", "env_seed", "batch_size", "num_threads", "env_type"


def is_envpool(env: Any) -> bool:
    return hasattr(env, "all_env_ids") and hasattr(env, "async_reset")


def envpool_limit(env: Any) -> int | None:
    limit: int = env.config["max_episode_steps"]
    return limit if limit < _NO_LIMIT else None


class _Envpools(Pool[Batch]):
    engine = "envpool"
    _parts: list[Any]  # Pools of one size, which hold the rows in order.

    def _lend(self, count: int) -> Batch:
        return Batch(count, takes_turns=True)

    def _reset(
        self, batch: Batch, rows: np.ndarray, seeds: np.ndarray, obs: Any, is_measured: bool
    ) -> None:
        for part, first, ids in self._shares(rows):
            started, info = part.reset(ids)
            write_rows(obs, first + info["env_id"], started)

    def _step(self, batch: Batch, rows: np.ndarray, controls: Controls, out: Results) -> None:
        shares, (name, dtype) = self._shares(rows), self._action_field
        for part, first, ids in shares:
            # Left to infer the players' ids, envpool builds its whole config at each step.
            own = controls.actions[first + ids].astype(dtype, copy=False)
            part.send({name: own, "env_id": ids, "players.env_id": ids})
        for part, first, _ in shares:
            obs, *signals, info = part.recv()
            own = first + info["env_id"]
            write_rows(out.obs, own, obs)
            out.reward[own], out.terminated[own], out.truncated[own] = signals
            out.success[own] = successes(info, len(own))

    def _draw(self, batch: Batch) -> np.ndarray:
        require_pictures(self._parts[0], self.description.name)
        return np.asarray(self._parts[0].render(0)[0])

    @functools.cached_property
    def _action_field(self) -> tuple[str, Any]:
        *_, (name, spec) = self._parts[0].spec.action_array_spec.items()
        return name, spec.dtype

    def _shares(self, rows: np.ndarray) -> list[tuple[Any, int, np.ndarray]]:
        """Each part that holds any of them, its first row, and their ids within it."""
        if len(self._parts) > 1:
            return [(self._parts[row], row, np.zeros(1, np.int32)) for row in rows.tolist()]
        return [(self._parts[0], 0, rows.astype(np.int32))] if len(rows) else []


class GivenEnvpool(_Envpools):
    """The user's own, whose random numbers simply go on from one episode to the next."""

    def __init__(self, env: Any) -> None:
        super().__init__()
        name = env.config.get("task_name") or type(env).__name__.removesuffix("GymnasiumEnvPool")
        self._parts, self.description = [env], _described(env, name)
        self.width = self.episode_batch = len(env)
        self.notes = (
            f"An envpool object cannot be seeded again, so the players of {name} had different "
            'starts, which widens intervals. With a name such as "envpool:CartPole-v1" they share '
            "them.",
        )

    @property
    def resource(self) -> Hashable:
        return id(self._parts[0])

    def probe(self) -> dict[str, list[float]]:
        config = self._parts[0].config
        return numeric_settings({k: x for k, x in config.items() if "thread" not in k})

    def close(self) -> None:
        pass


class NamedEnvpool(_Envpools):
    """It is built again from its seeds whenever another batch takes its turn.

    That takes as long as a robot's episode, so a narrow pool plays several from each seed. Players
    then share the starts of a row until one of them ends an episode sooner than another.
    """

    def __init__(self, name: str, kwargs: dict[str, Any]) -> None:
        super().__init__()
        require_choice("envpool task", name, require_extra("envpool", "envpool").list_all_envs())
        if own := [x for x in _OWN_ARGUMENTS if x in kwargs]:
            raise InputError(f"pdjax sets envpool's {own[0]} itself. Leave it out.")
        self._name, self._kwargs, self._parts = name, dict(kwargs), []
        asked = self._kwargs.pop("num_envs", None)
        if asked is not None:
            require_count("num_envs", asked, most=_MOST_ENVS)
        example = self._build([0])
        self.description, process = _described(example, name), psutil.Process()
        _return_freed_memory()
        with_example = process.memory_info().rss
        del example
        _return_freed_memory()
        self._bytes = with_example - process.memory_info().rss  # A robot's meshes are in each copy.
        if asked and asked * self._bytes > memory_bytes():
            raise InputError(
                f"Each copy of {name} takes {self._bytes >> 20} MB, so {asked} do not fit in "
                "memory. Lower num_envs."
            )
        fitting = next((x for x in _WIDTHS if x * self._bytes <= _MOST_BYTES), _WIDTHS[-1])
        self.width, self.steps_are_slow = asked or fitting, fitting < _WIDTHS[0]
        played = _EPISODES_PER_BUILD if self.steps_are_slow else self.episode_batch
        self.episode_batch = max(played, self.width)

    def _reset(
        self, batch: Batch, rows: np.ndarray, seeds: np.ndarray, obs: Any, is_measured: bool
    ) -> None:
        if self._is_waiting(batch):
            self._free()
            listed = (seeds >> 1).tolist()
            for own in [[x] for x in listed] if self._bytes > _LARGE_BYTES else [listed]:
                self._parts.append(self._build(own))
                _return_freed_memory()
        super()._reset(batch, rows, seeds, obs, is_measured)

    def close(self) -> None:
        if not self._batches:
            self._free()

    def _free(self) -> None:
        self._interrupt()
        self._parts = []
        _return_freed_memory()

    def _build(self, seeds: list[int]) -> Any:
        import envpool

        sizes = {"num_envs": len(seeds), "num_threads": min(len(seeds), core_count())}
        try:
            return envpool.make_gymnasium(self._name, seed=seeds, **sizes, **self._kwargs)
        except (TypeError, ValueError, RuntimeError, AssertionError) as error:
            cause = str(error).partition("\n")[0]
            raise InputError(
                f"envpool cannot build {self._name} with {self._kwargs}: {cause}"
            ) from None


def _described(env: Any, name: str) -> Description:
    if not hasattr(env, "single_action_space"):
        raise InputError(f'Build {name} with env_type="gymnasium".')
    if env.is_async:
        raise InputError(
            f"Build {name} without a batch_size, so that each step waits for all rows."
        )
    if env.config["max_num_players"] > 1:
        raise InputError(f"{name} has several players, and pdjax can play only one.")
    step = env.config.get("ctrl_dt")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*precision lowered")
        spaces = env.observation_space, env.action_space
    return Description(name, *spaces, envpool_limit(env), step and 1 / step)


def _return_freed_memory() -> None:
    """glibc keeps what each of envpool's threads has freed: a gigabyte, after a few builds."""
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)
