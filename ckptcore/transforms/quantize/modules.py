"""Which weights of a model may be quantized, and how engines group and name their modules."""

import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

from ckptcore.errors import OptionError
from ckptcore.models.model import Model
from ckptcore.models.names.templates import Matcher
from ckptcore.quantization.scheme import Recipe, Unquantized
from ckptcore.tensors.node import Tensors

_EXPERTS = re.compile(r"(?:.*\.)?(layers\.[0-9]+\..*\.experts)(\..*)?")


class Choice(NamedTuple):
    """What a job quantizes.

    Attributes:
        recipes: By the name of each chosen weight.
        settings: The `quantization_config`.
        description: Ends the sentence "Quantized N weights".
        carried: Scales of activations, which come from the base.
    """

    recipes: Mapping[str, Recipe]
    settings: dict[str, Any]
    description: str
    carried: Tensors


def linear_groups(model: Model) -> list[list[str]]:
    """The weights that may be quantized, in groups of which an engine needs all or none."""
    groups: dict[tuple[str, int], list[str]] = {}
    for name, word, numbers in _marked(model):
        groups.setdefault((word.partition(".")[0], numbers["layer"]), []).append(name)
    return list(groups.values())


def fused_weights(model: Model) -> dict[str, list[str]]:
    """For each weight that may be quantized, the weights that an engine makes one matrix of."""
    groups: dict[tuple[Any, ...], list[str]] = {}
    for name, word, numbers in _marked(model):
        groups.setdefault((word, *numbers.values()), []).append(name)
    return {name: names for names in groups.values() for name in names}


def _marked(model: Model) -> Iterator[tuple[str, str, Mapping[str, int]]]:
    """Each weight that its family marks as `fused`, with that word and the numbers in its name."""
    architecture = model.architecture
    if not (family := architecture.family) or architecture.shapes is None:
        raise OptionError(
            f"--quantize needs to know which weights of {architecture.name or 'this model'} may "
            "be quantized and which of them an engine fuses. A family's file says so, and "
            f"ckptflow has none for this class of {architecture.model_type}.",
            "Export the model without --quantize, and quantize that export with llm-compressor.",
        )
    marked = [(name, tensor.fused) for name, tensor in family.tensors.items() if tensor.fused]
    bare = [(name.removeprefix(family.body), word) for name, word in marked if family.body]
    matcher = Matcher(marked + bare)
    for name, node in model.stored.items():
        if (found := matcher.match(name)) and not found.rest and len(node.shape) > 1:
            yield name, found.value, found.numbers


def unquantized_modules(model: Model, chosen: Collection[str]) -> Unquantized:
    """The unquantized modules, by their published names for the engines and their live ones."""
    chosen = set(chosen)
    left = {name: node for name, node in model.with_tied_copies.items() if name not in chosen}
    left |= model.architecture.pretrained.to_live(left).tensors
    left |= {name: node for name, node in model.stored.items() if name not in chosen}
    matrices = (n for n, node in left.items() if len(node.shape) > 1 and not n.endswith("bias"))
    whole = {module_of(name) for name in matrices}
    modules = sorted(whole.union(_in_text_class(model, whole)))
    experts = [found[1] for found in map(_EXPERTS.fullmatch, modules) if found]
    holders = dict.fromkeys([*experts, *_towers(model)])
    return Unquantized(modules, [h for h in holders if not any(f"{h}." in n for n in chosen)])


def _in_text_class(model: Model, modules: Collection[str]) -> Iterator[str]:
    """`AutoModelForCausalLM` may load only the language model, under that model's own names."""
    text = model.architecture.family.parts.get("text") if model.architecture.family else None
    for own, in_whole in text.published.items() if text else ():
        yield from (own + m.removeprefix(in_whole) for m in modules if m.startswith(in_whole))


def _towers(model: Model) -> list[str]:
    """The name of each part that is no language model, such as `visual`."""
    parts = model.architecture.family.parts if model.architecture.family else {}
    prefixes = (
        p for kind, part in parts.items() if kind != "text" for p in part.published.values()
    )
    return [next(w for w in prefix.split(".") if w != "model") for prefix in prefixes]


def module_of(name: str) -> str:
    return name.rpartition(".")[0]
