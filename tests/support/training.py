"""A tiny Llama, and real FSDP2 training of it."""

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from transformers import LlamaConfig, LlamaForCausalLM

IDS = torch.arange(24).reshape(2, 12) * 7 % 37


def llama(seed=0, **changes):
    sizes = {
        "vocab_size": 37,
        "hidden_size": 32,
        "intermediate_size": 20,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "initializer_range": 0.2,
        "architectures": ["LlamaForCausalLM"],
    }
    torch.manual_seed(seed)
    return LlamaForCausalLM(LlamaConfig(**sizes | changes))


def sharded(model, mesh=None):
    mesh = mesh or init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    return model


def adamw(model):
    return torch.optim.AdamW(model.parameters(), lr=1e-2)


def steps(model, optimizer, count):
    """Every rank has the same batch, so the losses do not depend on how many there are."""
    losses = []
    for _ in range(count):
        loss = model(IDS, labels=IDS).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def gathered(value, prefix=""):
    """The whole tensors of a nested state, by flat name."""
    if isinstance(value, dict):
        return {
            n: t
            for key, item in value.items()
            for n, t in gathered(item, f"{prefix}{key}.").items()
        }
    if not isinstance(value, torch.Tensor):
        return {}
    return {prefix[:-1]: (value.full_tensor() if isinstance(value, DTensor) else value).clone()}


def state_of(model, optimizer):
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


def train_and_save(rank, folder):
    model = sharded(llama())
    optimizer = adamw(model)
    steps(model, optimizer, 2)
    state = {**state_of(model, optimizer), "step": 2, "run": {"name": "tiny-é"}}
    dcp.save(state, checkpoint_id=folder / "checkpoint")
    expected = {"tensors": gathered(state)}
    with torch.no_grad():
        expected["logits"] = model(IDS).logits
    model.reshard()
    expected["losses"] = steps(model, optimizer, 3)
    if rank == 0:
        model.config.save_pretrained(folder / "checkpoint")
        torch.save(expected, folder / "expected.pt")


def expected(folder):
    return torch.load(folder / "expected.pt")
