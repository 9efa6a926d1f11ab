"""Rewrites a tokenizer_config.json of transformers 5 on which transformers 4 would raise."""

from typing import Any

from ckptcore.checkpoint.config import Config

_EXTRA, _ADDITIONAL = "extra_special_tokens", "additional_special_tokens"
_STANDARD = {f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")}


def for_both_versions(config: Config) -> dict[str, Any]:
    """`config` with a class and special tokens that transformers 4 and 5 read alike.

    Version 5 writes its unnamed special tokens as a list under `extra_special_tokens`. Version 4
    has its named tokens there, as a dict.
    """
    result = dict(config)
    if result.get("tokenizer_class") == "TokenizersBackend":
        result["tokenizer_class"] = "PreTrainedTokenizerFast"  # the same class, in both versions
    if isinstance(result.get(_EXTRA), list):
        if unnamed := result.pop(_EXTRA):
            result[_ADDITIONAL] = unnamed
        if named := _named_tokens(config):
            result[_EXTRA] = named
    return result


def _named_tokens(config: Config) -> dict[str, Any]:
    """The model's own tokens, such as `image_token`, which version 5 knows by their keys."""
    listed = config.get("model_specific_special_tokens")
    return (listed if isinstance(listed, dict) else {}) | {
        key: token
        for key, token in config.items()
        if key.endswith("_token") and key not in _STANDARD and isinstance(token, str)
    }
