"""Training under disturbances, the stress test and the page."""

import html.parser
import json
import pickle

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pdjax
from pdjax.cli import main
from pdjax.envs.base import Outcome
from pdjax.policy.spaces import Box
from support.common import QUICK
from support.host_tasks import TEACHER as SLIDES, Slide
from support.probes import Noise

NAME = "<script>alert('&')</script> $x^$"


class Ledge(Noise):
    """A point runs away from 0 ever faster, and falls off at 2. Plain episodes stay close to 0."""

    name = NAME

    def __init__(self):
        super().__init__(Box.between(-20, 20, (1,)), steps=40, size=1)

    def _draw(self, keys):
        return 0.1 * super()._draw(keys)

    def _advance(self, state, action, active):
        gust = self._draw(jax.vmap(jax.random.fold_in)(state.keys, state.time))
        place = state.obs + drift(state.obs) + action + gust
        return Outcome((), place, jnp.ones(len(place)), jnp.abs(place[:, 0]) > 2)


def drift(place):
    return 3 * jnp.sign(place) * jnp.maximum(jnp.abs(place) - 0.5, 0)


ENV = Ledge()
TEACHER = pdjax.from_function(lambda obs: -obs - drift(obs), ENV)
NAIVE = pdjax.from_function(lambda obs: -obs, ENV)  # Right wherever plain episodes go.
SHOVES = pdjax.Disturbances(action=4)
OPTIONS = QUICK | {"progress": False, "optimizer": "adam", "learning_rate": 0.05}


@pytest.fixture(scope="module")
def robust():
    return pdjax.distill(TEACHER, ENV, disturb=SHOVES, **OPTIONS)


def test_a_disturbed_student_does_not_fall_where_a_plain_one_does(robust):
    plain = pdjax.distill(TEACHER, ENV, disturb=False, **OPTIONS)
    assert min(plain.kept, robust.kept) > 0.99 and robust.kept_disturbed > 0.95
    assert np.isnan(plain.kept_disturbed) and plain.disturbances is None
    rows = [pdjax.stress(x.policy, TEACHER, ENV, disturb=SHOVES)[-1] for x in (plain, robust)]
    assert rows[0].kept < 0.8 and rows[1].kept > 0.95
    assert robust.log[-1].validation_kept_disturbed > 0.9
    assert json.loads(json.dumps(robust.to_dict()))["disturbances"] == {"action": 4}
    repeated = pdjax.compare(robust.policy, TEACHER, ENV)
    np.testing.assert_array_equal(repeated.student.returns, robust.student.returns)


def test_the_student_reads_noise_and_the_labels_have_none():
    env = Noise(reward=lambda obs, action: -jnp.square(action - obs[:2]).sum(), steps=50)
    teacher = pdjax.from_function(lambda obs: obs[:2], env)
    noise = pdjax.Disturbances(noise=3)
    store = pdjax.distill(teacher, env, disturb=noise, diagnose=False, **OPTIONS).state.store
    obs, label = (np.asarray(x[: store.size]) for x in (store.rows.obs, store.rows.label.action))
    assert 0.01 < np.mean(obs[:, :2] != label) < 0.3
    assert label.std() == pytest.approx(1, abs=0.03) and obs.std() > 1.05


def test_stress_has_a_row_for_each_strength_and_finds_the_falls():
    result = pdjax.stress(NAIVE, TEACHER, ENV, disturb=SHOVES, episodes=60)
    assert [(row.kind, row.strength) for row in result] == [
        ("none", 0),
        ("action", 2),
        ("action", 4),
    ]
    plain, _, shoved = result
    assert (plain.kept, plain.student.ended_early, shoved.teacher.ended_early) == (1, 0, 0)
    assert shoved.student.ended_early == np.mean(shoved.student.returns < 40) > 0.5
    assert shoved.student.worst == np.sort(shoved.student.returns)[:3].mean()
    assert shoved.kept_interval[0] < shoved.kept < shoved.kept_interval[1] < 0.9
    assert result.worst.student_return == min(row.student.returns.min() for row in result)
    assert "success" not in str(result) and json.dumps(result.to_dict(), allow_nan=False)


class Arrives(Slide):
    metadata = {"render_fps": 10}  # noqa: RUF012
    render_mode = "rgb_array"

    def step(self, action):
        *result, _ = super().step(action)
        return *result, {"is_success": abs(self.state[0]) < 0.1}

    def render(self):
        return np.zeros((16, 16, 3), np.uint8)


@pytest.mark.parametrize(
    "env",
    [Arrives, gym.vector.SyncVectorEnv([Arrives] * 5, autoreset_mode="SameStep")],
    ids=["copies", "vector"],
)
def test_success_comes_from_the_last_info_and_the_worst_episode_plays_again(env, tmp_path):
    idle = pdjax.from_function(lambda obs: 0 * obs, pdjax.make_env(Slide))
    result = pdjax.stress(idle, SLIDES, env, disturb=pdjax.Disturbances(noise=2), episodes=20)
    plain = result[0]
    assert plain.teacher.success == 1 and "success" in str(result)
    assert plain.student.success == np.mean(plain.student.returns > -0.8) < 0.5
    if env is Arrives:
        worst, players = result.worst, {"teacher": SLIDES, "student": idle}
        earned = pdjax.play(players, env, out=tmp_path / "worst.gif", episode=worst)
        assert [*earned.values()] == pytest.approx([worst.teacher_return, worst.student_return])


@pytest.mark.slow
def test_a_chaotic_episode_plays_again_to_the_same_end(tmp_path, monkeypatch):
    env = pdjax.make_env("HalfCheetah-v5", max_episode_steps=400)
    first, second = (np.random.default_rng(0).normal(size=x) for x in ((17, 64), (64, 6)))
    wild = pdjax.from_function(lambda obs: jnp.tanh(jnp.tanh(obs @ first) @ second), env)
    idle = pdjax.from_function(lambda obs: jnp.zeros(6), env)
    worst = pdjax.stress(wild, idle, env, disturb=pdjax.Disturbances(mass=0.2), episodes=5).worst
    monkeypatch.setattr(pdjax.MujocoTask, "draw", lambda *_: np.zeros((16, 16, 3), np.uint8))
    earned = pdjax.play(wild, env, out=tmp_path / "worst.mp4", episode=worst)
    assert earned["policy"] == pytest.approx(worst.student_return, rel=1e-4)


class Page(html.parser.HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.sources, self.text = set(), [], ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_a_page_needs_no_other_file_and_keeps_names_as_text(robust, tmp_path):
    path = tmp_path / "report.html"
    path.write_text("<p>Mine</p>")
    with pytest.raises(pdjax.InputError, match=r"report\.html"):
        robust.report(path)
    path.unlink()
    robust.report(path, episodes=40)
    page = Page(path)
    assert "script" not in page.tags and f"A student for {NAME}" in page.text
    assert len(page.sources) == 3 and all(x.startswith("data:image/png") for x in page.sources)
    assert "There is no video" in page.text and "action 4 std" in page.text
    assert "pdjax.distill(teacher, env, " in page.text
    assert "disturb=pdjax.Disturbances(action=4.0)" in page.text
    assert pdjax.formats.authorship.is_own(path)


def test_the_curve_has_every_round(robust):
    curve, last = robust.curve, robust.log[-1]
    np.testing.assert_array_equal(curve.samples, np.arange(400, last.samples + 1, 400))
    assert curve.loss[-8:].mean() == pytest.approx(last.loss, rel=1e-5)
    assert len(robust.plot().axes[-1].lines[0].get_xdata()) == len(curve.loss)


def test_a_result_is_pickled_without_its_task(robust, tmp_path):
    copied = pickle.loads(pickle.dumps(pdjax.DistillResult(**vars(robust) | {"state": None})))
    assert copied.kept_disturbed == robust.kept_disturbed
    with pytest.raises(pdjax.InputError, match="Report from the original"):
        copied.report(tmp_path / "report.html")


def test_a_checkpoint_keeps_its_strengths_and_refuses_others(tmp_path, monkeypatch):
    def distill(**more):
        return pdjax.distill(TEACHER, ENV, checkpoint=tmp_path, **OPTIONS | more)

    first = distill()
    monkeypatch.setattr("pdjax.jobs.disturbing.calibrate", pytest.fail)
    again = distill()
    assert (again.disturbances, again.kept_disturbed) == (first.disturbances, first.kept_disturbed)
    for other in (False, SHOVES):
        with pytest.raises(pdjax.InputError, match="disturb="):
            distill(disturb=other)


@pytest.mark.parametrize(
    ("job", "message"),
    [
        (
            lambda: pdjax.distill(TEACHER, ENV, disturb=pdjax.Disturbances(push=1)),
            "cannot take the disturbance push. It can take: action, noise, latency.",
        ),
        (lambda: pdjax.shrink(TEACHER, ENV, disturb="push"), "must be True, False or a"),
        (lambda: pdjax.distill(TEACHER, ENV, method="ppd", disturb=True), "cannot be disturbed"),
        (lambda: pdjax.stress(NAIVE, TEACHER, ENV, disturb=False), "needs a disturbance"),
        (lambda: pdjax.stress(NAIVE, TEACHER, ENV, episodes=1), "from 5 to"),
        (lambda: pdjax.play(NAIVE, ENV, out="a.mp4", episode=3), "worst of pdjax.stress"),
    ],
)
def test_bad_requests_are_refused(job, message):
    with pytest.raises(pdjax.InputError, match=message):
        job()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--disturb mass=0.8,1.2", "It can take: action, noise, latency."),
        ("--disturb wind", "Unknown disturbance 'wind'"),
        ("--disturb push=hard", "with numbers"),
        ("--report report.pdf", "Unknown report extension"),
    ],
)
def test_a_command_refuses_them_too(flags, message, capsys):
    assert main(["distill", "--teacher", "demo", *flags.split()]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.usefixtures("loose_broadcasting")
def test_commands_write_a_page_a_table_and_the_worst_episode(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    line = ["distill", "--teacher", "demo", "--out", "<b> s.safetensors", "--report", "r.html"]
    assert main([*line, "--options", json.dumps(QUICK)]) == 0
    page = Page(tmp_path / "r.html")
    assert "pdjax distill --teacher demo --out '<b> s.safetensors'" in page.text
    assert "b" not in page.tags and any(x.startswith("data:video/mp4") for x in page.sources)
    capsys.readouterr()
    players = ["<b> s.safetensors", "--teacher", "demo", "--json"]
    assert main(["stress", *players, "--plot", "stress.png"]) == 0
    stressed = json.loads(capsys.readouterr().out)
    assert {row["kind"] for row in stressed["rows"]} == {"none", "action", "noise", "latency"}
    assert main(["play", *players, "--worst"]) == 0
    earned = json.loads(capsys.readouterr().out)["returns"]["student"]
    assert earned == pytest.approx(stressed["worst"]["student_return"], rel=0.01)
