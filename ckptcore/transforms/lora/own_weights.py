"""The weights that a PEFT model's checkpoint holds beside its adapter."""

from ckptcore.formats import registry
from ckptcore.formats.peft.keys import Adapter
from ckptcore.models.model import Model
from ckptcore.models.recognition import recognize
from ckptcore.models.text_only import as_language_model
from ckptcore.quantization import detect
from ckptcore.tensors.compute import can_compute, cast
from ckptcore.tensors.dequantized import is_dequantized
from ckptcore.tensors.node import Node


def is_plain(node: Node) -> bool:
    """Whether a weight has its own numbers, and not a quantized copy's."""
    return can_compute(node) and not is_dequantized(node)


def own_model(base: Model, adapter: Adapter) -> Model:
    """The checkpoint's weights without the adapter, as a model of the base's config."""
    own = recognize(adapter.url, adapter.others, base.config, registry.namings())
    return as_language_model(own) or own


def take_own_weights(base: Model, adapter: Adapter) -> Model:
    """`base` with the checkpoint's own weights, in the base's dtypes.

    Any weight beside the adapter may have been trained, and only the checkpoint has it so. The base
    still gives the weights that the checkpoint has only quantized, or not at all.
    """
    own, like = own_model(base, adapter).published.tensors, base.with_tied_copies
    result = dict(base.published.tensors)
    is_quantized = bool(detect.marks(own))
    replaced = {id(adapter.others[name]) for name in adapter.copies if name in adapter.others}
    for name, node in own.items():
        if name not in like:
            if not (is_quantized or id(node) in replaced):
                result[name] = node
        elif node.shape == like[name].shape and can_compute(like[name]) and is_plain(node):
            result[name] = cast(node, like[name].dtype)
    return base.with_published(result)
