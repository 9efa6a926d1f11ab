"""Translates Meta's params.json into transformers' config.json, and back."""

from collections.abc import Mapping
from typing import Any

from ckptcore.errors import OptionError, SourceError
from ckptcore.models.sizes import Sizes
from ckptcore.tensors.node import Node

FILE = "params.json"

_FIELDS = {
    "dim": "hidden_size",
    "n_layers": "num_hidden_layers",
    "n_heads": "num_attention_heads",
    "n_kv_heads": "num_key_value_heads",
    "vocab_size": "vocab_size",
    "norm_eps": "rms_norm_eps",
    "rope_theta": "rope_theta",
}
_OTHER_FIELDS = dict.fromkeys(
    (
        *("head_dim", "hidden_dim", "multiple_of", "ffn_dim_multiplier", "max_seq_len"),
        *("use_scaled_rope", "rope_scaling", "rope_scaling_factor", "max_batch_size"),
    )
)
_REQUIRED_COUNTS = ("dim", "n_layers", "n_heads")
_OPTIONAL_COUNTS = ("n_kv_heads", "vocab_size", "max_seq_len", "head_dim", "multiple_of")
_NUMBERS = ("norm_eps", "rope_theta", "rope_scaling", "rope_scaling_factor", "ffn_dim_multiplier")
_LLAMA3_SCALING = {
    "rope_type": "llama3",
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
_LLAMA_3_2 = {(2048, 16), (3072, 28)}  # dim and layers; these scale by 32, not 8
_LLAMA3_VOCABULARY = 128_000


def parse(document: Mapping[str, Any], url: str) -> dict[str, Any]:
    """The checked settings of a params.json, or of Accessory's config.json."""
    inner = document.get("model")
    params = {
        k: v for k, v in (inner if isinstance(inner, dict) else document).items() if v is not None
    }
    for key in (*_REQUIRED_COUNTS, *_OPTIONAL_COUNTS):
        value = params.get(key, None if key in _REQUIRED_COUNTS else 1)
        if type(value) is not int or (value < 1 and key != "vocab_size"):
            raise SourceError(f"{url} must give {key} as a whole number, not {value!r}.")
    for key in _NUMBERS:
        if type(value := params.get(key, 1)) not in (int, float) or value <= 0:
            raise SourceError(f"{url} must give {key} as a number above 0, not {value!r}.")
    if not isinstance(scaled := params.get("use_scaled_rope", False), bool):
        raise SourceError(f"{url} must give use_scaled_rope as true or false, not {scaled!r}.")
    return params


def unknown_keys(params: Mapping[str, Any]) -> list[str]:
    """The settings that are turned on and that no Llama release has."""
    return [key for key, value in params.items() if value and key not in _FIELDS | _OTHER_FIELDS]


def is_llama3(params: Mapping[str, Any]) -> bool:
    return bool(
        params.get("vocab_size", 0) >= _LLAMA3_VOCABULARY or params.get("rope_theta") == 5e5
    )


def to_config(params: Mapping[str, Any], tensors: Mapping[str, Node]) -> dict[str, Any]:
    """A Llama's config. `tensors`, under Meta's names, give the sizes that `params` lack."""
    tensors = {
        name.removeprefix("llma.").replace(".qkv_linear.", "."): node
        for name, node in tensors.items()
        if node.shape
    }
    params = {"n_kv_heads": params["n_heads"], "norm_eps": 1e-5, "rope_theta": 1e4, **params}
    if "tok_embeddings.weight" in tensors and params.get("vocab_size", -1) < 1:
        params["vocab_size"] = tensors["tok_embeddings.weight"].shape[0]
    config = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "hidden_act": "silu"}
    config |= {hf: params[meta] for meta, hf in _FIELDS.items() if params.get(meta, -1) != -1}
    gate = tensors.get("layers.0.feed_forward.w1.weight")
    ids = (128000, 128001) if params.get("vocab_size", 0) >= _LLAMA3_VOCABULARY else (1, 2)
    extra: dict[str, Any] = {
        "intermediate_size": gate.shape[0] if gate else _ffn_size(params),
        "rope_theta": float(params["rope_theta"]),
        "rope_scaling": _scaling(params),
        "max_position_embeddings": params.get("max_seq_len") or _context_length(params),
        "bos_token_id": ids[0],
        "eos_token_id": ids[1],
        "tie_word_embeddings": False,
        "attention_bias": "layers.0.attention.wq.bias" in tensors,
        "mlp_bias": "layers.0.feed_forward.w1.bias" in tensors,
    }
    if "head_dim" in params:
        extra["head_dim"] = params["head_dim"]
    return config | extra


def to_params(config: Mapping[str, Any], sizes: Sizes) -> dict[str, Any]:
    """The params.json for a config, which must have `rope_theta` and `rope_scaling` as keys."""
    if config.get("model_type") not in ("llama", "mistral") or config.get("sliding_window"):
        raise OptionError(f"--to meta needs a Llama, and this is a {config.get('model_type')}.")
    params = {meta: config[hf] for meta, hf in _FIELDS.items() if config.get(hf) is not None}
    params = {
        "dim": sizes["hidden"],
        "n_layers": sizes["layers"],
        "n_heads": sizes["heads"],
    } | params
    if sizes["kv_heads"] != sizes["heads"]:
        params.setdefault("n_kv_heads", sizes["kv_heads"])
    params.setdefault("norm_eps", 1e-6)  # transformers' default, which is not Meta's
    params |= _ffn_params(params["dim"], sizes["ffn"])
    if config.get("head_dim") not in (None, params["dim"] // params["n_heads"]):
        params["head_dim"] = config["head_dim"]
    scaling = config.get("rope_scaling") or {}
    if not isinstance(scaling, dict) or type(scaling.get("factor", 1)) not in (int, float):
        raise SourceError(f"config.json has an invalid rope_scaling: {scaling!r}.")
    kind = scaling.get("rope_type", scaling.get("type", "default"))
    if kind == "linear" and scaling.get("factor"):
        params["rope_scaling"] = 1 / scaling["factor"]
    elif kind == "llama3" and _LLAMA3_SCALING.items() <= {**scaling, "rope_type": kind}.items():
        params["use_scaled_rope"] = True
        if _llama3_factor(params) != scaling.get("factor", 8):
            params["rope_scaling_factor"] = scaling.get("factor", 8)
    elif kind != "default":
        raise OptionError(f"params.json cannot express the rotary scaling {scaling}.")
    return params


def _llama3_factor(params: Mapping[str, Any]) -> float:
    usual = 32 if (params["dim"], params["n_layers"]) in _LLAMA_3_2 else 8
    return float(params.get("rope_scaling_factor", usual))


def _scaling(params: Mapping[str, Any]) -> dict[str, Any] | None:
    if params.get("use_scaled_rope"):
        return {**_LLAMA3_SCALING, "factor": _llama3_factor(params)}
    if "rope_scaling" in params:  # Accessory multiplies positions, where transformers divides
        return {"rope_type": "linear", "factor": 1 / params["rope_scaling"]}
    return None


def _context_length(params: Mapping[str, Any]) -> int:
    """The context length of the Llama release that has these settings. No file states it."""
    if params.get("use_scaled_rope"):
        return 131072
    if is_llama3(params):
        return 8192
    if params["rope_theta"] == 1e6:  # Code Llama
        return 16384
    return 2048 if params["norm_eps"] == 1e-6 else 4096


def _ffn_size(params: Mapping[str, Any]) -> int:
    size = int(params.get("ffn_dim_multiplier", 1) * int(8 * params["dim"] / 3))
    multiple = int(params.get("multiple_of", 256))
    return -(-size // multiple) * multiple


def _ffn_params(dim: int, size: int) -> dict[str, Any]:
    """Settings from which Meta's formula gives `size`."""
    params: dict[str, Any] = {"multiple_of": min(size & -size, 256)}
    if _ffn_size({"dim": dim, **params}) != size:
        params["ffn_dim_multiplier"] = (size + 0.5) / int(8 * dim / 3)
    return params
