"""Making, loading and comparing tensors with torch and the safetensors library alone."""

import hashlib
import json
import os
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file

from ckptcore.util.child import end_idle

FIXTURES = Path(__file__).parents[1] / "fixtures"


def raw(tensor):
    return tensor.detach().contiguous().reshape(-1).view(torch.uint8).numpy().tobytes()


def assert_same(got, want):
    assert sorted(got) == sorted(want)
    for name, tensor in want.items():
        assert (got[name].dtype, got[name].shape) == (tensor.dtype, tensor.shape), name
        assert raw(got[name]) == raw(tensor), name


def exported(folder):
    files = sorted(Path(folder).glob("*.safetensors"))
    return {name: tensor for file in files for name, tensor in load_file(file).items()}


def digests(folder, glob="*.safetensors"):
    return {p.name: hashlib.sha256(p.read_bytes()).hexdigest() for p in Path(folder).glob(glob)}


def weights(seed=0, count=3, shape=(6, 4), dtype=torch.float32):
    generator = torch.Generator().manual_seed(seed)
    return {
        f"layer{i}.weight": torch.randn(shape, generator=generator).to(dtype) for i in range(count)
    }


def under(prefix, tensors):
    return {n.removeprefix(prefix): t for n, t in tensors.items() if n.startswith(prefix)}


def save_dcp(state, folder, **writer):
    with warnings.catch_warnings(action="ignore"):
        dcp.save(state, storage_writer=dcp.FileSystemWriter(folder, **writer), no_dist=True)
    return folder


def load_dcp(folder):
    """Every entry under its flat name, by stock torch."""
    stored = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata
    state = {
        name: torch.empty(item.size, dtype=item.properties.dtype) if hasattr(item, "size") else None
        for name, item in stored.items()
    }
    with warnings.catch_warnings(action="ignore"):
        dcp.load(state, checkpoint_id=folder, no_dist=True)
    return state


def save_hf(tensors, folder, config=None):
    folder.mkdir(parents=True, exist_ok=True)
    save_file(
        {name: t.contiguous().clone() for name, t in tensors.items()}, folder / "model.safetensors"
    )
    if config:
        (folder / "config.json").write_text(json.dumps(config))
    return folder


def flip_bit(path, inside):
    """Damage the first place in a file that holds the bytes of the tensor `inside`."""
    data = bytearray(path.read_bytes())
    data[data.index(raw(inside))] ^= 1
    path.write_bytes(data)


def bytes_read():
    """By this process so far, as the kernel counts them."""
    end_idle()  # or an earlier test's child would end at some later moment, and add its reads
    return int(Path("/proc/self/io").read_text().split()[1])


def require(found, reason):
    """Skip for a user who lacks a program, but never in CI."""
    if not found:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    return found


def saved_long_ago(folder):
    """Files that are written one after another may well have the same time."""
    for path in folder.rglob("*"):
        os.utime(path, (1e9, 1e9))
