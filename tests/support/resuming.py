"""Runs that are stopped under one trainer and resumed under another, on gloo ranks.

All ranks have the same batch and compute in fp32, so every run has the losses of plain torch.
"""

import json

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import set_state_dict
from torch.distributed.device_mesh import init_device_mesh

from tests.support import models, training

BEFORE, AFTER = 3, 4  # steps
SETTINGS = {"lr": 1e-2, "betas": (0.9, 0.95)}
MODELS = {
    "llama": ("llama", {}),
    "tied": ("qwen2", {"tie_word_embeddings": True}),
    "moe": ("qwen3_moe", {"num_experts": 4, "moe_intermediate_size": 8}),
}


def build(name, seed=0):
    model_type, changes = MODELS[name]
    return models.tiny(model_type, seed=seed, pad_token_id=None, **changes).train()


def adamw(model, groups=2, **changes):
    """Matrices with weight decay and vectors without, or else one group."""
    every = list(model.parameters())
    matrices, vectors = ([p for p in every if (p.ndim > 1) == is_big] for is_big in (True, False))
    listed = (
        [{"params": matrices}, {"params": vectors, "weight_decay": 0.0}] if groups == 2 else every
    )
    return torch.optim.AdamW(listed, weight_decay=0.3, **SETTINGS | changes)


def never_stopped(name, groups=2, steps=BEFORE):
    model = build(name)
    return training.steps(model, adamw(model, groups), steps + AFTER)[steps:]


def record(folder, losses):
    if dist.get_rank() == 0:
        (folder / "losses.json").write_text(json.dumps(losses))


def losses_in(folder):
    return json.loads((folder / "losses.json").read_text())


def each(rank, jobs):
    for function, *arguments in jobs:
        function(*arguments)


def _fsdp2(name, seed):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),), mesh_dim_names=("fsdp",))
    return training.sharded(build(name, seed), mesh)


def save_fsdp2(name, folder):
    optimizer = adamw(model := _fsdp2(name, 0))
    training.steps(model, optimizer, BEFORE)
    dcp.save(training.state_of(model, optimizer), checkpoint_id=folder)
    model.config.save_pretrained(folder)


def resume_fsdp2(name, folder, groups=2, drops_moments=False):
    optimizer = adamw(model := _fsdp2(name, 9), groups, lr=1.0)
    dcp.load(state := training.state_of(model, optimizer), checkpoint_id=folder)
    set_state_dict(
        model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )
    if drops_moments:
        optimizer.state.clear()
    record(folder, training.steps(model, optimizer, AFTER))


def _engine(name, seed, stage, is_universal=False):
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # it would compile for a minute
    zero = {"stage": stage, "reduce_bucket_size": 4096}
    zero |= {"sub_group_size": 1500} if stage == 3 else {"allgather_bucket_size": 4096}
    config = {"train_micro_batch_size_per_gpu": 2, "zero_optimization": zero}
    config |= {"checkpoint": {"load_universal": is_universal}, "gradient_clipping": 0.0}
    optimizer = adamw(model := build(name, seed), lr=1.0 if is_universal else SETTINGS["lr"])
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]


def _engine_steps(engine, count):
    losses = []
    for _ in range(count):
        engine.backward(loss := engine(training.IDS, labels=training.IDS).loss)
        engine.step()
        losses.append(loss.item())
    return losses


def save_deepspeed(name, folder, stage):
    _engine_steps(engine := _engine(name, 0, stage), BEFORE)
    engine.save_checkpoint(folder)
    engine.module.config.save_pretrained(folder)


def resume_deepspeed(name, folder, stage):
    (engine := _engine(name, 9, stage, is_universal=True)).load_checkpoint(folder)
    assert engine.global_steps == BEFORE
    record(folder, _engine_steps(engine, AFTER))


def _verls_file(folder, kind):
    return folder / f"{kind}_world_size_{dist.get_world_size()}_rank_{dist.get_rank()}.pt"


def _save_as_verl(folder, model, state, optimizer):
    model.config.save_pretrained(folder / "huggingface")
    torch.save(state, _verls_file(folder, "model"))
    torch.save(optimizer.state_dict(), _verls_file(folder, "optim"))
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1.0)
    scheduler.step()  # verl steps it once for several steps of the optimizer
    torch.save({"lr_scheduler": scheduler.state_dict()}, _verls_file(folder, "extra_state"))


def save_verl(name, folder):
    optimizer = adamw(model := _fsdp2(name, 0), groups=1)
    training.steps(model, optimizer, BEFORE)
    _save_as_verl(folder, model, model.state_dict(), optimizer)


def save_verl_fsdp1(name, folder, use_orig_params):
    from torch.distributed.fsdp import FullyShardedDataParallel, StateDictType
    from torch.distributed.fsdp.wrap import ModuleWrapPolicy

    inner = build(name)
    policy = ModuleWrapPolicy({type(inner.model.layers[0])})
    options = {"device_id": torch.device("cpu"), "use_orig_params": use_orig_params}
    model = FullyShardedDataParallel(inner, auto_wrap_policy=policy, **options)
    training.steps(model, optimizer := adamw(model, groups=1), BEFORE)
    with FullyShardedDataParallel.state_dict_type(model, StateDictType.SHARDED_STATE_DICT):
        _save_as_verl(folder, inner, model.state_dict(), optimizer)


def resume_verl(name, folder, groups=1):
    """The calls of verl's `FSDPCheckpointManager.load_checkpoint`."""
    optimizer = adamw(model := _fsdp2(name, 9), groups)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1.0)
    kinds = ("model", "optim", "extra_state")
    weights, state, extra = (torch.load(_verls_file(folder, k), weights_only=False) for k in kinds)
    model.load_state_dict(weights)
    optimizer.load_state_dict(state)
    scheduler.load_state_dict(extra["lr_scheduler"])
    assert scheduler.last_epoch == (1 if groups == 1 else BEFORE)
    record(folder, training.steps(model, optimizer, AFTER))
