"""`from_function` for a task in any of the forms that `make_env` takes."""

from collections.abc import Callable
from typing import Any

from pdjax.envs.registry import make_env
from pdjax.policy import wrap
from pdjax.policy.networks import Memory
from pdjax.policy.policy import Policy
from pdjax.policy.spaces import Space


def from_function(
    function: Callable[..., Any], env: Any, *, offers: str = "deterministic", memory: Memory = ()
) -> Policy:
    """Make a policy from a JAX function of one unbatched observation.

    `env` is anything that `make_env` takes. As `offers` says, the function returns the action
    ("deterministic"), `(mean, log_std)` ("gaussian" or "squashed_gaussian"), "logits" or
    "q_values". Given an initial `memory`, it is `function(obs, memory) -> (answer, memory)`.
    """
    has_spaces = isinstance(getattr(env, "observation_space", None), Space)
    return wrap.from_function(
        function, env if has_spaces else make_env(env), offers=offers, memory=memory
    )
