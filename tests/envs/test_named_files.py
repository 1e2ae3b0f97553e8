"""`file.py:name` as a task."""

import sys
from pathlib import Path

import pytest

import pdjax
from pdjax.policy.task import Task
from support.host_tasks import TEACHER, Slide, assert_plays_as_a_plain_loop

ROBOT = """
import pathlib, gymnasium as gym, pdjax
from support.host_tasks import Slide

pathlib.Path("ran").touch()
built = Slide(0.1)

def make(g=0.0):
    return Slide(g)

def make_vector(g=0.0):
    return gym.vector.SyncVectorEnv([lambda: Slide(g)] * 3)

def make_env(g=0.0):
    return pdjax.make_env(Slide(g))

def forgets_to_return():
    Slide()
"""


@pytest.fixture(autouse=True)
def robot(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.path", [*sys.path])
    Path("robot.py").write_text(ROBOT)


@pytest.mark.parametrize("name", ["make", "make_vector", "make_env", "Slide", "built"])
def test_a_name_may_be_an_environment_or_build_one(name):
    kwargs = {} if name == "built" else {"g": 0.1}
    env = pdjax.make_env(f"robot.py:{name}", **kwargs)
    assert env.task == Task.of(f"robot.py:{name}", kwargs)
    assert_plays_as_a_plain_loop(env, Slide(0.1), episodes=3)


def test_a_time_limit_is_added_for_a_function_that_takes_none():
    assert pdjax.make_env("robot.py:make", max_episode_steps=3).max_episode_steps == 3


@pytest.mark.parametrize(
    ("name", "kwargs", "message"),
    [
        ("make", {"gravity": 1}, "unexpected keyword argument 'gravity'"),
        ("built", {"g": 1}, "is not a function"),
        ("forgets_to_return", {}, "must return an environment, not None"),
        ("make_vector", {"max_episode_steps": 3}, "Set the time limit inside it"),
        ("pathlib", {}, "A module is not an environment"),
    ],
)
def test_mistakes_are_named(name, kwargs, message):
    with pytest.raises(pdjax.InputError, match=message):
        pdjax.make_env(f"robot.py:{name}", **kwargs)


def test_a_file_that_a_policy_names_runs_only_if_the_user_names_it_too():
    policy = TEACHER.replace(task=Task.of("robot.py:make", {"g": 0.1}))
    with pytest.raises(pdjax.InputError, match=r'pass env="robot\.py:make"'):
        pdjax.evaluate(policy)
    Path("ROBOT.py").write_text("from support.host_tasks import Slide as make")
    assert_plays_as_a_plain_loop("ROBOT.py:make", Slide(), episodes=3, policy=policy)
    assert not Path("ran").exists()
    Path("robot.py").write_text(ROBOT)
    assert_plays_as_a_plain_loop("robot.py:make", Slide(0.1), episodes=3, policy=policy)
