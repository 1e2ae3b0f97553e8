"""The command that disturbs a student and its teacher."""

import dataclasses
from pathlib import Path

import tyro

import pdjax
from pdjax.cli.base import PolicyCommand, disturbances
from pdjax.cli.outputs import Output, check_outputs, written


@dataclasses.dataclass(kw_only=True)
class Stress(PolicyCommand):
    """Compare a student with its teacher under pushes, noise, latency and other physics."""

    policy: tyro.conf.Positional[str]
    """The student: any policy that distill takes."""
    teacher: tuple[str, ...]
    """The teacher to compare with."""
    disturb: tuple[str, ...] = ("all",)
    """Some of action, noise, latency, push, mass, friction and motor. Each is calibrated on the
    teacher, unless it has a strength, as in push=1 or mass=0.8,1.2."""
    episodes: int = 40
    """For each policy in each row."""
    plot: Path | None = None
    """Where to save the returns against each strength, such as stress.png."""
    quiet: bool = False
    """Show no progress."""

    def run(self) -> Output:
        sources, disturb = [self.policy, *self.teacher], disturbances(self.disturb)
        check_outputs(None, self.plot, sources)
        (policy, *teachers), env = self._prepare(sources)
        result = pdjax.stress(
            policy,
            teachers,
            env,
            disturb=disturb,
            episodes=self.episodes,
            seed=self.seed,
            progress=not self.quiet,
        )
        return written(result, None, None, self.plot)
