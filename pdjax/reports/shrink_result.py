"""What `shrink` returns."""

import dataclasses
import math
from typing import TYPE_CHECKING, NamedTuple

from pdjax.evaluation.statistics import Interval
from pdjax.formats.files import PathLike
from pdjax.reports.results import DistillResult, share_text

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Trial(NamedTuple):
    """One student of a search, on validation episodes. Counts and seconds run from its start."""

    samples: int
    updates: int
    seconds: float
    hidden: tuple[int, ...]
    num_params: int
    mean_return: float
    kept: float
    interval: Interval
    episodes: int
    passed: bool
    kept_disturbed: float = math.nan  # Measured once it keeps enough in plain episodes.

    @property
    def shape(self) -> str:
        return "x".join(map(str, self.hidden)) or "linear"

    def __str__(self) -> str:
        kept = share_text(self.kept, self.interval)
        disturbed = (
            "" if math.isnan(self.kept_disturbed) else f", {self.kept_disturbed:.1%} disturbed"
        )
        return (
            f"{self.num_params:>7,} parameters  {self.shape:<11} kept {kept} in {self.episodes} "
            f"episodes{disturbed}: {'passed' if self.passed else 'missed'}  {self.seconds:.1f} s"
        )


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class ShrinkResult(DistillResult):
    log: tuple[Trial, ...]  # type: ignore[assignment]
    keep: float
    met: bool
    chosen: int  # The student's place in `log`.

    def plot(self, path: PathLike | None = None) -> "Figure":
        """Size against share kept, also written to `path` if there is one."""
        from pdjax.reports.plots import size_curve

        return size_curve(self, path)

    def _lines(self) -> list[str]:
        found = "the smallest to keep" if self.met else "the best, but NOT shown to keep"
        shape = self.log[self.chosen].shape
        search = (
            f"search   of {len(self.log)} students, this {shape} one is {found} {self.keep:.1%}"
        )
        return [*super()._lines(), search]
