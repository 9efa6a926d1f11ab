"""Reads pickles of protocols 1 to 5 as data, without importing or calling what a file names.

Python's own unpickler, even with `find_class` restricted, lets a file allocate gigabytes with five
bytes, and keeps every object it has seen, which doubles the memory of large DCP metadata.
"""

import struct
import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ckptcore.containers.pickle.flat_objects import FlatObjects, Skips
from ckptcore.containers.pickle.plain_data import MAKERS, checked_keys, plain_dict
from ckptcore.containers.pickle.records import Fields, Global, Record
from ckptcore.errors import Unsupported
from ckptcore.util.gc_pause import without_gc
from ckptcore.util.sizes import GiB, MiB

MAX_PICKLE = 2 * GiB  # of a torch.save archive

Makers = Mapping[tuple[str, str], Callable[..., Any]]

_BYTE, _I32, _U32, _U64, _F64 = map(struct.Struct, ("B", "<i", "<I", "<Q", ">d"))


def _text(data: bytes) -> str:
    return data.decode("utf-8", "surrogatepass")


def _old_text(data: bytes) -> str:
    """Decode a string of Python 2, which had one type for text and bytes."""
    return data.decode("utf-8", "surrogateescape")


def _long(data: bytes) -> int:
    return int.from_bytes(data, "little", signed=True)


# Opcodes of a length, and then that many bytes.
_COUNTED: dict[int, tuple[struct.Struct, Callable[[bytes], Any]]] = {
    0x8C: (_BYTE, _text),
    0x58: (_U32, _text),
    0x8D: (_U64, _text),
    0x55: (_BYTE, _old_text),
    0x54: (_U32, _old_text),
    0x43: (_BYTE, bytes),
    0x42: (_U32, bytes),
    0x8E: (_U64, bytes),
    0x96: (_U64, bytearray),
    0x8A: (_BYTE, _long),
    0x8B: (_U32, _long),
}
_CONSTANTS = {0x4E: None, 0x88: True, 0x89: False}


def loads(
    data: bytes,
    makers: Makers,
    persistent: Callable[[Any], Any] | None = None,
    compact: Mapping[str, tuple[str, ...]] | None = None,
    is_unwanted: Skips | None = None,
) -> Any:
    """Load the pickled value, with a `Global` or `Record` for whatever is not plain data.

    `makers` stand in for the callables they name. An object of a class in `compact` becomes the
    `Fields` that are named there. A dict of such objects may lack the entries whose key's first
    field `is_unwanted`. Malformed input raises what `errors.parsing` catches.
    """
    machine = _Machine(data, {**MAKERS, **makers}, persistent, compact or {})
    with without_gc():
        return machine.run(is_unwanted)


def _fetched(data: bytes) -> set[int]:
    """Find the memo indices that some opcode may fetch, so that no other object has to be kept.

    Any `j` may be a LONG_BINGET, so this finds a few too many.
    """
    found, octets = set(range(256)), np.frombuffer(data, np.uint8)
    words = np.ndarray((max(len(data) - 3, 0),), "<u4", data, 0, (1,))  # one at every byte
    for start in range(0, len(data) - 4, MiB):
        at = start + np.flatnonzero(octets[start : min(start + MiB, len(data) - 4)] == 0x6A)
        indices = np.sort(words[at + 1])
        found.update(indices[np.diff(indices, prepend=0) > 0].tolist())
    return found


class _Machine:
    def __init__(
        self,
        data: bytes,
        makers: Makers,
        persistent: Callable[[Any], Any] | None,
        compact: Mapping[str, tuple[str, ...]],
    ) -> None:
        self.data, self.makers, self.persistent, self.compact = data, makers, persistent, compact
        self.stack: list[Any] = []
        self.marks: list[int] = []
        self.memo: dict[int, Any] = {}
        self.wanted = _fetched(data)

    def run(self, is_unwanted: Skips | None) -> Any:
        """Run the pickle. The commonest opcodes are handled inline, in the order of frequency."""
        data, stack, marks, memo = self.data, self.stack, self.marks, self.memo
        push, pop, u32 = stack.append, stack.pop, _U32.unpack_from
        wanted, at, memoized = self.wanted, 0, 0
        flat = self.compact and FlatObjects(
            data, memo, wanted, self.compact, self.make, is_unwanted
        )
        while True:
            op = data[at]
            at += 1
            if op == 0x68 or op == 0x6A:  # BINGET, LONG_BINGET
                value = memo[data[at] if op == 0x68 else u32(data, at)[0]]
                start, at = at - 1, at + (1 if op == 0x68 else 4)
                # A class and no arguments: an object may begin.
                if flat and (data[at] == 0x29 or data[at : at + 2] == b"(t"):
                    end, memoized = flat.push_run(stack, start, memoized)
                    if end > start:
                        at = end
                        continue
                push(
                    value.state if type(value) is Record and type(value.state) is Fields else value
                )
            elif op == 0x94:  # MEMOIZE
                if memoized in wanted:
                    memo[memoized] = stack[-1]
                memoized += 1
            elif op == 0x75:  # SETITEMS
                self.set_items(self.since_mark())
            elif op == 0x62:  # BUILD
                self.build(pop())
            elif op == 0x4D:  # BININT2
                push(data[at] | data[at + 1] << 8)
                at += 2
            elif op == 0x4A:  # BININT
                push(_I32.unpack_from(data, at)[0])
                at += 4
            elif op == 0x4B:  # BININT1
                push(data[at])
                at += 1
            elif op == 0x72 or op == 0x71:  # LONG_BINPUT, BINPUT
                index = u32(data, at)[0] if op == 0x72 else data[at]
                if index in wanted:
                    memo[index] = stack[-1]
                at += 4 if op == 0x72 else 1
                memoized += 1
            elif op == 0x28:  # MARK
                marks.append(len(stack))
            elif op == 0x81 or op == 0x52:  # NEWOBJ, REDUCE
                args = pop()
                stack[-1] = self.make(stack[-1], args, called=op == 0x52)
            elif op == 0x2E:  # STOP
                return pop()
            else:
                at = self.with_argument(op, at)

    def with_argument(self, op: int, at: int) -> int:
        """Run an opcode, and return where the next one is."""
        data = self.data
        if op in _COUNTED:
            length, convert = _COUNTED[op]
            start = at + length.size
            stop = start + int(length.unpack_from(data, at)[0])
            if stop > len(data):
                raise ValueError("the pickle is cut short")
            self.stack.append(convert(data[start:stop]))
            return stop
        if op == 0x63:  # GLOBAL
            middle = data.index(b"\n", at)
            end = data.index(b"\n", middle + 1)
            self.stack.append(Global(_text(data[at:middle]), _text(data[middle + 1 : end])))
            return end + 1
        if op in (0x49, 0x4C):  # INT, LONG
            digits = data[at : (end := data.index(b"\n", at))].rstrip(b"L")
            self.stack.append(digits == b"01" if digits in (b"00", b"01") else int(digits))
            return end + 1
        if op == 0x47:  # BINFLOAT
            self.stack.append(_F64.unpack_from(data, at)[0])
            return at + 8
        if op in (0x80, 0x95):  # PROTO, FRAME
            return at + (1 if op == 0x80 else 8)
        self.on_stack(op)
        return at

    def on_stack(self, op: int) -> None:
        stack = self.stack
        match chr(op):
            case _ if op in _CONSTANTS:
                stack.append(_CONSTANTS[op])
            case ")":  # EMPTY_TUPLE
                stack.append(())
            case "]":  # EMPTY_LIST
                stack.append([])
            case "}":  # EMPTY_DICT
                stack.append({})
            case "\x85":  # TUPLE1
                stack[-1] = (stack[-1],)
            case "\x86":  # TUPLE2
                stack[-2:] = [(stack[-2], stack[-1])]
            case "\x8f":  # EMPTY_SET
                stack.append(set())
            case "t":  # TUPLE
                stack.append(tuple(self.since_mark()))
            case "\x87":  # TUPLE3
                stack[-3:] = [(stack[-3], stack[-2], stack[-1])]
            case "\x91":  # FROZENSET
                stack.append(frozenset(checked_keys(self.since_mark())))
            case "a":  # APPEND
                self.append([stack.pop()])
            case "e":  # APPENDS
                self.append(self.since_mark())
            case "s":  # SETITEM
                value, key = stack.pop(), stack.pop()
                self.set_items([key, value])
            case "\x90":  # ADDITEMS
                items = checked_keys(self.since_mark())
                set.update(stack[-1], items)
            case "\x92":  # NEWOBJ_EX
                keywords, args = stack.pop(), stack.pop()
                stack[-1] = Record(
                    stack[-1], tuple(args), called=False, keywords=plain_dict(keywords)
                )
            case "\x93":  # STACK_GLOBAL
                name, module = stack.pop(), stack.pop()
                stack.append(Global(sys.intern(module), sys.intern(name)))
            case "Q" if self.persistent:  # BINPERSID
                stack.append(self.persistent(stack.pop()))
            case "0":  # POP
                stack.pop()
            case "1":  # POP_MARK
                self.since_mark()
            case "p" | "g" | "P" | "V" | "S" | "F" | "d" | "l":
                raise Unsupported("it is pickled with protocol 0, which torch cannot load either")
            case _:
                raise ValueError(f"unexpected pickle opcode {op:#04x}")

    def since_mark(self) -> list[Any]:
        mark = self.marks.pop()
        items = self.stack[mark:]
        del self.stack[mark:]
        return items

    def make(self, maker: Any, args: Any, called: bool = True) -> Any:
        if type(args) is not tuple or not isinstance(maker, Global | Record):
            raise ValueError("the pickle calls what is no class")
        if type(maker) is Global and (ours := self.makers.get((maker.module, maker.name))):
            return ours(*args)
        return Record(maker, args, None, called)

    def build(self, state: Any) -> None:
        target = self.stack[-1]
        if type(target) is not Record:  # only a state dict has state too: its `_metadata`
            return
        target.state = state
        if names := self.compact.get(target.kind):
            target.state = self.stack[-1] = Fields(checked_keys([tuple(map(state.get, names))])[0])

    def append(self, items: list[Any]) -> None:
        target = self.stack[-1]
        if type(target) is Record:
            record, target = target, target.items or []
            record.items = target
        list.extend(target, items)

    def set_items(self, items: list[Any]) -> None:
        target, keys = self.stack[-1], items[::2]
        if type(target) is Record:
            record, target = target, target.entries or {}
            record.entries = target
        if tuple in map(type, keys):
            checked_keys(keys)
        dict.update(target, zip(keys, items[1::2], strict=True))
