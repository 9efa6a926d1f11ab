"""Step 6: `--dtype` casts the floating tensors, except those that must keep their precision."""

import re
from dataclasses import replace

from ckptcore.checkpoint.find_model import parameter_of
from ckptcore.checkpoint.optimizer.names import is_optimizer_state
from ckptcore.errors import OptionError, some
from ckptcore.formats import registry
from ckptcore.formats.export import Export
from ckptcore.job.options import Options
from ckptcore.models.config.overrides import set_keys
from ckptcore.models.config.restate import DTYPE_KEYS, with_dtype
from ckptcore.models.model import Model
from ckptcore.models.names.templates import Matcher
from ckptcore.quantization import detect
from ckptcore.tensors import compute
from ckptcore.tensors.dtypes import BY_OPTION, F16, F32, DType
from ckptcore.tensors.node import Node
from ckptcore.transforms.aliases import Aliases, aliases_of, kept_by

_COUNTER = re.compile(r"(^|[._])(steps?|iter(ation)?s?|epochs?|updates|count|seen|tracked)([._]|$)")


def cast(export: Export, model: Model, options: Options) -> Export:
    """Apply `--dtype`, and write the export's dtype into the config."""
    if options.dtype:
        dtype = BY_OPTION[options.dtype]
        export = _cast_tensors(export, _choose(export, model, dtype, options), dtype)
    if set_keys(options.set).intersection(DTYPE_KEYS):
        return export
    weights = export.model_tensors or export.tensors
    return replace(export, config=with_dtype(export.config, weights.values()))


def _cast_tensors(export: Export, names: set[str], dtype: DType) -> Export:
    tensors = {n: compute.cast(t, dtype) if n in names else t for n, t in export.tensors.items()}
    ties = [
        tie._replace(
            kept_node=compute.cast(tie.kept_node, dtype),
            copy_node=compute.cast(tie.copy_node, dtype),
        )
        if export.prefix + tie.kept in names and compute.can_compute(tie.copy_node)
        else tie
        for tie in export.ties
    ]
    return replace(export, tensors=tensors, ties=ties)


def _choose(export: Export, model: Model, dtype: DType, options: Options) -> set[str]:
    facts = model.architecture.facts
    fp32_patterns = (*facts.fp32, *(facts.fp32_in_fp16 if dtype is F16 else ()))
    aliases = aliases_of(export, model) if fp32_patterns or options.keep_dtype else {}
    chosen = {
        name
        for name, node in export.tensors.items()
        if node.dtype.floating and node.dtype is not dtype and not _is_counter(name, node)
    } - kept_by(options.keep_dtype, export, aliases)
    if dtype is not F32 and (precise := chosen & _kept_in_fp32(export, fp32_patterns, aliases)):
        export.report.note(
            f"Not cast, since the model keeps them in fp32: {some(sorted(precise), 2)}"
        )
        chosen -= precise
    moments = {
        name for name in chosen if name not in export.model_names and is_optimizer_state(name)
    }
    if dtype is F16 and moments:
        export.report.note(
            f"Not cast, since fp16 would round small moments to zero: {some(sorted(moments), 2)}"
        )
        chosen -= moments
    _refuse_quantized(sorted(chosen), export, model)
    return chosen


def _kept_in_fp32(export: Export, patterns: tuple[str, ...], aliases: Aliases) -> set[str]:
    """The tensors that the model keeps in fp32, such as a routing bias."""
    pattern = re.compile("|".join(each.replace("*", ".*") for each in patterns) or "(?!)")
    buffers = Matcher((t, None) for each in registry.namings().values() for t in each.unplaced)
    return {
        name
        for name, own in export.model_names.items()
        if buffers.match(own) or any(map(pattern.search, aliases.get(name, ())))
    }


def _is_counter(name: str, node: Node) -> bool:
    """Trainers keep step counts in fp32, and bf16 cannot count past 256."""
    is_slot = name.endswith(".step") and parameter_of(name) is not None
    return is_slot or (node.numel == 1 and bool(_COUNTER.search(".".join(name.split(".")[-2:]))))


def _refuse_quantized(names: list[str], export: Export, model: Model) -> None:
    """A filter may have dropped a weight's scale, so the whole model is asked too."""
    parts = {id(model.stored[w]): rest for w, rest in detect.quantized(model.stored).items()}
    coded = [
        *(n for n in names if id(export.tensors[n]) in parts),
        *detect.among(names, export.tensors),
    ]
    if coded:
        scales = parts.get(id(export.tensors[coded[0]]), [])
        raise OptionError(
            f"{some(dict.fromkeys([coded[0], *scales, *coded]), 3)} are quantized weights or their "
            "scales, and a bare cast would give wrong weights.",
            "Add --dequantize, or export them without --dtype.",
        )
