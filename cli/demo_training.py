"""The demo's trainer: a tiny Llama under FSDP2 on two CPU ranks, saved with DCP."""

import os
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.checkpoint.state_dict_saver import save
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.multiprocessing.spawn import spawn
from transformers import LlamaConfig, LlamaForCausalLM

RANKS, STEPS = 2, 20
_TEXT = b"a checkpoint is cut across ranks, and ckptflow puts it together again. "


def train(checkpoint: Path, logits: Path) -> None:
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo" if os.uname().sysname == "Linux" else "lo0")
    with tempfile.TemporaryDirectory() as scratch:
        arguments = (f"file://{scratch}/rendezvous", checkpoint, logits)
        spawn(_rank, arguments, nprocs=RANKS)


def _rank(rank: int, rendezvous: str, checkpoint: Path, logits: Path) -> None:
    dist.init_process_group("gloo", rendezvous, rank=rank, world_size=RANKS)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    config = LlamaConfig(
        architectures=["LlamaForCausalLM"],
        vocab_size=256,
        hidden_size=64,
        intermediate_size=176,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        tie_word_embeddings=True,
    )
    model, mesh = LlamaForCausalLM(config), init_device_mesh("cpu", (RANKS,))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    ids = torch.tensor([list(_TEXT)])
    for step in range(1, STEPS + 1):
        loss = model(ids.roll(step * RANKS + rank), labels=ids.roll(step * RANKS + rank)).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if rank == 0 and step in (1, STEPS):
            print(f"   step {step}: loss {loss.item():.3f}", flush=True)
    weights, moments = get_state_dict(model, optimizer)
    save({"model": weights, "optimizer": moments}, checkpoint_id=checkpoint)
    with torch.no_grad():
        output = model.eval()(ids).logits
    if rank == 0:
        config.save_pretrained(checkpoint)
        save_file({"input_ids": ids, "logits": output.contiguous()}, logits)
    dist.destroy_process_group()
