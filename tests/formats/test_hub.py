"""What is fetched for an hf:// address."""

import shutil

import numpy as np
import pytest

import pdjax
from support.common import DATA
from support.hub import serve_as_hub


@pytest.fixture
def publish(tmp_path, monkeypatch):
    def publish(files):
        for name, source in files.items():
            (tmp_path / "repo" / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(DATA / source, tmp_path / "repo" / name)
        serve_as_hub(monkeypatch, tmp_path / "repo", tmp_path / "cache")

    return publish


@pytest.mark.parametrize("file", ["", "/run", "/run/", "/run/agent", "/run/agent.ZIP"])
def test_an_agent_comes_with_its_statistics_in_any_letter_case(file, publish):
    own = "sb3/ppo_normalized"
    publish(
        {"run/agent.ZIP": f"{own}/model.zip", "run/VecNormalize.pkl": f"{own}/vecnormalize.pkl"}
    )
    origin = pdjax.load(f"hf://owner/repo{file}").origin
    assert origin.normalizer_file == "hf://owner/repo/run/VecNormalize.pkl"


@pytest.mark.parametrize("file", ["", "/policy.onnx"])
def test_a_graph_comes_with_the_weights_that_lie_beside_it(file, publish):
    publish({"policy.onnx": "onnx/rsl_rl.onnx", "rsl_rl.onnx.data": "onnx/rsl_rl.onnx.data"})
    policy, local = map(pdjax.load, (f"hf://owner/repo{file}", DATA / "onnx/rsl_rl.onnx"))
    obs = np.ones(local.observation_space.shape)
    np.testing.assert_array_equal(policy.act(obs), local.act(obs))
