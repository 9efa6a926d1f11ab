"""A family file: every tensor of a kind of model, with its shape in the sizes of a config."""

from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from functools import cache
from itertools import product
from math import prod
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator

from ckptcore.checkpoint.config import Config, lookup
from ckptcore.errors import SourceError
from ckptcore.models.data import Data, Several, files_in, read_toml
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
        layers: The tensor exists only in the layers with experts, or only in those without.
        heads: The tensor exists only in the classes whose names end with one of these.
        fp8: The tensor may be quantized. vLLM fuses a layer's tensors that have the same word
            here, so if one of them stays unquantized, all of them do.
    """

    shape: str
    when: str | None = None
    unless: str | None = None
    layers: Literal["dense", "sparse"] | None = None
    heads: Several = ()
    fp8: str | None = None


TensorTable = dict[
    str, Annotated[Tensor, BeforeValidator(lambda v: {"shape": v} if isinstance(v, str) else v)]
]


class Sparse(Data):
    """Which layers have experts, if the size `experts` is not 0: by default, all."""

    first: str | None = None  # a size
    every: str | None = None  # a size: of each so many layers, the last
    except_listed: str | None = None  # a key of the config


class InNaming(Data):
    """How a family appears in a trainer's naming."""

    interleaved: bool  # whether the rows of the `rotary` modules are in another order there
    needs: str | None = None  # a size that must not be 0
    rules: tuple[Rule, ...] = ()  # they come before the naming's own
    always: dict[str, Any] = {}  # config keys that the trainer never varies, with their values


class Family(Data):
    """docs/families.md explains the fields. A hole `{x}` counts up to the size `xs`."""

    model_type: str  # that the catalogue has its classes under
    body: str | None = None
    heads: tuple[str, ...]
    namings: dict[str, InNaming] = {}
    settings: dict[str, bool | int | float] = {}
    fixed: dict[str, str] = {}
    engine_keys: dict[str, str | int] = {}
    ties: dict[str, str] = {}
    rotary: dict[str, str] = {}
    sparse: Sparse = Sparse()
    extra_layers: str | None = None
    extra_tensors: tuple[str, ...] = ()
    sizes: dict[str, Size]
    defaults: dict[str, int | bool] = {}
    tensors: TensorTable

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
        if max(sum(counts), sizes["layers"]) > MAX_TENSORS:
            raise SourceError(f"config.json calls for more than {MAX_TENSORS:,} tensors.")
        sparse = self.sparse_layers(sizes, config)
        for template, tensor in table.items():
            if _exists(tensor, sizes, head, bool(sparse)):
                terms = (term.strip() for term in tensor.shape.split(","))
                shape = tuple(int(term) if term.isdigit() else sizes[term] for term in terms)
                shapes |= dict.fromkeys(_names(template, tensor, sizes, sparse), shape)
        return shapes

    def sparse_layers(self, sizes: Sizes, config: Config) -> set[int]:
        first, every, key = self.sparse.first, self.sparse.every, self.sparse.except_listed
        listed = (lookup(config, key) if key else None) or []
        if not isinstance(listed, list) or any(type(layer) is not int for layer in listed):
            raise SourceError(f"config.json must give {key} as a list of layers, not {listed!r}.")
        step = sizes[every] if every else 1
        layers = range(sizes[first] if first else 0, sizes["layers"])
        has_any = sizes.get("experts") and step
        return {layer for layer in layers if has_any and (layer + 1) % step == 0} - set(listed)


def _exists(tensor: Tensor, sizes: Sizes, head: str, has_experts: bool) -> bool:
    is_on = (not tensor.when or sizes[tensor.when]) and not (tensor.unless and sizes[tensor.unless])
    in_class = not tensor.heads or head in tensor.heads
    return bool(is_on and in_class and (has_experts or tensor.layers != "sparse"))


def _names(template: str, tensor: Tensor, sizes: Sizes, sparse: set[int]) -> Iterator[str]:
    for values in product(*(range(sizes[f"{hole}s"]) for hole in holes(template))):
        numbers = dict(zip(holes(template), values, strict=True))
        if not tensor.layers or (numbers["layer"] in sparse) == (tensor.layers == "sparse"):
            yield fill(template, numbers)


def model_types() -> list[str]:
    return list(files_in("families"))


@cache
def family_of(model_type: str | None) -> Family | None:
    """The family comes from the config, never from names: Qwen3 has Llama's, with other rows."""
    return Family.model_validate(_fields(model_type)) if model_type in model_types() else None


def _fields(model_type: str) -> dict[str, Any]:
    own = read_toml(files_in("families")[model_type])
    fields = _fields(own.pop("extends")) if "extends" in own else {}
    if not own.pop("alias", False):
        # Whether a trainer has this family, and in which order of rows, is never assumed.
        # Neither are the defaults of its settings.
        fields |= {"model_type": model_type, "namings": {}, "settings": {}}
    if inside := own.pop("inside", None):
        fields = _inside(fields, **inside)
    without = own.pop("without", ())
    inherited = fields.get("tensors", {}).items()
    fields["tensors"] = {n: t for n, t in inherited if not any(fnmatchcase(n, g) for g in without)}
    for key, value in own.items():
        fields[key] = fields.get(key, {}) | value if isinstance(value, dict) else value
    return fields


def _inside(fields: dict[str, Any], prefix: str, config: str) -> dict[str, Any]:
    """A family as one part of a larger model."""

    def moved(size: dict[str, Any]) -> dict[str, Any]:
        return size | {"key": [f"{config}.{key}" for key in Size(**size).key]}

    return fields | {
        "body": None,
        "ties": {prefix + copy: prefix + kept for copy, kept in fields["ties"].items()},
        "sizes": {name: moved(size) for name, size in fields["sizes"].items()},
        "defaults": {f"{config}.{key}": value for key, value in fields["defaults"].items()},
        "tensors": {prefix + name: tensor for name, tensor in fields["tensors"].items()},
    }
