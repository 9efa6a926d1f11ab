"""Reloads an export with its format's reader, which must find each tensor in the hashed bytes."""

from ckptcore.checkpoint.checkpoint import Checkpoint
from ckptcore.containers.chunks import Chunks
from ckptcore.containers.manifest import Manifest, Piece
from ckptcore.engine.pool import WorkerPool
from ckptcore.errors import VerificationError, some
from ckptcore.formats import detection
from ckptcore.formats.hf.index import is_loader_file
from ckptcore.formats.registry import sources
from ckptcore.job.formats import TARGETS
from ckptcore.storage import hub_urls, urls
from ckptcore.storage.folder import Folder
from ckptcore.tensors.assembly import parts
from ckptcore.tensors.boxes import Region, Shape, range_boxes
from ckptcore.tensors.node import Node
from ckptcore.tensors.reader import Reader


def check_reloaded(
    folder: Folder, found: Manifest, files: dict[str, str], pool: WorkerPool
) -> None:
    """Check that the format's reader finds each tensor in exactly the bytes that were hashed."""
    # A repository keeps its user's other files.
    is_weights = is_loader_file if hub_urls.parse(folder.url) else detection.is_weight_file
    if stray := [name for name in folder.names if is_weights(name) and name not in found["files"]]:
        raise VerificationError(f"{folder.url} has weight files of another save: {some(stray)}.")
    holders = {
        name.rpartition("/")[0] for name, record in found["files"].items() if record["tensors"]
    }
    inner = [folder.at(urls.join(folder.url, name)) if name else folder for name in sorted(holders)]
    source = sources().get(to := found["job"]["to"])
    if source and source.latest and (latest := source.latest(folder)):
        inner = [latest]
    first, *others = (_reload(part, to) for part in inner or [folder])
    for other in others:
        first.tensors |= other.tensors
    _check_places(first, found, files, pool)


def _reload(folder: Folder, to: str) -> Checkpoint:
    target = next((target for name, target in TARGETS.items() if name == to), None)
    source = detection.detect(folder)
    if source is None or source.name != ((target and target.read_as) or to):
        raise VerificationError(f"{folder.url} is not in the format {to}.")
    return detection.describe(source, folder)


def _check_places(
    reloaded: Checkpoint, found: Manifest, files: dict[str, str], pool: WorkerPool
) -> None:
    by_name: dict[str, list[tuple[str, Piece]]] = {}
    for file, record in found["files"].items():
        url = files[file]
        for piece in record["tensors"]:
            by_name.setdefault(piece.name, []).append((url, piece))
    reader = Reader(stop=pool.stop)

    def check(name: str) -> None:
        node, pieces = reloaded.tensors.get(name), by_name[name]
        if isinstance(node, Chunks) and _has_same_chunks(node, pieces, reader):
            return
        stops = (piece.region.box.stop for _, piece in pieces)
        shape = tuple(map(max, zip(*stops, strict=False)))
        if node is None or (node.dtype.name, node.shape) != (pieces[-1][1].dtype, shape):
            raise VerificationError(f"Tensor {name} is lost or changed when {reloaded.url} loads.")
        _check_each_part(name, node, pieces, reader)

    if pool.remote:
        pool.each_waiting(check, by_name)
    else:  # nothing waits, so threads would only fight over the interpreter
        for name in by_name:
            check(name)


def _has_same_chunks(node: Chunks, pieces: list[tuple[str, Piece]], reader: Reader) -> bool:
    """The quick way for many chunks. If it says no, the parts are checked one by one."""
    origin, dtype = (0,) * len(node.shape), node.dtype.name
    recorded = {
        (url, piece.offset, piece.start or origin, piece.shape)
        for url, piece in pieces
        if 0 not in piece.shape
    }
    is_alike = all(piece.dtype == dtype and not piece.flat for _, piece in pieces)
    return is_alike and node.locate(reader) == recorded


def _check_each_part(
    name: str, node: Node, pieces: list[tuple[str, Piece]], reader: Reader
) -> None:
    places = {(url, piece.offset, *_position(piece.region)) for url, piece in pieces}
    for region, leaf in parts(node):
        stored = leaf.locate(reader)
        dense = stored is not None and stored.is_dense(stored.shape)
        if not (stored and dense and (*stored.extent[:2], *_position(region)) in places):
            raise VerificationError(f"Tensor {name} loads from the wrong bytes of {leaf.file}.")


def _position(region: Region) -> tuple[Shape, ...]:
    """Where a region begins and ends, whether it is given as a box or as a flat range."""
    box, flat = region
    if not (flat and box.numel):
        return box.start, box.stop
    boxes = list(range_boxes(box.shape, *flat))
    return (boxes[0].moved(box.start).start, boxes[-1].moved(box.start).stop) if boxes else ()
