"""A teacher that needs no download, for trying pdjax out."""

from pathlib import Path

from pdjax.formats.loading import load
from pdjax.policy.policy import Policy


def demo_teacher() -> Policy:
    """A Pendulum-v1 policy, from `pdjax train sac --env Pendulum-v1 --hidden 128 128`."""
    return load(Path(__file__).with_name("demo_teacher.safetensors"))
