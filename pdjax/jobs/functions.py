"""`from_function` and `from_python`, for a task in any of the forms that `make_env` takes."""

from collections.abc import Callable
from typing import Any

from pdjax.core.python import wrap as python_wrap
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
    return wrap.from_function(function, _with_spaces(env), offers=offers, memory=memory)


def from_python(
    teacher: Any,
    env: Any,
    *,
    batched: bool | None = None,
    offers: str | None = None,
    memory: Memory = (),
) -> Policy:
    """Make a policy from Python code that JAX cannot compile. It runs on the host.

    Jobs do this themselves, so call it only to set an option.

    Args:
        teacher: A function of a NumPy observation, a `torch.nn.Module`, a Stable-Baselines3 model
            or an onnxruntime session. An object with a `reset` method is copied for each episode.
        env: Anything that `make_env` takes.
        batched: Whether it takes many observations at once, along a first axis. By default a
            function does not, and a network is tried.
        offers: What it returns, as in `from_function`. By default the action, or from a network
            with an output for each discrete action, logits.
        memory: Its state at the start of an episode: an array, or a tuple or dict of them. It is
            then `teacher(obs, memory) -> (answer, memory)`.
    """
    options = {"batched": batched, "offers": offers, "memory": memory}
    return python_wrap.from_python(teacher, _with_spaces(env), **options)


def _with_spaces(env: Any) -> wrap.HasSpaces:
    has_spaces = isinstance(getattr(env, "observation_space", None), Space)
    return env if has_spaces else make_env(env)
