"""Other libraries' names for activations, against pdjax's."""

from pdjax.errors import require_choice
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
# torch's classes, and the words in the settings of rsl_rl, rl_games and skrl.
_TORCH = {name.replace("_", ""): name for name in ACTIVATIONS} | {
    "celu": "elu",
    "crelu": "elu",
    "lrelu": "leaky_relu",
    "none": "identity",
    "swish": "silu",
}


def from_jax(name: str) -> str | None:
    """None if pdjax lacks it."""
    own = _RENAMED.get(name, name)
    return own if own in ACTIVATIONS else None


def from_torch(name: str) -> str | None:
    """None if pdjax lacks it."""
    return _TORCH.get(name.lower().replace("_", ""))


def named(name: object) -> str:
    """As the user or a run's settings name it."""
    found = from_torch(name) if isinstance(name, str) else None
    require_choice("activation", found or name, ACTIVATIONS)
    return str(found)
