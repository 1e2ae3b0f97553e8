"""Settings of supervised distillation."""

from collections.abc import Callable
from typing import Any

from pdjax.core.config import Config, static
from pdjax.errors import require_choice, require_count, require_positive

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
    updates_per_round: int = static(128)
    capacity: int = static(262_144)  # Labelled states kept; fewer if they would pass 256 MiB.

    first_stage_rounds: int = static(24)
    max_samples: int = static(1_600_000)
    patience: int | None = static(2)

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
        require_choice("actor", self.actor, ACTORS)
        require_positive("dagger_decay", self.dagger_decay, most=1)
        if self.temperature is not None:
            require_positive("temperature", self.temperature)
        require_count("updates_per_round", self.updates_per_round, most=65_536)
        require_count("Rows per round", self.batch_size * self.updates_per_round, most=2**26)
        require_count("first_stage_rounds", self.first_stage_rounds)
        require_count("capacity", self.capacity, least=self.samples_per_round)
