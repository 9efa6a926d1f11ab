"""Says along which dim Meta's tensor parallelism cuts each weight."""

from typing import NamedTuple

from ckptcore.formats.registry import namings

NAMING = "meta"

_PREFIX = "llma."  # Accessory's
# A bias and LoRA's B follow the rows of their layer, and LoRA's A its columns.
_FOLLOWS = {".weight": None, ".bias": 0, ".lora_b.weight": 0, ".lora_a.weight": 1}


class Split(NamedTuple):
    dim: int | None
    is_embedding: bool  # Llama 3 cuts the embedding on dim 0, and not on `dim`
    is_weight: bool  # false for a bias or a LoRA factor


def split_of(name: str) -> Split | None:
    """How the tensor is cut. None if no Llama has that name, in Meta's or transformers' naming."""
    rules, name = namings()[NAMING].any_family, name.removeprefix(_PREFIX)
    found = rules.match(name, native=True) or rules.match(name, native=False)
    if found is None or found.rest not in _FOLLOWS:
        return None
    rule = found.value[0]
    dim = rule.tp_dim if _FOLLOWS[found.rest] in (None, rule.tp_dim) else None
    return Split(dim, rule.native == "tok_embeddings", found.rest == ".weight")
