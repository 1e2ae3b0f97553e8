"""`load`: find the file that the user means, and hand it to the reader for its format."""

import contextlib
import dataclasses
import os
import typing
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from pdjax.errors import InputError, for_interface, require_choice
from pdjax.formats import activations, brax, zipped_folders
from pdjax.formats.checkpoints import folders as runs, reading as checkpoint_reading
from pdjax.formats.checkpoints.network import as_network
from pdjax.formats.files import (
    PathLike,
    explaining_failure,
    files_in,
    read_start,
    with_optional_suffix,
)
from pdjax.formats.graph.wiring import Wiring
from pdjax.formats.history import History, Layout, Padding, from_single_frames
from pdjax.formats.native import reading as native_reading
from pdjax.formats.sb3 import reading as sb3_reading
from pdjax.formats.sb3.archive import is_unpacked
from pdjax.formats.torch.state_dict import is_legacy
from pdjax.formats.torchscript import reading as script_reading
from pdjax.policy.heads import Bounding
from pdjax.user_code import names_code

Kind = Literal["brax", "checkpoint", "onnx", "pdjax", "sb3", "torchscript"]
_HUB = "hf://"
_ZIP = b"PK\3\4"
_FORMATS = (
    "pdjax reads its own .safetensors files, Stable-Baselines3 .zip files, ONNX, TorchScript, and "
    "the checkpoints of rsl_rl, rl_games, skrl and brax."
)


@dataclasses.dataclass(frozen=True)
class Options:
    """What the user says about a file, as `load` takes it."""

    normalizer: PathLike | Literal[False] | None = None
    frame_stack: int | None = None
    history_layout: Layout | None = None
    term_sizes: Sequence[int] | None = None
    history_padding: Padding = "first"
    bounding: Bounding | None = None
    activation: str | None = None
    settings: PathLike | Literal[False] | None = None
    wiring: Wiring = dataclasses.field(default_factory=Wiring)

    def __post_init__(self) -> None:
        if self.bounding is not None:
            require_choice("bounding", self.bounding, typing.get_args(Bounding))
        if self.activation is not None:
            activations.named(self.activation)
        if not (self.settings is False or isinstance(self.settings, str | os.PathLike | None)):
            raise InputError(f"settings must be a YAML file's path, not {self.settings!r}.")

    @property
    def history(self) -> History:
        return History(self.frame_stack, self.history_layout, self.term_sizes, self.history_padding)


def load(
    source: PathLike,
    *,
    normalizer: PathLike | Literal[False] | None = None,
    frame_stack: int | None = None,
    history_layout: Layout | None = None,
    term_sizes: Sequence[int] | None = None,
    history_padding: Padding = "first",
    bounding: Bounding | None = None,
    activation: str | None = None,
    settings: PathLike | Literal[False] | None = None,
    action_output: str | int | None = None,
    state: Mapping[str, str | int] | None = None,
    start_flag: str | None = None,
    input_shapes: Mapping[str, Sequence[int]] | None = None,
    input_keys: Mapping[str, str] | None = None,
) -> Any:
    """Read a `Policy`, or a saved `MultiTaskPolicy` or `Team`. No code in the file is run.

    Args:
        source: A pdjax file, a Stable-Baselines3 zip (".zip" may be left out), ONNX, TorchScript,
            a checkpoint of rsl_rl, rl_games, skrl or brax, a folder that holds one of them (of a
            run's checkpoints, the best or else the last), a zip of it, or `hf://owner/repo`.
        normalizer: For Stable-Baselines3: the VecNormalize file, if it is not beside the zip or
            the agent is in ONNX; or False to say that observations were not normalised. A pdjax
            file holds its own.
        frame_stack: How many frames the file reads at once. The policy then takes single frames,
            and stacks them in its memory. Stable-Baselines3's VecFrameStack needs no more, and
            the zoo's settings say even this.
        history_layout: For any other stack: "frame" if whole frames follow one another, or "term"
            if each term's frames are together, as in Isaac Lab and mjlab. The oldest come first.
        term_sizes: The size of each term in one frame, in order. It implies "term".
        history_padding: Whether an episode's "first" frame stands for those before it, or "zeros".
        bounding: For a file that names no task: its real outputs are actions ("clip"), or
            [-1, 1] stands for the task's bounds, as they are ("scale") or after a tanh ("tanh").
            By default the file decides, or else which of them earns most on the task.
        activation: For rsl_rl, rl_games and skrl, which do not record it: such as "elu". By
            default the run's settings say.
        settings: For the same: the run's YAML, if it is not beside the checkpoint or in
            `params/agent.yaml`; or False to read none.
        action_output: For ONNX and TorchScript, like the next four, where the graph does not
            show it: the name or the position of the output that is the action.
        state: For each input that is memory, the output that is its next value.
        start_flag: The input that is true at the first step of an episode.
        input_shapes: The shapes of inputs, by name and without the batch axis.
        input_keys: For each input, the part of a dict observation that it reads.
    """
    wiring = Wiring(action_output, state, start_flag, input_shapes, input_keys)
    history = frame_stack, history_layout, term_sizes, history_padding
    options = Options(normalizer, *history, bounding, activation, settings, wiring)
    with opened(source) as (path, as_known):
        policy = read(path, options)
    origin = getattr(policy, "origin", None)
    if origin is None or origin.normalizer_file is None:
        return policy
    file = as_known(origin.normalizer_file)
    return policy.replace(origin=dataclasses.replace(origin, normalizer_file=file))


@contextlib.contextmanager
def opened(source: PathLike) -> Iterator[tuple[Path, Callable[[object], str]]]:
    """The file to read; and how the user knows a path that lies in a scratch or cache folder."""
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"Expected a policy or its path, not a {type(source).__name__}.")
    known: dict[Path, object] = {}

    def as_known(file: object) -> str:
        for folder, name in reversed(known.items()):
            file = str(file).replace(str(folder), str(name))
        return str(file)

    with explaining_failure(source), contextlib.ExitStack() as stack:
        if str(source).startswith(_HUB):
            from pdjax.formats import hub  # Slow to import.

            folder, file = hub.download(str(source))
            known[folder] = str(source).rstrip("/").removesuffix(file).rstrip("/")
            source = folder / file
        elif names_code(source):
            way = for_interface("pdjax.distill", "distill, shrink, collect, evaluate or play")
            raise InputError(f"it names Python code, which loading never runs. Pass it to {way}.")
        path = locate(source)
        if path.is_file() and read_start(path, 64).startswith(_ZIP) and zipped_folders.is_one(path):
            folder = stack.enter_context(zipped_folders.unpacked(path))
            known[folder], path = path, _policy_in(folder)
        yield path, as_known


def read(path: Path, options: Options) -> Any:
    kind, history = kind_of(path), options.history
    policy = _read_as(kind, path, options)
    # A command has one set of options for all its files, and pdjax's own know their history.
    is_own = kind == "pdjax" or (kind == "onnx" and policy.network.knows_spaces)
    if is_own or (kind in ("brax", "sb3") and not history.is_laid_out):
        return policy
    return from_single_frames(policy, history)


def _read_as(kind: Kind, path: Path, options: Options) -> Any:
    normalizer, bounding, wiring = options.normalizer, options.bounding, options.wiring
    match kind:
        case "brax":
            return brax.read(path)
        case "checkpoint":
            activation = options.activation and activations.named(options.activation)
            return checkpoint_reading.read(path, activation, options.settings, bounding)
        case "onnx":
            from pdjax.formats.onnx import reading as onnx_reading  # Slow to import.

            return onnx_reading.read(path, normalizer, bounding, wiring)
        case "pdjax":
            return native_reading.read(path)
        case "sb3":
            frames = 1 if options.history.is_laid_out else options.history.frames
            return sb3_reading.read(path, normalizer, frames, as_network)
        case "torchscript":
            return script_reading.read(path, normalizer, bounding, wiring)


def kind_of(path: Path) -> Kind:
    """By its contents, whatever it is called."""
    if path.is_dir():
        return "sb3" if is_unpacked(path) else "brax"
    start = read_start(path, 64)
    # ONNX starts with its version's tag. A safetensors length can too, but ends in zeros.
    if start.startswith(b"\x08") and any(start[4:8]):
        return "onnx"
    if start.startswith(_ZIP):
        return "torchscript" if script_reading.is_one(path) else _kind_of_zip(path)
    if is_legacy(start):
        return "checkpoint"
    if start[8:9] == b"{":
        return "pdjax"
    raise InputError(f"it is {'not a policy file' if start else 'empty'}. {_FORMATS}")


def _kind_of_zip(path: Path) -> Kind:
    with zipfile.ZipFile(path) as archive:
        names = [name.rpartition("/")[2] for name in archive.namelist()]
    if names and all(name.endswith(".npy") for name in names):
        raise InputError(f"it holds NumPy's arrays, as a dataset does, and no policy. {_FORMATS}")
    return "checkpoint" if "data" not in names and "data.pkl" in names else "sb3"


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
    if files:  # Beside those, ONNX is only their export.
        files += runs.of_run(folder)
    files = files or files_in(folder, ".onnx") or runs.of_run(folder)
    files = files or files_in(folder, *runs.SUFFIXES)
    if len(files) == 1:
        return files[0]
    inner = [x for x in folder.iterdir() if x.is_dir() and not x.name.startswith((".", "__MACOSX"))]
    inner = [x for x in inner if is_unpacked(x)] or inner
    if not files and len(inner) == 1 and not inner[0].is_symlink():  # As unpacking leaves it.
        return _policy_in(inner[0])
    found = ", ".join(file.name for file in files) or "no policy file"
    raise InputError(f"the folder holds {found}. Name the file that you mean. {_FORMATS}")
