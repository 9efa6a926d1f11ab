"""What is fuzzed: each parser of ours on arbitrary bytes. Only our own errors may come out."""

import io
import json
import pickle
import shutil
from contextlib import suppress
from functools import cache
from itertools import islice
from pathlib import Path

import numpy as np

from ckptcore import CkptError, Job
from ckptcore.api.convert import convert
from ckptcore.containers import zipwrite
from ckptcore.containers.zipread import Zip
from ckptcore.errors import storage_faults
from ckptcore.job.sharding import Placement, Sharding
from ckptcore.stages.plan import lay_out_export
from ckptcore.storage.base import MemoryFile
from ckptcore.tensors.boxes import Box, slab_boxes
from ckptcore.tensors.reader import Reader

FIXTURES = Path(__file__).parents[1] / "fixtures"
FINDINGS = Path(__file__).parent / "findings"
COLOSSAL = FIXTURES / "colossal-tp2-zero2" / "checkpoint"
SPEC = {
    "workers": ["a", "b"],
    "tensors": {
        "x*": {"dim": 0, "placements": ["rank:1/cuda:0", ["a/cpu", "b"]]},
        "y": {
            "dims": [0, 1],
            "parts": [1, 2],
            "placements": ["a", {"flat": ["a", "b"], "offsets": [0, 1]}],
        },
    },
}


def plan_and_read(source, to="hf"):
    job = Job(source=source, dest=f"{source}.out", select="all", to=to)
    with storage_faults():
        export = lay_out_export(job).conversion.export
        for node in export.tensors.values():
            for box in islice(slab_boxes(node.shape, 4096), 2):
                node.read(box, np.empty(box.shape, node.dtype.carrier), Reader())
    return len(export.tensors)


def members(path):
    data = path.read_bytes()
    archive = Zip(MemoryFile("", data), 0, len(data))
    return {name: archive.read(name, len(data)) for name in archive.members}


def repacked(contents, pickled):
    """A sound zip around another pickle, so that the pickle is reached despite the CRC."""
    listed = [(f"archive/{name}", data) for name, data in {**contents, "data.pkl": pickled}.items()]
    return b"".join(part.data for part in zipwrite.zip_sections(listed))


def _before_zip():
    import torch

    whole, saved = torch.arange(12.0).view(3, 4), io.BytesIO()
    state = {"a": whole, "b": {"view": whole.T[1:], "n": 3}, "c": torch.ones(2).long()}
    torch.save(state, saved, _use_new_zipfile_serialization=False)
    return saved.getvalue()


class Targets:
    """Each target is a method that returns how much it read. `seeds` has a sound input for each."""

    def __init__(self, folder):
        self.folder = folder
        shutil.copytree(COLOSSAL, folder / "colossal")
        convert(
            {
                "source": FIXTURES / "colossal-global" / "checkpoint",
                "dest": folder / "dcp",
                "to": "dcp",
                "ranks": 4,
                "include": ["model.[hn]*", "epoch"],
            }
        )
        self._members = cache(members)
        optimizer = COLOSSAL / "optim-rank0-shard0.bin"
        self.seeds = {
            "zip": (COLOSSAL / "model-rank0-shard0.bin").read_bytes(),
            "prezip": _before_zip(),
            "pickle": self._members(optimizer)["data.pkl"],
            "values": self._with_values(optimizer),
            "colossal": self._members(COLOSSAL / "meta-rank1.bin")["data.pkl"],
            "dcp": (metadata := (folder / "dcp" / ".metadata").read_bytes()),
            "dcp_by_torch": pickle.dumps(pickle.loads(metadata), 4),
            "safetensors": (COLOSSAL.parent / "expected.safetensors").read_bytes(),
            "placement": b"rank:12/cuda:3",
            "spec": json.dumps(SPEC).encode(),
        }

    def _with_values(self, path):
        """A pickle of values of many kinds, and of tensors, without which nothing is exported."""
        values = pickle.dumps({"a": [1, 2.5, {3}, b"x", (None, True)], "b": Path("c")}, 4)
        return self._members(path)["data.pkl"][:-1] + values[2:-1] + b"\x86."  # as a pair

    def fuzz(self, name, data):
        with suppress(CkptError):
            getattr(self, name)(data)

    def _file(self, name, data, source=None, to="hf"):
        (self.folder / name).write_bytes(data)
        return plan_and_read(self.folder / (source or name), to)

    def zip(self, data):
        return self._file("a.pt", data)

    prezip = zip

    def pickle(self, data):
        return self._file(
            "a.pt", repacked(self._members(COLOSSAL / "optim-rank0-shard0.bin"), data), to="dcp"
        )

    values = pickle

    def colossal(self, data):
        return self._file("colossal/meta-rank1.bin", repacked({}, data), "colossal")

    def dcp(self, data):
        return self._file("dcp/.metadata", data, "dcp")

    dcp_by_torch = dcp  # in torch's protocol, which takes the unpickler's short cut

    def safetensors(self, data):
        return self._file("a.safetensors", data)

    def placement(self, data):
        return Placement.parse(data.decode(errors="replace")).rank(["a"])

    def spec(self, data):
        sharding = Sharding.parse(_json(data))
        cuts = (spec.cut(Box.whole((5, 4)), sharding.world()) for spec in sharding.tensors.values())
        return sum(map(len, cuts))


def _json(data):
    with suppress(ValueError, RecursionError):
        return json.loads(data)
