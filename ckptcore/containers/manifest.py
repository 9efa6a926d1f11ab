"""`ckptflow.json`: what an export holds, where it came from, and the hashes that prove it."""

import json
from typing import Any, NotRequired, TypedDict, cast

from ckptcore.errors import Unsupported, VerificationError
from ckptcore.storage import read_bytes, store, urls
from ckptcore.tensors.boxes import Box, Region, as_shape
from ckptcore.tensors.dtypes import BY_NAME
from ckptcore.util.sizes import GiB

NAME = "ckptflow.json"
FORMAT_VERSION = 1
_FAULTS = (ValueError, LookupError, TypeError, AttributeError, RecursionError, Unsupported)


class Piece(TypedDict):
    """A tensor, or the part of it that one file holds."""

    name: str
    dtype: str
    shape: list[int]
    offset: int  # of its bytes in the file
    hash: str  # XXH3-128 of the XXH3-128 digests of its 1 MiB blocks
    start: NotRequired[list[int]]  # of this box in the whole tensor, if not the origin
    flat: NotRequired[list[int]]  # the row-major range of the box that is stored, if not all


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


class Manifest(TypedDict):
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
    files: dict[str, FileRecord]


def region_of(piece: Piece) -> Region:
    shape = tuple(piece["shape"])
    flat = (piece["flat"][0], piece["flat"][1]) if "flat" in piece else None
    return Region(Box(tuple(piece.get("start", (0,) * len(shape))), shape), flat)


def dump(manifest: Manifest) -> bytes:
    """Serialize with one line per tensor, which stays readable and small for 100,000 tensors."""
    head = json.dumps({k: v for k, v in manifest.items() if k != "files"}, indent=2)
    files = []
    for name, record in manifest["files"].items():
        opening = json.dumps({name: {**record, "tensors": []}})[1:-3]
        rows = ",".join(f"\n      {json.dumps(piece)}" for piece in record["tensors"])
        files.append(f"\n    {opening}{rows}]}}")
    return f'{head[:-2]},\n  "files": {{{",".join(files)}\n  }}\n}}\n'.encode()


def read(folder: str) -> Manifest | None:
    """Read an export's manifest. Returns None if the folder has none."""
    url = urls.join(folder, NAME)
    data = read_bytes(url, limit=4 * GiB)
    if data is None:
        return None
    try:
        document = json.loads(data)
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
        for piece in record["tensors"]:
            texts += piece["name"], piece["hash"]
            shape = as_shape(region_of(piece).shape)
            if as_shape([piece["offset"]])[0] < end:
                raise ValueError(f"{piece['name']} overlaps the tensor before it")
            end = piece["offset"] + Box.whole(shape).numel * BY_NAME[piece["dtype"]].size
        if end > as_shape([record["size"]])[0]:
            raise ValueError(f"the tensors of {name} reach past its end")
    if not document["files"] or not all(isinstance(text, str) for text in texts):
        raise ValueError("a name or a hash is no text")
