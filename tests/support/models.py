"""Tiny models of transformers' own classes, and their checkpoints as a trainer saves them."""

import json

import torch
import transformers
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from tokenizers.pre_tokenizers import Whitespace
from transformers import AutoConfig

from tests.support.tensors import exported

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
IDS = torch.arange(24).reshape(2, 12) * 7 % 37

# No two sizes are equal, so that a shape in the wrong terms cannot fit by chance.
_DECODER = {
    "vocab_size": 37,
    "hidden_size": 48,
    "intermediate_size": 20,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_SPARSE = {"num_experts_per_tok": 2, "moe_intermediate_size": 10}
_GROUPED = _SPARSE | {"n_routed_experts": 3, "n_group": 1, "topk_group": 1}
_GROUPED |= {"first_k_dense_replace": 1, "n_shared_experts": 3}
_LATENT = {"q_lora_rank": 14, "kv_lora_rank": 18, "num_key_value_heads": 4}
_LATENT |= {"qk_rope_head_dim": 4, "qk_nope_head_dim": 6, "v_head_dim": 7}
_ENCODER = {"hidden_size": 16, "intermediate_size": 12, "num_hidden_layers": 2}
_ENCODER |= {"num_attention_heads": 2}
_VISION = _ENCODER | {"image_size": 12, "patch_size": 3}
_SPEECH = {"vocab_size": 37, "d_model": 16, "pad_token_id": 0, "decoder_start_token_id": 1}
for _side in ("encoder", "decoder"):
    _SPEECH |= {f"{_side}_layers": 1, f"{_side}_attention_heads": 2, f"{_side}_ffn_dim": 8}

_DELTA = {"linear_num_key_heads": 2, "linear_num_value_heads": 6, "linear_key_head_dim": 5}
_DELTA |= {"linear_value_head_dim": 7, "full_attention_interval": 2, "head_dim": 24}
_SHARED = _SPARSE | {"num_experts": 3, "shared_expert_intermediate_size": 22}
_MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_interleaved": True}
_QWEN3_5 = _DECODER | _DELTA | {"rope_parameters": _MROPE | {"mrope_section": [1, 1, 1]}}
_QWEN3_VL = _DECODER | {"head_dim": 8, "rope_parameters": _MROPE | {"mrope_section": [2, 1, 1]}}
_TOWER = {"depth": 2, "hidden_size": 16, "intermediate_size": 14, "num_heads": 2, "patch_size": 3}
_TOWER |= {"out_hidden_size": 48, "num_position_embeddings": 25}
_DEEP_TOWER = _TOWER | {"deepstack_visual_indexes": [0, 1]}
_MAMBA = {"mamba_num_heads": 4, "mamba_head_dim": 6, "n_groups": 2, "ssm_state_size": 5}
_MAMBA |= {"layers_block_type": ["linear_attention", "moe", "full_attention", "mlp"]}
_MAMBA |= {"n_routed_experts": 3, "moe_shared_expert_intermediate_size": 22, "chunk_size": 8}

SETTINGS = {
    **dict.fromkeys(("llama", "mistral", "qwen2", "phi3", "granite", "olmo2", "smollm3"), _DECODER),
    "olmo3": _DECODER,
    **dict.fromkeys(("qwen3", "gemma", "gemma2", "gemma3_text"), _DECODER | {"head_dim": 8}),
    "mixtral": _DECODER | {"num_local_experts": 3},
    "olmoe": _DECODER | {"num_experts": 3, "num_experts_per_tok": 2},
    "gpt_oss": _DECODER | {"num_local_experts": 3, "num_experts_per_tok": 2, "head_dim": 8},
    "qwen2_moe": _DECODER | _SPARSE | {"num_experts": 3, "shared_expert_intermediate_size": 22},
    "qwen3_moe": _DECODER | _SPARSE | {"num_experts": 3},
    "glm4_moe": _DECODER | _GROUPED,
    "deepseek_v3": _DECODER | _GROUPED | _LATENT,
    "glm4_moe_lite": _DECODER | _GROUPED | _LATENT,
    "glm_moe_dsa": _DECODER | _GROUPED | _LATENT | {"index_n_heads": 3, "index_head_dim": 10},
    "hy_v3": _DECODER | _SPARSE | {"num_experts": 3, "head_dim": 8},
    "nemotron_h": _DECODER | _SPARSE | _MAMBA | {"head_dim": 8},
    "qwen3_next": _DECODER | _DELTA | _SHARED,
    "qwen3_5_text": _QWEN3_5,
    "qwen3_5_moe_text": _QWEN3_5 | _SHARED,
    "qwen3_5": {"text_config": _QWEN3_5, "vision_config": _TOWER},
    "qwen3_5_moe": {"text_config": _QWEN3_5 | _SHARED, "vision_config": _TOWER},
    "qwen3_vl": {"text_config": _QWEN3_VL, "vision_config": _DEEP_TOWER},
    "qwen3_vl_moe": {
        "text_config": _QWEN3_VL | _SPARSE | {"num_experts": 3},
        "vision_config": _DEEP_TOWER,
    },
    "gemma3": {
        "text_config": _DECODER | {"head_dim": 8},
        "vision_config": _VISION | {"vision_use_head": False},
        "mm_tokens_per_image": 4,
    },
    # These have no family file.
    "bert": _ENCODER | {"vocab_size": 37, "max_position_embeddings": 16},
    "vit": _VISION,
    "gpt2": {"vocab_size": 37, "n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 16},
    "t5": {"vocab_size": 37, "d_model": 16, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2},
    "whisper": _SPEECH | {"max_source_positions": 8, "max_target_positions": 8},
    "flex_olmo": _DECODER | {"num_experts": 3, "num_experts_per_tok": 2},
    "llava": {
        "text_config": _DECODER | {"model_type": "mixtral", "num_local_experts": 3},
        "vision_config": _VISION | {"model_type": "clip_vision_model"},
    },
}
_CLASSES = {
    "gemma3": "Gemma3ForConditionalGeneration",
    "qwen3_5": "Qwen3_5ForConditionalGeneration",
    "qwen3_5_moe": "Qwen3_5MoeForConditionalGeneration",
    "qwen3_vl": "Qwen3VLForConditionalGeneration",
    "qwen3_vl_moe": "Qwen3VLMoeForConditionalGeneration",
    "bert": "BertForMaskedLM",
    "vit": "ViTForImageClassification",
    "t5": "T5ForConditionalGeneration",
    "whisper": "WhisperForConditionalGeneration",
    "llava": "LlavaForConditionalGeneration",
}


def config_of(model_type, **changes):
    return AutoConfig.for_model(
        model_type, **json.loads(json.dumps(SETTINGS[model_type])) | changes
    )


def class_of(model_type):
    names = transformers.models.auto.modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    return getattr(transformers, _CLASSES.get(model_type) or names[model_type])


def tiny(model_type, kind=None, seed=0, **changes):
    """Every tensor is random, norms and biases too, so that none can stand in for another."""
    kind = getattr(transformers, kind) if kind else class_of(model_type)
    torch.manual_seed(seed)
    model = kind(config_of(model_type, architectures=[kind.__name__], **changes)).eval()
    for tensor in model.state_dict().values():
        if tensor.is_floating_point():
            tensor.uniform_(-0.5, 0.5)
    return model


def step(folder, model, state=None, **config):
    """A trainer's checkpoint of `state`, by default the model's, with its config beside it."""
    folder.mkdir(parents=True, exist_ok=True)
    state = model.state_dict() if state is None else state
    torch.save({"model": state, "step": 3}, folder / "state.pt")
    (folder / "config.json").write_text(json.dumps(model.config.to_dict() | config))
    return folder


def saved(folder, model):
    """The tensors that `save_pretrained` writes."""
    model.save_pretrained(folder)
    return exported(folder)


def config_in(folder):
    return json.loads((folder / "config.json").read_text())


def logits(model):
    with torch.no_grad():
        return model.eval()(IDS).logits


def tokenizer(words=37, **special):
    """A tokenizer in which the word `w5` has the id 5."""
    inner = Tokenizer(WordLevel({f"w{i}": i for i in range(words)}, unk_token="w0"))
    inner.pre_tokenizer = Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, **special)


def assert_same_logits(folder, model):
    loaded = transformers.AutoModelForCausalLM.from_pretrained(folder)
    torch.testing.assert_close(logits(loaded), logits(model), atol=1e-4, rtol=1e-4)
