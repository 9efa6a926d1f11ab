"""Whether names and shapes are those of a config's model, and the likely cause if they are not."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict

from ckptcore.checkpoint.config import Config, lookup
from ckptcore.checkpoint.names import skeleton
from ckptcore.errors import IncompleteError, SourceError, some
from ckptcore.models.architecture import Architecture
from ckptcore.tensors.boxes import Shape

Basis = Literal["family", "transformers", "nothing"]


class _Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)


class Shapes(_Frozen):
    """Of a model's tensors. Those in `packed` have other shapes than they stand for."""

    shapes: dict[str, Shape]
    packed: list[str] = []


class Mismatches(NamedTuple):
    """
    Attributes:
        misshapen: Per name, the shape that it has and the one that it should have.
        beyond: Those of `surplus` that belong to more layers or experts than the config has.
        unused: Missing, but the model does without them.
        total: How many tensors the model should have.
    """

    missing: list[str]
    misshapen: dict[str, tuple[Shape, Shape]]
    surplus: list[str]
    beyond: list[str]
    unused: list[str]
    total: int

    @property
    def is_foreign(self) -> bool:
        """Whether most names on each side are unknown to the other."""
        return min(len(self.missing), len(self.surplus)) > self.total - len(self.missing)


class CheckResult(_Frozen):
    """What the names and shapes were checked against, and whether the export loads as a model."""

    checked: Basis = "nothing"
    loads: bool | None = None
    warnings: list[str] = []


class CheckRequest(_Frozen):
    """That an export is the model of `config`, and what the job asked for that may excuse it.

    Attributes:
        whole: The model before filters and renames.
        written: What is written, if that is something else.
        is_lenient: Nothing is refused, since the job copies whatever there is.
        is_custom: The model has code of its own, which may have other tensors than the class.
        is_part: The job names the tensors that it wants, so others may be missing.
        is_renamed: The job renames, so the source's names may be anything.
        loader_fits: Whether the names are those that the target's loaders take; None if unknown.
        needs_all: The loader wants even the tensors that transformers does without.
        unscaled: Quantized weights whose scales the job leaves out.
    """

    url: str
    config: dict[str, Any]
    class_name: str
    whole: Shapes
    written: Shapes | None = None
    is_lenient: bool = False
    is_custom: bool = False
    is_part: bool = False
    is_renamed: bool = False
    loader_fits: bool | None = True
    needs_all: bool = False
    unscaled: list[str] = []


def compare(architecture: Architecture, found: Shapes) -> Mismatches:
    """Against the family's file. `found` has today's published names."""
    wanted, have, packed = architecture.shapes or {}, found.shapes, set(found.packed)
    present = set(have)
    for copy, kept in architecture.ties.copies.items():
        present |= {copy, kept} if present & {copy, kept} else set()
    surplus = [n for n in have if n not in wanted and not architecture.pretrained.is_ignored(n)]
    kinds = set(map(skeleton, wanted)) if surplus else set()
    return Mismatches(
        missing=[name for name in wanted if name not in present],
        misshapen={
            name: (have[name], shape)
            for name, shape in wanted.items()
            if have.get(name, shape) != shape and name not in packed
        },
        surplus=[name for name in surplus if not is_extra_layer(architecture, name)],
        beyond=[n for n in surplus if skeleton(n) in kinds and not is_extra_layer(architecture, n)],
        unused=[],
        total=len(wanted),
    )


def is_extra_layer(architecture: Architecture, name: str) -> bool:
    """Whether it is of the layers that predict further tokens, which only some loaders use."""
    family = architecture.family
    if not (family and family.extra_layers):
        return False
    sizes = architecture.sizes
    extra = range(sizes["layers"], sizes["layers"] + min(sizes[family.extra_layers], 64))
    return any(f"layers.{layer}." in name for layer in extra)


def judge(
    claim: CheckRequest,
    checked: Basis,
    whole: Mismatches,
    written: Mismatches,
    files: Mapping[str, str],
) -> CheckResult:
    """Refuse a fault of the source that is still in the export, and warn of all others.

    `files` says where some tensors lie.
    """
    if claim.is_custom and whole.surplus:
        warning = (
            f"The model's own code is not run, and it is no {claim.class_name}: it is unchecked."
        )
        return CheckResult(warnings=[warning])
    if not claim.is_lenient:
        _refuse_adapter(claim, written)
        _refuse_layer_types(claim.config)
        if not (claim.is_renamed and whole.is_foreign):
            _refuse(claim, whole, written, files)
    warnings = []
    if written.missing or written.misshapen:
        lacks = f"lacks {some(written.missing, 4)}" if written.missing else ""
        other = f"has other shapes for {some(written.misshapen, 4)}" if written.misshapen else ""
        warnings.append(
            f"The export does not load as config.json's {claim.class_name}: it "
            f"{' and '.join(filter(None, (lacks, other)))}."
        )
    elif written.surplus:
        warnings.append(
            f"Kept, though config.json's {claim.class_name} has no place for them and loads "
            f"without them: {some(written.surplus)}. If the model was trained with them, the "
            "config is another model's."
        )
    if claim.needs_all and written.unused:
        warnings.append(f"A live {claim.class_name} also has {some(written.unused, 4)}.")
    if claim.loader_fits is False:
        warnings.append(
            "The names are not those that this format's loaders take, so it does not load."
        )
    if claim.unscaled:
        warnings.append(f"The export does not load: {some(claim.unscaled, 3)} lack their scales.")
    fits = not (written.missing or written.misshapen or claim.unscaled)
    return CheckResult(checked=checked, loads=fits and claim.loader_fits, warnings=warnings)


def _refuse_adapter(claim: CheckRequest, written: Mismatches) -> None:
    if lora := [name for name in written.surplus if "lora_" in name.lower()]:
        raise SourceError(
            f"{claim.url} holds a LoRA adapter that is not merged ({some(lora, 2)}), so it is not "
            "the trained model yet. One is merged if it has PEFT's names, and no option "
            "asks for those."
        )


def _refuse_layer_types(config: Config) -> None:
    for part in (config, config.get("text_config") or {}):
        types, layers = part.get("layer_types"), part.get("num_hidden_layers")
        if isinstance(types, list) and type(layers) is int and len(types) != layers:
            raise SourceError(
                f"config.json has {len(types)} layer_types for {layers} layers, so transformers "
                "rejects it. Give one per layer, with --set layer_types=[...]."
            )


def _refuse(
    claim: CheckRequest, whole: Mismatches, written: Mismatches, files: Mapping[str, str]
) -> None:
    if misshapen := {n: pair for n, pair in whole.misshapen.items() if n in written.misshapen}:
        name, (found, wanted) = next(iter(misshapen.items()))
        more = f" So are {len(misshapen) - 1} more." if len(misshapen) > 1 else ""
        raise SourceError(
            f"Tensor {name} is {list(found)} in {files.get(name, claim.url)}, but config.json "
            f"makes it {list(wanted)}.{more} {_why_misshapen(claim, misshapen)}"
        )
    if beyond := sorted(set(whole.beyond) & set(written.beyond)):
        raise SourceError(
            f"{claim.url} has {some(beyond, 3)}: more layers or experts than config.json. The "
            "config is another model's (see --assets)."
        )
    still = set(written.missing)
    if not claim.is_part and (missing := [name for name in whole.missing if name in still]):
        lacks = (
            f"config.json's {claim.class_name} has {some(missing, 4)}, which {claim.url} lacks, "
            "and transformers would make them random."
        )
        if whole.is_foreign:
            raise SourceError(
                f"{lacks} Its names are like {some(whole.surplus, 3)}: they are a trainer's own, "
                "or the config is another model's (see --assets)."
            )
        if missing == ["lm_head.weight"] and not whole.surplus:
            lacks += " If it was trained without a head, --set architectures to its bare class."
        besides = f" It has {some(whole.surplus, 3)} instead." if whole.surplus else ""
        raise IncompleteError(
            f"{lacks}{besides} A rank's file is missing, or the config is another model's "
            "(see --assets)."
        )


def _why_misshapen(claim: CheckRequest, misshapen: dict[str, tuple[Shape, Shape]]) -> str:
    key = "vocab_size" if "vocab_size" in claim.config else "text_config.vocab_size"
    vocabulary, pairs = lookup(claim.config, key), misshapen.values()
    changes = {
        (w, f) for found, wanted in pairs for f, w in zip(found, wanted, strict=False) if f != w
    }
    if changes and changes == {(vocabulary, grown := max(changes)[1])} and grown > vocabulary:
        return (
            "Tokens were probably added in training, or the vocabulary was padded. If so, pass "
            f"--set {key}={grown}, and see that the tokenizer is the trained one."
        )
    if all(len(f) == len(w) and all(a <= b for a, b in zip(f, w, strict=True)) for f, w in pairs):
        return "A rank's file is missing, or the config is another model's (see --assets)."
    return "The config is another model's (see --assets)."
