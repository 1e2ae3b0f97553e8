"""pdjax replaces its own outputs, and no other file."""

import re
import shutil

import jax
import numpy as np
import pytest
import safetensors.numpy
from matplotlib.figure import Figure

import pdjax
from pdjax.cli import main
from pdjax.formats.authorship import is_own
from pdjax.reports.plots import lifetime_curves
from pdjax.reports.sweep_result import FailedRun
from support.common import DATA

POLICY = DATA / "version_1.safetensors"
SWEEP = pdjax.SweepResult((FailedRun("no loss"),), ({"seed": 0},), 0, 0)


def plot(path):
    lifetime_curves("task", np.arange(2), {"a": np.ones((2, 2))}, path)


def film(path):
    with jax.numpy_rank_promotion("allow"):
        pdjax.play(pdjax.demo_teacher(), out=path, steps=1)


def picture(path):
    Figure(figsize=(1, 1)).savefig(path)


def text(content):
    return lambda path: path.write_text(content)


WRITERS = {  # pdjax's, and somebody else's.
    "p.safetensors": (
        lambda path: pdjax.save(pdjax.load(POLICY), path),
        lambda path: safetensors.numpy.save_file({"pdjax": np.ones(2)}, path),
    ),
    "p.onnx": (
        lambda path: pdjax.export(POLICY, path),
        lambda path: shutil.copy(DATA / "onnx/sb3_sac.onnx", path),
    ),
    "p.c": (lambda path: pdjax.export(POLICY, path), text("int x;\n/* Written by pdjax: */")),
    "d.npz": (
        lambda path: pdjax.save_dataset(pdjax.Dataset(np.ones((2, 1)), np.ones(2)), path),
        lambda path: np.savez(path, observations=np.ones(2), actions=np.ones(2)),
    ),
    "play.gif": (film, picture),
    "play.mp4": (film, text("a holiday")),
    "runs.csv": (SWEEP.save, text("seed,kept\n0,1\n")),
    "summary.csv": (lambda path: SWEEP.save(path, summary=True), text("pdjax\n")),
    "runs.json": (SWEEP.save, text('{"measure": 1}')),
    **{f"curve.{x}": (plot, picture) for x in ("png", "pdf", "svg", "eps", "jpg", "tiff", "webp")},
}


@pytest.mark.parametrize("name", WRITERS)
def test_only_pdjaxs_own_file_is_replaced(name, tmp_path):
    (ours, theirs), path = WRITERS[name], tmp_path / name
    path.touch()
    for _ in range(2):
        ours(path)
    theirs(path)
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    with pytest.raises(pdjax.InputError, match=f"{name} is not pdjax's.*would be lost"):
        ours(path)
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


def test_an_output_that_the_user_added_to_is_no_longer_pdjaxs(tmp_path):
    source, steps = tmp_path / "p.c", tmp_path / "d.npz"
    pdjax.export(POLICY, source)
    written = source.read_bytes()
    for content, kept in [
        (written.replace(b"\n", b"\r\n"), True),
        (written + b"int mine;", False),
        (written.replace(b"#include <stdint.h>", b"#include <mine.h>"), False),
    ]:
        source.write_bytes(content)
        assert is_own(source) == kept
    np.savez(steps, **np.load(DATA / "dataset_version_1.npz"), labels=np.ones(2))
    assert not is_own(steps)


def test_files_of_the_first_release_are_pdjaxs_own():
    released = [*DATA.glob("*version_[12].safetensors"), DATA / "dataset_version_1.npz"]
    assert all(map(is_own, [*released, DATA / "own_export.onnx"]))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("distill --teacher demo --out mine", "mine is not pdjax's"),
        ("collect demo --out mine", "mine is not pdjax's"),
        ("distill --teacher demo --out x.jsonl --log x.jsonl", "--out and --log have the same"),
        ("distill --teacher demo --out x --log ./x", "--out and --log have the same"),
        ("distill --teacher demo --out x/log.jsonl --log x", "--out and --log have the same"),
        ("train ppo --out x --checkpoint x", "--out and --checkpoint have the same"),
        ("shrink --teacher demo --out x.png --plot x.png", "--out and --plot have the same"),
        ("sweep --teacher demo --table x.csv --log x.csv", "--table and --log have the same"),
    ],
)
def test_a_command_that_would_lose_a_file_does_not_start(
    line, message, tmp_path, monkeypatch, capfd
):
    monkeypatch.chdir(tmp_path)
    (mine := tmp_path / "mine").write_text("notes")
    assert main(line.split()) == 2
    assert re.search(message, capfd.readouterr().err)
    assert list(tmp_path.iterdir()) == [mine] and mine.read_text() == "notes"
