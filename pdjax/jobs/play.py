"""`play`: a video of policies or teams."""

import contextlib
import os
from collections.abc import Mapping, Sequence
from typing import Any

from pdjax.envs.base import Env
from pdjax.envs.mujoco_drawing import offscreen_opengl
from pdjax.errors import InputError, require_choice, require_count
from pdjax.formats.files import PathLike, check_replaceable
from pdjax.formats.loading import load
from pdjax.jobs.filming import ENCODINGS, film
from pdjax.jobs.multi_agent.pairing import paired_team
from pdjax.jobs.pairing import PolicyLike, paired
from pdjax.policy.policy import Policy
from pdjax.policy.team import Team
from pdjax.reports.stress_result import StressEpisode
from pdjax.user_code import names_code


def play(
    policies: PolicyLike | Team | Mapping[str, PolicyLike | Team],
    env: Any = None,
    *,
    out: PathLike,
    seed: int = 0,
    steps: int = 1000,
    episode: StressEpisode | None = None,
) -> dict[str, float]:
    """Film one episode of each policy to an .mp4 or .gif, and give what each earned in it.

    `policies` is one policy or team, or maps captions to them. A team earns its agents' mean.
    Filming stops after `steps`. `episode` is the `worst` of a stress test, to be played again.
    """
    if not isinstance(episode, StressEpisode | None):
        raise InputError(f"episode must be the worst of pdjax.stress(...), not {episode!r:.60}.")
    require_count("steps", steps)
    require_choice("video extension", check_replaceable(out).suffix.lower(), ENCODINGS)
    captioned = isinstance(policies, Mapping) and not isinstance(policies, Team)
    named: dict[str, Any] = dict(policies) if captioned else {"policy": policies}  # type: ignore[arg-type]
    require_count("The number of policies in a video", len(named), most=8)
    with offscreen_opengl():
        players, env = _players(list(named.values()), env)
        with contextlib.closing(env):
            return film(dict(zip(named, players, strict=True)), env, out, seed, steps, episode)


def _players(sources: list[Any], env: Any) -> tuple[Sequence[Policy | Team], Env]:
    loaded = [
        load(x) if isinstance(x, str | os.PathLike) and not names_code(x) else x for x in sources
    ]
    if not isinstance(loaded[0], Mapping):
        return paired(loaded, env)
    pairs = [paired_team(team, env) for team in loaded]
    return [team for team, _ in pairs], pairs[0][1]
