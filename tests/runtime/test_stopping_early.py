"""What is kept when a signal or an exception ends a job."""

import json
import signal
import subprocess
import sys

import jax.numpy as jnp
import pytest

import pdjax
from pdjax.cli import main
from pdjax.runtime import playing
from pdjax.runtime.runs import SingleRun
from support.chunks import assert_same
from support.common import QUICK
from support.golden_jobs import ENV, TEACHER
from support.probes import Corridor, Noise

OPTIONS = QUICK | {"patience": None, "max_samples": 12_800, "updates_per_round": 10, "hidden": (4,)}


def distill(**more):
    return pdjax.distill(TEACHER, ENV, progress=False, disturb=False, **OPTIONS | more)


def after(monkeypatch, owner, name, calls, event):
    """Once, just as that call ends, when a chunk has consumed its learner."""
    usual, counts = getattr(owner, name), iter(range(1, 10**6))

    def eventful(*arguments):
        result = usual(*arguments)
        if next(counts) == calls:
            event()
        return result

    monkeypatch.setattr(owner, name, eventful)


def sigterm():
    assert signal.getsignal(signal.SIGTERM) != signal.SIG_DFL
    signal.raise_signal(signal.SIGTERM)


def fail():
    raise ZeroDivisionError("the user's")


@pytest.mark.parametrize("place", [(SingleRun, "advance", 2), (playing, "play", 2)])
def test_sigterm_saves_a_checkpoint_that_repeats_no_training(place, chunks, monkeypatch, tmp_path):
    unbroken, needed = distill(), chunks.count
    after(monkeypatch, *place, sigterm)
    with pytest.raises(pdjax.Interrupted) as interrupted:
        distill(checkpoint=tmp_path, checkpoint_seconds=1e6)
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    assert_same(pdjax.load(tmp_path), interrupted.value.policy)
    assert_same(distill(checkpoint=tmp_path).state, unbroken.state)
    assert chunks.count == 2 * needed


def test_a_second_signal_does_not_wait(monkeypatch, tmp_path):
    reached = []
    after(monkeypatch, SingleRun, "advance", 2, lambda: [sigterm(), sigterm(), reached.append(1)])
    with pytest.raises(pdjax.Interrupted) as interrupted:
        distill(checkpoint=tmp_path)
    assert interrupted.value.policy is not None and not reached


def test_a_programs_own_use_of_sigterm_is_left_alone(monkeypatch):
    caught = []
    usual = signal.signal(signal.SIGTERM, lambda *given: caught.append(given[0]))
    after(monkeypatch, SingleRun, "advance", 2, sigterm)
    try:
        assert distill().stop_reason == "max_samples was reached"
    finally:
        signal.signal(signal.SIGTERM, usual)
    assert caught == [signal.SIGTERM]


@pytest.mark.parametrize("event", [sigterm, fail, sys.exit])
def test_a_command_that_stops_early_saves_its_best_student(event, monkeypatch, tmp_path):
    after(monkeypatch, SingleRun, "advance", 2, event)
    out = tmp_path / "student.safetensors"
    line = ["distill", "--teacher", "demo", "--out", str(out), "--options", json.dumps(OPTIONS)]
    if event is sigterm:
        assert main(line) == 143
    else:
        with pytest.raises(ZeroDivisionError if event is fail else SystemExit):
            main(line)
    assert pdjax.load(out).num_params == 21


def test_an_exception_in_a_callback_carries_the_best_student_and_saves_the_job(tmp_path):
    with pytest.raises(ZeroDivisionError, match=r"in this exception's \.policy") as raised:
        distill(callback=lambda stage, policy: fail(), checkpoint=tmp_path)
    assert_same(pdjax.load(tmp_path), raised.value.policy)


@pytest.mark.slow
def test_an_environment_that_raises_leaves_its_exception_the_best_student_and_a_checkpoint(
    tmp_path,
):
    stages = []

    class Fragile(Corridor):
        def step(self, action):
            return fail() if len(stages) == 2 else super().step(action)

    def job():
        teacher = pdjax.from_function(lambda obs: jnp.array([0, obs["door"] - 1]), Fragile)
        options = OPTIONS | {"steps_per_round": 4, "max_samples": 1792, "checkpoint": tmp_path}
        return pdjax.distill(teacher, Fragile, callback=lambda *x: stages.append(x), **options)

    with pytest.raises(ZeroDivisionError, match="the user's") as raised:
        job()
    assert_same(raised.value.policy, stages[1][1])
    assert_same(pdjax.load(tmp_path), stages[1][1])
    stages.append(None)
    assert [stage.samples for stage in job().log] == [256, 768, 1792] and len(stages) == 4


def test_a_datasets_checkpoint_is_refused_for_another_task(tmp_path):
    options = OPTIONS | {"max_samples": 3200, "checkpoint": tmp_path, "progress": False}
    steps = pdjax.collect(TEACHER, ENV, samples=100)
    pdjax.distill(steps, ENV, **options)
    with pytest.raises(pdjax.InputError, match="another folder"):
        pdjax.distill(steps, Noise(), **options)


def test_a_run_that_raises_leaves_a_sweep_its_finished_runs():
    def loss(student, teacher, head, temperature):
        return fail() if finished else (student.action - teacher.action).sum(-1) ** 2

    finished, over = [], {"loss": ["mse", loss]}
    with pytest.MonkeyPatch.context() as patch, pytest.raises(ZeroDivisionError) as raised:
        after(patch, playing, "play", 1, lambda: finished.append(1))
        pdjax.sweep(TEACHER, ENV, seeds=range(2), over=over, progress=False, **OPTIONS)
    assert [row["loss"] for row in raised.value.results.table] == ["mse", "mse"]


NOISY = """
import ctypes, sys, pdjax.cli
run = pdjax.cli.Evaluate.run
pdjax.cli.Evaluate.run = lambda self: (ctypes.CDLL(None).printf(b"from C"), run(self))[1]
sys.argv[1:] = ["evaluate", "demo", "--json"]
pdjax.cli.program()
"""


def test_what_c_prints_stays_out_of_piped_json(monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    done = subprocess.run([sys.executable, "-c", NOISY], capture_output=True, text=True, check=True)
    assert json.loads(done.stdout)["env"] == "Pendulum-v1" and "from C" in done.stderr


def test_a_command_whose_reader_has_left_still_saves_its_student(tmp_path):
    line = [
        "distill",
        "--teacher",
        "demo",
        "--out",
        "s.safetensors",
        "--options",
        json.dumps(OPTIONS),
    ]
    piped = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "cwd": tmp_path}
    with subprocess.Popen([sys.executable, "-m", "pdjax", *line], **piped) as command:
        command.stdout.close()
    assert command.returncode == 0 and pdjax.load(tmp_path / "s.safetensors").num_params == 21
