"""Writes and lists the files that lie beside a model's weights."""

import json

import tokenizers
import transformers

_ALWAYS = {"config.json", "generation_config.json", "model.safetensors", "ckptflow.json"}


def write(folder, *secrets, **contents):
    """Each of `secrets` is a path that no export may have. Content that is no text is JSON."""
    for name, content in (dict.fromkeys(secrets, "made-up secret") | contents).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
    return folder


def side_files(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()} - _ALWAYS


def tokenizer(**settings):
    words = tokenizers.models.WordLevel({f"w{i}": i for i in range(30)}, unk_token="w0")
    inner = tokenizers.Tokenizer(words)
    inner.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, **settings)
