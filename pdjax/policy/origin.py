"""What an imported policy's files say about it, beyond how it acts."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Origin:
    """It describes those very weights, so a policy that is trained further has none."""

    returns: tuple[float, ...] = ()  # Of its last training episodes, exploration included.
    lengths: tuple[int, ...] = ()  # Of the same episodes.
    normalizer_file: str | None = None
