"""The flags and steps that commands share."""

import dataclasses
import json
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import pdjax
from pdjax.errors import InputError, require_choice

if TYPE_CHECKING:
    from pdjax.envs.base import Env
    from pdjax.policy.policy import Policy

Output = tuple[str, dict[str, Any]]  # For people, and for scripts.
_DEMO = "demo"


def json_object(flag: str, text: str, example: str) -> dict[str, Any]:
    try:
        return {**json.loads(text)}
    except (ValueError, TypeError):
        raise InputError(f"{flag} must be a JSON object, such as '{example}'.") from None


@dataclasses.dataclass(kw_only=True)
class Command:
    seed: int = 0
    """Decides everything random."""
    json: bool = False
    """Print the result as JSON."""

    def run(self) -> Output:
        raise NotImplementedError


@dataclasses.dataclass(kw_only=True)
class PolicyCommand(Command):
    env: str | None = None
    """The task: a Gymnasium id, gymnax:NAME, brax:NAME, playground:NAME, gymnasium:NAME or
    pdjax:NAME. By default, the one that the policy was trained on."""
    env_kwargs: str = "{}"
    """The task's keyword arguments, as a JSON object."""
    engine: str | None = None
    """gymnax, mujoco, mjx or gymnasium. By default, the fastest that is faithful to the task."""
    normalizer: str | None = None
    """A Stable-Baselines3 agent's VecNormalize file, if it is not beside the zip; or "none" if
    its observations were not normalised."""
    frame_stack: int | None = None
    """How many frames VecFrameStack gave a Stable-Baselines3 agent, if no zoo settings say."""
    bounding: Literal["clip", "scale", "tanh"] | None = None
    """How an ONNX file's real outputs become actions: as they are (clip), or with -1 and 1 at the
    task's bounds (scale), also after a tanh. By default it follows from the graph."""
    task: str | None = None
    """Which task to take from a student of several."""

    def _prepare(
        self, sources: Sequence[str], outputs: Sequence[Path | None] = ()
    ) -> tuple[list["Policy"], "Env"]:
        """The policies and their environment, once it is clear that the outputs can be written."""
        policies = self._policies(sources, outputs)
        return policies, self._env_for(policies)

    def _policies(self, sources: Sequence[str], outputs: Sequence[Path | None]) -> list["Policy"]:
        from pdjax.formats.files import check_writable
        from pdjax.jobs.pairing import as_policies

        targets = [check_writable(path) for path in outputs if path is not None]
        if len(set(targets)) < len(targets):
            raise InputError("Two outputs have the same name. Give each its own.")
        return [as_policies(self._load(source, targets))[0] for source in sources]

    def _env_for(self, policies: Sequence["Policy"]) -> "Env":
        from pdjax.jobs.pairing import env_for

        options = {"engine": self.engine} | json_object(
            "--env-kwargs", self.env_kwargs, '{"g": 9.8}'
        )
        return env_for(policies, self.env, **options)

    def _load(self, source: str, targets: list[Path]) -> Any:
        from pdjax.formats.loading import locate

        if source == _DEMO:
            return pdjax.demo_teacher()
        normalizer: Any = False if self.normalizer == "none" else self.normalizer
        policy = pdjax.load(
            source, normalizer=normalizer, frame_stack=self.frame_stack, bounding=self.bounding
        )
        if self.task is not None and isinstance(policy, pdjax.MultiTaskPolicy):
            policy = policy.for_task(self.task)
        if not source.startswith("hf://") and locate(source).resolve() in targets:
            raise InputError(f"The output would overwrite the input {source}. Choose another name.")
        return policy


@dataclasses.dataclass(kw_only=True)
class TrainingCommand(PolicyCommand):
    out: Path | None = None
    """Where to save the policy, as safetensors."""
    plot: Path | None = None
    """Where to save the learning curve, such as curve.png."""
    hidden: tuple[int, ...] | None = None
    """The widths of the policy's hidden layers; by default 64 64."""
    activation: str | None = None
    """Such as silu, relu or tanh."""
    learning_rate: float | None = None
    """The policy's, before any decay."""
    max_samples: int | None = None
    """Stop after this many environment steps, even if the return is still improving."""
    options: str = "{}"
    """Any other fields of the method's config, as a JSON object."""
    episodes: int = 100
    """How many fresh episodes the reported figures come from."""
    quiet: bool = False
    """Show no progress."""

    def _start(self, sources: Sequence[str]) -> list["Policy"]:
        if self.plot is not None:
            from pdjax.jobs.plots import check_plot_path

            check_plot_path(self.plot)
        if self.out is not None and self.out.suffix.lower() in (".zip", ".onnx", ".c", ".pkl"):
            raise InputError(
                f"--out writes safetensors, not {self.out.suffix}. End it in .safetensors."
            )
        return self._policies(sources, [self.out, self.plot])

    def _keywords(self, config: Any, *names: str) -> dict[str, Any]:
        """For the job: the flags that were given, of the common ones and `names`."""
        names += ("hidden", "activation", "learning_rate", "max_samples")
        flags = {name: getattr(self, name) for name in names if getattr(self, name) is not None}
        options = json_object("--options", self.options, '{"num_envs": 64}')
        for name in options:
            require_choice("option", name, [field.name for field in dataclasses.fields(config)])
        common = {"seed": self.seed, "episodes": self.episodes, "progress": not self.quiet}
        return options | flags | common

    def _finish(self, result: "pdjax.DistillResult | pdjax.TrainResult") -> Output:
        text, data = str(result), result.to_dict()
        if self.out is not None:
            pdjax.save(result.policy, self.out)
            data |= {"out": str(self.out), "file_bytes": self.out.expanduser().stat().st_size}
            text += f"\nsaved    {self.out}, {data['file_bytes']:,} bytes"
        if self.plot is not None:
            result.plot(self.plot)
        return text, data
