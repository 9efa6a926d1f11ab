"""Turns a text, or the lack of one, into batches of token ids."""

import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers

from ckptcore.errors import OptionError
from ckptcore.evaluation.child.model import LazyModel
from ckptcore.evaluation.messages import CannotRun, Text
from ckptcore.evaluation.probe import context_length, make_probe
from ckptcore.util.child import brief

BUILT_IN_TEXT = (
    "The ferry leaves the harbour at seven each morning, and it takes about an hour to reach the "
    "island. Most of the passengers are people who work there: two teachers, a nurse, and the man "
    "who brings the mail. In the summer there are also visitors, who come to see the lighthouse "
    "and the birds that nest on the cliffs. When the wind is too strong, the ferry stays in the "
    "harbour, and the children on the island have a day without school. The captain has made the "
    "same trip for more than twenty years. She says that no two crossings are alike, because the "
    "light on the water is never the same."
)
_PROBE_LENGTH = 128


class Batch(NamedTuple):
    """Sequences of one length. Each is a window of the text, unless the last one is the probe."""

    ids: torch.Tensor
    ends_in_probe: bool = False

    @property
    def text_rows(self) -> int:
        return len(self.ids) - self.ends_in_probe


def choose_window(model: LazyModel, text: Text, tokenizer: Any) -> int:
    """Return the longest sequence that the user, the model and its tokenizer allow."""
    limits = (
        text.window,
        context_length(model.text_config),
        getattr(tokenizer, "model_max_length", None) if model.task != "causal" else None,
    )
    return min(limit for limit in limits if isinstance(limit, int) and limit > 1)


def load_tokenizer(files: dict[str, bytes]) -> Any:
    if not files:
        return None
    with tempfile.TemporaryDirectory(prefix="ckptflow-tokenizer-") as folder:
        for name, content in files.items():
            Path(folder, name).write_bytes(content)
        try:
            return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        except Exception as error:
            raise CannotRun(f"transformers cannot load the tokenizer ({brief(error)}).") from error


def make_batches(model: LazyModel, text: Text) -> tuple[list[Batch], int]:
    """Return the batches, and the window. The weights are read once for each batch."""
    try:
        tokenizer = load_tokenizer(text.tokenizer)
    except CannotRun:
        if text.content is not None:
            raise
        tokenizer = None  # the probe needs none
    window = choose_window(model, text, tokenizer)
    if tokenizer is None:
        return [Batch(_probe(model, min(window, _PROBE_LENGTH)), ends_in_probe=True)], window
    sequences = _tokenize(model, tokenizer, text.content or BUILT_IN_TEXT, window)
    if text.content is None and model.task == "causal":
        ids = torch.cat([sequences[0][None], _probe(model, len(sequences[0]))])
        return [Batch(ids, ends_in_probe=True)], window
    most = max(1, text.window // window)
    full = [each for each in sequences if len(each) == window]
    groups = [full[start : start + most] for start in range(0, len(full), most)]
    groups += [[each] for each in sequences if len(each) < window]
    return [Batch(torch.stack(group)) for group in groups], window


def _tokenize(model: LazyModel, tokenizer: Any, content: str, window: int) -> list[torch.Tensor]:
    """Cut the text into windows. Each window gets the special tokens that the whole text has."""
    encoded = tokenizer(content, return_special_tokens_mask=True)
    ids, is_plain = np.array(encoded["input_ids"]), np.equal(encoded["special_tokens_mask"], 0)
    if len(ids) < 2 or not is_plain.any():
        raise OptionError("The text has fewer than two tokens.", "Give a longer text.")
    if ids.max() >= model.vocabulary:
        raise OptionError(f"The text has the token {ids.max()}, which the model has no row for.")
    first, last = np.flatnonzero(is_plain)[[0, -1]]
    before, body, after = ids[:first], ids[first : last + 1], ids[last + 1 :]
    step = max(1, window - len(before) - len(after))
    pieces = (np.r_[before, body[at : at + step], after] for at in range(0, len(body), step))
    return [torch.from_numpy(piece) for piece in pieces if len(piece) > 1]


def _probe(model: LazyModel, length: int) -> torch.Tensor:
    return torch.from_numpy(make_probe(1, length, model.vocabulary, model.text_config))
