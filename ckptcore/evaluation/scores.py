"""Scores a model on a text, alone or against another model."""

import io
import json
import math
from typing import Any, NamedTuple

from ckptcore.errors import OptionError
from ckptcore.evaluation.messages import Difference, Scores, Text
from ckptcore.evaluation.runner import Runner
from ckptcore.evaluation.streamed import StreamedModel
from ckptcore.job.options import Options
from ckptcore.storage import read_bytes
from ckptcore.storage.folder import Inputs
from ckptcore.util.sizes import MiB, format_size

MAX_TEXT = MiB  # the model is read once for every window of the text
# By how much a module's output may differ because the weights are rounded to so many bits.
_ROUNDING = {8: 0.25, 16: 0.05}
_ARITHMETIC = 1e-4


class Evaluation(NamedTuple):
    scores: Scores
    first_difference: Difference | None

    @property
    def metrics(self) -> dict[str, float]:
        scores = self.scores
        figures = {
            "loss": scores.loss,
            "perplexity": None if scores.loss is None else math.exp(min(scores.loss, 700)),
            "repeat_loss": scores.repeat_loss,
            "kl": scores.kl,
            "top_token_agreement": scores.top_token_agreement,
        }
        return {name: value for name, value in figures.items() if value is not None}

    def public(self) -> dict[str, Any]:
        scores, first = self.scores, self.first_difference
        return {
            "class": scores.class_name,
            "task": scores.task,
            "tokens": scores.tokens,
            "window": scores.window,
            **dict.fromkeys(("loss", "perplexity", "repeat_loss", "kl", "top_token_agreement")),
            **self.metrics,
            "first_difference": first and first._asdict(),
        }


def evaluate(
    runner: Runner, model: StreamedModel, against: StreamedModel | None, options: Options
) -> Evaluation:
    models = [model, against] if against else [model]
    tokenizer = next(filter(None, (each.read_tokenizer() for each in models)), {})
    if options.text:
        require_tokenizer(bool(tokenizer), "--text")
    content = read_text(options.text, Inputs(options.within)) if options.text else None
    scores: Scores = runner.call("score", models, Text(content, tokenizer, options.window))
    return Evaluation(scores, _find_first_difference(scores, model, against) if against else None)


def require_tokenizer(has_tokenizer: bool, flag: str) -> None:
    if not has_tokenizer:
        raise OptionError(
            f"{flag} needs the model's tokenizer, and none was found.",
            "Pass --assets with a folder that has it.",
        )


def read_text(url: str, inputs: Inputs) -> str:
    """Read the file of `--text`. Its encoding and its kind of line ends make no difference."""
    entry = inputs.stat(url)
    if entry is None or entry.is_folder:
        raise OptionError(f"--text {url} is no file.")
    if entry.size > MAX_TEXT:
        raise OptionError(
            f"{url} is {format_size(entry.size)}, past the limit of {format_size(MAX_TEXT)}.",
            "Give a part of it: a few thousand words show what a conversion has cost.",
        )
    data = read_bytes(url) or b""
    try:
        text = io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except UnicodeError as error:
        raise OptionError(f"{url} is no UTF-8 text: {error}.", "Save it as UTF-8.") from error
    if not text.strip():
        raise OptionError(f"{url} is empty.")
    return text


def _find_first_difference(
    scores: Scores, model: StreamedModel, other: StreamedModel
) -> Difference | None:
    """If the two models are rounded differently, a difference of that size does not count."""
    coarsest = min(model.bits | other.bits)
    least = _ARITHMETIC if model.bits == other.bits else _ROUNDING.get(coarsest, _ARITHMETIC)
    output = Difference("", None, "the output", scores.output_error or 0)
    return next((d for d in (*scores.differences, output) if d.relative_error > least), None)
