"""`torch.save` archives, read into recipes and laid out from them, without torch."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

from ckptcore.containers.layout import Section, TensorBytes
from ckptcore.containers.pickle import pickling, unpickle
from ckptcore.containers.pickle.records import Global, Persistent, Record
from ckptcore.containers.zipread import Zip
from ckptcore.containers.zipwrite import zip_sections
from ckptcore.errors import SourceError, expect, parsing
from ckptcore.storage import store
from ckptcore.storage.base import Entry, File
from ckptcore.tensors.boxes import Box, Shape, as_shape, reach, row_major_strides
from ckptcore.tensors.checksums import Blob
from ckptcore.tensors.dtypes import BY_NAME, BY_STORAGE, U8, DType
from ckptcore.tensors.node import Node
from ckptcore.tensors.stored import Stored

MAX_NESTING = 64
MAX_OBJECTS = 20_000_000
_ONE_TENSOR = 256  # bytes: the pickle of one tensor is shorter
_LEGACY_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")


@dataclass(frozen=True)
class _Storage:
    dtype: DType
    blob: Blob


def load_file(entry: Entry) -> Any:
    """The saved object, with a `Stored` for each tensor."""
    file = store(entry.url).open(entry.url)
    head = file.read(0, min(entry.size, 32))
    if _LEGACY_MAGIC in head:
        raise SourceError(
            f"{entry.url} is in the legacy, pre-zip format of torch.save (torch 1.5 and older). "
            "Load it with torch.load and save it again."
        )
    if head.startswith(b"version https://git-lfs"):
        raise SourceError(f"{entry.url} is a Git LFS pointer. Fetch the file with `git lfs pull`.")
    if not b"PK\x03\x04".startswith(head[:4]):
        raise SourceError(f"{entry.url} is no torch.save archive: it does not begin as a zip.")
    return load(file, 0, entry.size)


def load(file: File, offset: int, size: int) -> Any:
    """The object that was saved at `offset` in a file."""
    with parsing(file.url):
        archive = Zip(file, offset, size)
        if "constants.pkl" in archive.members:
            raise SourceError(f"{file.url} is a TorchScript program. Save its state_dict().")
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
        value = _unpickle(pickle, cache(blob))
        _refuse_sprawl(value, budget=min(MAX_OBJECTS, 100_000 + 64 * len(pickle)))
        return value


def _unpickle(pickle: bytes, blob: Callable[[str], Blob]) -> Any:
    def storage(key: tuple[Any, ...]) -> _Storage:
        name = key[1].name
        if name != "UntypedStorage" and name not in BY_STORAGE:
            raise ValueError(f"it holds a torch.{name}, which is not supported")
        return _Storage(BY_STORAGE.get(name, U8), blob(expect(key[2], str)))

    return unpickle.loads(pickle, _MAKERS, storage)


@lru_cache(1024)
def _lone_tensor(pickle: bytes, size: int) -> Stored | None:
    """The view, if the pickle is one tensor over storage 0. A million chunks repeat a few."""
    value = _unpickle(pickle, lambda key: Blob(key, 0, size if key == "0" else 2**62))
    return value if type(value) is Stored and value.blob.url == "0" else None


def state_dict(saved: Any, url: str) -> dict[str, Node]:
    """`saved`, which must map names to plain tensors."""
    with parsing(url):
        for name, tensor in saved.items():
            if not isinstance(name, str) or not isinstance(tensor, Stored):
                raise SourceError(f"{name} in {url} is no plain tensor, so it cannot be exported.")
        return dict(saved)


def dtype_of(name: Global) -> DType:
    if name.name not in BY_NAME:
        raise SourceError(f"the dtype {name} is not supported.")
    return BY_NAME[name.name]


def holds_tensors(value: Any) -> bool:
    pending, seen = [value], set()
    while pending:
        item = pending.pop()
        if isinstance(item, Stored | _Storage):
            return True
        if id(item) not in seen:
            seen.add(id(item))
            pending.extend(item.contents if isinstance(item, Record) else _inside(item))
    return False


def _inside(value: Any) -> Any:
    if isinstance(value, dict):
        return value.values()
    return value if isinstance(value, list | tuple) else ()


def _refuse_sprawl(value: Any, budget: int) -> None:
    """A few bytes of pickle can share one list a billion times, or put it inside itself."""
    level = [value]
    for _ in range(MAX_NESTING):
        budget -= sum(len(_inside(item)) for item in level)
        if budget < 0:
            raise ValueError("it holds more objects than its size allows")
        level = [child for item in level for child in _inside(item)]
        if not level:
            return
    raise ValueError(f"it is nested past the limit of {MAX_NESTING} levels")


def _tensor(storage: _Storage, dtype: DType, first: Any, shape: Any, strides: Any) -> Stored:
    stored = Stored(dtype, as_shape(shape), storage.blob, as_shape([first])[0], as_shape(strides))
    stop = stored.first + reach(Box.whole(stored.shape), stored.strides)[1]
    if stored.numel and stop * dtype.size > storage.blob.size:
        raise ValueError("a tensor reaches past the end of its storage")
    return stored


def _refuse_lazy_sign(flags: Any) -> None:
    if flags and any(flags.values()):
        raise ValueError("a tensor is a conjugated or negated view; resolve it before saving")


def _tensor_v2(storage: _Storage, *args: Any) -> Stored:
    _refuse_lazy_sign(args[5] if len(args) > 5 else None)
    return _tensor(storage, storage.dtype, *args[:3])


def _tensor_v3(storage: _Storage, *args: Any) -> Stored:
    _refuse_lazy_sign(args[6] if len(args) > 6 else None)
    return _tensor(storage, dtype_of(args[5]), *args[:3])


def _with_attributes(maker: Global, kind: Any, args: tuple[Any, ...], state: Any) -> Any:
    """A plain tensor loses its attributes. A wrapper such as DTensor is nothing but those."""
    if maker.name in ("_rebuild_tensor_v2", "_rebuild_tensor_v3"):
        return (_tensor_v2 if maker.name.endswith("2") else _tensor_v3)(*args)
    return Record(kind if isinstance(kind, Global) else maker, tuple(args), state)


_MAKERS: unpickle.Makers = {
    ("torch", "Size"): as_shape,
    ("torch._utils", "_rebuild_tensor"): _tensor_v2,
    ("torch._utils", "_rebuild_tensor_v2"): _tensor_v2,
    ("torch._utils", "_rebuild_tensor_v3"): _tensor_v3,
    ("torch._utils", "_rebuild_parameter"): lambda data, *rest: data,
    ("torch._utils", "_rebuild_parameter_with_state"): lambda data, *rest: data,
    ("torch._tensor", "_rebuild_from_type_v2"): _with_attributes,
}


def torch_size(shape: Shape) -> Record:
    return Record(Global("torch", "Size"), (shape,))


def save(value: Any) -> list[Section]:
    """The archive that `torch.save(value)` would write, with a `TensorBytes` for each tensor."""
    tensors: list[TensorBytes] = []

    def as_tensor(item: Any) -> Record | None:
        if isinstance(item, Stored):  # inside a value that we only pass on
            item = TensorBytes("a value's tensor", item, None)
        if not isinstance(item, TensorBytes):
            return None
        tensors.append(item)
        return _rebuild_call(item, key=str(len(tensors) - 1))

    try:
        pickle = pickling.dumps(value, as_tensor)
    except RecursionError:
        raise SourceError("it holds an object that refers to itself.") from None
    members: list[tuple[str, bytes | TensorBytes]] = [
        ("data.pkl", pickle),
        ("byteorder", b"little"),
    ]
    members += [(f"data/{key}", tensor) for key, tensor in enumerate(tensors)]
    members.append(("version", b"3\n"))
    return zip_sections([(f"archive/{name}", content) for name, content in members])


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
