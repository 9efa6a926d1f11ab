"""Checkpoints of whole tensors: safetensors and plain `torch.save`."""

import argparse
import json
import os

import pytest
import torch
from safetensors.torch import save_file

import ckptcore
from tests.support import training
from tests.support.tensors import assert_same, exported, flip_bit, save_hf, weights


def indexed(folder, names, index, save):
    folder.mkdir()
    owners = dict(zip(weights(), names, strict=True))
    for name, file in owners.items():
        save({name: weights()[name]}, folder / file)
    (folder / index).write_text(json.dumps({"metadata": {}, "weight_map": owners}))
    return folder


LAYOUTS = [
    ("model-0000{}-of-00003.safetensors", "model.safetensors.index.json", save_file),
    ("pytorch_model-0000{}-of-00003.bin", "pytorch_model.bin.index.json", torch.save),
    ("pytorch_model-stage-00001-shard-0000{}.bin", "pytorch_model.bin.index.json", torch.save),
    ("model-0000{}.safetensors", "model.safetensors.index.ema.json", save_file),
]


@pytest.mark.parametrize(("pattern", "index", "save"), LAYOUTS)
def test_indexed_shards(convert, tmp_path, out, pattern, index, save):
    source = indexed(tmp_path / "in", [pattern.format(i) for i in (1, 2, 3)], index, save)
    (source / "pytorch_optim.bin.index.json").write_text("{}")
    convert(source, "--verify", "source")
    assert_same(exported(out), weights())
    (source / pattern.format(2)).unlink()
    error = convert(source, "--overwrite", code=3).err
    assert pattern.format(2) in error and "layer1.weight" in error


def test_an_index_cannot_leave_its_folder(convert, tmp_path):
    names = ["a.safetensors", "../b.safetensors", str(tmp_path / "c.safetensors")]
    source = indexed(tmp_path / "in", names, "model.safetensors.index.json", save_file)
    assert "outside" in convert(source, code=3).err


def test_a_leftover_file_beside_an_index_is_an_ambiguity(convert, tmp_path, out):
    pattern, index, save = LAYOUTS[0]
    source = indexed(tmp_path / "in", [pattern.format(i) for i in (1, 2, 3)], index, save)
    save_hf(weights(seed=1), source)
    assert "left over" in convert(source, code=2).err
    convert(source / index)
    assert_same(exported(out), weights())


def test_a_short_safetensors_file(convert, tmp_path):
    path = save_hf(weights(), tmp_path / "in") / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-1])
    assert "layer2.weight" in convert(path, code=3).err


def test_the_hub_caches_symlinks_and_odd_paths(convert, tmp_path, monkeypatch):
    model, snapshot = training.llama(), tmp_path / "模型 [v1] *" / "snapshots" / "abc"
    model.save_pretrained(snapshot, max_shard_size="30kB")
    (blobs := snapshot.parents[1] / "blobs").mkdir()
    for number, path in enumerate(list(snapshot.iterdir())):
        path.rename(blobs / str(number))
        path.symlink_to(f"../../blobs/{number}")
    monkeypatch.setenv("HOME", str(tmp_path))
    dest = tmp_path / "вывод (1) [a]"
    convert(f"~/{snapshot.relative_to(tmp_path)}/", "--verify", "model", dest=dest)
    assert_same(exported(dest), model.state_dict())
    assert not any(path.is_symlink() for path in dest.iterdir())


@pytest.mark.parametrize(
    ("file", "key"),
    [
        ("a.pt", None),
        ("a.pth", "model"),
        ("epoch=3.ckpt", "state_dict"),
        ("pytorch_model.bin", None),
    ],
)
def test_views_of_shared_storages(convert, tmp_path, out, file, key):
    base = torch.arange(60.0).reshape(6, 10)
    tagged = base[2].clone()
    tagged._has_been_cloned = True
    state = {
        "whole": base,
        "again": base,
        "corner": base[1:4, 2:9:3],
        "expanded": base[0].expand(3, 10),
        "parameter": torch.nn.Parameter(base.T),
        "tagged": tagged,
    }
    extra = {"args": argparse.Namespace(lr=1), "optimizer_states": [{"state": {0: {"m": base}}}]}
    (tmp_path / "in").mkdir()
    torch.save({key: state, **extra} if key else state, tmp_path / "in" / file)
    convert(tmp_path / "in", "--verify", "source")
    assert_same(exported(out), state)


def test_a_flipped_bit_outside_the_exported_view_is_found(convert, tmp_path):
    base = torch.arange(60.0)
    torch.save({"w": base[:10]}, tmp_path / "a.pt")
    flip_bit(tmp_path / "a.pt", base[50:])
    assert "a.pt is corrupt" in convert(tmp_path / "a.pt", code=3).err


@pytest.mark.parametrize(
    ("save", "words"),
    [
        (lambda p: torch.save(torch.nn.Linear(2, 2), p), "state_dict()"),
        (lambda p: torch.save({**weights(), "s.weight": torch.eye(2).to_sparse()}, p), "s.weight"),
        (lambda p: p.write_text("version https://git-lfs.github.com/spec/v1"), "git lfs pull"),
        (lambda p: p.write_bytes(b""), "cut short"),
    ],
)
def test_what_is_refused_by_name(convert, tmp_path, save, words):
    save(tmp_path / "a.pt")
    assert words in convert(tmp_path / "a.pt", code=3).err


def test_archives_past_4_gb_are_read_and_written(tmp_path):
    huge = torch.empty(2**32 + 64, dtype=torch.uint8)  # untouched pages take no memory
    huge[-3:] = torch.tensor([1, 2, 3])
    with torch.serialization.skip_data():  # a sparse file: torch's own headers, without the data
        torch.save({"huge": huge, "after": torch.zeros(5)}, tmp_path / "a.pt")
    tensors = ckptcore.open_checkpoint(tmp_path / "a.pt").tensors
    assert tensors["huge"].shape == huge.shape and tensors["after"].shape == (5,)

    from ckptcore.containers import torchzip
    from ckptcore.containers.layout import RawBytes, TensorBytes
    from ckptcore.tensors.dtypes import U8
    from ckptcore.tensors.views import Tiled

    nodes = {"huge": Tiled(U8, (len(huge),), (), 0, 0), "after": Tiled(U8, (3,), (), 0, 0)}
    with (tmp_path / "b.pt").open("wb") as file:
        for part in torchzip.save({name: TensorBytes.whole(name, n) for name, n in nodes.items()}):
            if not isinstance(part, RawBytes):
                file.seek(part.nbytes - 3, os.SEEK_CUR)
            file.write(part.data if isinstance(part, RawBytes) else b"\1\2\3")
    loaded = torch.load(tmp_path / "b.pt", mmap=True)
    assert loaded["huge"].shape == huge.shape
    assert loaded["huge"][-3:].tolist() == loaded["after"].tolist() == [1, 2, 3]
    assert ckptcore.open_checkpoint(tmp_path / "b.pt").tensors["huge"][-3:].tolist() == [1, 2, 3]


def test_other_weights_nearby_are_listed_or_named(convert, tmp_path):
    (tmp_path / "run" / "step_100").mkdir(parents=True)
    for path in ("final.pt", "step_100/ckpt.pt"):
        torch.save(weights(), tmp_path / "run" / path)
    assert "2 checkpoints" in convert(tmp_path / "run", code=2).err
    save_file(weights(), save_hf(weights(), tmp_path / "two") / "model_1.safetensors")
    assert "model_1.safetensors" in convert(tmp_path / "two").out
