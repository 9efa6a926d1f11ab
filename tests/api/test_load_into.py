"""`load_into` and `open_checkpoint`."""

import errno
import os
from argparse import Namespace
from collections import Counter

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch.distributed._shard import sharded_tensor
from torch.distributed._shard.sharding_spec import ChunkShardingSpec
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import ckptcore
from ckptcore import ChunkSpec, SourceError, load_into
from ckptcore.api import torch_fill
from tests.support import ranks, training
from tests.support.tensors import (
    FIXTURES,
    assert_same,
    bytes_read,
    exported,
    flip_bit,
    save_dcp,
    save_hf,
    under,
    weights,
)


def zeros(tensors):
    return {name: torch.zeros_like(tensor) for name, tensor in tensors.items()}


def load_on_ranks(rank, trained):
    want, source = training.expected(trained)["tensors"], trained / "checkpoint"
    model = training.sharded(training.llama(seed=9))
    state = {**training.state_of(model, training.adamw(model)), "step": 0}
    assert load_into(state, source) == ([], ["run.name"])
    assert_same(training.gathered(state), want)
    assert state["step"] == 2
    spec = ChunkShardingSpec(1, ["rank:1/cpu", "rank:0/cpu"])
    head = sharded_tensor.zeros(spec, 37, 32)
    load_into({"lm_head.weight": head}, source, strict=False)
    assert torch.equal(head.local_tensor(), want["model.lm_head.weight"].chunk(2, 1)[1 - rank])


def test_dtensors_and_sharded_tensors(trained):
    ranks.run(load_on_ranks, 2, trained)


def test_a_models_state_dict_from_any_naming(trained, tmp_path):
    model = training.llama(seed=9)
    assert load_into(model.state_dict(), trained / "checkpoint") == ([], [])
    assert_same(model.state_dict(), under("model.", training.expected(trained)["tensors"]))
    want = load_file(FIXTURES / "llama-meta-tp2" / "expected-hf.safetensors")
    state = {"model": zeros(want)}
    load_into(state, FIXTURES / "llama-meta-tp2" / "checkpoint")
    assert_same(state["model"], want)
    training.llama(tie_word_embeddings=True).save_pretrained(tmp_path)
    tied = training.llama(seed=9, tie_word_embeddings=True)
    load_into({"model": tied}, tmp_path)
    assert_same(tied.state_dict(), training.llama(tie_word_embeddings=True).state_dict())


@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("save", [save_dcp, save_hf])
def test_a_rank_reads_only_its_own_shard(tmp_path, save, dim):
    whole = weights(count=1, shape=(512, 4096))
    source, spec = (
        save(whole, tmp_path / "in"),
        ChunkSpec(dim=dim, placements=["rank:3", "rank:0", "rank:1", "rank:2"]),
    )
    want = {name: tensor.chunk(4, dim)[2] for name, tensor in whole.items()}
    load_into(zeros(want), source, sharding=spec, rank=1)  # imports are read too
    state, before = zeros(want), bytes_read()
    load_into(state, source, sharding=spec, rank=1, threads=3)
    assert bytes_read() - before < 1.05 * 2**21
    assert_same(state, want)


def test_add_rounds_once_and_a_tied_weight_gets_it_once(tmp_path):
    diff = weights(count=1)["layer0.weight"]
    tensor = torch.nn.Parameter(weights(1, dtype=torch.bfloat16)["layer0.weight"])
    want = (tensor.float() + diff).bfloat16()
    load_into(
        {"a": tensor, "b": tensor.detach()}, save_hf({"a": diff, "b": diff}, tmp_path), mode="add"
    )
    assert torch.equal(tensor, want)


def test_other_dtypes_and_strides(tmp_path):
    state = {"layer0.weight": torch.zeros(4, 6).T, "layer1.weight": torch.zeros(6, 4).half()}
    load_into(state, save_hf(weights(count=2), tmp_path))
    assert_same(state, weights(count=1) | {"layer1.weight": weights()["layer1.weight"].half()})


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"layer2.weight": torch.zeros(2)}, r"layer2.weight.*\[6, 4\]"),
        ({"layer2.weight": torch.zeros(6, 4, dtype=torch.int32)}, "layer2.weight.*int32"),
        ({"extra": torch.zeros(1)}, "Missing keys: extra"),
    ],
)
def test_a_mismatch_is_an_error_before_anything_changes(tmp_path, change, words):
    state = zeros(weights()) | change
    with pytest.raises(SourceError, match=words):
        load_into(state, save_hf(weights(), tmp_path))
    assert not any(tensor.any() for tensor in state.values())


def test_resize_and_reported_keys(tmp_path):
    tensor, source = torch.zeros(1), save_hf(weights(count=2), tmp_path)
    with pytest.raises(SourceError, match=r"Unexpected keys: layer1\.weight"):
        load_into({"layer0.weight": tensor}, source, resize=True)
    result = load_into(
        {"layer0.weight": tensor, "x": torch.zeros(1)}, source, resize=True, strict=False
    )
    assert (result.missing_keys, result.unexpected_keys) == (["x"], ["layer1.weight"])
    assert torch.equal(tensor, weights()["layer0.weight"])


def test_a_readers_error_arrives_as_itself(tmp_path, monkeypatch):
    tensors = weights(shape=(2000, 700))
    source = save_dcp(tensors, tmp_path / "in")
    fault = OSError(errno.EIO, "the disk is failing")

    def fail(*_):
        raise fault

    with monkeypatch.context() as patch, pytest.raises(OSError) as caught:
        patch.setattr(os, "preadv", fail)
        load_into(zeros(tensors), source, threads=4)
    assert caught.value is fault
    flip_bit(source / "__0_0.distcp", tensors["layer1.weight"][5])
    with pytest.raises(SourceError, match=r"layer1\.weight.*corrupt"):
        load_into(zeros(tensors), source, threads=4)


@pytest.mark.parametrize(
    "index",
    [..., 3, -1, slice(5, 30, 4), (slice(None), 2), (..., slice(-3, None)), slice(9, 2), (1, 2)],
)
def test_slices_equal_torchs(trained, index):
    name = "optimizer.state.lm_head.weight.exp_avg"
    want = training.expected(trained)["tensors"][name]
    lazy = ckptcore.open_checkpoint(trained / "checkpoint").tensors[name]
    assert (lazy.shape, lazy.dtype) == (want.shape, want.dtype)
    assert torch.equal(lazy[index], want[index])
    assert [(part.rank, part.start) for part in lazy.parts] == [(r, (13 * r, 0)) for r in range(3)]


def test_values_arrive_as_plain_data_or_not_at_all(tmp_path):
    values = {"lr": np.float64(0.1), "milestones": Counter([3]), "args": Namespace()}
    torch.save({"model": weights(), **values}, tmp_path / "a.pt")
    state = {"model": zeros(weights()), "lr": 0, "milestones": Counter({3: 0}), "args": None}
    with pytest.raises(SourceError, match="args"):
        load_into(state, tmp_path / "a.pt")
    assert state["lr"] == 0
    del state["args"]
    load_into(state, tmp_path / "a.pt")
    assert (state["lr"], state["milestones"]) == (0.1, {3: 1})


def save_column_shards(rank, folder):
    mesh = init_device_mesh("cpu", (2,))
    wide = distribute_tensor(weights(count=1, shape=(2500, 601))["layer0.weight"], mesh, [Shard(1)])
    writer = dcp.HuggingFaceStorageWriter(str(folder), save_distributed=True)
    dcp.save({"layer0.weight": wide}, storage_writer=writer)


def test_column_shards_go_straight_into_their_rows(convert, tmp_path, out, monkeypatch):
    ranks.run(save_column_shards, 2, source := tmp_path / "in")
    want = weights(count=1, shape=(2500, 601))
    convert(source)
    assert_same(exported(out), want)
    padded = torch.zeros(2500, 700)
    load_into({"layer0.weight": padded[:, 50:651]}, source)
    assert torch.equal(padded, torch.nn.functional.pad(want["layer0.weight"], (50, 49)))

    def fill_after_damage(*arguments, **keywords):
        os.truncate(min(source.rglob("*.safetensors")), 2_000_000)
        torch_fill.fill(*arguments, **keywords)

    monkeypatch.setattr("ckptcore.api.load_into.fill", fill_after_damage)
    with pytest.raises(SourceError, match="cut short"):
        load_into(zeros(want), source)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_damage_is_found_in_a_tensor_that_is_read_by_rows(tmp_path, dtype):
    stored = weights(count=1, shape=(2048, 2048))["layer0.weight"]
    torch.save({"w": stored.T}, tmp_path / "a.pt")
    flip_bit(tmp_path / "a.pt", stored[500])
    with pytest.raises(SourceError, match="corrupt"):
        load_into({"w": torch.zeros(2048, 2048, dtype=dtype)}, tmp_path / "a.pt")
