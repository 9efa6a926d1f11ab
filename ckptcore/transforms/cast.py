"""--dtype: floating tensors are cast, and all others stay as they are."""

import re
from collections.abc import Collection, Mapping

from ckptcore.checkpoint.find_model import parameter_of
from ckptcore.errors import OptionError
from ckptcore.tensors.compute import cast
from ckptcore.tensors.dtypes import DType
from ckptcore.tensors.node import Node

_WEIGHT = re.compile(r"[^.]*weight[^.]*(\.[^.]*)?$|[^.]*$")


def cast_all(tensors: Mapping[str, Node], dtype: DType, stored: Collection[str]) -> dict[str, Node]:
    """`stored` are the names before any were filtered out: dropping a scale does not apply it."""
    scales = {_module(name): name for name in stored if "scale" in name.rpartition(".")[2]}
    for name, node in tensors.items():
        scale = scales.get(_module(name)) or scales.get(f"{name}.")
        if scale and node.dtype.floating and node.dtype.size == 1:
            raise OptionError(
                f"Tensor {name} is {node.dtype}, scaled by {scale}. A bare cast would give wrong "
                "weights: export it without --dtype, or dequantise it first."
            )
    return {
        name: cast(node, dtype) if node.dtype.floating and not _counts_steps(name) else node
        for name, node in tensors.items()
    }


def _module(name: str) -> str:
    """`l.` for `l.weight`, `l.weight_scale_inv`, `l.weight._scale` and `l.scale` alike."""
    return _WEIGHT.sub("", name, count=1)


def _counts_steps(name: str) -> bool:
    """torch keeps an optimizer's step count in fp32, and bf16 cannot count past 256."""
    return name.endswith(".step") and parameter_of(name) is not None
