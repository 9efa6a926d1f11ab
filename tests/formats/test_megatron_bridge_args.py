"""The arguments that Megatron-Bridge's `load_megatron_model` needs in what we write."""

import pytest
import torch

import ckptcore
from ckptcore.formats.megatron.allow_list import unclassified
from tests.support import megatron, models

# What Bridge 0.6.2 reads without a default, for a gated MLP.
NEEDED = """
bf16 bias_swiglu_fusion config_logger_dir cp_comm_type decoder_first_pipeline_num_layers
decoder_last_pipeline_num_layers fp16 fp16_lm_cross_entropy fp8_param_gather group_query_attention
heterogeneous_layers_config_path init_method_xavier_uniform init_model_with_meta_device
is_hybrid_model make_vocab_size_divisible_by max_position_embeddings moe_grouped_gemm mtp_num_layers
multi_latent_attention no_persist_layer_norm normalization num_experts num_query_groups
overlap_p2p_comm params_dtype position_embedding_type qk_l2_norm qk_layernorm rotary_base
rotary_interleaved rotary_percent squared_relu swiglu tokenizer_type transformer_impl
untie_embeddings_and_output_weights use_rope_scaling vocab_size
"""
LLAMA_3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA_3 |= {"original_max_position_embeddings": 8192, "rope_theta": 5e5}


@pytest.fixture
def written(tmp_path, out):
    def args_of(model, **options):
        model.save_pretrained(tmp_path / "hf")
        ckptcore.convert({"source": tmp_path / "hf", "dest": out, "to": "megatron", **options})
        return megatron.stored_args(out / "release")

    return args_of


def scaled_llama(**rope):
    return models.tiny("llama", rope_parameters=rope, max_position_embeddings=65536)


@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "deepseek_v3", "qwen3_next"])
def test_every_argument_is_there_and_known_to_our_reader(written, family):
    args = written(models.tiny(family))
    assert not set(NEEDED.split()) - args.keys()
    assert not unclassified(args)
    assert args["multi_latent_attention"] == (family == "deepseek_v3")
    assert (args["hidden_dropout"], args["attention_dropout"]) == (0, 0)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_the_precision_is_that_of_the_weights(written, dtype):
    args = written(models.tiny("llama"), dtype=dtype)
    assert args["params_dtype"] is getattr(torch, dtype)
    assert (args["bf16"], args["fp16"]) == (dtype == "bfloat16", dtype == "float16")


def test_the_arguments_follow_the_keys(written):
    args = written(models.tiny("llama"), layer_keys="per-layer", layer_spec="local")
    assert (args["hetereogenous_dist_checkpoint"], args["transformer_impl"]) == (True, "local")


@pytest.mark.parametrize("factor", [8.0, 32.0])
def test_bridge_has_only_one_llama_3_factor(written, factor):
    assert ("params_dtype" in written(scaled_llama(**LLAMA_3, factor=factor))) == (factor == 8)


@pytest.mark.parametrize(
    "make",
    [
        lambda: scaled_llama(rope_type="linear", factor=2.0, rope_theta=1e4),
        lambda: models.tiny("gemma3_text"),
        lambda: models.tiny("gpt_oss"),
        lambda: models.tiny("nemotron_h"),
        lambda: models.tiny("qwen3_vl"),
        lambda: models.tiny("qwen3", "Qwen3ForSequenceClassification", num_labels=1),
    ],
)
def test_bridge_is_left_to_fail_where_it_would_build_another_model(written, make):
    assert not {"params_dtype", "tokenizer_type"} & written(make()).keys()
