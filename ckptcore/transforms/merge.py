"""Weight diffs and averages."""

from collections.abc import Sequence

from ckptcore.errors import SourceError, some
from ckptcore.models.model import Model
from ckptcore.quantization import detect
from ckptcore.tensors.compute import can_compute, cast, weighted_sum
from ckptcore.tensors.node import Node, Tensors


def apply_diff(base: Tensors, diff: Tensors, url: str, adds: bool) -> dict[str, Node]:
    """Add `diff`, or else set its keys. A key that the base lacks is always set."""
    if not base.keys() & diff.keys() and adds and len(diff) >= len(base):
        raise SourceError(
            f"{url} shares no name with its base: it has {some(diff, 2)}, not {some(base, 2)}."
        )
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
    """The weighted mean, in which `main` weighs 1 and alone gives what is not floating."""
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


def changed(model: Model, result: Tensors, brought: Tensors) -> dict[str, Node]:
    """`result` under the model's own names, without the tied copies that no input stores."""
    stored = model.published.tensors.keys() | brought.keys()
    before = model.filled(model.published.tensors)
    refuse_quantized([n for n in before if result.get(n) is not before[n]], before, model.url)
    return dict(model.changed({n: node for n, node in result.items() if n in stored}).tensors)


def refuse_quantized(names: list[str], tensors: Tensors, url: str) -> None:
    if found := detect.among(names, tensors):
        raise SourceError(
            f"{some(found, 3)} in {url} are quantized weights or their scales, and arithmetic on "
            "them would give wrong weights. Add --dequantize."
        )
