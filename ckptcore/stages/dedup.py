"""The dedup stage: prove that replicas, tied weights and masters match, as the plan assumes."""

import json
import logging
from dataclasses import fields
from typing import NamedTuple

from ckptcore.containers.layout import TensorBytes
from ckptcore.engine.pool import WorkerPool
from ckptcore.engine.stream import settle, stream
from ckptcore.errors import SourceError, concerning, some
from ckptcore.storage import read_lines
from ckptcore.tensors.node import Node
from ckptcore.tensors.reader import Reader
from ckptcore.tensors.stored import Leaf, Leaves, Stored, files_of, leaves
from ckptcore.util.sizes import format_size
from ckptcore.workspace.plan_codec import load_node
from ckptcore.workspace.plan_store import Frozen, Workspace
from ckptcore.workspace.run import pool_for

log = logging.getLogger(__name__)


class Savings(Frozen):
    """Bytes that are not written twice."""

    replica_bytes: int = 0
    tied_bytes: int = 0


class _Group(NamedTuple):
    kind: str
    name: str
    nodes: list[Node]


def dedup(workspace: Workspace) -> Savings:
    saved = {"replica": 0, "tie": 0}
    with pool_for(workspace) as pool:
        trusting = workspace.plan().job.replicas == "first"
        groups = []
        for kind, name, nodes in map(json.loads, read_lines(workspace.duplicates)):
            group = _Group(kind, name, [load_node(node) for node in nodes])
            if kind != "master":
                size = sum(node.nbytes for node in group.nodes[1:])
                saved["replica" if kind == "replica" else "tie"] += size
            if kind != "replica" or not trusting:
                groups.append(group)
        _compare_bytes(_find_unproven(groups, pool), pool)
    if saved["replica"]:
        how = "taken from the first rank, unchecked" if trusting else "compared, and are read once"
        log.info(f"Replicas of {format_size(saved['replica'])} were {how}")
    if saved["tie"]:
        log.info(f"Tied weights of {format_size(saved['tie'])} were compared, and are written once")
    return Savings(replica_bytes=saved["replica"], tied_bytes=saved["tie"])


def _find_unproven(groups: list[_Group], pool: WorkerPool) -> list[_Group]:
    """Keep the groups whose stored CRCs do not prove their nodes equal."""
    reader = Reader(stop=pool.stop)
    groups = [group for group in groups if len(set(group.nodes)) > 1]
    owners = {leaf: g.name for g in groups for node in g.nodes for leaf in leaves(node)}
    located: dict[Leaf, Stored | None] = {}

    def locate(leaf: Leaf) -> None:
        with concerning(f"Tensor {owners[leaf]}"):
            located[leaf] = leaf.locate(reader)

    pool.each_waiting(locate, owners)
    return [g for g in groups if len({_signature(node, located) for node in g.nodes}) > 1]


def _signature(item: object, located: dict[Leaf, Stored | None]) -> object:
    """Describe a recipe so that equal contents compare equal: a blob's CRC replaces its address."""
    if isinstance(item, Leaf):
        stored = located[item]
        if stored is None or stored.blob.crc is None:
            return item
        return stored.dtype, stored.shape, stored.first, stored.strides, stored.blob[2:]
    if isinstance(item, Leaves):
        return _signature(item.as_nodes(), located)
    if isinstance(item, Node):
        return type(item), *(_signature(getattr(item, f.name), located) for f in fields(item))
    return tuple(_signature(each, located) for each in item) if isinstance(item, tuple) else item


def _compare_bytes(groups: list[_Group], pool: WorkerPool) -> None:
    streamed = stream((TensorBytes.whole(g.name, node) for g in groups for node in g.nodes), pool)
    settle(streamed.unsettled, pool)  # first, so that damage is not reported as a difference
    pieces = iter(streamed.record["tensors"])
    for kind, name, nodes in groups:
        found = [
            (piece.dtype, piece.shape, piece.hash) for _, piece in zip(nodes, pieces, strict=False)
        ]
        for node, content in zip(nodes, found, strict=True):
            if content != found[0]:
                raise _difference(kind, name, some(files_of(nodes[0]), 2), some(files_of(node), 2))


def _difference(kind: str, name: str, first: str, other: str) -> SourceError:
    if kind == "tie":
        return SourceError(
            f"config.json ties {name}, but they differ ({other}; {first}).",
            "If they were trained apart, pass --set tie_word_embeddings=false.",
        )
    if kind == "master":
        return SourceError(
            f"The master of {name} does not round to that weight ({other}; {first}), "
            "so the optimizer's state cannot be proved to be this model's.",
            "Export the model alone with --select model.",
        )
    if kind == "shared":
        return SourceError(
            f"The model's class always ties {name}, but they differ ({other}; {first}), so it "
            "cannot hold these weights."
        )
    return SourceError(
        f"Tensor {name}: its replicas differ, in {first} and in {other}. The ranks were out of "
        "step, a file is damaged, or these are shards that the format does not mark as such."
    )
