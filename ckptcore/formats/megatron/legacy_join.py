"""Joins the ranks' pieces in legacy files into the tensors that `torch_dist` has per layer.

- Pipeline stages count their layers from 0, so the layers are renumbered.
- Tensor ranks' pieces are concatenated along the `tp_dim` that naming.toml gives.
- Each piece of `linear_fc1` is [its gate; its up], and the whole is [all gate; all up].
- Each expert's [out, in] is stacked into [experts, out, in], in the order of the expert ranks.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

from ckptcore.errors import SourceError, concerning
from ckptcore.formats.megatron import NAMING
from ckptcore.formats.megatron.args import Args
from ckptcore.formats.registry import namings
from ckptcore.tensors.assembly import concatenate, replicated
from ckptcore.tensors.cutting import narrow, stack
from ckptcore.tensors.node import Node

_LAYER = re.compile(r"decoder\.layers\.([0-9]{1,6})\.(.*)")
_EXPERT = re.compile(
    r"(?P<mlp>.*\.experts)\.(?:local_experts\.(?P<outer>[0-9]{1,6})\.)?"
    r"(?P<rest>linear_fc[12]\.(?:weight|bias))(?P<inner>[0-9]{1,6})?"
)
_EXTRA = re.compile(r"^mtp\.(layers\.[0-9]+\.)(transformer_layer\.|mtp_model_layer\.)?")

Pieces = dict[int, list[Node]]  # for each tensor-parallel rank, the copies of its piece
Chunks = dict[int, dict[str, Node]]  # a file's weights per virtual stage


class Place(NamedTuple):
    """The ranks that wrote one file. Experts have a tensor-parallel size of their own."""

    tp: int
    stage: int
    ep: int
    expert_tp: int


def join_ranks(files: dict[Place, Chunks], args: Args) -> dict[str, Node]:
    dense: dict[str, Pieces] = {}
    experts: dict[str, dict[tuple[int, int], Pieces]] = {}
    for place, name, node in _renumber_layers(files):
        if found := _EXPERT.fullmatch(name):
            local = int(found["outer"] or found["inner"] or 0)
            pieces = experts.setdefault(f"{found['mlp']}.experts.{found['rest']}", {})
            pieces.setdefault((place.ep, local), {}).setdefault(place.expert_tp, []).append(node)
        elif name.endswith((".experts.weight1", ".experts.weight2")):
            raise SourceError(f"{name} is of moe_use_legacy_grouped_gemm, which is not handled.")
        else:
            dense.setdefault(name, {}).setdefault(place.tp, []).append(node)
    tensors, last = {}, max(files)
    for name, held in dense.items():
        with concerning(f"Tensor {name}"):
            tensors[name] = _join(name, held, last.tp + 1, args)
    ranks = 1 + max(place.expert_tp for place in files)
    for name, each in experts.items():
        with concerning(f"Tensor {name}"):
            tensors[name] = stack([_join(name, each[key], ranks, args) for key in sorted(each)])
    return tensors


def _renumber_layers(files: dict[Place, Chunks]) -> Iterator[tuple[Place, str, Node]]:
    """Each tensor with its layer's global number. Chunk 0 of every stage precedes any chunk 1."""
    counts: dict[tuple[int, int], int] = {}
    for place, chunks in files.items():
        for number, chunk in chunks.items():
            layers = (int(found[1]) + 1 for found in map(_LAYER.fullmatch, chunk) if found)
            counts[number, place.stage] = max(counts.get((number, place.stage), 0), *layers, 0)
    for place, chunks in files.items():
        for number, chunk in chunks.items():
            first = sum(count for at, count in counts.items() if at < (number, place.stage))
            for name, node in chunk.items():
                found = _LAYER.fullmatch(name)
                own = f"decoder.layers.{first + int(found[1])}.{found[2]}" if found else name
                yield place, own, node


def _join(name: str, held: Pieces, ranks: int, args: Args) -> Node:
    if len(held) < ranks:
        raise SourceError(f"tensor rank {min(set(range(ranks)) - set(held))} lacks it.")
    pieces = [replicated(held[rank]) for rank in range(ranks)]
    if ranks == 1:
        return pieces[0]
    found = namings()[NAMING].any_family.match(_EXTRA.sub(r"decoder.\1", name), native=True)
    if found is None:
        raise SourceError("it is not known how tensor parallelism cuts it.")
    rule, shape = found.value[0], pieces[0].shape
    if rule.tp_dim is None or rule.tp_dim >= len(shape) or _is_whole(name, shape[0], args):
        return replicated([copy for copies in held.values() for copy in copies])
    if len({piece.shape for piece in pieces}) > 1:
        raise SourceError("the ranks' pieces of it do not have one shape.")
    # A rank holds its gate and then its up. Of q, k and v it holds whole groups, which stay.
    count = 1 if rule.groups else len(rule.side(native=False))
    length = shape[rule.tp_dim] // count
    parts = [narrow(p, rule.tp_dim, i * length, length) for i in range(count) for p in pieces]
    return concatenate(parts, rule.tp_dim)


def _is_whole(name: str, rows: int, args: Args) -> bool:
    """Whether this is a latent down projection that Transformer Engine left uncut."""
    latent = (args.kv_lora_rank or 0) + (args.qk_pos_emb_head_dim or 0)
    whole = {"linear_q_down_proj": args.q_lora_rank, "linear_kv_down_proj": latent}
    return whole.get(name.split(".")[-2]) == rows
