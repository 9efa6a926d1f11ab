"""Reloads an export with its format's reader, which must find each tensor in the hashed bytes."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from ckptcore.checkpoint.checkpoint import Checkpoint
from ckptcore.containers.chunks import Chunks
from ckptcore.containers.copies import Copies, Form
from ckptcore.containers.copying import compare_frames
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

_Pieces = list[tuple[str, Piece]]  # of one tensor, each with its file's URL

_CHUNKS_AT_ONCE = 8192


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
    by_name: defaultdict[str, _Pieces] = defaultdict(list)
    for file, record in found["files"].items():
        url = files[file]
        for piece in record["tensors"]:
            by_name[piece.name].append((url, piece))
    reader = Reader(stop=pool.stop)
    if urls.is_local(reloaded.url):
        for tables in _batches_of_tables(reloaded, list(by_name)):
            for name in _confirmed_names(tables, by_name, reader):
                del by_name[name]

    def check(name: str) -> None:
        node, pieces = reloaded.tensors.get(name), by_name[name]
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


def _batches_of_tables(reloaded: Checkpoint, names: list[str]) -> Iterator[dict[str, Chunks]]:
    """Put the tensors of many chunks into batches. Each file is opened once for a whole batch."""
    batch, size = {}, 0
    for name in names:
        if isinstance(node := reloaded.tensors.get(name), Chunks):
            batch[name], size = node, size + len(node.rows)
        if size >= _CHUNKS_AT_ONCE:
            yield batch
            batch, size = {}, 0
    if batch:
        yield batch


def _confirmed_names(
    tables: dict[str, Chunks], pieces: Mapping[str, _Pieces], reader: Reader
) -> list[str]:
    """The tensors whose chunks lie as recorded. Any other tensor is then checked part by part."""
    copies = Copies.joined([node.first_elements(name) for name, node in tables.items()])
    heads, unusual = compare_frames(copies, reader)
    return [
        name
        for name, node in tables.items()
        if name not in unusual and _has_same_chunks(node, heads, pieces[name])
    ]


def _has_same_chunks(node: Chunks, heads: Mapping[Form, int], pieces: _Pieces) -> bool:
    origin = (0,) * len(node.shape)
    recorded = {
        (url, piece.offset, piece.start or origin, piece.shape)
        for url, piece in pieces
        if 0 not in piece.shape
    }
    is_alike = {(piece.dtype, piece.flat) for _, piece in pieces} == {(node.dtype.name, ())}
    return is_alike and node.places(heads) == recorded


def _check_each_part(name: str, node: Node, pieces: _Pieces, reader: Reader) -> None:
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
