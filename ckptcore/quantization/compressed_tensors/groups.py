"""The `config_groups` of compressed-tensors, each of which says how some weights are quantized."""

from typing import NamedTuple

from ckptcore.checkpoint.config import Config
from ckptcore.quantization.settings import (
    read_block,
    read_count,
    read_group_size,
    read_table,
    require_one_of,
)
from ckptcore.tensors.boxes import Shape
from ckptcore.tensors.encoding import WHOLE

REORDERED = (True, "group", "dynamic")  # the values of `actorder` that need a weight_g_idx
_FORMATS = (
    *("float-quantized", "naive-quantized", "pack-quantized", "int-quantized"),
    *("mxfp8-quantized", "nvfp4-pack-quantized", "mxfp4-pack-quantized"),
)


class Group(NamedTuple):
    """How one group quantizes its weights. `table` is the whole group, as the config has it."""

    is_integer: bool
    is_symmetric: bool
    bits: int
    block: Shape
    table: Config


def read_groups(settings: Config) -> list[Group]:
    """The groups that quantize weights."""
    require_one_of(settings, "format", *_FORMATS, "mixed-precision")
    require_one_of(read_table(settings, "sparsity_config"), "format", None, "dense")
    listed = read_table(settings, "config_groups")
    tables = [read_table(listed, name) for name in listed]
    for table in tables:
        require_one_of(table, "format", None, "dense", *_FORMATS)
    return [_parse_group(table) for table in tables if read_table(table, "weights")]


def readable_groups(settings: Config) -> list[Group]:
    require_one_of(settings, "transform_config", None, {})
    groups = read_groups(settings)
    for group in groups:
        weights = group.table["weights"]
        require_one_of(weights, "num_bits", 4, *([] if group.is_integer else [8]))
        require_one_of(weights, "symmetric", None, True, *([False] if group.is_integer else []))
        require_one_of(weights, "actorder", None, False, "weight", "static", *REORDERED)
    return groups


def _parse_group(table: Config) -> Group:
    weights = table["weights"]
    require_one_of(weights, "strategy", "tensor", "channel", "group", "tensor_group", "block")
    match weights["strategy"]:
        case "tensor":
            block: Shape = (WHOLE, WHOLE)
        case "channel":
            block = (1, WHOLE)
        case "block":
            block = read_block(weights, "block_structure")
        case _:
            block = (1, read_group_size(weights))
    is_integer, is_symmetric = weights.get("type", "int") == "int", weights.get("symmetric")
    bits = read_count(weights, "num_bits")
    return Group(is_integer, is_symmetric is not False, bits, block, table)
