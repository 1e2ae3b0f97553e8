"""The kinds of disturbance, and how a user asks for them."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from pdjax.errors import InputError, require_between

MAX_LATENCY = 8


class Kind(NamedTuple):
    name: str
    unit: str
    strengths: tuple[float, ...]  # That calibration chooses among.
    most: float
    is_factor: bool = False  # Its strength is then a change either way, as in 0.2 for x0.8 to x1.2.

    def text(self, strength: float) -> str:
        shown = self.shown(strength)
        unit = self.unit.removesuffix("s") if self is LATENCY and shown == 1 else self.unit
        return f"{self.name} x{shown:g}" if self.is_factor else f"{self.name} {shown:g} {unit}"

    def shown(self, strength: float) -> float:
        """As users write it."""
        return float(f"{strength + self.is_factor:.3g}")


ACTION = Kind("action", "std", (0.05, 0.1, 0.15, 0.22, 0.33, 0.5, 0.75, 1.0), 10)
NOISE = Kind("noise", "std", (0.02, 0.04, 0.07, 0.1, 0.15, 0.22, 0.33, 0.5), 10)
LATENCY = Kind("latency", "steps", (0.1, 0.2, 0.35, 0.5, 0.75, 1, 1.5, 2), MAX_LATENCY)
PUSH = Kind("push", "m/s", (0.1, 0.2, 0.35, 0.5, 0.75, 1, 1.5, 2.2), 100)
MASS = Kind("mass", "factor", (0.1, 0.2, 0.3), 100, is_factor=True)
FRICTION = Kind("friction", "factor", (0.15, 0.3, 0.5), 100, is_factor=True)
MOTOR = Kind("motor", "factor", (0.1, 0.2, 0.3), 100, is_factor=True)
# A condition is a strength for each, in this order. All zeros is the plain task.
KINDS = ACTION, NOISE, LATENCY, PUSH, MASS, FRICTION, MOTOR
FACTORS = MASS, FRICTION, MOTOR
Condition = tuple[float, ...]
PLAIN: Condition = (0.0,) * len(KINDS)


def alone(kind: Kind, strength: float) -> Condition:
    return tuple(float(strength) if each is kind else 0.0 for each in KINDS)


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Disturbances:
    """The kinds to use, and the most of each. True calibrates a kind on the teacher.

    Attributes:
        action: Offsets that last four steps, in stds of the teacher's own actions. For discrete
            actions, the chance that a random one is held for that long.
        noise: On observations, in stds of each input during an episode of the teacher's.
        latency: Steps until an action takes effect. It need not be a whole number.
        push: The speed in m/s that a push adds to the robot's base, in a horizontal direction.
        mass: The least and the greatest factor, as `(0.8, 1.2)`. `0.2` means the same.
        friction: As `mass`, for sliding friction.
        motor: As `mass`, for the actuators' forces.
    """

    action: float | bool = False
    noise: float | bool = False
    latency: float | bool = False
    push: float | bool = False
    mass: tuple[float, float] | float | bool = False
    friction: tuple[float, float] | float | bool = False
    motor: tuple[float, float] | float | bool = False

    def __post_init__(self) -> None:
        for kind in KINDS:
            vars(self)[kind.name] = _checked(kind, getattr(self, kind.name))

    @classmethod
    def of(cls, limits: np.ndarray) -> "Disturbances":
        """From the least and the greatest condition."""
        fields: dict[str, Any] = {
            kind.name: (kind.shown(low), kind.shown(high)) if kind.is_factor else kind.shown(high)
            for kind, (low, high) in zip(KINDS, limits.T, strict=True)
            if low or high
        }
        return cls(**fields)

    @property
    def kinds(self) -> tuple[Kind, ...]:
        return tuple(kind for kind in KINDS if getattr(self, kind.name))

    def limits(self, kind: Kind) -> tuple[float, float] | None:
        """Its least and greatest strength; None if it is to be calibrated."""
        if (value := getattr(self, kind.name)) is True:
            return None
        return (value[0] - 1, value[1] - 1) if isinstance(value, tuple) else (0.0, float(value))

    def to_dict(self) -> dict[str, Any]:
        return {kind.name: getattr(self, kind.name) for kind in self.kinds}

    def __str__(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in self.to_dict().items())

    def __repr__(self) -> str:
        return f"Disturbances({self})"


def _checked(kind: Kind, value: Any) -> Any:
    if value is None or isinstance(value, bool | np.bool_):
        return bool(value)
    if kind.is_factor and isinstance(value, tuple | list | np.ndarray):
        for factor in value:
            require_between(f"A factor of {kind.name}", factor, 0.01, kind.most)
        if len(value) != 2 or value[0] > value[1]:
            raise InputError(f"{kind.name} needs the least factor and the greatest, not {value}.")
        return tuple(value) != (1, 1) and tuple(map(float, value))
    require_between(kind.name, value, most=kind.most)
    if not kind.is_factor:
        return float(value)
    if value >= 1:
        raise InputError(
            f"{kind.name}={value} would allow a factor of {1 - value:g}. Give a change below 1, "
            "such as 0.2, or the least factor and the greatest, such as (0.8, 1.2)."
        )
    return bool(value) and (round(1 - float(value), 9), round(1 + float(value), 9))
