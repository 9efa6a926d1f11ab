"""Writes a folder that `from_pretrained` loads: safetensors, with an index if there are several."""

import re
from typing import Any

from ckptcore.checkpoint.names import natural_key
from ckptcore.containers import safetensors
from ckptcore.containers.documents import dump_json, read_typed
from ckptcore.containers.layout import FileLayout, RawBytes, Role
from ckptcore.errors import OptionError, some
from ckptcore.formats.export import Export
from ckptcore.formats.target import Target
from ckptcore.job.options import Options
from ckptcore.models.config.restate import is_of_diffusers
from ckptcore.storage.folder import Inputs
from ckptcore.tensors.node import Constant, Node
from ckptcore.tensors.quantized import GlobalScale, Quantized, Scales
from ckptcore.tensors.views import without_reshape

Tensors = dict[str, Node]

_QUANTIZED_PART = re.compile(r"_(packed|shape|blocks|scales|(global_)?scale(_inv)?)$")


def lay_out(export: Export, options: Options, inputs: Inputs) -> list[FileLayout]:
    # Sorted, so that the files do not depend on the source's format or topology.
    tensors = {n: export.tensors[n] for n in sorted(export.tensors, key=natural_key)}
    if export.values:
        export.report.warn(
            f"safetensors holds only tensors, so these are left out: {some(export.values, 3)}.",
            "--to dcp keeps them.",
        )
    if options.file_map:
        files = _by_map(tensors, read_typed(options.file_map, inputs), options.file_map)
    else:
        files = _numbered(_by_size(tensors, options.max_shard_size))
    stem = "diffusion_pytorch_model" if is_of_diffusers(export.config) else "model"
    files = {stem + name.removeprefix("model"): held for name, held in files.items()}
    layouts = [FileLayout(n, Role.WEIGHTS, safetensors.save(held)) for n, held in files.items()]
    if len(files) > 1:
        index = {
            "metadata": {"total_size": sum(node.nbytes for node in tensors.values())},
            "weight_map": {name: file for file, held in files.items() for name in held},
        }
        sections = [RawBytes(dump_json(index))]
        layouts.append(FileLayout(f"{stem}.safetensors.index.json", Role.MARKER, list(sections)))
    return layouts


def _by_size(tensors: Tensors, limit: int) -> list[Tensors]:
    """Group the tensors into files. A tensor above the limit gets a file of its own."""
    groups: list[Tensors] = [{}]
    size = 0
    for unit in _units(tensors).values():
        needed = sum(node.nbytes for node in unit.values())
        if groups[-1] and size + needed > limit:
            groups.append({})
            size = 0
        groups[-1] |= unit
        size += needed
    return groups


def _units(tensors: Tensors) -> dict[str, Tensors]:
    """Group each quantized tensor with its scales, so that one pass can write both."""
    units: dict[str, Tensors] = {}
    for name, node in tensors.items():
        is_part = isinstance(without_reshape(node), Quantized | Scales | GlobalScale | Constant)
        owner = _QUANTIZED_PART.sub("", name) if is_part else name
        units.setdefault(owner, {})[name] = node
    return units


def _numbered(groups: list[Tensors]) -> dict[str, Tensors]:
    if len(groups) == 1:
        return {"model.safetensors": groups[0]}
    return {f"model-{i:05}-of-{len(groups):05}.safetensors": g for i, g in enumerate(groups, 1)}


def _by_map(tensors: Tensors, document: dict[str, Any], url: str) -> dict[str, Tensors]:
    """Group the tensors as `--file-map` says. Files that get a tensor are numbered from 1."""
    places = document.get("weight_map", document)
    if not isinstance(places, dict):
        raise OptionError(f"The weight_map in {url} must map tensor names to files.")
    units = _units(tensors)
    if unplaced := [name for name in units if name not in places]:
        raise OptionError(f"{url} has no file for {some(unplaced)}.", "Add them to it.")
    groups: dict[str, Tensors] = {}
    for name, unit in units.items():
        if type(places[name]) not in (int, str) or str(places[name]).startswith("-"):
            raise OptionError(f"{url} gives {name} the file {places[name]!r}: no number or name.")
        groups.setdefault(str(places[name]).strip().lstrip("0"), {}).update(unit)
    return _numbered([groups[place] for place in sorted(groups, key=natural_key)])


TARGET = Target(lay_out, config_role=Role.MARKER, reads_once=True)
