"""Arrays under other programs' names and in their shapes, against the same steps in rows."""

import jax
import numpy as np
import pytest

import pdjax
from pdjax.policy.spaces import Box, Discrete

LENGTHS = [12, 5, 12, 9, 12, 12]  # The limit is 12.
ENDS = np.cumsum(LENGTHS) - 1


def steps():
    rng, count = np.random.default_rng(0), sum(LENGTHS)
    walks = [rng.normal(0, 5, 3) + rng.normal(0, 0.1, (n, 3)).cumsum(0) for n in LENGTHS]
    terminations, truncations = np.zeros((2, count), bool)
    terminations[ENDS], truncations[ENDS] = np.less(LENGTHS, 12), np.equal(LENGTHS, 12)
    return {
        "observations": np.vstack(walks),
        "actions": rng.normal(size=(count, 2)),
        "rewards": rng.normal(size=count),
        "terminations": terminations,
        "truncations": truncations,
    }


STEPS = steps()
DONES = STEPS["terminations"] | STEPS["truncations"]
SHORT_NAMES = {"obs": STEPS["observations"], "acts": STEPS["actions"], "rews": STEPS["rewards"]}


def loaded(tmp_path, **arrays):
    np.savez(tmp_path / "a.npz", **arrays)
    return pdjax.load_dataset(tmp_path / "a.npz")


def assert_is_the_steps(dataset):
    jax.tree.map(np.testing.assert_array_equal, dataset, pdjax.Dataset(**STEPS))


def padded(rows, **how):
    episodes = np.split(rows, ENDS[:-1] + 1)
    return np.stack(
        [np.pad(x, [(0, 12 - len(x))] + [(0, 0)] * (x.ndim - 1), **how) for x in episodes]
    )


@pytest.mark.parametrize(
    "flags",
    [
        {"dones": DONES},
        {"done": DONES.astype("f4")[:, None]},
        {"dones": DONES, "timeouts": STEPS["truncations"]},
        {"dones": DONES, "terminals": STEPS["terminations"]},
        {"terminated": STEPS["terminations"], "truncated": STEPS["truncations"]},
    ],
)
def test_dones_are_told_apart_into_terminations_and_time_limits(flags, tmp_path):
    assert_is_the_steps(loaded(tmp_path, **SHORT_NAMES, **flags))


def test_starts_end_every_episode_but_the_last(tmp_path):
    data = loaded(tmp_path, **SHORT_NAMES, episode_starts=np.roll(DONES, 1))
    assert data.episodes()[1].tolist() == LENGTHS[:-1]


def test_a_longest_episode_that_stands_alone_was_not_cut():
    data = pdjax.Dataset(np.zeros(9), np.zeros(9), dones=np.isin(np.arange(9), [1, 4, 8]))
    assert data.terminations.sum() == 3 and not data.truncations.any()


@pytest.mark.parametrize("padding", ["zeros", "nan", "repeated"])
def test_padded_episodes_are_laid_end_to_end(padding, tmp_path):
    how = {"zeros": {}, "nan": {"constant_values": np.nan}, "repeated": {"mode": "edge"}}[padding]
    arrays = {name: padded(rows, **how) for name, rows in SHORT_NAMES.items()}
    dones = padded(DONES, **how if padding == "repeated" else {})
    assert_is_the_steps(loaded(tmp_path, **arrays, dones=dones))


def test_episodes_may_hold_their_final_observation_and_no_flags():
    obs = np.arange(24.0).reshape(2, 4, 3)
    data = pdjax.Dataset({"a": obs}, np.ones((2, 3), int), np.ones((2, 3)))
    np.testing.assert_array_equal(data.next_observations["a"], data.observations["a"] + 3)
    assert (data.action_space, data.episodes()[0].tolist()) == (Discrete(2), [3, 3])


@pytest.mark.parametrize("time_major", [False, True])
def test_each_environments_steps_stay_in_order(time_major):
    def in_environments(rows):
        pair = np.stack([rows, np.roll(rows, -17, axis=0)])
        return pair.swapaxes(0, 1) if time_major else pair

    arrays = {name: in_environments(rows) for name, rows in STEPS.items()}
    data = pdjax.Dataset(**arrays)
    assert data.episodes()[1].tolist() == LENGTHS + LENGTHS[2:] + LENGTHS[:2]


@pytest.mark.parametrize(
    ("observations", "actions", "count", "space"),
    [
        ((90, 20, 3), np.ones((90, 20, 2)), 1800, Box((2,))),
        ((90, 20, 3), np.ones((90, 20)), 1800, Box(())),
        ((900, 20, 3), np.ones((900, 20), int), 18000, Discrete(2)),
        ((900, 17, 3), np.ones((900, 17)), 900, Box((17,))),
        ((90, 2, 3), np.ones((90, 2)), 90, Box((2,))),
        ((90, 20), np.ones((90, 20)), 90, Box((20,))),
    ],
)
def test_without_rewards_the_shapes_tell_episodes_from_steps(observations, actions, count, space):
    data = pdjax.Dataset(np.ones(observations), actions)
    assert (len(data), data.action_space) == (count, space)


def test_a_stated_space_settles_what_shapes_cannot():
    obs, actions = np.ones((90, 4, 3)), np.ones((90, 4, 2))
    assert len(pdjax.Dataset(obs, actions, action_space=Box((4, 2)))) == 90
    assert len(pdjax.Dataset(obs, actions[..., 0], action_space=Box((1,)))) == 360
