"""The environment protocol, and the episode bookkeeping that every engine shares."""

import abc
import copy
import dataclasses
import functools
import hashlib
from collections.abc import Hashable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pdjax.envs.callbacks import Guard, is_tracing
from pdjax.envs.disturbances.kinds import Kind
from pdjax.envs.masks import finite_rows, in_any_run, only, select
from pdjax.errors import InputError, require_count
from pdjax.policy.spaces import ActionSpace, Box, Group, Observation, Space
from pdjax.policy.task import TIME_FEATURE, Task

FALLBACK_EPISODE_STEPS = 30_000
_TIMED_PART = "observation"


class EnvState(NamedTuple):
    """A batch of running episodes."""

    obs: Observation  # What the policy acts on next.
    inner: Any  # The engine's own state.
    keys: Array  # One per episode; it alone decides that episode's randomness.
    time: Array
    owed: Array | None = None  # Reward that is being held back.
    changes: Array | None = None  # To the physics of the next step, if it has `physical_kinds`.


class Step(NamedTuple):
    """What one step of a batch gave."""

    final_obs: Observation  # Where the action led, before any reset.
    reward: Any  # An array, or for a team, a dict of them.
    terminated: Array
    truncated: Array
    faulty: Array  # A NaN or infinity went in or came out. Truncates, with zero reward.
    # A vector environment spent it on a reset. It is no transition, and so is marked faulty too.
    resetting: Array
    success: Array | None = None  # 1 or 0, as a host's `info` has it; or else NaN.

    @property
    def done(self) -> Array:
        return self.terminated | self.truncated


class Outcome(NamedTuple):
    """An engine's answer to a batch of actions."""

    inner: Any
    obs: Observation
    reward: Any
    terminated: Array
    truncated: Array | bool = False
    resetting: Array | bool = False
    success: Array | None = None


def _strongly_typed(tree: Any) -> Any:
    """Engines mix Python scalars into their state, whose weak types would force a retrace."""
    return jax.tree.map(lambda x: jax.lax.convert_element_type(x, x.dtype), tree)


class Env(abc.ABC):
    """A batch of episodes of one task. Its methods run under `jit` and `scan`.

    An engine supplies `_start` and `_advance`. An environment is a pytree, usually without
    leaves, so it can be passed into compiled functions.
    """

    name: str
    engine: str
    observation_space: Space
    action_space: ActionSpace
    max_episode_steps: int
    task: Task | None = None  # How to build this environment again, if plain data can say.
    notes: tuple[str, ...] = ()  # What a report should tell the user about it.
    episode_batch = 100  # How many evaluation episodes to run at once.
    skips_inactive = False  # Whether a part-filled batch of them is cheaper than a full one.
    steps_are_slow = False  # Whether one costs about as much as a gradient update.
    on_the_host = False  # Whether its steps are callbacks.
    pure = True  # Whether an `EnvState` is all of its state, so it can be batched and saved.
    has_reward = True
    physical_kinds: tuple[Kind, ...] = ()  # Of disturbance, that its engine can apply.
    width: int | None = None  # How many simulators it has, if batches must take turns at them.
    resource: Hashable = None  # Those simulators' identity, which another environment may share.
    truncates_itself = False  # Whether the engine's flags end episodes, whatever limit it states.
    wrappers: tuple[str, ...] = ()  # Of a Gymnasium environment, outermost first; then its class.
    step_bytes = 0  # The memory that a step of one episode works in, beyond its state.
    frames_per_second = 30.0
    time_feature = False
    reward_delay = 1
    _fingerprint: Hashable = None  # Of what it did when it was last `refreshed`.

    def __init_subclass__(cls) -> None:
        if hasattr(cls, "tree_flatten"):
            jax.tree_util.register_pytree_node_class(cls)
        else:
            jax.tree_util.register_static(cls)

    @abc.abstractmethod
    def _start(self, keys: Array) -> tuple[Any, Observation]:
        """The engine's state and the observations for one fresh episode per key."""

    @abc.abstractmethod
    def _advance(self, state: EnvState, action: Any, active: Array) -> Outcome:
        """One step with no reset. Rows that are not `active` may be skipped."""

    def _restart(self, inner: Any, keys: Array, mask: Array) -> tuple[Any, Observation]:
        """Like `_start` for the masked rows; the observations of other rows are ignored."""
        fresh, obs = self._start(keys)
        return select(mask, fresh, inner), obs

    def _expect_slow_steps_on_a_cpu(self) -> None:
        if jax.default_backend() == "cpu":
            self.steps_are_slow, self.episode_batch = True, 25

    def reset(self, keys: Array) -> EnvState:
        """Start one episode per key."""
        with jax.default_matmul_precision("highest"):
            inner, obs = self._start(keys)
        return self._started(inner, obs, keys)

    def _started(self, inner: Any, obs: Observation, keys: Array) -> EnvState:
        time = jnp.zeros(len(keys), jnp.int32)
        owed = jnp.zeros(len(keys), jnp.float32) if self.reward_delay > 1 else None
        return EnvState(self._observe(obs, time), _strongly_typed(inner), keys, time, owed)

    def advance(
        self, state: EnvState, action: Any, active: Array, cut: Array | bool = False
    ) -> tuple[EnvState, Step]:
        """Step without resetting, and truncate the rows that are `cut`.

        What comes back for a row that is not `active` is undefined.
        """
        usable = finite_rows(action)
        with jax.default_matmul_precision("highest"):
            outcome = self._advance(state, only(usable, action), active)
        time = state.time + 1
        obs = self._observe(outcome.obs, time)
        faulty = ~(usable & finite_rows((state.obs, obs, outcome.reward))) | outcome.resetting
        limit = max(self.max_episode_steps, self.truncates_itself * FALLBACK_EPISODE_STEPS)
        step = Step(
            final_obs=obs,
            reward=jax.tree.map(lambda x: x.astype(jnp.float32), only(~faulty, outcome.reward)),
            terminated=outcome.terminated.astype(bool) & ~faulty,
            truncated=(time >= limit) | outcome.truncated | faulty | cut,
            faulty=faulty,
            resetting=faulty & outcome.resetting,
            success=outcome.success,
        )
        owed = state.owed
        if owed is not None:
            owed += step.reward
            paid = jnp.where(step.done | (time % self.reward_delay == 0), owed, 0)
            step, owed = step._replace(reward=paid), owed - paid
        return EnvState(obs, _strongly_typed(outcome.inner), state.keys, time, owed), step

    def step(self, state: EnvState, action: Any) -> tuple[EnvState, Step]:
        """Step, and give each episode that ends a fresh start."""
        state, step = self.advance(state, action, jnp.ones(len(state.time), bool))
        return self.restart(state, step.done), step

    def restart(self, state: EnvState, mask: Array) -> EnvState:
        """Give the masked rows fresh starts. It costs nothing when there are none."""

        def restart(state: EnvState) -> EnvState:
            keys = jax.vmap(lambda key: jax.random.fold_in(key, np.uint32(2**31)))(state.keys)
            with jax.default_matmul_precision("highest"):
                inner, obs = self._restart(state.inner, keys, mask)
            time = jnp.zeros_like(state.time)
            obs, keys, time = select(
                mask, (self._observe(obs, time), keys, time), (state.obs, state.keys, state.time)
            )
            owed = None if state.owed is None else jnp.where(mask, 0, state.owed)
            return EnvState(obs, _strongly_typed(inner), keys, time, owed)

        if not is_tracing() and not isinstance(mask, jax.core.Tracer):  # `cond` would compile.
            return restart(state) if mask.any() else state
        restarted: EnvState = jax.lax.cond(in_any_run(mask), restart, lambda state: state, state)
        return restarted

    def unstarted(self, keys: Array) -> EnvState:
        """A batch for `restart` to fill. A loop that restarts anyway need not compile `reset`."""
        return jax.tree.map(jnp.zeros_like, jax.eval_shape(self.reset, keys))._replace(keys=keys)

    def true_obs(self, state: EnvState) -> Observation:
        """Before any noise."""
        return state.obs

    def release(self, state: EnvState) -> None:  # noqa: B027
        """Say that a batch will not be stepped again. Only host environments hold anything."""

    def interrupted(self, state: EnvState) -> Array | bool:
        """Whether another batch has taken its simulators, so that this one must restart."""
        return False

    def guard_with(self, guard: Guard | None) -> None:  # noqa: B027
        """Have its host code run under this guard."""

    def prepare_comparison(self) -> bool:
        """Before episodes that will be compared with others. Whether it has statistics that drift,
        which each episode's first player then moves, and the others meet as that one did."""
        return False

    def probe(self) -> dict[str, list[float]]:
        """Numbers, by name, that would be the same for this task in another process."""
        return {}

    @property
    def is_costly(self) -> bool:
        """Whether it is slow, and more episodes at once are no faster."""
        return self.steps_are_slow and self.on_the_host

    @property
    def exact(self) -> "Env":
        """The same task on an engine whose returns may be reported."""
        return self

    def with_time_feature(self) -> Self:
        """This task with `1 - t / max_episode_steps` appended to each observation.

        Of a dict, it goes after the part named "observation", as in the RL Zoo.
        """
        space = self.observation_space
        parts = dict(space.parts) if isinstance(space, Group) else {}
        vector = parts.get(_TIMED_PART, space)
        if not isinstance(vector, Box) or len(vector.shape) != 1:
            raise InputError(
                f'The time feature needs vector observations, or a dict with an "{_TIMED_PART}" '
                f"vector; {self} has {space}."
            )
        longer = Box((vector.size + 1,))
        wrapped = copy.copy(self)
        wrapped.time_feature = True
        wrapped.observation_space = Group.of(parts | {_TIMED_PART: longer}) if parts else longer
        wrapped.task = self.task and dataclasses.replace(self.task, wrappers=(TIME_FEATURE,))
        return wrapped

    def with_reward_delay(self, steps: int) -> Self:
        """This task with its rewards saved up, and paid every `steps` steps and at the end."""
        require_count("reward_delay", steps)
        wrapped = copy.copy(self)
        wrapped.reward_delay = steps
        return wrapped

    def _observe(self, obs: Observation, time: Array) -> Observation:
        if self.time_feature:
            remaining = 1 - time[:, None].astype(jnp.float32) / self.max_episode_steps
            is_dict = isinstance(self.observation_space, Group)
            longer = jnp.concatenate([obs[_TIMED_PART] if is_dict else obs, remaining], axis=1)
            obs = {**obs, _TIMED_PART: longer} if is_dict else longer
        return _strongly_typed(obs)

    def for_video(self) -> "Env":
        """The same task on an engine that can `draw`."""
        return self

    def for_replay(self) -> "Env":
        """As `for_video`, but a key must start the very episode that it does in `exact`."""
        return self.for_video()

    def draw(self, state: EnvState) -> np.ndarray:
        """An RGB picture of the batch's first episode."""
        raise InputError(f"{self} cannot be drawn, so it has no video.")

    def close(self) -> None:  # noqa: B027
        """Free spare simulators and what `draw` opened. The environment can still be used."""

    def _wrapped_like_self(self, other: "Env") -> "Env":
        return other.with_time_feature() if self.time_feature else other

    @functools.cached_property
    def cache_key(self) -> Hashable:
        """With its task, engine and wrappers, all that decides what it does. None if unknown."""
        return None

    def refreshed(self) -> Self:
        """A user's task as it is now. It shares compiled code only with those that do the same."""
        if self.cache_key is not None or not self.pure:
            return self
        fresh = copy.copy(self)
        fresh._fingerprint = fresh._take_fingerprint()
        return self if fresh._fingerprint is None else fresh

    def _take_fingerprint(self) -> Hashable:
        """A digest of its program, constants included. None if that calls host code."""

        def run(keys: Array) -> Any:
            return self.step(self.reset(keys), self.action_space.sample(keys[0], keys.shape))

        keys = jax.eval_shape(lambda: jax.random.split(jax.random.key(0), self.episode_batch))
        program = jax.jit(run).lower(keys).as_text()
        return None if "callback" in program else hashlib.sha256(program.encode()).digest()

    def _identity(self) -> Any:
        """Equal environments share their compiled code."""
        if self.cache_key is None and self._fingerprint is None:
            return id(self)
        sizes = self.max_episode_steps, self.episode_batch, self.reward_delay
        names = type(self), self.name, self.task, self.engine, self.time_feature
        spaces = self.observation_space, self.action_space
        return names, sizes, spaces, self.cache_key, self._fingerprint

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Env) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())

    def __str__(self) -> str:
        delay = f" with rewards every {self.reward_delay} steps" if self.reward_delay > 1 else ""
        return f"{self.task or self.name}{delay}"

    def __repr__(self) -> str:
        return f"Env({self} on {self.engine}: {self.observation_space} -> {self.action_space})"
