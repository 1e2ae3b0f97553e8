"""Validation episodes as the jobs that wrote checkpoint format 1 judged them.

Those jobs' decisions are taken again to read their checkpoints, so this must never change.
"""

import numpy as np

from pdjax.evaluation.evaluator import RANDOM, pooled
from pdjax.evaluation.share_kept import Share
from pdjax.evaluation.statistics import standard_error
from pdjax.evaluation.validation import Lead, ValidationEpisodes


class ValidationVersion1(ValidationEpisodes):
    looks_for_reward = False  # That would play episodes in another order.

    def _returns(self, player: str) -> np.ndarray:
        return pooled([self.played[key].returns for key in self.evaluator.members(player)])

    def lead(self, player: str, count: int) -> Lead:
        returns = self.returns(player, count)
        leads = returns - self.returns(RANDOM, count)
        size = float(leads.mean())
        unit = max(abs(size), float(returns.std()), 1e-12)
        return Lead(size, size > 2 * standard_error(leads), unit)

    def share(self, name: str, count: int, unseen: float) -> Share:
        from scipy import stats  # Slow to import.

        def lead_and_share(*returns: np.ndarray, axis: int = -1) -> np.ndarray:
            student, teacher, random = (each.mean(axis) for each in returns)
            lead = teacher - random
            return np.stack([lead, (student - random) / np.maximum(lead, 1e-30)])

        returns = self._paired(name, count)
        low, high = stats.bootstrap(
            returns,
            lead_and_share,
            n_resamples=4000,
            batch=10**6 // count,
            paired=True,
            method="percentile",
            rng=np.random.default_rng(0),
        ).confidence_interval
        kept = float(lead_and_share(*returns)[1])
        return Share(kept, (float(low[1]), float(high[1]))) if low[0] > 0 else Share()

    def can_fail(self, name: str) -> bool:
        shortest = self.lengths(RANDOM, self.evaluator.batch).min()
        return bool(shortest < self.evaluator.env.max_episode_steps)
