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

    def space(self, name: str) -> Box | Discrete:
        record = self.value(name)
        kind, state = record.name.rpartition(".")[2], record.state
        if kind == "Box":
            low, high = pickles.to_array(state["low"]), pickles.to_array(state["high"])
            if low.ndim == 3 and low.dtype == np.uint8:
                raise InputError("it reads images, and only MlpPolicy on vectors can be imported.")
            return Box.between(low, high)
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
        raise InputError(f"its {name} is a {kind}, and only MlpPolicy on arrays can be imported.")
