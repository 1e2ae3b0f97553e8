"""A task with the spaces that a policy is to be paired with."""

import jax

from support.probes import Noise


class Showing(Noise):
    def __init__(self, observations, actions):
        super().__init__(actions)
        self.observation_space = self._shown = observations

    def _draw(self, keys):
        return jax.vmap(self._shown.sample)(keys)
