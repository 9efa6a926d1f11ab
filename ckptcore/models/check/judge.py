"""Decides what the mismatches between a model and its config mean, and names their likely cause."""

from collections.abc import Iterator, Mapping

from ckptcore.checkpoint.config import lookup
from ckptcore.errors import IncompleteError, SourceError, some
from ckptcore.models.architecture import HEAD, identify
from ckptcore.models.check.request import (
    OTHER_CONFIG,
    Basis,
    CheckRequest,
    CheckResult,
    Mismatches,
)
from ckptcore.models.check.surplus import is_harmless
from ckptcore.report import Message
from ckptcore.tensors.boxes import Shape

Misshapen = dict[str, tuple[Shape, Shape]]

_LOST_RANK = "Copy the checkpoint again from all nodes."


def judge(
    request: CheckRequest,
    basis: Basis,
    whole: Mismatches,
    written: Mismatches,
    files: Mapping[str, str],
) -> CheckResult:
    """Refuse each fault of the source that is still in the export, and warn of what the job did.

    `whole` is about the source's model and `written` about the export. `files` says where the
    first misshapen tensor lies.
    """
    if request.is_custom and whole.surplus:
        cause = (
            f"The model's own code is not run, and it is no {request.class_name}: it is unchecked."
        )
        return CheckResult(warnings=[Message(cause)])
    has_own_names = request.is_renamed and whole.is_foreign  # which the job's renames mend
    if not request.is_lenient:
        _refuse_adapter(request, written)
    if (not request.is_lenient or request.shapes_inferred) and not has_own_names:
        _refuse_misshapen(request, whole, written, files)
    if not request.is_lenient:
        if not has_own_names:
            _refuse_missing(request, whole, written)
        _refuse_surplus(request, written)
    fits = not (written.missing or written.misshapen or request.unscaled)
    warnings = list(_warnings(request, written))
    return CheckResult(checked=basis, loads=fits and request.loader_fits, warnings=warnings)


def _warnings(request: CheckRequest, written: Mismatches) -> Iterator[Message]:
    model = f"config.json's {request.class_name}"
    if written.missing or written.misshapen:
        lacks = f"lacks {some(written.missing, 4)}" if written.missing else ""
        other = f"has other shapes for {some(written.misshapen, 4)}" if written.misshapen else ""
        faults = " and ".join(filter(None, (lacks, other)))
        yield Message(f"The export does not load as {model}: it {faults}.")
    elif written.surplus:
        yield Message(
            f"Kept, though {model} has no place for them and loads without them: "
            f"{some(written.surplus)}."
        )
    if request.needs_all and written.unused:
        yield Message(f"A live {request.class_name} also has {some(written.unused, 4)}.")
    if request.loader_fits is False:
        yield Message(
            "The names are not those that this format's loaders take, so it does not load."
        )
    if request.unscaled:
        yield Message(f"The export does not load: {some(request.unscaled, 3)} lack their scales.")


def _refuse_adapter(request: CheckRequest, written: Mismatches) -> None:
    if lora := [name for name in written.surplus if "lora_" in name.lower()]:
        raise SourceError(
            f"{request.url} holds a LoRA adapter that is not merged ({some(lora, 2)}), so it is "
            "not the trained model yet.",
            "An adapter is merged if it has PEFT's names and --names stored is not given.",
        )


def _refuse_misshapen(
    request: CheckRequest, whole: Mismatches, written: Mismatches, files: Mapping[str, str]
) -> None:
    misshapen = {name: pair for name, pair in whole.misshapen.items() if name in written.misshapen}
    for name, (found, wanted) in misshapen.items():
        more = f" So are {len(misshapen) - 1} more." if len(misshapen) > 1 else ""
        cause, remedy = _why_misshapen(request, misshapen)
        raise SourceError(
            f"Tensor {name} is {list(found)} in {files.get(name, request.url)}, but config.json "
            f"makes it {list(wanted)}.{more} {cause}".rstrip(),
            remedy,
        )


def _why_misshapen(request: CheckRequest, misshapen: Misshapen) -> Message:
    key = "vocab_size" if "vocab_size" in request.config else "text_config.vocab_size"
    vocabulary, pairs = lookup(request.config, key), misshapen.values()
    changes = {
        (w, f) for found, wanted in pairs for f, w in zip(found, wanted, strict=False) if f != w
    }
    if changes and changes == {(vocabulary, grown := max(changes)[1])} and grown > vocabulary:
        return Message(
            "Tokens were probably added in training, or the vocabulary was padded.",
            f"If so, pass --set {key}={grown}, and see that the tokenizer is the trained one.",
        )
    are_smaller = all(len(f) == len(w) and all(map(int.__le__, f, w)) for f, w in pairs)
    if are_smaller and request.shapes_inferred:
        return Message(
            "A rank's file is missing, or the config is another model's.",
            f"{_LOST_RANK} {OTHER_CONFIG}",
        )
    return Message("", OTHER_CONFIG)


def _refuse_missing(request: CheckRequest, whole: Mismatches, written: Mismatches) -> None:
    if beyond := sorted(set(whole.beyond) & set(written.beyond)):
        raise SourceError(
            f"{request.url} has {some(beyond, 3)}: more layers or experts than config.json.",
            OTHER_CONFIG,
        )
    still = set(written.missing)
    if request.is_part or not (missing := [name for name in whole.missing if name in still]):
        return
    lacks = (
        f"config.json's {request.class_name} has {some(missing, 4)}, which {request.url} lacks, "
        "and the loader would make them random."
    )
    if whole.is_foreign:
        raise SourceError(
            f"{lacks} Its names are like {some(whole.surplus, 3)}.",
            "If these are a trainer's own names, translate them with --source-names. "
            f"{OTHER_CONFIG}",
        )
    remedy = OTHER_CONFIG
    if whole.surplus:
        lacks += f" It has {some(whole.surplus, 3)} instead."
    elif missing == [HEAD]:
        remedy += " If the model was trained without a head, --set architectures to its bare class."
    if request.shapes_inferred:
        lacks, remedy = f"{lacks} A rank's file may be missing.", f"{_LOST_RANK} {remedy}"
    raise IncompleteError(lacks, remedy)


def _refuse_surplus(request: CheckRequest, written: Mismatches) -> None:
    """An export that loads must not have trained tensors that the loader passes over."""
    shapes = request.written or request.whole
    if written.missing or not (surplus := sorted(set(written.surplus) - set(shapes.untrained))):
        return
    if request.needs_all and request.is_renamed:
        # A new name that the job gave, such as to a tied copy, is for a trainer's own model.
        surplus = [name for name in surplus if name in request.whole.shapes]
    architecture = identify(request.config, shapes.shapes)
    if lost := [name for name in surplus if not is_harmless(architecture, name)]:
        raise SourceError(
            f"{request.url} has {some(lost, 4)}, which config.json's {request.class_name} has no "
            "place for. The export would load without them, and compute another model.",
            f"{OTHER_CONFIG} If the trained model does not use these tensors, drop them with "
            "--exclude.",
        )
