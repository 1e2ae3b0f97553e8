"""Whether the environments that a function builds can be played side by side."""

import enum

from pdjax.envs.host.simulator import Simulator
from pdjax.envs.host.snapshots import Snapshot, frozen


class Copies(enum.Enum):
    """Each value ends the sentence "Its copies ..."."""

    INDEPENDENT = "are independent"
    SAME = "are one object"
    SHARED = "share state"
    UNSEEDED = "depend on more than the seed and the actions"
    DIFFERENT = "differ from one another"
    STATEFUL = "keep or share numbers from one episode to the next"

    @property
    def are_shared(self) -> bool:
        """Whether two episodes at once would disturb each other."""
        return self in (Copies.SAME, Copies.SHARED)

    @property
    def one_at_a_time(self) -> bool:
        return self is not Copies.INDEPENDENT


def compare_copies(older: Simulator, newer: Simulator) -> Copies:
    """The newer one alone is the reference, as building it may have changed the older."""
    if older.env.unwrapped is newer.env.unwrapped:
        return Copies.SAME
    alone = newer.record()
    numbers = Snapshot(newer.layers, shared=True)
    if newer.record() != alone:
        return Copies.UNSEEDED
    has_changed = numbers.has_changed()
    numbers = Snapshot(newer.layers, shared=True)
    older_alone = older.record(seed=1)
    has_changed |= numbers.has_changed()
    try:
        pairs = zip(map(frozen, newer.probe()), map(frozen, older.probe(seed=1)), strict=True)
        if list(pairs) != list(zip(alone, older_alone, strict=True)):
            return Copies.SHARED
    except Exception:  # Each has just taken the same steps alone.
        return Copies.SHARED
    if older.record() != alone:
        return Copies.DIFFERENT
    return Copies.STATEFUL if has_changed else Copies.INDEPENDENT
