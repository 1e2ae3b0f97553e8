"""The task that a policy was trained on, as plain data."""

import dataclasses
import json
from typing import Any, Self

TIME_FEATURE = "TimeFeatureWrapper"


@dataclasses.dataclass(frozen=True)
class Task:
    """Arguments for `make_env`, and the names of the wrappers around the result."""

    id: str
    kwargs_json: str = "{}"  # Text, so that a task can be hashed.
    wrappers: tuple[str, ...] = ()

    @classmethod
    def of(cls, id: str, kwargs: dict[str, Any], wrappers: tuple[str, ...] = ()) -> Self | None:
        """None when an argument is not plain data, since the task could not be rebuilt."""
        try:
            return cls(id, json.dumps(kwargs, sort_keys=True), wrappers)
        except TypeError:
            return None

    @property
    def kwargs(self) -> dict[str, Any]:
        return dict(json.loads(self.kwargs_json))

    def differs_from(self, other: "Task | None") -> bool:
        """By value, so that 0 and 0.0 are the same argument."""
        mine = self.id, self.kwargs, self.wrappers
        return other is None or mine != (other.id, other.kwargs, other.wrappers)

    def __str__(self) -> str:
        arguments = ", ".join(f"{name}={value!r}" for name, value in self.kwargs.items())
        wrapped = "".join(f" + {wrapper}" for wrapper in self.wrappers)
        return self.id + (f"({arguments})" if arguments else "") + wrapped
