"""The kinds of side files, and the names that each kind has.

An export takes each kind from one folder, since halves of two tokenizers would be no tokenizer.
"""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from ckptcore.models.data import read_toml
from ckptcore.quantization import detect

DATA = Path(__file__).with_name("transformers.toml")
_OF_TRANSFORMERS = read_toml(DATA)

BUILT_IN_CLASSES = frozenset(_OF_TRANSFORMERS["classes"].split())  # tokenizers and processors
TOKENIZER_CONFIG = "tokenizer_config.json"
MODULES = "modules.json"  # sentence-transformers' list of the layers that follow the model
PROCESSOR_CONFIGS = (
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "audio_tokenizer_config.json",
)


class Kind(NamedTuple):
    """One kind of side file.

    Attributes:
        paths: Matches each file's path from the model's folder.
        subfolders: Matches the subfolders that such paths begin with.
    """

    paths: re.Pattern[str]
    subfolders: re.Pattern[str] = re.compile("(?!)")

    def has_name(self, name: str) -> bool:
        """Whether a file or folder directly in the model's folder may be of this kind."""
        return bool(self.paths.fullmatch(name) or self.subfolders.fullmatch(name))


def _any_of(names: Iterable[str]) -> str:
    return "|".join(map(re.escape, names))


_OTHER_VOCABULARIES = (  # of released models whose tokenizers are not transformers' own
    "tekken.json",
    "tiktoken.model",
    "qwen.tiktoken",
    "cl100k_base.tiktoken",
    "o200k_base.tiktoken",
    "ice_text.model",
    "rwkv_vocab_v20230424.txt",
)
_TOKENIZER = _any_of([*_OF_TRANSFORMERS["tokenizer_files"].split(), *_OTHER_VOCABULARIES])
_TOKENIZER += r"|tokenizer\.model\.v[0-9]+(m[0-9]+)?"  # as Mistral numbers its versions
_TEMPLATES = r"chat_template\.(jinja|json)|additional_chat_templates/[^/]+\.jinja"
_PROCESSORS = _any_of(PROCESSOR_CONFIGS)
_SPEAKERS = (
    r"spk_dict\.pt|speaker_embeddings_path\.json"
    r"|speaker_embeddings/(\w+/)*[\w-]+_(semantic|coarse|fine)_prompt\.npy"
)
_WEIGHTS = (
    r"model(-[0-9]+-of-[0-9]+)?\.safetensors|pytorch_model(-[0-9]+-of-[0-9]+)?\.bin"
    r"|(model\.safetensors|pytorch_model\.bin)\.index\.json"
)
_LAYER_CONFIGS = _any_of(
    f"sentence_{encoder}_config.json"
    for encoder in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
)
_LICENSES = (
    r"(?i)((model_)?licen[sc]e|licen[sc]e[-_](model|code|weights|apache|mit)|notice|use_policy)"
    r"(\.(md|txt))?"
)

# What `save_pretrained` writes for a model or tokenizer that lies in a subfolder of another model.
INNER_MODEL = re.compile(
    rf"(generation_)?config\.json|{_WEIGHTS}|{_TOKENIZER}|{_TEMPLATES}|{_PROCESSORS}"
    rf"|{_LAYER_CONFIGS}"
)
# A processor saves each further tokenizer in a folder that has the name of its attribute.
INNER_TOKENIZER = re.compile(r"\w+_tokenizer")
# Such a folder is a tokenizer only if it has one of these files. A tokenizer of audio has weights.
INNER_TOKENIZER_MARK = re.compile(rf"tokenizer(_config)?\.json|{_WEIGHTS}")

CONFIG = Kind(re.compile(r"config\.json"))
TOKENIZER = Kind(re.compile(_TOKENIZER))
TEMPLATES = Kind(re.compile(_TEMPLATES), re.compile("additional_chat_templates"))
LAYERS = Kind(re.compile(rf"modules\.json|config_sentence_transformers\.json|{_LAYER_CONFIGS}"))
_OF_A_RUN = (  # all steps of a run share these
    Kind(re.compile(r"generation_config\.json")),
    TOKENIZER,
    TEMPLATES,
    Kind(
        re.compile(f"{_PROCESSORS}|{_SPEAKERS}|{INNER_TOKENIZER.pattern}/({INNER_MODEL.pattern})"),
        re.compile(f"speaker_embeddings|{INNER_TOKENIZER.pattern}"),
    ),
)
KINDS = (*_OF_A_RUN, Kind(re.compile(_any_of(detect.FILES))), LAYERS, Kind(re.compile(_LICENSES)))

# Code is never carried for its name. This pattern serves callers that have only a listing.
_USUAL_CODE = re.compile(r"(configuration|modeling|tokenization|(image_)?processing)_\w+\.py")


def is_asset(path: str) -> bool:
    """Whether a file at this path from a model's folder is part of that model."""
    is_known = any(kind.paths.fullmatch(path) for kind in (CONFIG, *KINDS))
    return is_known or bool(_USUAL_CODE.fullmatch(path))


def is_shared(name: str) -> bool:
    """Whether a file or folder of this name in a run's folder holds for each step of the run."""
    if name in ("config.json", "adapter_config.json", "params.json") or _USUAL_CODE.fullmatch(name):
        return True
    return "/" not in name and any(kind.has_name(name) for kind in _OF_A_RUN)


def is_license(path: str) -> bool:
    return bool(re.fullmatch(_LICENSES, path))
