"""Fetching a policy from the Hugging Face Hub."""

import glob
import re
from pathlib import Path

import huggingface_hub

from pdjax.errors import InputError

_POLICIES = ["*.zip", "*.safetensors", "*.onnx", "*.pt", "*nn/*.pth"]
_ONNX_WEIGHTS = ["*.data", "*.onnx_data"]
_BRAX = ["*_network_config.json", "*_METADATA", "*_sharding", "*.ocdbt", "*commit_success.txt"]
_BRAX += ["d/*", "*/d/*", "*array_metadatas/*"]
_SIDE_FILES = ["*.yml", "*.yaml", "*.pdjax.json", "*vec*norm*.pkl"]


def download(address: str) -> tuple[Path, str]:
    """The local copy of the repository in `hf://owner/repo[@revision][/file]`, and that file."""
    parts = re.fullmatch(r"hf://([\w.-]+/[\w.-]+)(?:@([^/]+))?(?:/(.*))?", address)
    if parts is None or ".." in (parts[3] or "").split("/"):
        raise InputError("write it as hf://owner/repo, or hf://owner/repo@revision/file.")
    repo, revision, file = parts[1], parts[2], (parts[3] or "").strip("/")
    try:
        folder = huggingface_hub.snapshot_download(
            repo, revision=revision, allow_patterns=_patterns(file)
        )
    except Exception as error:  # The client raises its transport's errors as well as its own.
        cause = str(error).strip().partition("\n")[0]
        raise InputError(
            f"the Hub did not give it ({cause}). Check the name, your connection and, for a "
            "private repository, HF_TOKEN."
        ) from None
    return Path(folder), file


def _patterns(file: str) -> list[str]:
    """`file` may also be a folder, or lack its ".zip"."""
    wanted = [*map(_in_any_case, _POLICIES + _ONNX_WEIGHTS), *_BRAX]
    if file:
        name = glob.escape(file)
        wanted = [name, name + _in_any_case(".zip"), *(f"{name}/{x}" for x in wanted)]
        wanted += _ONNX_WEIGHTS if file.lower().endswith(".onnx") else []
    return [*wanted, *map(_in_any_case, _SIDE_FILES)]


def _in_any_case(pattern: str) -> str:
    return re.sub("[a-z]", lambda letter: f"[{letter[0]}{letter[0].upper()}]", pattern)
