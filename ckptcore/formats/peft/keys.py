"""Takes a PEFT model's tensors apart by their names: the adapter, and the base if it is there."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from ckptcore.errors import SourceError, some
from ckptcore.tensors.node import Node, Tensors

PREFIX = "base_model.model."

# A live model has the adapter's name after each of these words, and a saved adapter has none.
_NAME = r"(?:\.(?!(?:weight|bias)$)(?P<adapter>[^.]+))?"
_PART = re.compile(
    r"(?P<module>.+)\.(?P<part>lora_(?:embedding_)?[AB]|lora_magnitude_vector"
    rf"|token_adapter\.trainable_tokens_delta){_NAME}(?P<leaf>\.weight|\.bias)?"
)
_COPY = re.compile(r"(?P<module>.+)\.modules_to_save(?:\.(?P<adapter>[^.]+)(?=\.))?(?P<rest>\..+)")
_INNER = re.compile(r"\.(base_layer|original_module|token_adapter)(?=\.|$)")
_UNUSED = re.compile(r".*\.trainable_tokens_original(\.[^.]+)?")
_BY_TOKEN = re.compile(
    r".*\.(embed_tokens|embed_(in|out)|word_embeddings|wte|shared|lm_head)\.weight"
)
_DOWN_OR_UP = re.compile(r"\.lora(?:_linear_layer)?\.(down|up)\.weight$")
_REFERENCE = "ref"  # TRL's frozen copy of the adapter


@dataclass
class Adapter:
    """A PEFT model's tensors, sorted by what they are.

    Attributes:
        parts: For each adapted module, its trained parts, such as `lora_A` or `lora_B.bias`.
        copies: Modules that were trained whole, by the names of the weights that they replace.
        others: All other tensors, under the base's own names.
        wrapped: The `others` that were inside an adapted module. They are tied as in the base.
        is_named: Whether the keys are a live model's, and not a saved adapter's.
    """

    url: str
    parts: dict[str, dict[str, Node]] = field(default_factory=dict)
    copies: dict[str, Node] = field(default_factory=dict)
    others: dict[str, Node] = field(default_factory=dict)
    wrapped: set[str] = field(default_factory=set)
    is_named: bool = False

    def has_base(self) -> bool:
        """A saved adapter may bring biases and embeddings, which do not make it a whole model."""
        holders = {name.rpartition(".")[0] for name in self.others if not name.endswith("bias")}
        is_covered = all(without_wrappers(module) in holders for module in self.parts)
        return is_covered and (self.is_named or len(self.parts) > 2)

    def fits(self, base: Tensors) -> bool:
        holders = {name.rpartition(".")[0] for name in base}
        return all({m, m.partition(".")[2]} & holders for m in map(without_wrappers, self.parts))


def with_peft_spelling(tensors: Tensors) -> dict[str, Node]:
    """diffusers' older files call the two factors `down` and `up`."""

    def respell(found: re.Match[str]) -> str:
        return ".lora_A.weight" if found[1] == "down" else ".lora_B.weight"

    return {_DOWN_OR_UP.sub(respell, name): node for name, node in tensors.items()}


def is_lora(names: Iterable[str]) -> bool:
    return any("lora_" in name and _PART.fullmatch(name) for name in names)


def without_wrappers(name: str) -> str:
    """The name without the words that PEFT's wrappers have put into it."""
    return _INNER.sub("", name)


def take_apart(tensors: Tensors, url: str) -> Adapter:
    adapter = Adapter(url)
    for key, node in _of_one_adapter(tensors, url).items():
        name = key.replace(PREFIX, "", 1)
        if found := _PART.fullmatch(name):
            part = found["part"] + (".bias" if found["leaf"] == ".bias" else "")
            adapter.parts.setdefault(found["module"], {})[part] = node
            adapter.is_named |= bool(found["adapter"])
        elif found := _COPY.fullmatch(name):
            adapter.copies[without_wrappers(found["module"] + found["rest"])] = node
        elif ".lora_" in name or ".ranknum" in name:
            raise SourceError(
                f"{url} has {name}, which is no part of plain LoRA.", "Merge it with PEFT."
            )
        elif not _UNUSED.fullmatch(name):
            adapter.others[without_wrappers(name)] = node
            adapter.wrapped |= {without_wrappers(name)} if ".base_layer." in name else set()
    return adapter


def as_saved(
    tensors: Tensors, url: str, is_whole: bool, bias: str, vocabulary: int | None
) -> dict[str, Node]:
    """The adapter under the keys of `PeftModel.save_pretrained`. `vocabulary` is the base's."""
    own = _of_one_adapter(tensors, url)
    wrapped = {found["module"] for found in map(_PART.fullmatch, own) if found}
    saved: dict[str, Node] = {}
    for key, node in own.items():
        if found := _PART.fullmatch(key):
            leaf = "" if found["part"] == "lora_magnitude_vector" else found["leaf"] or ""
            name = f"{found['module']}.{found['part']}{leaf}"
        elif found := _COPY.fullmatch(key):
            name = found["module"] + found["rest"]
        elif ".original_module." in key:  # what a trained copy replaces
            continue
        elif (
            not is_whole
            or _is_trained_bias(key, bias, wrapped)
            or _is_resized(key, node, vocabulary)
        ):
            name = key
        else:
            continue
        saved[PREFIX + (name.partition(PREFIX)[2] or name)] = node
    return saved


def _is_trained_bias(key: str, bias: str, wrapped: set[str]) -> bool:
    if not key.endswith("bias"):
        return False
    return bias == "all" or (bias == "lora_only" and key.partition(".base_layer.")[0] in wrapped)


def _is_resized(key: str, node: Node, vocabulary: int | None) -> bool:
    return bool(
        vocabulary
        and _BY_TOKEN.fullmatch(without_wrappers(key))
        and node.shape[:1] != (vocabulary,)
    )


def _of_one_adapter(tensors: Tensors, url: str) -> dict[str, Node]:
    found = {key: _PART.fullmatch(key) or _COPY.fullmatch(key) for key in tensors}
    owners = {key: match["adapter"] for key, match in found.items() if match and match["adapter"]}
    names = set(owners.values())
    unwanted = _REFERENCE if names == {"default", _REFERENCE} else ""
    if len(names - {unwanted}) > 1:
        raise SourceError(
            f"{url} holds more than one adapter ({some(sorted(names))}), and does not say which "
            "were active.",
            "Save one adapter with PEFT, and give that.",
        )
    return {key: node for key, node in tensors.items() if owners.get(key) != unwanted}
