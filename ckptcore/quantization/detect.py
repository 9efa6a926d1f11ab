"""Tells quantized weights and their scales from plain ones, by name and dtype."""

import re
from collections.abc import Iterable, Mapping

from ckptcore.checkpoint.config import Config, lookup
from ckptcore.containers.documents import read_json
from ckptcore.quantization import registry
from ckptcore.storage.base import Entry
from ckptcore.tensors.boxes import Shape
from ckptcore.tensors.node import Node

KEY = "quantization_config"
_GPTQ_FILE, _MODELOPT_FILE = "quantize_config.json", "hf_quant_config.json"
FILES = (_MODELOPT_FILE, _GPTQ_FILE)  # side files that stand in for KEY
_OTHER_KEYS = ("text_config.quantization_config", "compression_config", "quantization")

# Methods without a scheme whose weights are never plain on disk, with the endings of their codes.
# Other methods, such as BitNet's, quantize plain weights as they run, and need their config for it.
_OTHER_METHODS = {
    "fbgemm_fp8": ("weight", "proj"),
    **dict.fromkeys(("aqlm", "auto-round", "eetq", "hqq"), ("",)),
    **dict.fromkeys(("quanto", "quark", "torchao"), ("",)),
}
_PACKED = re.compile(
    r"(?P<module>.+)\.(qweight|weight_packed|W_q|codes|weight\._data|_weight_qdata)|(?P<bare>.+)_blocks"
)
_SURE_SCALE = re.compile(r".*(weight_scale|_scale_inv|\.weight\._scale|\.qzeros|\.absmax)")


def _is_coded(name: str, node: Node) -> bool:
    """Whether a tensor may hold codes instead of numbers. Masks and indices are no codes."""
    if node.dtype.floating:
        is_scale = "e8m0" in node.dtype.name or name.endswith("_scale")  # NVFP4's scales are fp8
        return node.dtype.size == 1 and not is_scale
    is_weight = name.endswith(".weight") or bool(_PACKED.fullmatch(name))
    return is_weight and node.dtype.size <= 4 and node.dtype.name != "bool"


def _is_packed_in_floats(name: str, tensors: Mapping[str, Node]) -> bool:
    """Under FSDP, bitsandbytes stores its 4-bit codes in a tensor of the model's dtype."""
    return f"{name}.absmax" in tensors


def plain_name(name: str) -> str:
    """The name of the weight that a tensor of codes stands for."""
    found = _PACKED.fullmatch(name)
    return (found["bare"] or f"{found['module']}.weight") if found else name


def quantized(tensors: Mapping[str, Node]) -> dict[str, list[str]]:
    """Each quantized weight, with its scales and whatever else belongs to it.

    An fp8 tensor with no scale beside it holds plain numbers.
    """
    stems = {
        plain_name(name).removesuffix(".weight"): name
        for name, node in tensors.items()
        if _is_coded(name, node) or _is_packed_in_floats(name, tensors)
    }
    if not stems:
        return {}
    found: dict[str, list[str]] = {name: [] for name in stems.values()}
    for name in tensors:
        if name not in found and not name.endswith("bias"):
            cuts = (name[: at.start()] for at in reversed(list(re.finditer("[._]", name))))
            if stem := next((stem for stem in cuts if stem in stems), None):
                found[stems[stem]].append(name)
    return {n: rest for n, rest in found.items() if rest or not tensors[n].dtype.floating}


def among(names: Iterable[str], tensors: Mapping[str, Node]) -> list[str]:
    """The `names` that are quantized weights of `tensors`, or parts of such a weight."""
    if not (listed := list(names)):
        return []
    members = {name for weight, rest in quantized(tensors).items() for name in (weight, *rest)}
    return [name for name in listed if name in members]


def parted_from_scales(before: Mapping[str, Node], after: Mapping[str, Node]) -> list[str]:
    """The quantized weights in `after` that have fewer parts than any weight had in `before`."""
    least, coded = min(map(len, quantized(before).values()), default=0), quantized(after)
    matrices = (n for n, node in after.items() if _is_coded(n, node) and len(node.shape) > 1)
    return [name for name in matrices if len(coded.get(name, ())) < least]


def lack_scales(tensors: Mapping[str, Node]) -> list[str]:
    """The matrices of codes that have nothing beside them."""
    coded = quantized(tensors)
    return [
        n for n, t in tensors.items() if _is_coded(n, t) and len(t.shape) > 1 and not coded.get(n)
    ]


def plain_shapes(tensors: Mapping[str, Node]) -> tuple[dict[str, Shape], list[str]]:
    """The stored shapes under plain names and without scales, and which weights are packed."""
    coded = quantized(tensors)
    extras = {name for rest in coded.values() for name in rest}
    shapes = {
        plain_name(name) if name in coded else name: node.shape
        for name, node in tensors.items()
        if name not in extras
    }
    packed = (n for n in coded if not tensors[n].dtype.floating or _is_packed_in_floats(n, tensors))
    return shapes, list(map(plain_name, packed))


def marks(tensors: Mapping[str, Node]) -> list[str]:
    """The names that show a model to be quantized."""
    return [*quantized(tensors), *filter(_SURE_SCALE.fullmatch, tensors)]


def settings(config: Config) -> Config:
    """The config's `quantization_config`, under whichever key it lies. Empty if it has none."""
    found = (lookup(config, key) for key in (KEY, *_OTHER_KEYS))
    return next((each for each in found if isinstance(each, dict) and each), {})


def with_settings_file(config: Config, side_files: Mapping[str, Entry | bytes]) -> Config:
    """Older GPTQ and ModelOpt models have their settings in a side file, which names no method."""
    if settings(config):
        return config
    found = {n: read_json(file) for n in FILES if isinstance(file := side_files.get(n), Entry)}
    if isinstance(stated := found.get(_MODELOPT_FILE, {}).get("quantization"), dict):
        return {**config, KEY: stated | {"quant_method": "modelopt"}}
    if (stated := found.get(_GPTQ_FILE, {})).keys() & {"bits", "quant_method"}:
        return {**config, KEY: {"quant_method": "gptq"} | stated}
    return config


def method(config: Config) -> str | None:
    """What the config says that the weights are quantized with: "" if it names no method."""
    if not (stated := settings(config)):
        return None
    is_bnb = stated.get("load_in_4bit") or stated.get("load_in_8bit")
    return "bitsandbytes" if is_bnb else str(stated.get("quant_method") or "").lower()


def code_endings(method: str) -> tuple[str, ...] | None:
    """What the names of a method's codes end with. None if its weights may be plain on disk."""
    scheme = registry.schemes().get(method)
    return scheme.code_endings if scheme else _OTHER_METHODS.get(method)


def is_left_over(config: Config, tensors: Mapping[str, Node]) -> bool:
    """Whether the config's quantization is surely the base model's, and not of these weights."""
    if not (stated := method(config)) or code_endings(stated) is None:
        return False
    return not any(_is_coded(n, node) or _SURE_SCALE.fullmatch(n) for n, node in tensors.items())
