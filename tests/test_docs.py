"""The manual's samples and the notebooks run as they stand."""

import json
import re
import subprocess
from pathlib import Path

import jax
import pytest

import pdjax
from pdjax.errors import missing_extra
from support.common import DATA

pytestmark = pytest.mark.usefixtures("loose_broadcasting")
ROOT = Path(__file__).parents[1]


def run(code, folder, monkeypatch):
    monkeypatch.chdir(folder)
    (folder / "examples").symlink_to(ROOT / "examples")
    names = {}
    exec(code, names)
    return names


PAGES = {
    "accelerators": lambda n: str(n["result"].plan) in (ROOT / "docs/accelerators.md").read_text(),
    "api": lambda n: (n["losses"][:, -1] < n["losses"][:, 0]).tolist() == [True, True],
    "distilling": lambda n: n["result"].kept > 0.97,
    "datasets": lambda n: n["result"].action_error < 0.3,
    "exporting": lambda n: n["result"].max_action_error < 0.2,
    "graphs": lambda n: (
        n["exported"].max_action_error < 1e-4
        and n["action"] == pytest.approx(pdjax.demo_teacher().act([1.0, 0.0, 0.5]), abs=1e-4)
    ),
    "robustness": lambda n: n["result"].kept_disturbed > 0.95 and len(n["late"]) == 6,
    "shrinking": lambda n: n["result"].policy.num_params == n["result"].student.num_params < 1400,
    "students": lambda n: n["result"].kept > 0.97 and abs(n["action"][0]) <= 2,
    "environments": lambda n: n["step"].reward.shape == (8,),
    "python-teachers": lambda n: (
        n["result"].kept > 0.97 and n["copied"].mean == pytest.approx(n["passed"].mean, rel=1e-3)
    ),
    "robots": lambda n: (
        repr(n["task"]) in (ROOT / "docs/robots.md").read_text() and 5 < n["standing"].mean < 45
    ),
    "training": lambda n: (
        n["student"].kept > 0.97 and n["tuned"].mean > 490 and n["returns"][1] > n["returns"][0]
    ),
    "teachers": lambda n: pdjax.evaluate(n["lean"], n["env"]).mean == 500,
    "teams": lambda n: n["member"].mean == pytest.approx(n["scores"].mean["agent_1"], abs=0.1),
    "opponents": lambda n: n["result"].error["maml"] < n["result"].error["zero"],
    "sweeps": lambda n: n["best"].kept > 0.97 and len(n["results"]) == 8,
    "long-jobs": lambda n: (
        len(Path("stages.jsonl").read_text().splitlines()) == len(n["result"].log)
    ),
    "extending": lambda n: n["result"].kept > 0.97 and n["climbed"].mean > -1.5,
}


@pytest.mark.parametrize(
    "page", sorted(x.stem for x in ROOT.glob("docs/*.md") if "```python" in x.read_text())
)
def test_a_pages_samples_run(page, optimised, tmp_path, monkeypatch):
    samples = re.findall(r"```python\n(.*?)```", (ROOT / f"docs/{page}.md").read_text(), re.S)
    assert PAGES[page](run("\n".join(samples), tmp_path, monkeypatch))


TINY_LESSONS = {
    "lifetimes": 2,
    "generations": 1,
    "num_envs": 2,
    "baselines": [],
    "lifetime_rounds": 2,
}
TINY_LESSONS |= {"expert_samples": 1024}
NOTEBOOKS = {  # Smaller values for its constants, and what must then hold.
    "first_distillation": (
        {},
        lambda n: n["result"].kept > 0.97 and Path("play.mp4").stat().st_size > 10_000,
    ),
    "stable_baselines3_to_c": (
        {"AGENT, TASK": (str(DATA / "sb3/td3/model.zip"), "Pendulum-v1")},
        lambda n: (
            "int8_t" in Path("student.c").read_text() and n["exported"].max_action_error < 0.2
        ),
    ),
    "privileged_teacher": ({}, lambda n: n["result"].kept > 0.95 and abs(n["action"][0]) <= 2),
    "sweep": ({}, lambda n: [row["low"] > 0.97 for row in n["results"].summary] == [True, True]),
    "bayesian_pruning": ({"UPDATES": 2000}, lambda n: n["result"].policy.num_params < 2000),
    "learning_to_teach": (
        {"SIZE": TINY_LESSONS},
        lambda n: n["result"].curves["hmat"].shape == (2, 2),
    ),
}


@pytest.mark.parametrize("name", sorted(x.stem for x in ROOT.glob("notebooks/*.ipynb")))
def test_a_notebook_runs(name, request, tmp_path, monkeypatch):
    if name != "learning_to_teach":  # At this size it only compiles.
        request.getfixturevalue("optimised")
    cells = json.loads((ROOT / f"notebooks/{name}.ipynb").read_text())["cells"]
    code = "\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")
    constants, check = NOTEBOOKS[name]
    for constant, value in constants.items():
        code = code.replace(re.search(f"(?m)^{constant} = .*", code)[0], f"{constant} = {value!r}")
    assert check(run(code, tmp_path, monkeypatch))


@pytest.mark.parametrize(
    ("source", "gpu", "wanted"),
    [
        (str(ROOT), "/bin/nvidia-smi", f"pdjax[cuda12] @ {ROOT.as_uri()}"),
        ("git+https://example.org/pdjax", None, "pdjax @ git+https://example.org/pdjax"),
    ],
    ids=["clone", "git"],
)
def test_notebooks_install_pdjax_from_its_source(
    source, gpu, wanted, tmp_path, monkeypatch, capsys
):
    notebooks = [json.loads(path.read_text()) for path in ROOT.glob("notebooks/*.ipynb")]
    (code,) = {"".join(notebook["cells"][1]["source"]) for notebook in notebooks}
    commands, done = [], subprocess.CompletedProcess([], 0)
    device = jax.devices()[0].device_kind
    monkeypatch.setattr("importlib.metadata.distributions", lambda name: [])
    monkeypatch.setattr("shutil.which", lambda name: gpu)
    monkeypatch.setattr("subprocess.run", lambda command, **_: commands.append(command) or done)
    monkeypatch.delenv("TPU_ACCELERATOR_TYPE", raising=False)
    run(code.replace("/content/pdjax", source), tmp_path, monkeypatch)
    assert [command[-1] for command in commands] == [wanted]
    assert capsys.readouterr().out == f"Running on {device}\n"


def test_a_missing_extra_is_not_fetched_under_this_projects_name():
    assert str(missing_extra("playground", "it")).endswith("Run: pip install 'playground>=0.2'")


def test_the_reference_lists_every_public_name():
    reference = (ROOT / "docs/api.md").read_text()
    for name in pdjax.__all__:
        assert getattr(pdjax, name) is not None
        assert f"`{name}`" in reference
