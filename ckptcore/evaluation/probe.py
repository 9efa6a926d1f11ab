"""The fixed input on which a model is run when there is no text, and the output that is read."""

from typing import Any

import numpy as np

from ckptcore.tensors.scratch import Array

# The first of these that a model's result has is its output.
OUTPUTS = ("logits", "prediction_logits", "start_logits", "last_hidden_state")
CLASSIFIERS = ("Classification", "QuestionAnswering")  # how the names of such classes end
# A tokenizer's special and unused tokens lie at either end of its vocabulary.
_FIRST, _LAST = 1000, 20_000


def make_probe(rows: int, length: int, vocabulary: int, config: Any = None) -> Array:
    """Return random tokens whose second half repeats the first.

    A trained model copies that half, which takes exact positions and so shows a wrong rotary
    setting. Each row lies between the config's `bos` and `eos` tokens, if it has them.
    """
    low, high = min(_FIRST, vocabulary // 8), min(_LAST, vocabulary - vocabulary // 8)
    half = np.random.RandomState(0).randint(low, high, (rows, (length + 1) // 2))
    ids = np.tile(half, 2)[:, :length].copy()
    for position, key in ((0, "bos_token_id"), (-1, "eos_token_id")):
        token = getattr(config, key, None)
        if isinstance(token, int) and 0 <= token < vocabulary:
            ids[:, position] = token
    return ids


def predictable_part(length: int) -> slice:
    """Return the positions of a probe whose next token can be copied from the first half."""
    return slice((length + 1) // 2 + 1, length - 2)


def context_length(config: Any) -> int | None:
    """Return the most tokens that a config of transformers allows, if it has a limit."""
    limit = getattr(config, "max_position_embeddings", None)
    if not isinstance(limit, int) or limit < 4:
        return None
    return limit - 2 if "roberta" in config.model_type else limit  # whose positions begin at 2
