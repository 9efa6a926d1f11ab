"""megatron-core's distributed optimizer on gloo ranks: it resumes a run, steps, and saves."""

import argparse
from functools import partial

import torch

from tests.support import megatron, resuming, training


class _FusedAdam(torch.optim.Optimizer):
    """torch's AdamW, with the step in the groups as Transformer Engine has it."""

    def __init__(self, params, **settings):
        super().__init__(params, settings)

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            done, group["step"] = group.get("step", 0), group.get("step", 0) + 1
            settings = {key: group[key] for key in ("lr", "betas", "eps", "weight_decay")}
            for parameter in group["params"]:
                (leaf := parameter.detach()).grad = parameter.grad
                inner = torch.optim.AdamW([leaf], **settings)
                inner.state[leaf] = self.state[parameter] | {"step": torch.tensor(done * 1.0)}
                inner.step()


def _without_cuda():
    megatron.on_cpu()
    from megatron.core import optimizer
    from megatron.core.optimizer import distrib_optimizer

    optimizer.Adam = distrib_optimizer.Adam = _FusedAdam
    optimizer.USING_PYTORCH_OPTIMIZER = False
    distrib_optimizer.HAVE_APEX_OR_TE = distrib_optimizer.USING_TE_OPTIMIZER = True

    def on_cpu(make, *sizes, device=None, **more):
        return make(*sizes, device="cpu" if device == "cuda" else device, **more)

    for name in ("tensor", "zeros", "empty"):
        setattr(torch, name, partial(on_cpu, getattr(torch, name)))
    kind_of = torch.Tensor.type  # by which the optimizer insists on a GPU

    def as_on_cuda(tensor, *wanted):
        return kind_of(tensor, *wanted) if wanted else kind_of(tensor).replace(".", ".cuda.")

    torch.Tensor.type, torch.Tensor.cuda = as_on_cuda, lambda tensor: tensor


def _build(args, has_buckets):
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
    from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer

    (model,) = megatron.build_chunks(args, args["padded_vocab_size"])
    spread = DistributedDataParallelConfig(
        use_distributed_optimizer=True, overlap_grad_reduce=has_buckets, bucket_size=1000
    )
    wrapped = DistributedDataParallel(model.config, spread, model)
    settings = OptimizerConfig(
        lr=1.0, weight_decay=0.5, clip_grad=0, use_distributed_optimizer=True
    )
    return wrapped, get_megatron_optimizer(settings, [wrapped])


def _steps(model, optimizer, count, vocabulary):
    ids, losses = training.IDS, []
    mask = torch.ones(1, 1, ids.shape[1], ids.shape[1], dtype=torch.bool).triu(1)
    for _ in range(count):
        model.zero_grad_buffer()
        optimizer.zero_grad()
        logits = model(ids, torch.arange(ids.shape[1]).expand_as(ids), mask)[:, :-1, :vocabulary]
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten())
        loss.backward()
        model.finish_grad_sync()
        optimizer.step()
        losses.append(loss.item())
    return losses


def _sharded(model, optimizer, kind, is_loading=False):
    metadata = {"distrib_optim_sharding_type": kind, "chained_optim_avoid_prefix": True}
    state = {"model": model.module.sharded_state_dict()}
    return state | {"optimizer": optimizer.sharded_state_dict(state, is_loading, metadata=metadata)}


def resume(rank, jobs):
    """Each job resumes an export, records its losses, and then saves in both of the forms."""
    _without_cuda()
    from megatron.core import dist_checkpointing, parallel_state
    from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler

    for export, changes, has_buckets in jobs:
        step = export / f"iter_{resuming.BEFORE:07}"
        args = vars(torch.load(step / "common.pt")["args"]) | changes
        args["padded_vocab_size"] = -(-args["vocab_size"] // 16) * 16
        parallel_state.initialize_model_parallel(
            **{key: value for key, value in args.items() if key.endswith("parallel_size")}
        )
        model, optimizer = _build(args, has_buckets)
        loaded = dist_checkpointing.load(
            _sharded(model, optimizer, "fully_reshardable", True), step
        )
        model.module.load_state_dict(loaded["model"])
        optimizer.load_state_dict(loaded["optimizer"])
        schedule = (0, 1.0, 0, 0, 9, "cosine", 0.5, 0.5, 9, "constant")
        scheduler = OptimizerParamScheduler(optimizer, *schedule)
        scheduler.load_state_dict(loaded["opt_param_scheduler"])
        scheduler.step(0)  # which gives the groups the loaded weight decay
        resuming.record(export, _steps(model, optimizer, resuming.AFTER, args["vocab_size"]))
        for kind in ("dp_reshardable", "fully_reshardable"):
            (folder := export.with_name(f"{export.name} {kind}")).mkdir(exist_ok=True)
            torch.distributed.barrier()
            common = {"args": argparse.Namespace(**args), "checkpoint_version": 3.0}
            dist_checkpointing.save(_sharded(model, optimizer, kind) | common, str(folder))
        parallel_state.destroy_model_parallel()
