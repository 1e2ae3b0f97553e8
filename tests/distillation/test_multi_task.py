import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pdjax
from pdjax.cli import main
from pdjax.policy.spaces import Discrete
from support.common import DATA, QUICK
from support.probes import Noise

ENVS = {
    "reach/é": Noise(reward=lambda obs, action: -jnp.square(action - 3 * obs[:2]).sum()),
    "pick": Noise(Discrete(4), lambda obs, action: obs[1 + action], size=5),
}
TEACHERS = {
    "reach/é": pdjax.from_function(lambda obs: 3 * obs[:2], ENVS["reach/é"]),
    "pick": pdjax.from_function(lambda obs: obs[1:], ENVS["pick"], offers="q_values"),
}


@pytest.mark.parametrize("task_heads", [True, False])
def test_one_student_serves_tasks_of_different_sizes_and_survives_a_file(task_heads, tmp_path):
    result = pdjax.distill(TEACHERS, ENVS, task_heads=task_heads, **QUICK | {"hidden": (24,)})
    assert result.kept.keys() == ENVS.keys() and min(result.kept.values()) > 0.95
    assert result.policy.num_params == 6 * 24 + 2 * 24 + 25 * (6 if task_heads else 4)
    assert json.loads(json.dumps(result.to_dict()))["tasks"]["pick"]["kept"] == result.kept["pick"]
    assert len(result.plot().axes[0].get_yticks()) == 2
    pdjax.save(result.policy, tmp_path / "both.safetensors")
    loaded = pdjax.load(tmp_path / "both.safetensors")
    jax.tree.map(np.testing.assert_array_equal, loaded, result.policy)
    assert loaded.for_task("pick").act([0, -1, 0, 2, 0]) == 2
    np.testing.assert_allclose(loaded.for_task("reach/é").act([1, -1, 0]), [3, -3], atol=0.5)


def test_a_version_1_file_opens_and_needs_a_task_to_be_chosen(tmp_path, capsys):
    path = DATA / "multi_task_version_1.safetensors"
    student = pdjax.load(path)
    assert student.for_task("pick").act([0, -1, 0, 2, 0]) == 2
    for refused in (lambda: student.act([0]), lambda: pdjax.evaluate(path)):
        with pytest.raises(pdjax.InputError, match="for_task"):
            refused()
    with pytest.raises(pdjax.InputError, match="pick, reach"):
        student.for_task("push")
    assert main(["export", str(path), str(tmp_path / "pick.onnx"), "--task", "pick"]) == 0
    assert pdjax.load(tmp_path / "pick.onnx").act([0, -1, 0, 2, 0]) == 2


def test_a_tasks_loss_gives_no_gradient_to_another_tasks_head():
    student = pdjax.load(DATA / "multi_task_version_1.safetensors")

    def loss(weights):
        return student.with_weights(weights).for_task("pick").forward(jnp.ones(5))[0].location.sum()

    shared, own = jax.jit(jax.grad(loss))(student.weights)
    assert not any(x.any() for x in jax.tree.leaves(own["reach/é"]))
    assert all(x.any() for x in jax.tree.leaves((shared, own["pick"])))


@pytest.mark.parametrize(
    ("envs", "options", "message"),
    [
        ({"pick": ENVS["pick"], "push": ENVS["pick"]}, {}, "named reach/é, pick.*for pick, push"),
        (ENVS["pick"], {}, "dict of environments"),
        (ENVS, {"method": "bpd"}, "supervised method"),
        (ENVS, {"hidden": ()}, "hidden layers"),
        (ENVS, {"memory": "gru"}, "cannot have memory"),
    ],
)
def test_tasks_that_do_not_pair_up_are_refused(envs, options, message):
    with pytest.raises(pdjax.InputError, match=message):
        pdjax.distill(TEACHERS, envs, **options)


def test_the_command_distils_several_tasks(tmp_path, capfd):
    out, teachers = str(tmp_path / "student"), ["--teacher", "demo", "demo"]
    small = ["--hidden", "8", "--max-samples", "2048", "--options", '{"optimizer": "adam"}']
    assert main(["distill", *teachers, "--tasks", "a", "b", "--out", out, *small]) == 0
    assert pdjax.load(out).tasks == ("a", "b")
    assert main(["distill", *teachers, "--tasks", "a"]) == 2
    assert "a different name for each of 2 teachers" in capfd.readouterr().err
