"""The contents of a Stable-Baselines3 zip, as plain data."""

import base64
import dataclasses
import re
import zipfile
from pathlib import Path
from typing import Any, Self

import numpy as np

from pdjax.errors import InputError
from pdjax.formats.archives import MAX_MEMBER_BYTES, Archive
from pdjax.formats.descriptions import read_text
from pdjax.formats.files import read_input
from pdjax.formats.limits import (
    MAX_PARTS,
    checked_shape,
    read_json,
    require_small_space,
    require_within,
)
from pdjax.formats.torch import pickles
from pdjax.formats.torch.state_dict import read_state_dict
from pdjax.policy.spaces import Box, Discrete

MAX_INPUTS = 2**24
_MAX_DATA_BYTES = 2**26
_NOT_THE_ACTOR = re.compile(r"critic|\w+_target\.|(mlp_extractor\.)?value_net\.|vf_features")


def is_unpacked(folder: Path) -> bool:
    """Browsers unpack a zip as they download it."""
    return (folder / "data").is_file() and (folder / "policy.pth").is_file()


def _data_and_weights(path: Path) -> tuple[bytes, bytes]:
    if path.is_dir():
        data = read_input(path / "data", _MAX_DATA_BYTES)
        return data, read_input(path / "policy.pth", MAX_MEMBER_BYTES)
    with zipfile.ZipFile(path) as opened:
        archive = Archive(opened)
        folder = archive.folder_holding("policy.pth")
        if folder is None or f"{folder}data" not in archive.members:
            raise InputError(
                "it is a zip, but lacks the data and policy.pth of a Stable-Baselines3 agent. "
                "Pass the file that model.save() wrote."
            )
        return archive.read(f"{folder}data", _MAX_DATA_BYTES), archive.read(f"{folder}policy.pth")


@dataclasses.dataclass(frozen=True)
class Agent:
    data: dict[str, Any]
    weights: dict[str, np.ndarray]  # The actor's only.
    _unpickled: dict[str, Any] = dataclasses.field(default_factory=dict)

    @classmethod
    def read(cls, path: Path) -> Self:
        data, state_dict = _data_and_weights(path)
        weights = read_state_dict(state_dict, lambda k: not _NOT_THE_ACTOR.match(k))
        return cls(read_json(data.decode("utf-8-sig")), weights)

    def value(self, name: str) -> Any:
        """An attribute of the saved model; what was pickled comes back as inert records."""
        value = self.data.get(name)
        if isinstance(value, dict) and ":serialized:" in value:
            if name not in self._unpickled:
                self._unpickled[name] = pickles.loads(base64.b64decode(value[":serialized:"]))
            return self._unpickled[name]
        return value

    def array(self, name: str) -> np.ndarray | None:
        value = self.value(name)
        return None if value is None else pickles.to_array(value)

    def last_episodes(self) -> tuple[tuple[float, ...], tuple[int, ...]]:
        """The returns and lengths that a Monitor noted. The agent can act without them."""
        try:
            buffer = self.value("ep_info_buffer")
            entries = buffer.args if isinstance(buffer, pickles.Record) else buffer
            noted = [x for x in entries if isinstance(x, dict)]  # After a deque's own arguments.
            returns = tuple(float(pickles.to_array(x["r"]).item()) for x in noted)
            lengths = tuple(int(pickles.to_array(x["l"]).item()) for x in noted)
        except Exception:  # A program may keep anything there.
            return (), ()
        usable = np.isfinite(returns).all() and min(lengths, default=0) > 0
        return (returns, lengths) if usable else ((), ())

    def observed(self) -> dict[str | None, Any]:
        """The record of each part of a dict, in the agent's order; or of the whole, under None."""
        record = self.value("observation_space")
        if not record.name.endswith(".Dict"):
            return {None: record}
        parts = pickles.to_dict(record.state["spaces"])
        require_within("parts in an observation", len(parts), MAX_PARTS)
        return {read_text(key): part for key, part in parts.items()}

    def observed_spaces(self) -> dict[str | None, Box | Discrete]:
        spaces, size = {}, 0
        for key, record in self.observed().items():
            spaces[key] = _space("observation_space", record)
            size += spaces[key].size
            require_within("numbers in an observation", size, MAX_INPUTS)
        return spaces

    def action_space(self) -> Box | Discrete:
        return _space("action_space", self.value("action_space"))

    def pixels(self) -> set[str | None]:
        """The parts that Stable-Baselines3 takes for images."""
        boxes = {k: x.state for k, x in self.observed().items() if x.name.endswith(".Box")}
        bounds = {k: [pickles.to_array(x[b]) for b in ("low", "high")] for k, x in boxes.items()}
        return {
            key
            for key, (low, high) in bounds.items()
            if low.ndim == 3 and low.dtype == np.uint8 and (low == 0).all() and (high == 255).all()
        }


def _space(name: str, record: pickles.Record) -> Box | Discrete:
    kind, state = record.name.rpartition(".")[2], record.state
    if kind == "Box":
        low, high = (pickles.to_array(state[bound]) for bound in ("low", "high"))
        require_small_space(Box(low.shape), MAX_INPUTS)
        return Box.between(low, high)
    if np.any(pickles.to_array(state.get("start", 0))):
        raise InputError(f"its {name} does not start at 0, which Stable-Baselines3 ignores.")
    space: Box | Discrete
    if kind == "Discrete":
        space = Discrete(int(pickles.to_array(state["n"])))
    elif kind == "MultiDiscrete":
        space = Discrete(tuple(map(int, pickles.to_array(state["nvec"]))))
    elif kind == "MultiBinary" and name == "observation_space":
        space = Box(checked_shape(state["_shape"]), (0.0,), (1.0,))
    elif kind == "MultiBinary":
        space = Discrete((2,) * min(int(pickles.to_array(state["n"])), 2**20))
    else:
        raise InputError(f"its {name} is a {kind}, which pdjax cannot import.")
    require_small_space(space, MAX_INPUTS)
    return space
