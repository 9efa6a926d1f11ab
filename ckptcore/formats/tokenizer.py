"""Reads the ids of a tokenizer's files, without the libraries that would run the tokenizer."""

import json
import re
from functools import lru_cache
from typing import Any, NamedTuple

from pydantic import BaseModel, ValidationError

from ckptcore.containers.documents import MAX_JSON, read_json
from ckptcore.errors import SourceError, parsing, some
from ckptcore.models.architecture import is_embedding
from ckptcore.models.model import Model, SideFiles
from ckptcore.storage import read_bytes
from ckptcore.storage.base import Entry

_CONFIG, _WHOLE, _MAP = "tokenizer_config.json", "tokenizer.json", "special_tokens_map.json"
_VOCABULARY, _ADDED = "vocab.json", "added_tokens.json"
# Released text models list these in their tokenizer and have no row for them, as Gemma 3 does.
_PLACEHOLDER = re.compile(r"[<\[].*(image|audio|video|vision).*[>\]]", re.IGNORECASE)


class _AddedToken(BaseModel, defer_build=True):
    id: int
    content: str


class _Pieces(BaseModel, defer_build=True):
    vocab: dict[str, int] | list[tuple[str, float]] = {}


class _TokenizerFile(BaseModel, defer_build=True):
    """The parts of tokenizer.json that have ids. The merges, which are far larger, are skipped."""

    added_tokens: list[_AddedToken] = []
    model: _Pieces


class _Ids(NamedTuple):
    """`special` has the id of each of eos, bos and pad that the tokenizer defines."""

    special: dict[str, int]
    added: dict[str, int]
    highest: int  # of the vocabulary without the added tokens


def tokenizer_file(files: SideFiles) -> Entry | None:
    """One file of the tokenizer, which shows the folder that all of them came from."""
    found = (files.get(name) for name in (_CONFIG, _WHOLE, _MAP))
    return next((file for file in found if isinstance(file, Entry)), None)


def special_token_ids(files: SideFiles) -> dict[str, int]:
    """The ids under the config's keys, such as `eos_token_id`."""
    return _ids(files).special


def check_tokenizer(files: SideFiles, model: Model) -> None:
    """Refuse a tokenizer that does not parse, or that has ids without a row in the embedding."""
    ids = _ids(files)
    shapes = (node.shape for name, node in model.stored.items() if is_embedding(name))
    if not (rows := max((shape[0] for shape in shapes if len(shape) == 2), default=0)):
        return
    if model.naming:  # a trainer's padding is cut off
        rows = min(rows, model.architecture.sizes.get("vocab", rows))
    beyond = {t: i for t, i in ids.added.items() if i >= rows and not _PLACEHOLDER.fullmatch(t)}
    if ids.highest >= rows or beyond:
        file = tokenizer_file(files)
        such_as = f", such as {some(beyond, 3)}" if beyond else ""
        raise SourceError(
            f"The tokenizer{f' beside {file.url}' if file else ''} has ids up to "
            f"{max(ids.highest, *beyond.values(), 0)}{such_as}, but the embedding has only {rows} "
            "rows. The tokenizer is another model's, or the trained embedding was not saved.",
            "Give the model's own tokenizer with --assets. If the wrong one lies beside the "
            "checkpoint, add --prefer-assets.",
        )


def _ids(files: SideFiles) -> _Ids:
    names = (_CONFIG, _WHOLE, _MAP, _VOCABULARY, _ADDED)
    return _read_ids(tuple((name, files[name]) for name in names if name in files))


@lru_cache(1)  # two steps ask, and a large tokenizer takes a moment to parse
def _read_ids(files: tuple[tuple[str, Entry | bytes], ...]) -> _Ids:
    entries = {name: file for name, file in files if isinstance(file, Entry)}
    vocabulary, added = _read_whole(entries[_WHOLE]) if _WHOLE in entries else ({}, {})
    wanted = [
        name for name in entries if name != _WHOLE and not (name == _VOCABULARY and vocabulary)
    ]
    documents: dict[str, Any] = {name: read_json(entries[name]) for name in wanted}
    documents |= {name: json.loads(file) for name, file in files if isinstance(file, bytes)}
    with parsing(f"The tokenizer {some(entry.url for entry in entries.values())}"):
        vocabulary = vocabulary or {
            t: i for t, i in documents.get(_VOCABULARY, {}).items() if type(i) is int
        }
        config = documents.get(_CONFIG, {})
        listed = (config.get("added_tokens_decoder") or {}).items()
        added = (
            {token["content"]: int(i) for i, token in listed}
            | {t: int(i) for t, i in documents.get(_ADDED, {}).items()}
            | added
        )
        named = documents.get(_MAP, {}) | {k: v for k, v in config.items() if v is not None}
        special = {}
        for kind in ("eos_token", "bos_token", "pad_token"):
            text = token["content"] if isinstance(token := named.get(kind), dict) else token
            if (number := added.get(text, vocabulary.get(text))) is not None:
                special[f"{kind}_id"] = number
    return _Ids(special, added, max(vocabulary.values(), default=-1))


def _read_whole(entry: Entry) -> tuple[dict[str, int], dict[str, int]]:
    try:
        whole = _TokenizerFile.model_validate_json(read_bytes(entry.url, MAX_JSON) or b"")
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        place = f" at {'.'.join(map(str, first['loc'][:2]))}" if first["loc"] else ""
        raise SourceError(
            f"{entry.url} is no tokenizer that would load: {first['msg']}{place}.",
            "Copy the file again.",
        ) from None
    pieces = whole.model.vocab
    ids = pieces if isinstance(pieces, dict) else {text: i for i, (text, _) in enumerate(pieces)}
    return ids, {token.content: token.id for token in whole.added_tokens}
