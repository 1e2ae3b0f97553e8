"""Steps as one C99 file and its header."""

import math
import re
from pathlib import Path
from typing import NamedTuple

from pdjax.formats.authorship import MARK, with_checksum
from pdjax.formats.export import c_functions, c_steps
from pdjax.formats.export.c_program import Program, Vector
from pdjax.formats.export.c_text import can_include, comment, identifier, word
from pdjax.formats.export.layout import fields, flat_size, memory_size
from pdjax.formats.export.steps import Step
from pdjax.policy.policy import Policy
from pdjax.policy.spaces import Discrete

_LIBM = re.compile(
    r"\b(atan|ceil|cos|erfc?|exp|fabs|floor|log|log1p|nearbyint|pow|sin|sqrt)f\(",
)


def header_path(source: Path) -> Path:
    """Beside the source, and of the same name if `#include` can spell that."""
    stem = source.stem if can_include(source.name) else identifier(source.stem)
    return source.with_name(f"{stem}.h")


def write(policy: Policy, steps: list[Step], path: Path) -> tuple[dict[Path, bytes], int]:
    """The source for `path` and its header, and the bytes of weights and other tables."""
    c = Program()
    obs = Vector("obs", flat_size(policy.observation_space), local=False)
    result = c_steps.apply_all(c, obs, steps)
    c.each(result.size, f"action[i] = {result.name}[i];")
    name, body = identifier(path.stem), "\n".join(c.lines)
    functions = _functions(name, body, memory_size(policy))
    code = c_functions.definitions(c.activations, body)
    code += [f"{each.signature}\n{{\n{each.body}\n}}" for each in functions]
    needs_libm = bool(_LIBM.search("".join(code)))
    includes = "#include <math.h>\n" * needs_libm + "#include <stddef.h>\n#include <stdint.h>"
    banner = comment(f"{MARK}: a policy{f' for {policy.task}' if policy.task else ''}.")
    texts = {
        path: [banner, f'#include "{header_path(path).name}"', includes, *c.tables, *code],
        header_path(path): [banner, *_header(policy, name, functions)],
    }
    files = {file: with_checksum(("\n\n".join(x) + "\n\n").encode()) for file, x in texts.items()}
    return files, c.weight_bytes


class _Function(NamedTuple):
    about: str
    signature: str
    body: str


def _functions(name: str, body: str, memory: int) -> list[_Function]:
    about = "The deterministic action for one raw observation."
    if not memory:
        signature = f"void {name}_act(const float *obs, float *action)"
        return [_Function(f"{about} It keeps no state.", signature, body)]
    return [
        _Function(
            "Call this at the start of each episode.",
            f"void {name}_reset(float *memory)",
            f"    for (int32_t i = 0; i < {memory}; ++i) memory[i] = 0.0f;",
        ),
        _Function(
            f"{about} It updates the memory in place.",
            f"void {name}_step(const float *obs, float *memory, float *action)",
            body,
        ),
    ]


def _header(policy: Policy, name: str, functions: list[_Function]) -> list[str]:
    prefix, guard = name.upper(), f"PDJAX_{name}_H"
    seen, acted = policy.observation_space, policy.action_space
    parts = [f"#define {prefix}_OBS_SIZE {flat_size(seen)}"]
    taken: set[str] = set()
    for keys, space, offset, size in fields(seen):
        where = "".join(f"[{key!r}]" for key in keys)
        parts.append(comment(f"obs{where}: {space}.{_meaning(isinstance(space, Discrete))}"))
        if keys:
            label = _unique(word("_".join(map(str, keys))).upper() or "PART", taken)
            parts.append(f"#define {prefix}_OBS_{label}_OFFSET {offset}")
            parts.append(f"#define {prefix}_OBS_{label}_SIZE {size}")
    if policy.has_memory:
        parts.append(f"#define {prefix}_MEMORY_SIZE {memory_size(policy)}")
    return [
        f"#ifndef {guard}\n#define {guard}",
        "\n".join(parts),
        f"#define {prefix}_ACTION_SIZE {math.prod(acted.shape)}\n"
        + comment(f"action: {acted}.{_meaning(isinstance(acted, Discrete))}"),
        '#ifdef __cplusplus\nextern "C" {\n#endif',
        *(f"{comment(each.about)}\n{each.signature};" for each in functions),
        "#ifdef __cplusplus\n}\n#endif",
        "#endif",
    ]


def _meaning(discrete: bool) -> str:
    return " Each choice is its number, as a float." if discrete else ""


def _unique(label: str, taken: set[str]) -> str:
    candidates = (label if n == 1 else f"{label}_{n}" for n in range(1, len(taken) + 2))
    chosen = next(candidate for candidate in candidates if candidate not in taken)
    taken.add(chosen)
    return chosen
