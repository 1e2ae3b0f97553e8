"""Which checkpoint a run's folder stands for: the one that its library would play."""

import re
from pathlib import Path

from pdjax.formats.checkpoints.settings import INNER_FOLDERS
from pdjax.formats.files import files_in

SUFFIXES = (".pt", ".pth")
_NUMBERED = re.compile(r"(?:model|agent)_(\d+)\.pt|last_.*?_?ep_(\d+)_.*\.pth")


def of_run(folder: Path) -> list[Path]:
    """The best checkpoint, where the library marks one, or else the last. Several, if unsure."""
    inner = [folder / name for name in INNER_FOLDERS if (folder / name).is_dir()]
    files = [file for place in (folder, *inner) for file in files_in(place, *SUFFIXES)]
    steps = {x: int(m[1] or m[2]) for x in files if (m := _NUMBERED.fullmatch(x.name))}
    # rl_games names its best after the run, and starts the names of the others with "last_".
    named = [x for x in files if x.parent.name == "nn" and not x.name.startswith("last_")]
    best = [x for x in files if x.name == "best_agent.pt"] or named
    return best or [file for file, step in steps.items() if step == max(steps.values())]
