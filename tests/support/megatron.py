"""The real megatron-core on gloo ranks, with its local layers: loading, running and saving."""

import argparse
import contextlib
import dataclasses
import shutil
import warnings
from pathlib import Path
from types import SimpleNamespace

import torch

from tests.support.models import IDS


def stored_args(step):
    return vars(torch.load(step / "common.pt", weights_only=False)["args"])


def with_args(fixture, step, **changes):
    """Copy the fixture's step to `step` with these arguments changed, and return all arguments."""
    shutil.copytree(fixture / "checkpoint/iter_0000010", step)
    plain = (bool, int, float, str, list, type(None))
    args = {k: v for k, v in stored_args(step).items() if type(v) in plain} | changes
    torch.save({"args": argparse.Namespace(**args)}, step / "common.pt")
    return args


def on_cpu():
    warnings.simplefilter("ignore")
    torch.cuda.current_device = lambda: "cpu"
    torch.cuda.synchronize = lambda *_: None
    stream = SimpleNamespace(record_event=lambda: SimpleNamespace(synchronize=lambda: None))
    torch.cuda.Stream = torch.cuda.current_stream = lambda: stream
    torch.cuda.stream = lambda _: contextlib.nullcontext()
    from megatron.core.tensor_parallel.random import CudaRNGStatesTracker
    from megatron.core.transformer import multi_latent_attention
    from megatron.core.transformer.dot_product_attention import DotProductAttention
    from megatron.core.transformer.moe import moe_utils

    torch.serialization.add_safe_globals([argparse.Namespace])  # as the training script does
    CudaRNGStatesTracker.fork = lambda *_: contextlib.nullcontext()
    moe_utils.te_general_gemm = None
    ones = torch.ones  # of which the sliding window's mask is made, on "cuda"
    torch.ones = lambda *sizes, device=None, **more: ones(*sizes, **more)
    make = DotProductAttention.__init__  # latent attention also passes what only TE's takes

    def for_latent(*given, k_channels=None, v_channels=None, **more):
        make(*given, **more)

    DotProductAttention.__init__ = for_latent
    multi_latent_attention.TELinear = type(None)  # for an isinstance
    exchange = torch.distributed.all_to_all_single

    def with_lists(*tensors, output_split_sizes=None, input_split_sizes=None, **more):
        sizes = (s if s is None else list(s) for s in (output_split_sizes, input_split_sizes))
        return exchange(*tensors, *sizes, **more)

    torch.distributed.all_to_all_single = with_lists


def build_chunks(args, padded):
    """One chunk per virtual stage, as the training script builds them."""
    from megatron.core import parallel_state
    from megatron.core.models.gpt import GPTModel, gpt_layer_specs
    from megatron.core.transformer import MLATransformerConfig, TransformerConfig

    kind = MLATransformerConfig if args.get("multi_latent_attention") else TransformerConfig
    own = {f.name: args[f.name] for f in dataclasses.fields(kind) if f.name in args}
    own |= {"num_moe_experts": args.get("num_experts"), "gated_linear_unit": True}
    own |= {"activation_func": torch.nn.functional.silu, "use_cpu_initialization": True}
    config = kind(**own, pipeline_dtype=torch.float32, moe_token_dispatcher_type="alltoall")
    virtual = config.virtual_pipeline_model_parallel_size
    for stage in range(virtual) if virtual else [None]:
        spec = gpt_layer_specs.get_gpt_decoder_block_spec(config, False, "RMSNorm", vp_stage=stage)
        extra = config.mtp_num_layers and gpt_layer_specs.get_gpt_mtp_block_spec(
            config, spec, False
        )
        yield GPTModel(
            config,
            spec,
            padded,
            args["max_position_embeddings"],
            pre_process=parallel_state.is_pipeline_first_stage(False, stage),
            post_process=parallel_state.is_pipeline_last_stage(False, stage),
            parallel_output=False,
            share_embeddings_and_output_weights=not args["untie_embeddings_and_output_weights"],
            position_embedding_type="rope",
            rotary_percent=args["rotary_percent"],
            rotary_base=args["rotary_base"],
            rope_scaling=args.get("use_rope_scaling", False),
            rope_scaling_factor=args.get("rope_scaling_factor", 8),
            mtp_block_spec=extra or None,
            vp_stage=stage,
        ).eval()


def run(rank, jobs):
    """Each job loads an export under other arguments, and leaves logits and both formats."""
    on_cpu()
    for export, folder, changes in jobs:
        _run_job(rank, Path(export), Path(folder), changes)


def _run_job(rank, export, folder, changes):
    from megatron.core import dist_checkpointing, parallel_state

    args = vars(torch.load(export / "release/common.pt")["args"]) | changes
    sizes = {key: value for key, value in args.items() if key.endswith("parallel_size")}
    parallel_state.initialize_model_parallel(**sizes)
    multiple = 8 * args["tensor_model_parallel_size"]
    args["make_vocab_size_divisible_by"] = 8
    chunks = list(build_chunks(args, -(-args["vocab_size"] // multiple) * multiple))
    keys = ["model"] if len(chunks) == 1 else [f"model{n}" for n in range(len(chunks))]

    def sharded():
        return {key: chunk.sharded_state_dict() for key, chunk in zip(keys, chunks, strict=True)}

    loaded = dist_checkpointing.load(sharded(), str(export / "release"))
    for key, chunk in zip(keys, chunks, strict=True):
        chunk.load_state_dict(loaded[key])
    common = {"args": argparse.Namespace(**args), "checkpoint_version": 3.0, "iteration": 7}
    (step := folder / "dist/iter_0000007").mkdir(parents=True, exist_ok=True)
    torch.distributed.barrier()
    dist_checkpointing.save(sharded() | common, str(step))
    _save_legacy(common | {k: c.state_dict() for k, c in zip(keys, chunks, strict=True)}, folder)
    if args["pipeline_model_parallel_size"] == 1 and not args["mtp_num_layers"]:
        length = IDS.shape[1]
        mask = torch.ones(1, 1, length, length, dtype=torch.bool).triu(1)
        with torch.no_grad():
            logits = chunks[0](IDS, torch.arange(length).expand_as(IDS), mask)
        if rank == 0:
            torch.save(logits[..., : args["vocab_size"]], folder / "logits.pt")
    for name in ("dist", "legacy") if rank == 0 else ():
        (folder / name).mkdir(exist_ok=True)
        (folder / name / "latest_checkpointed_iteration.txt").write_text("7")
    parallel_state.destroy_model_parallel()


def _save_legacy(state, folder):
    """Under the training script's name for this rank's file, if it is one that saves."""
    from megatron.core import parallel_state as mpu

    name = f"mp_rank_{mpu.get_tensor_model_parallel_rank():02}"
    if mpu.get_pipeline_model_parallel_world_size() > 1:
        name += f"_{mpu.get_pipeline_model_parallel_rank():03}"
    if mpu.get_expert_model_parallel_world_size() > 1:
        name += f"_{mpu.get_expert_model_parallel_rank():03}"
    if 0 in (mpu.get_expert_data_parallel_rank(), mpu.get_data_parallel_rank()):
        (place := folder / "legacy/iter_0000007" / name).mkdir(parents=True)
        torch.save(state, place / "model_optim_rng.pt")
