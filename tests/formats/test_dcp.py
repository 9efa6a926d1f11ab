import pickle
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed._shard import sharded_tensor
from torch.distributed._shard.sharding_spec import ChunkShardingSpec
from torch.distributed.checkpoint._extension import ZStandard
from torch.distributed.checkpoint.filesystem import SerializationFormat
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers import AutoModelForCausalLM

import ckptcore
from tests.support import ranks, training
from tests.support.tensors import assert_same, digests, exported, flip_bit, save_dcp, under, weights

WHOLE = training.llama().state_dict()


def write_topologies(rank, folder):
    fsdp = training.sharded(training.llama()).state_dict()
    writers = {
        "threads": {"thread_count": 3},
        "file-per-item": {"single_file_per_rank": False},
        "safetensors": {"serialization_format": SerializationFormat.SAFETENSORS},
        "zstd": {"_extensions": [ZStandard()]},
    }
    for name, options in writers.items():
        writer = dcp.FileSystemWriter(folder / name, **options)
        dcp.save({"model": fsdp, "step": 7}, storage_writer=writer)
    dcp.save({"model": fsdp}, checkpoint_id=folder / "per-rank", use_collectives=False)
    dcp.save({"model": WHOLE}, checkpoint_id=folder / "replicas", use_collectives=False)
    apart = {"model": {"w": torch.full((3,), float(rank == 2))}}
    dcp.save(apart, checkpoint_id=folder / "apart", use_collectives=False)
    dcp.save(
        fsdp,
        storage_writer=dcp.HuggingFaceStorageWriter(
            str(folder / "hf-ranks"), save_distributed=True
        ),
    )
    dcp.save({"model": dict(list(WHOLE.items())[rank::4])}, checkpoint_id=folder / "pipeline")

    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    dcp.save(training.sharded(training.llama(), mesh).state_dict(), checkpoint_id=folder / "hsdp")
    model = training.llama()
    for layer in model.model.layers:
        plan = {"up_proj": ColwiseParallel(), "down_proj": RowwiseParallel()}
        parallelize_module(layer.mlp, mesh["tp"], plan)
    dcp.save(training.sharded(model, mesh["dp"]).state_dict(), checkpoint_id=folder / "fsdp-tp")

    chunked = {}
    for name, tensor in WHOLE.items():
        spec = ChunkShardingSpec(tensor.ndim - 1, [f"rank:{r}/cpu" for r in (2, 0, 3, 1)])
        chunked[name] = sharded_tensor.empty(spec, tensor.shape)
        for shard in chunked[name].local_shards():
            start, size = shard.metadata.shard_offsets[-1], shard.metadata.shard_sizes[-1]
            shard.tensor.copy_(tensor[..., start : start + size])
    dcp.save(chunked, checkpoint_id=folder / "sharded-tensor")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dcp")
    ranks.run(write_topologies, 4, folder)
    training.llama().config.save_pretrained(folder / "assets")
    return folder


KINDS = "threads file-per-item safetensors zstd per-rank replicas hf-ranks pipeline hsdp fsdp-tp"


@pytest.mark.parametrize("kind", [*KINDS.split(), "sharded-tensor"])
def test_every_topology_gives_the_same_file(convert, saved, tmp_path, out, kind):
    convert(saved / kind, "--verify", "source", "--assets", saved / "assets")
    assert_same(exported(out), WHOLE)
    convert(save_dcp(WHOLE, tmp_path / "plain"), "--workers", "1", dest=tmp_path / "other")
    assert digests(out) == digests(tmp_path / "other")


def test_a_training_run_gives_the_trainers_logits(convert, trained, out):
    convert(trained / "checkpoint", "--max-shard-size", "20kB")
    want = training.expected(trained)
    assert_same(exported(out), under("model.", want["tensors"]))
    assert torch.equal(
        AutoModelForCausalLM.from_pretrained(out)(training.IDS).logits, want["logits"]
    )


@pytest.mark.parametrize("kind", ["threads", "safetensors", "zstd"])
def test_values_are_read(saved, kind):
    assert dict(ckptcore.open_checkpoint(saved / kind).values) == {"step": 7}


@pytest.mark.parametrize("options", [{}, {"_extensions": [ZStandard()]}])
def test_odd_tensors(convert, tmp_path, out, options):
    base = torch.arange(120.0).reshape(2, 3, 4, 5)
    state = {
        "scalar": torch.tensor(-0.0),
        "empty": torch.empty(0, 4),
        "transposed": base[0, 0].clone().T,
        "channels_last": base.contiguous(memory_format=torch.channels_last),
        "window": base[1, 1:, ::2],
        "fp8": torch.arange(256, dtype=torch.uint8).view(torch.float8_e5m2),
        "bool": base > 50,
        "int": torch.tensor([-(2**63), 2**63 - 1]),
        "complex": torch.tensor([1 + 2j]),
        "large": torch.arange(1500 * 1001.0).reshape(1500, 1001).T,
    }
    source = save_dcp(state, tmp_path / "in", **options)
    convert(source, "--verify", "source", "--memory", "8MB", "--no-check-finite")  # fp8 has NaNs
    assert_same(exported(out), state)


def test_replicas_are_compared(convert, saved, out):
    assert convert(saved / "replicas", "--json").json["savings"]["replica_bytes"] == 3 * sum(
        tensor.nbytes for tensor in WHOLE.values()
    )
    error = convert(saved / "apart", "--overwrite", code=3).err
    assert all(word in error for word in ("Tensor w", "__2_0.distcp", "replicas differ"))
    convert(saved / "apart", "--overwrite", "--replicas", "first", "--verify", "source")
    assert_same(exported(out), {"w": torch.zeros(3)})


def edit_metadata(folder, change):
    metadata = pickle.loads((folder / ".metadata").read_bytes())
    change(metadata)
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))


@pytest.mark.parametrize("protocol", [2, 4])
def test_metadata_of_older_torch(convert, trained, tmp_path, out, protocol):
    source = shutil.copytree(trained / "checkpoint", tmp_path / "in")
    metadata = pickle.loads((source / ".metadata").read_bytes())
    del metadata.__dict__["storage_meta"], metadata.__dict__["version"]
    data = pickle.dumps(metadata, protocol)
    if protocol == 2:  # where torch 2.1 kept these
        old = b"torch.distributed._shard.sharded_tensor.metadata\n"
        for name in (b"TensorProperties", b"_MEM_FORMAT_ENCODING"):
            new = b"torch.distributed.checkpoint.metadata\n" + name
            assert new in data
            data = data.replace(new, old + name.lstrip(b"_"))
    (source / ".metadata").write_bytes(data)
    convert(source, "--verify", "source")
    assert_same(exported(out), under("model.", training.expected(trained)["tensors"]))


def test_a_save_without_crcs(convert, tmp_path, out):
    torch.serialization.set_crc32_options(False)
    try:
        source = save_dcp(weights(), tmp_path / "in")
    finally:
        torch.serialization.set_crc32_options(True)
    convert(source)
    assert_same(exported(out), weights())


NORM = "model.model.norm.weight"


def hole(folder):
    edit_metadata(folder, lambda m: m.state_dict_metadata[NORM].chunks.pop(1))


def overlap(folder):
    def change(metadata):
        metadata.state_dict_metadata[NORM].chunks[0].sizes = torch.Size([12])

    edit_metadata(folder, change)


def escape(folder):
    def change(metadata):
        for info in metadata.storage_data.values():
            info.relative_path = f"../{folder.name}/{info.relative_path}"

    edit_metadata(folder, change)


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda f: (f / "__1_0.distcp").unlink(), ["__1_0.distcp is missing", "Tensor"]),
        (
            lambda f: (f / "__1_0.distcp").write_bytes(b"PK"),
            ["__1_0.distcp is cut short", "Tensor"],
        ),
        (lambda f: (f / ".metadata").unlink(), [".metadata"]),
        (lambda f: (f / ".metadata").write_bytes(b"\x80\x04"), [".metadata is damaged"]),
        (hole, [NORM, "hole at index [11]", "distcp"]),
        (overlap, [NORM, "overlap at index [11]", "__0_0.distcp"]),
        (escape, ["outside the checkpoint's folder"]),
    ],
)
def test_damage_is_named(convert, trained, tmp_path, damage, words):
    source = shutil.copytree(trained / "checkpoint", tmp_path / "in")
    damage(source)
    error = convert(source, code=3).err
    assert all(word in error for word in words), error


@pytest.mark.parametrize("options", [(), ("--dtype", "bf16"), ("--to", "dcp", "--ranks", "3")])
@pytest.mark.parametrize("rows", [4, 6000])
def test_a_flipped_bit_is_named(convert, tmp_path, options, rows):
    tensors = weights(shape=(rows, 700), count=2)
    source = save_dcp(tensors, tmp_path / "in")
    flip_bit(source / "__0_0.distcp", tensors["layer1.weight"][-1])
    error = convert(source, *options, code=3).err
    assert "layer1.weight" in error and "__0_0.distcp is corrupt" in error


@pytest.mark.parametrize(
    ("kind", "file", "words"),
    [
        ("per-rank", "__1.metadata", "missing rank 1"),
        ("per-rank", "__3.metadata", "missing rank 3"),
        ("hf-ranks", "shard-00002-model-00001-of-00001.safetensors", "hole"),
        ("hf-ranks", "shard-00004-model-00001-of-00001.safetensors", "config.json makes it"),
    ],
)
def test_a_lost_rank(convert, saved, tmp_path, kind, file, words):
    source = shutil.copytree(saved / kind, tmp_path / "in")
    (source / file).unlink()
    assert words in convert(source, "--assets", saved / "assets", code=3).err
