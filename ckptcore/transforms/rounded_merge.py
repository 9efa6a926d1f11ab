"""Says how much of a merge is left when its weights are rounded to 16 bits.

A change of less than half a step is rounded away, and a LoRA's changes can be that small.
"""

from dataclasses import replace

import numpy as np

from ckptcore.formats.export import Export
from ckptcore.job.options import Options
from ckptcore.tensors.compute import Compute
from ckptcore.tensors.dtypes import F32
from ckptcore.tensors.node import Node
from ckptcore.tensors.quantized import Scales
from ckptcore.transforms.samples import sample, spread_over

_MUCH_LOST = 0.9


def report_rounded_merge(export: Export, options: Options) -> None:
    """Estimate it from a few weights. The codes of quantized weights are measured when written."""
    if not (options.lora or options.diff or export.adapters):
        return
    merged = {
        name: found
        for name, node in export.tensors.items()
        if node.dtype.floating and node.dtype.size == 2 and not isinstance(node, Scales)
        if (found := next(filter(_is_rounded_merge, node.walk()), None))
    }
    kept = change = 0.0
    for name in spread_over(list(merged)):
        node = merged[name]
        assert isinstance(node, Compute)
        base = replace(node, terms=node.terms[:1])
        meant = sample(name, replace(node, dtype=F32)) - sample(name, replace(base, dtype=F32))
        with np.errstate(all="ignore"):
            kept += float(np.vdot(sample(name, node) - sample(name, base), meant))
            change += float(np.vdot(meant, meant))
    if not 0 < change < np.inf:
        return
    share, dtype = kept / change, next(iter(merged.values())).dtype
    text = f"Rounding the merge to {dtype} leaves about {share:.0%} of its change"
    if share < _MUCH_LOST:
        export.report.warn(f"{text}.", "--dtype fp32 keeps all of it.")
    else:
        export.report.note(text)


def _is_rounded_merge(node: Node) -> bool:
    is_sum = isinstance(node, Compute) and len(node.terms) > 1 and node.divisor == 1
    return is_sum and node.dtype.size == 2
