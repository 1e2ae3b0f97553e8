import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import time

import gymnasium as gym
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest

import pdjax
from pdjax.cli import main
from pdjax.evaluation.evaluator import Evaluator
from pdjax.runtime import checkpoints, loop
from support import host_tasks
from support.chunks import assert_same
from support.common import QUICK
from support.golden_jobs import ENV, GAME, KNOWING, LESSONS, TEACHER
from support.host_tasks import Slide
from support.probes import Corridor, Noise

OPTIONS = QUICK | {"patience": None, "max_samples": 12_800, "updates_per_round": 10, "hidden": (4,)}


def distill(**more):
    return pdjax.distill(TEACHER, ENV, **OPTIONS | more)


@pytest.mark.parametrize(
    "job",
    [
        distill,
        lambda **more: distill(num_envs=256, steps_per_round=2, max_samples=16_384, **more),
        lambda **more: pdjax.train(
            "td3", ENV, max_samples=3072, optimizer="adam", hidden=(4,), **more
        ),
        pytest.param(
            lambda **more: pdjax.shrink(TEACHER, ENV, hidden=(4,), first_stage_rounds=16, **more),
            marks=pytest.mark.slow,
        ),
    ],
    ids=["distill", "wide", "train", "shrink"],
)
def test_a_resumed_job_equals_an_unbroken_one_bit_for_bit(job, chunks, tmp_path):
    unbroken, stages = job(), []
    needed, chunks.count, chunks.stop = chunks.count, 0, 3
    saving = {
        "checkpoint": tmp_path / "é 1",
        "checkpoint_seconds": 0,
        "log": tmp_path / "log.jsonl",
    }
    with pytest.raises(pdjax.Interrupted) as interrupted:
        job(callback=lambda stage, policy: stages.append(stage), **saving)
    assert interrupted.value.policy.act(np.zeros(3)).shape == (2,)
    resumed = job(callback=lambda stage, policy: stages.append(stage), **saving)
    assert chunks.count == needed
    assert_same((resumed.policy, resumed.state), (unbroken.policy, unbroken.state))
    assert [x.samples for x in resumed.log] == [x.samples for x in unbroken.log]
    assert sorted(x.seconds for x in resumed.log) == [x.seconds for x in resumed.log]
    assert {x.samples for x in stages} == {x.samples for x in unbroken.log}
    assert (
        len(stages)
        == len((tmp_path / "log.jsonl").read_text().splitlines())
        <= len(unbroken.log) + 1
    )
    assert resumed.plan == unbroken.plan
    finished = job(**saving)
    assert chunks.count == needed
    assert finished.to_dict()["log"] == resumed.to_dict()["log"]
    assert_same(finished.policy, unbroken.policy)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("job", "outcome"),
    [
        (
            lambda **more: pdjax.meta_learn(
                pdjax.drifting_agents(20, 20), points=20, hidden=(4,), **more
            ),
            lambda result: (result.errors, result.policy),
        ),
        (
            lambda **more: pdjax.teach(
                KNOWING, GAME, lifetimes=2, baselines=["early"], **LESSONS, **more
            ),
            lambda result: (result.curves, result.teacher),
        ),
    ],
    ids=["meta_learn", "teach"],
)
def test_a_job_of_several_algorithms_resumes_in_a_later_one(job, outcome, chunks, tmp_path):
    unbroken = job()
    needed, chunks.count, chunks.stop = chunks.count, 0, chunks.count - 1
    with pytest.raises(KeyboardInterrupt):
        job(checkpoint=tmp_path, checkpoint_seconds=0)
    assert_same(outcome(job(checkpoint=tmp_path)), outcome(unbroken))
    assert chunks.count == needed


@pytest.fixture
def stopped(chunks, tmp_path):
    chunks.stop = 2
    with pytest.raises(KeyboardInterrupt):
        distill(checkpoint=tmp_path, checkpoint_seconds=0)
    return tmp_path


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seed": 1}, "seed=0, but this job has 1"),
        ({"learning_rate": 0.5}, "learning_rate=0.02, but this job has 0.5"),
        ({"hidden": (5,)}, r"hidden=\(4,\)"),
        ({"episodes": 200}, "episodes=100"),
        ({"num_envs": 256}, "num_envs=8, but this job has 256"),
        ({"method": "dagger"}, "method='supervised', but this job has 'dagger'"),
        ({"optimizer": optax.sgd(0.1)}, r"optimizer='soap', but .* test weight by \(-0.1, "),
        ({"max_samples": 12_000}, "max_samples=12800, but this job has 12000"),
    ],
)
def test_changed_settings_are_refused_by_name(stopped, change, message):
    with pytest.raises(pdjax.InputError, match=message):
        distill(checkpoint=stopped, **change)


def test_a_checkpoint_of_another_job_teacher_or_task_is_refused_by_name(stopped):
    with pytest.raises(pdjax.InputError, match="job='distill', but this job has 'train'"):
        pdjax.train("ppo", ENV, checkpoint=stopped)
    with pytest.raises(pdjax.InputError, match=r"env=Env\(probe.*Pendulum.*teacher, starting"):
        pdjax.distill(pdjax.demo_teacher(), checkpoint=stopped, **OPTIONS)


def test_a_finished_checkpoint_never_gives_the_figures_of_another_function_or_task(tmp_path):
    distill(checkpoint=tmp_path)
    halved = pdjax.from_function(lambda obs: obs[:2] / 2, ENV)
    with pytest.raises(pdjax.InputError, match="teacher was another function"):
        pdjax.distill(halved, ENV, checkpoint=tmp_path, **OPTIONS)
    doubled = Noise(reward=lambda obs, action: 2 * ENV._reward(obs, action))
    with pytest.raises(pdjax.InputError, match="task gave other steps"):
        pdjax.distill(TEACHER, doubled, checkpoint=tmp_path, **OPTIONS)


def test_a_finished_checkpoint_measures_a_registered_task_again(tmp_path, monkeypatch):
    def returns(*bonus):
        def make():  # Random steps never come so near the goal, so no probe sees the bonus.
            return gym.wrappers.TransformReward(Slide(), lambda r: r + bonus[0] * (r > -1e-3))

        name = host_tasks.register(monkeypatch, "Slide", make)
        return distill_on_the_host(name, tmp_path).teacher.returns

    assert (returns(0) < 0).all()
    assert returns(3).max() > 2


def distill_on_the_host(env, folder):
    return pdjax.distill(host_tasks.TEACHER, env, checkpoint=folder, **host_tasks.BRIEF)


@pytest.mark.parametrize(
    "given", [lambda make: make(), lambda make: make], ids=["object", "factory"]
)
def test_a_host_task_resumes_only_with_its_settings_and_wrappers(given, tmp_path, chunks):
    def task(g=0.0, scale=2):
        return given(lambda: gym.wrappers.TransformReward(Slide(g), lambda r: scale * r))

    first, trained = distill_on_the_host(task(), tmp_path), chunks.count
    for other, message in [
        (task(g=0.5), "task had Slide.g=0, but this job's has 0.5"),
        (task(scale=3), "task had TransformReward.func=2, but this job's has 3"),
        (given(lambda: gym.wrappers.TransformReward(Slide(), abs)), "task gave other steps"),
        (given(Slide), "wrappers=TransformReward around Slide, but this job has Slide"),
    ]:
        with pytest.raises(pdjax.InputError, match=message):
            distill_on_the_host(other, tmp_path)
    assert (distill_on_the_host(task(), tmp_path).kept, chunks.count) == (first.kept, trained)


@pytest.mark.slow
def test_a_task_that_ignores_the_seed_resumes_only_with_its_settings(tmp_path, chunks):
    noisy = host_tasks.slide_like(start=lambda self: np.random.default_rng().uniform(-2, 2))
    distill_on_the_host(noisy(), tmp_path)
    trained = chunks.count
    with pytest.raises(pdjax.InputError, match=r"Slide\.g=0"):
        distill_on_the_host(noisy(g=0.5), tmp_path)
    distill_on_the_host(noisy(), tmp_path)
    assert chunks.count == trained


OWN_FUNCTIONS = """
import sys
import flax.linen as nn, jax.numpy as jnp, optax, pdjax
from support.host_tasks import BRIEF, Slide

def job(folder, weight=1, slope=1, rate=0.1, limit=9):
    return pdjax.distill(
        pdjax.from_function(lambda obs: -0.1 * jnp.clip(obs, -limit, limit), pdjax.make_env(Slide)),
        Slide(),
        checkpoint=folder,
        **{name: x for name, x in BRIEF.items() if name != "learning_rate"}
        | {"max_samples": 256, "diagnose": False, "optimizer": optax.sgd(lambda _: rate)},
        loss=lambda own, label, *_: weight * jnp.square(own.location - label.action).sum(-1),
        network=nn.Sequential([lambda x: slope * x, nn.Dense(1)]),
    )

if __name__ == "__main__":
    job(sys.argv[1])
"""


@pytest.mark.slow
def test_the_users_functions_resume_in_a_new_process_and_others_do_not(tmp_path, chunks):
    paths = {"PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run(
        [sys.executable, "-c", OWN_FUNCTIONS, tmp_path], env=os.environ | paths, check=True
    )
    exec(OWN_FUNCTIONS, names := {})
    for change, message in [
        ({"weight": 2}, "loss was another function"),
        ({"slope": 2}, "network was another function"),
        ({"limit": 5}, "teacher was another function"),
        ({"rate": 0.2}, "optimizer=an optax optimiser"),
    ]:
        with pytest.raises(pdjax.InputError, match=message):
            names["job"](tmp_path, **change)
    assert (len(names["job"](tmp_path).log), chunks.count) == (1, 0)


def test_numpys_numbers_are_the_same_options_as_pythons(stopped):
    numbers = {"max_samples": np.int64(12_800), "updates_per_round": np.int32(10)}
    resumed = distill(checkpoint=stopped, hidden=np.array([4]), seed=np.int64(0), **numbers)
    assert_same(resumed.state, distill(checkpoint=stopped).state)


def test_a_sweeps_stalled_runs_stay_stopped_at_a_higher_max_samples(tmp_path):
    def sweep(max_samples):
        over = {"learning_rate": [1e-9]}
        return pdjax.sweep(
            "ppo",
            ENV,
            init=start,
            seeds=[0],
            over=over,
            checkpoint=tmp_path,
            max_samples=max_samples,
            optimizer="adam",
            patience=1,
        )

    start = distill().policy
    short, longer = sweep(40_000), sweep(4_000_000)
    assert short.runs[0].stop_reason == "validation return stopped improving"
    assert longer.table == short.table


def test_an_interrupt_that_python_drops_still_stops_the_job(request):
    # A shell's background jobs start with Ctrl-C ignored.
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, usual))

    class Interrupting:
        def __del__(self):
            raise KeyboardInterrupt

    def callback(stage, policy):
        Interrupting()
        for _ in range(100):
            time.sleep(0.05)

    with pytest.raises(pdjax.Interrupted):
        distill(callback=callback)


def test_a_job_that_fails_at_once_leaves_its_folder_free(tmp_path):
    with pytest.raises(pdjax.TrainingError):
        distill(checkpoint=tmp_path, learning_rate=1e30)
    assert distill(checkpoint=tmp_path).kept > 0.9


def test_a_checkpoint_is_a_tree_of_named_arrays(stopped):
    with ocp.CheckpointManager(
        stopped, options=ocp.CheckpointManagerOptions(step_prefix="pdjax")
    ) as x:
        tree = x.restore(x.latest_step(), args=ocp.args.StandardRestore())
    description = json.loads(tree["description"].tobytes())
    assert (description["version"], description["runs"][0]["training"]["rounds"]) == (2, 16)
    assert (tree["learner.round"], tree["learner.store.size"]) == (16, 16 * 400)
    assert tree["validation.teacher_0%2Ftask_0.returns"].tolist() == [0] * 50
    best = pdjax.load(stopped).params["layer_0"]["kernel"]
    np.testing.assert_array_equal(tree["candidates.stage_0.params.layer_0.kernel"], best)


def test_a_checkpoint_survives_a_change_in_the_order_of_calls(stopped, monkeypatch):
    unbroken, games = distill(), Evaluator.games
    monkeypatch.setattr(Evaluator, "games", lambda *x: games(*x)[-1:])  # Backwards, one by one.
    monkeypatch.setattr(loop, "CHUNK_ROUNDS", 3)
    resumed = distill(checkpoint=stopped)
    assert_same((resumed.policy, resumed.state), (unbroken.policy, unbroken.state))
    assert resumed.kept_interval == unbroken.kept_interval


def test_a_finished_job_goes_on_with_a_higher_max_samples(chunks, tmp_path):
    """Its stages are then those of the longer job, whose store is larger."""
    short = distill(checkpoint=tmp_path, max_samples=9600)
    done, longer = chunks.count, distill(checkpoint=tmp_path, max_samples=22_400)
    assert (done, chunks.count, longer.stop_reason) == (3, 7, "max_samples was reached")
    assert longer.to_dict()["log"][:2] == short.to_dict()["log"]
    unbroken = distill(max_samples=22_400)
    assert_same((longer.policy, longer.state), (unbroken.policy, unbroken.state))
    assert longer.kept == unbroken.kept > short.kept


def test_a_finished_sweep_and_learner_go_on_with_a_higher_max_samples(tmp_path):
    def sweep(max_samples, **more):
        options = OPTIONS | {"max_samples": max_samples, "optimizer": "adam"}
        return pdjax.sweep(TEACHER, ENV, seeds=range(2), **options, **more)

    sweep(9600, checkpoint=tmp_path / "sweep")
    assert sweep(22_400, checkpoint=tmp_path / "sweep").table == sweep(22_400).table
    options = {
        "optimizer": "adam",
        "hidden": (4,),
        "patience": None,
        "checkpoint": tmp_path / "ppo",
    }
    short, longer = (pdjax.train("ppo", ENV, max_samples=x, **options) for x in (2048, 4096))
    assert (longer.to_dict()["log"][:3], longer.state.round) == (short.to_dict()["log"], 4)


def test_a_half_written_checkpoint_is_ignored_and_a_damaged_or_newer_one_is_refused(
    stopped, chunks, monkeypatch
):
    assert pdjax.load(stopped).num_params == 26
    half = shutil.copytree(stopped / "pdjax_2", stopped / "pdjax_3.orbax-checkpoint-tmp")
    for file in filter(lambda path: path.is_file(), half.rglob("*")):
        file.write_bytes(b"")
    resumed = distill(checkpoint=stopped)
    assert chunks.count == 4
    assert_same(resumed.state, distill().state)
    with monkeypatch.context() as older:
        older.setattr(checkpoints, "FORMAT_VERSION", 1)
        with pytest.raises(pdjax.InputError, match="Upgrade pdjax"):
            distill(checkpoint=stopped)
    for file in filter(lambda path: path.is_file(), stopped.rglob("d/*")):
        file.write_bytes(b"")
    with pytest.raises(pdjax.InputError, match="damaged"):
        distill(checkpoint=stopped)


def test_a_full_disk_costs_neither_the_job_nor_its_last_checkpoint(stopped, chunks):
    limits, handler = (
        resource.getrlimit(resource.RLIMIT_FSIZE),
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN),
    )
    resource.setrlimit(resource.RLIMIT_FSIZE, (60_000, limits[1]))
    try:
        with pytest.warns(UserWarning, match="Cannot write a checkpoint"):
            finished = distill(checkpoint=stopped, checkpoint_seconds=0, progress=False)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert_same(distill(checkpoint=stopped).state, finished.state)
    assert chunks.count == 6


@pytest.mark.slow
def test_a_host_task_resumes_with_fresh_episodes(chunks, tmp_path):
    def job():
        env = pdjax.make_env(Corridor)
        teacher = pdjax.from_function(lambda obs: jnp.array([0, obs["door"] - 1]), env)
        options = OPTIONS | {"steps_per_round": 4, "max_samples": 768, "optimizer": "adam"}
        return pdjax.distill(teacher, env, checkpoint=tmp_path, checkpoint_seconds=0, **options)

    chunks.stop = 2
    with pytest.raises(KeyboardInterrupt):
        job()
    assert (job().kept, chunks.count) == (1, 3)


def test_ctrl_c_saves_the_best_policy_without_replacing_a_file(chunks, tmp_path, capfd):
    out, chunks.stop = tmp_path / "student.safetensors", 2
    pdjax.save(pdjax.demo_teacher(), out)
    earlier = out.read_bytes()
    line = ["distill", "--teacher", "demo", "--out", str(out), "--options", json.dumps(OPTIONS)]
    assert main(line) == 130
    assert out.read_bytes() == earlier
    assert pdjax.load(tmp_path / "student.interrupted.safetensors").num_params == 21
    assert "student.interrupted.safetensors" in capfd.readouterr().err


def test_stages_are_logged_for_tensorboard(tmp_path):
    from tensorboardX.proto.event_pb2 import Event

    result = distill(log=tmp_path / "run")
    data, losses = next((tmp_path / "run").glob("events.*")).read_bytes(), []
    while data:  # Each record is its length, a checksum, an event and another checksum.
        length = int.from_bytes(data[:8], "little")
        event, data = Event.FromString(data[12 : 12 + length]), data[16 + length :]
        losses += [(event.step, x.simple_value) for x in event.summary.value if x.tag == "loss"]
    np.testing.assert_allclose(losses, [(x.updates, x.loss) for x in result.log], rtol=1e-6)
    lines = (tmp_path / "run/log.jsonl").read_text().splitlines()
    assert [json.loads(line) for line in lines] == result.to_dict()["log"]
