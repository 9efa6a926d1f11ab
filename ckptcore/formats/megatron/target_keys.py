"""Turns an export's tensors into the keys that a Megatron run asks for when it loads.

This is the inverse of keys.py:

1. layout.py restores a Megatron source's rotary rows and zero-centred norms.
2. A norm gets its unfused name wherever the layer spec does not fuse it into a linear.
3. Layers beyond the decoder's become `mtp.layers.<k>.*`.
4. Unless keys are per layer, each `decoder.layers.<i>.*` [...] is stacked to [layers, ...].
"""

import re

from ckptcore.errors import OptionError
from ckptcore.formats.export import Export
from ckptcore.formats.megatron import layout
from ckptcore.formats.megatron.args import Args
from ckptcore.formats.megatron.settings import MegatronRun
from ckptcore.job.options import Options
from ckptcore.models.architecture import identify
from ckptcore.tensors.cutting import stack
from ckptcore.tensors.node import Node, Tensors

_LAYER = re.compile(r"decoder\.layers\.([0-9]+)\.(.*)")
_AROUND_EXTRA = ("enorm.", "hnorm.", "eh_proj.", "final_layernorm.")

# naming.toml spells each norm as fused into the linear after it. These are the unfused names.
_BEFORE_MLP = {"mlp.linear_fc1.layer_norm_weight": "pre_mlp_layernorm.weight"}
_BEFORE_LATENT = {"self_attention.linear_qkv.layer_norm_weight": "input_layernorm.weight"}
_IN_LATENT = {
    f"self_attention.linear_{x}_up_proj.layer_norm_weight": f"self_attention.{x}_layernorm.weight"
    for x in ("q", "kv")
}


def source_args(export: Export) -> Args:
    """The source's arguments. All are None if the source is no Megatron run."""
    return export.settings.args if isinstance(export.settings, MegatronRun) else Args()


def has_keys_per_layer(export: Export, options: Options) -> bool:
    """Whether to write a key per layer. Megatron wants that if `moe_layer_freq` is a list."""
    architecture = identify(export.config)
    assert architecture.family
    sparse = architecture.family.sparse_layers(architecture.sizes, architecture.config)
    is_mixed = 0 < len(sparse) < architecture.sizes["layers"]
    if is_mixed and options.layer_keys == "stacked":
        raise OptionError(
            "Only some layers have experts, so Megatron cannot stack their keys.",
            "Pass --layer-keys per-layer.",
        )
    usual = is_mixed or bool(architecture.family.sparse.first)
    return options.layer_keys == "per-layer" if options.layer_keys else usual


def as_stored(export: Export, options: Options) -> dict[str, Node]:
    """The tensors to write. A Megatron source keeps its layout, so that its own flags still fit."""
    tensors: dict[str, Node] = {}
    layers: dict[int, dict[str, Node]] = {}
    for name, node in layout.from_plain(export.tensors, source_args(export)).items():
        if found := _LAYER.fullmatch(name):
            layers.setdefault(int(found[1]), {})[found[2]] = node
        else:
            tensors[name] = node
    total = identify(export.config).sizes["layers"]
    is_per_layer = has_keys_per_layer(export, options)
    stacks: dict[str, list[Node]] = {}
    for number in sorted(layers):
        for key, node in _respell_norms(layers[number], options.layer_spec == "local").items():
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
                f"The layers differ in {name}, so its keys cannot be stacked.",
                "Pass --layer-keys per-layer, if your run asks for such keys.",
            )
        tensors[name] = stack(nodes)
    return tensors


def _respell_norms(layer: Tensors, is_local: bool) -> dict[str, Node]:
    is_latent, is_sparse = any("kv_up_proj" in key for key in layer), "mlp.router.weight" in layer
    unfused = dict(_BEFORE_LATENT) if is_latent else {}
    if is_latent and is_local:
        unfused |= _IN_LATENT | _BEFORE_MLP
    if is_sparse and not is_local:
        unfused |= _BEFORE_MLP
    return {unfused.get(key, key): node for key, node in layer.items()}
