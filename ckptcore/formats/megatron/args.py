"""A run's settings, typed once from any trainer's spelling: `args`, or a YAML or JSON file."""

import re
from typing import Annotated, Any, Self

from pydantic import AliasChoices, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from ckptcore.errors import SourceError, some

Count = Annotated[int, Field(ge=0, le=2**31)]

# Each of these makes another model than any family's, unless it has this value or none.
_PLAIN = {
    "normalization": "RMSNorm",
    "position_embedding_type": "rope",
    "softmax_type": "vanilla",
    "swiglu": "True",
    "gated_linear_unit": "True",
}
_OFF = """
    activation_func_clamp_value apply_residual_connection_post_layernorm attention_output_gate
    experimental_attention_variant glu_linear_offset heterogeneous_block_specs
    heterogeneous_layers_config_encoded_json heterogeneous_layers_config_path hybrid_layer_pattern
    hybrid_override_pattern is_hybrid_model linear_attention_freq moe_apply_probs_on_input
    moe_latent_size moe_mlp_glu_interleave_size moe_shared_expert_glu_interleave_size mrope_section
    mtp_hybrid_override_pattern mtp_use_repeated_layer no_rope_freq qk_l2_norm quick_geglu
    softmax_scale spec use_legacy_models use_mup window_attn_skip_freq
""".split()  # noqa: SIM905
_BALANCING = "moe_router_load_balancing_type"  # one or a list; sinkhorn also changes the scores
_ONLY_LOSSES = {"none", "aux_loss", "seq_aux_loss", "global_aux_loss"}
_NOTHING = ("none", "false", "0", "0.0", "", "[]")


def _also(*names: str) -> Any:
    return Field(None, validation_alias=AliasChoices(*names))


def _pattern(value: Any) -> Any:
    """Some trainers keep the list as text."""
    return value.strip("[] ").split(",") if isinstance(value, str) and "," in value else value


class Args(BaseModel):
    """None is what the run does not say. The fields that are not listed are in `model_extra`."""

    model_config = ConfigDict(extra="allow", defer_build=True, protected_namespaces=())

    num_layers: Count | None = None
    hidden_size: Count | None = None
    ffn_hidden_size: Count | None = None
    num_attention_heads: Count | None = None
    group_query_attention: bool | None = None
    num_query_groups: Count | None = None
    kv_channels: Count | None = None
    add_bias_linear: bool | None = None
    add_qkv_bias: bool | None = None
    qk_layernorm: bool | None = None
    layernorm_epsilon: float | None = _also("layernorm_epsilon", "norm_epsilon")
    apply_layernorm_1p: bool | None = _also("layernorm_zero_centered_gamma", "apply_layernorm_1p")
    untie_embeddings_and_output_weights: bool | None = None
    share_embeddings_and_output_weights: bool | None = None
    vocab_size: Count | None = None
    make_vocab_size_divisible_by: Count | None = None
    seq_length: Count | None = None
    max_position_embeddings: Count | None = None
    window_size: tuple[int, int] | None = None

    rotary_base: float | None = None
    rotary_percent: float | None = None
    rotary_interleaved: bool | None = None
    rotary_seq_len_interpolation_factor: float | None = _also(
        "rotary_seq_len_interpolation_factor", "seq_len_interpolation_factor"
    )
    use_rope_scaling: bool | None = None
    rope_scaling: bool | dict[str, Any] | None = None  # ms-swift's is that of config.json
    rope_scaling_factor: float | None = None
    scale_factor: float | None = None  # NeMo's and Bridge's Llama 3

    num_experts: Count | None = _also("num_experts", "num_moe_experts")
    moe_ffn_hidden_size: Count | None = None
    moe_layer_freq: Annotated[Count | list[Count] | None, BeforeValidator(_pattern)] = None
    moe_shared_expert_intermediate_size: Count | None = None
    moe_router_topk: Count | None = None
    moe_router_pre_softmax: bool | None = None
    moe_router_score_function: str | None = None
    moe_router_num_groups: Count | None = None
    moe_router_group_topk: Count | None = None
    moe_router_topk_scaling_factor: float | None = None

    multi_latent_attention: bool | None = None
    q_lora_rank: Count | None = None
    kv_lora_rank: Count | None = None
    qk_head_dim: Count | None = None
    qk_pos_emb_head_dim: Count | None = None
    v_head_dim: Count | None = None
    rope_type: str | None = None
    rotary_scaling_factor: float | None = None
    mscale: float | None = None
    mscale_all_dim: float | None = None
    original_max_position_embeddings: Count | None = None
    beta_fast: float | None = None
    beta_slow: float | None = None
    mla_down_proj_fusion: bool | None = None

    tensor_model_parallel_size: Count | None = None
    pipeline_model_parallel_size: Count | None = None
    virtual_pipeline_model_parallel_size: Count | None = None
    expert_model_parallel_size: Count | None = None
    expert_tensor_parallel_size: Count | None = None

    @classmethod
    def parse(cls, fields: dict[str, Any], url: str) -> Self:
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            first = error.errors()[0]
            raise SourceError(
                f"The run's settings in {url} give {first['loc'][0]} as {first['input']!r}, which "
                "is not understood."
            ) from None

    def says(self, name: str) -> bool:
        """Whether the run has this setting at all, even if as None."""
        return name in self.model_fields_set or name in (self.model_extra or {})

    @property
    def is_megatron_lms(self) -> bool:
        """Whether these are all of that script's arguments, so that what they lack was off."""
        return self.says("hybrid_attention_ratio")

    @property
    def kv_heads(self) -> int | None:
        """`args` has a number of groups even where they are not used."""
        groups = None if self.group_query_attention is False else self.num_query_groups
        return groups or self.num_attention_heads

    @property
    def head_dim(self) -> int | None:
        heads = self.num_attention_heads
        return self.kv_channels or (heads and (self.hidden_size or 0) // heads) or None

    def refuse_unhandled(self, url: str) -> None:
        extra = {
            k: str(value) for k, value in (self.model_extra or {}).items() if value is not None
        }
        found = [k for k in _OFF if extra.get(k, "").lower() not in _NOTHING]
        found += [k for k, v in _PLAIN.items() if extra.get(k, v).lower() != v.lower()]
        if "swiglu" not in extra and "silu" not in extra.get("activation_func", "silu").lower():
            found.append("activation_func")
        if not set(re.findall(r"\w+", extra.get(_BALANCING, "").lower())) <= _ONLY_LOSSES:
            found.append(_BALANCING)
        stated = [f"{key}={extra[key]}" for key in found]
        if self.multi_latent_attention and self.rotary_interleaved:
            stated.append("rotary_interleaved and multi_latent_attention")
        if stated:
            raise SourceError(
                f"{url} was trained with {some(stated)}, which no family here has. --select all "
                "copies its tensors under their stored names."
            )
