import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pdjax
from pdjax.core.store import Store
from pdjax.core.teacher import as_teacher
from pdjax.distillation.augmentation import augmented
from pdjax.distillation.students import Row
from pdjax.jobs.supervised_defaults import by_cost
from pdjax.policy.spaces import Box, Discrete, Group
from support.common import train
from support.probes import Noise


class Twins(Noise):
    """Its two inputs are always equal."""

    def _draw(self, keys):
        return super()._draw(keys)[:, :1].repeat(2, 1)


def test_a_student_learns_what_its_teacher_does_in_states_that_the_task_never_shows():
    env = Twins(size=2)
    teacher = pdjax.from_function(lambda obs: obs * jnp.array([1, -2]), env)
    state, _ = train(teacher, env, 6, hidden=(), augmentation=0.8)
    np.testing.assert_allclose(state.policy.act([1.0, -1.0]), [1, 2], atol=0.02)
    assert (state.store.rows.obs[:, 0] == state.store.rows.obs[:, 1]).all()


def test_noise_is_in_each_inputs_units_spares_choices_and_favours_errors():
    env, rows = Noise(), jnp.arange(1000)
    env.observation_space = Group.of({"x": Box((2,)), "row": Discrete(1000)})
    teacher = as_teacher(pdjax.from_function(lambda obs: jnp.log(obs["x"] + 2) / 9, env))
    student = pdjax.from_function(lambda o: jnp.log(o["x"] + 2) / 9 + (o["row"] < 100), env)
    x = jnp.stack([(-1.0) ** rows, 5 + 0.01 * (-1.0) ** (rows // 2)], 1)
    obs, key = {"x": x, "row": rows}, jax.random.key(0)
    store = Store.holding(Row(obs, teacher.label(key, obs, ((),))[0]))
    new = jax.jit(augmented, static_argnums=5)(key, store, teacher, student, 1.0, 4000).rows
    noise = np.asarray(new.obs["x"] - x[new.obs["row"]])
    # Four rows in five have a scale that is uniform up to 1. A few give NaN, and keep their label.
    np.testing.assert_allclose(noise.std(0), np.array([1, 0.01]) * (0.8 / 3) ** 0.5, rtol=0.15)
    np.testing.assert_allclose(new.label.action, jnp.log(new.obs["x"] + 2) / 9, atol=1e-5)
    assert (new.obs["row"] < 100).mean() == pytest.approx(1.01 / 1.1, abs=0.03)


def test_only_a_student_that_sees_what_a_compiled_teacher_does_is_augmented_by_default():
    env = Noise()
    env.steps_are_slow = env.on_the_host = True
    small = pdjax.from_function(lambda obs: obs[:2], env)
    large = small.replace(params={"weights": np.zeros(60_000)})

    def defaults(teacher, **given):
        chosen = by_cost(pdjax.SupervisedConfig(), given, [teacher], [env])
        return "augmentation" in chosen, "hidden" in chosen

    assert defaults(large) == (True, True)
    assert defaults(small) == defaults(large, hidden=(8,)) == (True, False)
    for given in ({"student_obs": (0,)}, {"history": 2}, {"observation_noise": 0.1}):
        assert defaults(large, **given) == (False, False)
    remembering = pdjax.from_function(lambda obs, h: (obs[:2], h), env, memory=np.zeros(1))
    for teacher in (remembering, pdjax.from_python(lambda obs: obs[:2], env)):
        assert defaults(teacher) == (False, False)
    for option in ({"augmentation": 0.5}, {"label_share": 0.5}):
        with pytest.raises(pdjax.InputError, match="teacher with memory"):
            pdjax.supervised_distillation(remembering, env, pdjax.SupervisedConfig(**option))
