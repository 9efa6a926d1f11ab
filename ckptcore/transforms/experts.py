"""--split-experts: transformers 5's fused expert weights, as one tensor per expert."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from ckptcore.errors import OptionError, SourceError, some
from ckptcore.tensors.boxes import Box
from ckptcore.tensors.node import Node
from ckptcore.tensors.views import reshape


class _Names(NamedTuple):
    block: str
    gate: str
    up: str
    down: str


_QWEN = _Names("mlp", "gate_proj", "up_proj", "down_proj")
_FAMILIES = {
    "mixtral": _Names("block_sparse_moe", "w1", "w3", "w2"),
    **dict.fromkeys(("qwen2_moe", "qwen3_moe", "olmoe"), _QWEN),
}
_FUSED = re.compile(r"(.+)\.mlp\.experts\.(gate_up_proj|down_proj)")


def split_experts(tensors: Mapping[str, Node], config: Mapping[str, Any] | None) -> dict[str, Node]:
    if not any(_FUSED.fullmatch(name) for name in tensors):
        raise OptionError("--split-experts found no fused weights (*.mlp.experts.gate_up_proj).")
    # Other families fuse in another order or transposed, with the same names.
    if not config or config.get("model_type") not in _FAMILIES:
        raise OptionError(f"--split-experts needs the config.json of one of {some(_FAMILIES)}.")
    names = _FAMILIES[config["model_type"]]
    result: dict[str, Node] = {}
    for name, node in tensors.items():
        if match := _FUSED.fullmatch(name):
            parts = (names.down,) if match[2] == "down_proj" else (names.gate, names.up)
            hidden = node.shape[1 if len(parts) == 1 else 2] if len(node.shape) == 3 else None
            if hidden is None or hidden != config.get("hidden_size") or node.shape[1] % len(parts):
                raise SourceError(f"Tensor {name} is {list(node.shape)}, which config.json denies.")
            result |= dict(_split(f"{match[1]}.{names.block}.experts", node, parts))
        else:
            result[name.replace(".mlp.", f".{names.block}.")] = node
    return result


def _split(stem: str, node: Node, parts: tuple[str, ...]) -> Iterator[tuple[str, Node]]:
    rows, columns = node.shape[1] // len(parts), node.shape[2]
    for expert in range(node.shape[0]):
        for position, part in enumerate(parts):
            box = Box((expert, position * rows, 0), (1, rows, columns))
            yield f"{stem}.{expert}.{part}.weight", reshape(node.crop(box), (rows, columns))
