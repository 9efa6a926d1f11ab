"""Cuts ZeRO's flat buffers into the parameters that they hold.

- Stages 1 and 2: the ranks' buffers of one group are concatenated to [elements]. The parameters
  follow one another in it, and each is reshaped to its own shape.
- Stage 3: each rank holds ceil(elements / ranks) of every parameter. The shares are concatenated,
  the padding is cut off, and the rest is reshaped.
"""

from collections.abc import Iterator
from math import prod
from typing import Any

from ckptcore.checkpoint.checkpoint import Checkpoint
from ckptcore.containers.pickle.records import Record
from ckptcore.errors import SourceError, some
from ckptcore.formats.rank_files import ONE_SAVE
from ckptcore.report import Message
from ckptcore.tensors.assembly import concatenate, unflatten
from ckptcore.tensors.boxes import Box, Shape, as_shape
from ckptcore.tensors.compute import can_compute
from ckptcore.tensors.node import Node
from ckptcore.tensors.stored import Stored
from ckptcore.tensors.views import reshape

Shapes = list[dict[str, Shape]]  # per optimizer group
Buffers = list[list[Node]]  # per rank, per group
States = list[dict[int, dict[str, Any]]]  # per rank and group, the optimizer's slots


def join_shares(pieces: list[Node], shape: Shape) -> Node:
    """A parameter from its ranks' shares, without the padding that makes the shares equal."""
    left, kept = prod(shape), []
    for piece in pieces:
        taken = min(left, piece.numel)
        kept.append(reshape(piece, (piece.numel,)).crop(Box.span(0, taken)))
        left -= taken
    return unflatten(kept, shape)


def _is_scalar(value: Any) -> bool:
    return not isinstance(value, dict | list | tuple | Record) and not getattr(value, "shape", ())


class Zero:
    """The flat buffers of all ranks. Masters and moments are cut the same way."""

    def __init__(
        self, optims: list[dict[str, Any]], shapes: Any, is_stage_3: bool, url: str
    ) -> None:
        self.optims, self.is_stage_3, self.url = optims, is_stage_3, url
        self.shapes: Shapes = [{n: as_shape(s) for n, s in group.items()} for group in shapes]

        key = "fp32_flat_groups" if is_stage_3 else "single_partition_of_fp32_groups"
        self._masters: Buffers = [optim[key] for optim in optims]

    def masters(self) -> dict[str, Node]:
        return {name: node for name, _, node in self._cut(self._masters)} if self.optims else {}

    def inner_optimizer(self, saved: dict[str, Any]) -> dict[str, Any]:
        """The state dict of the optimizer that ZeRO wraps, from one rank's file."""
        inner = saved.get("optimizer_state_dict" if self.is_stage_3 else "base_optimizer_state")
        # The older, elastic layout has a list of the groups' states, and no `param_groups`.
        if inner and isinstance(inner, list):
            return {"state": dict(enumerate(inner))}
        return inner or {}

    def parameter_spans(self, group: int) -> dict[str, range]:
        """Where each parameter lies in a group's concatenated buffers, in stages 1 and 2."""
        paddings, spans, offset = self.optims[0].get("param_alignment_paddings"), {}, 0
        for position, (name, shape) in enumerate(self.shapes[group].items()):
            spans[name] = range(offset, offset + prod(shape))
            offset += prod(shape) + (paddings[group][position] if paddings else 0)
        return spans

    def add_optimizer(self, checkpoint: Checkpoint) -> None:
        inner = [self.inner_optimizer(optim) for optim in self.optims]
        if not inner or not inner[0]:
            return
        states = [each["state"] for each in inner]
        named = {group for group in states[0] if self._is_cut_like_masters(states, group)}
        self._add_by_parameter(checkpoint, states, named)
        self._add_by_rank(checkpoint, states, named)
        self.add_param_groups(checkpoint, inner[0])

    def add_param_groups(self, checkpoint: Checkpoint, optimizer: dict[str, Any]) -> None:
        """Add the settings of the `optimizer`'s groups, each with its parameters' names."""
        if "param_groups" in optimizer:
            groups = zip(optimizer["param_groups"], self._group_names(optimizer), strict=False)
            listed = [{**group, "params": names} for group, names in groups]
            checkpoint.put(("optimizer", "param_groups"), listed)

    def _is_cut_like_masters(self, states: States, group: int) -> bool:
        """Whether each slot of the group has one element for each element of the masters.

        Muon's momentum holds whole matrices, and an 8-bit optimizer's blocks span parameters.
        """
        if group not in range(len(self._masters[0])):
            return False
        for slot, first in states[0][group].items():
            if _is_scalar(first):
                continue
            values: list[Any] = [rank.get(group, {}).get(slot) for rank in states]
            if not all(type(v) is Stored and len(v.shape) == 1 and can_compute(v) for v in values):
                return False
            spare = [v.numel - m[group].numel for v, m in zip(values, self._masters, strict=True)]
            is_padded = len({v.numel for v in values}) == 1 and not self.is_stage_3
            if any(spare) and not (is_padded and min(spare) == 0 and sum(spare) < 4 * len(states)):
                return False
        return True

    def _add_by_parameter(self, checkpoint: Checkpoint, states: States, groups: set[int]) -> None:
        first = {group: states[0][group] for group in sorted(groups)}
        slots = (slot for own in first.values() for slot, v in own.items() if not _is_scalar(v))
        for slot in dict.fromkeys(slots):
            having = {group for group in groups if slot in first[group]}
            # A group that lacks the slot lends its masters, so that the later offsets hold.
            buffers = [
                [state[group][slot] if group in having else m for group, m in enumerate(masters)]
                for state, masters in zip(states, self._masters, strict=True)
            ]
            for name, group, node in self._cut(buffers):
                if group in having:
                    checkpoint.put(("optimizer", "state", name, slot), node)
        for name, group, _ in self._cut(self._masters):
            for slot, value in first.get(group, {}).items():
                if _is_scalar(value):
                    checkpoint.put(("optimizer", "state", name, slot), value)

    def _add_by_rank(self, checkpoint: Checkpoint, states: States, named: set[int]) -> None:
        others = sorted({group for state in states for group in state} - named)
        for rank, state in enumerate(states):
            for group in state.keys() & others:
                checkpoint.put(
                    ("optimizer", "flat", f"group_{group}", f"rank_{rank}"), state[group]
                )
        if others:
            checkpoint.state_warnings.append(
                Message(
                    f"The optimizer's state of group {some(others)} cannot be cut by parameter, as "
                    "with Muon or 8-bit states. It is kept per rank under optimizer.flat, and "
                    "only the same optimizer on as many ranks can use it."
                )
            )

    def _group_names(self, optimizer: dict[str, Any]) -> list[list[str]]:
        """In stage 3 `shapes` follows the sub-groups, which each group lists as its params."""
        if not self.is_stage_3:
            return [list(shapes) for shapes in self.shapes]
        return [[n for i in g["params"] for n in self.shapes[i]] for g in optimizer["param_groups"]]

    def _cut(self, buffers: Buffers) -> Iterator[tuple[str, int, Node]]:
        """Each parameter's name, the number of its flat buffer, and its tensor."""
        return self._cut_shares(buffers) if self.is_stage_3 else self._cut_joined(buffers)

    def _cut_joined(self, buffers: Buffers) -> Iterator[tuple[str, int, Node]]:
        paddings = self.optims[0].get("param_alignment_paddings")
        for group, shapes in enumerate(self.shapes):
            flat = concatenate([rank[group] for rank in buffers])
            for name, span in self.parameter_spans(group).items():
                elements = self._range(flat, span.start, len(span), name)
                yield name, group, reshape(elements, shapes[name])
            used = sum(map(prod, shapes.values())) + (sum(paddings[group]) if paddings else 0)
            self._refuse_rest(flat.numel - used, allowed=4 * len(buffers))

    def _cut_shares(self, buffers: Buffers) -> Iterator[tuple[str, int, Node]]:
        """The sub-groups follow one another, and no parameter spans two."""
        group, offset = 0, 0
        for name, shape in (item for shapes in self.shapes for item in shapes.items()):
            share = -(-prod(shape) // len(buffers))
            while share and offset == buffers[0][group].numel and group + 1 < len(buffers[0]):
                group, offset = group + 1, 0
            pieces = [self._range(rank[group], offset, share, name) for rank in buffers]
            yield name, group, join_shares(pieces, shape)
            offset += share
        rest = max(sum(flat.numel for flat in rank[group:]) for rank in buffers) - offset
        self._refuse_rest(rest, allowed=0)

    def _range(self, flat: Node, start: int, count: int, name: str) -> Node:
        if start < 0 or start + count > flat.numel:
            raise SourceError(f"Tensor {name} reaches past the flat buffers in {self.url}.")
        return flat.crop(Box.span(start, start + count))

    def _refuse_rest(self, rest: int, allowed: int) -> None:
        if rest > allowed:
            raise SourceError(
                f"The flat buffers in {self.url} have {rest} elements that belong to no "
                "parameter. The files are from different saves.",
                ONE_SAVE,
            )
