"""A dataset's returns stand for a teacher only on the task that they were earned on."""

import json
import math
import sys
import warnings

import gymnasium as gym
import minari
import numpy as np
import pytest

import pdjax
from pdjax.cli import main
from pdjax.core.rollout import Episodes
from pdjax.evaluation.evaluator import RANDOM, Evaluator
from pdjax.jobs.sources import Sources
from pdjax.reports.measured import Measured
from pdjax.reports.recorded import against_dataset
from support.common import QUICK


def balance(obs):
    return int(obs[2] + 0.5 * obs[3] > 0)


def paying_double():
    env = gym.make("CartPole-v1", max_episode_steps=100)
    return gym.wrappers.TransformReward(env, lambda reward: 2 * reward)


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    """Minari datasets of CartPole under a limit of 100 steps, by whether they name an eval_env."""
    made = {}
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(action="ignore"):
        patch.setenv("MINARI_DATASETS_PATH", str(tmp_path_factory.mktemp("minari")))
        for name, episodes in (("plain", 10), ("eval", 3)):
            env = minari.DataCollector(gym.make("CartPole-v1", max_episode_steps=100))
            for seed in range(episodes):
                (obs, _), done = env.reset(seed=seed), False
                while not done:
                    obs, _, *ended, _ = env.step(balance(obs))
                    done = any(ended)
            other = gym.make("CartPole-v1", max_episode_steps=60) if name == "eval" else None
            made[name] = env.create_dataset(f"tests/{name}-v0", eval_env=other)
    return made


def report(dataset, env, lasts):
    """Of a student that lasts so many steps, on a task that pays 1 for each."""
    sources = Sources.of(dataset, env, None)
    evaluator, student = Evaluator(sources.env), pdjax.demo_teacher()
    played = {}
    for name, length in (("student", lasts), (RANDOM, 10)):
        lengths = np.full(100, length)
        played[evaluator.key(name)] = Episodes.of(lengths.astype("f4"), lengths, lengths < 0)
    times = {"compile_seconds": 0.0, "run_seconds": 0.0}
    run = Measured(evaluator, "student", student, played)
    return against_dataset(run, student, sources.dataset, times)


def cart_pole_steps(lengths, terminated=(), **task):
    ends, count = np.cumsum(lengths) - 1, sum(lengths)
    fell = np.isin(np.arange(count), ends[list(terminated)])
    flags = {"terminations": fell, "truncations": np.isin(np.arange(count), ends) & ~fell}
    return pdjax.Dataset(
        np.zeros((count, 4)), np.zeros(count, int), np.ones(count), **flags, **task
    )


def test_a_student_plays_under_the_time_limit_of_its_dataset(recorded):
    result = pdjax.distill(recorded["plain"], "CartPole-v1", progress=False, **QUICK)
    assert result.env == "CartPole-v1(max_episode_steps=100)"
    assert result.kept == pytest.approx(1, abs=0.02)


def test_steps_collected_on_an_object_or_shuffled_do_not_stand_for_the_plain_task():
    steps = pdjax.collect(pdjax.demo_teacher(), gym.make("Pendulum-v1", g=2.0), samples=600)
    assert steps.task.kwargs["g"] == 2
    plain = report(steps, pdjax.make_env("Pendulum-v1"), lasts=200)
    assert np.isnan(plain.kept) and "recorded on Pendulum-v1(g=2.0" in str(plain)
    shuffled = steps.take(np.random.default_rng(0).permutation(600))
    assert "not in the order played" in str(report(shuffled, "Pendulum-v1", lasts=200))


def test_a_command_plays_under_that_limit_too(recorded, tmp_path, capsys):
    pdjax.save_dataset(pdjax.load_dataset(recorded["plain"]), path := tmp_path / "a.npz")
    line = ["distill", "--dataset", str(path), "--env", "CartPole-v1", "--json"]
    assert main([*line, "--options", json.dumps(QUICK)]) == 0
    assert json.loads(capsys.readouterr().out)["kept"] == pytest.approx(1, abs=0.02)


def test_a_datasets_own_evaluation_task_is_played_also_once_saved(recorded, tmp_path):
    pdjax.save_dataset(pdjax.load_dataset(recorded["eval"]), tmp_path / "a.npz")
    for source in (recorded["eval"], tmp_path / "a.npz"):
        result = report(source, "CartPole-v1", lasts=35)
        assert result.env == "CartPole-v1(max_episode_steps=60)"
        assert (result.teacher.mean, result.kept) == pytest.approx((60, 0.5))


@pytest.mark.parametrize(
    ("env", "cause"),
    [
        (lambda: pdjax.make_env("CartPole-v1"), "cut after 100 steps"),
        (lambda: pdjax.make_env("CartPole-v0", max_episode_steps=100), "recorded on CartPole-v1"),
        (lambda: paying_double, "plays CartPole-v1(max_episode_steps=100) + TransformReward"),
        (
            lambda: gym.make("CartPole-v1", max_episode_steps=100, sutton_barto_reward=True),
            "sutton",
        ),
    ],
)
def test_returns_from_another_task_give_no_share(env, cause, recorded):
    result = report(recorded["plain"], env(), lasts=80)
    assert math.isnan(result.kept) and cause in str(result)


@pytest.mark.parametrize(
    ("lengths", "terminated", "lasts", "teacher"),
    [
        ([100] * 9, (), 500, None),
        ([100] * 9, (), 80, None),
        ([40] * 30 + [100, 40], [*range(30), 31], 80, None),
        ([100] * 9, (), 100, 100),  # The task itself cuts the student's there.
        ([600] * 9, (), 400, 500),
        ([500] * 9 + [17], (), 400, 500),  # The recording stopped.
        ([500, 30] * 5, (), 400, None),
        ([40, 60] * 5, range(10), 500, 50),
    ],
)
def test_without_a_task_the_lengths_show_another_limit(lengths, terminated, lasts, teacher):
    result = report(cart_pole_steps(lengths, terminated), "CartPole-v1", lasts)
    expected = math.nan if teacher is None else (lasts - 10) / (teacher - 10)
    assert result.kept == pytest.approx(expected, nan_ok=True)


def test_a_fault_of_minaris_is_not_blamed_on_the_file(recorded, monkeypatch, tmp_path):
    folder = recorded["plain"].storage.data_path
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "minari.dataset._storages.hdf5_storage", None)
        with pytest.raises(pdjax.InputError, match="minari is installed, but does not work"):
            pdjax.load_dataset(folder)
    with monkeypatch.context() as patch:
        (tmp_path / "minari.py").write_text("raise AttributeError('a clash of versions')")
        patch.syspath_prepend(tmp_path)
        patch.delitem(sys.modules, "minari")
        with pytest.raises(pdjax.InputError, match=r"does not work \(AttributeError: a clash"):
            pdjax.load_dataset(folder)
    (tmp_path / "metadata.json").write_text(json.dumps({"minari_version": "9.0.0"}))
    with pytest.raises(pdjax.InputError, match=r"minari 9\.0\.0 wrote it.*--upgrade"):
        pdjax.load_dataset(tmp_path)
