"""Interprets the pickle of a `torch.save`, in its zip or its older format. Tensors become nodes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ckptcore.containers.pickle import unpickle
from ckptcore.containers.pickle.records import Global, Record
from ckptcore.errors import SourceError, Unsupported
from ckptcore.tensors.boxes import Box, as_shape, reach
from ckptcore.tensors.checksums import Blob
from ckptcore.tensors.dtypes import BY_NAME, BY_STORAGE, U8, DType
from ckptcore.tensors.stored import Stored

MAX_NESTING = 64
MAX_OBJECTS = 20_000_000

# torchao's subclasses that wrap a plain weight for training, each with the attribute that holds the
# weight. Any other subclass may hold codes or a shard, and stays a `Record`.
PLAIN_WRAPPERS = {
    "WeightWithDynamicFloat8CastTensor": "_tensor",
    "WeightWithDelayedFloat8CastTensor": "_tensor",
    "WeightWithStaticFloat8CastTensor": "_tensor",
    "ScaledGroupedMMTensor": "_data",
    "Float8TrainingWeightWrapperTensor": "_data",
    "MXFP8TrainingWeightWrapperTensor": "_data",
}


@dataclass(frozen=True)
class Storage:
    dtype: DType
    blob: Blob


def loads(pickle: bytes, storage: Callable[[tuple[Any, ...]], Any]) -> Any:
    """Unpickle a saved object. `storage` turns a persistent id into the storage that it names."""
    value = unpickle.loads(pickle, _MAKERS, storage)
    _refuse_sprawl(value, budget=min(MAX_OBJECTS, 100_000 + 64 * len(pickle)))
    return value


def storage_dtype(kind: Global) -> DType:
    if kind.name != "UntypedStorage" and kind.name not in BY_STORAGE:
        raise Unsupported(f"it holds a torch.{kind.name}")
    return BY_STORAGE.get(kind.name, U8)


def dtype_of(name: Global) -> DType:
    if name.name not in BY_NAME:
        raise SourceError(f"the dtype {name} is not supported.")
    return BY_NAME[name.name]


def holds_tensors(value: Any) -> bool:
    pending, seen = [value], set()
    while pending:
        item = pending.pop()
        if isinstance(item, Stored | Storage):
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
    """Refuse a value that expands past `budget`. A tiny pickle can share a list a billion times."""
    level = [value]
    for _ in range(MAX_NESTING):
        budget -= sum(len(_inside(item)) for item in level)
        if budget < 0:
            raise Unsupported("it is past the limit of objects for its size")
        level = [child for item in level for child in _inside(item)]
        if not level:
            return
    raise Unsupported(f"it is nested past the limit of {MAX_NESTING} levels")


def _tensor(storage: Storage, dtype: DType, first: Any, shape: Any, strides: Any) -> Stored:
    stored = Stored(dtype, as_shape(shape), storage.blob, as_shape([first])[0], as_shape(strides))
    stop = stored.first + reach(Box.whole(stored.shape), stored.strides)[1]
    if stored.numel and stop * dtype.size > storage.blob.size:
        raise ValueError("a tensor reaches past the end of its storage")
    return stored


def _refuse_lazy_sign(flags: Any) -> None:
    if flags and any(flags.values()):
        raise Unsupported(
            "a tensor is a conjugated or negated view", "Resolve the view before saving."
        )


def _tensor_v2(storage: Storage, *args: Any) -> Stored:
    _refuse_lazy_sign(args[5] if len(args) > 5 else None)
    return _tensor(storage, storage.dtype, *args[:3])


def _tensor_v3(storage: Storage, *args: Any) -> Stored:
    _refuse_lazy_sign(args[6] if len(args) > 6 else None)
    return _tensor(storage, dtype_of(args[5]), *args[:3])


def _with_attributes(maker: Global, kind: Any, args: tuple[Any, ...], state: Any) -> Any:
    """Rebuild a tensor that has attributes. Only a wrapper such as DTensor keeps the attributes."""
    if maker.name in ("_rebuild_tensor_v2", "_rebuild_tensor_v3"):
        return (_tensor_v2 if maker.name.endswith("2") else _tensor_v3)(*args)
    wrapper = Record(kind if isinstance(kind, Global) else maker, tuple(args), state)
    inner = wrapper.fields.get(PLAIN_WRAPPERS.get(wrapper.kind, ""))
    return inner if isinstance(inner, Stored) else wrapper


_MAKERS: unpickle.Makers = {
    ("torch", "Size"): as_shape,
    ("torch._utils", "_rebuild_tensor"): _tensor_v2,
    ("torch._utils", "_rebuild_tensor_v2"): _tensor_v2,
    ("torch._utils", "_rebuild_tensor_v3"): _tensor_v3,
    ("torch.nn.parameter", "Parameter"): lambda data, *rest: data,  # before torch 1.0
    ("torch._utils", "_rebuild_parameter"): lambda data, *rest: data,
    ("torch._utils", "_rebuild_parameter_with_state"): lambda data, *rest: data,
    ("torch._tensor", "_rebuild_from_type_v2"): _with_attributes,
}
