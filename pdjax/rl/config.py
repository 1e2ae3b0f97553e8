"""Settings that learners share. Action noise is in units of half the action range."""

from typing import Any, ClassVar, Literal

from pdjax.core.algorithm import Algorithm
from pdjax.core.config import MAX_SAMPLES, Config, require_widths, static
from pdjax.envs.base import Env
from pdjax.errors import (
    InputError,
    require_between,
    require_choice,
    require_count,
    require_flag,
    require_positive,
)
from pdjax.rl.networks import Networks

Actions = Literal["any", "discrete", "single discrete", "bounded real"]
_WIDE_BATCHES = 8  # In each epoch.


class LearnerConfig(Config):
    name: ClassVar[str]
    actions: ClassVar[Actions] = "any"  # That it can serve.
    trains_memory: ClassVar[bool] = False  # And so a history, noise or delay.
    in_samples: ClassVar[tuple[str, ...]] = ()  # Settings that count a part of the run's samples.

    gamma: float = 0.99
    patience: int | None = static(6)

    def build(self, env: Env, networks: Networks) -> Algorithm:
        """The learner with these settings. It is all that `train` needs of a new one."""
        raise InputError(f"A {type(self).__name__} is no learner for one agent without a teacher.")

    @property
    def rounds(self) -> int:
        return self.max_samples // self.samples_per_round

    def rounds_for(self, samples: int) -> int:
        return -(-samples // self.samples_per_round)

    def widened(self, samples: int) -> int:
        """As many rounds as the narrow plan takes for these; or in a short run, the same share."""
        share = samples * self.max_samples // type(self)().max_samples
        return min(max(share, samples), self._in_as_many_rounds(samples))

    def _in_as_many_rounds(self, samples: int) -> int:
        return min(type(self)().rounds_for(samples) * self.samples_per_round, MAX_SAMPLES)

    def wide_options(self, episode_steps: int) -> dict[str, Any]:
        length = self.given_fields().get("max_samples", self._in_as_many_rounds(self.max_samples))
        whole = self.replace(max_samples=length)
        parts = {name: whole.widened(getattr(self, name)) for name in self.in_samples}
        return parts | {"max_samples": length}

    def critic_only_rounds(self, continuing: bool) -> int:
        return 0

    def earliest_stall(self, continuing: bool) -> float:
        """In samples. A continued policy often gets worse before it gets better."""
        return self.max_samples / (8 if continuing else 32)

    def _check(self) -> None:
        super()._check()
        require_between("gamma", self.gamma, most=1)


class ActorCriticConfig(LearnerConfig):
    critic_hidden: tuple[int, ...] = static((64, 64))
    critic_learning_rate: float = 3e-3
    critic_warmup: int | None = static(None)  # Samples before the actor learns; with init, 8,192.

    def critic_only_rounds(self, continuing: bool) -> int:
        default = 0 if not continuing else self.widened(8192) if self.is_wide else 8192
        return self.rounds_for(default if self.critic_warmup is None else self.critic_warmup)

    def _check(self) -> None:
        super()._check()
        require_widths("critic_hidden", self.critic_hidden)
        require_positive("critic_learning_rate", self.critic_learning_rate)
        if self.critic_warmup is not None:
            require_count("critic_warmup", self.critic_warmup, least=0)


class OnPolicyConfig(ActorCriticConfig):
    """Each round's samples are used `epochs` times. Rates fall to zero at `max_samples`."""

    activation: str = static("tanh")
    critic_learning_rate: float = 1e-2  # Before any reward, its errors steer the actor.
    num_envs: int = static(32)
    steps_per_round: int = static(32)
    epochs: int = static(4)
    gae_lambda: float = 0.95
    clip: float = 0.2
    max_kl: float = 0.05  # A round that moves the policy further slows the actor down.
    entropy_weight: float | None = None  # By default 0.01 for discrete actions, else 0.
    initial_std: float | None = None  # By default 0.6; with init, its own, or else 0.2.
    final_std: float | None = None  # If given, the std is not learned but shrinks to this.
    baseline: bool = static(True)  # Without one there is no critic.
    max_samples: int = static(4_000_000)

    accelerator_envs: ClassVar[int | None] = 4096

    def wide_steps(self, episode_steps: int) -> range:
        return range(4, 17)

    def wide_options(self, episode_steps: int) -> dict[str, Any]:
        batch_size = -(-self.samples_per_round // _WIDE_BATCHES)
        return super().wide_options(episode_steps) | {"batch_size": batch_size}

    @property
    def batches_per_epoch(self) -> int:
        return -(-self.samples_per_round // self.batch_size)

    def updates_after(self, rounds: int) -> int:
        return rounds * self.epochs * self.batches_per_epoch

    def _check(self) -> None:
        super()._check()
        require_count("epochs", self.epochs, most=1000)
        require_count("Rows per round", self.epochs * self.samples_per_round, most=2**26)
        require_between("gae_lambda", self.gae_lambda, most=1)
        require_positive("clip", self.clip)
        require_positive("max_kl", self.max_kl)
        if self.entropy_weight is not None:
            require_between("entropy_weight", self.entropy_weight)
        require_flag("baseline", self.baseline)
        for name in ("initial_std", "final_std"):
            if getattr(self, name) is not None:
                require_positive(name, getattr(self, name))


class OffPolicyConfig(LearnerConfig):
    """Each round adds to the replay, then makes `updates_per_round` updates from it."""

    activation: str = static("relu")
    batch_size: int = static(128)
    num_envs: int = static(16)
    steps_per_round: int = static(16)
    updates_per_round: int = static(32)
    capacity: int | None = static(None)  # Transitions. By default, within `store_bytes`.
    random_samples: int = static(1024)  # Actions are uniform at first, unless there is an init.
    n_step: int = static(3)  # Rewards summed before the bootstrap.
    tau: float = 0.05  # How far target networks move at each update.
    store_bytes: int = static(512 * 2**20)

    accelerator_envs: ClassVar[int | None] = 1024
    in_samples: ClassVar[tuple[str, ...]] = ("random_samples",)

    def wide_steps(self, episode_steps: int) -> range:
        return range(self.n_step, max(self.n_step + 1, 4) + 1)

    def wide_options(self, episode_steps: int) -> dict[str, Any]:
        return super().wide_options(episode_steps) | {"batch_size": 512}

    @property
    def first_learning_round(self) -> int:
        return max(self.rounds_for(self.random_samples) - 1, 0)

    def updates_after(self, rounds: int) -> int:
        return max(rounds - self.first_learning_round, 0) * self.updates_per_round

    def _check(self) -> None:
        super()._check()
        require_count("updates_per_round", self.updates_per_round, most=65_536)
        require_count("Rows per round", self.batch_size * self.updates_per_round, most=2**24)
        require_count("random_samples", self.random_samples, least=0)
        require_count("n_step", self.n_step, most=self.steps_per_round)
        require_positive("tau", self.tau, most=1)
        if self.capacity is not None:  # The device's memory is the upper limit.
            require_count("capacity", self.capacity, self.samples_per_round, most=2**63 - 1)


class EpsilonGreedyConfig(OffPolicyConfig):
    final_epsilon: float = 0.05
    exploration_samples: int = static(20_000)  # Over which epsilon falls from 1.

    in_samples: ClassVar[tuple[str, ...]] = (*OffPolicyConfig.in_samples, "exploration_samples")

    def _check(self) -> None:
        super()._check()
        require_between("final_epsilon", self.final_epsilon, most=1)
        require_count("exploration_samples", self.exploration_samples)


class TD3FamilyConfig(OffPolicyConfig, ActorCriticConfig):
    critics: int = static(2)
    policy_delay: int = static(2)  # Critic updates for each update of the actor.

    def _check(self) -> None:
        super()._check()
        require_count("critics", self.critics, most=16)
        require_count("policy_delay", self.policy_delay)


class DeterministicConfig(TD3FamilyConfig):
    """Of an actor with real actions, which explores by added noise."""

    noise: str = static("gaussian")  # Or "ou": x <- 0.85 x + 0.2 N(0, 1), from 0 in each episode.
    noise_scale: float = 0.3
    target_noise: float = 0.2
    target_noise_clip: float = 0.5

    def _check(self) -> None:
        super()._check()
        require_choice("noise", self.noise, ("gaussian", "ou"))
        for name in ("noise_scale", "target_noise", "target_noise_clip"):
            require_between(name, getattr(self, name))
