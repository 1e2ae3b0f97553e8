import pytest

from pdjax import InputError
from pdjax.user_code import named_object, names_code


@pytest.mark.parametrize("text", ["robot.py:make", "C:\\my robots\\a.py:make", "robot.py", "a.py:"])
def test_references_to_code_are_recognised(text):
    assert names_code(text)


@pytest.mark.parametrize("text", ["brax:ant", "gymnasium:robot:Arm-v0", "a.py/model.pt", "a.pt", 3])
def test_other_names_are_not(text):
    assert not names_code(text)


def test_a_file_runs_once_imports_its_neighbours_and_runs_again_when_edited(tmp_path):
    (tmp_path / "gains_beside_the_robot.py").write_text("KP = 3")
    file = tmp_path / "json.py"
    file.write_text("import json\nfrom gains_beside_the_robot import KP\nx = [json.dumps(KP)]")
    assert named_object(f"{file}:x") == ["3"]
    assert named_object(f"{file}:x") is named_object(f"{file}:x")
    file.write_text("x = 4")
    assert named_object(f"{file}:x") == 4


@pytest.mark.parametrize(
    ("reference", "message"),
    [
        ("absent.py:make", "no file"),
        ("robot.py", "robot.py:name"),
        ("robot.py:mak", "defines no mak. Choose from: make"),
    ],
)
def test_a_wrong_reference_is_explained(tmp_path, reference, message):
    (tmp_path / "robot.py").write_text("make = 1")
    with pytest.raises(InputError, match=message):
        named_object(tmp_path / reference)
