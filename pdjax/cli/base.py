"""The flags and steps that commands share."""

import dataclasses
import json
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import pdjax
from pdjax.cli.outputs import Output, check_outputs, check_targets, written
from pdjax.errors import InputError, require_choice
from pdjax.user_code import names_code

if TYPE_CHECKING:
    from pdjax.envs.base import Env


DEMO, DEMO_TEAM = "demo", "demo-team"


def json_object(flag: str, text: str, example: str) -> dict[str, Any]:
    try:
        return {**json.loads(text)}
    except (ValueError, TypeError):
        raise InputError(f"{flag} must be a JSON object, such as '{example}'.") from None


def disturbances(words: Sequence[str] | None) -> Any:
    """Of --disturb."""
    if words is None or list(words) in (["none"], ["all"]):
        return words and list(words) == ["all"]
    kinds: dict[str, Any] = {}
    for word in words or [""]:
        name, _, text = word.partition("=")
        names = [field.name for field in dataclasses.fields(pdjax.Disturbances)]
        require_choice("disturbance", name, names)
        try:
            numbers = [float(x) for x in text.split(",")] if text else [True]
        except ValueError:
            raise InputError(f"Write {word} with numbers, as in push=1 or mass=0.8,1.2.") from None
        kinds[name] = numbers[0] if len(numbers) == 1 else numbers
    return pdjax.Disturbances(**kinds)


def config_options(text: str, config: Any) -> dict[str, Any]:
    options = json_object("--options", text, '{"num_envs": 64}')
    for name in options:
        require_choice("option", name, [field.name for field in dataclasses.fields(config)])
    return options


@dataclasses.dataclass(kw_only=True)
class Command:
    seed: int = 0
    """Decides everything random."""
    json: bool = False
    """Print the result as JSON."""
    hosts: tuple[str, int, int] | None = None
    """To run on several hosts: the first one's ADDRESS:PORT, their count, and this one's index."""

    def __post_init__(self) -> None:
        self.typed = ""  # The whole command, for a shell.

    def outputs(self) -> dict[str, Path | None]:
        """By flag, if there can be several."""
        return {}

    def run(self) -> Output:
        raise NotImplementedError


@dataclasses.dataclass(kw_only=True)
class LongCommand(Command):
    out: Path | None = None
    """Where to save what was trained, as safetensors. A stopped job saves its best so far."""
    plot: Path | None = None
    """Where to save the learning curve, such as curve.png."""
    options: str = "{}"
    """Any other fields of the method's config, as a JSON object."""
    checkpoint: Path | None = None
    """A folder to save the job in. The same command resumes from it."""
    checkpoint_seconds: float = 30
    """How often to save it."""
    log: Path | None = None
    """A .jsonl file to add each stage to, or a folder for TensorBoard."""
    devices: str | None = None
    """How many devices share the work, or "all"."""
    quiet: bool = False
    """Show no progress."""

    def outputs(self) -> dict[str, Path | None]:
        return {name: getattr(self, name) for name in ("out", "plot", "log", "checkpoint")}

    def _common(self, config: Any) -> dict[str, Any]:
        return config_options(self.options, config) | self._running() | {"seed": self.seed}

    def _running(self) -> dict[str, Any]:
        devices = int(self.devices) if self.devices and self.devices.isdecimal() else self.devices
        flags = {name: getattr(self, name) for name in ("checkpoint", "checkpoint_seconds", "log")}
        return flags | {"devices": devices, "progress": not self.quiet}


@dataclasses.dataclass(kw_only=True)
class FileCommand(Command):
    normalizer: str | None = None
    """A Stable-Baselines3 agent's VecNormalize file, if it is not beside the zip; or "none" if
    its observations were not normalised."""
    frame_stack: int | None = None
    """How many frames a file reads at once. The policy then takes single frames."""
    history_layout: Literal["frame", "term"] | None = None
    """Whether whole frames follow one another in that stack, or each term's frames are together,
    as in Isaac Lab and mjlab. Stable-Baselines3's VecFrameStack needs neither."""
    term_sizes: tuple[int, ...] | None = None
    """The size of each term in one frame, for a stack by term. It also lays out a new student's
    --history."""
    history_padding: Literal["first", "zeros"] = "first"
    """What stands for the frames before an episode in that file's stack."""
    bounding: Literal["clip", "scale", "tanh"] | None = None
    """How an imported file's real outputs become actions: as they are (clip), or with -1 and 1 at
    the task's bounds (scale), also after a tanh. By default the file or the returns decide."""
    activation: str | None = None
    """The activation of an rsl_rl, rl_games or skrl checkpoint, such as elu. By default the run's
    settings say."""
    settings: str | None = None
    """That run's YAML, if it is not beside the checkpoint or in params/agent.yaml; or "none"."""

    def _file_options(self) -> dict[str, Any]:
        files = {name: getattr(self, name) for name in ("normalizer", "settings")}
        names = ["frame_stack", "history_layout", "term_sizes", "history_padding"]
        names += ["bounding", "activation"]
        options = {name: getattr(self, name) for name in names}
        return options | {name: file != "none" and file for name, file in files.items()}


@dataclasses.dataclass(kw_only=True)
class PolicyCommand(FileCommand):
    env: str | None = None
    """The task: a Gymnasium id, FILE.py:NAME for your own, envpool:NAME, gymnax:NAME, brax:NAME,
    playground:NAME, gymnasium:NAME or pdjax:NAME. By default, the one that the policy names."""
    env_kwargs: str = "{}"
    """The task's keyword arguments, as a JSON object."""
    engine: str | None = None
    """gymnax, mujoco, mjx or gymnasium. By default, the fastest that is faithful to the task."""
    task: str | None = None
    """Which task to take from a student of several."""
    agent: str | None = None
    """Which member to take from a team. The first team given also plays the other agents."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._teams: list[pdjax.Team] = []  # That members were taken from.

    def _prepare(
        self, sources: Sequence[str], outputs: Sequence[Path | None] = ()
    ) -> tuple[list[Any], "Env"]:
        """The policies and their environment, once it is clear that the outputs can be written."""
        check_targets(outputs, sources)
        policies = [self._load(source) for source in sources]
        return policies, self._env_for(policies)

    def _policies(self, sources: Sequence[str], outputs: Sequence[Path | None]) -> list[Any]:
        from pdjax.jobs.pairing import as_players

        check_targets(outputs, sources)
        return [as_players([self._load(source)])[0] for source in sources]

    def _env_options(self) -> dict[str, Any]:
        return {"engine": self.engine} | json_object("--env-kwargs", self.env_kwargs, '{"g": 9.8}')

    def _env_for(self, policies: Sequence[Any]) -> "Env":
        from pdjax.jobs.multi_agent.pairing import team_env
        from pdjax.jobs.pairing import as_players, env_for

        options = self._env_options()
        if policies and isinstance(policies[0], pdjax.Team):
            return team_env(policies[0], self.env, **options)
        if self.agent is not None:
            if not self._teams:
                raise InputError("--agent chooses from a team, but none of the files holds one.")
            team = self._teams[0]
            return pdjax.seat(team, self.agent, team_env(team, self.env, **options))
        return env_for(policies and as_players(policies), self.env, **options)

    def _load(self, source: str) -> Any:
        from pdjax.jobs.pairing import as_players

        if names_code(source):
            return as_players(source)[0]
        demos = {DEMO: pdjax.demo_teacher, DEMO_TEAM: pdjax.demo_team}
        policy = demos[source]() if source in demos else pdjax.load(source, **self._file_options())
        if self.task is not None and isinstance(policy, pdjax.MultiTaskPolicy):
            return policy.for_task(self.task)
        if self.agent is not None and isinstance(policy, pdjax.Team):
            self._teams.append(policy)
            return policy[self.agent]
        return policy


@dataclasses.dataclass(kw_only=True)
class LearningCommand(PolicyCommand):
    """It makes a policy, so two activations may have to be told apart."""

    activation: str | None = None
    """The new policy's, such as silu, relu or tanh."""
    teacher_activation: str | None = None
    """That of an rsl_rl, rl_games or skrl checkpoint to learn or continue from, such as elu. By
    default the run's settings say."""

    def _file_options(self) -> dict[str, Any]:
        return super()._file_options() | {"activation": self.teacher_activation}


@dataclasses.dataclass(kw_only=True)
class TrainingCommand(LongCommand, LearningCommand):
    hidden: tuple[int, ...] | None = None
    """The widths of the policy's hidden layers; by default 64 64, or more for large robots."""
    learning_rate: float | None = None
    """The policy's, before any decay."""
    max_samples: int | None = None
    """Stop after this many environment steps, even if the return is still improving."""
    num_envs: int | None = None
    """How many environments run at once. From 256 on, the job takes the wide plan."""
    plan: Literal["narrow", "wide"] | None = None
    """Few samples (narrow) or few steps in sequence (wide). By default, wide on an accelerator."""
    episodes: int = 100
    """How many fresh episodes the reported figures come from."""

    def _start(self, sources: Sequence[str]) -> list[Any]:
        check_outputs(self.out, self.plot, sources)
        return self._policies(sources, ())

    def _keywords(self, config: Any, *names: str) -> dict[str, Any]:
        """For the job: the flags that were given, of the common ones and `names`."""
        names += ("hidden", "activation", "learning_rate", "max_samples", "num_envs", "plan")
        flags = {name: getattr(self, name) for name in names if getattr(self, name) is not None}
        return self._common(config) | flags | {"episodes": self.episodes}

    def _finish(self, result: Any) -> Output:
        return written(result, result.policy, self.out, self.plot)
