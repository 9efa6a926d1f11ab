"""Writes Meta's layout: `consolidated.NN.pth` per tensor-parallel rank, and params.json."""

from math import gcd
from typing import Any

from ckptcore.containers import torchzip
from ckptcore.containers.documents import dump_json
from ckptcore.containers.layout import FileLayout, RawBytes, Role, TensorBytes
from ckptcore.errors import OptionError, SourceError, some
from ckptcore.formats.export import Export
from ckptcore.formats.meta import params as meta_params
from ckptcore.formats.meta import split as meta_split
from ckptcore.formats.meta.settings import MetaSettings
from ckptcore.formats.registry import namings
from ckptcore.formats.target import Target
from ckptcore.job.options import Options
from ckptcore.models.architecture import identify
from ckptcore.storage.folder import Inputs
from ckptcore.tensors.boxes import Box, Region, grid
from ckptcore.tensors.node import Node
from ckptcore.tensors.views import Tiled


def lay_out(export: Export, options: Options, inputs: Inputs) -> list[FileLayout]:
    params, ranks = _params(export, options), options.ranks or 1
    splits = {name: _split(name, export, params) for name in export.tensors}
    extents = [
        n.shape[dim] for name, n in export.tensors.items() if (dim := splits[name]) is not None
    ]
    common = gcd(params["n_heads"], params.get("n_kv_heads", 0), *extents)
    if common % ranks:
        sizes = (size for size in range(1, common + 1) if not common % size)
        raise OptionError(
            f"--ranks {ranks} does not divide the {params['n_heads']} heads, the "
            f"{params.get('n_kv_heads', params['n_heads'])} key-value heads and every split "
            "weight.",
            f"These sizes do: {some(sizes, 99)}.",
        )
    files = []
    for rank in range(ranks):
        state = {n: _piece(n, node, splits[n], ranks, rank) for n, node in export.tensors.items()}
        files.append(FileLayout(f"consolidated.{rank:02}.pth", Role.WEIGHTS, torchzip.save(state)))
    return [*files, FileLayout(meta_params.FILE, Role.MARKER, [RawBytes(dump_json(params))])]


def _params(export: Export, options: Options) -> dict[str, Any]:
    own = export.settings.params if isinstance(export.settings, MetaSettings) else {}
    if own and not options.set:
        # Accessory stores these two, which Meta's loader passes itself.
        return {k: v for k, v in own.items() if k not in ("max_seq_len", "max_batch_size")}
    if not export.config:
        raise OptionError(
            "--to meta needs the head counts.",
            "Pass --assets with a folder that has the model's config.json.",
        )
    return meta_params.to_params(export.config, identify(export.config).sizes)


def _split(name: str, export: Export, params: dict[str, Any]) -> int | None:
    split = meta_split.split_of(name)
    if split is None and not namings()[meta_split.NAMING].is_derived(name):
        raise OptionError(f"{name} is no Llama's tensor, so Meta's format has no place for it.")
    if split is None or split.dim is None:
        return None
    if len(export.tensors[name].shape) <= split.dim:
        raise SourceError(f"Tensor {name} has no dim {split.dim} to be cut on.")
    if not split.is_embedding:
        return split.dim
    if isinstance(export.settings, MetaSettings) and export.settings.is_own:
        # A Meta source keeps the dim on which its embedding was cut.
        for node in export.tensors[name].walk():
            if isinstance(node, Tiled):
                return node.axis
    return 0 if meta_params.is_llama3(params) else 1


def _piece(name: str, node: Node, dim: int | None, ranks: int, rank: int) -> TensorBytes:
    box = Box.whole(node.shape) if dim is None else grid(node.shape, [dim], [ranks])[rank]
    return TensorBytes(name, node.crop(box), Region(box))


TARGET = Target(lay_out)
