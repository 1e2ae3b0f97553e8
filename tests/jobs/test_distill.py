"""The whole job, from Python."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pdjax
from pdjax.policy.spaces import Box, Discrete
from pdjax.runtime.runs import SingleRun
from support.common import DATA, QUICK, ZOO, gymnasium_returns, needs_zoo
from support.probes import Corridor, Noise, Poisoned

pytestmark = pytest.mark.usefixtures("loose_broadcasting")
PAYS_FOR_SINE = Noise(
    Box.between(-1, 1, (1,)), lambda obs, action: -jnp.square(action[0] - jnp.sin(2 * obs[0]))
)
SINE = pdjax.from_function(lambda obs: jnp.sin(2 * obs[:1]), PAYS_FOR_SINE)


def distill_sine(**options):
    return pdjax.distill(SINE, PAYS_FOR_SINE, diagnose=False, progress=False, **QUICK | options)


def test_a_saved_student_matches_its_teacher_in_gymnasium_itself(tmp_path):
    teacher = pdjax.demo_teacher()
    result = pdjax.distill(teacher, hidden=(32, 32), episodes=400, progress=False)
    pdjax.save(result.policy, tmp_path / "student.safetensors")
    student = pdjax.load(tmp_path / "student.safetensors")
    ours, theirs = (gymnasium_returns(policy, "Pendulum-v1", 20) for policy in (student, teacher))
    assert theirs.mean() > -200
    assert ours.mean() > theirs.mean() - 20
    assert student.num_params == 1217
    assert result.kept_interval[0] > 0.97
    assert pdjax.evaluate(student, episodes=400).mean == pytest.approx(
        result.student.mean, rel=1e-4
    )


@needs_zoo
@pytest.mark.slow
def test_a_zoo_teacher_is_distilled_with_defaults():
    result = pdjax.distill(ZOO / "dqn/MountainCar-v0_1", progress=False)
    assert result.kept > 0.97
    assert gymnasium_returns(result.policy, "MountainCar-v0", 20).mean() > -110


def test_a_host_task_with_dict_observations_and_several_choices(tmp_path):
    env = pdjax.make_env(Corridor)
    teacher = pdjax.from_function(lambda obs: jnp.array([0, obs["door"] - 1]), env)
    result = pdjax.distill(teacher, env, progress=False, **QUICK)
    assert (result.kept, result.student.mean, result.engine) == (1, 3, "gymnasium")
    assert not env.pool._batches
    pdjax.save(result.policy, tmp_path / "student.safetensors")
    student = pdjax.load(tmp_path / "student.safetensors")
    np.testing.assert_array_equal(student.act({"time": [1.0], "door": 2}), [0, 1])


def test_the_reported_return_comes_from_the_exact_engine():
    class Flattering(Noise):
        engine = "flattering"
        exact = PAYS_FOR_SINE

    env = Flattering(PAYS_FOR_SINE.action_space, lambda obs, action: jnp.array(1000.0))
    result = pdjax.distill(SINE, env, progress=False, **QUICK)
    assert (result.engine, result.training_engine) == ("probe", "flattering")
    assert result.teacher.mean == pytest.approx(0, abs=1e-6)


def test_a_seed_decides_the_run_and_a_new_one_compiles_nothing():
    first = distill_sine(seed=1)
    compilations = []
    jax.monitoring.register_event_duration_secs_listener(
        listener := lambda event, *_, **__: compilations.append(event)
    )
    again, other = distill_sine(seed=1), distill_sine(seed=2, learning_rate=0.01)
    jax.monitoring.unregister_event_duration_listener(listener)
    jax.tree.map(np.testing.assert_array_equal, first.policy, again.policy)
    assert first.kept == again.kept != other.kept
    assert not [event for event in compilations if "backend_compile" in event]


def test_a_program_that_enables_float64_can_distil():
    code = """
import jax, pdjax
jax.config.update("jax_enable_x64", True)
env = pdjax.make_env("InvertedPendulum-v5", max_episode_steps=100)
teacher = pdjax.from_function(lambda obs: (obs @ jax.numpy.array([0.1, 3, 0.2, 0.5]))[None], env)
print(pdjax.distill(teacher, env, hidden=(), max_samples=16384).kept)
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert float(done.stdout) > 0.97


def test_stopping_and_reporting_use_different_episodes():
    result = distill_sine(hidden=())
    assert result.log[-1].validation_episodes <= len(result.student.returns)
    shared = result.student.returns[: result.log[-1].validation_episodes].mean()
    assert all(abs(stage.validation_return - shared) > 1e-3 for stage in result.log)


def test_a_student_that_cannot_improve_stops_early():
    result = distill_sine(hidden=(), max_samples=10**6)
    assert result.stop_reason == "validation return stopped improving"
    assert len(result.log) <= 4
    assert result.kept < 0.7


def sabotage(monkeypatch, from_step, change):
    """Change the student's weights after every chunk from `from_step` on."""
    advance = SingleRun.advance

    def sabotaged(self, runs, first, last):
        state, sums = advance(self, runs, first, last)[0]
        if last >= from_step:
            params = jax.tree.map(change, state.policy.params)
            state = state._replace(policy=state.policy.replace(params=params))
        return {0: (state, sums)}

    monkeypatch.setattr(SingleRun, "advance", sabotaged)


def test_the_best_student_is_returned_and_not_the_last(monkeypatch):
    sabotage(monkeypatch, 24, lambda x: x * 0)
    students = []
    result = distill_sine(patience=None, callback=lambda stage, student: students.append(student))
    assert [stage.is_best for stage in result.log] == [True, False]
    assert result.policy is students[0]
    assert result.kept > 0.9


def test_divergence_keeps_the_last_good_student_or_says_there_is_none(monkeypatch):
    with pytest.raises(pdjax.TrainingError, match="Lower learning_rate"):
        distill_sine(learning_rate=1e30)
    sabotage(monkeypatch, 16, lambda x: x * jnp.nan)
    result = distill_sine(patience=None)
    assert result.stop_reason == "the loss diverged"
    assert "loss became NaN" in str(result)
    assert result.kept > 0.9


def test_nan_from_the_environment_is_reported():
    env = Poisoned(PAYS_FOR_SINE.action_space, PAYS_FOR_SINE._reward)
    result = pdjax.distill(SINE, env, progress=False, **QUICK)
    assert "samples had a NaN" in str(result)
    assert result.kept > 0.9
    hopeless = Noise(PAYS_FOR_SINE.action_space, lambda obs, action: jnp.nan)
    with pytest.raises(pdjax.TrainingError, match="Every sample had a NaN"):
        pdjax.distill(SINE, hopeless, progress=False, **QUICK)


@pytest.mark.parametrize(
    ("agent", "options", "message"),
    [
        ("td3", {"env": "CartPole-v1"}, r"reads real \(3,\) observations.*gives real \(4,\)"),
        ("td3", {"env": Noise(Box.between(-1, 1, (1,)))}, r"\[-2, 2\] actions.*\[-1, 1\]"),
        ("td3", {"env": None}, "does not say which task"),
        ("td3", {"hiden": (8,)}, "Did you mean hidden"),
        ("td3", {"hidden": (8, 0)}, "hidden width"),
        ("td3", {"hidden": 8}, "list widths"),
        ("td3", {"hidden": (10**6,)}, "to 4,096"),
        ("td3", {"method": "dager"}, "dagger"),
        ("td3", {"loss": "kl"}, "needs a teacher that offers gaussian.*mse, nll, wasserstein"),
        ("td3", {"loss": "cross_entropy"}, "for real actions"),
        ("td3", {"loss": "mse", "stochastic": True}, "deterministic student"),
        ("td3", {"temperature": 0.5}, "temperature"),
        ("td3", {"learning_rate": float("nan")}, "learning_rate"),
        ("td3", {"max_samples": 10}, "max_samples"),
        ("td3", {"episodes": 10}, "episodes"),
        ("td3", {"seed": -1}, "seed"),
        ("trpo", {"env": "CartPole-v1", "loss": "q_regression"}, "offers q_values"),
    ],
)
def test_bad_input_is_refused_before_anything_is_compiled(agent, options, message, monkeypatch):
    monkeypatch.delattr("jax.stages.Lowered.compile")
    with pytest.raises(pdjax.InputError, match=message):
        pdjax.distill(DATA / "sb3" / agent, **{"env": "Pendulum-v1", **options})


def test_images_are_read_through_convolutions():
    def brighter_side(obs):
        return jnp.stack([obs[:, :2].sum(), obs[:, 2:].sum()])

    env = Noise(Discrete(2), lambda obs, action: brighter_side(obs)[action])
    env.observation_space = Box((4, 4, 2))
    teacher = pdjax.from_function(brighter_side, env, offers="q_values")
    result = pdjax.distill(teacher, env, convolutions=[(3, 2, 2)], progress=False, **QUICK)
    assert result.policy.params["conv_0"]["kernel"].shape == (2, 2, 2, 3)
    assert len(np.unique(result.policy.normalizer.scale)) == 2  # One for each channel.
    assert result.kept > 0.98
