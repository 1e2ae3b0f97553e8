"""The contents of a Stable-Baselines3 zip, as plain data."""

import base64
import dataclasses
import itertools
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

Parts = dict[str | None, np.ndarray]  # Of a dict observation; or the whole, under None.
MAX_INPUTS = 2**24
_MAX_DATA_BYTES = 2**26
NOT_AN_AGENT = (
    "it is a zip, but lacks the data and policy.pth of a Stable-Baselines3 agent. Pass the file "
    "that model.save() wrote."
)
_NOT_THE_ACTOR = re.compile(
    r"(lstm_)?critic|\w+_target\.|(mlp_extractor\.)?value_net\.|vf_features"
)


def is_unpacked(folder: Path) -> bool:
    """Browsers unpack a zip as they download it."""
    return (folder / "data").is_file() and (folder / "policy.pth").is_file()


def _member(path: Path, name: str, limit: int = MAX_MEMBER_BYTES) -> bytes | None:
    if path.is_dir():
        return read_input(path / name, limit) if (path / name).is_file() else None
    with zipfile.ZipFile(path) as opened:
        archive = Archive(opened)
        folder = archive.folder_holding("policy.pth") or archive.folder_holding("data") or ""
        return archive.read(folder + name, limit) if folder + name in archive.members else None


def parts_of(observation: Any) -> Parts:
    """The arrays of a recorded observation; none, if there is none."""
    if observation is None:
        return {}
    if isinstance(observation, dict) or observation.name.endswith("OrderedDict"):
        return {key: pickles.to_array(x) for key, x in pickles.to_dict(observation).items()}
    return {None: pickles.to_array(observation)}


@dataclasses.dataclass(frozen=True)
class Agent:
    path: Path
    data: dict[str, Any]
    weights: dict[str, np.ndarray]  # The actor's only.
    _unpickled: dict[str, Any] = dataclasses.field(default_factory=dict)

    @classmethod
    def read(cls, path: Path, weights: bool = True) -> Self:
        data = _member(path, "data", _MAX_DATA_BYTES)
        state_dict = _member(path, "policy.pth") if weights else None
        if data is None:
            raise InputError(NOT_AN_AGENT)
        actor = {}
        if state_dict is not None:
            actor = read_state_dict(state_dict, lambda name: not _NOT_THE_ACTOR.match(name))
        return cls(path, read_json(data.decode("utf-8-sig")), actor)

    def policy_class(self) -> str:
        return str(self.value("policy_class").name)

    def policy_options(self) -> dict[str, Any]:
        return dict(self.value("policy_kwargs") or {})

    def activation(self) -> str | None:
        """Its qualified name, unless it is the policy's default."""
        chosen = self.policy_options().get("activation_fn")
        return None if chosen is None else str(chosen.name)

    def gradient_squares(self) -> list[np.ndarray]:
        """Adam's mean squares, for each of an off-policy actor's arrays in order."""
        names = ("actor.optimizer.pth", "policy.optimizer.pth")
        saved = next(filter(None, (_member(self.path, name) for name in names)), None)
        squares = read_state_dict(saved, lambda name: name.endswith(".exp_avg_sq")) if saved else {}
        return list(squares.values())

    @property
    def is_off_policy(self) -> bool:
        return "buffer_size" in self.data

    @property
    def finished_steps(self) -> int:
        """How many observations an on-policy run had been given when it ended; 0 if it has not."""
        if "n_steps" not in self.data or self.array("_current_progress_remaining") > 0:
            return 0
        return int(self.array("num_timesteps") + self.array("n_envs"))

    def is_of_run(self, other: "Agent") -> bool:
        """Whether both were saved by one call of `learn`."""
        started = self.data.get("start_time")
        return started is not None and started == other.data.get("start_time")

    def value(self, name: str) -> Any:
        """An attribute of the saved model; what was pickled comes back as inert records."""
        value = self.data.get(name)
        if isinstance(value, dict) and ":serialized:" in value:
            if name not in self._unpickled:
                self._unpickled[name] = pickles.loads(base64.b64decode(value[":serialized:"]))
            return self._unpickled[name]
        return value

    def array(self, name: str) -> np.ndarray:
        """Of a number, which is 0 if the agent lacks it."""
        return pickles.to_array(self.value(name) or 0)

    def last_observations(self) -> tuple[Parts, Parts]:
        """A batch as the agent last saw it, and the raw copy that it keeps."""
        return parts_of(self.value("_last_obs")), parts_of(self.value("_last_original_obs"))

    def input_scales(self) -> Parts | None:
        """Roughly the size of each input that an off-policy MLP was last trained on.

        A first-layer weight's gradient is its bias's times the input, and Adam keeps the mean
        square of both.
        """
        sizes = {key: space.size for key, space in self.observed_spaces().items()}
        for kernel, bias in itertools.pairwise(self.gradient_squares()):
            if kernel.shape == (*bias.shape, sum(sizes.values())) and bias.sum() > 0:
                scales = np.sqrt(kernel.sum(0) / bias.sum())
                ends = np.cumsum(list(sizes.values()))
                return dict(zip(sizes, np.split(scales, ends[:-1]), strict=True))
        return None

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
        if "goal_selection_strategy" in self.data and isinstance(spaces.get(None), Box):
            # Up to version 1.0, HER joined two parts of the dict outside the policy.
            last = max(self.last_observations(), key=len)
            return {key: Box(last[key].shape[1:]) for key in ("observation", "desired_goal")}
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
