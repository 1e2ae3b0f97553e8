"""A stand-in for the Hugging Face Hub, which fills a cache of links as its client does."""

import hashlib
import os
import tempfile
from pathlib import Path

import huggingface_hub


def serve_as_hub(monkeypatch, repository, cache):
    """Every address then stands for the folder `repository`."""
    (cache / "blobs").mkdir(parents=True)

    def snapshot_download(repo, revision, allow_patterns):
        snapshot = Path(tempfile.mkdtemp(dir=cache))
        names = [x.relative_to(repository).as_posix() for x in repository.rglob("*") if x.is_file()]
        for name in huggingface_hub.utils.filter_repo_objects(names, allow_patterns=allow_patterns):
            data, link = (repository / name).read_bytes(), snapshot / name
            blob = cache / "blobs" / hashlib.sha256(data).hexdigest()
            blob.write_bytes(data)
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(os.path.relpath(blob, link.parent))
        return str(snapshot)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
