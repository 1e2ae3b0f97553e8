"""Reading the YAML settings that training libraries write, as data and within limits."""

from pathlib import Path
from typing import Any

import yaml

from pdjax.errors import InputError
from pdjax.formats.files import read_input
from pdjax.formats.limits import MAX_NESTING, contents, require_small_tree, require_within

_MAX_YAML_BYTES, _MAX_EXPANDED_YAML = 2**18, 2**20


class _Loader(yaml.SafeLoader):
    """Reads ordered dicts and tuples; any other Python tag is kept as its name."""


def _python_tag(loader: yaml.SafeLoader, name: str, node: Any) -> Any:
    if name == "object/apply:collections.OrderedDict":
        return dict(*loader.construct_sequence(node, deep=True))
    return loader.construct_sequence(node, deep=True) if name == "tuple" else name


_Loader.add_multi_constructor("tag:yaml.org,2002:python/", _python_tag)


def read_yaml(path: Path) -> dict[str, Any]:
    data = read_input(path, _MAX_YAML_BYTES)
    try:
        _check_expansion(data)
        settings = dict(yaml.load(data, _Loader) or {})
        require_small_tree(settings, contents, _MAX_EXPANDED_YAML)  # Aliases nest too.
        return settings
    except (yaml.YAMLError, ValueError, TypeError) as error:
        cause = " ".join(str(error).split())
        raise InputError(f"{path} is not valid YAML settings ({cause}). Restore it.") from None


def _check_expansion(data: bytes) -> None:
    """Bound the nesting, and the size that the settings have with each alias spelt out."""
    size, anchored, opened = 0, {}, []
    for event in yaml.parse(data):
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, size))
            size += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = opened.pop()
            anchored[anchor] = size - start
        elif isinstance(event, yaml.ScalarEvent):
            anchored[event.anchor] = 1 + len(event.value) + len(event.tag or "")
            size += anchored[event.anchor]
        elif isinstance(event, yaml.AliasEvent):
            if event.anchor not in anchored:
                raise ValueError(f"the alias {event.anchor} is undefined, or inside itself")
            size += anchored[event.anchor]
        require_within("levels of nesting", len(opened), MAX_NESTING)
        require_within("characters with its aliases spelt out", size, _MAX_EXPANDED_YAML)
