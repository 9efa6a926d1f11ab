"""Finds the parameters in the buckets of `dp_reshardable`, which store no names.

A bucket holds one rank's shards of some parameters, each at a multiple of 64 elements. A shard is
recognized by its content alone, since each master rounds to its weight. Here a few elements decide,
and the dedup stage then compares all of them.
"""

from collections.abc import Iterator, Mapping
from itertools import product
from typing import NamedTuple

import numpy as np

from ckptcore.checkpoint.optimizer.state import MasterProof, Unmovable
from ckptcore.errors import SourceError, some
from ckptcore.tensors.assembly import assemble
from ckptcore.tensors.boxes import Box, grid
from ckptcore.tensors.compute import can_compute, cast
from ckptcore.tensors.cutting import flat_range
from ckptcore.tensors.dtypes import DType
from ckptcore.tensors.node import Node, Tensors
from ckptcore.tensors.reader import Reader
from ckptcore.tensors.views import reshape

MASTER = "param"

_ALIGNMENT = 64
_SAMPLE = 256  # elements
_STRETCH = 2**20  # elements that are compared at a time, if samples cannot decide

Bucket = Mapping[str, Node]  # by slot


class _Shard(NamedTuple):
    name: str
    box: Box
    elements: Node


def cut_buckets(
    buckets: Mapping[str, Bucket], weights: Tensors, tp: int, expert_tp: int
) -> tuple[dict[str, dict[str, Node]], list[MasterProof]]:
    """Each slot's tensors by the weights' names. A weight that no bucket has is not trained."""
    finder = _Finder(weights, tp, expert_tp)
    found: dict[str, dict[Box, Bucket]] = {}
    proofs = []
    for key, bucket in buckets.items():
        for shard, start in finder.walk(key, bucket[MASTER]):
            stop = start + shard.box.numel
            own = {slot: flat_range(flat, start, stop) for slot, flat in bucket.items()}
            # Norms are on every tensor-parallel rank, and a tied embedding is on two stages.
            if found.setdefault(shard.name, {}).setdefault(shard.box, own) is own:
                rounded = cast(own[MASTER], shard.elements.dtype)
                proofs.append(MasterProof(shard.name, shard.elements, rounded))
    slots = {slot for bucket in buckets.values() for slot in bucket}
    joined = {
        slot: {name: _join(name, weights[name], own, slot) for name, own in found.items()}
        for slot in sorted(slots)
    }
    return joined, proofs


def _join(name: str, weight: Node, shards: Mapping[Box, Bucket], slot: str) -> Node:
    try:
        tiles = [(box.start, reshape(own[slot], box.shape)) for box, own in shards.items()]
        return assemble(weight.shape, tiles)
    except (SourceError, KeyError):
        raise Unmovable(f"the buckets do not hold the {slot} of {name} exactly once") from None


class _Finder:
    def __init__(self, weights: Tensors, tp: int, expert_tp: int) -> None:
        self._reader = Reader()
        self._by_start: dict[tuple[DType, bytes], list[_Shard]] = {}
        for name, weight in weights.items():
            for box in _possible_shards(name, weight, tp, expert_tp):
                elements = reshape(weight.crop(box), (box.numel,))
                start = weight.dtype, self._read(elements, 0, _SAMPLE)
                self._by_start.setdefault(start, []).append(_Shard(name, box, elements))
        self._lengths = {(dtype, len(start)) for dtype, start in self._by_start}

    def walk(self, key: str, master: Node) -> Iterator[tuple[_Shard, int]]:
        """Each shard in a bucket, and where it begins."""
        end = 0
        while end < master.numel:
            aligned = -(-end // _ALIGNMENT) * _ALIGNMENT
            # Parts of one parameter, such as gate and up, follow each other without padding.
            for start in dict.fromkeys((end, aligned)):
                if start < master.numel and (shard := self._shard_at(master, start)):
                    break
            else:
                if aligned >= master.numel:
                    return
                raise Unmovable(f"no weight equals the master at element {aligned} of {key}")
            yield shard, start
            end = start + shard.box.numel

    def _shard_at(self, master: Node, start: int) -> _Shard | None:
        rest = flat_range(master, start, master.numel)
        dtypes = {dtype for dtype, _ in self._lengths}
        starts = {dtype: self._read(cast(rest, dtype), 0, _SAMPLE) for dtype in dtypes}
        fitting = [
            shard
            for dtype, length in self._lengths
            if length <= len(starts[dtype])
            for shard in self._by_start.get((dtype, starts[dtype][:length]), ())
            if shard.box.numel <= rest.numel
        ]
        if len(fitting) > 1:
            fitting = [s for s in fitting if self._is_same(s, rest, s.box.numel - _SAMPLE, _SAMPLE)]
        # A shard that is the beginning of a longer one is only a part of that parameter.
        longest = max((shard.box.numel for shard in fitting), default=0)
        fitting = [shard for shard in fitting if shard.box.numel == longest]
        for first in range(0, longest, _STRETCH):
            if len(fitting) > 1:
                fitting = [s for s in fitting if self._is_same(s, rest, first, _STRETCH)]
        if len(fitting) > 1:
            raise Unmovable(
                f"{some(dict.fromkeys(s.name for s in fitting), 3)} hold the same values in "
                "several places, so their states cannot be told apart",
                "Have Megatron save again with --dist-ckpt-optim-fully-reshardable, or export the "
                "model alone with --select model.",
            )
        return fitting[0] if fitting else None

    def _is_same(self, shard: _Shard, rest: Node, first: int, count: int) -> bool:
        master = cast(flat_range(rest, 0, shard.box.numel), shard.elements.dtype)
        first = max(first, 0)
        return self._read(master, first, count) == self._read(shard.elements, first, count)

    def _read(self, flat: Node, first: int, count: int) -> bytes:
        box = Box.span(first, min(first + count, flat.numel))
        flat.read(box, out := np.empty(box.shape, flat.dtype.carrier), self._reader)
        return out.tobytes()


def _possible_shards(name: str, weight: Node, tp: int, expert_tp: int) -> set[Box]:
    """A rank has a weight whole, some of its columns, or some of its rows or of each half's."""
    if not (can_compute(weight) and weight.numel and weight.shape):
        return set()
    is_stacked = ".experts.experts." in name
    first, ranks = int(is_stacked), expert_tp if is_stacked else tp
    cuts = {(0, 1), *product([0], (ranks, 2 * ranks)), (1, ranks)} if ranks > 1 else {(0, 1)}
    return {
        box
        for dim, count in cuts
        if first + dim < len(weight.shape) and weight.shape[first + dim] % count == 0
        for box in grid(weight.shape, [*range(first), first + dim], [*weight.shape[:first], count])
    }
