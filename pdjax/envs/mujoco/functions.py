"""A task's functions of one robot: their defaults, their checks, and what they read."""

import contextlib
import dataclasses
import functools
import hashlib
import inspect
import traceback
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
from jax import Array
from jax.extend.core import Literal

from pdjax.envs.mujoco.data import SETTABLE, Data, Fields, Layout
from pdjax.errors import InputError, suggest
from pdjax.policy.spaces import ActionSpace, Box, Observation

Moment = Mapping[str, Any]  # Some of MjData's fields, with the episode's `key`, `step` and so on.
PARAMETERS = {
    "command": ("key",),  # First, as the others may read what it gives.
    "reset": ("data", "key"),
    "control": ("data", "action"),
    "observe": ("data",),
    "reward": ("data",),
    "terminate": ("data",),
}
_START_NOISE = 0.01


def _nudged(data: Data, key: Array) -> Fields:
    noise = jax.random.uniform(key, data.qvel.shape, jnp.float32, -_START_NOISE, _START_NOISE)
    return {"qvel": data.qvel + noise}


_DEFAULTS: dict[str, Callable[..., Any]] = {
    "command": lambda key: None,
    "reset": _nudged,
    "control": lambda data, action: action,
    "observe": lambda data: jnp.hstack([data.qpos, data.qvel]),
    "reward": lambda data: 0.0,
    "terminate": lambda data: False,
}


def _state_and_command(data: Data) -> Array:
    return jnp.hstack([data.qpos, data.qvel, *map(jnp.ravel, jax.tree.leaves(data.command))])


@dataclasses.dataclass
class Traced:
    """What tracing a task's functions found."""

    fields: set[str] = dataclasses.field(default_factory=set)  # Of MjData, that they read.
    carries_action: bool = False  # Whether they read an action after the step that took it.
    results: dict[str, Any] = dataclasses.field(default_factory=dict)  # Shapes, by function.


class Functions:
    """The user's functions, as functions of plain arrays whose results have been checked."""

    def __init__(self, layout: Layout, action_space: ActionSpace, given: Mapping[str, Any]) -> None:
        self._layout, self._action_space = layout, action_space
        defaults = _DEFAULTS | ({"observe": _state_and_command} if given["command"] else {})
        self._given = defaults | {name: x for name, x in given.items() if x is not None}
        for name, function in self._given.items():
            _require_signature(name, function)

    def command(self, now: Moment) -> Any:
        with self._calling("command") as command:
            drawn = command(_step_key("command", now))
            return jax.tree.map(_narrowed, drawn, is_leaf=lambda x: isinstance(x, list))

    def reset(self, key: Array) -> Fields:
        """The fields that differ from MuJoCo's defaults."""
        model = self._layout.model
        default, initial = mujoco.MjData(model), mujoco.MjData(model)
        if model.nkey:
            mujoco.mj_resetDataKeyframe(model, initial, 0)
        values = {x: jnp.asarray(getattr(initial, x), jnp.float32) for x in SETTABLE}
        keyed = [x for x in SETTABLE if (getattr(default, x) != getattr(initial, x)).any()]
        with self._calling("reset") as reset:
            changes = reset(self._data("reset", values), key)
            if not isinstance(changes, Mapping):
                raise InputError('It must return a dict, such as {"qpos": ..., "qvel": ...}.')
            return {x: values[x] for x in ("qpos", *keyed)} | self._settable(changes)

    def control(self, now: Moment, action: Array) -> Fields:
        with self._calling("control") as control:
            given = control(self._data("control", now), action)
            return self._settable(given if isinstance(given, Mapping) else {"ctrl": given})

    def observe(self, now: Moment) -> Observation:
        with self._calling("observe") as observe:
            return _observation(observe(self._data("observe", now)))

    def reward(self, now: Moment, before: Moment) -> Array:
        with self._calling("reward") as reward:
            return _scalar(reward(self._data("reward", now, before))).astype(jnp.float32)

    def terminate(self, now: Moment, before: Moment) -> Array:
        with self._calling("terminate") as terminate:
            return _scalar(terminate(self._data("terminate", now, before))).astype(bool)

    def no_action(self) -> Array:
        space = self._action_space
        return jnp.zeros(space.shape, jnp.float32 if isinstance(space, Box) else jnp.int32)

    def trace(self) -> Traced:
        """Call each function on abstract arrays, and note what it reads."""
        found = Traced()
        for name in PARAMETERS:
            (first, found.results[name]), (second, _) = (self._trace(name, found) for _ in "12")
            if not _same_constants(first, second):
                raise InputError(
                    f"The task's {name} gives other numbers each time that it is called, but it "
                    "is called only to be compiled. Draw random numbers with jax.random and the "
                    "key, not with NumPy, and keep no state in Python."
                )
        return found

    def digest(self, moment: Moment) -> bytes | None:
        """Of their programs, constants included. None if those call host code."""

        def run(now: Moment, before: Moment, action: Array) -> Any:
            return [self._call(name, now, before, action) for name in PARAMETERS]

        action = jax.eval_shape(self.no_action)
        program = jax.jit(run, keep_unused=True).lower(moment, moment, action).as_text()
        return None if "callback" in program else hashlib.sha256(program.encode()).digest()

    def _call(self, name: str, now: Moment, before: Moment, action: Array) -> Any:
        arguments = {"reset": (now["key"],), "control": (before, action)}
        arguments |= dict.fromkeys(("command", "observe"), (now,))
        return getattr(self, name)(*arguments.get(name, (now, before)))

    def _trace(self, name: str, found: Traced) -> tuple[Any, Any]:
        def run(key: Array) -> Any:
            command = jax.tree.map(jnp.zeros_like, found.results.get("command"))
            episode = {"key": key, "step": jnp.zeros((), jnp.int32), "command": command}
            now = _Recording(self._layout, episode | {"last_action": self.no_action()})
            before = _Recording(self._layout, now)
            result = self._call(name, now, before, self.no_action())
            found.fields |= (now.names | before.names) & self._layout.shapes.keys()
            found.carries_action |= "last_action" in before.names
            return result

        return jax.make_jaxpr(run, return_shape=True)(jax.eval_shape(jax.random.key, 0))

    def _data(self, function: str, now: Moment, before: Moment | None = None) -> Data:
        def read(name: str) -> Any:
            if name == "previous" and before is not None:
                return self._data(function, before)
            if name == "previous":
                raise InputError("Only reward and terminate have data.previous, one step back.")
            if function == "reset" and name not in now:
                raise InputError(f"Before an episode, data has only {', '.join(SETTABLE)}.")
            if name == "command" and now[name] is None:
                raise InputError("The task has no command. Give it command=lambda key: ...")
            if name == "key":
                return _step_key(function, now)
            try:
                return now[name]
            except KeyError:
                raise InputError(
                    f"It did not read data.{name} when the task was made. Make the task again."
                ) from None

        return Data(self._layout, read)

    def _settable(self, changes: Mapping[str, Any]) -> Fields:
        fields = {}
        for name, value in changes.items():
            if name not in SETTABLE:
                raise InputError(f"It cannot set {name}. {suggest(str(name), SETTABLE)}")
            fields[name], shape = jnp.asarray(value, jnp.float32), self._layout.shapes[name]
            if fields[name].shape != shape:
                raise InputError(
                    f"It gives {name} the shape {fields[name].shape}, and the model's is {shape}."
                )
        return fields

    @contextlib.contextmanager
    def _calling(self, name: str) -> Iterator[Callable[..., Any]]:
        """Say which function failed, where, and what to do about it."""
        function = self._given[name]
        try:
            yield function
        except Exception as error:
            file = getattr(getattr(function, "__code__", None), "co_filename", None)
            own = [x for x in traceback.extract_tb(error.__traceback__) if x.filename == file]
            place = f" ({file}, line {own[-1].lineno})" if own and file != __file__ else ""
            raise InputError(f"The task's {name} failed{place}. {_cause(error)}") from error


class _Recording(dict[str, Any]):
    """A moment that has every field, and notes the names that are read."""

    def __init__(self, layout: Layout, episode: Moment) -> None:
        super().__init__(episode)
        self._shapes, self.names = layout.shapes, set[str]()

    def __getitem__(self, name: str) -> Any:
        self.names.add(name)
        if name in self:
            return super().__getitem__(name)
        return jnp.zeros(self._shapes[name], jnp.float32)


def _step_key(function: str, now: Moment) -> Array:
    """Apart from what `reset` may split off the episode's key, and from the next episode's."""
    key = jax.random.fold_in(now["key"], 2**29 + list(PARAMETERS).index(function))
    return jax.random.fold_in(key, now["step"])


def _cause(error: Exception) -> str:
    errors = jax.errors
    if isinstance(error, errors.TracerArrayConversionError):
        return (
            "It gives a JAX array to NumPy, or indexes a NumPy array with one. Use jax.numpy "
            "there: jnp.concatenate for np.concatenate, and so on."
        )
    if isinstance(error, errors.TracerBoolConversionError):
        return (
            "It branches on a JAX array, whose value is unknown while it is compiled. Use "
            "jnp.where for `if`, and &, | and ~ for `and`, `or` and `not`."
        )
    if isinstance(error, errors.ConcretizationTypeError | errors.TracerIntegerConversionError):
        return (
            "It needs a JAX array's value, which is unknown while it is compiled. Use jax.numpy "
            "for math, float() and int()."
        )
    return str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}"


def _require_signature(name: str, function: Any) -> None:
    try:
        inspect.signature(function).bind(*PARAMETERS[name])
    except TypeError:
        wanted = ", ".join(PARAMETERS[name])
        raise InputError(f"{name} must be a function that takes ({wanted}).") from None


def _same_constants(*programs: Any) -> bool:
    def constants(program: Any) -> list[Any]:
        used = [*(x for step in program.eqns for x in step.invars), *program.jaxpr.outvars]
        return [*program.consts, *(x.val for x in used if isinstance(x, Literal))]

    first, second = map(constants, programs)
    equal = functools.partial(np.array_equal, equal_nan=True)
    return len(first) == len(second) and all(map(lambda a, b: a is b or equal(a, b), first, second))


def _narrowed(value: Any) -> Array:
    array = jnp.asarray(value)
    return array.astype(jnp.float32 if jnp.issubdtype(array.dtype, jnp.floating) else array.dtype)


def _scalar(value: Any) -> Array:
    if value is None:
        raise InputError("It returns nothing.")
    if (array := jnp.asarray(value)).size != 1:
        raise InputError(f"It must give one value, not an array of shape {array.shape}.")
    return array.reshape(())


def _observation(value: Any) -> Observation:
    if not any(map(np.size, jax.tree.leaves(value))):
        raise InputError("It gives no numbers.")
    if isinstance(value, Mapping):
        return {name: _observation(part) for name, part in value.items()}
    if not isinstance(value, Array | np.ndarray):
        raise InputError(
            f"It must give an array or a dict of them, not a {type(value).__name__}. Join "
            "several with jnp.hstack."
        )
    return jnp.atleast_1d(value).astype(jnp.float32)
