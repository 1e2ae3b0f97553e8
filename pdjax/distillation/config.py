"""Settings of supervised distillation."""

import dataclasses
from collections.abc import Callable
from typing import Any

import flax.linen as nn
from flax import struct

from pdjax.errors import InputError, require_choice, require_count, require_positive
from pdjax.policy.networks import ACTIVATIONS

ACTORS = ("student", "teacher", "dagger", "dart")
MAX_WIDTH, MAX_DEPTH = 4096, 32


def _static(default: Any) -> Any:
    return struct.field(pytree_node=False, default=default)


@struct.dataclass
class SupervisedConfig:
    """Floats are leaves and can be vmapped; whatever sets a shape is static.

    A round takes `steps_per_round` steps in each of `num_envs` environments, then
    `updates_per_round` updates. Rounds are grouped in stages that double in length; the learning
    rate falls to zero over each, and the student is validated after each.
    """

    hidden: tuple[int, ...] = _static((64, 64))
    activation: str = _static("silu")
    network: nn.Module | None = _static(None)  # The user's own module, in place of the MLP.
    stochastic: bool | None = _static(None)  # By default, only if the loss needs it.
    loss: str | Callable[..., Any] | None = _static(
        None
    )  # By default, from what the teacher offers.
    temperature: float | None = None  # By default 1 for sampled logits, else fitted to the scores.

    actor: str = _static("student")  # Who acts after round 0, which is always the teacher's.
    dagger_decay: float = 0.8  # "dagger": the teacher takes a step with chance decay ** round.

    optimizer: str = _static("soap")
    learning_rate: float = 2e-2
    batch_size: int = _static(256)
    num_envs: int = _static(16)
    steps_per_round: int = _static(128)
    updates_per_round: int = _static(128)
    capacity: int = _static(262_144)  # Labelled states kept; fewer if they would pass 256 MiB.

    first_stage_rounds: int = _static(24)
    max_samples: int = _static(1_600_000)
    patience: int | None = _static(2)  # Stages without gain before stopping. None runs them all.

    @property
    def samples_per_round(self) -> int:
        return self.num_envs * self.steps_per_round

    def stages(self) -> tuple[int, ...]:
        """The rounds in each stage. The last one takes what is too little for two."""
        remaining = self.max_samples // self.samples_per_round
        length, stages = self.first_stage_rounds, []
        while remaining >= 3 * length:
            stages.append(length)
            remaining, length = remaining - length, 2 * length
        return (*stages, remaining)

    def with_options(self, **options: Any) -> "SupervisedConfig":
        for name in options:
            require_choice("option", name, [field.name for field in dataclasses.fields(self)])
        config = dataclasses.replace(self, **options)
        if not isinstance(config.hidden, tuple | list):
            raise InputError(f"hidden must list widths, as in (64, 64), not {config.hidden!r}.")
        config = dataclasses.replace(config, hidden=tuple(config.hidden))
        config._check()
        return config

    def _check(self) -> None:
        require_count("The number of hidden layers", len(self.hidden), 0, MAX_DEPTH)
        for width in self.hidden:
            require_count("A hidden width", width, most=MAX_WIDTH)
        require_choice("activation", self.activation, ACTIVATIONS)
        require_choice("actor", self.actor, ACTORS)
        require_choice("optimizer", self.optimizer, ("adam", "soap"))
        if self.network is not None and not isinstance(self.network, nn.Module):
            raise InputError(f"network must be a flax.linen module, not {self.network!r}.")
        require_positive("learning_rate", self.learning_rate)
        require_positive("dagger_decay", self.dagger_decay, most=1)
        if self.temperature is not None:
            require_positive("temperature", self.temperature)
        for name in ("batch_size", "num_envs", "steps_per_round", "updates_per_round"):
            require_count(name, getattr(self, name), most=65_536)
        require_count("Samples per round", self.samples_per_round, most=2**24)
        require_count("Rows per round", self.batch_size * self.updates_per_round, most=2**26)
        require_count("first_stage_rounds", self.first_stage_rounds)
        for name in ("capacity", "max_samples"):
            require_count(name, getattr(self, name), least=self.samples_per_round)
        if self.patience is not None:
            require_count("patience", self.patience)
