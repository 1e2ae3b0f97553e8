"""The policy that a learner starts from, and its critics."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from pdjax.core.config import Config
from pdjax.core.images import EncoderSpec
from pdjax.errors import InputError, option
from pdjax.policy.heads import Head
from pdjax.policy.networks import LOG_STD, MLP, FeedForward, LogStd, Params
from pdjax.policy.normalizer import Moments
from pdjax.policy.policy import Policy
from pdjax.policy.recurrent import Recurrent
from pdjax.policy.spaces import Box
from pdjax.policy.wrap import HasSpaces


class Networks:
    """Builds a learner's networks for one task. `init` is a policy to continue from."""

    def __init__(
        self, env: HasSpaces, config: Config, init: Policy | None, trained: bool = True
    ) -> None:
        """An `init` that is not `trained` only gets critics, so it can be any function."""
        self.is_limited = init is not None and (init.has_memory or not init.sensors.perfect)
        if self.is_limited and not getattr(config, "trains_memory", False):
            raise InputError(
                f"{option('init')} has memory, noise or delay, which this learner cannot train. "
                "Use ppo."
            )
        if trained and init is not None and not isinstance(init.network, FeedForward | Recurrent):
            raise InputError(
                f"{option('init')} is a wrapped function or an ONNX graph, which pdjax cannot "
                "train. Distil it first, and pass the student."
            )
        self._env, self._config, self.init = env, config, init
        # What critics read. Those of a policy with memory, noise or delay see all that there is.
        self.space = (
            env.observation_space if init is None or self.is_limited else init.observation_space
        )
        self.default_std = 0.6 if init is None else 0.2
        self._encoder = EncoderSpec(self.space, config.convolutions)
        self.normalizer = self._encoder.normalizer

    def dense(self, hidden: tuple[int, ...], outputs: int, **fields: Any) -> MLP:
        return self._encoder.module(hidden, outputs, self._config.activation, **fields)

    def refitted(self, policy: Policy, inputs: Moments) -> Policy:
        """A continued policy keeps its normaliser, since its weights were trained behind it."""
        return policy if self.init else policy.replace(normalizer=self.normalizer(inputs))

    def policy(
        self, key: Array, head: Head, log_std_kind: LogStd | None = None, std: Any = None
    ) -> Policy:
        """`init` made to offer what `head` does, or else a new policy that is close to neutral.

        `std` restarts a Gaussian at that width; otherwise `init` keeps any that it has.
        """
        if self.init is not None:
            return self._continued(self.init, head, std)
        config, size = self._config, self.space.size
        if config.network is not None:
            if std is not None:
                raise InputError("A network of your own sets its own std. Leave the std out.")
            network = config.own_network(size, head)
            params = network.init(key, size)
        else:
            module = self.dense(config.hidden, head.space.size, spread=log_std_kind)
            network = FeedForward(module)
            params = silenced(module, network.init(key, size))
            if log_std_kind == "constant":
                params[LOG_STD] = log_stds(head, self.default_std if std is None else std)
        normalizer = self.normalizer(Moments.empty(size))
        return Policy(params, normalizer, network, head, self.space, self._env.task)

    def _continued(self, init: Policy, wanted: Head, std: Any) -> Policy:
        head = dataclasses.replace(init.head, kind=wanted.kind, epsilon=wanted.epsilon)
        policy = init.replace(head=head, task=self._env.task)
        was_gaussian, gaussian = init.head.kind == "gaussian", wanted.kind == "gaussian"
        if was_gaussian == gaussian and std is None:
            return policy
        module = init.built_in
        if module is None:
            raise InputError(
                f"{option('init')} is a {init.offers} policy on a network of your own, and this "
                f"learner needs to make it {wanted.kind} or to set its std. Distil it into a "
                "built-in network first, and pass the student."
            )
        params = {name: layer for name, layer in init.params.items() if name != LOG_STD}
        if gaussian:
            params[LOG_STD] = log_stds(head, self.default_std if std is None else std)
        module = module.clone(spread="constant" if gaussian else None)
        assert isinstance(init.network, FeedForward | Recurrent)
        network = dataclasses.replace(init.network, module=module)
        return policy.replace(params=params, network=network)


def log_stds(head: Head, std: Any) -> Array:
    """The constant log-std for a std in units of half the action range."""
    assert isinstance(head.space, Box)
    radius = head.space.center_and_radius[1] if head.bounding == "clip" else 1
    return jnp.log(std * radius * jnp.ones(head.space.size)).astype(jnp.float32)


def silenced(module: MLP, params: Params) -> Params:
    return params | {module.output_layer: jax.tree.map(jnp.zeros_like, params[module.output_layer])}


def value_rates(module: MLP, params: Params, rate: Any, scale: Array) -> Params:
    """Rates for a network whose outputs are about `scale` in size.

    A faster output layer learns as if rewards had been divided by `scale`, but values stay in
    the task's units and are not disturbed when the scale changes.
    """
    return {name: rate * scale if name == module.output_layer else rate for name in params}


class Critic:
    """A network that gives one value for each row of its joined, normalised inputs."""

    def __init__(self, module: MLP) -> None:
        self._module, self._network = module, FeedForward(module)

    def init(self, key: Array, input_size: int) -> Params:
        return silenced(self._module, self._network.init(key, input_size))

    def __call__(self, params: Params, *inputs: Array) -> Array:
        return self._network.apply(params, jnp.concatenate(inputs, axis=-1), ())[0][..., 0]

    def rates(self, params: Params, rate: Any, scale: Array) -> Params:
        return value_rates(self._module, params, rate, scale)
