"""Writes a `torch_dist` checkpoint, which Megatron loads at any parallel sizes."""

import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import count, product
from typing import Any

from ckptcore.containers import torchzip
from ckptcore.containers.documents import dump_json
from ckptcore.containers.layout import FileLayout, RawBytes, Role
from ckptcore.containers.pickle.records import Global, Record
from ckptcore.errors import OptionError
from ckptcore.formats.dcp import target as dcp
from ckptcore.formats.export import Export
from ckptcore.formats.megatron import NAMING
from ckptcore.formats.megatron.bridge_args import bridge_args, builds_same_model
from ckptcore.formats.megatron.keys import PART
from ckptcore.formats.megatron.source import COMMON, MARKER, RELEASE, TRACKER
from ckptcore.formats.megatron.target_keys import has_keys_per_layer, layout_args, weights_as_stored
from ckptcore.formats.megatron.target_optimizer import common_state, slots_as_stored
from ckptcore.formats.megatron.to_args import to_args
from ckptcore.formats.target import Target
from ckptcore.job.options import Options
from ckptcore.job.sharding import Shard
from ckptcore.models.architecture import identify
from ckptcore.storage.folder import Inputs
from ckptcore.tensors.boxes import Box, Region, Shape
from ckptcore.tensors.node import Node, Tensors

_STACKED = re.compile(
    rf"(optimizer\.state\.\w+\.)?{PART}decoder\.(layers|deepstack_merger_list)\.(?![0-9]).*"
)
# Transformer Engine's modules, each of which wants an `_extra_state`.
_HAS_STATE = re.compile(
    r"(.*(?:\.linear_\w+|norm|(?:eh|in|out)_proj|output_layer))\.weight(?:\.z)?"
)
_LEAST_FILES = 8


def lay_out(export: Export, options: Options, inputs: Inputs) -> list[FileLayout]:
    if export.naming != NAMING:
        raise OptionError("--to megatron writes Megatron's names.", "Leave out --names.")
    if options.selection == "all" and not export.optimizer:
        raise OptionError(f"{export.url} has no optimizer.", "Leave out --select all.")
    weights = weights_as_stored(export, options)
    tensors, args = weights | slots_as_stored(weights, export, options), _args(export, options)
    size = sum(node.nbytes for node in tensors.values())
    ranks = options.ranks or max(-(-size // options.max_shard_size), _LEAST_FILES)
    numbers = count()
    shards = {
        name: [Shard(next(numbers) % ranks, Region(box)) for box in _chunks(name, node.shape)]
        for name, node in tensors.items()
    }
    states = dict.fromkeys(_extra_states(weights), [None])  # noqa: RUF024
    stored = replace(export, tensors=tensors, values=states, paths={})
    namespace = Record(Global("argparse", "Namespace"), state=args, called=False)
    common = {"args": namespace, "checkpoint_version": 3.0, "iteration": 0}
    common |= common_state(export.optimizer, export, options) if export.optimizer else {}
    marker = {"sharded_backend": "torch_dist", "sharded_backend_version": 1}
    marker |= {"common_backend": "torch", "common_backend_version": 1}
    files = [
        *dcp.lay_out_folder(stored, min(ranks, next(numbers)), shards),
        FileLayout(COMMON, Role.SIDE, torchzip.save(common)),
        FileLayout(MARKER, Role.MARKER, [RawBytes(dump_json(marker))]),
    ]
    step = export.optimizer.step if export.optimizer else None
    tag, folder = (RELEASE, RELEASE) if step is None else (str(step), f"iter_{step:07}")
    tracker = FileLayout(TRACKER, Role.MARKER, [RawBytes(tag.encode())])
    return [*(replace(file, name=f"{folder}/{file.name}") for file in files), tracker]


def as_stored(export: Export, options: Options) -> dict[str, Node]:
    weights = weights_as_stored(export, options)
    return weights | slots_as_stored(weights, export, options)


def _args(export: Export, options: Options) -> dict[str, Any]:
    args, own = to_args(identify(export.config)), layout_args(export)
    args = _for_bridge(export, options, args) | args
    is_per_layer = has_keys_per_layer(export, options)
    if is_per_layer and args.get("moe_layer_freq") == 1:
        args["moe_layer_freq"] = [1] * args["num_layers"]
    centred = bool(own.apply_layernorm_1p)
    samples = export.optimizer and export.optimizer.samples
    args |= {"consumed_train_samples": samples} if samples else {}
    if export.optimizer and export.optimizer.kind == "Adam":
        args["decoupled_weight_decay"] = False
    return args | {
        "mtp_num_layers": sum(n.endswith(".eh_proj.weight") for n in export.model_names) or None,
        "rotary_interleaved": bool(own.rotary_interleaved),
        "apply_layernorm_1p": centred,  # its name before 0.16
        "layernorm_zero_centered_gamma": centred,
        "hetereogenous_dist_checkpoint": is_per_layer,  # sic
        "tensor_model_parallel_size": 1,
        "pipeline_model_parallel_size": 1,
    }


def _for_bridge(export: Export, options: Options, args: dict[str, Any]) -> dict[str, Any]:
    """Nothing for a model with a tower or a score, since Bridge would build it without them."""
    embedding = export.tensors.get("embedding.word_embeddings.weight")
    if embedding is None or "score.weight" in export.tensors or not builds_same_model(args):
        return {}
    return bridge_args(embedding.dtype, is_local=options.layer_spec == "local")


def _stacked_dims(name: str, shape: Shape) -> Shape:
    """The leading dims of a tensor, which count its stacked layers and experts."""
    return shape[: bool(_STACKED.fullmatch(name)) + (".experts.experts." in name)]


def _chunks(name: str, shape: Shape) -> Iterator[Box]:
    leading = _stacked_dims(name, shape)
    rest = shape[len(leading) :]
    for index in product(*map(range, leading)):
        yield Box((*index, *(0 for _ in rest)), (*(1 for _ in leading), *rest))


def _extra_states(tensors: Tensors) -> Iterator[str]:
    for name, node in tensors.items():
        if found := _HAS_STATE.fullmatch(name):
            modules, shape = [found[1]], _stacked_dims(name, node.shape) or (1,)
            if found[1].endswith(".linear_proj"):
                modules.append(found[1].replace("linear_proj", "core_attention"))  # for 0.12
            for module, index in product(modules, product(*map(range, shape))):
                where = "_".join(".".join(map(str, numbers)) for numbers in (index, shape))
                yield f"{module}._extra_state/shard_{where}"


TARGET = Target(lay_out, as_stored=as_stored)
