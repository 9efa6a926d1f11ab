"""Writes plain data and records as a pickle, in the opcodes that `weights_only=True` accepts."""

import struct
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from ckptcore.containers.pickle.records import DefaultDict, Global, Persistent, Record
from ckptcore.errors import SourceError

_BUILTINS = "__builtin__"  # protocol 2's name for them


class Names(dict[str | Global | int, bytes]):
    """The pickle's memo. A look-up gives the opcodes that push a name, to be written in that order.

    The ids of shared objects are kept here too.
    """

    def __missing__(self, name: str | Global) -> bytes:
        if not isinstance(name, Global):
            data = name.encode("utf-8", "surrogatepass")
            return b"X" + struct.pack("<I", len(data)) + data + self.memoize(name)
        if "\n" in str(name):
            raise SourceError("it names a class with a line break, which cannot be written.")
        data = f"c{name.module}\n{name.name}\n".encode("utf-8", "surrogatepass")
        return data + self.memoize(name)

    def memoize(self, key: str | Global | int) -> bytes:
        index = struct.pack("<I", len(self))
        self[key] = b"h" + index[:1] if len(self) < 256 else b"j" + index
        return b"r" + index


@dataclass(frozen=True, slots=True)
class Opcodes:
    """A value that pickles itself."""

    generate: Callable[[Names], Iterable[bytes]]


def integer(value: int) -> bytes:
    if 0 <= value < 256:
        return bytes((0x4B, value))
    if -(2**31) <= value < 2**31:
        return b"J" + struct.pack("<i", value)
    data = value.to_bytes(value.bit_length() // 8 + 1, "little", signed=True)
    size = len(data)
    return (bytes((0x8A, size)) if size < 256 else b"\x8b" + struct.pack("<I", size)) + data


def dumps(
    value: Any, substitute: Callable[[Any], Any] | None = None, is_tree: bool = False
) -> bytes:
    """Pickle `value`. `substitute` turns an object of an unknown type into a writable object.

    `is_tree` spares the search for objects that are referred to twice.
    """
    writer = _Writer(substitute, set() if is_tree else _shared(value))
    writer.write(value)
    return b"".join((b"\x80\x02", writer.out, b"."))


def _shared(value: Any) -> set[int]:
    """Find the ids of the objects that are referred to twice, such as OmegaConf's parent nodes."""
    pending, seen, shared = [value], set(), set()
    while pending:
        if isinstance(item := pending.pop(), tuple) and id(item) not in seen:
            seen.add(id(item))
            pending += item
        elif isinstance(item, Record | dict | list) and id(item) in seen:
            shared.add(id(item))
        elif isinstance(item, Record | dict | list):
            seen.add(id(item))
            pending += item.contents if isinstance(item, Record) else _values(item)
    return shared


def _values(holder: dict[Any, Any] | list[Any]) -> Iterable[Any]:
    return holder.values() if isinstance(holder, dict) else holder


class _Writer:
    def __init__(self, substitute: Callable[[Any], Any] | None, shared: set[int]) -> None:
        self.out, self.substitute = bytearray(), substitute
        self.memo = Names()
        self.shared = shared
        self.in_object = False

    def write(self, value: Any) -> None:
        match value:
            case _ if id(value) in self.shared and id(value) in self.memo:
                self.out += self.memo[id(value)]
            case None | bool():
                self.out += {None: b"N", True: b"\x88", False: b"\x89"}[value]
            case int():
                self.out += integer(value)
            case str() | Global():
                self.out += self.memo[value]
            case Opcodes():
                for part in value.generate(self.memo):
                    self.out += part
            case tuple():
                self.marked(value, b"t")
            case Record():
                self.record(value, value)
            case Counter():
                self.record(Record(Global("collections", "Counter"), (dict(value),)))
            case DefaultDict() if self.in_object:  # the object's code may rely on the default
                maker = Global("collections", "defaultdict")
                self.record(Record(maker, (value.factory,), entries=value), value)
            case dict():
                self.out += b"}"
                self.note(value)
                self.marked((half for pair in value.items() for half in pair), b"u")
            case list():
                self.out += b"]"
                self.note(value)
                self.marked(value, b"e")
            case float():
                self.out += b"G" + struct.pack(">d", value)
            case Persistent():
                self.write(value.key)
                self.out += b"Q"
            case _:
                self.write(self.as_record(value))

    def as_record(self, value: Any) -> Any:
        match value:
            case bytes():
                return Record(Global("_codecs", "encode"), (value.decode("latin1"), "latin1"))
            case bytearray():
                return Record(Global(_BUILTINS, "bytearray"), (bytes(value),))
            case set() | frozenset():  # sorted, since their order changes from run to run
                return Record(Global(_BUILTINS, type(value).__name__), (sorted(value, key=repr),))
            case complex():
                return Record(Global(_BUILTINS, "complex"), (value.real, value.imag))
        if self.substitute is None or (other := self.substitute(value)) is None:
            raise SourceError(f"it holds a {type(value).__name__}, which cannot be written here.")
        return other

    def note(self, value: Any) -> None:
        """Memoize a shared object that has just been made, before its contents are written."""
        if id(value) in self.shared and id(value) not in self.memo:
            self.out += self.memo.memoize(id(value))

    def marked(self, items: Iterable[Any], closing: bytes) -> None:
        self.out += b"("
        for item in items:
            self.write(item)
        self.out += closing

    def record(self, record: Record, original: Any = None) -> None:
        outer, self.in_object = self.in_object, True
        self.write(record.maker)
        self.write(record.args)
        if record.keywords is not None:
            self.write(record.keywords)
        self.out += b"\x92" if record.keywords is not None else b"R" if record.called else b"\x81"
        self.note(original)
        if record.items:
            self.marked(record.items, b"e")
        if record.entries:
            self.marked((half for pair in record.entries.items() for half in pair), b"u")
        if record.state is not None:
            self.write(record.state)
            self.out += b"b"
        self.in_object = outer
