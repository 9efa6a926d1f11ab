"""`ckptflow.json`: what an export holds, where it came from, and the hashes that prove it."""

import json
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from math import prod
from sys import intern
from typing import Any, NamedTuple, NotRequired, TypedDict, cast

from ckptcore.errors import Unsupported, VerificationError
from ckptcore.storage import read_bytes, store, urls
from ckptcore.tensors.boxes import Box, Region, Shape, as_shape
from ckptcore.tensors.dtypes import BY_NAME
from ckptcore.util.gc_pause import without_gc
from ckptcore.util.sizes import GiB, MiB

NAME = "ckptflow.json"
CARD = "README.md"
FORMAT_VERSION = 1
# Tensors are hashed in blocks of this size, so that a hash does not depend on who wrote what.
BLOCK = MiB
_as_json = lru_cache(2**12)(json.dumps)
_FAULTS = (ValueError, LookupError, TypeError, AttributeError, RecursionError, Unsupported)


class Piece(NamedTuple):
    """A tensor, or the part of it that one file holds."""

    name: str
    dtype: str
    shape: Shape
    offset: int  # of its bytes in the file
    hash: str  # XXH3-128 of the XXH3-128 digests of its blocks
    start: Shape = ()  # of this box in the whole tensor, if not the origin
    flat: Shape = ()  # the row-major range of the box that is stored, if not all

    @property
    def region(self) -> Region:
        box = Box(self.start or (0,) * len(self.shape), self.shape)
        return Region(box, (self.flat[0], self.flat[1]) if self.flat else None)

    @property
    def nbytes(self) -> int:
        return _size_of(self.dtype, self.shape, self.flat)


@lru_cache(1024)
def _size_of(dtype: str, shape: Shape, flat: Shape) -> int:
    return prod(as_shape((flat[1] - flat[0],) if flat else shape)) * BY_NAME[dtype].size


class FileRecord(TypedDict):
    size: int
    crc32: str  # of the whole file, so also of what lies between the tensors
    tensors: list[Piece]


class ModelRecord(TypedDict):
    names: str
    checked: str  # what the names and shapes were held against
    loads: bool | None
    warnings: list[str]
    adapters: NotRequired[list[str]]  # a digest of each adapter that is merged into the weights


class Description(TypedDict):
    """All of a manifest but its files."""

    format_version: int
    ckptflow_version: str
    fingerprint: str  # of the job and of the files that it read
    source: dict[str, Any]
    job: dict[str, Any]
    model: NotRequired[ModelRecord]  # since 0.2.0
    gate: NotRequired[str]  # a hash of the command that passed it
    metrics: NotRequired[dict[str, float]]  # of running the model, and what that command printed
    text: NotRequired[str]  # a hash of the text and the window on which the model was run
    reference: NotRequired[dict[str, Any]]  # the comparison with the trainer's recorded output
    commits: NotRequired[dict[str, str]]  # of the Hub's models that were read, by REPO@REVISION
    is_public: NotRequired[bool]  # whether paths are left out, and the export may have a card
    card: NotRequired[str]  # a hash of the card, if ckptflow wrote that


class Manifest(Description):
    files: dict[str, FileRecord]


def without_card(found: Manifest) -> Manifest:
    """The manifest without its card, which people may edit. Checks and repeats ignore the card."""
    files = {name: record for name, record in found["files"].items() if name != CARD}
    return found | {"files": files} if found.get("is_public") else found


def dump(manifest: Manifest) -> list[bytes]:
    return dump_with(manifest, {name: dump_record(r) for name, r in manifest["files"].items()})


def dump_with(description: Description, records: Mapping[str, str]) -> list[bytes]:
    """Serialize a manifest in parts. `records` has each file's text from `dump_record`."""
    opening = json.dumps({k: v for k, v in description.items() if k != "files"}, indent=2)
    parts = [f'{opening[:-2]},\n  "files": {{'.encode()]
    for number, (name, text) in enumerate(records.items()):
        parts.append(f"{',' if number else ''}\n    {json.dumps(name)}: {text}".encode())
    return [*parts, b"\n  }\n}\n"]


def dump_record(record: FileRecord) -> str:
    """JSON with one line per tensor, which stays readable for 100,000 tensors."""
    rows = [
        f'\n      {{"name": {_as_json(name)}, "dtype": "{dtype}", "shape": {_as_json(shape)}, '
        f'"offset": {offset}, "hash": "{hashed}"{_field("start", start)}{_field("flat", flat)}}}'
        for name, dtype, shape, offset, hashed, start, flat in record["tensors"]
    ]
    return f"{json.dumps({**record, 'tensors': []})[:-2]}{','.join(rows)}]}}"


@lru_cache(2**12)
def _field(key: str, numbers: Shape) -> str:
    return f', "{key}": {list(numbers)}' if numbers else ""


def load_record(text: str) -> FileRecord:
    return cast(FileRecord, json.loads(text, object_hook=_with_pieces))


@lru_cache(2**16)
def _shared(*numbers: int) -> Shape:
    """Equal shapes share their memory."""
    return as_shape(numbers)


def _with_pieces(fields: dict[str, Any]) -> dict[str, Any]:
    """Convert each file's record as soon as it is parsed, since dicts take thrice the memory."""
    if "crc32" in fields and type(fields.get("tensors")) is list:
        fields["tensors"] = [
            Piece(
                intern(row["name"]),
                intern(row["dtype"]),
                _shared(*row["shape"]),
                row["offset"],
                row["hash"],
                _shared(*row["start"]) if "start" in row else (),
                tuple(row["flat"]) if "flat" in row else (),
            )
            for row in fields["tensors"]
        ]
    return fields


def read(folder: str) -> Manifest | None:
    """Read an export's manifest. Returns None if the folder has none."""
    url = urls.join(folder, NAME)
    data = read_bytes(url, limit=4 * GiB)
    if data is None:
        return None
    try:
        text, data = data.decode("utf-8-sig"), None  # a large manifest is held only once
        with without_gc():
            document = json.loads(text, object_hook=_with_pieces)
        if document["format_version"] != FORMAT_VERSION:
            raise VerificationError(
                f"{url} has format version {document['format_version']}, and this ckptflow reads "
                f"{FORMAT_VERSION}.",
                "Upgrade ckptflow.",
            )
        _check(document)
    except _FAULTS as error:
        raise VerificationError(f"{url} is damaged ({type(error).__name__}: {error}).") from error
    return cast(Manifest, document)


def read_if_whole(folder: str) -> Manifest | None:
    with suppress(VerificationError):
        return read(folder)
    return None


def require(folder: str) -> Manifest:
    if (found := read(folder)) is None:
        if not store(folder).stat(folder):
            raise VerificationError(f"{folder} does not exist.")
        raise VerificationError(f"{folder} has no {NAME}, so it is not a finished export.")
    return found


def _check(document: dict[str, Any]) -> None:
    texts = [document["fingerprint"], document["source"]["url"], document["source"]["format"]]
    texts += [document["job"][key] for key in ("source", "to", "select", "verify")]
    if "model" in document:
        model = document["model"]
        texts += model["names"], model["checked"], *model["warnings"]
        if model["loads"] not in (True, False, None):
            raise ValueError("`loads` is neither true, false nor null")
    if "reference" in document:
        texts += document["reference"]["status"], document["reference"]["detail"]
    if not all(type(value) in (int, float) for value in document.get("metrics", {}).values()):
        raise ValueError("a metric is no number")
    for name, record in document["files"].items():
        if not urls.stays_inside(name):
            raise ValueError(f"the file {name!r} is outside the export")
        texts.append(record["crc32"])
        end = 0
        for tensor, dtype, shape, offset, hashed, start, flat in record["tensors"]:
            if not (type(offset) is int and offset >= end and type(hashed) is str):
                raise ValueError(f"{tensor} overlaps the tensor before it, or has no hash")
            if start and len(start) != len(shape):
                raise ValueError(f"the start of {tensor} does not have the dims of its shape")
            end = offset + _size_of(dtype, shape, flat)
        if end > as_shape([record["size"]])[0]:
            raise ValueError(f"the tensors of {name} reach past its end")
    if not document["files"] or not all(isinstance(text, str) for text in texts):
        raise ValueError("a name or a hash is no text")
