"""Settings of the methods of distillation."""

from collections.abc import Callable
from typing import Any, ClassVar

from pdjax.core.config import MAX_BYTES, MAX_SAMPLES, MAX_WIDTH, Config, static
from pdjax.errors import (
    InputError,
    option,
    require_between,
    require_choice,
    require_count,
    require_flag,
    require_positive,
)
from pdjax.policy.networks import Convolution
from pdjax.policy.recurrent import GATES, Cell
from pdjax.policy.view import Sensors
from pdjax.rl.config import DeterministicConfig, OnPolicyConfig

ACTORS = ("student", "teacher", "dagger", "dart")
VARIANTS = ("ppd", "kickstart", "n_distill", "entropy", "expected_entropy", "teacher_value")


def _sequential_steps(episode_steps: int, spent: int) -> int:
    """What a wide run may still take by default, with its validation and report."""
    return 4 * max(episode_steps, 1000) - spent


class SupervisedConfig(Config):
    """A round collects samples, then makes `updates_per_round` updates.

    Rounds are grouped in stages that double in length; the learning rate falls to zero over each,
    and the student is validated after each.
    """

    stochastic: bool | None = static(None)  # By default, only if the loss needs it.
    loss: str | Callable[..., Any] | None = static(None)  # By default, suits the teacher.
    varying_std: bool | None = static(None)  # With the state. By default, except under "nll".
    temperature: float | None = None  # By default 1 for sampled logits, else fitted to the scores.

    student_obs: Any = static(None)  # The indices, or the keys of a dict, that the student reads.
    history: int = static(1)  # How many frames it reads.
    term_sizes: tuple[int, ...] = static(())  # With these, it reads each term's frames together.
    memory: Cell | None = static(None)
    memory_size: int = static(64)
    sequence_length: int = static(12)  # Steps that gradients flow through. A third only warm up.
    observation_noise: float | tuple[float, ...] = static(0.0)  # A std, or one for each input.
    observation_delay: int = static(0)

    actor: str = static("student")  # Who acts after round 0, which is always the teacher's.
    dagger_decay: float = 0.8  # "dagger": the teacher takes a step with chance decay ** round.
    label_share: float = static(
        1.0
    )  # Of the steps that the student takes, those that are labelled.
    augmentation: float = static(0.0)  # The teacher relabels inputs with this much noise, in stds.

    learning_rate: float = 2e-2
    weight_decay: float = 0.0  # Each update shrinks the weights by this share of its rate.
    updates_per_round: int = static(128)
    capacity: int = static(262_144)  # Labelled states kept; by default, within `store_bytes`.

    first_stage_rounds: int = static(24)
    max_samples: int = static(1_600_000)
    patience: int | None = static(2)

    accelerator_envs: ClassVar[int | None] = 1024

    def __post_init__(self) -> None:
        if self.given_fields().keys() & {"capacity", "store_bytes"} == {"capacity"}:
            vars(self)["store_bytes"] = MAX_BYTES

    @property
    def sensors(self) -> Sensors:
        noise = self.observation_noise
        return Sensors(
            noise if isinstance(noise, tuple) else (noise,) if noise else (), self.observation_delay
        )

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

    def wide_steps(self, episode_steps: int, spent: int = 0) -> range:
        """The first stage plays a whole episode, unless two stages would then not fit.

        So many steps in sequence are `spent` before training.
        """
        rounds, least = self.first_stage_rounds, self.sequence_length if self.memory else 1
        for_training = _sequential_steps(episode_steps, spent) - 2 * episode_steps
        steps = min(-(-episode_steps // rounds), for_training // (3 * rounds), 128)
        return range(least, max(steps, least) + 1)

    def wide_options(self, episode_steps: int, spent: int = 0) -> dict[str, Any]:
        """From two to five stages: as many as fit in sequence, each with its validation."""

        def rounds(stages: int) -> int:
            return int(self.first_stage_rounds * (2**stages - 1))

        def fits(stages: int) -> bool:
            steps = rounds(stages) * self.steps_per_round + stages * episode_steps
            return steps <= _sequential_steps(episode_steps, spent)

        stages = max(filter(fits, range(2, 6)), default=2)
        samples = min(rounds(stages) * self.samples_per_round, MAX_SAMPLES)
        return {"max_samples": samples, "capacity": MAX_SAMPLES, "updates_per_round": 256}

    def _check(self) -> None:
        super()._check()
        if self.memory is not None:
            require_choice("memory", self.memory, GATES)
            if self.network is not None:
                raise InputError(
                    f"{option('memory')} goes with the built-in network. Leave out network."
                )
            require_count("sequence_length", self.sequence_length, 2, self.steps_per_round)
        if self.varying_std is not None:
            require_flag("varying_std", self.varying_std)
        require_count("memory_size", self.memory_size, most=MAX_WIDTH)
        require_between("weight_decay", self.weight_decay, most=1)
        require_choice("actor", self.actor, ACTORS)
        require_positive("dagger_decay", self.dagger_decay, most=1)
        require_positive("label_share", self.label_share, most=1)
        if self.label_share < 1 and self.memory is not None:
            raise InputError(
                f"A student with memory learns from every step. Leave {option('label_share')} out."
            )
        require_between("augmentation", self.augmentation, most=10)
        if self.augmentation and (self.history > 1 or self.memory or not self.sensors.perfect):
            raise InputError(
                f"{option('augmentation')} does not go with history, memory, noise or delay."
            )
        if self.temperature is not None:
            require_positive("temperature", self.temperature)
        require_count("updates_per_round", self.updates_per_round, most=65_536)
        require_count("Rows per round", self.batch_size * self.updates_per_round, most=2**26)
        require_count("first_stage_rounds", self.first_stage_rounds)
        require_count("capacity", self.capacity, least=self.samples_per_round)


class MultiTaskConfig(SupervisedConfig):
    """Samples, batches and the store's capacity are for each task."""

    hidden: tuple[int, ...] = static((96, 96))
    convolutions: tuple[Convolution, ...] | None = static(())
    task_heads: bool = static(True)  # Otherwise the tasks share the last layer too.

    def _check(self) -> None:
        super()._check()
        require_flag("task_heads", self.task_heads)
        require_count("The number of hidden layers for tasks to share", len(self.hidden))
        for name in ("network", "convolutions", "memory", "augmentation"):
            if getattr(self, name):
                raise InputError(
                    f"A student of several tasks cannot have {option(name)}. Leave it out."
                )


class GuidedConfig(OnPolicyConfig):
    """PPO with a teacher, whose weight falls linearly over `guided_samples`."""

    variant: str = static("ppd")
    teacher_weight: float = 1.0
    final_teacher_weight: float = 0.0
    guided_samples: int = static(50_000)
    reward_weight: float = 1.0  # Of the task's own rewards.
    reverse: bool = static(False)  # KL(student || teacher), in place of the other way round.

    in_samples: ClassVar[tuple[str, ...]] = ("guided_samples",)

    def earliest_stall(self, continuing: bool) -> float:
        """The student rests at its teacher's level until it is let go."""
        return self.guided_samples + super().earliest_stall(continuing)

    def _check(self) -> None:
        super()._check()
        require_choice("variant", self.variant, VARIANTS)
        for name in ("teacher_weight", "final_teacher_weight", "reward_weight"):
            require_between(name, getattr(self, name))
        require_count("guided_samples", self.guided_samples)
        require_flag("reverse", self.reverse)


class BPDConfig(DeterministicConfig):
    """The actor minimises its squared error, less `value_weight` Q / mean |Q|, plus a KL penalty.

    A round makes `updates_per_round` updates; with a live teacher it first collects samples.
    """

    name: ClassVar[str] = "bpd"

    updates: int = static(8000)
    value_weight: float = 0.5
    kl_weight: float = 2e-6  # For each weight. The paper's is 2 over the size of its dataset.
    kl_ramp: float = 0.5  # The share of the run over which the penalty rises from 0.
    threshold: float = 2.0  # Weights whose log alpha reaches this are pruned.
    final_pace: float = 0.0  # The actor's rate falls to this share of itself after the ramp.

    hidden: tuple[int, ...] = static((64, 64))
    activation: str = static("silu")
    convolutions: tuple[Convolution, ...] | None = static(())
    critic_hidden: tuple[int, ...] = static((32, 32))
    learning_rate: float = 1e-2
    policy_delay: int = static(1)
    noise_scale: float = 0.1
    n_step: int = static(1)
    random_samples: int = static(0)
    max_samples: int = static(2**31 - 1)
    patience: int | None = static(None)

    @property
    def rounds(self) -> int:
        return min(-(-self.updates // self.updates_per_round), super().rounds)

    def stages(self) -> tuple[int, ...]:
        """Quarters of the run, or if it is wide, halves. They only give the curve its points."""
        parts = 2 if self.is_wide else 4
        return tuple(filter(None, ((self.rounds + part) // parts for part in range(parts))))

    def wide_options(self, episode_steps: int) -> dict[str, Any]:
        return {}  # `updates` sets the length of the run.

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
                raise InputError(f"bpd has no use for {option(name)}. Leave it out.")
