"""The level `source`: the export against the source, both as torch loads them.

The job is transformed again, but on tensors from torch's own loaders, and its recipes are then
worked out with whole torch tensors. Memory is a few times the largest tensor.
"""

from contextlib import ExitStack
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path

import torch

from ckptcore.checkpoint.checkpoint import Checkpoint
from ckptcore.crosscheck.nodes import Loaded, work_out
from ckptcore.errors import CkptError, VerificationError, some
from ckptcore.formats import detection, registry
from ckptcore.formats.export import Export
from ckptcore.formats.torch_loading import Fetchers, local_copy
from ckptcore.job.options import Job, checkpoints_read
from ckptcore.storage.folder import Inputs
from ckptcore.tensors.compute import Compute, Product
from ckptcore.tensors.dequantized import Scaled
from ckptcore.tensors.node import Node
from ckptcore.tensors.quantized import Quantized, Scales
from ckptcore.transforms.context import Context
from ckptcore.transforms.export import build_export


def compare_with_source(export: str, job: Job) -> None:
    # A stacked tensor is asked for once per expert, and a sum takes one from each of its inputs.
    load = lru_cache(1 + len(checkpoints_read(job)))(lambda fetch: fetch())
    with ExitStack() as copies:

        def open_with_torch(url: str, inputs: Inputs) -> Checkpoint:
            checkpoint, fetchers = _open(url, inputs, copies)
            # An optimizer's flat state has two readings, and torch's loader offers both.
            prefixes = getattr(registry.torch_reader(checkpoint.format), "TWO_READINGS", ())
            spare = {name for name in fetchers if name.startswith(prefixes)}
            if odd := (checkpoint.tensors.keys() ^ fetchers.keys()) - spare:
                raise VerificationError(f"Torch and ckptflow disagree on {url}: {some(odd)}.")
            # Names that share a storage must still be seen to, since that decides what is written.
            loaded: dict[Node, Node] = {}
            for name, node in checkpoint.tensors.items():
                loaded.setdefault(
                    node, Loaded(node.dtype, node.shape, partial(load, fetchers[name]))
                )
            return replace(
                checkpoint, tensors={n: loaded[t] for n, t in checkpoint.tensors.items()}
            )

        try:
            expected = build_export(
                job.source, Context(job, Inputs(job.within), open_with_torch)
            ).export
            folders = {f"{export}/{name}" for name in expected.subfolders.values()} or {export}
            stored = (_open(url, Inputs(), copies)[1] for url in folders if Path(url).exists())
            _compare(
                expected, {name: fetch for each in stored for name, fetch in each.items()}, job
            )
        except (CkptError, OSError):
            raise
        except Exception as error:  # whatever torch's loaders raise
            raise VerificationError(
                f"Torch cannot load the source or the export: {error}"
            ) from error


def _open(url: str, inputs: Inputs, copies: ExitStack) -> tuple[Checkpoint, Fetchers]:
    """Our reader goes first: it refuses paths that leave the folder, which torch would follow."""
    own = Inputs(inputs.roots)
    checkpoint = detection.open_source(url, own)
    folder = Path(copies.enter_context(local_copy(checkpoint.url, own.used)))
    files = [folder / url.removeprefix(f"{checkpoint.url}/") for url in own.used]
    return checkpoint, registry.torch_reader(checkpoint.format).tensors(folder, files)


def _compare(expected: Export, stored: Fetchers, job: Job) -> None:
    for name, node in registry.target(job.to).as_stored(expected, job).items():
        fetch = stored.get(name)
        if fetch is None or not _equal(fetch(), work_out(node), node):
            raise VerificationError(f"Tensor {name} differs from the source as torch loads it.")


def _equal(actual: torch.Tensor, expected: torch.Tensor, node: Node) -> bool:
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        return False
    kinds = {type(each) for each in node.walk()}
    if kinds & {Quantized, Scales} or not kinds & {Compute, Scaled}:
        a, b = (t.contiguous().reshape(-1).view(torch.uint8) for t in (actual, expected))
        # The last bit of a matrix product can tip a rare weight over to the next code.
        allowed = len(a) // 10**5 if Product in kinds else 0
        return torch.equal(a, b) or int((a != b).sum()) <= allowed
    # Arithmetic does not keep a NaN's bits, and a matrix product may differ in its last one.
    tolerance = torch.finfo(actual.dtype).eps if Product in kinds else 0
    return torch.allclose(actual, expected, rtol=tolerance, atol=tolerance * 1e-3, equal_nan=True)
