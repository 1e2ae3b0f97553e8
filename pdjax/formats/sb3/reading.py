"""Importing a Stable-Baselines3 agent, with today's equivalent of the task it was trained on."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from pdjax.errors import InputError, require_count
from pdjax.formats.checks import check_arrays
from pdjax.formats.sb3 import actor, ownership, vec_normalize
from pdjax.formats.sb3.archive import NOT_AN_AGENT, Agent
from pdjax.formats.sb3.folder import Folder
from pdjax.formats.sb3.sbx import SbxAgent
from pdjax.policy.networks import FeedForward
from pdjax.policy.origin import Origin
from pdjax.policy.policy import Policy
from pdjax.policy.spaces import Discrete
from pdjax.policy.task import TIME_FEATURE, Task
from pdjax.policy.view import MAX_FRAMES, View

_MUJOCO = (
    "Ant|HalfCheetah|Hopper|Humanoid|HumanoidStandup|InvertedDoublePendulum|InvertedPendulum"
    "|Reacher|Swimmer|Walker2d"
)
_SUCCESSORS = {
    rf"({_MUJOCO})-v[23]": r"\1-v4",
    r"(LunarLander|LunarLanderContinuous|BipedalWalker|BipedalWalkerHardcore)-v2": r"\1-v3",
    r"(Pendulum|FrozenLake|CliffWalking)-v0": r"\1-v1",
}
_ANT_FORCE_INPUTS = 84


def read(
    path: Path,
    normalizer: vec_normalize.Choice,
    frame_stack: int | None,
    as_network: actor.AsNetwork,
) -> Policy:
    """`as_network` builds a recurrent agent's network. The graphs behind it import this package."""
    agent, folder = Agent.read(path), Folder.around(path)
    if not agent.weights:
        if "policy" not in agent.data:
            raise InputError(NOT_AN_AGENT)
        agent = SbxAgent.of(agent)
    frames = frame_stack or folder.config.get("frame_stack", 1)
    require_count("frame_stack", frames, most=MAX_FRAMES)
    network, params, head, inputs = actor.convert(agent, frames, as_network)
    statistics = None
    if normalizer is not None and normalizer is not False:
        statistics = vec_normalize.Statistics.read(Path(normalizer).expanduser())
    elif normalizer is None and not isinstance(inputs.space, Discrete):
        statistics = ownership.own_statistics(agent, folder)
    found, file = vec_normalize.pixel_scaling(inputs), None
    if statistics is not None and statistics.moments:
        found, file = statistics.normalizer(inputs), str(statistics.path)
    # Statistics of one frame mean that the stack came after them, and was padded with their zero.
    padding = "mean" if found is not None and found.mean.ndim == 1 else "zeros"
    view = View(None, frames, padding) if frames > 1 else View()
    policy = Policy(params, found, network, head, inputs.space, view=view)
    check_arrays(policy)
    return policy.replace(task=_task(folder, policy), origin=Origin(*agent.last_episodes(), file))


def _task(folder: Folder, policy: Policy) -> Task | None:
    if folder.env_id is None:
        return None
    env_id = folder.env_id
    for retired, successor in _SUCCESSORS.items():
        env_id = re.sub(f"^{retired}$", successor, env_id)
    kwargs = {name: value for name, value in folder.env_kwargs.items() if name != "render_mode"}
    if folder.env_id in ("Ant-v2", "Ant-v3"):
        kwargs = _ant_kwargs(policy, TIME_FEATURE in folder.wrappers) | kwargs
    return Task.of(env_id, kwargs, folder.wrappers)


def _ant_kwargs(policy: Policy, time_feature: bool) -> dict[str, Any]:
    """Some builds of the old Ant gave zero contact forces, and real ones ruin those agents."""
    size = policy.observation_space.size
    forces = slice(size - time_feature - _ANT_FORCE_INPUTS, size - time_feature)
    if policy.normalizer is not None:
        never_varied = np.all(np.asarray(policy.normalizer.scale)[forces] > 1e3)
    elif not isinstance(policy.network, FeedForward):
        never_varied = np.False_
    else:  # Inputs that were always zero leave their weights within torch's initial range.
        weights = np.asarray(policy.params["layer_0"]["kernel"])[forces]
        never_varied = np.all(np.abs(weights) <= size**-0.5 + 1e-6)
    zeroed = {"contact_force_range": (0.0, 0.0)} if never_varied else {}
    return {"use_contact_forces": True, **zeroed}
