"""The level `source`: the export against the source, both as torch loads them.

The job is transformed again, but on tensors from the reference loaders, and its recipes are then
worked out with whole torch tensors. Memory is a few times the largest tensor.
"""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import torch

from ckptcore import sources
from ckptcore.checkpoint.checkpoint import Checkpoint
from ckptcore.crosscheck.files import Fetchers, local_copy
from ckptcore.crosscheck.formats import LOADERS
from ckptcore.errors import CkptError, VerificationError, some
from ckptcore.job.options import Job
from ckptcore.storage.folder import Inputs
from ckptcore.targets import target_of
from ckptcore.tensors.boxes import Box
from ckptcore.tensors.compute import Compute, Product
from ckptcore.tensors.node import Node, immutable
from ckptcore.tensors.reader import Array, Reader
from ckptcore.tensors.views import Reshape, Shuffle, Tiled, Transpose, Window
from ckptcore.transforms.apply import apply_transforms


@immutable
class _Loaded(Node):
    fetch: Callable[[], torch.Tensor]

    def read(self, box: Box, out: Array, reader: Reader) -> None:
        raise TypeError("the reference is never read by the engine")


def compare_with_source(export: str, job: Job) -> None:
    with ExitStack() as copies:

        def open_with_torch(url: str, inputs: Inputs) -> Checkpoint:
            checkpoint, fetchers = _open(url, inputs, copies)
            if odd := checkpoint.tensors.keys() ^ fetchers.keys():
                raise VerificationError(f"Torch and ckptflow disagree on {url}: {some(odd)}.")
            tensors = checkpoint.tensors.items()
            loaded: dict[str, Node] = {
                n: _Loaded(t.dtype, t.shape, fetchers[n]) for n, t in tensors
            }
            return replace(checkpoint, tensors=loaded)

        try:
            expected = apply_transforms(job, Inputs(job.within), open_with_torch).export
            _compare(expected, _open(export, Inputs(), copies)[1], job)
        except (CkptError, OSError):
            raise
        except Exception as error:  # whatever torch's loaders raise
            raise VerificationError(
                f"Torch cannot load the source or the export: {error}"
            ) from error


def _open(url: str, inputs: Inputs, copies: ExitStack) -> tuple[Checkpoint, Fetchers]:
    """Our reader goes first: it refuses paths that leave the folder, which torch would follow."""
    own = Inputs(inputs.roots)
    checkpoint = sources.open_source(url, own)
    folder = Path(copies.enter_context(local_copy(checkpoint.url, own.used.values())))
    files = [folder / url.removeprefix(f"{checkpoint.url}/") for url in own.used]
    return checkpoint, LOADERS[checkpoint.format](folder, files)


def _compare(expected: Checkpoint, stored: Fetchers, job: Job) -> None:
    renamed = target_of(job).stored_names(expected, job)
    for name, node in expected.tensors.items():
        fetch = stored.get(renamed.get(name, name))
        if fetch is None or not _equal(fetch(), _work_out(node), node):
            raise VerificationError(f"Tensor {name} differs from the source as torch loads it.")


def _work_out(node: Node) -> torch.Tensor:
    dtype = getattr(torch, node.dtype.name)
    match node:
        case _Loaded():
            return node.fetch()
        case Compute():
            working = torch.float64 if dtype == torch.float64 else torch.float32
            first, *rest = (_work_out(term).to(working) * weight for weight, term in node.terms)
            total: torch.Tensor = sum(rest, first) / node.divisor
            return total.to(dtype)
        case Product():
            return (_work_out(node.left).double() @ _work_out(node.right).double()).float()
        case Shuffle():
            groups: torch.Tensor = _work_out(node.inner).unflatten(0, (-1, len(node.order)))
            return groups[:, list(node.order)].flatten(0, 1)
        case Window():
            box = tuple(slice(a, a + n) for a, n in zip(node.start, node.shape, strict=True))
            return _work_out(node.inner)[box]
        case Reshape():
            return _work_out(node.inner).reshape(node.shape)
        case Transpose():
            return _work_out(node.inner).T
        case Tiled() if not node.numel:
            return torch.empty(node.shape, dtype=dtype)
    raise TypeError(f"no reference for {type(node).__name__}")


def _equal(actual: torch.Tensor, expected: torch.Tensor, node: Node) -> bool:
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        return False
    kinds = {type(each) for each in node.walk()}
    if Compute not in kinds:
        a, b = (t.contiguous().reshape(-1).view(torch.uint8) for t in (actual, expected))
        return torch.equal(a, b)
    # Arithmetic does not keep a NaN's bits, and a matrix product may differ in its last one.
    tolerance = torch.finfo(actual.dtype).eps if Product in kinds else 0
    return torch.allclose(actual, expected, rtol=tolerance, atol=tolerance * 1e-3, equal_nan=True)
