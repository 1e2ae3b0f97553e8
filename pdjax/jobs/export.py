"""`export`: write a policy as ONNX or C, once that is known to act as the policy does."""

import contextlib
import dataclasses
import math
import os
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pdjax.errors import InputError, option, require_choice, require_flag
from pdjax.formats.export import c_writer, runtimes
from pdjax.formats.export.c_text import identifier
from pdjax.formats.export.int8 import Grid
from pdjax.formats.export.int8_rounding import quantize
from pdjax.formats.export.layout import memory_size, pack, seen_places
from pdjax.formats.export.lowering import lower, require_exportable
from pdjax.formats.files import PathLike, check_replaceable, check_writable, replacing
from pdjax.formats.loading import locate
from pdjax.jobs import export_check
from pdjax.jobs.evaluate import check_comparison_episodes, measure_kept
from pdjax.jobs.export_tuning import recover
from pdjax.jobs.pairing import PolicyLike, as_policies, paired
from pdjax.policy.networks import FeedForward
from pdjax.policy.policy import Policy
from pdjax.reports.export_result import ExportResult
from pdjax.runtime.context import Runtime
from pdjax.runtime.progress import Progress


class _Built(NamedTuple):
    files: dict[Path, bytes]
    weight_bytes: int
    runner: str | None = None
    answers: np.ndarray | None = None
    precision: float = export_check.FLOAT_PRECISION  # Of its arithmetic.


def export(
    policy: PolicyLike,
    out: PathLike,
    *,
    int8: bool = False,
    inputs: str = "whole",
    env: Any = None,
    seed: int = 0,
    episodes: int = 100,
    progress: bool = True,
) -> ExportResult:
    """Write a policy's deterministic action as ONNX or C. A failure leaves files as they were.

    Args:
        policy: A policy with a built-in or an imported network, or its path.
        out: Ends in ".onnx", or in ".c" to write that and its header.
        int8: Store the weights as int8, with a scale for each channel.
        inputs: "whole" takes the whole observation; "student" only what the policy reads of it;
            "stacked" its history of that as one vector, which the caller then keeps.
        env: Anything that `make_env` takes. The export is then checked on its observations, and
            an int8 policy's return is measured, after fine-tuning if rounding cost over a point.
        seed: Decides the observations, any fine-tuning and all episodes.
        episodes: How many fresh episodes the reported returns come from.
        progress: Whether to show progress on standard error while episodes are played.
    """
    runtime = Runtime()
    require_flag("int8", int8)
    require_choice("inputs", inputs, ("whole", "student", "stacked"))
    check_comparison_episodes(episodes)
    paths = output_paths(out)
    targets = [check_writable(path) for path in paths]
    (original,) = as_policies([policy])
    if isinstance(policy, str | os.PathLike) and locate(policy).resolve() in targets:
        raise InputError(f"The output would overwrite the input {policy}. Choose another name.")
    require_exportable(original, int8)
    for path in paths:
        check_replaceable(path)

    comparison, notes = None, []
    with contextlib.ExitStack() as stack:
        if env is not None:
            (original,), env = paired(original, env)
            stack.enter_context(contextlib.closing(env))
        given = export_check.observations(original, env, seed, runtime.compiler)
        realistic = env is not None or not (original.normalizer is None or original.has_memory)
        exported, grid = (
            quantize(original, given.obs, realistic, given.memory) if int8 else (original, {})
        )
        if int8 and env is not None:
            shown = stack.enter_context(Progress(progress))
            note = None
            if isinstance(original.network, FeedForward):
                exported, note = recover(exported, grid, original, env, seed, runtime, shown)
            players = exported, original
            shown.show("measuring")
            comparison = measure_kept(runtime, env.exact, players, episodes, seed)
            notes += [*filter(None, [note]), *comparison.notes]
        elif int8:
            notes.append(
                f"The int8 policy's return was not measured. For that, give {option('env')}."
            )

    written, obs = exported, pack(original.observation_space, given.obs)
    if inputs == "student":
        whole_view = dataclasses.replace(original.view, selection=None)
        written = exported.replace(observation_space=original.seen_space, view=whole_view)
        obs = np.ascontiguousarray(obs[:, seen_places(original)])
    memory = np.asarray(given.memory, np.float32).reshape(len(obs), memory_size(original))
    if inputs == "stacked":
        written = exported.with_stacked_input()
        frames, _, own = original.frames(original.observation_space.flatten(given.obs), memory)
        obs, memory = np.asarray(original.view.laid_out(frames)), np.asarray(own)
    built = _build(written, grid, paths[0], obs, memory)
    errors = None
    if built.answers is None:
        notes.append(
            f"The C was not checked, because {runtimes.compiler()!r} cannot build a program that "
            "runs here. Install a C compiler for this machine, or name one in CC."
        )
    elif export_check.agrees(exported, given, built.answers, built.precision):
        errors = export_check.errors(original, given, built.answers)
    else:
        raise InputError(
            f"With {built.runner}, the export's actions differ from the policy's by up to "
            f"{export_check.errors(exported, given, built.answers).largest:.3g}, which is more "
            "than rounding, so nothing was written. Check that the policy's actions are finite."
        )
    with contextlib.ExitStack() as stack:  # No file is replaced until all are written.
        for path, content in built.files.items():
            stack.enter_context(replacing(path)).write_bytes(content)
    return ExportResult(
        policy=exported,
        files=tuple(paths),
        int8=int8,
        file_bytes=sum(map(len, built.files.values())),
        weight_bytes=built.weight_bytes,
        checked_with=built.runner,
        observations=len(obs),
        max_action_error=errors.largest if errors else None,
        share_differing=errors.share_differing if errors else None,
        comparison=comparison,
        notes=tuple(notes),
    )


def output_paths(out: PathLike) -> list[Path]:
    """The files that an export to `out` writes."""
    path = Path(out).expanduser() if isinstance(out, str | os.PathLike) else Path()
    if path.suffix.lower() not in (".onnx", ".c"):
        raise InputError(f"Cannot export to {out}: end the name in .onnx or .c.")
    return [path, c_writer.header_path(path)] if path.suffix.lower() == ".c" else [path]


def _build(policy: Policy, grid: Grid, path: Path, obs: np.ndarray, memory: np.ndarray) -> _Built:
    """The files' contents, and their answers if they can be run here."""
    steps = lower(policy, grid)
    if path.suffix.lower() == ".onnx":
        from pdjax.formats.export import onnx_writer

        model, weight_bytes = onnx_writer.write(policy, steps)
        return _Built(
            {path: model}, weight_bytes, "onnxruntime", runtimes.run_onnx(model, obs, memory)
        )
    files, weight_bytes = c_writer.write(policy, steps, path)
    outputs = math.prod(policy.action_space.shape)
    try:
        answers = runtimes.run_c(files, identifier(path.stem), obs, memory, outputs)
    except runtimes.NoCompiler:
        return _Built(files, weight_bytes)
    precision = export_check.INT16_PRECISION if grid else export_check.FLOAT_PRECISION
    return _Built(files, weight_bytes, runtimes.compiler(), answers, precision)
