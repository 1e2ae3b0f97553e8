"""Running what was exported, on `[N, inputs]` floats, as its user would."""

import os
import shlex
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from pdjax.errors import InputError

C_FLAGS = ("-std=c99", "-pedantic", "-O2", "-Wall", "-Wextra", "-Werror")
_MAIN = """\
#include <stdio.h>

void {function}(const float *obs, float *action);

int main(void)
{{
    static float obs[{inputs}], action[{outputs}];
    FILE *in = fopen("obs.bin", "rb"), *out = fopen("action.bin", "wb");
    while (in && out && fread(obs, sizeof obs, 1, in) == 1) {{
        {function}(obs, action);
        if (fwrite(action, sizeof action, 1, out) != 1) return 1;
    }}
    return !in || !out || fclose(in) || fclose(out);
}}
"""


class NoCompiler(Exception):
    """Nothing here builds a C program that also runs here."""


def run_onnx(model: bytes, obs: np.ndarray) -> np.ndarray:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    shaped = obs.reshape(len(obs), *session.get_inputs()[0].shape[1:])
    return np.asarray(session.run(["action"], {"obs": shaped})[0])


def compiler() -> str:
    return os.environ.get("CC", "").strip() or "cc"


def run_c(files: dict[Path, bytes], function: str, obs: np.ndarray, outputs: int) -> np.ndarray:
    """`files` are a source, then its header."""
    (_, source), (header_path, header) = files.items()
    main = _MAIN.format(function=function, inputs=obs.shape[1], outputs=outputs)
    with tempfile.TemporaryDirectory(prefix="pdjax-") as name:
        folder = Path(name)
        (folder / header_path.name).write_bytes(header)
        obs.tofile(folder / "obs.bin")
        if failure := _build_and_run(folder, {"policy.c": source, "main.c": main.encode()}):
            if _build_and_run(folder, {"main.c": b"int main(void) { return 0; }\n"}):
                raise NoCompiler
            raise InputError(f"The C failed its check with {compiler()}: {failure}")
        return np.fromfile(folder / "action.bin", np.float32).reshape(len(obs), outputs)


def _build_and_run(folder: Path, sources: dict[str, bytes]) -> str | None:
    """What went wrong, if anything."""
    for name, text in sources.items():
        (folder / name).write_bytes(text)
    program = str(folder / "check.exe")
    try:
        files = [str(folder / name) for name in sources]
        build = [*shlex.split(compiler()), *C_FLAGS, *files, "-o", program, "-lm"]
        subprocess.run(build, capture_output=True, check=True)
        subprocess.run([program], cwd=folder, capture_output=True, check=True)
    except subprocess.CalledProcessError as error:
        return f"exit status {error.returncode}. {error.stderr.decode(errors='replace')[:1000]}"
    except (OSError, ValueError) as error:
        return str(error)
    return None
