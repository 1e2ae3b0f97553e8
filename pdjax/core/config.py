"""The settings that every algorithm has."""

import dataclasses
from typing import Any, ClassVar, Self, dataclass_transform

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import struct

from pdjax.core.optimizers import OptimizerSetting, check_optimizer
from pdjax.errors import InputError, option, require_choice, require_count, require_positive
from pdjax.policy.heads import Head
from pdjax.policy.networks import ACTIVATIONS, Convolution, FeedForward

MAX_WIDTH, MAX_DEPTH = 4096, 32
MAX_ENVS, MAX_ROUND_SAMPLES, MAX_SAMPLES = 2**20, 2**24, 2**31 - 1
MAX_STEPS_PER_ROUND, MAX_BYTES = 2**16, 2**63 - 1
PLANS = ("auto", "narrow", "wide")


def static(default: Any) -> Any:
    return struct.field(pytree_node=False, default=default)


def require_widths(what: str, widths: Any) -> None:
    if not isinstance(widths, tuple):
        raise InputError(f"{option(what)} must list widths, as in (64, 64), not {widths!r}.")
    require_count(f"The number of {option(what)} layers", len(widths), 0, MAX_DEPTH)
    for width in widths:
        require_count(f"A {option(what)} width", width, most=MAX_WIDTH)


def hashable(value: Any) -> Any:
    """Sequences as tuples, dicts as tuples of pairs and NumPy's numbers as Python's, throughout."""
    if isinstance(value, dict):
        value = list(value.items())
    if isinstance(value, range | np.ndarray | np.generic):
        value = np.asarray(value).tolist()
    listed = isinstance(value, list | tuple) and not isinstance(value, optax.GradientTransformation)
    return tuple(map(hashable, value)) if listed else value


@dataclass_transform(kw_only_default=True, frozen_default=True)
class _Pytree:
    def __init_subclass__(cls) -> None:
        struct.dataclass(cls, kw_only=True)
        cls.replace = _Pytree.replace  # type: ignore[method-assign]  # In place of flax's.

    def __new__(cls, **given: Any) -> Self:
        config = super().__new__(cls)
        vars(config)["_given"] = frozenset(given)
        return config

    def as_dict(self: Any) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    def given_fields(self) -> dict[str, Any]:
        """Those that were set, even to their defaults. A plan chooses only the others."""
        return {name: x for name, x in self.as_dict().items() if name in vars(self)["_given"]}

    def replace(self, **fields: Any) -> Self:
        config = type(self)(**self.as_dict() | fields)
        vars(config)["_given"] = vars(self)["_given"].union(fields)
        return config


class Settings(_Pytree):
    """Floats are leaves and can be vmapped; whatever sets a shape is static."""

    def with_options(self, **options: Any) -> Self:
        """A checked copy with these fields changed."""
        fields = self.as_dict()
        for name in options:
            require_choice("option", name, fields)
        config = self.replace(**options)
        vars(config).update({name: hashable(x) for name, x in config.as_dict().items()})
        config._check()
        return config

    def _check(self) -> None:
        raise NotImplementedError


def check_network(config: Any) -> None:
    require_widths("hidden", config.hidden)
    require_choice("activation", config.activation, ACTIVATIONS)
    check_optimizer(config.optimizer)
    require_positive("learning_rate", config.learning_rate)


class Config(Settings):
    """A round starts by taking `steps_per_round` steps in each of `num_envs` environments."""

    hidden: tuple[int, ...] = static((64, 64))
    activation: str = static("silu")
    convolutions: tuple[Convolution, ...] | None = static(None)  # By default, suited to the image.
    network: nn.Module | None = static(None)  # The user's own module, in place of the MLP.
    optimizer: OptimizerSetting = static("soap")
    learning_rate: float = 3e-3
    batch_size: int = static(256)
    num_envs: int = static(16)
    steps_per_round: int = static(128)
    max_samples: int = static(1_000_000)
    patience: int | None = static(None)  # Stages without gain before stopping. None runs them all.
    plan: str = static("auto")  # Jobs choose "narrow" or "wide", and the settings that go with it.
    store_bytes: int = static(256 * 2**20)  # The most that stored samples take by default.

    accelerator_envs: ClassVar[int | None] = None  # The default width there, if it has a wide plan.

    @property
    def is_wide(self) -> bool:
        return self.plan == "wide"

    def wide_steps(self, episode_steps: int) -> range:
        """The `steps_per_round` that suit the wide plan. The last is the default."""
        return range(self.steps_per_round, self.steps_per_round + 1)

    def wide_options(self, episode_steps: int) -> dict[str, Any]:
        """The wide plan's other defaults, for this `num_envs` and `steps_per_round`.

        They keep the count of updates the same at any width.
        """
        return {}

    @property
    def samples_per_round(self) -> int:
        return self.num_envs * self.steps_per_round

    def updates_after(self, rounds: int) -> int:
        raise NotImplementedError

    def own_network(self, input_size: int, head: Head) -> FeedForward:
        """`network`, once it is known to fit."""
        assert self.network is not None
        example = jnp.zeros((1, input_size))
        outputs, _ = jax.eval_shape(self.network.init_with_output, jax.random.key(0), example)
        if getattr(outputs, "shape", None) != (1, head.input_size):
            raise InputError(
                f"network must map a batch of {input_size} inputs to {head.input_size} outputs "
                f"each for a {head.kind} policy, but for one row it gives {outputs}."
            )
        return FeedForward(self.network)

    def _check(self) -> None:
        check_network(self)
        if self.network is not None and not isinstance(self.network, nn.Module):
            raise InputError(f"network must be a flax.linen module, not {self.network!r}.")
        require_choice("plan", self.plan, PLANS)
        require_count("num_envs", self.num_envs, most=MAX_ENVS)
        require_count("steps_per_round", self.steps_per_round, most=MAX_STEPS_PER_ROUND)
        require_count("batch_size", self.batch_size, most=MAX_ROUND_SAMPLES)
        require_count("store_bytes", self.store_bytes, most=MAX_BYTES)
        require_count("Samples per round", self.samples_per_round, most=MAX_ROUND_SAMPLES)
        require_count("max_samples", self.max_samples, least=self.samples_per_round)
        if self.patience is not None:
            require_count("patience", self.patience)
        layers = () if self.convolutions is None else self.convolutions
        if not isinstance(layers, tuple) or not all(
            isinstance(layer, tuple) and len(layer) == 3 for layer in layers
        ):
            raise InputError(
                "convolutions must list (channels, kernel side, stride) for each layer, as in "
                f"[(16, 3, 1)], not {layers!r}."
            )
        require_count("The number of convolutions", len(layers), 0, MAX_DEPTH)
        for size in sum(layers, ()):
            require_count("Each size of a convolution", size, most=MAX_WIDTH)
