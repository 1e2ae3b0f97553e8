"""Choosing a run's plan and the defaults that go with it, and checking that it fits in memory.

A CPU pays for each environment step, so the narrow plan takes few, in a few environments. An
accelerator pays for each step in sequence, so the wide plan takes thousands at once.
"""

import dataclasses
import inspect
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import optax

from pdjax.core.config import (
    MAX_BYTES,
    MAX_ENVS,
    MAX_ROUND_SAMPLES,
    MAX_SAMPLES,
    MAX_STEPS_PER_ROUND,
    Config,
    Settings,
    hashable,
)
from pdjax.core.store import Store, row_bytes
from pdjax.envs.base import Env
from pdjax.envs.disturbed import DisturbedEnv
from pdjax.errors import InputError, option, require_count
from pdjax.evaluation.calibration import EPISODE_STEPS
from pdjax.jobs import supervised_defaults
from pdjax.policy.policy import Policy
from pdjax.runtime import devices, memory
from pdjax.runtime.context import Runtime
from pdjax.runtime.job import Recipe
from pdjax.runtime.learners import host_parts, parts_of, state_shapes
from pdjax.runtime.settings import FREE_TO_CHANGE

WIDE_FROM = 256  # Environments.
_FEWEST_ROUNDS = 48  # That a given max_samples should last for.
_STORE_SHARE = 1 / 8  # Of an accelerator's usable memory.


def configured[SettingsT: Settings](
    runtime: Runtime, base: SettingsT, options: Mapping[str, Any]
) -> SettingsT:
    """For an algorithm that has no plan."""
    given = _given(base, options)
    saved = _saved(runtime, base, given)
    return _recorded(runtime, base, base.with_options(**saved, **options), given)


def planned[ConfigT: Config](
    runtime: Runtime,
    base: ConfigT,
    options: Mapping[str, Any],
    envs: Sequence[Env],
    recipe_for: Callable[[ConfigT], Recipe],
    narrow: Mapping[str, Any] | None = None,
) -> ConfigT:
    """`base` with the user's `options`, and with its plan's defaults for the other settings.

    `envs` are those that it trains in. `narrow` holds the job's own defaults for that plan.
    """
    _require_apart(envs)
    given = _given(base, options)
    saved, on_the_host = _saved(runtime, base, given), bool(host_parts((envs, recipe_for)))
    teachers = parts_of(recipe_for, Policy)
    fewer_labels = supervised_defaults.for_slow_teachers(base, given, teachers)
    narrow = {**(narrow or {}), **_undeclared(base, fewer_labels)}
    common = supervised_defaults.for_teachers_inputs(base, teachers, envs)
    common = _undeclared(base, common | supervised_defaults.for_memory(base, given))
    disturbed = bool(parts_of(recipe_for, DisturbedEnv))
    planner = _Planner(base, given, saved, envs, narrow, common, on_the_host, disturbed)
    config, asked = planner.config(), given.get("num_envs")
    with runtime.compiler.building():
        recipe_for(_folded(config, envs))()  # Refuses what the algorithm cannot do.
        first = need = _Need.of(config, recipe_for, envs)
        while need.total > memory.usable_bytes():
            need.check_store(config, "capacity" in given)
            width = config.num_envs
            config = planner.config(_power_of_two(width * memory.usable_bytes() // need.total))
            if config.num_envs == width or not envs:
                sizes = ", ".join(map(option, ("steps_per_round", "batch_size", "capacity")))
                fix = f"Lower {sizes} or the networks' sizes."
                what = f"Even with {option('num_envs', width)}, a run needs"
                raise memory.no_room(what, need.total, fix)
            need = _Need.of(config, recipe_for, envs)
    if asked is not None and config.num_envs < asked:
        wanted = option("num_envs", asked)
        fix = f"Lower {option('num_envs')} to {config.num_envs} or less."
        if need is first or asked > MAX_ENVS:
            raise InputError(f"{wanted} is more than can run at once here. {fix}")
        raise memory.no_room(f"{wanted} needs", first.total, fix)
    if any(store.capacity > MAX_SAMPLES for store in need.stores):
        raise InputError(
            f"A store holds at most {MAX_SAMPLES:,} samples. Lower {option('capacity')}."
        )
    return _folded(_recorded(runtime, base, config, given), envs)


def _folded[ConfigT: Config](config: ConfigT, envs: Sequence[Env]) -> ConfigT:
    """A fixed number of simulators take all of a round's steps between them."""
    if (width := _width(envs)) is None:
        return config
    samples, count = config.samples_per_round, min(width, config.num_envs)
    if width < WIDE_FROM and not any(env.skips_inactive for env in envs):  # Idle rows cost as much.
        fewest_steps = getattr(config, "memory", None) and getattr(config, "sequence_length", 1)
        count = max(count, min(width, samples // (fewest_steps or 1)))
    steps = min(samples // count, MAX_STEPS_PER_ROUND)
    return config.with_options(num_envs=count, steps_per_round=steps)


def _width(envs: Sequence[Env]) -> int | None:
    return min((env.width for env in envs if env.width), default=None)


def _require_apart(envs: Sequence[Env]) -> None:
    for one, other in itertools.combinations(envs, 2):
        if one.resource is not None and one.resource == other.resource:
            raise InputError(
                f"{one} and {other} share state, so they cannot be trained in side by side. Give "
                "each task an environment of its own."
            )


def narrow_defaults(
    base: Config, options: Mapping[str, Any], envs: Sequence[Env], teachers: Sequence[Policy]
) -> dict[str, Any]:
    given = _given(base, options)
    return _undeclared(base, supervised_defaults.by_cost(base, given, teachers, envs))


def round_bytes(config: Config, envs: Sequence[Env]) -> int:
    """What a round works in beside its state: its samples, the physics and an update's batch."""
    layers = sum(config.hidden) + sum(getattr(config, "critic_hidden", ()))
    needed = 3 * 4 * config.batch_size * layers
    for env in envs:
        step = 4 * (2 * env.observation_space.size + env.action_space.size + 2)
        needed += 3 * step * config.samples_per_round  # Raw, cleaned and normalised.
        needed += env.step_bytes * config.num_envs
    return needed


class _Need(NamedTuple):
    stores: list[Store]  # Their shapes.
    others: int  # Bytes.

    @classmethod
    def of(cls, config: Any, recipe_for: Callable[[Any], Recipe], envs: Sequence[Env]) -> "_Need":
        shapes = state_shapes(recipe_for(_folded(config, envs)))
        stores = parts_of(shapes, Store)
        rest = memory.tree_bytes(shapes) - memory.tree_bytes(stores)
        # Stores are updated in place. The rest is copied by a chunk, and again by each step.
        return cls(stores, 3 * rest + round_bytes(config, envs))

    @property
    def total(self) -> int:
        return memory.tree_bytes(self.stores) + self.others

    def check_store(self, config: Config, is_given: bool) -> None:
        """Refuse a capacity that is the cause."""
        if not self.stores or not (is_given or memory.tree_bytes(self.stores) > 2 * self.others):
            return
        row = sum(row_bytes(store.rows) for store in self.stores)
        if (fitting := (memory.usable_bytes() - self.others) // row) >= config.samples_per_round:
            what = f"A store of {self.stores[0].capacity:,} samples needs"
            fix = f"Set {option('capacity')} to {fitting:,} or less."
            raise memory.no_room(what, self.total, fix)


@dataclasses.dataclass(frozen=True)
class _Planner:
    base: Any
    given: Mapping[str, Any]  # The options, and the fields that `base` was given.
    saved: Mapping[str, Any]  # What was chosen for the checkpoint that is being resumed.
    envs: Sequence[Env]
    narrow: Mapping[str, Any]
    common: Mapping[str, Any]  # Defaults for either plan.
    on_the_host: bool  # Whether a task or a teacher is.
    disturbed: bool

    def config(self, most_envs: int = MAX_ENVS) -> Any:
        given = dict(self.given)
        # The planning below must meet only sound values. These two depend on its outcome.
        later = {"num_envs": 1, "max_samples": MAX_SAMPLES}
        checked = self.base.with_options(**{**self.narrow, **given, **later})
        if "max_samples" in given:
            require_count("max_samples", given["max_samples"])
            checked = checked.replace(max_samples=given["max_samples"])
        if "steps_per_round" in given:
            most_envs = min(most_envs, MAX_ROUND_SAMPLES // checked.steps_per_round)
        if "num_envs" in given:
            require_count("num_envs", given["num_envs"], most=MAX_BYTES)
            given["num_envs"] = min(given["num_envs"], most_envs)
        chosen = {**self.narrow, "plan": "narrow", "num_envs": min(self.base.num_envs, most_envs)}
        if width := self._wide_width(checked, given.get("num_envs"), most_envs):
            chosen = self._wide(self.base.replace(**{k: getattr(checked, k) for k in given}), width)
        chosen |= {**self.common, **self._store()}
        return self.base.with_options(**{**chosen, **self.saved, **given})

    def _wide_width(self, config: Config, asked: int | None, most_envs: int) -> int | None:
        """Or None, for the narrow plan."""
        plan, usual = self.saved.get("plan", config.plan), config.accelerator_envs
        fixed = _width(self.envs)
        is_narrow = fixed is not None and fixed < WIDE_FROM
        if plan == "narrow" or not self.envs or usual is None or is_narrow:
            if plan == "wide":
                few = "A single simulator" if fixed == 1 else f"A batch of {fixed} simulators"
                whose = few if is_narrow else "This job"
                raise InputError(f"{whose} has no wide plan. Leave {option('plan')} out.")
            return None
        if fixed is not None and asked is None:
            return min(fixed, most_envs)
        if plan == "wide":
            return asked or min(usual, most_envs)
        if asked is not None:
            return asked if asked >= WIDE_FROM else None
        on_device = devices.on_an_accelerator() and not self.on_the_host
        # These were chosen for a few environments.
        if not on_device or self.given.keys() & {"steps_per_round", "capacity"}:
            return None
        width = min(usual, most_envs)
        if "max_samples" in self.given:
            steps = config.wide_steps(*self._steps)[-1]
            width = min(width, _power_of_two(config.max_samples // (_FEWEST_ROUNDS * steps)))
        return width if width >= WIDE_FROM else None

    def _wide(self, config: Config, width: int) -> dict[str, Any]:
        steps = config.steps_per_round
        if "steps_per_round" not in self.given:
            suitable, limits = config.wide_steps(*self._steps), [MAX_ROUND_SAMPLES]
            limits += [self.given["capacity"]] if "capacity" in self.given else []
            limits += [config.max_samples // _FEWEST_ROUNDS] if "max_samples" in self.given else []
            steps = max(min(suitable[-1], min(limits) // width), suitable[0])
        sizes: dict[str, Any] = {"plan": "wide", "num_envs": width, "steps_per_round": steps}
        return sizes | config.replace(**sizes).wide_options(*self._steps)

    def _store(self) -> dict[str, Any]:
        if "capacity" in self.given or "capacity" in _declared(self.base):
            return {"store_bytes": MAX_BYTES}
        if devices.on_an_accelerator() and not self.saved:
            share = _STORE_SHARE / max(len(self.envs), 1)
            return {"store_bytes": devices.agreed(int(share * memory.usable_bytes()) >> 20) << 20}
        return {}

    @property
    def _steps(self) -> tuple[int, ...]:
        """Of an episode; and those in sequence that any calibration usually takes."""
        episode = max(env.max_episode_steps for env in self.envs)
        calibration = sum(2 * min(env.max_episode_steps, EPISODE_STEPS) for env in self.envs)
        return (episode, calibration) if self.disturbed else (episode,)


def _given(base: Settings, options: Mapping[str, Any]) -> dict[str, Any]:
    given = {name: hashable(x) for name, x in (base.given_fields() | dict(options)).items()}
    if isinstance(given.get("optimizer"), optax.GradientTransformation):
        usual = getattr(type(base), "learning_rate", None)
        if "learning_rate" in options or given.get("learning_rate", usual) != usual:
            raise InputError(
                f"An optax optimizer has its own rate. Leave {option('learning_rate')} out."
            )
    return {k: x for k, x in given.items() if (k, x) not in (("plan", "auto"), ("capacity", None))}


def _saved(runtime: Runtime, base: Settings, given: Mapping[str, Any]) -> dict[str, Any]:
    """A resumed job keeps the defaults that it had, even on another device or release.

    If the user now sets one of them otherwise it is another job, which resuming will refuse.
    """
    names = base.as_dict()
    saved = {name: x for name, x in runtime.saved_defaults().items() if name in names}
    changed = {k for k in given.keys() & saved.keys() if given[k] != saved[k]}
    return {} if changed - set(FREE_TO_CHANGE) else {k: saved[k] for k in saved.keys() - given}


def _recorded[SettingsT: Settings](
    runtime: Runtime, base: Settings, config: SettingsT, given: Mapping[str, Any]
) -> SettingsT:
    """Note what pdjax chose. The defaults in a user's own class are the user's choice."""
    declared = _declared(base)
    runtime.defaults.append(
        {
            name: x
            for name, x in config.as_dict().items()
            if isinstance(x, int | float | str | tuple | None)
            and name not in (*given, "optimizer")
            and (name not in declared or x != hashable(getattr(base, name)))
        }
    )
    return config


def _undeclared(base: Settings, defaults: Mapping[str, Any]) -> dict[str, Any]:
    return {name: x for name, x in defaults.items() if name not in _declared(base)}


def _declared(base: Settings) -> set[str]:
    """The fields that a user's own class gives defaults for."""
    own = (cls for cls in type(base).__mro__ if not cls.__module__.startswith("pdjax."))
    return {name for cls in own for name in inspect.get_annotations(cls)}


def _power_of_two(most: int) -> int:
    return 1 << max(most.bit_length() - 1, 0)
