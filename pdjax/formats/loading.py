"""`load`: find the file that the user means, and hand it to the reader for its format."""

import os
import typing
from pathlib import Path
from typing import Any, Literal

from pdjax.errors import InputError, require_choice
from pdjax.formats import brax_checkpoint, native, sb3
from pdjax.formats.files import PathLike, explaining_failure, read_start
from pdjax.policy.heads import Bounding

_FORMATS = (
    "pdjax reads its own .safetensors files, Stable-Baselines3 .zip files, .onnx files and "
    "brax's checkpoint folders."
)


def load(
    source: PathLike,
    *,
    normalizer: PathLike | Literal[False] | None = None,
    frame_stack: int | None = None,
    bounding: Bounding | None = None,
) -> Any:
    """Read a `Policy`, or a saved `MultiTaskPolicy` or `Team`. No code in the file is run.

    Args:
        source: A pdjax file, a Stable-Baselines3 zip (".zip" may be left out), an ONNX file, a
            folder that holds one of them, `hf://owner/repo`, or a brax checkpoint folder (of
            several steps, the last is read).
        normalizer: For Stable-Baselines3: the VecNormalize file, if it is not beside the zip or
            the agent is in ONNX; or False to say that observations were not normalised. A pdjax
            file holds its own.
        frame_stack: For Stable-Baselines3: how many frames VecFrameStack gave it, if no zoo
            settings say. The policy then takes single frames, and stacks them in its memory.
        bounding: For ONNX that pdjax did not write: its real outputs are actions ("clip"), or
            [-1, 1] stands for the task's bounds, as they are ("scale") or after a tanh ("tanh").
            By default "scale" if the graph ends in a tanh, and otherwise "clip".
    """
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"Expected a policy or its path, not a {type(source).__name__}.")
    if bounding is not None:
        require_choice("bounding", bounding, typing.get_args(Bounding))
    with explaining_failure(source):
        path = locate(source)
        if path.is_dir():
            return brax_checkpoint.read(path)
        start = read_start(path, 64)
        # ONNX starts with its version's tag. A safetensors length can too, but ends in zeros.
        if start.startswith(b"\x08") and any(start[4:8]):
            from pdjax.formats import onnx_import  # Slow to import.

            return onnx_import.read(path, normalizer, bounding)
        if start[8:9] == b"{" and not start.startswith(b"PK\3\4"):
            return native.read(path)
        if start.startswith(b"PK"):
            return sb3.read(path, normalizer, frame_stack)
        raise InputError(f"it is {'not a policy file' if start else 'empty'}. {_FORMATS}")


def locate(source: PathLike) -> Path:
    """The one policy file, or brax checkpoint, that `source` stands for."""
    if str(source).startswith("hf://"):
        from pdjax.formats import hub

        source = hub.download(str(source))
    path = Path(source).expanduser()
    zipped = Path(f"{path}.zip")
    if not path.is_file() and zipped.is_file():
        return zipped
    if not path.is_dir():
        return path
    if checkpoint := brax_checkpoint.find(path):
        return checkpoint
    files = sorted(
        file
        for file in path.iterdir()
        if file.suffix in (".zip", ".safetensors") and file.name != "train_eval_metrics.zip"
    )
    files = files or sorted(path.glob("*.onnx"))  # Beside those, it is only their export.
    if len(files) != 1:
        found = ", ".join(file.name for file in files) or "no policy file"
        raise InputError(f"the folder holds {found}. Name the file that you mean. {_FORMATS}")
    return files[0]
