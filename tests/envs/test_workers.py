"""Slow environments, in worker processes."""

import signal
import subprocess
import sys
import textwrap
import threading
import time

import psutil
import pytest

import pdjax
from pdjax.envs.host import copy_pool
from support.host_tasks import TEACHER, Slide, assert_plays_as_a_plain_loop

ROBOT = """
import os, time
import gymnasium as gym, numpy as np

class Jammed(Exception):
    def __init__(self, joint, angle):
        super().__init__(f"{joint} at {angle}")
        self.joint = joint

class Slide(gym.Env):
    observation_space = gym.spaces.Box(-np.inf, np.inf, (1,))
    action_space = gym.spaces.Box(-1, 1, (1,))
    g = 0.0

    def __init__(self, seconds=0.0, parent=None, fault=""):
        self.seconds, self.parent, self.fault = seconds, parent, fault

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x, self.steps, self.is_probe = self.np_random.uniform(-2, 2), 0, seed < 10_000
        return np.float32([self.x]), {}

    def step(self, action):
        time.sleep(self.seconds)
        if os.getpid() != self.parent and not self.is_probe:
            exec(self.fault, {"Jammed": Jammed, "os": os, "time": time})
        self.x, self.steps = self.x + action[0] + self.g, self.steps + 1
        return np.float32([self.x]), -abs(self.x), False, self.steps >= 8, {}
"""


@pytest.fixture
def robot(tmp_path):
    (tmp_path / "slow_robot.py").write_text(ROBOT)
    yield f"{tmp_path / 'slow_robot.py'}:Slide"
    assert not workers_of(psutil.Process())


def workers_of(process):
    return [x for x in process.children() if "pdjax.envs.host.worker" in x.cmdline()]


def test_only_slow_environments_get_workers_and_the_returns_are_the_same(robot, monkeypatch, capfd):
    monkeypatch.setattr(copy_pool, "core_count", lambda: 2)
    options = {"parent": psutil.Process().pid, "fault": "print('in a worker')"}
    for seconds in (0, 3e-4):
        result = assert_plays_as_a_plain_loop(
            pdjax.make_env(robot, seconds=seconds, **options), Slide()
        )
        assert capfd.readouterr().err.count("in a worker") == (8 * 12 if seconds else 0)
        assert not any("one core" in note for note in result.notes)


def test_exceptions_come_back_as_themselves_and_crashes_are_reported(robot):
    options = {"workers": 1, "parent": psutil.Process().pid}
    env = pdjax.make_env(robot, fault="raise Jammed('knee', 2)", **options)
    with pytest.raises(
        pdjax.user_code.named_object(robot[:-5] + "Jammed"), match="knee at 2"
    ) as caught:
        pdjax.evaluate(TEACHER, env)
    assert caught.value.joint == "knee" and "in step" in caught.value.__notes__[0]
    with pytest.raises(RuntimeError, match="exit status 7"):
        pdjax.evaluate(TEACHER, pdjax.make_env(robot, fault="os._exit(7)", **options))


def test_what_a_worker_would_get_wrong_stays_in_this_process(robot, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    import slow_robot

    monkeypatch.delitem(sys.modules, "slow_robot")
    monkeypatch.setitem(sys.modules, "slow_robot", slow_robot)
    slow_robot.Slide.bonus_at_the_goal = 5  # Random steps would not show it.
    result = assert_plays_as_a_plain_loop(pdjax.make_env(slow_robot.Slide, workers=1), Slide())
    assert "behaves differently in another process" in result.notes[-1]
    lock = threading.Lock()
    result = assert_plays_as_a_plain_loop(
        pdjax.make_env(lambda: lock and Slide(), workers=1), Slide()
    )
    assert "cannot be built in another process" in result.notes[-1]
    with pytest.raises(pdjax.InputError, match="independent copies"):
        pdjax.make_env(Slide(), workers=1)


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_script_without_a_main_guard_leaves_no_worker(tmp_path, number):
    script = ROBOT + textwrap.dedent("""
        import jax, pdjax
        fault = "print('stuck', flush=True); time.sleep(600)"
        gym.register("Mine-v0", Slide, kwargs={"parent": os.getpid(), "fault": fault})
        env = pdjax.make_env(lambda: gym.make("Mine-v0"), workers=1)
        env.step(env.reset(jax.random.split(jax.random.key(0), 2)), np.zeros((2, 1), np.float32))
    """)
    (tmp_path / "script.py").write_text(script)
    with psutil.Popen([sys.executable, tmp_path / "script.py"], stderr=subprocess.PIPE) as process:
        assert any(b"stuck" in line for line in process.stderr)
        workers = workers_of(process)
        process.send_signal(number)
        process.wait(30)
    deadline = time.monotonic() + 10
    while (alive := list(filter(is_alive, workers))) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert len(workers) == 1 and not alive


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
