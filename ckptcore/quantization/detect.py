"""Tells quantized weights and their scales from plain ones, by name and dtype."""

import re
from collections.abc import Iterable, Mapping

from ckptcore.checkpoint.config import Config, lookup
from ckptcore.checkpoint.names import skeleton
from ckptcore.errors import SourceError, some
from ckptcore.tensors.boxes import Shape
from ckptcore.tensors.node import Node

KEY = "quantization_config"
FILES = ("hf_quant_config.json", "quantize_config.json")  # that stand in for it
_OTHER_KEYS = ("text_config.quantization_config", "compression_config", "quantization")

# Methods whose weights are never plain on disk, each with the endings that its weights may have.
# Others, such as BitNet's, quantize plain weights as they run, and need their config to do so.
_METHODS = {
    "fp8": ("weight", "proj"),
    "fbgemm_fp8": ("weight", "proj"),
    "mxfp4": ("_blocks", "weight"),
    "gptq": ("qweight",),
    "awq": ("qweight",),
    "bitsandbytes": ("weight",),
    **dict.fromkeys(("aqlm", "auto-round", "compressed-tensors", "eetq", "hqq", "modelopt"), ("",)),
    **dict.fromkeys(("quanto", "quark", "torchao"), ("",)),
}
_PARTS = dict.fromkeys(("gptq", "awq"), ("scales", "qzeros"))  # that each weight has
_PACKED = re.compile(
    r"(?P<module>.+)\.(qweight|weight_packed|W_q|codes|weight\._data|_weight_qdata)|(?P<bare>.+)_blocks"
)
_SURE_SCALE = re.compile(r".*(weight_scale|_scale_inv|\.weight\._scale|\.qzeros|\.absmax)")


def _is_coded(name: str, node: Node) -> bool:
    """Whether its elements may be codes instead of numbers. Masks and indices are not."""
    if node.dtype.floating:
        return node.dtype.size == 1 and "e8m0" not in node.dtype.name
    is_weight = name.endswith(".weight") or bool(_PACKED.fullmatch(name))
    return is_weight and node.dtype.size <= 4 and node.dtype.name != "bool"


def _plain_name(name: str) -> str:
    found = _PACKED.fullmatch(name)
    return (found["bare"] or f"{found['module']}.weight") if found else name


def quantized(tensors: Mapping[str, Node]) -> dict[str, list[str]]:
    """Each quantized weight, with its scales and whatever else belongs to it.

    fp8 with no scale beside it holds plain numbers.
    """
    stems = {
        _plain_name(n).removesuffix(".weight"): n for n, t in tensors.items() if _is_coded(n, t)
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
    """Those of `names` that are quantized weights of `tensors`, or belong to one."""
    if not (listed := list(names)):
        return []
    members = {name for weight, rest in quantized(tensors).items() for name in (weight, *rest)}
    return [name for name in listed if name in members]


def parted_from_scales(before: Mapping[str, Node], after: Mapping[str, Node]) -> list[str]:
    """The quantized weights in `after` that have fewer parts than any had in `before`."""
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
    """Shapes as if the model were plain, and the names of those that packing has changed."""
    coded = quantized(tensors)
    extras = {name for rest in coded.values() for name in rest}
    shapes = {
        _plain_name(name) if name in coded else name: node.shape
        for name, node in tensors.items()
        if name not in extras
    }
    return shapes, [_plain_name(name) for name in coded if not tensors[name].dtype.floating]


def marks(tensors: Mapping[str, Node]) -> list[str]:
    """The names that show a model to be quantized."""
    return [*quantized(tensors), *filter(_SURE_SCALE.fullmatch, tensors)]


def settings(config: Config) -> Config:
    found = (lookup(config, key) for key in (KEY, *_OTHER_KEYS))
    return next((each for each in found if isinstance(each, dict) and each), {})


def method(config: Config) -> str | None:
    """What the config says that the weights are quantized with: "" if it names no method."""
    if not (stated := settings(config)):
        return None
    is_bnb = stated.get("load_in_4bit") or stated.get("load_in_8bit")
    return "bitsandbytes" if is_bnb else str(stated.get("quant_method") or "").lower()


def is_left_over(config: Config, tensors: Mapping[str, Node]) -> bool:
    """Whether the config's quantization is surely the base model's, and not of these weights."""
    if method(config) not in _METHODS:
        return False
    return not any(_is_coded(n, node) or _SURE_SCALE.fullmatch(n) for n, node in tensors.items())


def check(config: Config, has_file: bool, tensors: Mapping[str, Node], url: str) -> None:
    """Refuse weights that would load as other numbers than they stand for."""
    stated, coded = method(config), quantized(tensors)
    if stated is None and not has_file:
        if found := marks(tensors):
            raise SourceError(
                f"{url} has quantized weights or their scales ({some(found, 3)}), but config.json "
                f"has no {KEY}, so they would load as plain numbers. Give the quantized model's "
                "own config with --assets."
            )
        return
    endings = _METHODS.get(stated or "", ("",))
    is_fp8 = "fp8" in (stated or "")
    if odd := [
        n
        for n in coded
        if not n.endswith(endings)
        or (is_fp8 and not tensors[n].dtype.floating and "expert_dtype" not in config)
    ]:
        raise SourceError(
            f"config.json says that {url} is quantized with {stated}, which {some(odd, 3)} is "
            "not. The config is another model's (see --assets)."
        )
    _refuse_other_dialect(config, [name for rest in coded.values() for name in rest], url)
    _refuse_lost_scales(coded, _PARTS.get(stated or "", ()), tensors, url)


def _refuse_other_dialect(config: Config, scales: list[str], url: str) -> None:
    """The two have the same codes, but each loader ignores the other's scales."""
    is_blocks = method(config) == "fp8" and settings(config).get("weight_block_size")
    if is_blocks or method(config) == "compressed-tensors":
        ending = ".weight_scale" if is_blocks else ".weight_scale_inv"
        if others := [name for name in scales if name.endswith(ending)]:
            raise SourceError(
                f"config.json says that {url} is quantized with {method(config)}, which has no "
                f"{some(others, 2)}. The config is another model's (see --assets)."
            )


def _refuse_lost_scales(
    coded: dict[str, list[str]], parts: tuple[str, ...], tensors: Mapping[str, Node], url: str
) -> None:
    """Under a quantized config, every fp8 matrix has a scale, and like weights have like parts."""
    bare = lack_scales(tensors)
    kinds: dict[str, set[int]] = {}
    for name, rest in coded.items():
        kinds.setdefault(skeleton(name), set()).add(sum("scale" in each for each in rest))
    bare += [
        name
        for name, rest in coded.items()
        if not any("scale" in each for each in rest) and len(kinds[skeleton(name)]) > 1
    ]
    bare += [n for n, rest in coded.items() if set(parts) - {r.rpartition(".")[2] for r in rest}]
    if bare:
        raise SourceError(
            f"{some(dict.fromkeys(bare), 3)} in {url} is quantized, but its scale is missing."
        )
