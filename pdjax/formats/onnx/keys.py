"""The keys that exporters of TensorDict modules write in `NAME.json`, beside `NAME.onnx`.

`in_keys` and `out_keys` follow the order of the graph's inputs and outputs. The output with the key
`["next", key]` is the next value of the input `key`.
"""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pdjax.errors import InputError
from pdjax.formats.descriptions import read_text
from pdjax.formats.graph.wiring import Port, Wiring, read_settings


def with_keys_beside(
    path: Path, inputs: Sequence[Port], outputs: Sequence[Port], wiring: Wiring
) -> Wiring:
    """What the user said comes first."""
    file = path.with_suffix(".json")
    try:
        settings = read_settings(file)
    except InputError:  # A file of that name may be for anything.
        return wiring
    if not settings.keys() >= {"in_keys", "out_keys"}:
        return wiring
    taken, given = ([*map(_joined, settings[name])] for name in ("in_keys", "out_keys"))
    if (len(taken), len(given)) != (len(inputs), len(outputs)):
        raise InputError(
            f"{file} lists {len(taken)} inputs and {len(given)} outputs, but the graph has "
            f"{len(inputs)} and {len(outputs)}. Use the file that was written with it."
        )
    names = {key: port.name for key, port in zip(taken, inputs, strict=True)}
    state = {name: given.index(f"next.{x}") for x, name in names.items() if f"next.{x}" in given}
    found = Wiring(
        action_output=given.index("action") if "action" in given else None,
        state=state or None,
        start_flag=names.get("is_init"),
        input_keys={name: key for key, name in names.items()},
    )
    stated = {name: x for name, x in vars(wiring).items() if x is not None}
    return dataclasses.replace(found, **stated)


def _joined(key: Any) -> str:
    return ".".join(map(read_text, key if isinstance(key, list) else [key]))
