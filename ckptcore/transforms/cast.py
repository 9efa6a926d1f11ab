"""--dtype: floating tensors are cast, but for those that must keep their precision."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from ckptcore.checkpoint.checkpoint import Checkpoint
from ckptcore.checkpoint.find_model import parameter_of
from ckptcore.errors import OptionError, some
from ckptcore.job.options import Job
from ckptcore.job.sharding import matches
from ckptcore.models.model import Model
from ckptcore.quantization import detect
from ckptcore.tensors.compute import cast
from ckptcore.tensors.dtypes import BY_OPTION, F16, F32
from ckptcore.tensors.node import Node, Tensors

_COUNTER = re.compile(r"(^|[._])(steps?|iter(ation)?s?|epochs?|updates|count|seen|tracked)([._]|$)")

Aliases = Mapping[str, Sequence[str]]


def cast_all(
    state: Checkpoint, job: Job, unfiltered: Tensors, model: Model | None, prefix: str = ""
) -> Checkpoint:
    """`model` is the one among the tensors, whose names there begin with `prefix`.

    `unfiltered` has the scales that filters may have dropped, which does not apply them.
    """
    if not job.dtype:
        return state
    dtype, entry = BY_OPTION[job.dtype], model.architecture.entry if model else None
    patterns = (*entry.fp32, *(entry.fp32_in_fp16 if dtype is F16 else ())) if entry else ()
    aliases = (
        _aliases(model, prefix) if model and (patterns or job.keep_dtype or model.naming) else {}
    )
    spared = _spared(state.tensors, job.keep_dtype, aliases)
    chosen = [
        name
        for name, node in state.tensors.items()
        if node.dtype.floating and node.dtype is not dtype
        if name not in spared and not _counts(name, node)
    ]
    precise = [] if dtype is F32 else _precise(chosen, patterns, aliases, model)
    chosen = sorted(set(chosen) - set(precise))
    if coded := detect.among(chosen, unfiltered):
        scales = detect.quantized(unfiltered).get(coded[0], [])
        raise OptionError(
            f"{some(dict.fromkeys([coded[0], *scales, *coded]), 3)} are quantized weights or their "
            "scales, and a bare cast would give wrong weights. Add --dequantize, or export them "
            "without --dtype."
        )
    tensors = state.tensors | {name: cast(state.tensors[name], dtype) for name in chosen}
    notes = (
        [f"Not cast, since transformers keeps them in fp32: {some(precise, 2)}"] if precise else []
    )
    return replace(state, tensors=tensors, notes=[*state.notes, *notes])


def _aliases(model: Model, prefix: str) -> Aliases:
    """For each of the model's tensors, its published and live names, and those tied to it."""
    aliases: dict[str, list[str]] = {}
    copies = model.architecture.ties.copies
    live = model.published.then(model.architecture.pretrained.to_live)
    for translation in (model.published, live):
        for new, origins in translation.origins().items():
            kept = copies.get(new, new)
            tied = [kept, *(copy for copy in copies if copies[copy] == kept)]
            for old in origins:
                aliases.setdefault(prefix + old, []).extend(tied)
    return aliases


def spared_by(globs: Sequence[str], model: Model) -> set[str]:
    """The tensors that --keep-dtype names, by any of their names."""
    return _spared(model.tensors, globs, _aliases(model, "")) if globs else set()


def _spared(tensors: Tensors, globs: Sequence[str], aliases: Aliases) -> set[str]:
    spared: set[str] = set()
    for glob in globs:
        found = {n for n in tensors if any(matches(a, glob) for a in (n, *aliases.get(n, ())))}
        if not found:
            like = some(tensors, 3)
            raise OptionError(f"--keep-dtype {glob} matches nothing. Names are like {like}.")
        spared |= found
    return spared


def _precise(
    names: list[str], patterns: Sequence[str], aliases: Aliases, model: Model | None
) -> list[str]:
    """Such as a routing bias, where rounding would send tokens to other experts."""
    buffers = model.trainer.unplaced if model and model.trainer else {}
    pattern = re.compile("|".join(each.replace("*", ".*") for each in patterns) or "(?!)")
    return [
        name
        for name in names
        if any(pattern.search(alias) or alias in buffers for alias in aliases.get(name, ()))
    ]


def _counts(name: str, node: Node) -> bool:
    """Trainers keep step counts in fp32, and bf16 cannot count past 256."""
    is_slot = name.endswith(".step") and parameter_of(name) is not None
    return is_slot or (node.numel == 1 and bool(_COUNTER.search(".".join(name.split(".")[-2:]))))
