"""Changed copies of Stable-Baselines3 agents, and the public teachers beside the checkout."""

import base64
import json
import pickle
import zipfile

import pytest

from support.common import ZOO

TEACHERS = ZOO.parent / "teachers"
needs_teachers = pytest.mark.skipif(
    not TEACHERS.is_dir(), reason="the public teachers are not beside the checkout"
)


def repacked(source, target, prefix="", **replaced):
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(target, "w", zipfile.ZIP_DEFLATED) as new:
        for name in old.namelist():
            new.writestr(prefix + name, replaced.get(name, old.read(name)))
    return target


def with_values(model, target, **values):
    """A copy of an agent, with these attributes pickled in place of its own."""
    data = json.loads(zipfile.ZipFile(model).read("data"))
    for name, value in values.items():
        data[name] = {":serialized:": base64.b64encode(pickle.dumps(value)).decode()}
    return repacked(model, target, data=json.dumps(data))
