"""The arithmetic of weight diffs and averages, on tensors that have the same names."""

from collections.abc import Collection, Sequence

from ckptcore.errors import SourceError, some
from ckptcore.models.model import Model
from ckptcore.quantization import detect
from ckptcore.tensors.compute import can_compute, cast, weighted_sum
from ckptcore.tensors.node import Node, Tensors


def apply_diff(base: Tensors, diff: Tensors, url: str, adds: bool) -> dict[str, Node]:
    """Add `diff` to `base`, or else replace tensors by those of `diff`. New tensors are set."""
    if adds:
        refuse_quantized(list(diff), base, "the source")
    result = dict(base)
    for name, node in diff.items():
        if name not in base:
            result[name] = node
            continue
        _require_alike(name, base[name], node, url, summed=adds)
        if adds:
            result[name] = weighted_sum([(1, base[name]), (1, node)])
        elif can_compute(base[name]) and node.dtype.floating:
            result[name] = cast(node, base[name].dtype)
        else:
            result[name] = node
    return result


def average(main: Tensors, others: Sequence[tuple[str, float, Tensors]]) -> dict[str, Node]:
    """The weighted mean, in which `main` weighs 1. Integer tensors are those of `main`."""
    refuse_quantized(list(main), main, "the source")
    for url, _, other in others:
        refuse_quantized(list(other), other, url)
        if odd := sorted(main.keys() ^ other.keys()):
            raise SourceError(
                f"{url} cannot be averaged with the source: only one has {some(odd)}."
            )
    result, total = dict(main), 1 + sum(weight for _, weight, _ in others)
    for name, node in main.items():
        if node.dtype.floating:
            for url, _, other in others:
                _require_alike(name, node, other[name], url, summed=True)
            result[name] = weighted_sum([(1, node), *((w, o[name]) for _, w, o in others)], total)
    return result


def _require_alike(name: str, base: Node, other: Node, url: str, summed: bool) -> None:
    if base.shape != other.shape:
        raise SourceError(
            f"Tensor {name} is {list(other.shape)} in {url}, but {list(base.shape)} in the source."
        )
    if summed and not (can_compute(base) and can_compute(other)):
        raise SourceError(
            f"Tensor {name} is {base.dtype} in the source and {other.dtype} in {url}; only "
            "floating types of 16 bits or more can be summed."
        )


def with_results(model: Model, results: Tensors, brought: Collection[str]) -> Model:
    """`model` with the published tensors `results`.

    A tied copy is kept only if the model stored it, or if another input has `brought` it.
    """
    stored, before = {*model.published.tensors, *brought}, model.with_tied_copies
    refuse_quantized([n for n in before if results.get(n) is not before[n]], before, model.url)
    return model.with_published({name: node for name, node in results.items() if name in stored})


def refuse_quantized(names: list[str], tensors: Tensors, url: str) -> None:
    if found := detect.among(names, tensors):
        raise SourceError(
            f"{some(found, 3)} in {url} are quantized weights or their scales, and arithmetic on "
            "them would give wrong weights.",
            "Add --dequantize.",
        )
