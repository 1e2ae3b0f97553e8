"""pdjax plays the user's own environment, as the user's own loop would."""

import functools
import itertools
import random

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import wrappers

import pdjax
from pdjax.core.rollout import policy_actor
from pdjax.rl.experience import Collector
from support.host_tasks import (
    BRIEF,
    STEPS,
    TEACHER,
    Slide,
    assert_plays_as_a_plain_loop,
    plain_loop,
    register,
    slide_like,
)

KEYS = jax.random.split(jax.random.key(0), 3)


@pytest.mark.slow
def test_a_reward_that_closes_over_the_base_environment_is_paid():
    def make():
        base = gym.make("Pendulum-v1")
        return wrappers.TransformReward(base, lambda r: r - abs(base.unwrapped.state[1]))

    teacher = pdjax.demo_teacher()
    result = pdjax.evaluate(teacher, make())
    assert result.mean == pytest.approx(-240, abs=20)  # Without the closure, -138.
    np.testing.assert_allclose(result.returns[:3], plain_loop(make(), 3, teacher.act), rtol=1e-3)


class PaysHeight(gym.RewardWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.data, self.speed = env.unwrapped.data, env.unwrapped.data.qvel[:2]

    def reward(self, reward):
        return self.data.qpos[1] + self.speed[0]


def test_a_mujoco_object_keeps_its_views_and_changed_settings():
    def make():
        env = PaysHeight(gym.make("Hopper-v5"))
        env.unwrapped._healthy_z_range = 1.23, 2.0
        env.unwrapped.model.body_mass[1] = 9
        return env

    env = make()
    still = pdjax.from_function(lambda obs: jnp.zeros(3), pdjax.make_env(env))
    result = assert_plays_as_a_plain_loop(env, make(), 5, still, lambda obs: np.zeros(3))
    assert 2 < result.mean < 20  # It would stand for over a hundred steps.
    assert still.task is None


def test_the_share_kept_is_real_for_an_object_that_keeps_a_view():
    idle = pdjax.from_function(lambda obs: -0.1 * obs, pdjax.make_env(Slide))
    result = pdjax.compare(idle, TEACHER, Slide())
    expected = plain_loop(Slide(), 100, lambda obs: -0.1 * obs)
    np.testing.assert_allclose(result.student.returns, expected, rtol=1e-4)
    np.testing.assert_allclose(result.teacher.returns, plain_loop(Slide(), 100), rtol=1e-4)
    assert result.kept < 0.7


def own_generator(seed):
    def init(self):
        Slide.__init__(self)
        self.rng = np.random.default_rng(seed)

    return slide_like(__init__=init, start=lambda self: self.rng.uniform(-2, 2))


IGNORING_THE_SEED = {
    "seeded": own_generator(0),
    "unseeded": own_generator(None),
    "numpy": slide_like(start=lambda self: np.random.uniform(-2, 2)),  # noqa: NPY002
    "python": slide_like(start=lambda self: random.uniform(-2, 2)),
}


@pytest.mark.parametrize("kind", IGNORING_THE_SEED)
def test_an_environment_that_ignores_the_seed_gives_distinct_episodes(kind):
    for env in (IGNORING_THE_SEED[kind], IGNORING_THE_SEED[kind]()):
        assert len(set(pdjax.evaluate(TEACHER, env).returns)) >= 99


def sharing(kind):
    """A factory whose environments disturb one another."""
    state, base, latest = np.zeros(2), Slide(), []

    def init(self):
        self.g, self.state, self.seen = 0.0, state, state[:1]

    def late_binding():
        latest[:] = [Slide()]
        return wrappers.TransformReward(latest[0], lambda r: r * latest[0].state[1])

    def reset(self, **options):
        type(self).first = (start := Slide.reset(self, **options))[0][0]
        return start

    def step(self, action):
        obs, reward, *flags = Slide.step(self, action)
        return obs, reward + self.first * flags[1], *flags

    return {
        "simulator": slide_like(__init__=init),
        "class attribute": slide_like(reset=reset, step=step),
        "base": lambda: wrappers.TransformReward(base, lambda r: 2 * r),
        "object": lambda: base,
        "closure": late_binding,
    }[kind]


@pytest.mark.parametrize("kind", ["simulator", "class attribute", "base", "object", "closure"])
def test_copies_that_share_state_are_played_one_at_a_time(kind):
    assert_plays_as_a_plain_loop(sharing(kind), sharing(kind)())


def test_state_that_only_good_play_changes_cannot_be_shared_either():
    class Bonus(gym.Wrapper):
        paid = False

        def reset(self, **options):
            self.held = 0
            return self.env.reset(**options)

        def step(self, action):
            obs, reward, *rest = self.env.step(action)
            self.held = (self.held + 1) * int(obs[0] > 0.95)
            bonus = self.held == 50 and not Bonus.paid
            Bonus.paid |= bonus
            return obs, reward + 500 * bonus, *rest

    with pytest.raises(pdjax.InputError, match="class attribute that they share"):
        pdjax.evaluate(pdjax.demo_teacher(), lambda: Bonus(gym.make("Pendulum-v1")), episodes=4)


def test_a_task_that_clips_actions_itself_takes_any_policy():
    plain, clipping = gym.make("Pendulum-v1"), wrappers.ClipAction(gym.make("Pendulum-v1"))
    means = (pdjax.evaluate(pdjax.demo_teacher(), x, episodes=2).mean for x in (plain, clipping))
    assert len(set(means)) == 1


def test_a_transform_is_known_by_the_numbers_that_it_closes_over():
    def probe(bonus):
        env = wrappers.TransformReward(gym.make("Pendulum-v1"), lambda x: x + bonus * (x > -1e-6))
        return pdjax.make_env(env).probe()

    assert probe(0) == probe(0) != probe(10)


def test_only_independent_copies_run_side_by_side():
    assert pdjax.make_env(Slide).reset(KEYS).obs.shape == (3, 1)
    with pytest.raises(pdjax.InputError, match="copies that share state"):
        pdjax.make_env(sharing("simulator")).reset(KEYS)
    with pytest.raises(pdjax.InputError, match="is one object"):
        pdjax.make_env(Slide()).reset(KEYS)
    base = Slide()
    tasks = {"a": base, "b": wrappers.TransformReward(base, abs)}
    with pytest.raises(pdjax.InputError, match="share state"):
        pdjax.distill(dict.fromkeys(tasks, TEACHER), tasks)


class Counting(gym.RewardWrapper):
    """Pays more from its tenth episode on."""

    episodes = 0

    def reset(self, **options):
        self.episodes += 1
        return super().reset(**options)

    def reward(self, reward):
        return reward + (self.episodes >= 10)


class Repeating(gym.Wrapper):
    """Goes on past the time limit within it."""

    def step(self, action):
        obs, reward, terminated, _, info = super().step(action)
        return obs, reward, terminated, self.unwrapped.state[1] >= 6, info


def random_task(seed):
    """A factory, the same for each seed."""
    rng = np.random.default_rng(seed)
    scale, g, limit = rng.uniform(0.5, 2), rng.uniform(-0.2, 0.2), int(rng.integers(2, 12))
    bases = [Slide, Slide, Slide, own_generator(seed), sharing("simulator")]
    base = bases[rng.integers(len(bases))]

    def viewing(env):
        view = env.unwrapped.state[1:]
        return wrappers.TransformReward(env, lambda r: r + view[0])

    def changed(env):
        env.unwrapped.g = g
        return env

    layers = [
        viewing,
        changed,
        Counting,
        Repeating,
        wrappers.NormalizeReward,
        wrappers.NormalizeObservation,
        wrappers.RecordEpisodeStatistics,
        lambda env: wrappers.TimeLimit(env, limit),
        lambda env: wrappers.DelayObservation(env, 1),
        lambda env: wrappers.TransformReward(env, lambda r: r * env.unwrapped.state[0]),
        lambda env: wrappers.TransformObservation(env, lambda x: scale * x, env.observation_space),
    ]
    chosen = [layers[i] for i in rng.permutation(len(layers))[: rng.integers(1, 5)]]
    return lambda: functools.reduce(lambda env, layer: layer(env), chosen, base())


@pytest.mark.parametrize("form", ["object", "factory", "id", "made"])
@pytest.mark.parametrize("seeds", [range(6), pytest.param(range(6, 40), marks=pytest.mark.slow)])
def test_random_environments_give_the_returns_of_a_plain_loop(form, seeds, monkeypatch):
    given = {
        "object": lambda factory: factory(),
        "factory": lambda factory: factory,
        "id": lambda factory: register(monkeypatch, "Slide", factory),
        "made": lambda factory: pdjax.make_env(factory()),
    }[form]
    for seed in seeds:
        assert_plays_as_a_plain_loop(given(random_task(seed)), random_task(seed)())


class Witness(gym.Wrapper):
    """Notes each step as (observation, action), under the observation that it led to."""

    is_closed = False

    def __init__(self, env):
        super().__init__(env)
        self.shown = set()

    def reset(self, **options):
        self.obs, info = super().reset(**options)
        return self.obs, info

    def step(self, action):
        before, (self.obs, *rest) = self.obs, super().step(action)
        self.shown.add((before.item(), self.obs.item()))
        return self.obs, *rest

    def close(self):
        self.is_closed = True


def test_an_object_is_distilled_and_left_open():
    env = Witness(Slide())
    result = pdjax.distill(TEACHER, env, **BRIEF | {"patience": None})
    assert (result.plan.num_envs, result.log[-1].samples, result.policy.task) == (1, 768, None)
    assert result.kept > 0.95
    expected = plain_loop(Slide(), 10, result.policy.act)
    np.testing.assert_allclose(result.student.returns[:10], expected, rtol=1e-4)
    assert not env.is_closed


@pytest.mark.slow
def test_validation_never_moves_an_object_within_a_training_episode():
    env = Witness(Slide())
    options = {"hidden": (), "critic_hidden": (), "optimizer": "adam", "random_samples": 0}
    sizes = {"num_envs": 1, "steps_per_round": 5, "updates_per_round": 1, "max_samples": 600}
    result = pdjax.train("td3", env, episodes=2, progress=False, n_step=1, **options, **sizes)
    stored = jax.tree.map(lambda x: x[:600, ...], result.state.replay.rows)
    assert len(result.log) > 4
    assert {
        *zip(stored.inputs[:, 0].tolist(), stored.next_inputs[:, 0].tolist(), strict=True)
    } <= env.shown


def test_the_protocol_rollout_and_collect_step_the_object():
    env = pdjax.make_env(witness := Witness(Slide()))
    state = env.reset(KEYS[:1])
    for _ in range(STEPS + 1):
        state, _ = env.step(state, TEACHER.act(state.obs))
    assert (state.time.tolist(), len(witness.shown)) == ([1], STEPS + 1)

    played = pdjax.rollout(KEYS[0], TEACHER, witness, steps=10, num_envs=3)
    assert played.step.done.tolist() == [[time == STEPS - 1] * 3 for time in range(10)]
    assert len(set(played.obs[0, :, 0].tolist())) == 3
    steps = zip(played.obs.ravel().tolist(), played.step.final_obs.ravel().tolist(), strict=True)
    assert set(steps) <= witness.shown
    with pytest.raises(pdjax.InputError, match="reset for another"):
        env.step(state, TEACHER.act(state.obs))

    recorded = pdjax.collect(TEACHER, wrappers.TimeLimit(witness, STEPS), samples=40)
    steps = zip(
        recorded.observations.ravel().tolist(),
        recorded.next_observations.ravel().tolist(),
        strict=True,
    )
    assert len(set(steps) & witness.shown) == 40


def test_each_policy_is_filmed_in_an_episode_of_its_own(tmp_path):
    filmable = slide_like(render_mode="rgb_array", render=lambda self: np.zeros((8, 8, 3), "u1"))
    earned = pdjax.play({"a": TEACHER, "b": TEACHER}, filmable(), out=tmp_path / "both.gif")
    assert list(earned.values()) == pytest.approx([plain_loop(Slide(), 1)[0]] * 2)


@pytest.mark.slow
def test_an_object_is_shrunk_swept_and_exported(tmp_path):
    env = Witness(Slide())
    swept = pdjax.sweep(TEACHER, env, seeds=range(2), **BRIEF)
    assert all(run.kept > 0.95 for run in swept.runs)
    exported = pdjax.export(swept.runs[0].policy, tmp_path / "student.onnx", env=env, int8=True)
    assert exported.comparison.kept == pytest.approx(1, abs=0.02)
    shrunk = pdjax.shrink(TEACHER, env, hidden=(4,), progress=False)
    expected = plain_loop(Slide(), 10, shrunk.policy.act)
    np.testing.assert_allclose(shrunk.student.returns[:10], expected, rtol=1e-4)
    assert not env.is_closed


def test_copies_that_differ_are_not_mixed():
    gravities = itertools.count()
    result = pdjax.compare(TEACHER, TEACHER, lambda: Slide(g=0.1 * next(gravities)))
    np.testing.assert_array_equal(result.student.returns, result.teacher.returns)
    assert "differ from one another" in str(result)


@pytest.mark.slow
def test_pooled_teachers_share_the_episodes_of_an_object():
    env = pdjax.make_env(Slide())
    teachers = [pdjax.from_function(lambda obs, x=x: jnp.full(1, x), env) for x in (-0.5, 0.5)]
    result = pdjax.distill(teachers, env, diagnose=False, **BRIEF | {"max_samples": 256})
    by_episode = np.reshape(result.state.store.rows.label.action, (-1, STEPS))
    assert not np.ptp(by_episode, axis=1).any()
    assert 0.25 < np.mean(by_episode > 0) < 0.75


@pytest.mark.slow
def test_a_dropped_episode_is_not_added_to_the_next():
    env = pdjax.make_env(wrappers.TransformReward(Slide(), lambda _: 1.0))
    actor, key = policy_actor(TEACHER, 1), KEYS[0]
    collector = Collector.start(key, env, env.observation_space, 1, actor.initial_memory)
    collector, _, _ = collector.collect(key, actor, env, env.observation_space, 5)
    pdjax.evaluate(TEACHER, env, episodes=1)
    _, _, metrics = collector.collect(key, actor, env, env.observation_space, 3 * STEPS)
    assert metrics["returns"] / metrics["episodes"] == STEPS
