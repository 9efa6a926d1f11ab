"""Builds every class of transformers on the meta device, under several configs."""

import copy
from collections import defaultdict
from contextlib import suppress

import torch
import transformers
from transformers.models.auto import modeling_auto

LABELS = 7  # a count that no other dim has
_FEW_EXPERTS = dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), 8)
_RESNET = {"model_type": "resnet", "out_features": ["stage2", "stage3", "stage4"]}
_FULL_ROPE = {"rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4}}}
_SPARSE = {"num_hidden_layers": 2, "mlp_layer_types": ["dense", "sparse"]}
_FROM_TIMM = ("timm_wrapper", "gemma3n_vision")  # their tensors are saved as they are named
_FORECAST = {"prediction_length": 8}

# Values for keys that some default configs leave empty, although their class needs them.
_BLANKS = {
    "head_dim": 64,
    "num_key_value_heads": 1,
    "vocab_size": 100,
    "vocabulary_map": {"<image>": 1},
    "audio_vocab_size": 64,
    "num_experts": 8,
    "top_k_experts": 2,
    "moe_intermediate_size": 64,
    "deepstack_layer_map": [[-1, 0]],
    "spatial_target_layers": [],
    "downsample_rate": "4/8",
    **dict.fromkeys(("indexer_n_heads", "indexer_kv_heads", "indexer_compress_ratio"), 2),
    **dict.fromkeys(("indexer_head_dim", "indexer_budget"), 64),
    "n_routed_experts": 8,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "decoder_hidden_size": 64,
    "decoder_depth": 1,
    "decoder_num_heads": 2,
}
# And settings for those whose default config is at odds with itself, or has none.
_SETTINGS = {
    "bridgetower": {"contrastive_hidden_size": 64},
    "cohere_compass": {"text_config": _FULL_ROPE},
    "cohere_compass_text": _FULL_ROPE,
    "deepseek_ocr2": {"text_config": _SPARSE},
    "deepseek_ocr2_text": _SPARSE,
    "qwen3_omni_moe": {
        "talker_config": {
            "spatial_merge_size": 2,
            "text_config": {"shared_expert_intermediate_size": 64},
        }
    },
    **dict.fromkeys(("autoformer", "informer", "time_series_transformer"), _FORECAST),
    "dbrx": {"attn_config": {"rope_theta": 1e4}},
    "encoder-decoder": {"encoder": {"model_type": "bert"}, "decoder": {"model_type": "bert"}},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 16},
    "moonshine_streaming": {"num_key_value_heads": 8},
    "speech-encoder-decoder": {
        "encoder": {"model_type": "wav2vec2"},
        "decoder": {"model_type": "bert"},
    },
    "vision-encoder-decoder": {"encoder": {"model_type": "vit"}, "decoder": {"model_type": "bert"}},
    "vision-text-dual-encoder": {
        "vision_config": {"model_type": "vit"},
        "text_config": {"model_type": "bert"},
    },
}
_OTHER_TRIES = (
    {"is_decoder": True},
    {"is_encoder_decoder": False},
    {"backbone_config": _RESNET},
    {"vision_config": {"model_type": "siglip_vision_model"}},
    {"hidden_sizes": [96, 192, 384, 768]},  # as a list
    {"out_indices": [3, 5, 7, 11]},
)
_LIKELIEST = ("CAUSAL_LM", "SEQ_TO_SEQ_CAUSAL_LM", "IMAGE_TEXT_TO_TEXT", "SPEECH_SEQ_2_SEQ")


def classes_by_type():
    """Per model type its classes: first those that generate, and last the body."""
    found = defaultdict(list)
    for name, module in sorted(transformers._class_to_module.items()):
        if "modeling_" in module and module.startswith("models.") and "PreTrained" not in name:
            with suppress(Exception):  # it needs a package that is not installed
                kind = getattr(transformers, name)
                if issubclass(kind, transformers.PreTrainedModel) and kind.config_class.model_type:
                    found[kind.config_class.model_type].append(kind)
    return {name: sorted(kinds, key=_likelihood) for name, kinds in sorted(found.items())}


def is_body(kind):
    bodies = modeling_auto.MODEL_MAPPING_NAMES.get(kind.config_class.model_type, ())
    return kind.__name__ in ((bodies,) if isinstance(bodies, str) else bodies)


def _likelihood(kind):
    for rank, table in enumerate(_LIKELIEST):
        if kind.__name__ in getattr(modeling_auto, f"MODEL_FOR_{table}_MAPPING_NAMES").values():
            return rank
    return len(_LIKELIEST) + is_body(kind)


def sub_configs(config, path=""):
    """A config and all inside it, by their prefix in config.json."""
    yield path, config
    for key, value in vars(config).items():
        if isinstance(value, transformers.PretrainedConfig):
            yield from sub_configs(value, f"{path}{key}.")


def build(kind, config):
    with torch.device("meta"):
        return kind(copy.deepcopy(config))


def changed(config, path, key, value):
    config = copy.deepcopy(config)
    setattr(dict(sub_configs(config))[path], key, value)
    return config


def usual_config(kind):
    """The default config, or the nearest to it that builds. Raises what the default raises."""
    first = None
    for settings in ({}, *_OTHER_TRIES):
        for blanks in ({}, _BLANKS):
            try:
                own = copy.deepcopy(_SETTINGS.get(kind.config_class.model_type, {}) | settings)
                config = kind.config_class(**own)
                for _, inner in sub_configs(config):
                    _complete(inner, blanks)
                return config, build(kind, config)
            except Exception as error:
                first = first or error
    raise first


def _complete(config, blanks):
    for key, value in list(vars(config).items()):
        if value is None and key in blanks:
            setattr(config, key, blanks[key])
        elif blanks and getattr(value, "model_type", None) in _FROM_TIMM:
            stand_in = transformers.SiglipVisionConfig()
            vars(stand_in).update(vars(value) | vars(stand_in) | {"model_args": {"embed_dim": 64}})
            vars(config)[key] = stand_in
        elif key in _FEW_EXPERTS and type(value) is int:
            setattr(config, key, min(value, _FEW_EXPERTS[key]))


def with_one_switch_flipped(kind, config, wanted=lambda key: True):
    """The key, its new value and the model, for each true-or-false key that the class survives."""
    common = vars(transformers.PretrainedConfig())
    for path, inner in sub_configs(config):
        for key, value in vars(inner).items():
            if isinstance(value, bool) and key not in common and wanted(key):
                with suppress(Exception):
                    yield path + key, not value, build(kind, changed(config, path, key, not value))
