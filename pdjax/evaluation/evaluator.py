"""Who plays on a task, and the requests for their episodes that are still missing."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from pdjax.core.python.policy import python_policies
from pdjax.core.rollout import Episodes
from pdjax.core.seeds import Stream
from pdjax.envs.base import Env
from pdjax.envs.disturbed import DisturbedEnv
from pdjax.evaluation.conditions import UNDISTURBED, Conditions, at_limits
from pdjax.evaluation.episodes import SHADOWED, UNIFORM, Players
from pdjax.evaluation.faults import counted_returns
from pdjax.policy.policy import Policy

RANDOM, TEACHER = "random", "teacher"  # Any other player's name is a candidate's.
FEWEST_EPISODES, MOST_EPISODES = 20, 100  # Of one validation.
Played = Mapping[str, Episodes]  # By `Evaluator.key`, and from episode 0 on.


class Game(NamedTuple):
    """Episodes of one player."""

    stream: Stream
    key: str  # That they are kept under.
    player: int
    numbers: range
    conditions: Conditions = UNDISTURBED  # They count only in a `DisturbedEnv`.


class Evaluate(NamedTuple):
    """A request to play."""

    env: Env
    players: Players
    games: tuple[Game, ...]
    blocks: int = 0  # Of each player in one batch. With none, players take turns.
    sample: bool = False


@dataclasses.dataclass(frozen=True)
class Evaluator:
    env: Env  # On an engine whose returns may be reported.
    teachers: tuple[Policy, ...] = ()
    together: bool = False  # Whether all players share one batch.
    # Whether that batch has room for the reported episodes too, so that they take no more time.
    reports_early: bool = False
    index: int = 0  # Among the job's tasks.
    task: str | None = None  # Its name, in a student of several.
    side: tuple[int, ...] | None = None  # Of a team, the agents whose mean return counts.
    disturbs: DisturbedEnv | None = None  # Around `env`. It plays the plain episodes too.
    conditions: Conditions = UNDISTURBED
    label: str = ""  # That its episodes are kept under, if they have conditions.

    def __post_init__(self) -> None:
        if self.env.width is not None:  # Its simulators hold one player's episodes at a time.
            vars(self).update(together=False, reports_early=False)

    @property
    def batch(self) -> int:
        """The fewest validation episodes that are worth playing at once."""
        if self.together:
            return MOST_EPISODES
        env = self.env
        is_narrow = (env.width or MOST_EPISODES) < FEWEST_EPISODES
        if env.skips_inactive or is_narrow or python_policies(self.teachers):
            return FEWEST_EPISODES
        return min(env.episode_batch, MOST_EPISODES)

    @property
    def disturbed_batch(self) -> int:
        return self.batch if self.env.is_costly else max(self.batch, 2 * FEWEST_EPISODES)

    def disturbed_by(self, env: DisturbedEnv) -> "Evaluator":
        return dataclasses.replace(self, disturbs=env.around(self.env))

    def under(self, conditions: Conditions, label: str) -> "Evaluator":
        """Random actions only set the floor, so theirs are still the plain episodes."""
        return dataclasses.replace(self, conditions=conditions, label=f"_{label}")

    def disturbed(self) -> "Evaluator":
        assert self.disturbs is not None
        return self.under(at_limits(self.disturbs.limits), "disturbed")

    def disturbed_games(
        self, stream: Stream, played: Played, player: str, count: int
    ) -> tuple[Game, ...]:
        if self.disturbs is None or self.earned_nothing(played) or not self.env.has_reward:
            return ()
        return self.disturbed().games(stream, played, {player: count, TEACHER: count})

    def report_games(self, played: Played, player: str, episodes: int) -> tuple[Game, ...]:
        """Costly tasks play half as many disturbed episodes."""
        games = self.games(
            Stream.REPORT, played, dict.fromkeys((player, TEACHER, RANDOM), episodes)
        )
        count = episodes // (1 + self.env.is_costly)
        return games + self.disturbed_games(Stream.REPORT, played, player, count)

    def key(self, player: str) -> str:
        return f"{player}/task_{self.index}{self.label * (player != RANDOM)}"

    def members(self, player: str) -> dict[str, int]:
        """The key and the index of each policy that plays under that name."""
        if player == TEACHER:
            return {self.key(f"{TEACHER}_{i}"): 1 + i for i in range(len(self.teachers))}
        return {self.key(player): UNIFORM if player == RANDOM else 0}

    def returns(self, played: Played, player: str) -> np.ndarray:
        return pooled([self.member_returns(played, key) for key in self.members(player)])

    def member_returns(self, played: Played, key: str) -> np.ndarray:
        random, teachers = (
            [played[each] for each in self.members(player) if each in played]
            for player in (RANDOM, TEACHER)
        )
        return counted_returns(played[key], random, teachers)

    def earned_nothing(self, played: Played, *others: str) -> bool:
        """Whether the teachers, random actions and these players have met no reward at all."""
        keys = [key for player in (TEACHER, RANDOM, *others) for key in self.members(player)]
        return all(key in played and not played[key].returns.any() for key in keys)

    def shadowed_key(self, player: str) -> str:
        return f"{self.key(player)}_shadowed"

    def shadowed_games(
        self, stream: Stream, played: Played, player: str, count: int
    ) -> tuple[Game, ...]:
        key = self.shadowed_key(player)
        return () if key in played else (Game(stream, key, SHADOWED, range(count)),)

    def error_games(self, played: Played, player: str) -> tuple[Game, ...]:
        """For a report with no reward: the episodes that the action error comes from."""
        if not self.teachers or not self.earned_nothing(played, player):
            return ()
        return self.shadowed_games(Stream.REPORT, played, player, self.batch)

    def floor_games(self, played: Played, player: str) -> tuple[Game, ...]:
        """For a report with no share kept: the random episodes that value any faulty ones."""
        own = played.get(self.key(player))
        wanted = FEWEST_EPISODES if own is not None and own.faulty.any() else 0
        return self.games(Stream.REPORT, played, {RANDOM: wanted})

    def games(self, stream: Stream, played: Played, wanted: Mapping[str, int]) -> tuple[Game, ...]:
        """What is missing of the first so many episodes of each player."""
        return tuple(
            Game(stream, key, index, range(done, count), self.conditions)
            for player, count in wanted.items()
            for key, index in self.members(player).items()
            if (done := len(played[key].lengths) if key in played else 0) < count
        )

    def early_games(self, played: Played, candidate: str, episodes: int) -> tuple[Game, ...]:
        """The reported episodes that fit beside a validation."""
        if not self.reports_early:
            return ()
        count = min(episodes, self._blocks * self.env.episode_batch)
        return self.report_games(played, candidate, count)

    def request(self, candidate: Any, games: tuple[Game, ...], sample: bool = False) -> Evaluate:
        """The teachers are always among the players, so that one program serves every game."""
        blocks = self.together * self._blocks * (1 + self.reports_early) * (1 + bool(self.disturbs))
        players = self.policy_of(candidate), *self.teachers
        return Evaluate(self.disturbs or self.env, players, games, blocks, sample)

    def policy_of(self, candidate: Any) -> Any:
        return candidate if self.task is None else candidate.for_task(self.task)

    def example(self, candidate: Any) -> Evaluate:
        """A request with the shapes of all others."""
        return self.request(candidate, self.games(Stream.VALIDATION, {}, {RANDOM: 1}))

    @property
    def _blocks(self) -> int:
        return -(-MOST_EPISODES // self.env.episode_batch)


def pooled(returns: Sequence[np.ndarray]) -> np.ndarray:
    """The mean over a pool of teachers, in each episode."""
    return np.asarray(sum(returns[1:], returns[0].astype(np.float64)) / len(returns))


def player_of(key: str) -> str:
    return key.partition("/")[0]


class Missing(NamedTuple):
    """The validation episodes that a rule needs before it can answer."""

    evaluator: Evaluator
    games: tuple[Game, ...]

    @property
    def candidate(self) -> str | None:
        own = (game for game in self.games if game.player in (0, SHADOWED))
        return next((player_of(game.key) for game in own), None)
