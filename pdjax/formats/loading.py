"""`load`: find the file that the user means, and hand it to the reader for its format."""

import dataclasses
import os
import typing
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from pdjax.errors import InputError, require_choice
from pdjax.formats import brax, zipped_folders
from pdjax.formats.files import (
    PathLike,
    explaining_failure,
    files_in,
    read_start,
    with_optional_suffix,
)
from pdjax.formats.graph.wiring import Wiring
from pdjax.formats.native import reading as native_reading
from pdjax.formats.sb3 import reading as sb3_reading
from pdjax.formats.sb3.archive import is_unpacked
from pdjax.formats.torchscript import reading as script_reading
from pdjax.policy.heads import Bounding

_HUB = "hf://"
_ZIP = b"PK\3\4"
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
    action_output: str | int | None = None,
    state: Mapping[str, str | int] | None = None,
    start_flag: str | None = None,
    input_shapes: Mapping[str, Sequence[int]] | None = None,
) -> Any:
    """Read a `Policy`, or a saved `MultiTaskPolicy` or `Team`. No code in the file is run.

    Args:
        source: A pdjax file, a Stable-Baselines3 zip (".zip" may be left out), an ONNX file, a
            folder that holds one of them or a zip of that folder, `hf://owner/repo`, or a brax
            checkpoint folder (of several steps, the last is read).
        normalizer: For Stable-Baselines3: the VecNormalize file, if it is not beside the zip or
            the agent is in ONNX; or False to say that observations were not normalised. A pdjax
            file holds its own.
        frame_stack: For Stable-Baselines3: how many frames VecFrameStack gave it, if no zoo
            settings say. The policy then takes single frames, and stacks them in its memory.
        bounding: For ONNX that pdjax did not write: its real outputs are actions ("clip"), or
            [-1, 1] stands for the task's bounds, as they are ("scale") or after a tanh ("tanh").
            By default the graph decides, or else which of them earns most on the task.
        action_output: For ONNX and TorchScript, like the next three, where the graph does not
            show it: the name or the position of the output that is the action.
        state: For each input that is memory, the output that is its next value.
        start_flag: The input that is true at the first step of an episode.
        input_shapes: The shapes of inputs, by name and without the batch axis.
    """
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"Expected a policy or its path, not a {type(source).__name__}.")
    if bounding is not None:
        require_choice("bounding", bounding, typing.get_args(Bounding))
    wiring = Wiring(action_output, state, start_flag, input_shapes)
    with explaining_failure(source):
        if not str(source).startswith(_HUB):
            return _read_any(locate(source), normalizer, frame_stack, bounding, wiring)
        from pdjax.formats import hub  # Slow to import.

        folder, file = hub.download(str(source))
        policy = _read_any(locate(folder / file), normalizer, frame_stack, bounding, wiring)
        return _renamed(policy, folder, str(source).rstrip("/").removesuffix(file).rstrip("/"))


def _read_any(path: Path, *options: Any) -> Any:
    if path.is_file() and read_start(path, 64).startswith(_ZIP) and zipped_folders.is_one(path):
        with zipped_folders.unpacked(path) as folder:
            return _renamed(_read(_policy_in(folder), *options), folder, path)
    return _read(path, *options)


def _renamed(policy: Any, folder: Path, name: object) -> Any:
    """With its files named as the user knows them, and not by a scratch or cache `folder`."""
    origin = getattr(policy, "origin", None)
    if origin is None or origin.normalizer_file is None:
        return policy
    file = origin.normalizer_file.replace(str(folder), str(name))
    return policy.replace(origin=dataclasses.replace(origin, normalizer_file=file))


def _read(
    path: Path,
    normalizer: PathLike | Literal[False] | None,
    frame_stack: int | None,
    bounding: Bounding | None,
    wiring: Wiring,
) -> Any:
    if is_unpacked(path):
        return sb3_reading.read(path, normalizer, frame_stack)
    if path.is_dir():
        return brax.read(path)
    start = read_start(path, 64)
    # ONNX starts with its version's tag. A safetensors length can too, but ends in zeros.
    if start.startswith(b"\x08") and any(start[4:8]):
        from pdjax.formats.onnx import reading as onnx_reading  # Slow to import.

        return onnx_reading.read(path, normalizer, bounding, wiring)
    if start.startswith(_ZIP):
        if script_reading.is_one(path):
            return script_reading.read(path, normalizer, bounding, wiring)
        _refuse_other_zips(path)
        return sb3_reading.read(path, normalizer, frame_stack)
    if start[8:9] == b"{":
        return native_reading.read(path)
    raise InputError(f"it is {'not a policy file' if start else 'empty'}. {_FORMATS}")


def _refuse_other_zips(path: Path) -> None:
    with zipfile.ZipFile(path) as opened:
        names = [name.rpartition("/")[2] for name in opened.namelist()]
    if "data" not in names and "data.pkl" in names:
        raise InputError(f"torch wrote it. Export the policy with torch.onnx.export. {_FORMATS}")
    if names and all(name.endswith(".npy") for name in names):
        raise InputError(f"it holds NumPy's arrays, as a dataset does, and no policy. {_FORMATS}")


def locate(source: PathLike) -> Path:
    """The one policy file, unpacked agent or brax checkpoint that `source` stands for."""
    if str(source).startswith(_HUB):
        from pdjax.formats import hub

        source = Path(*hub.download(str(source)))
    path = with_optional_suffix(Path(source).expanduser(), ".zip")
    return _policy_in(path) if path.is_dir() else path


def _policy_in(folder: Path) -> Path:
    if checkpoint := brax.find(folder):
        return checkpoint
    files = [x for x in files_in(folder, ".zip", ".safetensors") if x.stem != "train_eval_metrics"]
    if not files and is_unpacked(folder):
        return folder
    files = files or files_in(folder, ".onnx")  # Beside those, it is only their export.
    if len(files) == 1:
        return files[0]
    inner = [x for x in folder.iterdir() if x.is_dir() and not x.name.startswith((".", "__MACOSX"))]
    inner = [x for x in inner if is_unpacked(x)] or inner
    if not files and len(inner) == 1 and not inner[0].is_symlink():  # As unpacking leaves it.
        return _policy_in(inner[0])
    found = ", ".join(file.name for file in files) or "no policy file"
    raise InputError(f"the folder holds {found}. Name the file that you mean. {_FORMATS}")
