"""Fetching a policy from the Hugging Face Hub."""

import re
from pathlib import Path

import huggingface_hub

from pdjax.errors import InputError

_SIDE_FILES = ["*.yml", "*vec*norm*.pkl"]


def download(address: str) -> Path:
    """The local copy of `hf://owner/repo[@revision][/file]`."""
    parts = re.fullmatch(r"hf://([\w.-]+/[\w.-]+)(?:@([^/]+))?(?:/(.*))?", address)
    if parts is None or ".." in (parts[3] or "").split("/"):
        raise InputError("write it as hf://owner/repo, or hf://owner/repo@revision/file.")
    repo, revision, file = parts.groups()
    wanted = [file] if file else ["*.zip", "*.safetensors"]
    try:
        folder = huggingface_hub.snapshot_download(
            repo, revision=revision, allow_patterns=wanted + _SIDE_FILES
        )
    except Exception as error:  # The client raises its transport's errors as well as its own.
        cause = str(error).strip().partition("\n")[0]
        raise InputError(
            f"the Hub did not give it ({cause}). Check the name, your connection and, for a "
            "private repository, HF_TOKEN."
        ) from None
    return Path(folder, file or "")
