"""The contents of a Stable-Baselines3 zip, as plain data."""

import base64
import dataclasses
import json
import re
import zipfile
from pathlib import Path
from typing import Any, Self

import numpy as np

from pdjax.errors import InputError
from pdjax.formats import pickles, torch_file
from pdjax.formats.archives import folder_holding, read_member
from pdjax.policy.spaces import Box, Discrete

_MAX_DATA_BYTES = 2**26
_NOT_THE_ACTOR = re.compile(r"critic|\w+_target\.|(mlp_extractor\.)?value_net\.|vf_features")


@dataclasses.dataclass(frozen=True)
class Agent:
    data: dict[str, Any]
    weights: dict[str, np.ndarray]  # The actor's only.

    @classmethod
    def read(cls, path: Path) -> Self:
        with zipfile.ZipFile(path) as archive:
            if min(member.header_offset for member in archive.infolist()) > 0:
                raise zipfile.BadZipFile("only the index of a zip inside it is left")
            folder = folder_holding(archive, "policy.pth")
            if folder is None or f"{folder}data" not in archive.namelist():
                raise InputError(
                    "it is a zip, but lacks the data and policy.pth of a Stable-Baselines3 agent. "
                    "Pass the file that model.save() wrote."
                )
            data = json.loads(read_member(archive, f"{folder}data", _MAX_DATA_BYTES))
            state_dict = read_member(archive, f"{folder}policy.pth")
        weights = torch_file.read_state_dict(state_dict, lambda k: not _NOT_THE_ACTOR.match(k))
        return cls(data, weights)

    def value(self, name: str) -> Any:
        """An attribute of the saved model; what was pickled comes back as inert records."""
        value = self.data.get(name)
        if isinstance(value, dict) and ":serialized:" in value:
            return pickles.loads(base64.b64decode(value[":serialized:"]))
        return value

    def array(self, name: str) -> np.ndarray | None:
        value = self.value(name)
        return None if value is None else pickles.to_array(value)

    def observed(self) -> dict[str | None, Any]:
        """The record of each part of a dict, in the agent's order; or of the whole, under None."""
        record = self.value("observation_space")
        is_dict = record.name.endswith(".Dict")
        return pickles.to_dict(record.state["spaces"]) if is_dict else {None: record}

    def pixels(self) -> set[str | None]:
        """The parts that Stable-Baselines3 takes for images."""
        boxes = {k: x.state for k, x in self.observed().items() if x.name.endswith(".Box")}
        bounds = {k: [pickles.to_array(x[b]) for b in ("low", "high")] for k, x in boxes.items()}
        return {
            key
            for key, (low, high) in bounds.items()
            if low.ndim == 3 and low.dtype == np.uint8 and (low == 0).all() and (high == 255).all()
        }

    def space(self, name: str, key: str | None = None) -> Box | Discrete:
        record = self.value(name) if key is None else self.observed()[key]
        kind, state = record.name.rpartition(".")[2], record.state
        if kind == "Box":
            return Box.between(pickles.to_array(state["low"]), pickles.to_array(state["high"]))
        if np.any(pickles.to_array(state.get("start", 0))):
            raise InputError(f"its {name} does not start at 0, which Stable-Baselines3 ignores.")
        if kind == "Discrete":
            return Discrete(int(pickles.to_array(state["n"])))
        if kind == "MultiDiscrete":
            return Discrete(tuple(map(int, pickles.to_array(state["nvec"]))))
        if kind == "MultiBinary" and name == "observation_space":
            return Box.between(0, 1, state["_shape"])
        if kind == "MultiBinary":
            return Discrete((2,) * min(int(pickles.to_array(state["n"])), 2**20))
        raise InputError(f"its {name} is a {kind}, which pdjax cannot import.")
