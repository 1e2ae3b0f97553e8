"""Writes changed_checkpoints_version_1.zip.

Run it with the package of release dc48daf and this folder's parent on the path.
"""

import contextlib
import shutil
import tempfile
from pathlib import Path

from support.golden_host_jobs import changed_jobs
from support.host_tasks import Slide


def interrupt(stage, policy):
    if stage.samples > 300:
        raise KeyboardInterrupt


with tempfile.TemporaryDirectory() as scratch:
    for kind, job in changed_jobs(Slide).items():
        with contextlib.suppress(KeyboardInterrupt):
            job(checkpoint=Path(scratch, kind), checkpoint_seconds=0, callback=interrupt)
    shutil.make_archive(Path(__file__).parent / "changed_checkpoints_version_1", "zip", scratch)
