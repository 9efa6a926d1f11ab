"""Sharding specs: which rank holds which region of a tensor."""

import re
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from math import prod
from typing import Annotated, Any, NamedTuple, Self

from pydantic import BeforeValidator, Discriminator, Field, Tag, model_validator

from ckptcore.errors import Invalid, OptionError, suggestion
from ckptcore.job.schema import Schema
from ckptcore.tensors import boxes
from ckptcore.tensors.boxes import Box, Region, Shape

MAX_RANKS = 2**17

_FORMS = "Write a placement as rank:<n>/<device> or <worker>/<device>. The device may be left out."
_DEVICE = re.compile(r"(cpu|cuda|xpu|hpu|npu|mps|mtia|xla|meta)(:[0-9]{1,4})?")
_RANK = re.compile(r"rank:([0-9]{1,6})")


class Placement(NamedTuple):
    """Who holds a shard: a rank or a worker's name, and a device. The device is never used."""

    owner: int | str
    device: str = "cpu"

    @staticmethod
    def parse(text: str) -> "Placement":
        owner, *devices = (field.strip() for field in text.split("/"))
        rank = _RANK.fullmatch(owner)
        if len(devices) > 1:
            fault = "has an extra field"
        elif not owner:
            fault = "has an empty worker"
        elif ":" in owner and not (rank and int(rank[1]) < MAX_RANKS):
            fault = "has a bad rank"
        elif devices and not _DEVICE.fullmatch(devices[0]):
            fault = "names an unknown device"
        else:
            return Placement(int(rank[1]) if rank else owner, *devices)
        raise OptionError(f"The placement {text!r} {fault}.", _FORMS)

    def rank(self, workers: Sequence[str]) -> int:
        if isinstance(self.owner, int):
            return self.owner
        if self.owner not in workers:
            raise OptionError(
                f"The worker {self.owner!r} is not in the spec's `workers`.",
                f"{suggestion(self.owner, workers)} {_FORMS}".lstrip(),
            )
        return workers.index(self.owner)


class Shard(NamedTuple):
    rank: int
    region: Region
    slot: int = 0  # the shard's number among the replicas or flat pieces of its block
    slots: int = 1


class World(NamedTuple):
    size: int
    workers: Sequence[str] = ()

    def ranks(self, placements: "str | Sequence[str]") -> list[int]:
        listed = [placements] if isinstance(placements, str) else placements
        return [Placement.parse(text).rank(self.workers) for text in listed]

    @property
    def everyone(self) -> list[str]:
        return [f"rank:{rank}" for rank in range(self.size)]


def _placement(value: Any) -> Any:
    if not isinstance(value, str):
        raise Invalid(f"{value!r} is no placement.", _FORMS)
    try:
        Placement.parse(value)
    except OptionError as error:
        raise Invalid(error.cause, error.remedy) from None
    return value


def _copies(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _everyone_as_empty(value: Any) -> Any:
    return () if value in ("all", None) else value


_Text = Annotated[str, BeforeValidator(_placement)]
_Copies = Annotated[tuple[_Text, ...], BeforeValidator(_copies), Field(min_length=1)]


class ReplicateSpec(Schema):
    replicate: Annotated[tuple[_Text, ...], BeforeValidator(_everyone_as_empty)] = Field(
        (), description="The placements that each hold all of it, or `all`."
    )

    def placed(self) -> Iterator[str]:
        yield from self.replicate

    def cut(self, block: Box, world: World) -> list[Shard]:
        ranks = world.ranks(self.replicate or world.everyone)
        return [Shard(rank, Region(block), slot, len(ranks)) for slot, rank in enumerate(ranks)]


class FlatSpec(Schema):
    """Cuts a tensor as ZeRO does, into consecutive ranges of its row-major elements."""

    flat: Annotated[tuple[_Copies, ...], BeforeValidator(_everyone_as_empty)] = Field(
        (), description="Per piece a placement, or a list that each hold it; or `all`."
    )
    offsets: tuple[Annotated[int, Field(ge=0)], ...] | None = Field(
        None, description="Where each piece starts. By default they are cut as by torch.chunk."
    )

    def placed(self) -> Iterator[str]:
        return (placement for copies in self.flat for placement in copies)

    def cut(self, block: Box, world: World) -> list[Shard]:
        holders: Sequence[str | Sequence[str]] = self.flat or world.everyone
        count = len(holders)
        starts = self.offsets or [boxes.chunk(block.numel, count, i)[0] for i in range(count)]
        edges = [*starts, block.numel]
        if len(starts) != count or edges[0] or edges != sorted(edges):
            raise OptionError(
                f"the offsets {list(starts)} must be {count} numbers that rise from 0 to at most "
                f"{block.numel}."
            )
        return [
            Shard(rank, Region(block, (edges[slot], edges[slot + 1])), slot, count)
            for slot, copies in enumerate(holders)
            for rank in world.ranks(copies)
        ]


def _kind(value: Any) -> str | None:
    fields = type(value).model_fields if isinstance(value, Schema) else value
    if not isinstance(fields, dict):
        return "placement"
    return next((key for key in ("dim", "dims", "flat", "replicate") if key in fields), None)


def _list_as_replicas(value: Any) -> Any:
    return {"replicate": value} if isinstance(value, list | tuple) and value else value


_Cell = Annotated[
    Annotated[_Text, Tag("placement")]
    | Annotated[ReplicateSpec, Tag("replicate")]
    | Annotated[FlatSpec, Tag("flat")],
    Discriminator(
        _kind,
        custom_error_type="cell",
        custom_error_message="it is not a placement, a list of placements or a `flat` spec",
    ),
    BeforeValidator(_list_as_replicas),
]


class _Blocks(Schema):
    placements: tuple[_Cell, ...] = Field(
        (),
        description="Per block a placement, a list that each hold it, or a flat spec that cuts "
        "it again. By default, all ranks in order.",
    )

    def placed(self) -> Iterator[str]:
        for cell in self.placements:
            yield from [cell] if isinstance(cell, str) else cell.placed()

    def _cut(self, shape: Shape, dims: Shape, parts: Shape, world: World) -> list[Shard]:
        cells = self.placements or world.everyone
        if any(not -len(shape) <= dim < len(shape) for dim in dims):
            raise OptionError(f"its shape {list(shape)} has no dim {', '.join(map(str, dims))}.")
        axes = [dim % len(shape) for dim in dims]
        if len(set(axes)) != len(parts) or len(axes) != len(parts) or prod(parts) != len(cells):
            raise OptionError(
                f"dims {list(dims)} in parts {list(parts)} do not make {len(cells)} blocks."
            )
        shards = []
        for block, cell in zip(boxes.grid(shape, axes, parts), cells, strict=True):
            if isinstance(cell, str):
                shards.append(Shard(world.ranks(cell)[0], Region(block)))
            else:
                shards += cell.cut(block, world)
        return shards


class ChunkSpec(_Blocks):
    """Cuts one dim as `torch.chunk` and torch's `ChunkShardingSpec` do."""

    dim: int = Field(description="The dim to cut; negative counts from the end.")

    def cut(self, block: Box, world: World) -> list[Shard]:
        return self._cut(block.shape, (self.dim,), (len(self.placements) or world.size,), world)


class GridSpec(_Blocks):
    """Cuts several dims. The blocks are counted with the last of `dims` running fastest."""

    dims: tuple[int, ...] = Field(description="The dims to cut.")
    parts: tuple[Annotated[int, Field(ge=1)], ...] = Field(description="Into how many, per dim.")

    def cut(self, block: Box, world: World) -> list[Shard]:
        return self._cut(block.shape, self.dims, self.parts, world)


Spec = ChunkSpec | GridSpec | FlatSpec | ReplicateSpec

_Rule = Annotated[
    Annotated[ChunkSpec, Tag("dim")]
    | Annotated[GridSpec, Tag("dims")]
    | Annotated[FlatSpec, Tag("flat")]
    | Annotated[ReplicateSpec, Tag("replicate")],
    Discriminator(
        _kind,
        custom_error_type="spec",
        custom_error_message="a spec has one of the keys dim, dims, flat and replicate",
    ),
    BeforeValidator(lambda value: {"replicate": "all"} if value == "replicate" else value),
]


class Sharding(Schema):
    """The content of a `--sharding` file: a spec for each pattern of names."""

    ranks: int | None = Field(
        None, ge=1, le=MAX_RANKS, description="By default, as many as the placements need."
    )
    workers: tuple[str, ...] = Field((), description="The names of the workers, in rank order.")
    tensors: dict[str, _Rule] = Field({}, description="Glob to spec. The first match decides.")

    @model_validator(mode="after")
    def _check_workers(self) -> Self:
        if len(set(self.workers)) != len(self.workers):
            raise ValueError("`workers` names a worker twice")
        return self

    def world(self, ranks: int | None = None) -> World:
        if ranks and self.ranks and ranks != self.ranks:
            raise OptionError(f"--ranks says {ranks}, but the sharding spec says {self.ranks}.")
        placed = [placement for spec in self.tensors.values() for placement in spec.placed()]
        needed = max(World(0, self.workers).ranks(placed), default=0) + 1
        size = ranks or self.ranks or max(needed, len(self.workers))
        if needed > size:
            raise OptionError(f"The sharding spec uses rank {needed - 1}, of only {size} ranks.")
        return World(size, self.workers)

    def pattern_for(self, *names: str) -> str | None:
        """The first pattern that matches any of one tensor's `names`."""
        return next((p for p in self.tensors if any(matches(name, p) for name in names)), None)


def matches(name: str, glob: str) -> bool:
    return name == glob or fnmatchcase(name, glob)
