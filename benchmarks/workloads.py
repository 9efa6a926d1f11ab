"""`python -m benchmarks.workloads NAME FOLDER` writes one benchmark checkpoint.

The large ones have the shapes of Llama 3.2 1B, and come from the real writers on gloo ranks.
"""

import io
import json
import os
import pickle
import sys
from functools import cache, partial
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from huggingface_hub import save_torch_state_dict
from safetensors.torch import load_file, save_file
from torch.distributed import tensor as dtensor
from torch.distributed.checkpoint import metadata as meta
from torch.distributed.checkpoint.filesystem import _StorageInfo
from torch.distributed.device_mesh import init_device_mesh
from transformers import LlamaConfig, LlamaForCausalLM

from benchmarks import experts, megatron
from ckptcore.formats.registry import namings
from ckptcore.models.names.templates import fill
from tests.support import ranks
from tests.support.wide_dcp import save_tiles, tiles

RANKS, WIDE = 4, 32


def config(layers):
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "vocab_size": 128256}
    heads = {"num_attention_heads": 32, "num_key_value_heads": 8}
    return LlamaConfig(**sizes, **heads, num_hidden_layers=layers, tie_word_embeddings=True)


def shapes(layers):
    with torch.device("meta"):
        return {n: p.shape for n, p in LlamaForCausalLM(config(layers)).named_parameters()}


def noise(shape, dtype, mesh, *placements):
    tensor = dtensor.empty(shape, dtype=dtype, device_mesh=mesh, placements=placements)
    tensor.to_local().uniform_(-1, 1)
    return tensor


def fsdp_with_adam(rank, folder):
    torch.manual_seed(rank)
    mesh = init_device_mesh("cpu", (RANKS,))
    model = {
        n: noise(shape, torch.float32, mesh, dtensor.Shard(0)) for n, shape in shapes(4).items()
    }
    moments = {name: {"exp_avg": t, "exp_avg_sq": t} for name, t in model.items()}
    dcp.save({"model": model, "optimizer": {"state": moments}}, checkpoint_id=folder)


def fsdp_with_tp(rank, folder, writer):
    torch.manual_seed(rank)
    mesh, state = init_device_mesh("cpu", (2, 2)), {}
    for name, shape in shapes(16).items():
        split = dtensor.Shard(int("o_proj" in name or "down_proj" in name))
        second = split if len(shape) > 1 else dtensor.Replicate()
        state[name] = noise(shape, torch.bfloat16, mesh, dtensor.Shard(0), second)
    dcp.save(state, storage_writer=writer(str(folder)))


def wide_fsdp(rank, folder):
    torch.manual_seed(rank)
    mesh = init_device_mesh("cpu", (WIDE,))
    state = {
        n: noise(shape, torch.bfloat16, mesh, dtensor.Shard(0)) for n, shape in shapes(16).items()
    }
    dcp.save(state, checkpoint_id=folder)
    if rank == 0:
        config(16).save_pretrained(folder)


def zero_3(rank, folder):
    os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # it would compile for a minute
    with torch.device("meta"):
        model = LlamaForCausalLM(config(4)).bfloat16()
    model.to_empty(device="cpu").tie_weights()
    for tensor in (*model.parameters(), *model.buffers()):
        tensor.data.uniform_(-0.02, 0.02)
    zero = {"stage": 3, "reduce_bucket_size": 10**7, "sub_group_size": 10**8}
    settings = {
        "train_micro_batch_size_per_gpu": 1,
        "bf16": {"enabled": True},
        "zero_optimization": zero,
    }
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=settings)
    ids = torch.tensor([[1, 2]])
    engine.backward(engine(ids, labels=ids).loss)
    engine.step()
    engine.save_checkpoint(folder)


def meta_tp(folder):
    """Meta publishes no writer: each rank's state dict goes through `torch.save`."""
    for rank in range(RANKS):
        state = {}
        for name, shape in {**shapes(16), "lm_head.weight": (128256, 2048)}.items():
            (rule, _), numbers, _ = namings()["meta"].any_family.match(name, native=False)
            split = 0 if "embed" in name else rule.tp_dim
            own = [size // RANKS if dim == split else size for dim, size in enumerate(shape)]
            tensor = torch.ones(own, dtype=torch.bfloat16)
            stem = fill(rule.native, numbers)
            state[f"{stem}.weight"] = tensor if split is None else tensor.uniform_(-1, 1)
        torch.save(state, folder / f"consolidated.{rank:02}.pth")
    params = {"dim": 2048, "n_layers": 16, "n_heads": 32, "n_kv_heads": 8, "rope_theta": 5e5}
    (folder / "params.json").write_text(json.dumps(params))


def by_rows(folder, world, count, piece, slots=0):
    """A DCP checkpoint of more ranks or bytes than can be live here, from torch's own classes.

    Each rank holds `piece` of each of `count` tensors, and of their optimizer's `slots`.
    """
    torch.save(torch.rand(piece), item := io.BytesIO())
    names = [f"model.layers.{number}.weight" for number in range(count)]
    names += [f"optimizer.state.{name}.moment_{slot}" for name in names for slot in range(slots)]
    length, described, places = item.tell(), {}, {}
    for rank in range(world):
        with (folder / f"__{rank}_0.distcp").open("wb") as file:
            file.writelines([item.getbuffer()] * len(names))
    files = [f"__{rank}_0.distcp" for rank in range(world)]
    for number, name in enumerate(names):
        chunks = []
        for rank in range(world):
            start = torch.Size((rank * piece[0], 0))
            chunks.append(meta.ChunkStorageMetadata(start, torch.Size(piece)))
            places[meta.MetadataIndex(name, start, rank)] = _StorageInfo(
                files[rank], number * length, length
            )
        size = torch.Size((world * piece[0], piece[1]))
        described[name] = meta.TensorStorageMetadata(
            meta.TensorProperties(torch.float32), size, chunks
        )
    with (folder / ".metadata").open("wb") as file:
        pickle.dump(meta.Metadata(described, {n: (n,) for n in described}, places), file)


def many_ranks(folder):
    """The layers' matrices under FSDP 128 x TP 4: 57,344 chunks of 4 to 64 KB."""

    def pieces(name, shape):
        parts = (128, 4) if "o_proj" in name or "down_proj" in name else (512, 1)
        return tiles(torch.empty(shape, dtype=torch.bfloat16).uniform_(-1, 1), parts)

    matrices = {name: shape for name, shape in shapes(16).items() if "_proj" in name}
    save_tiles(((name, pieces(name, shape)) for name, shape in matrices.items()), folder)


def small_tensors(folder):
    state = {f"experts.{number}.weight": torch.rand(16, 16) for number in range(100_000)}
    save_file(state, folder / "model.safetensors")


def llama(folder):
    torch.manual_seed(0)
    state = {name: (torch.randn(shape) / 50).bfloat16() for name, shape in shapes(16).items()}
    save_file(state, folder / "model.safetensors")
    config(16).save_pretrained(folder)


def wide_llama(folder, layers):
    """With the widths of Llama 3.1 8B, in a file per layer. The layers share their values."""
    settings = config(layers)
    settings.update({"hidden_size": 4096, "intermediate_size": 14336, "head_dim": 128})
    with torch.device("meta"):
        sizes = {n: p.shape for n, p in LlamaForCausalLM(settings).named_parameters()}
    draw = cache(lambda kind, shape: (torch.randn(shape) / 50).bfloat16())
    files = {name: f"model-{name.split('.')[2]}.safetensors" for name in sizes}
    for file in set(files.values()):
        names = [name for name in sizes if files[name] == file]
        save_file({n: draw(n.split(".")[-2], sizes[n]) for n in names}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    settings.save_pretrained(folder)


def llama_fp8(folder):
    """In several files with an index, as releases are."""
    from benchmarks.quantizing import in_blocks

    llama(folder)
    state = in_blocks(load_file(folder / "model.safetensors"))
    (folder / "model.safetensors").unlink()
    save_torch_state_dict(state, folder, max_shard_size="600MB")
    settings = {"quant_method": "fp8", "activation_scheme": "dynamic"}
    plain = config(16).to_diff_dict()
    plain["quantization_config"] = settings | {"weight_block_size": [128, 128]}
    (folder / "config.json").write_text(json.dumps(plain))


def on_ranks(function, *arguments):
    return lambda folder: ranks.run(function, RANKS, folder, *arguments)


QUARTER = (2048, 8192)  # 64 MiB: a quarter of a tensor
WORKLOADS = {
    "dcp-train": on_ranks(fsdp_with_adam),
    "dcp-tp": on_ranks(fsdp_with_tp, dcp.FileSystemWriter),
    "hf-ranks": on_ranks(
        fsdp_with_tp, partial(dcp.HuggingFaceStorageWriter, save_distributed=True)
    ),
    "dcp-32": lambda folder: ranks.run(wide_fsdp, WIDE, folder),
    "dcp-512": many_ranks,
    "meta-tp": meta_tp,
    "zero-3": on_ranks(zero_3),
    "1.1-GB": partial(by_rows, world=4, count=4, piece=QUARTER),
    "11-GB": partial(by_rows, world=4, count=40, piece=QUARTER),
    "27-GB": partial(by_rows, world=4, count=100, piece=QUARTER),
    "one-4.3-GB-tensor": partial(by_rows, world=64, count=1, piece=QUARTER),
    "256k-chunks": partial(by_rows, world=256, count=1000, piece=(2, 16)),
    "1M-chunks": partial(by_rows, world=1024, count=1000, piece=(2, 16)),
    "1M-with-adam": partial(by_rows, world=1024, count=1000, piece=(2, 16), slots=2),
    "100k-tensors": small_tensors,
    "megatron-dense": partial(megatron.stacked, experts=0),
    "megatron-moe": partial(megatron.stacked, experts=30),
    "llama-bf16": llama,
    "llama-config": lambda folder: config(16).save_pretrained(folder),
    "llama-10-GB": partial(wide_llama, layers=20),
    "llama-29-GB": partial(wide_llama, layers=64),
    "llama-fp8": llama_fp8,
    "deepseek-shape": megatron.deepseek,
    "500-modules": partial(experts.mixture, layers=5),
    "5000-modules": partial(experts.mixture, layers=50),
}

if __name__ == "__main__":
    from benchmarks.workloads import WORKLOADS  # by a name that the ranks can import

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    destination = Path(sys.argv[2])
    (draft := destination.with_name(f"{destination.name}.part")).mkdir(parents=True, exist_ok=True)
    WORKLOADS[sys.argv[1]](draft)
    draft.rename(destination)
