"""GPT-2's `Conv1D` has its inputs first. Most quantizers store such a weight transposed."""

import re

from ckptcore.checkpoint.config import Config
from ckptcore.quantization import detect

_MODEL_TYPES = ("gpt2", "openai-gpt", "imagegpt", "decision_transformer", "clvp")
_WEIGHT = re.compile(r"(.*\.)?(c_attn|q_attn|c_fc|c_proj)\.weight")
_TRANSPOSING_METHODS = ("bitsandbytes", "gptq", "awq", "modelopt")


def is_transposed(name: str, config: Config) -> bool:
    """Whether the codes of the plain weight `name` stand for its transpose."""
    configs = [config, *(value for value in config.values() if isinstance(value, dict))]
    return (
        bool(_WEIGHT.fullmatch(name))
        and any(each.get("model_type") in _MODEL_TYPES for each in configs)
        and detect.method(config) in _TRANSPOSING_METHODS
    )
