"""A container's limits count, and not the host's figures."""

import os

import psutil
import pytest

from pdjax import machine
from pdjax.runtime import memory

MIB = 2**20
VERSION_1 = "2:cpu,cpuacct:/jobs/mine\n1:memory:/jobs/mine\n0::/"
LAYOUTS = {
    "version 2": ("0::/", "/", {"v2/cpu.max": "250000 100000", "v2/memory.max": 64 * MIB}),
    "version 2, in a parent": (
        "0::/jobs/mine",
        "/",
        {"v2/jobs/cpu.max": "300000 100000", "v2/jobs/mine/cpu.max": "max 100000"}
        | {"v2/jobs/memory.max": 64 * MIB, "v2/jobs/mine/memory.max": "max"},
    ),
    "version 1": (
        VERSION_1,
        "/",
        {"cpu/jobs/mine/cpu.cfs_quota_us": 150_000, "cpu/jobs/mine/cpu.cfs_period_us": 50_000}
        | {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100_000}
        | {"memory/jobs/mine/memory.limit_in_bytes": 64 * MIB}
        | {"memory/memory.limit_in_bytes": 2**63 - 4096},
    ),
    "version 1, mounted alone": (
        VERSION_1,
        "/jobs/mine",
        {"cpu/cpu.cfs_quota_us": 300_000, "cpu/cpu.cfs_period_us": 100_000}
        | {"memory/memory.limit_in_bytes": 64 * MIB},
    ),
}


@pytest.fixture(autouse=True)
def eight_of_many_cores(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "_PROCESS", tmp_path)
    monkeypatch.setattr(os, "cpu_count", lambda: 96)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_cgroup_limits_cores_and_memory(layout, tmp_path):
    groups, root, files = LAYOUTS[layout]
    mounts = (
        f"1 0 0:1 {root} {tmp_path}/cpu rw shared:5 - cgroup cgroup rw,cpu,cpuacct\n"
        f"2 0 0:2 {root} {tmp_path}/memory rw - cgroup cgroup rw,memory\n"
        f"3 0 0:3 / {tmp_path}/v2 rw - cgroup2 cgroup2 rw\n"
    )
    for name, text in (files | {"cgroup": groups, "mountinfo": mounts}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n".replace("\n\n", "\n"))
    assert (machine.core_count(), memory.host_bytes()) == (3, 64 * MIB)


def test_without_a_cgroup_the_affinity_and_the_hosts_memory_count():
    assert (machine.core_count(), memory.host_bytes()) == (8, psutil.virtual_memory().total)
