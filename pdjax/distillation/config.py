"""Settings of the methods of distillation."""

from collections.abc import Callable
from typing import Any, ClassVar

from pdjax.core.config import Config, static
from pdjax.errors import (
    InputError,
    require_between,
    require_choice,
    require_count,
    require_positive,
)
from pdjax.rl.config import TD3Config

ACTORS = ("student", "teacher", "dagger", "dart")


class SupervisedConfig(Config):
    """A round collects samples, then makes `updates_per_round` updates.

    Rounds are grouped in stages that double in length; the learning rate falls to zero over each,
    and the student is validated after each.
    """

    stochastic: bool | None = static(None)  # By default, only if the loss needs it.
    loss: str | Callable[..., Any] | None = static(None)  # By default, suits the teacher.
    temperature: float | None = None  # By default 1 for sampled logits, else fitted to the scores.

    actor: str = static("student")  # Who acts after round 0, which is always the teacher's.
    dagger_decay: float = 0.8  # "dagger": the teacher takes a step with chance decay ** round.

    learning_rate: float = 2e-2
    weight_decay: float = 0.0  # Each update shrinks the weights by this share of its rate.
    updates_per_round: int = static(128)
    capacity: int = static(262_144)  # Labelled states kept; fewer if they would pass 256 MiB.

    first_stage_rounds: int = static(24)
    max_samples: int = static(1_600_000)
    patience: int | None = static(2)

    def updates_after(self, rounds: int) -> int:
        return rounds * self.updates_per_round

    def stages(self) -> tuple[int, ...]:
        """The rounds in each stage. The last one takes what is too little for two."""
        remaining = self.max_samples // self.samples_per_round
        length, stages = self.first_stage_rounds, []
        while remaining >= 3 * length:
            stages.append(length)
            remaining, length = remaining - length, 2 * length
        return (*stages, remaining)

    def _check(self) -> None:
        super()._check()
        require_between("weight_decay", self.weight_decay, most=1)
        require_choice("actor", self.actor, ACTORS)
        require_positive("dagger_decay", self.dagger_decay, most=1)
        if self.temperature is not None:
            require_positive("temperature", self.temperature)
        require_count("updates_per_round", self.updates_per_round, most=65_536)
        require_count("Rows per round", self.batch_size * self.updates_per_round, most=2**26)
        require_count("first_stage_rounds", self.first_stage_rounds)
        require_count("capacity", self.capacity, least=self.samples_per_round)


class BPDConfig(TD3Config):
    """The actor minimises its squared error, less `value_weight` Q / mean |Q|, plus a KL penalty.

    A round makes `updates_per_round` updates; with a live teacher it first collects samples.
    """

    name: ClassVar[str] = "bpd"

    updates: int = static(20_000)
    value_weight: float = 0.5
    kl_weight: float = 2e-6  # For each weight. The paper's is 2 over the size of its dataset.
    kl_ramp: float = 0.5  # The share of the run over which the penalty rises from 0.
    threshold: float = 2.0  # Weights whose log alpha reaches this are pruned.
    final_pace: float = 0.0  # The actor's rate falls to this share of itself after the ramp.

    hidden: tuple[int, ...] = static((64, 64))
    activation: str = static("silu")
    convolutions: tuple[()] = static(())
    learning_rate: float = 5e-3
    batch_size: int = static(256)
    noise_scale: float = 0.1
    n_step: int = static(1)
    random_samples: int = static(0)
    max_samples: int = static(2**31 - 1)
    patience: int | None = static(None)

    @property
    def rounds(self) -> int:
        return min(-(-self.updates // self.updates_per_round), super().rounds)

    def stages(self) -> tuple[int, ...]:
        """Quarters of the run. They only give the learning curve its points."""
        return tuple(filter(None, ((self.rounds + quarter) // 4 for quarter in range(4))))

    def _check(self) -> None:
        super()._check()
        require_count("updates", self.updates)
        for name in ("value_weight", "kl_weight"):
            require_between(name, getattr(self, name))
        require_positive("kl_ramp", self.kl_ramp, most=1)
        require_between("threshold", self.threshold, least=-10, most=10)
        require_between("final_pace", self.final_pace, most=1)
        for name in ("network", "convolutions", "random_samples", "patience"):
            if getattr(self, name):
                raise InputError(f"bpd has no use for {name}. Leave it out.")
