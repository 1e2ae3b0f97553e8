"""Checking a command's output files before it starts, and writing them after."""

import contextlib
import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pdjax
from pdjax.errors import InputError, option
from pdjax.runtime.interrupts import uninterrupted

Output = tuple[str, dict[str, Any]]  # For people, and for scripts.


def check_targets(outputs: Sequence[Path | None], inputs: Sequence[str]) -> None:
    """Refuse outputs that cannot be written, or that would overwrite an input."""
    from pdjax.formats.files import check_replaceable, check_writable

    targets = [check_writable(path) for path in outputs if path is not None]
    for source in inputs:
        if Path(source).expanduser().resolve() in targets or _located(source) in targets:
            raise InputError(f"The output would overwrite the input {source}. Choose another name.")
    for path in filter(None, outputs):
        check_replaceable(path)


def check_apart(outputs: Mapping[str, Path | None]) -> None:
    """Refuse flags that lead to one place, or to a file that another keeps in its folder."""
    places = {name: path.expanduser().resolve() for name, path in outputs.items() if path}
    if "log" in places and places["log"].suffix.lower() != ".jsonl":
        if places["log"] == places.get("checkpoint"):  # Their files have other names.
            del places["checkpoint"]
        places["log folder"], places["log"] = places["log"], places["log"] / "log.jsonl"
    for (first, one), (second, other) in itertools.combinations(places.items(), 2):
        if one == other:
            flags = " and ".join(option(name.split()[0]) for name in (first, second))
            raise InputError(f"{flags} have the same name. Give each its own.")


def _located(source: str) -> Path | None:
    """The policy file behind a folder, or behind a name without its extension."""
    from pdjax.formats.loading import locate

    with contextlib.suppress(InputError):  # Loading it will say what is wrong.
        return None if source.startswith("hf://") else locate(source).resolve()
    return None


def check_outputs(out: Path | None, plot: Path | None, inputs: Sequence[str]) -> None:
    if plot is not None:
        from pdjax.reports.plots import check_plot_path

        check_plot_path(plot)
    if out is not None and out.suffix.lower() in (".zip", ".onnx", ".c", ".pkl"):
        raise InputError(f"--out writes safetensors, not {out.suffix}. End it in .safetensors.")
    check_targets([out, plot], inputs)


def writes() -> bool:
    from pdjax.runtime.devices import is_writer

    return is_writer()


def spare_name(path: Path) -> Path:
    """For unfinished work, which must not replace a file that is there."""
    spares = (path.with_stem(f"{path.stem}.interrupted{n or ''}") for n in itertools.count())
    return next(x for x in itertools.chain([path], spares) if not x.expanduser().exists())


def written(result: Any, trained: Any, out: Path | None, plot: Path | None) -> Output:
    text, data = str(result), result.to_dict()
    if out is not None and writes():
        with uninterrupted():
            pdjax.save(trained, out)
        data |= {"out": str(out), "file_bytes": out.expanduser().stat().st_size}
        text += f"\nsaved    {out}, {data['file_bytes']:,} bytes"
    if plot is not None and writes():
        result.plot(plot)
    return text, data
