"""Importing SBX agents, against SBX's own answers."""

import numpy as np
import pytest

import pdjax
from support.common import DATA

AGENTS = DATA / "sbx"


@pytest.mark.parametrize(
    ("name", "offers"),
    [
        ("dqn", "q_values"),
        ("ppo", "gaussian"),
        ("sac", "squashed_gaussian"),
        ("td3", "deterministic"),
        ("tqc_normalized", "squashed_gaussian"),
    ],
)
def test_an_agent_acts_as_in_sbx(name, offers):
    policy = pdjax.load(AGENTS / name, normalizer=False if "normalized" in name else None)
    reference = np.load(AGENTS / f"{name}.npz")
    assert policy.offers == offers and len(np.unique(reference["action"])) > 1
    np.testing.assert_allclose(policy.act(reference["obs"]), reference["action"], atol=1e-5)


@pytest.mark.parametrize(
    ("name", "cause"), [("crossq", "SBX agent whose network"), ("tqc_normalized", "VecNormalize")]
)
def test_a_refusal_names_its_cause(name, cause):
    with pytest.raises(pdjax.InputError, match=cause):
        pdjax.load(AGENTS / name)
