"""Megatron's `torch_dist` checkpoints, from torch's own classes, in its ranks' chunks."""

import argparse
import io
import json
import pickle
from collections import defaultdict
from functools import cache
from itertools import product

import torch
from torch.distributed.checkpoint import metadata as meta
from torch.distributed.checkpoint import planner
from torch.distributed.checkpoint.filesystem import _StorageInfo
from transformers import DeepseekV3Config, LlamaConfig, Qwen3MoeConfig

from ckptcore.formats.megatron.to_args import to_args
from ckptcore.models.architecture import identify


@cache
def _item(shape, dtype):
    torch.save(torch.rand(shape).to(dtype), item := io.BytesIO())
    return item.getvalue()


def write(folder, config, tensors, world):
    """`tensors` gives each name's shape, dtype, and number of chunks along each dim."""
    held, described, count = defaultdict(list), {}, 0
    for name, (shape, dtype, grid) in tensors.items():
        sizes = torch.Size(size // parts for size, parts in zip(shape, grid, strict=True))
        described[name] = meta.TensorStorageMetadata(
            meta.TensorProperties(dtype), torch.Size(shape), []
        )
        for place in product(*map(range, grid)):
            start = torch.Size(at * size for at, size in zip(place, sizes, strict=True))
            described[name].chunks.append(chunk := meta.ChunkStorageMetadata(start, sizes))
            held[count % world].append((name, chunk))
            count += 1
    places, plans = {}, []
    for rank, chunks in held.items():
        own, items = {}, []
        with (folder / (path := f"__{rank}_0.distcp")).open("wb") as file:
            for name, chunk in chunks:
                index, whole = meta.MetadataIndex(name, chunk.offsets), described[name]
                data = _item(chunk.sizes, whole.properties.dtype)
                own[index] = _StorageInfo(path, file.tell(), file.write(data))
                about = planner.TensorWriteData(chunk, whole.properties, whole.size)
                items.append(
                    planner.WriteItem(index, planner.WriteItemType.SHARD, tensor_data=about)
                )
        places |= pickle.loads(pickle.dumps(own))  # as it reaches the first rank
        plans.append(planner.SavePlan(items))
    metadata = meta.Metadata(described, None, places)
    metadata.all_local_plans = plans
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))
    config.save_pretrained(folder)
    args = to_args(identify(json.loads((folder / "config.json").read_text())))
    torch.save({"args": argparse.Namespace(**args)}, folder / "common.pt")
    (folder / "metadata.json").write_text('{"sharded_backend": "torch_dist"}')


def _weights(shapes, prefix=""):
    return {prefix + name: (shape, torch.bfloat16, grid) for name, (shape, grid) in shapes.items()}


def stacked(folder, experts):
    """2 GB at TP 2: a dense model, or one with experts."""
    n, h, vocab, ffn = (6, 2048, 32000, 768) if experts else (15, 2048, 32000, 8192)
    sizes = {"hidden_size": h, "num_hidden_layers": n, "vocab_size": vocab, "head_dim": 64}
    sizes |= {"num_attention_heads": 32, "num_key_value_heads": 8, "intermediate_size": ffn}
    layer = {
        "self_attention.linear_qkv.layer_norm_weight": ((n, h), (n, 1)),
        "self_attention.linear_qkv.weight": ((n, 3072, h), (n, 2, 1)),
        "self_attention.linear_proj.weight": ((n, h, h), (n, 1, 2)),
        "mlp.linear_fc1.layer_norm_weight": ((n, h), (n, 1)),
    }
    if e := experts:
        config = Qwen3MoeConfig(**sizes, num_experts=e, moe_intermediate_size=ffn)
        layer |= {f"self_attention.{x}_layernorm.weight": ((n, 64), (n, 1)) for x in "qk"}
        layer["mlp.router.weight"] = (n, e, h), (n, 1, 1)
        layer["mlp.experts.experts.linear_fc1.weight"] = (n, e, 2 * ffn, h), (n, e, 2, 1)
        layer["mlp.experts.experts.linear_fc2.weight"] = (n, e, h, ffn), (n, e, 1, 1)
    else:
        config = LlamaConfig(**sizes)
        layer["mlp.linear_fc1.weight"] = (n, 2 * ffn, h), (n, 4, 1)
        layer["mlp.linear_fc2.weight"] = (n, h, ffn), (n, 1, 2)
    write(folder, config, _weights(_ends(vocab, h)) | _weights(layer, "decoder.layers."), 4)


def _ends(vocab, hidden):
    tables = ("embedding.word_embeddings.weight", "output_layer.weight")
    norm = {"decoder.final_layernorm.weight": ((hidden,), (1,))}
    return norm | dict.fromkeys(tables, ((vocab, hidden), (2, 1)))


def deepseek(folder):
    """DeepSeek-V3's 61 layers and 256 experts on 2,048 ranks, with small dims.

    Its three optimizer slots are in model space, and each of their chunks is cut in two.
    """
    sizes = {"hidden_size": 16, "intermediate_size": 8, "moe_intermediate_size": 4, "v_head_dim": 4}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "vocab_size": 128}
    sizes |= {"q_lora_rank": 8, "kv_lora_rank": 8, "qk_nope_head_dim": 4, "qk_rope_head_dim": 4}
    attention = {"linear_q_down_proj.": (8, 16), "linear_kv_down_proj.": (12, 16)}
    attention |= {
        "linear_proj.": (16, 8),
        "linear_q_up_proj.": (16, 8),
        "linear_kv_up_proj.": (16, 8),
    }
    attention |= {f"linear_{x}_up_proj.layer_norm_": (8,) for x in ("q", "kv")}
    tensors = _weights(_ends(128, 16))
    for layer in range(61):
        shapes = {f"self_attention.{name}weight": shape for name, shape in attention.items()}
        shapes |= {"input_layernorm.weight": (16,), "pre_mlp_layernorm.weight": (16,)}
        mlp, ffn = ("mlp", 8) if layer < 3 else ("mlp.shared_experts", 4)
        shapes |= {f"{mlp}.linear_fc1.weight": (2 * ffn, 16), f"{mlp}.linear_fc2.weight": (16, ffn)}
        if layer >= 3:
            shapes |= {"mlp.router.weight": (256, 16), "mlp.router.expert_bias": (256,)}
        cut = {name: (shape, (1,) * len(shape)) for name, shape in shapes.items()}
        if layer >= 3:
            cut["mlp.experts.experts.linear_fc1.weight"] = (256, 8, 16), (256, 2, 1)
            cut["mlp.experts.experts.linear_fc2.weight"] = (256, 16, 4), (256, 1, 1)
        tensors |= _weights(cut, f"decoder.layers.{layer}.")
    for slot, (name, (shape, _, grid)) in product(
        ("param", "exp_avg", "exp_avg_sq"), [*tensors.items()]
    ):
        halved = (*grid[:-1], 2 * grid[-1])
        tensors[f"chained_1.optimizer.state.{slot}.{name}"] = shape, torch.float32, halved
    write(folder, DeepseekV3Config(**sizes, num_nextn_predict_layers=0), tensors, 2048)
