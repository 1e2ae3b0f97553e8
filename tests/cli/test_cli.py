import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
import zipfile
from ctypes.util import find_library
from pathlib import Path

import imageio_ffmpeg
import numpy as np
import pytest
import safetensors.numpy
from PIL import Image

import pdjax
from pdjax.cli import main
from support.common import DATA

pytestmark = pytest.mark.usefixtures("loose_broadcasting")
ROOT = Path(__file__).parents[2]
TD3 = str(DATA / "sb3/td3/model.zip")


def test_the_readmes_command_distils_in_a_fresh_process(tmp_path):
    command = re.search(r"uv run (pdjax distill .*)", (ROOT / "README.md").read_text())[1]
    arguments = [sys.executable, "-m", *shlex.split(command), "--plot", "curve.png"]
    done = subprocess.run(arguments, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert float(re.search(r"kept +([\d.]+)%", done.stdout)[1]) > 97
    assert re.search(r"student +-1\d\d\.\d \[", done.stdout)
    assert re.search(r"[\d.]+ s compiling \+ [\d.]+ s running", done.stdout)
    assert "validation return" in done.stderr
    assert "\x1b" not in done.stderr
    assert sorted(path.name for path in tmp_path.iterdir()) == ["curve.png", "student.safetensors"]
    assert Image.open(tmp_path / "curve.png").format == "PNG"


def test_help_does_not_wait_for_jax():
    code = "import sys, pdjax.cli\ntry: pdjax.cli.main(['distill', '--help'])\n"
    code += "finally: print('jax' in sys.modules)"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert "--teacher" in done.stdout
    assert done.stdout.endswith("False\n")


def test_a_job_imports_only_the_engine_and_formats_that_it_needs():
    code = "import sys, pdjax; pdjax.distill, pdjax.evaluate(pdjax.demo_teacher())\n"
    code += "print({'brax', 'mujoco', 'onnx', 'orbax'} & {*sys.modules})"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert done.stdout == "set()\n"


def test_a_command_takes_the_wide_plan(capfd):
    line = "distill --teacher demo --num-envs 256 --hidden 8 --max-samples 4096 --json --quiet"
    assert main(line.split()) == 0
    plan = json.loads(capfd.readouterr().out)["plan"]
    assert (plan["name"], plan["num_envs"]) == ("wide", 256)


def test_json_output_and_a_later_evaluation_agree(tmp_path, capfd, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    task = ["--env", "Pendulum-v1", "--env-kwargs", '{"g": 9.5}']
    options = ["--hidden", "8", "--max-samples", "8192", "--out", "s.safetensors", "--json"]
    assert main(["distill", "--teacher", "demo", *task, *options]) == 0
    out, err = capfd.readouterr()
    distilled = json.loads(out)
    assert "━" in err
    assert (distilled["env"], distilled["engine"]) == ("Pendulum-v1(g=9.5)", "gymnax")
    assert (distilled["student"]["num_params"], distilled["log"][-1]["samples"]) == (41, 8192)
    assert distilled["notes"] == ["The teacher was trained on Pendulum-v1."]
    assert distilled["file_bytes"] == Path("s.safetensors").stat().st_size

    assert main(["evaluate", "s.safetensors", "--teacher", "demo", "--json"]) == 0
    assert json.loads(capfd.readouterr().out)["kept"] == pytest.approx(distilled["kept"], abs=1e-4)


def test_play_films_teacher_and_student_from_the_same_start(tmp_path, capfd):
    video = tmp_path / "both.mp4"
    assert main(["play", TD3, "--teacher", "demo", "--out", str(video), "--steps", "40"]) == 0
    meta, *frames = imageio_ffmpeg.read_frames(str(video))
    assert (meta["size"], len(frames)) == ((1000, 500), 41)
    below_captions = [np.frombuffer(f, "u1").reshape(500, 2, 500, 3)[50:] for f in frames]
    apart = [np.abs(np.diff(frame.astype(int), axis=1)).mean() for frame in below_captions]
    assert apart[0] < 0.5
    assert max(apart) > 2


@pytest.mark.parametrize(
    "task",
    [
        "InvertedPendulum-v5",
        pytest.param("brax:inverted_pendulum", marks=pytest.mark.slow),
        "gymnax:Breakout-MinAtar",
    ],
)
def test_each_engine_can_be_filmed(task, tmp_path):
    if "gymnax" not in task and not any(map(find_library, ("OSMesa", "EGL"))):
        pytest.skip("no OpenGL library")
    env = pdjax.make_env(task)
    policy = pdjax.from_function(lambda obs: np.ones(env.action_space.shape), env)
    assert pdjax.play(policy, env, out=tmp_path / "a.gif", steps=3).keys() == {"policy"}
    film = Image.open(tmp_path / "a.gif")
    first = np.array(film.convert("L"))[50:]
    film.seek(film.n_frames - 1)
    assert first.std() > 1
    assert np.any(np.array(film.convert("L"))[50:] != first)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--teacher absent.zip", "no file at absent.zip"),
        ("--teacher cut.zip", "truncated"),
        ("--teacher empty.zip", "empty"),
        ("--teacher text.zip", "not a policy file"),
        ("--teacher photos.zip", "lacks the data and policy.pth"),
        ("--teacher foreign.safetensors", "pdjax did not save it"),
        ("--teacher pointer.zip", "git lfs pull"),
        ("--teacher raw.zip", "VecNormalize"),
        ("--teacher good.zip", "--env"),
        ("--teacher good.zip --env Pendlum-v1", "Did you mean Pendulum-v1"),
        ("--teacher good.zip --env Hopper-v5", r"reads real \(3,\)"),
        ("--teacher demo --env-kwargs g=9", "JSON object"),
        ('--teacher demo --env-kwargs {"env":1}', "cannot be built with"),
        ("--teacher demo --hidden 64 -1", "hidden width"),
        ("--teacher good.zip --env Pendulum-v1 --loss kl", "offers gaussian"),
        ("--teacher demo --episodes 5", "--episodes must be"),
        ("--teacher demo --max-samples 0", "--max-samples must be"),
        ("--teacher demo --plot curve.doc", "plot extension"),
        ("--teacher demo --out nowhere/s.safetensors", "Cannot write"),
        ("--teacher demo --out good.zip/s.safetensors", "Cannot write"),
        ("--teacher demo --out .", "folder"),
        ("--teacher demo --out good.zip", "safetensors"),
        ("--teacher kept.safetensors", "overwrite the input"),
    ],
)
def test_bad_input_exits_2_with_one_line(arguments, message, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    shutil.copy(TD3, "good.zip")
    shutil.copy(DATA / "sb3/ppo_normalized/model.zip", "raw.zip")
    shutil.copy(DATA / "version_1.safetensors", "kept.safetensors")
    Path("cut.zip").write_bytes(Path(TD3).read_bytes()[:5000])
    Path("empty.zip").touch()
    Path("text.zip").write_text("<html>Not found</html>")
    Path("pointer.zip").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\n")
    safetensors.numpy.save_file({"weight": np.zeros(3)}, "foreign.safetensors")
    with zipfile.ZipFile("photos.zip", "w") as archive:
        archive.writestr("cat.jpg", "")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}

    out = [] if "--out" in arguments else ["--out", "kept.safetensors"]
    assert main(["distill", *arguments.split(), *out]) == 2
    printed = capfd.readouterr()
    assert printed.out == ""
    assert re.fullmatch(f"pdjax: .*{message}.*\n", printed.err)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.slow
def test_commands_keep_compiled_code_and_the_library_does_not(tmp_path):
    code = (
        "import jax, pdjax.cli; before = dict(jax.config.values); pdjax.sweep, pdjax.teach; "
        "pdjax.demo_teacher().act([1.0, 0, 0]); "
        "assert before.items() <= jax.config.values.items(); "
        "pdjax.cli.main(['evaluate', 'demo'])"
    )
    environment = {k: x for k, x in os.environ.items() if k != "JAX_COMPILATION_CACHE_DIR"}
    subprocess.run(
        [sys.executable, "-c", code],
        env=environment | {"XDG_CACHE_HOME": str(tmp_path)},
        check=True,
    )
    assert any((tmp_path / "pdjax" / sys.implementation.cache_tag).glob("jit_play_one*"))


def test_the_version_is_that_of_the_installed_package(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert capsys.readouterr().out == f"pdjax {version}\n"


@pytest.mark.parametrize(
    ("arguments", "lines"),
    [
        (
            "runs/rsl_rl_2.1.1_lstm",
            "kind rsl_rl checkpoint|normaliser mean and std|layers LSTM 5 -> 3|dense 3 -> 6|elu"
            "|memory a state of 6 numbers|parameters 182",
        ),
        (
            "runs/rl_games_1.1.4_mlp --settings none",
            "settings none|normaliser mean and std, clipped at 5|activation, not recorded",
        ),
        ("runs/rl_games_1.1.4_mlp --settings none --activation tanh", "tanh|dense 4 -> 2"),
        (
            "runs/rsl_rl_6.1.0_beta --settings none",
            "kind torch file|actor_state_dict.mlp.4.bias (4,)",
        ),
        (
            "sb3_stacks/cnn_stack_2 --frame-stack 2",
            "layers Nature CNN (36, 44, 4) -> 6|memory 2 frames",
        ),
        ("onnx/playground.onnx", "kind ONNX graph|normaliser in the graph|silu|memory none"),
        ("team_version_2.safetensors", "kind pdjax file|agent agent_1|worker|layers dense 4 -> 3"),
    ],
)
def test_inspect_says_what_a_file_holds(arguments, lines, capsys, monkeypatch):
    monkeypatch.chdir(DATA)
    assert main(["inspect", *arguments.split()]) == 0
    shown = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert set(lines.split("|")) <= set(shown)


def test_inspect_gives_json_and_refuses_what_is_no_policy(capsys):
    assert main(["inspect", str(DATA / "multi_task_version_1.safetensors"), "--json"]) == 0
    tasks = json.loads(capsys.readouterr().out)["tasks"]
    assert tuple(tasks) == pdjax.load(DATA / "multi_task_version_1.safetensors").tasks
    assert main(["inspect", str(ROOT / "LICENSE")]) == 2
    assert "not a policy file" in capsys.readouterr().err


def test_a_students_activation_is_never_taken_for_its_teachers(capsys):
    teacher = [
        "distill",
        "--teacher",
        str(DATA / "runs/skrl_1.1.0_by_hand"),
        "--env",
        "CartPole-v1",
    ]
    assert main([*teacher, "--activation", "elu"]) == 2
    assert "--teacher-activation" in capsys.readouterr().err
    assert main([*teacher, "--teacher-activation", "elu"]) == 2
    assert "reads real (5,) observations" in capsys.readouterr().err
