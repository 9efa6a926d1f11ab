"""The further arguments that Megatron-Bridge's `load_megatron_model` reads from a checkpoint.

It takes `args` for all of Megatron-LM's, and has no default for any of these.
"""

from typing import Any

from ckptcore.containers.pickle.records import Global
from ckptcore.tensors.dtypes import BF16, F16, F32, DType

# None and not False, because `--use-checkpoint-args` puts any other value over the user's flag.
_UNSET = (
    "decoder_first_pipeline_num_layers",
    "decoder_last_pipeline_num_layers",
    "heterogeneous_layers_config_path",
    "moe_grouped_gemm",
    "num_experts",
)
_OFF = (
    "bias_swiglu_fusion",
    "fp16_lm_cross_entropy",
    "fp8_param_gather",
    "init_method_xavier_uniform",
    "init_model_with_meta_device",
    "is_hybrid_model",
    "multi_latent_attention",
    "overlap_p2p_comm",
    "qk_l2_norm",
    "squared_relu",
    "use_rope_scaling",
)
# Bridge passes none of these on to the model.
_DROPPED = ("activation_func", "rotary_seq_len_interpolation_factor")
_LLAMA_3_FACTOR = 8


def builds_same_model(args: dict[str, Any]) -> bool:
    """Whether Bridge heeds all of `args`. If not, it had better fail than compute another model."""
    factor = args.get("rope_scaling_factor", _LLAMA_3_FACTOR)
    return factor == _LLAMA_3_FACTOR and not any(args.get(name) for name in _DROPPED)


def bridge_args(dtype: DType, is_local: bool) -> dict[str, Any]:
    """What the model's own arguments leave open. Those take precedence."""
    return {
        **dict.fromkeys(_UNSET),
        **dict.fromkeys(_OFF, False),
        "params_dtype": Global("torch", (dtype if dtype in (BF16, F16) else F32).name),
        "bf16": dtype is BF16,
        "fp16": dtype is F16,
        "transformer_impl": "local" if is_local else "transformer_engine",
        "no_persist_layer_norm": True,  # the local norms have no such kernel
        "cp_comm_type": ["p2p"],
        "config_logger_dir": "",
        # Bridge sizes the embedding by a tokenizer. This one needs no file, and has `vocab_size`.
        "tokenizer_type": "NullTokenizer",
        "make_vocab_size_divisible_by": 1,
    }
