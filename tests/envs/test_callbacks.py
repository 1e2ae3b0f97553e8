"""Host code's exceptions reach the caller, and calls that use host code leave nothing behind."""

import gc
import signal
import traceback
import weakref

import jax
import jax.numpy as jnp
import pytest

import pdjax
from pdjax.envs import callbacks
from pdjax.envs.mujoco.native import NativePhysics
from support.common import compilations
from support.host_tasks import (
    BRIEF,
    TEACHER,
    Slide,
    assert_plays_as_a_plain_loop,
    register,
    slide_like,
)


class Terminated(KeyboardInterrupt):
    pass


def failing(method, error, after):
    calls = []

    def faulty_method(self, *args, **options):
        calls.append(None)
        if len(calls) > after:
            raise error
        return getattr(Slide, method)(self, *args, **options)

    return slide_like(**{method: faulty_method}), calls


def test_the_callbacks_of_an_accelerator_play_and_raise_alike(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    teacher = pdjax.from_function(lambda obs: TEACHER.act(obs), Slide)  # So it compiles anew.
    with monkeypatch.context() as patch:
        patch.setattr(callbacks, "buffer_callback", None)
        returns = pdjax.evaluate(teacher, Slide, episodes=30).returns
        with pytest.raises(ValueError, match="the user's"):
            pdjax.evaluate(teacher, failing("step", ValueError("the user's"), 20)[0]())
    monkeypatch.undo()
    assert returns == pytest.approx(pdjax.evaluate(TEACHER, Slide, episodes=30).returns)


JOBS = {
    "evaluate": lambda env: pdjax.evaluate(TEACHER, env),
    "distill": lambda env: pdjax.distill(TEACHER, env, **BRIEF | {"patience": None}),
    "rollout": lambda env: pdjax.rollout(jax.random.key(0), TEACHER, env, steps=10, num_envs=3),
}


@pytest.mark.parametrize("job", JOBS)
@pytest.mark.parametrize("method", ["reset", "step"])
@pytest.mark.parametrize("kind", [ValueError, Terminated])
def test_an_exception_reaches_the_caller_as_itself(job, method, kind, capfd):
    error = kind("the arm is stuck")
    task, calls = failing(method, error, after=3)
    with pytest.raises(BaseException) as raised:
        JOBS[job](task())
    assert error is raised.value or (kind is Terminated and error is raised.value.__cause__)
    assert traceback.extract_tb(error.__traceback__)[-1].name == "faulty_method"
    assert (len(calls), capfd.readouterr().err) == (4, "")
    assert_plays_as_a_plain_loop(Slide(), Slide(), 2)


@pytest.mark.parametrize("after", [0, 5])
def test_a_factorys_exception_reaches_the_caller_as_itself(after, monkeypatch):
    error = ValueError("no licence left")
    for given in (lambda x: x, lambda x: register(monkeypatch, "Slide", lambda: x())):
        with pytest.raises(ValueError) as raised:
            pdjax.evaluate(TEACHER, given(failing("__init__", error, after)[0]))
        assert raised.value is error


def test_an_exception_under_the_users_own_jit_spoils_no_later_call():
    env = pdjax.make_env(failing("step", ValueError("the arm is stuck"), after=3)[0]())
    with pytest.raises(jax.errors.JaxRuntimeError, match="the arm is stuck"):
        jax.block_until_ready(jax.jit(JOBS["rollout"])(env))
    assert_plays_as_a_plain_loop(Slide(), Slide(), 2)


@pytest.fixture
def terminating():
    def terminate(number, frame):
        raise Terminated

    usual = signal.signal(signal.SIGUSR1, terminate)
    yield lambda: signal.raise_signal(signal.SIGUSR1)
    assert signal.signal(signal.SIGUSR1, usual) is terminate


def test_a_signal_stops_a_simulator_in_the_middle_of_its_step(terminating):
    def step(self, action):
        terminating()
        pytest.fail("It went on.")

    with pytest.raises(Terminated):
        pdjax.evaluate(TEACHER, slide_like(step=step)())


PENDULUM = pdjax.make_env("InvertedPendulum-v5", max_episode_steps=5)
STILL = pdjax.from_function(lambda obs: jnp.zeros(1), PENDULUM)


def test_a_signal_in_native_mujoco_is_raised_as_itself(terminating, monkeypatch, capfd):
    simulate = NativePhysics._simulate
    with monkeypatch.context() as patch, pytest.raises(Terminated):
        patch.setattr(NativePhysics, "_simulate", lambda *args: terminating() or simulate(*args))
        pdjax.evaluate(STILL, PENDULUM, episodes=2)
    assert pdjax.evaluate(STILL, PENDULUM, episodes=2).mean == 5
    assert not capfd.readouterr().err


@pytest.mark.parametrize(
    "form", ["object", *(pytest.param(x, marks=pytest.mark.slow) for x in ("factory", "id"))]
)
def test_later_calls_compile_nothing_and_keep_no_environment(form, monkeypatch):
    made = []

    def factory():
        made.append(weakref.ref(env := Slide()))
        return env

    def calls():
        for job in JOBS.values():
            job(factory() if form == "object" else factory if form == "factory" else name)

    name = register(monkeypatch, "Slide", factory)
    calls()
    with compilations() as compiled:
        calls()
    gc.collect()
    assert (compiled, [x() for x in made if x()]) == ([], [])


@pytest.mark.parametrize("options", [{}, {"xml_file": "inverted_pendulum.xml"}])
def test_later_calls_on_native_mujoco_compile_nothing(options):
    def call():
        env = pdjax.make_env("InvertedPendulum-v5", max_episode_steps=5, **options)
        pdjax.evaluate(STILL, env, episodes=2)
        return weakref.ref(env._physics)

    call()
    with compilations() as compiled:
        physics = call()
    gc.collect()
    assert (compiled, physics()) == ([], None)
