"""A `torch_dist` release checkpoint, which Megatron's `--load` takes at any parallel sizes."""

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
from ckptcore.formats.megatron import NAMING, layout
from ckptcore.formats.megatron.args import Args
from ckptcore.formats.megatron.run import MegatronRun
from ckptcore.formats.megatron.source import COMMON, MARKER, RELEASE, TRACKER
from ckptcore.formats.megatron.to_args import to_args
from ckptcore.formats.target import Target
from ckptcore.job.options import Options
from ckptcore.job.sharding import Shard
from ckptcore.models.architecture import identify
from ckptcore.storage.folder import Inputs
from ckptcore.tensors.boxes import Box, Region, Shape
from ckptcore.tensors.cutting import stack
from ckptcore.tensors.node import Node, Tensors

_LAYER = re.compile(r"decoder\.layers\.([0-9]+)\.(.*)")
_STACKED = re.compile(r"decoder\.layers\.(?![0-9]).*")
_AROUND_EXTRA = ("enorm.", "hnorm.", "eh_proj.", "final_layernorm.")
# Transformer Engine's modules, each of which wants an `_extra_state`.
_HAS_STATE = re.compile(r"(.*(?:\.linear_\w+|norm|eh_proj))\.weight")
_LEAST_FILES = 8

# Where a norm is not fused into the linear after it, which is how the naming spells it.
_BEFORE_MLP = {"mlp.linear_fc1.layer_norm_weight": "pre_mlp_layernorm.weight"}
_BEFORE_LATENT = {"self_attention.linear_qkv.layer_norm_weight": "input_layernorm.weight"}
_IN_LATENT = {
    f"self_attention.linear_{x}_up_proj.layer_norm_weight": f"self_attention.{x}_layernorm.weight"
    for x in ("q", "kv")
}


def lay_out(export: Export, options: Options, inputs: Inputs) -> list[FileLayout]:
    if export.naming != NAMING:
        raise OptionError("--to megatron writes the model alone, under Megatron's names.")
    tensors, args = as_stored(export, options), _args(export, options)
    size = sum(node.nbytes for node in tensors.values())
    ranks = options.ranks or max(-(-size // options.max_shard_size), _LEAST_FILES)
    numbers = count()
    shards = {
        name: [Shard(next(numbers) % ranks, Region(box)) for box in _chunks(name, node.shape)]
        for name, node in tensors.items()
    }
    states = dict.fromkeys(_extra_states(tensors), [None])  # noqa: RUF024
    stored = replace(export, tensors=tensors, values=states, paths={})
    namespace = Record(Global("argparse", "Namespace"), state=args, called=False)
    common = {"args": namespace, "checkpoint_version": 3.0, "iteration": 0}
    marker = {"sharded_backend": "torch_dist", "sharded_backend_version": 1}
    marker |= {"common_backend": "torch", "common_backend_version": 1}
    files = [
        *dcp.one_folder(stored, min(ranks, next(numbers)), shards),
        FileLayout(COMMON, Role.SIDE, torchzip.save(common)),
        FileLayout(MARKER, Role.MARKER, [RawBytes(dump_json(marker))]),
    ]
    tracker = FileLayout(TRACKER, Role.MARKER, [RawBytes(RELEASE.encode())])
    return [*(replace(file, name=f"{RELEASE}/{file.name}") for file in files), tracker]


def _source_args(export: Export) -> Args:
    return export.settings.args if isinstance(export.settings, MegatronRun) else Args()


def _args(export: Export, options: Options) -> dict[str, Any]:
    args, own = to_args(identify(export.config)), _source_args(export)
    if _is_per_layer(export, options) and args.get("moe_layer_freq") == 1:
        args["moe_layer_freq"] = [1] * args["num_layers"]
    centred = bool(own.apply_layernorm_1p)
    return args | {
        "mtp_num_layers": sum(n.endswith(".eh_proj.weight") for n in export.tensors) or None,
        "rotary_interleaved": bool(own.rotary_interleaved),
        "apply_layernorm_1p": centred,  # its name before 0.16
        "layernorm_zero_centered_gamma": centred,
        "tensor_model_parallel_size": 1,
        "pipeline_model_parallel_size": 1,
    }


def _is_per_layer(export: Export, options: Options) -> bool:
    """Megatron asks for such keys if `moe_layer_freq` is a list, as the usual recipes have it."""
    architecture = identify(export.config)
    assert architecture.family
    sparse = architecture.family.sparse_layers(architecture.sizes, architecture.config)
    is_mixed = 0 < len(sparse) < architecture.sizes["layers"]
    if is_mixed and options.layer_keys == "stacked":
        raise OptionError("Only some layers have experts, so Megatron cannot stack their keys.")
    usual = is_mixed or bool(architecture.family.sparse.first)
    return options.layer_keys == "per-layer" if options.layer_keys else usual


def as_stored(export: Export, options: Options) -> dict[str, Node]:
    """A Megatron source keeps its own order of rows and its norms, which its flags go with."""
    tensors: dict[str, Node] = {}
    layers: dict[int, dict[str, Node]] = {}
    for name, node in layout.from_plain(export.tensors, _source_args(export)).items():
        if found := _LAYER.fullmatch(name):
            layers.setdefault(int(found[1]), {})[found[2]] = node
        else:
            tensors[name] = node
    total, is_per_layer = (
        identify(export.config).sizes["layers"],
        _is_per_layer(export, options),
    )
    stacks: dict[str, list[Node]] = {}
    for number in sorted(layers):
        for key, node in _spelled(layers[number], options.layer_spec == "local").items():
            if number >= total:
                inner = "" if key.startswith(_AROUND_EXTRA) else "transformer_layer."
                tensors[f"mtp.layers.{number - total}.{inner}{key}"] = node
            elif is_per_layer:
                tensors[f"decoder.layers.{number}.{key}"] = node
            else:
                stacks.setdefault(f"decoder.layers.{key}", []).append(node)
    for name, nodes in stacks.items():
        if len(nodes) < total or len({(node.dtype, node.shape) for node in nodes}) > 1:
            raise OptionError(
                f"The layers differ in {name}, so its keys cannot be stacked. Pass --layer-keys "
                "per-layer, if your run asks for such keys."
            )
        tensors[name] = stack(nodes)
    return tensors


def _spelled(layer: Tensors, is_local: bool) -> dict[str, Node]:
    is_latent, is_sparse = any("kv_up_proj" in key for key in layer), "mlp.router.weight" in layer
    unfused = dict(_BEFORE_LATENT) if is_latent else {}
    if is_latent and is_local:
        unfused |= _IN_LATENT | _BEFORE_MLP
    if is_sparse and not is_local:
        unfused |= _BEFORE_MLP
    return {unfused.get(key, key): node for key, node in layer.items()}


def _leading(name: str, shape: Shape) -> Shape:
    """How many layers and experts are stacked in a tensor."""
    return shape[: bool(_STACKED.fullmatch(name)) + (".experts.experts." in name)]


def _chunks(name: str, shape: Shape) -> Iterator[Box]:
    leading = _leading(name, shape)
    rest = shape[len(leading) :]
    for index in product(*map(range, leading)):
        yield Box((*index, *(0 for _ in rest)), (*(1 for _ in leading), *rest))


def _extra_states(tensors: Tensors) -> Iterator[str]:
    for name, node in tensors.items():
        if found := _HAS_STATE.fullmatch(name):
            modules, shape = [found[1]], _leading(name, node.shape) or (1,)
            if found[1].endswith(".linear_proj"):
                modules.append(found[1].replace("linear_proj", "core_attention"))  # for 0.12
            for module, index in product(modules, product(*map(range, shape))):
                where = "_".join(".".join(map(str, numbers)) for numbers in (index, shape))
                yield f"{module}._extra_state/shard_{where}"


TARGET = Target(lay_out, as_stored=as_stored)
