"""A teacher and a team that need no download, for trying pdjax out."""

from pathlib import Path

from pdjax.formats.loading import load
from pdjax.policy.policy import Policy
from pdjax.policy.team import Team


def demo_teacher() -> Policy:
    """A Pendulum-v1 policy, from `pdjax train sac --env Pendulum-v1 --hidden 128 128`."""
    return load(Path(__file__).with_name("demo_teacher.safetensors"))


def demo_team() -> Team:
    """Expert managers of pdjax:OneBox with their worker, from `benchmarks/experts.py`."""
    return load(Path(__file__).with_name("demo_team.safetensors"))
