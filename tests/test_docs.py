"""The manual's samples and the notebooks run as they stand."""

import json
import re
from pathlib import Path

import pytest

import pdjax

pytestmark = pytest.mark.usefixtures("loose_broadcasting")
ROOT = Path(__file__).parents[1]


def run(code, folder, monkeypatch):
    monkeypatch.chdir(folder)
    names = {}
    exec(code, names)
    return names


@pytest.mark.parametrize(
    ("page", "check"),
    [
        ("api", lambda n: (n["losses"][:, -1] < n["losses"][:, 0]).tolist() == [True, True]),
        ("distilling", lambda n: n["result"].kept > 0.97),
        ("datasets", lambda n: n["result"].action_error < 0.3),
        ("exporting", lambda n: n["result"].max_action_error < 0.2),
        (
            "shrinking",
            lambda n: n["result"].policy.num_params == n["result"].student.num_params < 1400,
        ),
        ("students", lambda n: n["result"].kept > 0.97 and abs(n["action"][0]) <= 2),
        ("environments", lambda n: n["step"].reward.shape == (8,)),
        (
            "training",
            lambda n: (
                n["student"].kept > 0.97
                and n["tuned"].mean > 490
                and n["returns"][1] > n["returns"][0]
            ),
        ),
        ("teachers", lambda n: pdjax.evaluate(n["lean"], n["env"]).mean == 500),
    ],
)
def test_a_pages_samples_run(page, check, tmp_path, monkeypatch):
    samples = re.findall(r"```python\n(.*?)```", (ROOT / f"docs/{page}.md").read_text(), re.S)
    assert check(run("\n".join(samples), tmp_path, monkeypatch))


def test_the_notebook_runs(tmp_path, monkeypatch):
    cells = json.loads((ROOT / "notebooks/first_distillation.ipynb").read_text())["cells"]
    code = "\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")
    assert run(code, tmp_path, monkeypatch)["result"].kept > 0.97
    assert (tmp_path / "play.mp4").stat().st_size > 10_000


def test_the_reference_lists_every_public_name():
    reference = (ROOT / "docs/api.md").read_text()
    for name in pdjax.__all__:
        assert getattr(pdjax, name) is not None
        assert f"`{name}`" in reference
