"""Translates a config.json into the arguments under which Megatron computes the same model."""

from typing import Any

from ckptcore.errors import OptionError, some
from ckptcore.formats.megatron import facts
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


def to_args(architecture: Architecture) -> dict[str, Any]:
    """Megatron's arguments for the config. Raises if Megatron cannot express the config."""
    family, sizes, config = architecture.family, architecture.sizes, architecture.config
    assert family
    settings, names = evidence.settings_of(config), list(architecture.shapes or ())

    def has(*endings: str) -> bool:
        return any(name.endswith(endings) for name in names)

    window = settings["sliding_window"]
    args = {
        "num_layers": sizes["layers"],
        "hidden_size": sizes["hidden"],
        "ffn_hidden_size": sizes["ffn"],
        "num_attention_heads": sizes["heads"],
        "group_query_attention": sizes["kv_heads"] < sizes["heads"],
        "num_query_groups": sizes["kv_heads"],
        "kv_channels": sizes.get("v_dim") or sizes["head_dim"],
        "vocab_size": sizes["vocab"],
        "max_position_embeddings": config.get("max_position_embeddings"),
        "normalization": "RMSNorm",
        "norm_epsilon": settings["rms_norm_eps"],  # its name before 0.16
        "layernorm_epsilon": settings["rms_norm_eps"],
        "swiglu": True,
        "add_bias_linear": has("down_proj.bias"),
        "add_qkv_bias": has("q_proj.bias"),
        "qk_layernorm": has("k_norm.weight", "kv_a_layernorm.weight"),
        "untie_embeddings_and_output_weights": not settings["tie_word_embeddings"],
        "window_size": (window - 1, 0) if window else None,
        "position_embedding_type": "rope",
        "rotary_base": settings["rope_theta"],
        "rotary_percent": settings["partial_rotary_factor"],
        **_scaling(settings["rope_scaling"] or {}, is_latent="kv_latent" in sizes),
    }
    if "kv_latent" in sizes:
        args |= {arg: sizes[size] or None for arg, size in _LATENT.items()}
        args |= {"multi_latent_attention": True, "group_query_attention": False}
    if sizes.get("experts"):
        args |= _experts(architecture, settings)
    lacking = list(facts.differences(Args.parse(args, "config.json"), settings))
    if has("o_proj.bias") != has("down_proj.bias"):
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


def _scaling(scaling: dict[str, Any], is_latent: bool) -> dict[str, Any]:
    kind, factor = scaling.get("rope_type"), scaling.get("factor", 1.0)
    if is_latent:
        return {
            "rope_type": "yarn" if kind == "yarn" else "rope",
            "rotary_scaling_factor": factor,
            "mscale": scaling.get("mscale", 1.0),
            "mscale_all_dim": scaling.get("mscale_all_dim", 0.0),
        } | {key: scaling[key] for key in facts.YARN if key in scaling}
    if kind == "llama3":
        return {"use_rope_scaling": True, "rope_scaling_factor": factor}
    linear = {"rotary_seq_len_interpolation_factor": factor} if kind == "linear" else {}
    return {"use_rope_scaling": False} | linear


def _experts(architecture: Architecture, settings: dict[str, Any]) -> dict[str, Any]:
    assert architecture.family
    sizes, is_sigmoid = architecture.sizes, settings["scoring_func"] == "sigmoid"
    sparse = architecture.family.sparse_layers(sizes, architecture.config)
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
