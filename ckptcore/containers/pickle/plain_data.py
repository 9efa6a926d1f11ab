"""Safe replacements for the callables that a pickle names to build plain data."""

import struct
from collections import Counter
from collections.abc import Callable
from typing import Any

from ckptcore.containers.pickle.records import DefaultDict, Global, Record
from ckptcore.errors import Unsupported, expect

_MAX_KEY_ITEMS = 256  # hashing a tuple visits all of it, however often its parts are shared


def checked_keys(keys: Any) -> Any:
    """Return `keys`, but refuse a key that would take too long to hash."""
    for key in keys:
        pending, seen = [key], 0
        while pending:
            item, seen = pending.pop(), seen + 1
            if isinstance(item, tuple | frozenset):
                pending.extend(item)
            if seen + len(pending) > _MAX_KEY_ITEMS:
                raise Unsupported("a key is nested too deeply")
    return keys


def plain_dict(pairs: Any = ()) -> dict[Any, Any]:
    listed = list(pairs.items() if isinstance(pairs, dict) else pairs)
    checked_keys(key for key, _ in listed)
    return dict(listed)


def _encoded(text: str, encoding: str) -> bytes:
    if encoding != "latin1":
        raise ValueError("bytes are not in latin1")
    return text.encode("latin1")


def _numpy_scalar(dtype: Record, data: bytes) -> Any:
    """Turn a numpy scalar, such as a learning rate or a loss, into a Python number."""
    code = {"f8": "<d", "f4": "<f", "i8": "<q", "i4": "<i", "b1": "?"}.get(
        expect(dtype.args[0], str)
    )
    if code is None or dtype.state[1] == ">":
        return Record(Global("numpy.core.multiarray", "scalar"), (dtype, data))
    return struct.unpack(code, data)[0]


MAKERS: dict[tuple[str, str], Callable[..., Any]] = {
    ("collections", "OrderedDict"): plain_dict,
    ("collections", "defaultdict"): DefaultDict,
    ("collections", "Counter"): lambda counts=(): Counter(plain_dict(counts)),
    ("_codecs", "encode"): _encoded,
    ("numpy.core.multiarray", "scalar"): _numpy_scalar,
    ("numpy._core.multiarray", "scalar"): _numpy_scalar,
}
for _module in ("builtins", "__builtin__"):
    MAKERS[_module, "set"] = lambda items=(): set(checked_keys(items))
    MAKERS[_module, "frozenset"] = lambda items=(): frozenset(checked_keys(items))
    MAKERS[_module, "bytes"] = lambda: b""
    MAKERS[_module, "complex"] = complex
