"""One of Gymnasium's MuJoCo tasks, as a `MujocoTask`."""

from typing import Any

from gymnasium.envs.registration import EnvSpec

from pdjax.envs.adapters import gymnasium_spaces, gymnasium_tasks
from pdjax.envs.adapters.host import HostEnv
from pdjax.envs.base import Env
from pdjax.envs.host.identity import numeric_settings
from pdjax.envs.mujoco.gymnasium_rules import rules_for
from pdjax.envs.mujoco.task import MujocoTask


class GymnasiumMujocoTask(MujocoTask):
    def __init__(self, spec: EnvSpec, kwargs: dict[str, Any], engine: str) -> None:
        reference = gymnasium_tasks.build(spec, kwargs)
        assert reference.spec is not None and reference.spec.max_episode_steps is not None
        rules_class = rules_for(type(reference.unwrapped))
        assert rules_class is not None
        self._rules = rules = rules_class(reference)
        self._spec, self._kwargs, self._leading_fields = spec, kwargs, rules.fields
        super().__init__(
            rules.model,
            reset=rules.reset,
            observe=rules.observe,
            reward=rules.reward,
            terminate=rules.terminate,
            frame_skip=rules.frame_skip,
            max_episode_steps=reference.spec.max_episode_steps,
            action_space=reference.action_space,
            engine=engine,
            name=spec.id,
        )
        self.observation_space = gymnasium_spaces.observation_space(reference.observation_space)

    @property
    def exact(self) -> Env:
        # Only Gymnasium's own model files have been compared.
        is_compared = "xml_file" not in self._spec.kwargs | self._kwargs
        return self if self._rules.mjx_is_exact and is_compared else super().exact

    def probe(self) -> dict[str, list[float]]:
        return numeric_settings(self._rules.options)

    def for_video(self) -> Env:
        return self._wrapped_like_self(HostEnv.named(self._spec, self._kwargs).for_video())
