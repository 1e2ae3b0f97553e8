"""A video of policies side by side, from the same start."""

import itertools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import imageio_ffmpeg
import jax
import jax.numpy as jnp
import numpy as np
from PIL import Image, ImageDraw

from pdjax.envs.base import Env
from pdjax.errors import InputError, require_choice, require_count
from pdjax.formats.files import PathLike, check_writable, replacing
from pdjax.jobs.episodes import episode_keys
from pdjax.jobs.pairing import PolicyLike, as_policies, env_for
from pdjax.jobs.seeds import Stream, stream_key
from pdjax.policy.policy import Policy

_ENCODINGS: dict[str, dict[str, Any]] = {
    ".mp4": {"codec": "libx264"},
    ".gif": {"codec": "gif", "pix_fmt_out": "rgb8", "quality": None},
}


def play(
    policies: PolicyLike | Mapping[str, PolicyLike],
    env: Any = None,
    *,
    out: PathLike,
    seed: int = 0,
    steps: int = 1000,
) -> dict[str, float]:
    """Film one episode of each policy to an .mp4 or .gif, and give what each earned in it.

    `policies` is one policy, or maps captions to policies. Filming stops after `steps`.
    """
    require_count("steps", steps)
    extension = check_writable(out).suffix.lower()
    require_choice("video extension", extension, _ENCODINGS)
    named = dict(policies) if isinstance(policies, Mapping) else {"policy": policies}
    players = as_policies(list(named.values()))
    filmed = env_for(players, env).for_video()
    if len(players) > 8:
        raise InputError(f"A video holds at most 8 policies, not {len(players)}.")
    starts = episode_keys(stream_key(seed, Stream.REPORT), jnp.arange(1))
    reels = [_film(policy, filmed, starts) for policy in players]
    shown = [next(reel) for reel in reels]

    def frames() -> Iterator[np.ndarray]:
        for step in range(steps + 1):
            panels = [_captioned(name, *shot) for name, shot in zip(named, shown, strict=True)]
            yield np.concatenate(panels, axis=1)
            following = [next(reel, None) for reel in reels] if step < steps else []
            if not any(following):
                return
            shown[:] = [new or old for new, old in zip(following, shown, strict=True)]

    with replacing(out) as scratch:
        _encode(frames(), scratch, filmed.frames_per_second, _ENCODINGS[extension])
    return {name: earned for name, (_, earned) in zip(named, shown, strict=True)}


def _film(policy: Policy, env: Env, starts: jax.Array) -> Iterator[tuple[np.ndarray, float]]:
    """Each picture of one episode, with the return so far."""
    state, memory, earned = jax.jit(env.reset)(starts), policy.initial_memory((1,)), 0.0
    advance = jax.jit(env.advance)
    yield env.draw(state), earned
    while True:
        action, memory = policy.step(state.obs, memory)
        state, step = advance(state, action, np.ones(1, bool))
        earned += np.asarray(step.reward).item()
        yield env.draw(state), earned
        if step.done:
            return


def _captioned(name: str, picture: np.ndarray, earned: float) -> np.ndarray:
    image = Image.fromarray(picture)
    ImageDraw.Draw(image).text(
        (8, 6), f"{name}  {earned:,.1f}", "white", font_size=20, stroke_width=2, stroke_fill="black"
    )
    return np.asarray(image)


def _encode(frames: Iterator[np.ndarray], path: Path, fps: float, encoding: dict[str, Any]) -> None:
    first = next(frames)
    size = first.shape[1], first.shape[0]
    writer = imageio_ffmpeg.write_frames(
        str(path), size, fps=fps, macro_block_size=2, ffmpeg_log_level="error", **encoding
    )
    writer.send(None)
    try:
        for frame in itertools.chain([first], frames):
            writer.send(frame.tobytes())
    finally:
        writer.close()
