"""How an imported policy is read on a task, where its file names no spaces."""

import dataclasses

from pdjax.policy.heads import Bounding, Head


@dataclasses.dataclass(frozen=True)
class Reading:
    is_open: bool = False  # Its network reads one vector, and has not yet met a task.
    groups: tuple[str, ...] = ()  # The parts of a dict in that vector, if its settings name them.
    # What its real outputs may mean, the likeliest first. With none, its head's bounds hold.
    boundings: tuple[Bounding, ...] = ()
    # Once it has met a task:
    other_heads: tuple[Head, ...] = ()  # That the file may mean.
    input_note: str = ""
    bounding_note: str = ""
