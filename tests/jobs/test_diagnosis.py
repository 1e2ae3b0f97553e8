"""Each case is built to have one cause."""

import jax.numpy as jnp
import pytest

import pdjax
from pdjax.policy.spaces import Box
from support.common import QUICK
from support.probes import Noise

SPACE = Box.between(-1.5, 1.5, (1,))


def scored(best, env_type=Noise, size=3):
    env = env_type(SPACE, lambda obs, action: -jnp.square(action - best(obs)).sum(), size=size)
    return pdjax.from_function(best, env), env


class Ridge(Noise):
    """Its second input is the last action's error, magnified: always 0 under the teacher."""

    def _start(self, keys):
        return (), self._draw(keys).at[:, 1].set(0)

    def _advance(self, state, action, active):
        outcome = super()._advance(state, action, active)
        error = jnp.clip(1000 * (action - wave(state.obs.T).T)[:, 0], -2, 2)
        return outcome._replace(obs=outcome.obs.at[:, 1].set(error))


def wave(obs):
    return jnp.sin(2 * obs[:1]) * jnp.cos(2 * obs[1:2])


@pytest.mark.parametrize(
    ("cause", "task", "options", "advice"),
    [
        ("too small", scored(wave), {"hidden": (1,)}, "hidden"),
        ("inputs", scored(wave), {"student_obs": [0, 2]}, "memory"),
        ("drift", scored(wave, Ridge), {"actor": "teacher", "disturb": False}, "supervised"),
        (
            "too little data",
            scored(wave, size=12),
            {"steps_per_round": 2, "max_samples": 128},
            "max_samples",
        ),
    ],
)
def test_the_report_names_the_cause_and_what_to_try(cause, task, options, advice):
    result = pdjax.distill(*task, progress=False, **QUICK | options)
    assert result.diagnosis.cause == cause and advice in result.diagnosis.fix
    assert f"cause    {cause}: " in str(result)


@pytest.mark.slow
def test_teachers_that_disagree_only_away_from_the_goal_are_named_too(loose_broadcasting):
    good = pdjax.demo_teacher()
    contrary = pdjax.from_function(lambda obs: -good.act(obs), "Pendulum-v1")
    result = pdjax.distill([good, contrary], hidden=(16,), max_samples=50_000, progress=False)
    assert result.diagnosis.cause == "teachers disagree"


def test_pooled_teachers_that_disagree_are_named_as_the_cause():
    env = Noise(SPACE, lambda obs, action: jnp.abs(action[0]))
    teachers = [pdjax.from_function(lambda obs, x=x: jnp.array([x]), env) for x in (-1.5, 1.5)]
    result = pdjax.distill(teachers, env, progress=False, **QUICK)
    assert result.kept < 0 and result.diagnosis.cause == "teachers disagree"
