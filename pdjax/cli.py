"""The command line: a thin shell over the library, which it imports only once it has a job."""

import contextlib
import dataclasses
import json
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import tyro

import pdjax
from pdjax.errors import InputError, TrainingError, require_choice

if TYPE_CHECKING:
    from pdjax.envs.base import Env
    from pdjax.policy.policy import Policy

Output = tuple[str, dict[str, Any]]  # For people, and for scripts.
_DEMO = "demo"


def _json_object(flag: str, text: str, example: str) -> dict[str, Any]:
    try:
        return {**json.loads(text)}
    except (ValueError, TypeError):
        raise InputError(f"{flag} must be a JSON object, such as '{example}'.") from None


@dataclasses.dataclass(kw_only=True)
class _Command:
    env: str | None = None
    """The task: a Gymnasium id, gymnax:NAME, brax:NAME, gymnasium:NAME or pdjax:NAME. By
    default, the one that the policy was trained on."""
    env_kwargs: str = "{}"
    """The task's keyword arguments, as a JSON object."""
    engine: str | None = None
    """gymnax, mujoco, mjx or gymnasium. By default, the fastest that is faithful to the task."""
    normalizer: str | None = None
    """A Stable-Baselines3 agent's VecNormalize file, if it is not beside the zip; or "none" if
    its observations were not normalised."""
    seed: int = 0
    """Decides everything random."""
    json: bool = False
    """Print the result as JSON."""

    def _prepare(
        self, sources: Sequence[str], outputs: Sequence[Path | None] = ()
    ) -> tuple[list["Policy"], "Env"]:
        """The policies and their environment, once it is clear that the outputs can be written."""
        from pdjax.formats.files import check_writable
        from pdjax.jobs.pairing import env_for

        targets = [check_writable(path) for path in outputs if path is not None]
        if len(set(targets)) < len(targets):
            raise InputError("Two outputs have the same name. Give each its own.")
        options = {"engine": self.engine} | _json_object(
            "--env-kwargs", self.env_kwargs, '{"g": 9.8}'
        )
        policies = [self._load(source, targets) for source in sources]
        return policies, env_for(policies, self.env, **options)

    def _load(self, source: str, targets: list[Path]) -> "Policy":
        from pdjax.formats.loading import locate

        if source == _DEMO:
            return pdjax.demo_teacher()
        normalizer: Any = False if self.normalizer == "none" else self.normalizer
        policy = pdjax.load(source, normalizer=normalizer)
        if not source.startswith("hf://") and locate(source).resolve() in targets:
            raise InputError(f"The output would overwrite the input {source}. Choose another name.")
        return policy


@dataclasses.dataclass(kw_only=True)
class _Training(_Command):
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

    def _start(self, sources: Sequence[str]) -> tuple[list["Policy"], "Env"]:
        if self.plot is not None:
            from pdjax.jobs.plots import check_plot_path

            check_plot_path(self.plot)
        if self.out is not None and self.out.suffix.lower() in (".zip", ".onnx", ".c", ".pkl"):
            raise InputError(
                f"--out writes safetensors, not {self.out.suffix}. End it in .safetensors."
            )
        return self._prepare(sources, [self.out, self.plot])

    def _keywords(self, config: Any, *names: str) -> dict[str, Any]:
        """For the job: the flags that were given, of the common ones and `names`."""
        names += ("hidden", "activation", "learning_rate", "max_samples")
        flags = {name: getattr(self, name) for name in names if getattr(self, name) is not None}
        options = _json_object("--options", self.options, '{"num_envs": 64}')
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


@dataclasses.dataclass(kw_only=True)
class Distill(_Training):
    """Distil a teacher into a small student, and measure how much of its return is kept."""

    teacher: tuple[str, ...]
    """A Stable-Baselines3 zip, a brax checkpoint, a pdjax file, hf://OWNER/REPO, or "demo" for a
    built-in Pendulum teacher. Several are pooled on one task."""
    method: str = "supervised"
    """Who acts: supervised (the student), cloning (the teacher), dagger (both) or dart (the
    teacher, with noise)."""
    loss: str | None = None
    """mse, nll, kl, reverse_kl, wasserstein, cross_entropy or q_regression. By default it follows
    from what the teacher offers."""
    stochastic: bool = False
    """Also learn the teacher's spread, so that the student can sample actions."""
    temperature: float | None = None
    """Divides the teacher's logits or Q-values. By default it is fitted to them."""

    def run(self) -> Output:
        keywords = self._keywords(pdjax.SupervisedConfig, "loss", "temperature")
        keywords |= {"stochastic": True} if self.stochastic else {}
        teachers, env = self._start(self.teacher)
        return self._finish(pdjax.distill(teachers, env, method=self.method, **keywords))


@dataclasses.dataclass(kw_only=True)
class Train(_Training):
    """Train a policy by reinforcement learning, for example as a teacher."""

    algorithm: tyro.conf.Positional[str] = "ppo"
    """ppo, pg, gasil, dqn, td3, ddpg, gumbel_td3 or sac."""
    init: str | None = None
    """A policy to continue from."""
    target_return: float | None = None
    """Stop as soon as the validation return reaches this."""

    def run(self) -> Output:
        from pdjax.rl.learners import config_for

        keywords = self._keywords(config_for(self.algorithm), "target_return")
        starts, env = self._start([] if self.init is None else [self.init])
        init = starts[0] if starts else None
        return self._finish(pdjax.train(self.algorithm, env, init=init, **keywords))


@dataclasses.dataclass(kw_only=True)
class Evaluate(_Command):
    """Measure a policy's return and, given its teacher, the share kept."""

    policy: tyro.conf.Positional[str]
    """A pdjax file, a Stable-Baselines3 zip or hf://OWNER/REPO."""
    teacher: tuple[str, ...] = ()
    """The teacher to compare with."""
    episodes: int = 100
    """How many episodes to play."""
    stochastic: bool = False
    """Sample actions."""

    def run(self) -> Output:
        (policy, *teachers), env = self._prepare([self.policy, *self.teacher])
        options: dict[str, Any] = {
            "episodes": self.episodes,
            "seed": self.seed,
            "deterministic": not self.stochastic,
        }
        result = (
            pdjax.compare(policy, teachers, env, **options)
            if teachers
            else pdjax.evaluate(policy, env, **options)
        )
        return str(result), result.to_dict()


@dataclasses.dataclass(kw_only=True)
class Play(_Command):
    """Film a policy, beside its teacher if one is given."""

    policy: tyro.conf.Positional[str]
    """A pdjax file, a Stable-Baselines3 zip or hf://OWNER/REPO."""
    teacher: str | None = None
    """The teacher to show on the left."""
    out: Path = Path("play.mp4")
    """The video: .mp4 or .gif."""
    steps: int = 1000
    """Stop filming after this many steps."""

    def run(self) -> Output:
        sources = {"policy": self.policy}
        if self.teacher is not None:
            sources = {"teacher": self.teacher, "student": self.policy}
        policies, env = self._prepare(list(sources.values()), [self.out])
        named = dict(zip(sources, policies, strict=True))
        earned = pdjax.play(named, env, out=self.out, seed=self.seed, steps=self.steps)
        lines = [f"{name:<8} {value:,.1f}" for name, value in earned.items()]
        text = "\n".join([f"task     {env}", *lines, f"saved    {self.out}"])
        return text, {"env": str(env), "returns": earned, "out": str(self.out)}


@contextlib.contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Simulators print from C, which would end up in a script's JSON."""
    sys.stdout.flush()
    stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(stdout, 1)
        os.close(stdout)


def main(args: Sequence[str] | None = None) -> int:
    command = tyro.cli(
        Distill | Train | Evaluate | Play,
        args=args,
        prog="pdjax",
        description="Policy distillation in JAX.",
        config=(tyro.conf.FlagCreatePairsOff,),
    )
    try:
        with _stdout_to_stderr():
            text, data = command.run()
    except (InputError, TrainingError, OSError) as error:
        print(f"pdjax: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        return 130
    print(json.dumps(data) if command.json else text)
    return 0
