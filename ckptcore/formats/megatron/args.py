"""The Megatron settings that ckptflow translates, with one name and type for every trainer.

All other settings are classified in allow_list.toml.
"""

from typing import Annotated, Any, Self

from pydantic import AliasChoices, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from ckptcore.errors import SourceError

Count = Annotated[int, Field(ge=0, le=2**31)]


def _spelled(*names: str) -> Any:
    """A field that trainers store under any of these names."""
    return Field(None, validation_alias=AliasChoices(*names))


def _parse_list(value: Any) -> Any:
    """Some trainers store a list as text, such as `[0, 1, 1]`."""
    return value.strip("[] ").split(",") if isinstance(value, str) and "," in value else value


Pattern = Annotated[Count | list[Count] | None, BeforeValidator(_parse_list)]  # over the layers


class VisionArgs(BaseModel, defer_build=True):
    """The settings of a vision tower that its shapes do not show."""

    num_heads: Count | None = None
    hidden_act: str | None = None
    deepstack_visual_indexes: list[Count] | None = None


class Args(BaseModel):
    """A field is None if the run does not state it. Other settings are in `model_extra`."""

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
    layernorm_epsilon: float | None = _spelled("layernorm_epsilon", "norm_epsilon")
    apply_layernorm_1p: bool | None = _spelled(
        "layernorm_zero_centered_gamma", "apply_layernorm_1p"
    )
    untie_embeddings_and_output_weights: bool | None = None
    share_embeddings_and_output_weights: bool | None = None
    vocab_size: Count | None = None
    make_vocab_size_divisible_by: Count | None = None
    seq_length: Count | None = None
    max_position_embeddings: Count | None = None
    window_size: tuple[int, int] | Count | None = None  # one number is Gemma 3's whole window
    window_attn_skip_freq: Pattern = None
    interleaved_attn_pattern: tuple[Count, Count] | None = None  # layers with a window, and without
    softmax_scale: float | None = None
    activation_func_clamp_value: float | None = None

    position_embedding_type: str | None = None
    rotary_base: float | tuple[float, float] | None = None  # a pair is Gemma 3's local and global
    mrope_section: list[Count] | None = None
    rotary_percent: float | None = None
    partial_rotary_factor: float | None = None  # ms-swift's name for rotary_percent
    rotary_interleaved: bool | None = None
    rotary_seq_len_interpolation_factor: float | None = _spelled(
        "rotary_seq_len_interpolation_factor", "seq_len_interpolation_factor"
    )
    use_rope_scaling: bool | None = None
    rope_scaling: bool | dict[str, Any] | None = None  # ms-swift copies config.json's dict
    rope_scaling_factor: float | None = None
    scale_factor: float | None = None  # this and the next three: NeMo's and Bridge's Llama 3
    low_freq_factor: float | None = None
    high_freq_factor: float | None = None
    old_context_len: Count | None = None
    yarn_rotary_scaling_factor: float | None = None
    yarn_original_max_position_embeddings: Count | None = None
    yarn_beta_fast: float | None = None
    yarn_beta_slow: float | None = None
    yarn_mscale: float | None = None
    yarn_mscale_all_dim: float | None = None
    yarn_correction_range_round_to_int: bool | None = None

    num_experts: Count | None = _spelled("num_experts", "num_moe_experts")
    moe_ffn_hidden_size: Count | None = None
    moe_layer_freq: Pattern = None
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
    attention_latent_norm_epsilon: float | None = None
    mla_down_proj_fusion: bool | None = None

    spec: Any = None
    dsa_indexer_n_heads: Count | None = None
    dsa_indexer_head_dim: Count | None = None
    dsa_indexer_topk: Count | None = None
    linear_num_key_heads: Count | None = None
    linear_num_value_heads: Count | None = None
    linear_key_head_dim: Count | None = None
    linear_value_head_dim: Count | None = None
    linear_conv_kernel_dim: Count | None = None
    mamba_num_heads: Count | None = None
    mamba_head_dim: Count | None = None
    mamba_num_groups: Count | None = None
    mamba_state_dim: Count | None = None
    vision_config: VisionArgs | None = None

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

    def has(self, name: str) -> bool:
        """Whether the run has this setting at all, even with the value None."""
        return name in self.model_fields_set or name in (self.model_extra or {})

    @property
    def is_of_megatron_lm(self) -> bool:
        """Whether these are all of Megatron-LM's arguments, so that an absent one was off."""
        return self.has("hybrid_attention_ratio")

    @property
    def kv_heads(self) -> int | None:
        """Megatron-LM stores `num_query_groups` even if grouped-query attention is off."""
        groups = None if self.group_query_attention is False else self.num_query_groups
        return groups or self.num_attention_heads

    @property
    def head_dim(self) -> int | None:
        heads = self.num_attention_heads
        return self.kv_channels or (heads and (self.hidden_size or 0) // heads) or None

    @property
    def rotary_fraction(self) -> float | None:
        """The share of each head's rows that the rotary embedding turns."""
        if self.rotary_percent in (None, 1) and self.partial_rotary_factor:
            return self.partial_rotary_factor
        return self.rotary_percent

    @classmethod
    def spellings(cls) -> set[str]:
        """Every name under which a trainer stores one of the fields."""
        aliases = (field.validation_alias for field in cls.model_fields.values())
        choices = (alias.choices for alias in aliases if isinstance(alias, AliasChoices))
        return {*cls.model_fields, *(str(name) for names in choices for name in names)}
