"""JAX's names for activations, against pdjax's."""

from pdjax.policy.networks import ACTIVATIONS

_RENAMED = {
    "celu": "elu",
    "gelu": "gelu_tanh",
    "hard_sigmoid": "hardsigmoid",
    "hard_silu": "hardswish",
    "hard_swish": "hardswish",
    "hard_tanh": "hardtanh",
    "linear": "identity",
    "soft_sign": "softsign",
    "swish": "silu",
}


def from_jax(name: str) -> str | None:
    """None if pdjax lacks it."""
    own = _RENAMED.get(name, name)
    return own if own in ACTIVATIONS else None
