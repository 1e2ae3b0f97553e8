"""Stopping rules on made-up returns, with no environment and no loop."""

import numpy as np

from pdjax.core.rollout import Episodes
from pdjax.envs.disturbances.kinds import ACTION, PLAIN, alone
from pdjax.envs.disturbed import DisturbedEnv
from pdjax.evaluation.evaluator import Evaluator, Missing, player_of
from pdjax.evaluation.stopping import Candidate
from pdjax.evaluation.validation import ValidationEpisodes
from support.probes import Noise


class MadeUp:
    """A player is a function from episode numbers to their returns."""

    def __init__(self, teacher=None, random=None, batch=20, can_fail=False, costly=False):
        """`can_fail` may list the players whose episodes end early. A player that is a pair has
        one function for plain episodes and one for disturbed ones."""
        env = Noise(steps=1000)
        env.episode_batch, env.steps_are_slow, env.on_the_host = batch, costly, costly
        self._evaluator, self._can_fail = Evaluator(env, (None,)), can_fail
        if isinstance(teacher, tuple):
            disturbed = DisturbedEnv(env, np.float32([PLAIN, alone(ACTION, 1)]))
            self._evaluator = self._evaluator.disturbed_by(disturbed)
        self._players = {"teacher_0": teacher, "random": random or (lambda x: np.zeros(len(x)))}
        self._played, self._state = {}, None

    def answer(self, review, player):
        """What `review(episodes, name)` says of a new player, once it has all that it asks for."""
        name = f"stage_{len(self._players)}"
        self._players[name] = player
        while True:
            found = review(ValidationEpisodes(self._evaluator, self._played), name)
            if not isinstance(found, Missing):
                return found
            for game in found.games:
                before = self._played[game.key].returns if game.numbers.start else []
                own = self._players[player_of(game.key)]
                own = own[game.key.endswith("disturbed")] if isinstance(own, tuple) else own
                returns = np.append(before, own(game.numbers))
                early = self._can_fail is True or player_of(game.key) in (self._can_fail or ())
                lengths = np.full(len(returns), 1000 - early)
                self._played[game.key] = Episodes.of(returns, lengths, lengths < 0)

    def verdict(self, stopper, player, **stage):
        """The stopper remembers its earlier verdicts."""

        def review(episodes, name):
            state = self._state or stopper.initial_state
            return stopper.review(state, Candidate(name, None, **stage), [episodes])

        verdict = self.answer(review, player)
        self._state = verdict.state
        return verdict
