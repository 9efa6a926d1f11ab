"""Translates a config.json into the arguments under which Megatron computes the same model."""

from typing import Any

from ckptcore.checkpoint.config import lookup
from ckptcore.errors import OptionError, some
from ckptcore.formats.megatron import NAMING, facts
from ckptcore.formats.megatron.allow_list import arguments_to_write
from ckptcore.formats.megatron.args import Args
from ckptcore.models import evidence
from ckptcore.models.architecture import Architecture

_LATENT = {
    "q_lora_rank": "q_latent",
    "kv_lora_rank": "kv_latent",
    "qk_head_dim": "nope_dim",
    "qk_pos_emb_head_dim": "rope_dim",
    "v_head_dim": "v_dim",
}
_SETTINGS = {
    "activation_func_clamp_value": "swiglu_limit",
    "dsa_indexer_topk": "index_topk",
    "mrope_section": "mrope_section",
}
_MARKS = {"mamba": "M", "attention": "*", "dense": "-", "sparse": "E"}


def to_args(architecture: Architecture) -> dict[str, Any]:
    """Megatron's arguments for the config. Raises if Megatron cannot express the config."""
    family, sizes, config = architecture.family, architecture.sizes, architecture.config
    assert family
    settings, names = evidence.text_settings_of(config), list(architecture.shapes or ())

    def has(*endings: str) -> bool:
        return any(name.endswith(endings) for name in names)

    has_mlp_bias = has("down_proj.bias", "down_proj_bias")
    args = {
        "num_layers": sizes["layers"],
        "hidden_size": sizes["hidden"],
        "ffn_hidden_size": sizes["ffn"] or sizes["expert_ffn"],
        "num_attention_heads": sizes["heads"],
        "group_query_attention": sizes["kv_heads"] < sizes["heads"],
        "num_query_groups": sizes["kv_heads"],
        "kv_channels": sizes.get("v_dim") or sizes["head_dim"],
        "vocab_size": sizes["vocab"],
        "max_position_embeddings": lookup(config, family.text_key("max_position_embeddings")),
        "normalization": "RMSNorm",
        "norm_epsilon": settings["rms_norm_eps"],  # its name before 0.16
        "layernorm_epsilon": settings["rms_norm_eps"],
        "swiglu": True,
        "hidden_dropout": 0.0,  # Megatron's default for both is 0.1
        "attention_dropout": lookup(config, family.text_key("attention_dropout")) or 0.0,
        "add_bias_linear": has_mlp_bias,
        "add_qkv_bias": has("q_proj.bias"),
        "qk_layernorm": has("k_norm.weight", "kv_a_layernorm.weight"),
        "untie_embeddings_and_output_weights": not settings["tie_word_embeddings"],
        "position_embedding_type": "rope",
        "rotary_base": settings.get("rope_theta"),
        "rotary_percent": settings["partial_rotary_factor"],
        **_scaling(settings["rope_scaling"] or {}, is_latent="kv_latent" in sizes),
    }
    args |= _attention(settings) | _mixers(architecture, settings)
    if "kv_latent" in sizes:
        args |= {arg: sizes[size] or None for arg, size in _LATENT.items()}
        args |= {"multi_latent_attention": True, "group_query_attention": False}
    if family.layers_of("sparse", config):
        args |= _experts(architecture, settings)
    args |= arguments_to_write(family)
    lacking = list(facts.differences(Args.parse(args, "config.json"), settings, family))
    always = family.text.namings[NAMING].always
    lacking += [key for key, value in always.items() if not evidence.is_same(settings[key], value)]
    if "yarn_rotary_scaling_factor" in args and args["position_embedding_type"] != "yarn":
        lacking.append("rope_scaling")  # only that type of embedding reads the `yarn_` arguments
    if has("o_proj.bias") != has_mlp_bias:
        lacking.append("attention_bias and mlp_bias that differ")
    if args.get("moe_router_topk") == 1 and not args["moe_router_pre_softmax"]:
        lacking.append("norm_topk_prob with one expert per token")
    if lacking:
        raise OptionError(
            f"Megatron has no arguments for config.json's {some(lacking)}, so it would compute "
            "another model.",
            "If you mean to train that other model, change the config with --set.",
        )
    return args


def _attention(settings: dict[str, Any]) -> dict[str, Any]:
    window = settings["sliding_window"]
    args: dict[str, Any] = {"window_size": (window - 1, 0) if window else None}
    if types := settings.get("layer_types"):
        args["window_attn_skip_freq"] = [int(each == "sliding_attention") for each in types]
    if scalar := settings.get("query_pre_attn_scalar"):
        args["softmax_scale"] = scalar**-0.5
    if local := settings.get("rope_local_base_freq"):  # as Megatron-Bridge's Gemma 3 takes them
        factor = (settings["rope_scaling"] or {}).get("factor", 1.0)
        args |= {"rotary_base": (local, settings["rope_theta"]), "rope_scaling_factor": factor}
        args["rotary_seq_len_interpolation_factor"] = None
    return args


def _mixers(architecture: Architecture, settings: dict[str, Any]) -> dict[str, Any]:
    """The arguments that only some families have."""
    family, sizes, config = architecture.family, architecture.sizes, architecture.config
    assert family
    args: dict[str, Any] = {n: sizes[s] for n, s in facts.MIXER_SIZES.items() if s in sizes}
    args |= {name: settings[key] for name, key in _SETTINGS.items() if key in settings}
    if not family.parts:  # on text alone, the three sections turn as one
        args.pop("mrope_section", None)
    if sizes.get("latent"):
        args["moe_latent_size"] = sizes["latent"]
    layers = range(sizes["layers"])
    if linear := family.layers_of("linear_attention", config):
        args["linear_attention_freq"] = [int(layer in linear) for layer in layers]
    if "indexing" in family.layer_kinds:
        args |= _shared_indexers(family.layers_of("indexing", config), sizes["layers"])
    if "mamba" in family.layer_kinds:
        marks = {i: mark for kind, mark in _MARKS.items() for i in family.layers_of(kind, config)}
        args["hybrid_layer_pattern"] = "".join(marks.get(layer, "") for layer in layers)
    return args


def _shared_indexers(indexing: set[int], layers: int) -> dict[str, Any]:
    """In Megatron the first `offset` layers have an indexer, and then each `period`-th layer."""
    offset = next((layer for layer in range(layers) if layer not in indexing), 0)
    period = next((layer + 1 - offset for layer in sorted(indexing) if layer >= offset), layers)
    if indexing != {i for i in range(layers) if max(i + 1 - max(offset, 1), 0) % period == 0}:
        raise OptionError("Megatron has no arguments for config.json's indexer_types.")
    return {"dsa_indexer_topk_freq": period, "dsa_indexer_skip_topk_offset": offset}


def _scaling(scaling: dict[str, Any], is_latent: bool) -> dict[str, Any]:
    kind, factor = scaling.get("rope_type"), scaling.get("factor", 1.0)
    if is_latent:
        return {
            "rope_type": "yarn" if kind == "yarn" else "rope",
            "rotary_scaling_factor": factor,
            "mscale": scaling.get("mscale", 1.0),
            "mscale_all_dim": scaling.get("mscale_all_dim", 0.0),
        } | {key: scaling[key] for key in facts.YARN if key in scaling}
    if kind == "yarn":
        return {
            "use_rope_scaling": False,  # these count only under `position_embedding_type` yarn
            "yarn_rotary_scaling_factor": factor,
            "yarn_correction_range_round_to_int": scaling.get("truncate", True),
        } | {f"yarn_{key}": scaling[key] for key in facts.YARN if key in scaling}
    if kind == "llama3":
        return {"use_rope_scaling": True, "rope_scaling_factor": factor}
    linear = {"rotary_seq_len_interpolation_factor": factor} if kind == "linear" else {}
    return {"use_rope_scaling": False} | linear


def _experts(architecture: Architecture, settings: dict[str, Any]) -> dict[str, Any]:
    assert architecture.family
    sizes, is_sigmoid = architecture.sizes, settings["scoring_func"] == "sigmoid"
    sparse = architecture.family.layers_of("sparse", architecture.config)
    pattern = [int(layer in sparse) for layer in range(sizes["layers"])]
    is_limited, factor = settings["n_group"] != 1, settings["routed_scaling_factor"]
    return {
        "num_experts": sizes["experts"],
        "moe_layer_freq": 1 if all(pattern) else pattern,
        "moe_ffn_hidden_size": sizes.get("expert_ffn", sizes["ffn"]),
        "moe_shared_expert_intermediate_size": sizes.get("shared_ffn") or None,
        "moe_shared_expert_gate": any(
            "shared_expert_gate" in n for n in architecture.family.tensors
        ),
        "moe_router_topk": settings["num_experts_per_tok"],
        "moe_router_score_function": settings["scoring_func"],
        "moe_router_pre_softmax": is_sigmoid or not settings["norm_topk_prob"],
        "moe_router_enable_expert_bias": is_sigmoid,
        "moe_router_num_groups": settings["n_group"] if is_limited else None,
        "moe_router_group_topk": settings["topk_group"] if is_limited else None,
        "moe_router_topk_scaling_factor": None if factor == 1 else factor,
    }
