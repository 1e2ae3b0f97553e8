"""The commands that work on one agent's policy."""

import dataclasses
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import tyro

import pdjax
from pdjax.cli.base import FileCommand, PolicyCommand, TrainingCommand, disturbances
from pdjax.cli.outputs import Output, check_outputs, check_targets, writes
from pdjax.errors import InputError


@dataclasses.dataclass(kw_only=True)
class _Teaching(TrainingCommand):
    student_obs: tuple[str, ...] | None = None
    """The indices, or the keys of a dict, that the student reads. By default, everything."""
    history: int | None = None
    """How many frames the student reads, the current one included."""
    observation_noise: float | None = None
    """The std of Gaussian noise on what the student reads, in training and in its report."""
    observation_delay: int | None = None
    """How many steps late the student's observations arrive."""
    check_teacher: bool = True
    """Go on even if the teacher earns far less than its file records."""
    disturb: tuple[str, ...] | None = None
    """Either none; or some of action, noise, latency, push, mass, friction and motor, each with any
    strength, as in push=1 or mass=0.8,1.2. By default, all that the task can take, calibrated."""
    report: Path | None = None
    """Where to save a page with the results, a stress test and a video, such as report.html."""

    def outputs(self) -> dict[str, Path | None]:
        return super().outputs() | {"report": self.report}

    def _check_report(self, sources: Sequence[str]) -> None:
        if self.report is not None:
            from pdjax.jobs.report import check_report_path

            check_report_path(self.report)
            check_targets([self.report], sources)

    def _finish(self, result: Any) -> Output:
        text, data = super()._finish(result)  # The student is safe before the page is begun.
        if self.report is None or not writes():
            return text, data
        result.report(self.report, command=self.typed, progress=not self.quiet)
        return f"{text}\nsaved    {self.report}", data | {"report": str(self.report)}

    def _file_options(self) -> dict[str, Any]:
        is_the_students = self.frame_stack is None and self.history is not None
        unstacked = {"history_layout": None, "term_sizes": None}
        return super()._file_options() | (unstacked if is_the_students else {})

    def _keywords(self, config: Any, *names: str) -> dict[str, Any]:
        names += ("check_teacher", "history", "observation_noise", "observation_delay")
        if self.history_layout == "term" and self.term_sizes is None:
            raise InputError("--history-layout term needs the size of each term, in --term-sizes.")
        if (self.history or 1) > 1 and self.history_layout != "frame":
            names += ("term_sizes",)
        keywords = super()._keywords(config, *names)
        if self.disturb is not None:
            keywords["disturb"] = disturbances(self.disturb)
        if self.student_obs is not None:
            chosen = [int(x) if re.fullmatch(r"-?\d+", x) else x for x in self.student_obs]
            keywords["student_obs"] = chosen
        return keywords


@dataclasses.dataclass(kw_only=True)
class Distill(_Teaching):
    """Distil a teacher into a small student, and measure how much of its return is kept."""

    teacher: tuple[str, ...] = ()
    """A Stable-Baselines3 zip, ONNX, TorchScript, a checkpoint of rsl_rl, rl_games, skrl or brax,
    a pdjax file, hf://OWNER/REPO, FILE.py:NAME for Python code, or "demo" for a built-in Pendulum
    teacher. Several are pooled on one task."""
    dataset: str | None = None
    """An .npz file, a Minari folder or minari:ID to learn from, in place of asking a teacher."""
    method: str = "supervised"
    """Who acts: supervised (the student), cloning (the teacher), dagger (both) or dart (the
    teacher, with noise). Or bpd, whose student prunes itself; or ppd or kickstart, which also learn
    from reward."""
    loss: str | None = None
    """mse, weighted_mse, nll, kl, reverse_kl, wasserstein, cross_entropy or q_regression. By
    default it follows from what the teacher offers."""
    memory: str | None = None
    """gru or lstm, for a student that remembers."""
    stochastic: bool = False
    """Also learn the teacher's spread, so that the student can sample actions."""
    temperature: float | None = None
    """Divides the teacher's logits or Q-values. By default it is fitted to them."""
    tasks: tuple[str, ...] = ()
    """A name for each teacher. One student then learns all their tasks."""

    def _several_tasks(self, sources: list[str], dataset: str | None, keywords: Any) -> Output:
        if len(set(self.tasks)) != len(self.tasks) or len(self.tasks) != len(sources):
            raise InputError(f"--tasks needs a different name for each of {len(sources)} teachers.")
        if self.env is not None:
            raise InputError("With --tasks, each teacher brings its own task. Leave out --env.")
        if self.report is not None:
            raise InputError("A page is of one task. With --tasks, leave out --report.")
        teachers = dict(zip(self.tasks, self._policies(sources, ()), strict=True))
        envs = {name: self._env_for([teacher]) for name, teacher in teachers.items()}
        return self._finish(pdjax.distill(teachers, envs, dataset=dataset, **keywords))

    def run(self) -> Output:
        from pdjax.formats.datasets.files import names_dataset
        from pdjax.jobs.distill import config_for
        from pdjax.jobs.pairing import env_for_dataset

        config = pdjax.MultiTaskConfig if self.tasks else config_for(self.method)
        keywords = self._keywords(config, "loss", "temperature", "memory")
        keywords |= {"method": self.method} | ({"stochastic": True} if self.stochastic else {})
        sources, dataset = list(self.teacher), self.dataset
        if dataset is None and len(sources) == 1 and names_dataset(sources[0]):
            dataset = sources.pop()
        if dataset is None and not sources:
            raise InputError("There is nothing to learn from. Give --teacher or --dataset.")
        check_outputs(self.out, self.plot, [*sources, *filter(None, [dataset])])
        self._check_report([*sources, *filter(None, [dataset])])
        if self.tasks:
            return self._several_tasks(sources, dataset, keywords)
        teachers = self._policies(sources, ())
        recorded = None if dataset is None else pdjax.load_dataset(dataset)
        if not teachers and recorded is not None:
            task = self.env and env_for_dataset(recorded, self.env, **self._env_options())
            if self.agent is not None:
                raise InputError("--agent chooses from a team, but there is only a dataset.")
            return self._finish(pdjax.distill(recorded, task, **keywords))
        env = self._env_for(teachers)
        return self._finish(pdjax.distill(teachers, env, dataset=recorded, **keywords))


@dataclasses.dataclass(kw_only=True)
class Shrink(_Teaching):
    """Search for the smallest student that keeps a share of the teacher's return."""

    teacher: tuple[str, ...]
    """Any policy that distill takes."""
    keep: float = 0.95
    """The share of the teacher's return to keep."""
    max_params: int | None = None
    """Try no student that is larger."""
    max_seconds: float | None = None
    """Start no trial that would take the job past this."""
    hidden: tuple[int, ...] | None = None
    """Prune only a network of these widths. By default several depths are tried."""
    plot: Path | None = None
    """Where to save the plot of size against share kept, such as sizes.png."""
    max_samples: tyro.conf.Suppress[None] = None

    def run(self) -> Output:
        keywords = self._keywords(pdjax.SupervisedConfig, "keep", "max_params", "max_seconds")
        self._check_report(self.teacher)
        teachers = self._start(self.teacher)
        return self._finish(pdjax.shrink(teachers, self._env_for(teachers), **keywords))


@dataclasses.dataclass(kw_only=True)
class Collect(PolicyCommand):
    """Record a policy's episodes as a dataset."""

    policy: tyro.conf.Positional[str]
    """Any policy that distill takes."""
    out: Path
    """Where to save the dataset, as .npz."""
    samples: int = 100_000
    """How many steps to keep."""
    noise: float = 0.0
    """The std of noise on real actions, in units of half their range; or the chance of a uniform
    choice."""
    check_teacher: bool = True
    """Go on even if the policy earns far less than its file records."""

    def run(self) -> Output:
        (policy,), env = self._prepare([self.policy], [self.out])
        dataset = pdjax.collect(
            policy,
            env,
            samples=self.samples,
            noise=self.noise,
            seed=self.seed,
            check_teacher=self.check_teacher,
        )
        pdjax.save_dataset(dataset, self.out)
        data = {"env": str(env), "samples": len(dataset), "out": str(self.out)}
        return f"task     {env}\nsaved    {self.out}, {len(dataset):,} steps", data


@dataclasses.dataclass(kw_only=True)
class Train(TrainingCommand):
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
        starts = self._start([] if self.init is None else [self.init])
        init, env = starts[0] if starts else None, self._env_for(starts)
        return self._finish(pdjax.train(self.algorithm, env, init=init, **keywords))


@dataclasses.dataclass(kw_only=True)
class Evaluate(PolicyCommand):
    """Measure a policy's or a team's return and, given its teacher, the share kept."""

    policy: tyro.conf.Positional[str]
    """Any policy that distill takes."""
    teacher: tuple[str, ...] = ()
    """The teacher to compare with."""
    episodes: int = 100
    """How many episodes to play."""
    stochastic: bool = False
    """Sample actions."""

    def run(self) -> Output:
        (policy, *teachers), env = self._prepare([self.policy, *self.teacher])
        if isinstance(policy, pdjax.Team) and not (teachers or self.stochastic):
            whole = pdjax.evaluate_team(policy, env, episodes=self.episodes, seed=self.seed)
            return str(whole), whole.to_dict()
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
class Play(PolicyCommand):
    """Film a policy or a team, beside its teacher if one is given."""

    policy: tyro.conf.Positional[str]
    """Any policy that distill takes."""
    teacher: str | None = None
    """The teacher to show on the left."""
    out: Path = Path("play.mp4")
    """The video: .mp4 or .gif."""
    steps: int = 1000
    """Stop filming after this many steps."""
    worst: bool = False
    """Run a stress test, and film the episode in which the policy is furthest behind --teacher."""

    def run(self) -> Output:
        from pdjax.envs.mujoco_drawing import offscreen_opengl

        sources = {"policy": self.policy}
        if self.teacher is not None:
            sources = {"teacher": self.teacher, "student": self.policy}
        elif self.worst:
            raise InputError("--worst needs a teacher to compare with. Give --teacher.")
        with offscreen_opengl():  # A task may make its renderer as it is built.
            policies, env = self._prepare(list(sources.values()), [self.out])
        named = dict(zip(sources, policies, strict=True))
        worst = None
        if self.worst:
            worst = pdjax.stress(named["student"], named["teacher"], env, seed=self.seed).worst
        settings: dict[str, Any] = {"seed": self.seed, "steps": self.steps, "episode": worst}
        earned = pdjax.play(named, env, out=self.out, **settings)
        lines = [f"worst    {worst}"] * self.worst
        lines += [f"{name:<8} {value:,.1f}" for name, value in earned.items()]
        text = "\n".join([f"task     {env}", *lines, f"saved    {self.out}"])
        return text, {"env": str(env), "returns": earned, "out": str(self.out)}


@dataclasses.dataclass(kw_only=True)
class Export(PolicyCommand):
    """Write a policy as ONNX or C, and check that it acts as the policy does."""

    policy: tyro.conf.Positional[str]
    """Any policy file that distill takes."""
    out: tyro.conf.Positional[Path]
    """NAME.onnx, or NAME.c to write that and NAME.h."""
    int8: bool = False
    """Store the weights as int8."""
    inputs: Literal["whole", "student", "stacked"] = "whole"
    """Whether the export takes the whole observation, only what the policy reads of it, or the
    policy's history of that as one vector."""
    env: str | None = None
    """A task whose observations to check on. With --int8, the return is measured there, and the
    weights are fine-tuned if rounding cost any. By default there is none."""
    episodes: int = 100
    """How many fresh episodes the int8 return comes from."""
    quiet: bool = False
    """Show no progress."""

    def run(self) -> Output:
        from pdjax.jobs.export import output_paths

        if self.env is None and (self.engine is not None or self.env_kwargs != "{}"):
            raise InputError("--engine and --env-kwargs describe a task. Name it with --env.")
        policies = self._policies([self.policy], output_paths(self.out))
        result = pdjax.export(
            policies[0],
            self.out,
            int8=self.int8,
            inputs=self.inputs,
            env=None if self.env is None else self._env_for(policies),
            seed=self.seed,
            episodes=self.episodes,
            progress=not self.quiet,
        )
        return str(result), result.to_dict()


@dataclasses.dataclass(kw_only=True)
class Inspect(FileCommand):
    """Show a policy file's kind, inputs, normaliser, layers and memory."""

    file: tyro.conf.Positional[str]
    """Any policy file that distill takes, or a run's folder."""
    seed: tyro.conf.Suppress[int] = 0
    hosts: tyro.conf.Suppress[None] = None

    def run(self) -> Output:
        from pdjax.formats.inspection import as_text, inspect
        from pdjax.formats.loading import Options

        facts = inspect(self.file, Options(**self._file_options()))
        return as_text(facts), facts
