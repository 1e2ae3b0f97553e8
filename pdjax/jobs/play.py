"""A video of policies side by side, from the same start."""

import itertools
import os
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import imageio_ffmpeg
import jax
import jax.numpy as jnp
import numpy as np
from PIL import Image, ImageDraw

from pdjax.core.rollout import policy_actor
from pdjax.envs.base import Env
from pdjax.envs.team_env import mean_over_agents
from pdjax.errors import require_choice, require_count
from pdjax.formats.files import PathLike, check_writable, replacing
from pdjax.formats.loading import load
from pdjax.jobs.execution.episodes import episode_keys
from pdjax.jobs.execution.seeds import Stream, stream_key
from pdjax.jobs.pairing import PolicyLike, paired
from pdjax.jobs.team_pairing import paired_team
from pdjax.policy.policy import Policy
from pdjax.policy.team import Team

_ENCODINGS = {  # H.264 needs even sides.
    ".mp4": "-vf pad=ceil(iw/2)*2:ceil(ih/2)*2 -c:v libx264 -pix_fmt yuv420p",
    ".gif": "-vf split[a][b];[a]palettegen=stats_mode=single[p];[b][p]paletteuse=new=1",
}


def play(
    policies: PolicyLike | Team | Mapping[str, PolicyLike | Team],
    env: Any = None,
    *,
    out: PathLike,
    seed: int = 0,
    steps: int = 1000,
) -> dict[str, float]:
    """Film one episode of each policy to an .mp4 or .gif, and give what each earned in it.

    `policies` is one policy or team, or maps captions to them. A team earns its agents' mean.
    Filming stops after `steps`.
    """
    require_count("steps", steps)
    extension = check_writable(out).suffix.lower()
    require_choice("video extension", extension, _ENCODINGS)
    captioned = isinstance(policies, Mapping) and not isinstance(policies, Team)
    named: dict[str, Any] = dict(policies) if captioned else {"policy": policies}  # type: ignore[arg-type]
    require_count("The number of policies in a video", len(named), most=8)
    players, env = _cast(list(named.values()), env)
    filmed = env.for_video()
    starts = episode_keys(stream_key(seed, Stream.REPORT), jnp.arange(1))
    reels = {name: _film(p, filmed, starts) for name, p in zip(named, players, strict=True)}
    shown: dict[str, tuple[np.ndarray, float]] = {}

    def frames() -> Iterator[np.ndarray]:
        for _ in range(steps + 1):
            fresh = {name: shot for name, reel in reels.items() if (shot := next(reel, None))}
            if not fresh:
                return
            shown.update(fresh)  # An episode that has ended stays on its last picture.
            yield np.hstack([_captioned(name, *shot) for name, shot in shown.items()])

    try:
        with replacing(out) as scratch:
            _encode(frames(), scratch, filmed.frames_per_second, _ENCODINGS[extension])
    finally:
        filmed.close()
    return {name: earned for name, (_, earned) in shown.items()}


def _cast(sources: list[Any], env: Any) -> tuple[Sequence[Policy | Team], Env]:
    loaded = [load(x) if isinstance(x, str | os.PathLike) else x for x in sources]
    if not isinstance(loaded[0], Mapping):
        return paired(loaded, env)
    pairs = [paired_team(team, env) for team in loaded]
    return [team for team, _ in pairs], pairs[0][1]


def _film(policy: Policy | Team, env: Env, starts: jax.Array) -> Iterator[tuple[np.ndarray, float]]:
    """Each picture of one episode, with the return so far."""
    act, memory = policy_actor(policy, 1)
    state, earned = jax.jit(env.reset)(starts), 0.0
    act, advance = jax.jit(act), jax.jit(env.advance)
    yield env.draw(state), earned
    for time in itertools.count():
        action, memory, _ = act(jax.random.fold_in(starts[0], 2**30 + time), state.obs, memory)
        state, step = advance(state, action, np.ones(1, bool))
        earned += np.asarray(mean_over_agents(step.reward)).item()
        yield env.draw(state), earned
        if step.done:
            return


def _captioned(name: str, picture: np.ndarray, earned: float) -> np.ndarray:
    image = Image.fromarray(picture)
    ImageDraw.Draw(image).text(
        (8, 6), f"{name}  {earned:,.1f}", "white", font_size=20, stroke_width=2, stroke_fill="black"
    )
    return np.asarray(image)


def _encode(frames: Iterator[np.ndarray], path: Path, fps: float, encoding: str) -> None:
    first = next(frames)
    height, width, _ = first.shape
    source = f"-loglevel error -f rawvideo -pix_fmt rgb24 -s {width}x{height} -r {fps} -i -"
    command = [imageio_ffmpeg.get_ffmpeg_exe(), *source.split(), *encoding.split(), f"file:{path}"]
    with subprocess.Popen(command, stdin=subprocess.PIPE) as encoder:
        assert encoder.stdin is not None
        encoder.stdin.writelines(frame.tobytes() for frame in itertools.chain([first], frames))
    if encoder.returncode:
        raise OSError(f"ffmpeg could not write {path.name}; its message is above.")
