"""A family file: every tensor of a kind of model, with its shape in the sizes of a config."""

from collections.abc import Iterator, Mapping
from functools import cache
from itertools import product
from math import prod
from typing import Annotated, Any

from pydantic import BeforeValidator

from ckptcore.checkpoint.config import Config
from ckptcore.errors import SourceError
from ckptcore.models.data import Data, Several, files_in
from ckptcore.models.family_files import read_fields
from ckptcore.models.layer_kinds import LayerKind, find_layers
from ckptcore.models.names.rules import Rule
from ckptcore.models.names.templates import fill, holes
from ckptcore.models.sizes import Size, Sizes, resolve
from ckptcore.tensors.boxes import Shape

MAX_TENSORS = 2_000_000  # Kimi K2 has 70,000
_DEFAULT_LABELS = 2  # transformers'


class Tensor(Data):
    """One tensor of a family.

    Attributes:
        shape: Sizes and numbers, with commas between them.
        when: The tensor exists only if this size is not 0.
        unless: The tensor exists only if this size is 0.
        layers: The tensor exists only in the layers of this kind.
        heads: The tensor exists only in the classes whose names end with one of these.
        fused: The tensor may be quantized. vLLM fuses a layer's tensors that have the same word
            here, so they share a global scale. Of the tensors whose words agree up to a dot, either
            all are quantized or none.
    """

    shape: str
    when: str | None = None
    unless: str | None = None
    layers: str | None = None
    heads: Several = ()
    fused: str | None = None


TensorTable = dict[
    str, Annotated[Tensor, BeforeValidator(lambda v: {"shape": v} if isinstance(v, str) else v)]
]


class Flavour(Data):
    """One of a trainer's built-in models, told by its sizes, whose fixed settings are its own."""

    sizes: dict[str, int]
    always: dict[str, Any]


class InNaming(Data):
    """How a family appears in a trainer's naming."""

    interleaved: bool  # whether the rows of the `rotary` modules are in another order there
    needs: str | None = None  # a size that must not be 0
    rules: tuple[Rule, ...] = ()  # they come before the naming's own
    always: dict[str, Any] = {}  # config keys that the trainer never varies, with their values
    flavours: tuple[Flavour, ...] = ()  # the exceptions to `always`
    extra_layers: str | None = None  # what stands for `layers.` in multi-token prediction
    arguments: dict[str, Any] = {}  # the trainer's settings that this family needs
    needs_config: bool = False  # whether the trainer's settings are too few to make a config from

    def always_for(self, sizes: Sizes) -> dict[str, Any]:
        """Return the settings that the trainer never varies for a model of these sizes."""
        own = (each.always for each in self.flavours if each.sizes.items() <= sizes.items())
        return self.always | next(own, {})


class Part(Data):
    """A model inside another, such as a vision tower. The whole has its tensors and its sizes.

    Attributes:
        config: The key of the whole's config under which the part has its own config.
        published: Each beginning of the part's published names, with what the whole has there.
        native: For each trainer's naming, what stands before the part's names.
    """

    family: "Family"
    config: str
    published: dict[str, str]
    native: dict[str, str] = {}


class Family(Data):
    """docs/families.md explains the fields. A hole `{x}` counts up to the size `xs`."""

    model_type: str  # that the catalogue has its classes under
    body: str | None = None
    heads: tuple[str, ...] = ()
    parts: dict[str, Part] = {}
    namings: dict[str, InNaming] = {}
    settings: dict[str, Any] = {}
    spellings: dict[str, str] = {}
    fixed: dict[str, str] = {}
    engine_keys: dict[str, str | int] = {}
    own_recipes: dict[str, str] = {}
    ties: dict[str, str] = {}
    rotary: dict[str, str] = {}
    zero_centered: tuple[str, ...] = ()
    layer_kinds: dict[str, LayerKind] = {}
    extra_layers: str | None = None
    extra_tensors: tuple[str, ...] = ()
    extra_names: dict[str, str] = {}
    sizes: dict[str, Size]
    defaults: dict[str, int | bool | list[str]] = {}
    tensors: TensorTable

    @property
    def text(self) -> "Family":
        """The family of the language model, which is this family unless it has parts."""
        return self.parts["text"].family if self.parts else self

    def text_key(self, key: str) -> str:
        """Return the key of this family's config for a language model's usual `key`."""
        is_inner = self.parts and key != "tie_word_embeddings"
        prefix = f"{self.parts['text'].config}." if is_inner else ""
        return prefix + self.text.spellings.get(key, key)

    def sizes_in(self, config: Config) -> Sizes:
        stated = {"labels": Size(key=("num_labels",))}
        sizes = resolve(
            stated | self.sizes, config, {"num_labels": _DEFAULT_LABELS} | self.defaults
        )
        return sizes | ({"labels": len(names)} if (names := config.get("id2label")) else {})

    def shapes(
        self, table: Mapping[str, Tensor], config: Config, head: str = ""
    ) -> dict[str, Shape]:
        """The tensors of `table` that a model of this config and head has."""
        sizes = self.sizes_in(config)
        shapes: dict[str, Shape] = {}
        counts = (prod(sizes.get(f"{hole}s", 0) for hole in holes(name)) for name in table)
        if sum(counts) > MAX_TENSORS:
            raise SourceError(f"config.json calls for more than {MAX_TENSORS:,} tensors.")
        kinds = {kind: self.layers_of(kind, config) for kind in self.layer_kinds}
        for template, tensor in table.items():
            if _exists(tensor, sizes, head, kinds):
                terms = (term.strip() for term in tensor.shape.split(","))
                shape = tuple(int(term) if term.isdigit() else sizes[term] for term in terms)
                shapes |= dict.fromkeys(_names(template, tensor, sizes, kinds), shape)
        return shapes

    def layers_of(self, kind: str, config: Config) -> set[int]:
        """Return the numbers of the layers of a kind. A kind that the family lacks has none."""
        if kind not in self.layer_kinds:
            return set()
        sizes = self.sizes_in(config)
        if sizes["layers"] > MAX_TENSORS:
            raise SourceError(f"config.json calls for more than {MAX_TENSORS:,} tensors.")
        return find_layers(kind, self.layer_kinds, sizes, config, self.defaults)


Kinds = Mapping[str, set[int]]  # the layers of each kind


def _exists(tensor: Tensor, sizes: Sizes, head: str, kinds: Kinds) -> bool:
    is_on = (not tensor.when or sizes[tensor.when]) and not (tensor.unless and sizes[tensor.unless])
    in_class = not tensor.heads or head in tensor.heads
    return bool(is_on and in_class and (not tensor.layers or kinds[tensor.layers]))


def _names(template: str, tensor: Tensor, sizes: Sizes, kinds: Kinds) -> Iterator[str]:
    for values in product(*(range(sizes[f"{hole}s"]) for hole in holes(template))):
        numbers = dict(zip(holes(template), values, strict=True))
        if not tensor.layers or numbers["layer"] in kinds[tensor.layers]:
            yield fill(template, numbers)


def model_types() -> list[str]:
    return list(files_in("families"))


@cache
def family_of(model_type: str | None) -> Family | None:
    """The family comes from the config, never from names: Qwen3 has Llama's, with other rows."""
    return Family.model_validate(read_fields(model_type)) if model_type in model_types() else None
