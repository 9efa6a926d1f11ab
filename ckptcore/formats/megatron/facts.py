"""Translates Megatron's arguments into the terms of config.json.

A size has the name that the family files give it, and a setting has its key in config.json.
Whatever the run does not state is left out.
"""

from math import inf
from typing import Any

from ckptcore.errors import SourceError
from ckptcore.formats.megatron.allow_list import COPY_AS_STORED, arguments_of
from ckptcore.formats.megatron.args import Args
from ckptcore.models.evidence import is_same, layer_types, tidy_scaling
from ckptcore.models.family import Family

Facts = dict[str, Any]

_MOST_LAYERS = 4096
YARN = {"original_max_position_embeddings": 4096, "beta_fast": 32.0, "beta_slow": 1.0}
# The sizes that only some families have, by their arguments. Every run has defaults for them.
MIXER_SIZES = {
    "dsa_indexer_n_heads": "index_heads",
    "dsa_indexer_head_dim": "index_dim",
    "linear_num_key_heads": "key_heads",
    "linear_num_value_heads": "value_heads",
    "linear_key_head_dim": "key_dim",
    "linear_value_head_dim": "value_dim",
    "linear_conv_kernel_dim": "conv_kernel",
    "mamba_num_heads": "mamba_heads",
    "mamba_head_dim": "mamba_dim",
    "mamba_num_groups": "mamba_groups",
    "mamba_state_dim": "mamba_state",
}


def sizes_of(args: Args) -> dict[str, int]:
    sizes: dict[str, int | None] = {
        "layers": args.num_layers,
        "hidden": args.hidden_size,
        "ffn": args.ffn_hidden_size,
        "heads": args.num_attention_heads,
        "kv_heads": args.kv_heads,
        "qkv_bias": args.add_bias_linear or args.add_qkv_bias,
        "mlp_bias": args.add_bias_linear,
    }
    if not args.spec:  # slime's own modules take their sizes from transformers' config
        sizes |= {size: getattr(args, name) for name, size in MIXER_SIZES.items()}
    if args.multi_latent_attention:
        sizes |= {"q_latent": args.q_lora_rank or 0, "kv_latent": args.kv_lora_rank}
        sizes |= {"nope_dim": args.qk_head_dim, "rope_dim": args.qk_pos_emb_head_dim}
        sizes |= {"v_dim": args.v_head_dim, "kv_heads": args.num_attention_heads}
    else:
        sizes |= {"head_dim": args.head_dim, "qk_norm": args.qk_layernorm}
    if args.num_experts:
        width = args.moe_ffn_hidden_size or args.ffn_hidden_size or 1
        shared = args.moe_shared_expert_intermediate_size or 0
        sizes |= {"experts": args.num_experts, "expert_ffn": width}
        sizes |= {"shared_ffn": shared, "shared_experts": shared // width}
    return {name: size for name, size in sizes.items() if size is not None}


def settings_of(args: Args) -> Facts:
    untied = args.untie_embeddings_and_output_weights
    tied = args.share_embeddings_and_output_weights if untied is None else not untied
    is_whole_rotary = args.multi_latent_attention and args.rope_type != "rope"
    stated = {
        "rms_norm_eps": args.layernorm_epsilon,
        "partial_rotary_factor": None if is_whole_rotary else args.rotary_fraction,
        "mrope_section": args.mrope_section,
        "hidden_act": "silu" if args.has("swiglu") or args.has("activation_func") else None,
        "query_pre_attn_scalar": args.softmax_scale and round(args.softmax_scale**-2, 3),
        "index_topk": args.dsa_indexer_topk,
        "tie_word_embeddings": tied,
    }
    facts: Facts = {key: value for key, value in stated.items() if value is not None}
    if args.has("activation_func_clamp_value"):
        facts["swiglu_limit"] = args.activation_func_clamp_value
    if args.has("softmax_scale") and args.softmax_scale is None and args.head_dim:
        facts["query_pre_attn_scalar"] = args.head_dim
    facts |= _rotary_of(args) | _window_of(args)
    return facts | (_routing_of(args) if args.num_experts else {})


def _rotary_of(args: Args) -> Facts:
    if isinstance(args.rotary_base, tuple):  # only the layers without a window are scaled
        scaling = tidy_scaling({"rope_type": "linear", "factor": args.rope_scaling_factor or 1})
        local, base = args.rotary_base
        return {"rope_local_base_freq": local, "rope_theta": base, "rope_scaling": scaling}
    bases = dict.fromkeys(("rope_theta", "rope_local_base_freq"), args.rotary_base)
    return (bases if args.rotary_base else {}) | _scaling_of(args)


def _window_of(args: Args) -> Facts:
    if not (args.has("window_size") or args.is_of_megatron_lm):
        return {}
    # Megatron's pair counts the tokens before the current one, and transformers includes it.
    size = args.window_size or 0
    window = size[0] + 1 if isinstance(size, tuple) else size
    pattern = args.interleaved_attn_pattern
    skipped = sum(pattern) if pattern else args.window_attn_skip_freq
    if not isinstance(skipped, list):
        layers = range(1, min(args.num_layers or 0, _MOST_LAYERS) + 1)
        skipped = [not skipped or number % skipped for number in layers]
    types = {"layer_types": layer_types(window and each for each in skipped)} if skipped else {}
    return {"sliding_window": window, "use_sliding_window": False} | types


def _routing_of(args: Args) -> Facts:
    if args.moe_router_topk is None:
        return {}
    scoring, top = args.moe_router_score_function or "softmax", args.moe_router_topk
    groups, chosen = args.moe_router_num_groups or 1, args.moe_router_group_topk or 0
    is_limited = 0 < chosen < groups
    if is_limited and top // chosen != 2:
        raise SourceError(
            f"With moe_router_topk={top} and moe_router_group_topk={chosen}, Megatron scores a "
            f"group by its best {top // chosen} experts, and transformers by its best 2.",
            COPY_AS_STORED,
        )
    return {
        "num_experts_per_tok": top,
        "scoring_func": scoring,
        "norm_topk_prob": not args.moe_router_pre_softmax if scoring == "softmax" else top > 1,
        "routed_scaling_factor": args.moe_router_topk_scaling_factor or 1.0,
        "n_group": groups if is_limited else 1,
        "topk_group": chosen if is_limited else 1,
    }


def _scaling_of(args: Args) -> Facts:
    if isinstance(args.rope_scaling, dict):
        return {"rope_scaling": tidy_scaling(args.rope_scaling)}
    if args.position_embedding_type == "yarn":
        return {"rope_scaling": _plain_yarn_of(args)}
    if args.multi_latent_attention:
        return {"rope_scaling": _yarn_of(args)} if args.rotary_scaling_factor else {}
    if args.scale_factor or args.use_rope_scaling or args.rope_scaling:
        return {"rope_scaling": _llama3_of(args)}
    if factor := args.rotary_seq_len_interpolation_factor or 0:
        return {"rope_scaling": tidy_scaling({"rope_type": "linear", "factor": factor})}
    return {"rope_scaling": None} if False in (args.use_rope_scaling, args.rope_scaling) else {}


def _llama3_of(args: Args) -> Facts:
    passed_on = args.rope_scaling_factor if _uses_scaling_factor(args) else None
    return {
        "rope_type": "llama3",
        "factor": args.scale_factor or passed_on or 8.0,
        "low_freq_factor": args.low_freq_factor or 1.0,
        "high_freq_factor": args.high_freq_factor or 4.0,
        "original_max_position_embeddings": args.old_context_len or 8192,
    }


def _uses_scaling_factor(args: Args) -> bool:
    """Up to 0.16, Megatron-LM's own script ignores `rope_scaling_factor` and uses 8."""
    return not args.is_of_megatron_lm or any(
        map(args.has, ("hybrid_layer_pattern", "hf_checkpoint"))  # a later release, or slime
    )


def _plain_yarn_of(args: Args) -> Facts | None:
    """YaRN without latent attention has arguments of its own."""
    scaling = {key: getattr(args, f"yarn_{key}") or default for key, default in YARN.items()}
    scaling |= {"mscale": args.yarn_mscale, "mscale_all_dim": args.yarn_mscale_all_dim}
    scaling |= {"truncate": args.yarn_correction_range_round_to_int}
    return tidy_scaling({"rope_type": "yarn", "factor": args.yarn_rotary_scaling_factor, **scaling})


def _yarn_of(args: Args) -> Facts | None:
    factor, mscale, all_dim = args.rotary_scaling_factor or 1, args.mscale, args.mscale_all_dim
    is_yarn = args.rope_type in (None, "yarn")
    # Releases before 0.14, which lack `cache_mla_latents`, scale attention by mscale instead.
    is_old = args.is_of_megatron_lm and not args.has("cache_mla_latents")
    # transformers uses the two mscales only if neither is 0. Otherwise it takes mscale to be 1.
    is_ignored = is_yarn and (mscale == 0 if all_dim else mscale not in (None, 1))
    differs = is_ignored or (is_old and mscale != all_dim) or (all_dim and not is_yarn)
    if factor > 1 and differs:
        raise SourceError(
            f"With rope_type={args.rope_type}, mscale={mscale} and mscale_all_dim={all_dim}, "
            "this Megatron scales attention in a way that transformers does not.",
            COPY_AS_STORED,
        )
    scaling = {key: getattr(args, key) or default for key, default in YARN.items()}
    scaling |= {"factor": factor, "mscale": mscale, "mscale_all_dim": all_dim}
    return tidy_scaling({"rope_type": "yarn", **scaling}) if is_yarn else None


def differences(args: Args, settings: Facts, family: Family) -> dict[str, Any]:
    """The run's value for each of `settings` that would make the model compute something else."""
    length = args.seq_length or inf

    def effect(key: str, value: Any) -> Any:
        # A window that is longer than the training sequences had no effect.
        is_window = key == "sliding_window" and isinstance(value, int)
        return min(value or inf, length) if is_window else value

    found = settings_of(args)
    if "activation_func" in arguments_of(family):  # which the allow-list has checked
        found.pop("hidden_act", None)
    return {
        key: value
        for key, value in found.items()
        if key in settings and not is_same(effect(key, value), effect(key, settings[key]))
    }
