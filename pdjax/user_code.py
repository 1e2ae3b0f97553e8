"""`file.py:name`: an object in a Python file that the user has named.

This runs the file. So only text that the user typed may come here, never a name read from a file.
"""

import hashlib
import importlib.util
import re
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from pdjax.errors import InputError, suggest

MODULE_PREFIX = "pdjax_user_"
_REFERENCE = re.compile(r"(?P<file>.+\.py)(:(?P<name>[^/\\:]*))?")


def names_code(text: object) -> bool:
    return isinstance(text, str | Path) and _REFERENCE.fullmatch(str(text)) is not None


def named_object(reference: str | Path) -> Any:
    """The file runs once in a process, so a teacher and a task from one file share its globals."""
    match = _REFERENCE.fullmatch(str(reference))
    assert match is not None
    path, name = Path(match["file"]).expanduser().resolve(), match["name"]
    if not path.is_file():
        raise InputError(f"There is no file {match['file']}.")
    if not name:
        raise InputError(f"Say which object in the file you mean, as in {match['file']}:name.")
    module = _imported(path)
    if not hasattr(module, name):
        public = [x for x in vars(module) if not x.startswith("_")]
        raise InputError(f"{match['file']} defines no {name}. {suggest(name, public)}")
    return getattr(module, name)


def _imported(path: Path) -> ModuleType:
    # Its own name could hide another module. An edited file is a new one.
    name = MODULE_PREFIX + hashlib.sha256(bytes(path) + path.read_bytes()).hexdigest()[:16]
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None
        if str(path.parent) not in sys.path:
            sys.path.append(str(path.parent))  # It stays, for what the file imports later.
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        try:
            # From the source: cached bytecode misses an edit within the same second.
            exec(compile(path.read_bytes(), path, "exec"), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
