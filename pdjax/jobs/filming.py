"""Filming policies side by side, from the same start."""

import contextlib
import itertools
import os
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import imageio_ffmpeg
import jax
import jax.numpy as jnp
import numpy as np
from PIL import Image, ImageDraw

from pdjax.core.rollout import ActiveRows, Actor, evaluated_actor
from pdjax.core.seeds import Stream, stream_key
from pdjax.envs.base import Env, EnvState, Step
from pdjax.envs.disturbances.kinds import KINDS
from pdjax.envs.disturbed import DisturbedEnv, kinds_for
from pdjax.envs.team_env import mean_over_agents
from pdjax.errors import InputError
from pdjax.evaluation.conditions import Conditions
from pdjax.evaluation.episodes import actor_rows, episode_keys
from pdjax.formats.authorship import MARK
from pdjax.formats.files import PathLike, replacing
from pdjax.policy.networks import Memory
from pdjax.policy.policy import Policy
from pdjax.policy.team import Team
from pdjax.reports.stress_result import StressEpisode
from pdjax.runtime.compiler import Compiler

Shot = tuple[np.ndarray, float]  # A picture, and the return so far.
_EVEN_SIDES = "pad=ceil(iw/2)*2:ceil(ih/2)*2"  # H.264 needs them.
_OWN_PALETTE = "split[a][b];[a]palettegen=stats_mode=single[p];[b][p]paletteuse=new=1"
ENCODINGS: dict[str, dict[str, Any]] = {
    ".mp4": {
        "codec": "libx264",
        "output_params": ["-vf", _EVEN_SIDES, "-metadata", f"comment={MARK}"],
    },
    ".gif": {"codec": "gif", "pix_fmt_out": "pal8", "output_params": ["-vf", _OWN_PALETTE]},
}


def film(
    players: Mapping[str, Policy | Team],
    env: Env,
    out: PathLike,
    seed: int,
    steps: int,
    episode: StressEpisode | None = None,
) -> dict[str, float]:
    """What each earned. It needs `offscreen_opengl`."""
    if episode is None:
        key, start, filmed = stream_key(seed, Stream.REPORT), 0, env.for_video()
    else:
        key, start = stream_key(episode.seed, Stream.STRESS), episode.start
        filmed = _as_stressed(env, episode)
    with contextlib.closing(filmed):
        return _film(players, filmed, out, episode_keys(key, jnp.array([start], jnp.int32)), steps)


def _as_stressed(env: Env, episode: StressEpisode) -> Env:
    disturbed = DisturbedEnv(env.for_replay())
    used = [kind for kind, strength in zip(KINDS, episode.condition, strict=True) if strength]
    if len(episode.spread) != len(disturbed.spread) or not set(used) <= set(kinds_for(env)):
        raise InputError(f"That episode is from a stress test on another task than {env}.")
    disturbed.spread = np.array(episode.spread, np.float32)
    return disturbed.under(Conditions((episode.condition,)).given(np.arange(1)))


def _film(
    players: Mapping[str, Policy | Team], env: Env, out: PathLike, starts: jax.Array, steps: int
) -> dict[str, float]:
    episodes = {name: _episode_shots(x, env, starts, steps) for name, x in players.items()}
    if env.width and len(players) > 1:
        env.prepare_comparison()
        episodes = {name: _filmed_ahead(shots) for name, shots in episodes.items()}
    shown: dict[str, Shot] = {}

    def frames() -> Iterator[np.ndarray]:
        while fresh := {name: shot for name, x in episodes.items() if (shot := next(x, None))}:
            shown.update(fresh)  # An episode that has ended stays on its last picture.
            yield np.hstack([_captioned(name, *shot) for name, shot in shown.items()])

    with replacing(out) as scratch:
        _encode(frames(), scratch, env.frames_per_second, Path(out).suffix.lower())
    return {name: earned for name, (_, earned) in shown.items()}


def _episode_shots(
    policy: Policy | Team, env: Env, starts: jax.Array, steps: int
) -> Iterator[Shot]:
    compiler, memory, earned = Compiler(), _actor(env, policy).initial_memory, 0.0
    state = compiler.call(_reset, env, starts)
    yield env.draw(state), earned
    for time in range(steps):
        key = jax.random.fold_in(starts[0], 2**30 + time)
        state, memory, step = compiler.call(_step, env, policy, key, state, memory)
        earned += np.asarray(mean_over_agents(step.reward)).item()
        yield env.draw(state), earned
        if step.done:
            break
    env.release(state)


@jax.jit
def _reset(env: Env, starts: jax.Array) -> EnvState:
    return env.reset(starts)


@jax.jit
def _step(
    env: Env, policy: Policy | Team, key: jax.Array, state: EnvState, memory: Memory
) -> tuple[EnvState, Memory, Step]:
    count = _batch(env)
    obs = jax.tree.map(lambda x: jnp.repeat(x, count, 0), state.obs)
    rows = ActiveRows(jax.lax.optimization_barrier(obs), jnp.arange(count) == 0)
    actions, memory, _ = _actor(env, policy).act(key, rows, memory)
    action = jax.tree.map(lambda x: x[:1], jax.lax.optimization_barrier(actions))
    state, step = env.advance(state, action, jnp.ones(1, bool))
    return state, memory, step


def _actor(env: Env, policy: Policy | Team) -> Actor:
    return evaluated_actor(policy, _batch(env))


def _batch(env: Env) -> int:
    """To play a stress test's episode again, a policy must round as it did in that test's batch."""
    return actor_rows(env) if isinstance(env, DisturbedEnv) else 1


def _filmed_ahead(shots: Iterator[Shot]) -> Iterator[Shot]:
    """A single simulator plays one episode to its end before the next. They wait compressed."""
    kept = [(zlib.compress(x.tobytes(), 1), x.shape, earned) for x, earned in shots]
    return (
        (np.frombuffer(zlib.decompress(data), np.uint8).reshape(shape), earned)
        for data, shape, earned in kept
    )


def _captioned(name: str, picture: np.ndarray, earned: float) -> np.ndarray:
    image = Image.fromarray(picture)
    ImageDraw.Draw(image).text(
        (8, 6), f"{name}  {earned:,.1f}", "white", font_size=20, stroke_width=2, stroke_fill="black"
    )
    return np.asarray(image)


def _encode(frames: Iterator[np.ndarray], path: Path, fps: float, extension: str) -> None:
    first, count = next(frames), 0
    height, width, _ = first.shape
    # Otherwise the writer forks, which can deadlock beside JAX's threads.
    os.environ.setdefault("IMAGEIO_FFMPEG_NO_PREVENT_SIGINT", "1")
    settings = {"fps": fps, "quality": None, "macro_block_size": 1, "ffmpeg_log_level": "error"}
    video = imageio_ffmpeg.write_frames(path, (width, height), **settings, **ENCODINGS[extension])
    with contextlib.closing(video):
        video.send(None)
        for frame in itertools.chain([first], frames):
            video.send(frame.tobytes())
            count += 1
    # The writer does not report a failure after the last frame, such as a full disk.
    with contextlib.suppress(RuntimeError):
        if imageio_ffmpeg.count_frames_and_secs(path)[0] == count:
            return _mark_gif(path) if extension == ".gif" else None
    raise OSError(f"ffmpeg could not write {path.name}; its message is above.")


def _mark_gif(path: Path) -> None:
    """ffmpeg writes no metadata into one, so a comment block goes before its last byte."""
    with path.open("rb+") as file:
        file.seek(-1, os.SEEK_END)
        file.write(b"!\xfe" + bytes([len(MARK)]) + MARK.encode() + b"\0;")
