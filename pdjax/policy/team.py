"""One policy for each agent of a team task."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import jax
from jax import Array

from pdjax.errors import InputError, require_choice
from pdjax.policy.policy import Policy
from pdjax.policy.spaces import Observation


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Team(Mapping[str, Policy]):
    """A mapping from agents to ordinary policies.

    With a `worker`, the members are managers: their actions are goals, which the worker pursues.
    """

    members: dict[str, Policy]
    worker: Policy | None = None

    def __getitem__(self, agent: str) -> Policy:
        require_choice("agent", agent, self.members)
        return self.members[agent]

    def __contains__(self, agent: object) -> bool:
        return agent in self.members

    def __iter__(self) -> Iterator[str]:
        return iter(self.members)

    def __len__(self) -> int:
        return len(self.members)

    def __or__(self, others: Mapping[str, Policy]) -> "Team":
        return Team({**self.members, **others}, self.worker)

    def get(self, agent: str, default: Any = None) -> Any:
        return self.members.get(agent, default)

    @property
    def num_params(self) -> int:
        """Of the members; not of the worker."""
        return sum(policy.num_params for policy in self.values())

    def act(self, obs: Mapping[str, Observation], *, key: Array | None = None) -> dict[str, Any]:
        """Each agent's action for its own observation; sampled if there is a `key`."""
        if missing := [name for name in self if not isinstance(obs, Mapping) or name not in obs]:
            raise InputError(f"There is no observation for {missing[0]}. Pass a dict by agent.")
        keys = [None] * len(self) if key is None else list(jax.random.split(key, len(self)))
        return {
            name: self[name].act(obs[name], key=key)
            for name, key in zip(sorted(self), keys, strict=True)
        }

    def __repr__(self) -> str:
        worker = "" if self.worker is None else ", and a worker"
        return f"Team({', '.join(self)}; {self.num_params:,} parameters{worker})"
