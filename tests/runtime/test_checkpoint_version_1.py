"""Checkpoints that the first release wrote, against what that release made of them."""

import json
import shutil

import jax
import numpy as np
import pytest

import pdjax
from pdjax.core.config import hashable
from pdjax.core.seeds import bits_of
from pdjax.reports.results import plain
from pdjax.runtime.checkpoint_version_1 import with_header
from pdjax.runtime.checkpoints import CheckpointFolder
from pdjax.runtime.resuming import Checkpoints
from pdjax.runtime.settings import as_settings
from support.chunks import assert_same
from support.common import DATA, QUICK
from support.golden_host_jobs import changed_jobs
from support.golden_jobs import ENV, JOBS, LATER_JOBS, TEACHER, logs_of, weights_of
from support.host_tasks import Slide

EXPECTED = json.loads((DATA / "checkpoints_version_1.json").read_text())
LEARNS_BETTER_NOW = ("team", "teach")  # So from the checkpoint on, their weights differ.


def distill(**more):
    options = {"patience": None, "updates_per_round": 10, "hidden": (4,), "optimizer": "adam"}
    options |= {"capacity": 64, "steps_per_round": 2, "max_samples": 384}
    return pdjax.distill(TEACHER, ENV, **QUICK | options | more)


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(DATA / "checkpoint_version_1", tmp_path / "checkpoint")


def test_it_resumes_and_is_then_saved_as_version_2(folder, chunks):
    resumed = distill(checkpoint=folder)
    assert chunks.count == 1  # Of three.
    np.testing.assert_allclose(weights_of(resumed), weights_of(distill(disturb=False)), atol=1e-5)
    assert CheckpointFolder(folder).read().description["version"] == 2
    assert_same(distill(checkpoint=folder).state, resumed.state)


def test_it_goes_on_with_a_higher_max_samples_and_refuses_another_job(folder):
    with pytest.raises(pdjax.InputError, match=r"hidden=\(4,\), but this job has \(5,\)"):
        distill(checkpoint=folder, hidden=(5,))
    longer = distill(checkpoint=folder, max_samples=896)
    assert [stage.samples for stage in longer.log] == [128, 384, 896]
    np.testing.assert_allclose(
        weights_of(longer), weights_of(distill(max_samples=896, disturb=False)), atol=1e-5
    )


def test_settings_that_were_numpys_scalars_read_as_pythons(folder):
    saved = CheckpointFolder(folder).read()
    written = {"a": (np.int64(200), np.uint8(3)), "b": np.float32(0.001), "c": np.float64(1e-9)}
    written |= {"d": np.True_, "e": np.str_("adam")}
    saved.description["settings"][1] = {name: repr(x) for name, x in written.items()}
    read = with_header(saved).description["settings"][1]
    assert read == as_settings({name: hashable(x) for name, x in written.items()})


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["distill", "gasil"])
def test_a_job_on_copies_of_an_object_carries_over_to_the_object(kind, tmp_path):
    shutil.unpack_archive(DATA / "changed_checkpoints_version_1.zip", tmp_path)
    job, stages = changed_jobs(Slide)[kind], []
    result = job(
        checkpoint=tmp_path / kind, max_samples=2048, callback=lambda x, _: stages.append(x)
    )
    assert 0 < len(stages) < len(result.log)
    assert (result.plan.num_envs, result.log[-1].samples) == (1, 2048)


@pytest.mark.slow
def test_a_config_with_memory_carries_over_with_its_longer_schedule(tmp_path):
    shutil.unpack_archive(DATA / "changed_checkpoints_version_1.zip", tmp_path)
    first = changed_jobs(Slide)["config"](checkpoint=tmp_path / "config").log[0]
    assert (first.samples, first.updates) == (24 * 8, 24 * 128)


def saved_arrays(folder):
    """The learner's, which end the file."""
    description, arrays = CheckpointFolder(folder).read()
    layout = [(np.dtype(dtype), shape) for dtype, shape in description["arrays"][-1]]
    ends = np.cumsum([dtype.itemsize * np.prod(shape, dtype=int) for dtype, shape in layout])
    pieces = np.split(arrays["bytes"][-ends[-1] :], ends[:-1])
    return [x.view(dtype).reshape(shape) for x, (dtype, shape) in zip(pieces, layout, strict=True)]


def assert_learners_are_the_files(learners, saved):
    """A sweep's are rows of packs of four, but for what all its runs have in common."""
    for index, learner in enumerate(learners):
        leaves = list(map(bits_of, jax.tree.leaves(learner)))
        pack = saved[index // 4 * len(leaves) :][: len(leaves)]
        for ours, theirs in zip(leaves, pack, strict=True):
            row = theirs[index % 4] if theirs.ndim > ours.ndim else theirs
            np.testing.assert_array_equal(ours, row, strict=True)


def assert_close(ours, theirs, slack=0):
    """Sums of the same numbers may round otherwise."""
    inexact = isinstance(theirs, float | list)
    assert ours == (pytest.approx(theirs, rel=1e-12, abs=slack) if inexact else theirs)


@pytest.mark.slow
@pytest.mark.parametrize("case", EXPECTED)
def test_every_kind_of_job_carries_over_exactly(case, tmp_path, monkeypatch):
    when, kind = case.split("/")
    prefix, job = ("", JOBS[kind]) if when == "first" else ("later_", LATER_JOBS[kind][0])
    shutil.unpack_archive(DATA / f"{prefix}checkpoints_version_1.zip", tmp_path)
    folder, expected, restore, checked = tmp_path / kind, EXPECTED[case], Checkpoints.restore, []
    saved, best = saved_arrays(folder), folder / "best.safetensors"

    def checking(self, jobs, swept):
        states = restore(self, jobs, swept)
        learners = [state.learner for state in states.values() if state.learner is not None]
        assert_learners_are_the_files(learners, saved)
        if best.exists():
            selection = states[0].selection
            assert_same(jobs[0].policy(selection, selection.best), pdjax.load(best))
        checked.extend(learners)
        return states

    monkeypatch.setattr(Checkpoints, "restore", checking)
    result = job(checkpoint=folder)
    assert checked
    swept = isinstance(result, pdjax.SweepResult)
    for log, carried in zip(plain(logs_of(result)), expected["logs"], strict=True):
        for ours, theirs in zip(log[: len(carried)], carried, strict=True):
            for name, value in theirs.items():
                # A sweep's runs read the clock in the order in which their threads woke.
                slack = 0.5 if swept and "seconds" in name else 0
                assert_close(ours[name], value, slack)
    if when == "later" and kind not in LEARNS_BETTER_NOW:
        np.testing.assert_allclose(weights_of(result), expected["weights"], rtol=1e-4, atol=1e-4)
    if case == "later/sweep":
        finished = [0, 1, 2, 6, 7, 8]
        for run in finished:
            ours, theirs = plain(result.table[run]), expected["table"][run]
            assert ours.pop("kept_disturbed") is None  # It goes on without disturbances.
            for name in ours.keys() - {"kept_low", "kept_high"}:
                assert_close(ours[name], theirs[name])
            if ours["kept"] is not None:  # Its interval did not allow for unseen falls.
                assert (
                    ours["kept_low"] < theirs["kept_low"] < theirs["kept_high"] < ours["kept_high"]
                )
