"""The cores and memory that this process may use, within a container's or a scheduler's limits."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

_PROCESS = Path("/proc/self")


def core_count() -> int:
    has_affinity = hasattr(os, "sched_getaffinity")
    counts = [len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1]
    for group in _control_groups("cpu"):
        quota = _numbers(group / "cpu.max") or _numbers(
            group / "cpu.cfs_quota_us", group / "cpu.cfs_period_us"
        )
        if quota:
            counts.append(math.ceil(quota[0] / quota[1]))
    return min(counts)


def memory_bytes() -> int:
    limits = [int(psutil.virtual_memory().total)]
    for group in _control_groups("memory"):
        limits += _numbers(group / "memory.max") + _numbers(group / "memory.limit_in_bytes")
    return min(limits)


def _control_groups(controller: str) -> Iterator[Path]:
    """The folders of this process's cgroups and of their parents, whose limits bind it too."""
    own: dict[str, Path] = {}  # By controller. Version 2 has one group, which names none.
    for line in _lines(_PROCESS / "cgroup"):
        _, controllers, path = line.split(":", 2)
        own |= dict.fromkeys(controllers.split(","), Path(path))
    for line in _lines(_PROCESS / "mountinfo"):
        _, _, _, root, mount, *_, kind, _, options = line.split(" ")
        if kind == "cgroup2" or (kind == "cgroup" and controller in options.split(",")):
            group = own.get("" if kind == "cgroup2" else controller, Path(root))
            # A container may mount its own group alone.
            inside = group.relative_to(root) if group.is_relative_to(root) else Path()
            yield from (Path(mount, each) for each in (inside, *inside.parents))


def _numbers(*files: Path) -> list[int]:
    """None if there is no limit, which is written as "max" or -1."""
    words = [word for file in files for line in _lines(file) for word in line.split()]
    return list(map(int, words)) if all(map(str.isdigit, words)) else []


def _lines(file: Path) -> list[str]:
    with contextlib.suppress(OSError):
        return os.fsdecode(file.read_bytes()).splitlines()
    return []
