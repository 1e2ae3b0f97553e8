"""pdjax with its defaults, as a contender. Its own validation stays on the clock."""

import functools

from referee import Referee, race

import pdjax

environment = functools.cache(pdjax.make_env)


def train(referee: Referee) -> None:
    def check(stage: pdjax.Stage, policy: pdjax.Policy) -> None:
        if stage.samples:
            referee.check(policy.act, stage.samples)

    env = environment(referee.task)
    pdjax.train(referee.algorithm, env, seed=referee.seed, progress=False, callback=check)


if __name__ == "__main__":
    race(train, compiles=True)
