"""Reads `torch.save` archives into recipes, and lays out archives from recipes, without torch."""

from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any

from ckptcore.containers import prezip, torch_objects
from ckptcore.containers.layout import RawBytes, Section, TensorBytes, TensorFrame
from ckptcore.containers.pickle import pickling, unpickle
from ckptcore.containers.pickle.records import Global, Persistent, Record
from ckptcore.containers.torch_objects import Storage
from ckptcore.containers.zipread import Zip
from ckptcore.containers.zipwrite import zip_sections
from ckptcore.errors import SourceError, expect, parsing
from ckptcore.storage import store
from ckptcore.storage.base import Entry, File
from ckptcore.tensors.boxes import Shape, row_major_strides
from ckptcore.tensors.checksums import Blob
from ckptcore.tensors.dtypes import DType
from ckptcore.tensors.node import Fill, Node
from ckptcore.tensors.stored import Stored

_ONE_TENSOR = 256  # bytes: the pickle of one tensor is shorter


def load_file(entry: Entry) -> Any:
    """Load the saved object, with a `Stored` for each tensor."""
    file = store(entry.url).open(entry.url)
    head = file.read(0, min(entry.size, 64))
    if prezip.is_start(head):
        return prezip.load(file, entry.size)
    if head.startswith(b"version https://git-lfs"):
        raise SourceError(
            f"{entry.url} is a Git LFS pointer.", "Fetch the file with `git lfs pull`."
        )
    if not b"PK\x03\x04".startswith(head[:4]):
        raise SourceError(f"{entry.url} is no torch.save archive: it does not begin as a zip.")
    return load(file, 0, entry.size)


def load(file: File, offset: int, size: int) -> Any:
    """Load the object that was saved at `offset` in a file."""
    with parsing(file.url):
        archive = Zip(file, offset, size)
        if "constants.pkl" in archive.members:
            raise SourceError(f"{file.url} is a TorchScript program.", "Save its state_dict().")
        if "byteorder" in archive.members and archive.read("byteorder", 8) != b"little":
            raise SourceError(f"{file.url} was saved big-endian, which is not supported.")
        has_crcs = archive.members["data.pkl"].crc != 0  # see `set_crc32_options`

        def blob(key: str) -> Blob:
            found = archive.blob(f"data/{key}")
            return found if has_crcs else found._replace(crc=None)

        pickle = archive.read("data.pkl", unpickle.MAX_PICKLE)
        if len(pickle) <= _ONE_TENSOR and "data/0" in archive.members:
            first = blob("0")
            if lone := _lone_tensor(pickle, first.size):
                return Stored(lone.dtype, lone.shape, first, lone.first, lone.strides)
        return _unpickle(pickle, cache(blob))


def _unpickle(pickle: bytes, blob: Callable[[str], Blob]) -> Any:
    def storage(key: tuple[Any, ...]) -> Storage:
        return Storage(torch_objects.storage_dtype(key[1]), blob(expect(key[2], str)))

    return torch_objects.loads(pickle, storage)


@lru_cache(1024)
def _lone_tensor(pickle: bytes, size: int) -> Stored | None:
    """Parse a pickle that is one tensor over storage 0. DCP's chunks repeat a few such pickles."""
    value = _unpickle(pickle, lambda key: Blob(key, 0, size if key == "0" else 2**62))
    return value if type(value) is Stored and value.blob.url == "0" else None


def state_dict(saved: Any, url: str) -> dict[str, Node]:
    """Return `saved` if it maps names to plain tensors, and raise otherwise."""
    with parsing(url):
        for name, tensor in saved.items():
            if not isinstance(name, str) or not isinstance(tensor, Stored):
                raise SourceError(f"{name} in {url} is no plain tensor, so it cannot be exported.")
        return dict(saved)


def torch_size(shape: Shape) -> Record:
    return Record(Global("torch", "Size"), (shape,))


def save(value: Any) -> list[Section]:
    """Lay out the archive of `torch.save(value)`. In `value`, each tensor is a `TensorBytes`."""
    tensors: list[TensorBytes] = []

    def as_tensor(item: Any) -> Record | None:
        if isinstance(item, Stored):  # inside a value that is only passed on
            item = TensorBytes("a value's tensor", item, None)
        if not isinstance(item, TensorBytes):
            return None
        tensors.append(item)
        return _rebuild_call(item, key=str(len(tensors) - 1))

    try:
        pickle = pickling.dumps(value, as_tensor)
    except RecursionError:
        raise SourceError("it is nested too deeply to be written.") from None
    members: list[tuple[str, bytes | TensorBytes]] = [
        ("data.pkl", pickle),
        ("byteorder", b"little"),
    ]
    members += [(f"data/{key}", tensor) for key, tensor in enumerate(tensors)]
    members.append(("version", b"3\n"))
    return zip_sections([(f"archive/{name}", content) for name, content in members])


@lru_cache(maxsize=1024)
def frame(dtype: DType, shape: Shape) -> TensorFrame:
    """The bytes before and after the elements in the archive of a lone tensor."""
    stand_in = TensorBytes.whole("", Fill(dtype, shape))
    sections = save(stand_in)
    place = sections.index(stand_in)
    raw = [section for section in sections if isinstance(section, RawBytes)]
    head, tail = RawBytes.joined(raw[:place]), RawBytes.joined(raw[place:])
    return TensorFrame(dtype.name, shape, stand_in.nbytes, head.data, tail)


def _rebuild_call(tensor: TensorBytes, key: str) -> Record:
    node, hooks = tensor.node, Record(Global("collections", "OrderedDict"))
    view = (0, node.shape, row_major_strides(node.shape), False, hooks)
    if node.dtype.storage:
        typed = Persistent(("storage", Global("torch", node.dtype.storage), key, "cpu", node.numel))
        return Record(Global("torch._utils", "_rebuild_tensor_v2"), (typed, *view))
    raw = Persistent(
        ("storage", Global("torch.storage", "UntypedStorage"), key, "cpu", node.nbytes)
    )
    dtype = Global("torch", node.dtype.name)
    return Record(Global("torch._utils", "_rebuild_tensor_v3"), (raw, *view, dtype))
