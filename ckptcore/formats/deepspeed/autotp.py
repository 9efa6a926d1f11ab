"""Joins AutoTP's shards as the checkpoint's `universal_checkpoint_info` describes them.

- A replicated parameter, or a buffer, is whole on every rank. The copies must be equal.
- `affine_map` gives each other parameter's shape, and says for each box of a rank's shard where it
  lies in the whole. That covers uneven heads and fused weights, whose shards hold several boxes.
- An embedding that is cut along the hidden dim has no map, but is listed as row-parallel.

Anything else is refused. A split is never inferred from names or shapes: releases without the map
list a fused weight just as they list a plain one.
"""

import re
from collections.abc import Iterable, Sequence
from math import prod
from typing import Any

from ckptcore.errors import SourceError, concerning, some
from ckptcore.formats.deepspeed.states import RankGroup
from ckptcore.formats.rank_files import ONE_SAVE
from ckptcore.tensors.assembly import assemble, concatenate, replicated
from ckptcore.tensors.boxes import Box, Shape, as_shape, first_miscovered, row_major_strides
from ckptcore.tensors.node import Node
from ckptcore.tensors.views import Tile, reshape

INFO = "universal_checkpoint_info"

_MAP_VERSION = 1
_GATHER = "Load it in DeepSpeed on as many ranks, and save the whole model with save_16bit_model."


class Splits:
    """How each parameter of one checkpoint was cut over the tensor-parallel ranks."""

    def __init__(self, groups: Sequence[RankGroup]) -> None:
        info = _read_info(groups)
        maps = info["affine_map"]["params"]
        self._maps = dict(zip(_names(maps), maps.values(), strict=True))
        self._replicated = set(_names(info["tp_replicated_parameter_patterns"]))
        self._replicated.update(groups[0].model.get("buffer_names") or ())
        self._row_parallel = set(_names(info["parameter_with_row_parallelism_patterns"]))
        self._row_parallel.difference_update(
            *(_names(fused["patterns"]) for fused in info["parameter_with_sub_params"])
        )

    def join_weights(self, ranks: Sequence[dict[str, Any]]) -> dict[str, Any]:
        """Join each weight. A tied weight is described only under the first of its names."""
        if odd := {name for rank in ranks for name in rank.keys() ^ ranks[0].keys()}:
            raise SourceError(f"Only some tensor-parallel ranks have {some(odd)}.", ONE_SAVE)
        shards = {
            name: tuple(rank[name] for rank in ranks)
            for name, weight in ranks[0].items()
            if isinstance(weight, Node)
        }
        owners = {each: name for name, each in shards.items() if self._describes(name)}
        return ranks[0] | {
            name: self.join(name if self._describes(name) else owners.get(each, name), each)
            for name, each in shards.items()
        }

    def join(self, name: str, shards: Sequence[Node]) -> Node:
        """Join the shards of the parameter `name`, or those of one of its moments."""
        with concerning(f"Tensor {name}"):
            if name in self._maps:
                _refuse_scaled(self._maps[name])
            # Under `zero.Init`, the map of a replicated parameter has its placeholder's shape.
            if name in self._replicated:
                return replicated(shards)
            if name in self._maps:
                return _join_by_map(self._maps[name], shards)
            if name in self._row_parallel:
                return concatenate(shards, axis=1)
            raise SourceError("the checkpoint does not say how AutoTP split it.", _GATHER)

    def _describes(self, name: str) -> bool:
        return name in self._maps or name in self._replicated or name in self._row_parallel


def _read_info(groups: Sequence[RankGroup]) -> dict[str, Any]:
    url, info = groups[0].zero.url, groups[0].model.get(INFO) or {}
    if "affine_map" not in info:
        raise SourceError(
            f"{url} is a model-parallel DeepSpeed checkpoint that does not say how its tensors "
            "were split. Only AutoTP's are read, from a release that saves an affine_map.",
            _GATHER,
        )
    if (version := info["affine_map"]["version"]) != _MAP_VERSION:
        raise SourceError(f"{url} has an affine_map of version {version}, which is not supported.")
    if unknown := info.get("autotp_unsupported_parameter_patterns"):
        raise SourceError(f"{url} says that AutoTP cannot join {some(_names(unknown))}.")
    for group in groups[1:]:
        if (group.model.get(INFO) or {}).get("affine_map") != info["affine_map"]:
            raise SourceError(
                f"{next(iter(group.models))} and {next(iter(groups[0].models))} disagree on how "
                "the tensors were split.",
                ONE_SAVE,
            )
    return info


def _names(patterns: Iterable[str]) -> list[str]:
    """Each pattern is one escaped name between ^ and $, so none is ever run as a regex."""
    return [re.sub(r"\\(.)", r"\1", each.removeprefix("^").removesuffix("$")) for each in patterns]


def _refuse_scaled(layout: dict[str, Any]) -> None:
    pieces = (piece for rank in layout["ranks"].values() for piece in rank["pieces"])
    if any(piece.get("scale", 1) != 1 for piece in pieces):
        raise SourceError("AutoTP saved it scaled, which is not supported.", _GATHER)


def _join_by_map(layout: dict[str, Any], shards: Sequence[Node]) -> Node:
    shape = as_shape(layout["logical_shape"])
    if set(layout["ranks"]) != set(range(len(shards))):
        raise SourceError(f"its map is not one of {len(shards)} ranks.", ONE_SAVE)
    tiles = [
        tile
        for rank, shard in enumerate(shards)
        for tile in _cut_shard(shard, layout["ranks"][rank], shape)
    ]
    return reshape(assemble(shape, tiles), _fold(shape, len(shards[0].shape)))


def _cut_shard(shard: Node, layout: dict[str, Any], whole: Shape) -> list[Tile]:
    """The boxes of one rank's shard, each with its start in the whole."""
    shape = as_shape(layout["shard_shape"])
    if shard.shape != _fold(shape, len(shard.shape)):
        raise SourceError(f"a shard is {list(shard.shape)}, but its map says {list(shape)}.")
    if not shard.numel:  # there were fewer heads than ranks
        return []
    pieces = [piece for piece in layout["pieces"] if 0 not in piece["shape"]]
    boxes = [_box(piece, "dest", shape) for piece in pieces]
    if first_miscovered(shape, boxes):
        raise SourceError("its map does not use each element of a shard exactly once.")
    return [
        (_box(piece, "source", whole).start, reshape(shard, shape).crop(box))
        for piece, box in zip(pieces, boxes, strict=True)
    ]


def _box(piece: dict[str, Any], side: str, within: Shape) -> Box:
    """A piece's offset and strides on one `side`, as a box of a tensor of the shape `within`."""
    offset, strides = piece[side]
    start = []
    for stride in row_major_strides(within):
        index, offset = divmod(offset, stride)
        start.append(index)
    box = Box(as_shape(start), as_shape(piece["shape"]))
    if tuple(strides) != row_major_strides(within) or not box.fits(within):
        raise SourceError("its map has a piece that is not a box, which is not supported.", _GATHER)
    return box


def _fold(shape: Shape, dims: int) -> Shape:
    """Merge leading dims until `dims` are left. A map may view rows as [heads, 3, head_dim]."""
    merged = len(shape) - dims + 1
    return (prod(shape[:merged]), *shape[merged:]) if merged > 1 else shape
