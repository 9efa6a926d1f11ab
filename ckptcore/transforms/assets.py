"""The config, tokenizer and chat template that go with the weights."""

import re
from collections.abc import Sequence
from dataclasses import replace

from ckptcore.architectures import hf_config
from ckptcore.checkpoint.checkpoint import Checkpoint
from ckptcore.containers.documents import read_json
from ckptcore.storage import urls
from ckptcore.storage.base import Entry
from ckptcore.storage.folder import Folder

TEMPLATES = "additional_chat_templates"

# A list of what is wanted, so that no weights are ever copied. Each group comes from one folder:
# half of one tokenizer and half of another would be neither.
_GROUPS = (
    re.compile(r"generation_config\.json"),
    re.compile(
        r"tokenizer(_config)?\.json|tokenizer\.model(\.v[0-9]+)?|special_tokens_map\.json|tekken\.json"
        r"|added_tokens\.json|vocab\.(json|txt)|merges\.txt|bpe\.codes|normalizer\.json"
        r"|(spiece|sentencepiece(\.bpe)?|spm|tiktoken)\.model|.*\.(tiktoken|spm)"
    ),
    re.compile(r"chat_template\.(jinja|json)"),
    re.compile(r"(video_)?(pre)?processor_config\.json"),
    re.compile(r"hf_quant_config\.json|quantize_config\.json"),
    re.compile(r"(configuration|modeling|tokenization|(image_)?processing)_\w+\.py"),
)


def is_asset(name: str) -> bool:
    """Whether a file of this relative name is one that an export would carry."""
    is_template = name.startswith(f"{TEMPLATES}/") and name.endswith(".jinja")
    is_listed = "/" not in name and any(group.fullmatch(name) for group in _GROUPS)
    return name == "config.json" or is_template or is_listed


def with_assets(checkpoint: Checkpoint, folders: Sequence[Folder]) -> Checkpoint:
    """Each kind of file is taken from the first of `folders` that has it."""
    assets: dict[str, Entry] = {}
    for group in _GROUPS:
        if folder := next((folder for folder in folders if folder.matches(group)), None):
            assets |= {match[0]: folder.file(match[0]) for match in folder.matches(group)}
    if folder := next((folder for folder in folders if TEMPLATES in folder.entries), None):
        inner = folder.at(urls.join(folder.url, TEMPLATES))
        assets |= {f"{TEMPLATES}/{n}": inner.file(n) for n in inner.names if n.endswith(".jinja")}
    checkpoint = replace(checkpoint, assets=assets)
    for folder in (folder for folder in folders if "config.json" in folder.names):
        entry = folder.file("config.json")
        config = read_json(entry)
        # Accessory and trainers keep their own settings under the same name.
        if config.keys() & {"model_type", "architectures", "hidden_size", "tie_word_embeddings"}:
            hf_config.check_types(config, entry.url)
            if "auto_map" in config:  # its code may be in any module beside it
                assets |= {name: folder.file(name) for name in folder.names if name.endswith(".py")}
            return replace(
                checkpoint, config=config, notes=[*checkpoint.notes, f"Config: {entry.url}"]
            )
    return checkpoint
