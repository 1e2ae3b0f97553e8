"""The wide plan, on a CPU and on a made-up accelerator."""

import dataclasses
import pickle
import re
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pdjax
from pdjax.core.config import static
from pdjax.jobs.distill import Sources, distill_job
from pdjax.jobs.train import train_job
from pdjax.policy.spaces import Box, Discrete
from pdjax.runtime import devices, memory
from pdjax.runtime.context import Runtime
from pdjax.runtime.learners import state_shapes
from support.chunks import assert_same
from support.common import ZOO, needs_zoo
from support.host_tasks import Slide
from support.probes import Corridor, Counted, Game, Noise

ENV = Noise(reward=lambda obs, action: -jnp.square(action - obs[:2]).sum())
TEACHER = pdjax.from_function(lambda obs: obs[:2], ENV)
SMALL = {"hidden": (8,), "optimizer": "adam", "updates_per_round": 16, "progress": False}


def distilling(env=ENV, **options):
    teacher = pdjax.from_function(lambda obs: jnp.zeros(env.action_space.shape), env)
    return distill_job(Runtime(), Sources.of(teacher, env, None), 0, **options)


def training(name, **options):
    env = Noise(Discrete(3)) if name in ("dqn", "gumbel_td3") else ENV
    return train_job(Runtime(), name, env, 0, **options)


@pytest.fixture
def accelerator(monkeypatch):
    monkeypatch.setattr(devices, "on_an_accelerator", lambda: True)
    monkeypatch.setattr(memory, "device_bytes", lambda: 16 * 2**30)


def test_only_a_large_num_envs_gives_the_wide_plan_on_a_cpu():
    plans = [distilling(**x).config.plan for x in ({}, {"num_envs": 255}, {"num_envs": 256})]
    assert plans == ["narrow", "narrow", "wide"]
    assert distilling(method=pdjax.SupervisedConfig(num_envs=4096)).config.is_wide
    assert distilling(plan="wide").config.num_envs == 1024
    narrow = distilling(num_envs=1024, plan="narrow").config
    assert narrow == pdjax.SupervisedConfig(num_envs=1024, plan="narrow")


def test_an_accelerator_is_wide_by_default_unless_the_engine_or_the_options_are_not(accelerator):
    assert (distilling().config.num_envs, training("ppo").config.num_envs) == (1024, 4096)
    assert not distilling(pdjax.make_env(Corridor)).config.is_wide
    for options in ({"num_envs": 16}, {"capacity": 8192}, {"steps_per_round": 50}):
        assert not distilling(**options).config.is_wide
    assert not distilling(max_samples=10_000).config.is_wide
    assert distilling(max_samples=30_000).config.num_envs == 512


def test_a_configs_field_is_kept_even_if_it_is_set_to_its_default(accelerator):
    assert not distilling(method=pdjax.SupervisedConfig(num_envs=16)).config.is_wide
    own = pdjax.PPOConfig(max_samples=4_000_000, steps_per_round=32).replace(num_envs=4096)
    planned = training(pickle.loads(pickle.dumps(own))).config
    assert (planned.max_samples, planned.steps_per_round) == (4_000_000, 32)
    assert planned.batch_size == 4096 * 32 // 8  # It was left to the plan.
    assert training(dataclasses.replace(pdjax.SACConfig(), num_envs=512)).config.batch_size == 128


@pytest.mark.parametrize("slow", [False, True])
def test_a_config_takes_the_schedule_of_its_methods_name(slow):
    env = Noise()
    env.steps_are_slow = slow
    named = distilling(env, memory="gru").config
    assert named.max_samples == (400_000 if slow else 800_000)
    assert distilling(env, method=pdjax.SupervisedConfig(memory="gru")).config == named
    assert distilling(env, method=pdjax.SupervisedConfig(), memory="gru").config == named


def test_a_given_capacity_is_honoured_above_the_default_limit_on_bytes():
    class Roomy(pdjax.SupervisedConfig):
        capacity: int = static(100_000)

    env, config = Noise(size=1000), pdjax.SupervisedConfig(capacity=100_000)  # 400 MB.
    jobs = [distilling(env, **x) for x in ({"capacity": 100_000}, {"method": config})]
    jobs += [distilling(env, method=Roomy()), distilling(env)]
    recipes = [jobs[0].recipe_for(config), *(job.recipe_for(job.config) for job in jobs)]
    *given, usual = (state_shapes(recipe).store.capacity for recipe in recipes)
    assert given == [100_000] * 4
    assert usual < 70_000


def test_a_single_simulator_takes_all_of_a_rounds_steps():
    env = pdjax.make_env(Slide())
    configs = [distilling(env, **x).config for x in ({}, {"num_envs": 256})]
    assert [(x.plan, x.num_envs, x.steps_per_round) for x in configs] == [
        ("narrow", 1, 16 * 128),
        ("narrow", 1, 256 * 128),
    ]
    assert distilling(pdjax.make_env(Slide)).config.num_envs == 16
    with pytest.raises(pdjax.InputError, match="single simulator has no wide plan"):
        distilling(env, plan="wide")


def test_a_short_wide_run_outlasts_its_schedules():
    short, usual = (
        training("dqn", num_envs=1024, **x).config for x in ({"max_samples": 200_000}, {})
    )
    assert (short.exploration_samples, short.random_samples) == (20_000, 1024)
    assert usual.exploration_samples / usual.max_samples == pytest.approx(0.02, rel=1e-3)
    guided = distilling(method="ppd", num_envs=1024, max_samples=200_000).config
    assert guided.guided_samples == 50_000


def test_numpys_numbers_can_set_the_plan(accelerator):
    assert distilling(max_samples=np.int64(30_000)).config.num_envs == 512


def test_too_few_samples_are_refused_with_the_real_least():
    with pytest.raises(pdjax.InputError, match="from 2048 to"):
        distilling(max_samples=100)


def test_a_checkpoint_does_not_hide_a_change_to_the_defaults_of_a_users_config(tmp_path):
    def train(rate):
        class Mine(pdjax.PPOConfig):
            learning_rate: float = rate
            filters: tuple = static((jnp.tanh,))
            weights: Any = None

        config = Mine(weights=jnp.ones(3), optimizer="adam", hidden=(4,), max_samples=1024)
        return pdjax.train(config, ENV, checkpoint=tmp_path)

    assert_same(train(0.1).policy, train(0.1).policy)
    with pytest.raises(pdjax.InputError, match=r"learning_rate=0\.1, but this job has 0\.2"):
        train(0.2)


def test_an_accelerators_store_is_sized_from_its_memory(accelerator, monkeypatch):
    def stored_bytes(gibibytes):
        monkeypatch.setattr(memory, "device_bytes", lambda: gibibytes * 2**30)
        job = distilling(Noise(size=5000, steps=1000))
        return memory.tree_bytes(state_shapes(job.recipe_for(job.config)).store) / 2**30

    assert [stored_bytes(16), stored_bytes(80)] == pytest.approx([1.5, 7.5], rel=1e-3)


@pytest.mark.parametrize(
    "name", ["supervised", "ppo", "pg", "gasil", "dqn", "td3", "sac", "bpd", "ppd"]
)
def test_the_count_of_updates_does_not_depend_on_the_width(name):
    def updates(num_envs):
        distils = name in ("supervised", "bpd", "ppd")
        job = (
            distilling(method=name, num_envs=num_envs)
            if distils
            else training(name, num_envs=num_envs)
        )
        config = job.config
        rounds = getattr(config, "rounds", config.max_samples // config.samples_per_round)
        return config.updates_after(rounds)

    assert updates(256) == updates(2048) == updates(8192) > 1900


def test_a_default_wide_run_takes_at_most_four_episodes_or_4000_steps_in_sequence():
    for steps in [1000, *np.random.default_rng(0).integers(1, 3000, 20).tolist()]:
        config = distilling(Noise(steps=steps), num_envs=1024).config
        stages = config.stages()
        assert len(stages) >= 2
        assert sum(stages) * config.steps_per_round + len(stages) * steps <= 4 * max(steps, 1000)


def test_the_reported_steps_in_sequence_are_those_that_the_task_counts():
    """A student that never matches takes the most."""
    env = Counted(reward=ENV._reward, steps=1000)
    blind = {"student_obs": [2], "diagnose": False, "patience": None}
    result = pdjax.distill(TEACHER, env, num_envs=256, **SMALL | blind)
    jax.effects_barrier()
    assert result.plan == ("wide", 256, env.steps) and 3000 < env.steps <= 4000
    assert f"{env.steps:,} steps in sequence" in str(result)
    assert result.to_dict()["plan"]["sequential_steps"] == env.steps
    env.steps = 0
    narrow = pdjax.distill(TEACHER, env, max_samples=4096, **SMALL | blind)
    jax.effects_barrier()
    assert narrow.plan == ("narrow", 16, env.steps)


def test_players_that_share_a_batch_earn_what_they_do_alone():
    noisy = {"history": 2, "observation_noise": 0.1, "episodes": 130, "diagnose": False}
    teachers = [TEACHER, pdjax.from_function(lambda obs: 0.9 * obs[:2], ENV)]
    result = pdjax.distill(teachers, ENV, num_envs=256, seed=3, **SMALL | noisy)
    alone = pdjax.compare(result.policy, teachers, ENV, seed=3, episodes=130)
    for role in ("student", "teacher", "random"):
        np.testing.assert_allclose(*(getattr(x, role).returns for x in (result, alone)), rtol=1e-4)
    lead = result.teacher.mean - result.random.mean
    assert result.student.mean - result.random.mean > 0.97 * lead


@pytest.mark.usefixtures("loose_broadcasting")
def test_a_short_round_of_a_wide_batch_holds_every_phase_of_an_episode():
    env = pdjax.make_env("Pendulum-v1", max_episode_steps=40, time_feature=True)
    teacher = pdjax.from_function(lambda obs: obs[:1], env)

    def phases(plan):
        config = pdjax.SupervisedConfig(
            hidden=(),
            num_envs=1024,
            steps_per_round=1,
            capacity=1024,
            updates_per_round=1,
            plan=plan,
        )
        init, step = pdjax.supervised_distillation(teacher, env, config)
        keys = jax.random.split(jax.random.key(0), 42)
        state, _ = jax.lax.scan(lambda state, key: step(key, state), init(keys[0]), keys[1:])
        return np.bincount(np.rint(40 * (1 - state.store.rows.obs[:, -1])).astype(int))

    assert np.count_nonzero(phases("narrow")) == 1
    assert len(counts := phases("wide")) == 40 and counts.min() > 10


def test_episodes_that_were_cut_for_staggering_are_not_counted_as_returns():
    env = Noise(reward=lambda obs, action: jnp.ones(()), steps=19)
    config = pdjax.PPOConfig(
        hidden=(), critic_hidden=(), num_envs=64, steps_per_round=4, plan="wide"
    )
    init, step = pdjax.learner(config, env)
    keys = jax.random.split(jax.random.key(0), 11)
    _, metrics = jax.lax.scan(lambda state, key: step(key, state), init(keys[0]), keys[1:])
    assert metrics["episodes"].sum() >= 64
    assert (metrics["returns"] == 19 * metrics["episodes"]).all()


@pytest.mark.parametrize("asked", [65_536, 10**9])
@pytest.mark.parametrize("name", ["distill", "ppo", "sac"])
def test_a_width_that_does_not_fit_is_refused_with_one_that_does(name, asked, monkeypatch):
    monkeypatch.setattr(memory, "device_bytes", lambda: 8 * 2**30)
    monkeypatch.delattr("jax.stages.Lowered.compile")
    env = Noise(size=10_000, steps=100)

    def job(num_envs):
        if name == "distill":
            return distilling(env, num_envs=num_envs)
        return train_job(Runtime(), name, env, 0, num_envs=num_envs)

    with pytest.raises(pdjax.InputError, match=f"num_envs={asked} ") as refusal:
        job(asked)
    offered = int(re.search(r"Lower num_envs to (\d+) or less", str(refusal.value))[1])
    assert job(offered).config.num_envs == offered >= 256
    with pytest.raises(pdjax.InputError, match="has room for"):
        job(4 * offered)


def test_a_default_width_shrinks_to_fit(accelerator):
    assert 256 <= train_job(Runtime(), "ppo", Noise(size=20_000), 0).config.num_envs < 4096


def test_a_job_that_began_on_an_accelerator_keeps_its_plan_on_a_cpu(chunks, tmp_path):
    def job(**more):
        return pdjax.distill(TEACHER, ENV, first_stage_rounds=12, **SMALL, **more)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(devices, "on_an_accelerator", lambda: True)
        unbroken, chunks.stop = job(), chunks.count + 1
        with pytest.raises(KeyboardInterrupt):
            job(checkpoint=tmp_path, checkpoint_seconds=0)
    resumed = job(checkpoint=tmp_path)
    assert resumed.plan == unbroken.plan and resumed.plan[:2] == ("wide", 1024)
    assert_same(resumed.state, unbroken.state)


def test_a_wide_sweeps_runs_are_those_of_distill():
    swept = pdjax.sweep(TEACHER, ENV, seeds=range(2), num_envs=256, **SMALL)
    alone = pdjax.distill(TEACHER, ENV, seed=1, num_envs=256, **SMALL)
    assert swept[1].plan == alone.plan
    np.testing.assert_allclose(swept[1].student.returns, alone.student.returns, atol=1e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"plan": "broad"}, "auto, narrow, wide"),
        ({"num_envs": 1e4}, "num_envs must be a whole number"),
        ({"num_envs": 4096, "max_samples": 100}, "max_samples must be"),
    ],
)
def test_bad_plans_are_refused(options, message):
    with pytest.raises(pdjax.InputError, match=message):
        pdjax.distill(TEACHER, ENV, **options)


def test_a_dataset_has_no_wide_plan():
    steps = pdjax.Dataset(np.zeros((40, 1)), np.zeros((40, 1)), action_space=Box((1,)))
    with pytest.raises(pdjax.InputError, match="no wide plan"):
        pdjax.distill(steps, plan="wide")


@pytest.mark.usefixtures("loose_broadcasting", "optimised")
def test_4096_environments_keep_the_pendulum_teachers_return():
    result = pdjax.distill(pdjax.demo_teacher(), num_envs=4096)
    assert result.kept > 0.99 and result.plan.sequential_steps <= 1000


@pytest.mark.slow
@pytest.mark.usefixtures("loose_broadcasting")
@pytest.mark.parametrize(
    ("name", "task", "target"),
    [("ppo", "CartPole-v1", 490), ("dqn", "CartPole-v1", 475), ("sac", "Pendulum-v1", -190)],
)
def test_wide_learners_reach_their_targets(name, task, target):
    result = pdjax.train(name, task, num_envs=1024, target_return=target)
    assert (result.stop_reason, result.plan.name) == ("target_return was reached", "wide")


@pytest.mark.slow
@pytest.mark.parametrize(
    "job",
    [
        lambda **x: pdjax.shrink(TEACHER, ENV, **x | {"hidden": ()}).kept,
        lambda **x: pdjax.distill(TEACHER, ENV, memory="gru", memory_size=4, **x).kept,
        lambda **x: min(
            pdjax.distill({"a": TEACHER, "b": TEACHER}, {"a": ENV, "b": ENV}, **x).kept.values()
        ),
        lambda **x: pdjax.distill(TEACHER, ENV, method="bpd", updates=2000, **x).kept,
    ],
    ids=["shrink", "gru", "tasks", "bpd"],
)
def test_other_jobs_run_wide(job):
    assert job(num_envs=256, **SMALL | {"optimizer": "soap"}) > 0.97


@pytest.mark.slow
def test_a_team_trains_wide():
    env = Game(lambda x: dict.fromkeys(x, -jnp.square(x["a"] - 0.5) - jnp.square(x["b"] + 0.5)))
    result = pdjax.train_team("td3", env, num_envs=256, hidden=(8,), target_return=-0.02)
    assert (result.stop_reason, result.plan.name) == ("target_return was reached", "wide")


@needs_zoo
@pytest.mark.slow
def test_1024_environments_keep_halfcheetahs_return_within_4000_steps():
    result = pdjax.distill(ZOO / "sac/HalfCheetah-v3_1", num_envs=1024)
    assert result.kept > 0.97 and result.plan.sequential_steps <= 4000
