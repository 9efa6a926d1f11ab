"""Turns a model's quantized weights into plain weights, by the reader of the config's scheme.

Whatever still looks quantized after the reader has run is refused.
"""

import re

from ckptcore.checkpoint.config import Config
from ckptcore.errors import SourceError, some
from ckptcore.quantization import conv1d, detect, registry
from ckptcore.quantization.check import DAMAGED, OWN_CONFIG
from ckptcore.quantization.scheme import Misfit, Stored, UnknownVariant
from ckptcore.tensors.cutting import transpose
from ckptcore.tensors.node import Tensors

_OF_ACTIVATIONS = re.compile(r"[._](input|output|activation)_((global_)?scale|zero_point)$")
_OF_CACHE = re.compile(r"attn\.(\w+\.)?(q|k|v|kv|prob_output)_(scale|zero_point)$")


def dequantize_tensors(tensors: Tensors, config: Config, url: str) -> Stored:
    """`tensors` with bf16 weights in place of the quantized weights, and without any scale."""
    rest = dict(tensors)
    weights = _take_weights(rest, config, url)
    for name in activation_scales(weights | rest):
        del rest[name]
    if unexplained := _unexplained(rest, weights):
        raise SourceError(
            f"{url} has {some(unexplained, 3)}, which {detect.method(config)} as config.json "
            "gives it does not explain. A weight lacks its scale, a scale lacks its weight, or "
            "ckptflow does not read this variant.",
            DAMAGED,
        )
    transposed = (name for name in weights if conv1d.is_transposed(name, config))
    return rest | weights | {name: transpose(weights[name], 0, 1) for name in transposed}


def _take_weights(tensors: Stored, config: Config, url: str) -> Stored:
    """Remove the quantized weights and their scales from `tensors`, and return them as plain."""
    if (method := detect.method(config)) is None:
        raise SourceError(
            f"{url} is quantized ({some(detect.marks(tensors), 3)}), but no config.json with "
            f"a {detect.KEY} says how.",
            OWN_CONFIG,
        )
    readers = {name: scheme.read for name, scheme in registry.schemes().items() if scheme.read}
    try:
        if method not in readers:
            raise UnknownVariant(method or "a method without a name")
        return dict(readers[method](tensors, detect.settings(config)))
    except UnknownVariant as variant:
        raise SourceError(
            f"{url} is quantized with {variant}, which ckptflow cannot dequantize. It reads the "
            f"usual variants of {some(readers)}.",
            "Dequantize the model with the library that quantized it.",
        ) from None
    except Misfit as misfit:
        raise SourceError(f"In {url}, {misfit}.", DAMAGED) from None


def activation_scales(tensors: Tensors) -> list[str]:
    """The scales of activations and of the cache.

    A model's own parameter may have such a name too, so the name counts only beside a weight.
    """
    modules = {detect.plain_name(name).removesuffix(".weight") for name in tensors}
    return [
        name
        for name in tensors
        if ((found := _OF_ACTIVATIONS.search(name)) and name[: found.start()] in modules)
        or _OF_CACHE.search(name)
    ]


def _unexplained(rest: Tensors, weights: Tensors) -> list[str]:
    """The tensors that the reader left, although they belong to a quantized weight."""
    modules = {name.removesuffix(".weight") for name in weights}
    beside = [n for n in rest if _owner(n) in modules and not n.endswith(".bias")]
    found = (*detect.marks(rest), *detect.lack_scales(rest), *beside, *(rest.keys() & weights))
    return list(dict.fromkeys(found))


def _owner(name: str) -> str:
    """The module of a tensor. bitsandbytes puts a weight's parts below the weight's name."""
    return name.partition(".weight.")[0] if ".weight." in name else name.rpartition(".")[0]
