"""The task that the name of an agent's file or folder gives."""

import re

_ID = re.compile(r"[A-Za-z0-9]+-[vV]\d+(?![A-Za-z0-9])")
_UUID = re.compile(r"[\da-f]{8}(-[\da-f]{4}){3}-[\da-f]{12}")
# Any other word beside an id may be a namespace or a variant, as in seals-CartPole-v0.
_SAYS_NOTHING_OF_THE_TASK = re.compile(
    r"(a2c|ars|crossq|ddpg|dqn|her|ppo|qrdqn|sac|td3|tqc|trpo|sb3|sbx|rl|zoo|mlp|cnn|mlppolicy"
    r"|agent|best|checkpoint|ckpt|copy|expert|final|last|latest|model|my|policy|run|seed|step"
    r"|steps|teacher|trained)\d*|\d+(e\d+|[km])?",
    re.I,
)


def task_named_by(*names: str) -> str | None:
    """By the first name that has an id. In lower case, only Gymnasium's own ids count."""
    for name in names:
        ids = [x for x in _ID.findall(name) if as_registered(x)[0].isupper()]
        if ids:
            words = re.findall(r"[^\W_]+", _UUID.sub(" ", name.replace(ids[0], " ", 1)))
            plain = all(map(_SAYS_NOTHING_OF_THE_TASK.fullmatch, words))
            return as_registered(ids[0]) if plain else None
    return None


def as_registered(env_id: str) -> str:
    """With the letter case of Gymnasium's task of that name, in whatever version."""
    from gymnasium import registry  # Slow to import.

    names = {spec.name.lower(): spec.name for spec in registry.values() if not spec.namespace}
    name, _, version = env_id.lower().rpartition("-")
    return f"{names[name]}-{version}" if name in names and env_id not in registry else env_id
