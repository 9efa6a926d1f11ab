"""Turns an export's tensors into the keys that a Megatron run asks for when it loads.

This is the inverse of keys.py:

1. layout.py restores a Megatron source's rotary rows, and centres the norms as the run will.
2. A norm gets its unfused name wherever the layer spec does not fuse it into a linear.
3. Layers beyond the decoder's become `mtp.layers.<k>.*`.
4. Unless keys are per layer, each `decoder.layers.<i>.*` [...] is stacked to [layers, ...].
"""

import re

from ckptcore.errors import OptionError
from ckptcore.formats.export import Export
from ckptcore.formats.megatron import layout
from ckptcore.formats.megatron.args import Args
from ckptcore.formats.megatron.keys import PART, centered_in
from ckptcore.formats.megatron.settings import MegatronRun
from ckptcore.job.options import Options
from ckptcore.models.architecture import identify
from ckptcore.tensors.cutting import stack
from ckptcore.tensors.node import Node, Tensors

_LAYER = re.compile(rf"{PART}decoder\.layers\.([0-9]+)\.(.*)")
_TOWER = "vision_model."
_AROUND_EXTRA = ("enorm.", "hnorm.", "eh_proj.", "final_layernorm.")

# naming.toml spells each norm as fused into the linear after it. These are the unfused names.
_BEFORE_MLP = {"mlp.linear_fc1.layer_norm_weight": "pre_mlp_layernorm.weight"}
_INPUT_NORM = "self_attention.linear_qkv.layer_norm_weight"
# A hybrid's layer has its input norm in whichever of these modules it has.
_INPUT_NORMS = {
    "self_attention.out_proj.weight": "self_attention.in_proj.layer_norm_weight",
    "mixer.out_proj.weight": "mixer.in_proj.layer_norm_weight",
    "self_attention.linear_proj.weight": "self_attention.linear_qkv.layer_norm_weight",
    "mlp.router.weight": "pre_mlp_layernorm.weight",
    "mlp.linear_fc2.weight": "mlp.linear_fc1.layer_norm_weight",
}
_IN_LATENT = {
    f"self_attention.linear_{x}_up_proj.layer_norm_weight": f"self_attention.{x}_layernorm.weight"
    for x in ("q", "kv")
}


def layout_args(export: Export) -> Args:
    """The arguments that decide the layout: a Megatron source's own, or else the family's."""
    if isinstance(export.settings, MegatronRun):
        return export.settings.args
    family = identify(export.config).family
    return Args.parse(
        {"apply_layernorm_1p": bool(family and family.text.zero_centered)}, export.url
    )


def has_keys_per_layer(export: Export, options: Options) -> bool:
    """Whether to write a key per layer. Megatron wants that if `moe_layer_freq` is a list."""
    architecture = identify(export.config)
    family = architecture.family
    assert family
    kinds = {tensor.layers for tensor in family.tensors.values() if tensor.layers}
    counts = (len(family.layers_of(kind, architecture.config)) for kind in kinds)
    is_mixed = any(0 < count < architecture.sizes["layers"] for count in counts)
    if is_mixed and options.layer_keys == "stacked":
        raise OptionError(
            "The layers are of several kinds, so Megatron cannot stack their keys.",
            "Pass --layer-keys per-layer.",
        )
    usual = is_mixed or bool(family.layer_kinds["sparse"].first)
    return options.layer_keys == "per-layer" if options.layer_keys else usual


def weights_as_stored(export: Export, options: Options) -> dict[str, Node]:
    """A Megatron source keeps its layout, so that its own flags still fit."""
    is_centered = centered_in(identify(export.config))
    plain = layout.from_plain(export.model_tensors, layout_args(export), is_centered)
    return to_run_keys(plain, export, options)


def to_run_keys(plain: Tensors, export: Export, options: Options) -> dict[str, Node]:
    """Steps 2 to 4, which serve an optimizer's state too."""
    architecture = identify(export.config)
    tensors: dict[str, Node] = {}
    layers: dict[tuple[str, int], dict[str, Node]] = {}
    for name, node in plain.items():
        if found := _LAYER.fullmatch(name):
            layers.setdefault((found[1], int(found[2])), {})[found[3]] = node
        else:
            tensors[re.sub(rf"^{PART}score\.", r"\1output_layer.", name)] = node
    total, is_per_layer = architecture.sizes["layers"], has_keys_per_layer(export, options)
    has_indexer = "index_heads" in architecture.sizes
    stacks: dict[str, list[Node]] = {}
    for (part, number), layer in sorted(layers.items()):
        for key, node in _respell_norms(layer, options.layer_spec == "local", has_indexer).items():
            if part == _TOWER or not (is_per_layer or number >= total):
                stacks.setdefault(f"{part}decoder.layers.{key}", []).append(node)
            elif number >= total:
                inner = "" if key.startswith(_AROUND_EXTRA) else "transformer_layer."
                tensors[f"{part}mtp.layers.{number - total}.{inner}{key}"] = node
            else:
                tensors[f"{part}decoder.layers.{number}.{key}"] = node
    for name, nodes in stacks.items():
        count = architecture.sizes["vision_layers"] if name.startswith(_TOWER) else total
        if len(nodes) < count or len({(node.dtype, node.shape) for node in nodes}) > 1:
            raise OptionError(
                f"The layers differ in {name}, so its keys cannot be stacked.",
                "Pass --layer-keys per-layer, if your run asks for such keys.",
            )
        tensors[name] = stack(nodes)
    return tensors


def _respell_norms(layer: Tensors, is_local: bool, has_indexer: bool) -> dict[str, Node]:
    is_latent, is_sparse = any("kv_up_proj" in key for key in layer), "mlp.router.weight" in layer
    input_norm = next((norm for key, norm in _INPUT_NORMS.items() if key in layer), _INPUT_NORM)
    respelled = {_INPUT_NORM: "input_layernorm.weight" if is_latent else input_norm}
    if is_latent and (is_local or has_indexer):  # the indexer reads the normed latents
        respelled |= _IN_LATENT
    if (is_latent and is_local) or (is_sparse and not is_local):
        respelled |= _BEFORE_MLP
    return {respelled.get(key, key): node for key, node in layer.items()}
