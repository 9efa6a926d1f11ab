"""The unpickler's short cut through runs of small objects, which are nearly all of DCP's metadata.

One regular expression takes an object's twenty opcodes at once. The result is exactly what running
the opcodes would give. Any object that does not surely match is left to the unpickler.
"""

import re
from bisect import bisect_left
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache
from operator import itemgetter
from typing import Any

from ckptcore.containers.pickle.plain_data import checked_keys
from ckptcore.containers.pickle.records import Fields, Global, Record

# `(?:x|)` is quicker than `(?:x)?`, which the engine treats as a loop.
_GET = rb"(?:h.|j....)"
_NUMBER = rb"(?:K.|M..|J....|\x8a\x05.....)"
_TUPLE = rb"(?:%b(?:\x85|%b(?:\x86|%b\x87))|\(%b{4,16}t)\x94" % ((_NUMBER,) * 4)
_CALL = rb"%b\x85\x94R\x94" % _TUPLE  # of a class with one tuple, as for torch.Size
_VALUE = rb"%b(?:%b|)|%b|N|\x8c.[^\x94]{0,255}+\x94" % (_GET, _CALL, _NUMBER)
_FIELD = rb"(%b)(%b)" % (_GET, _VALUE)
_OBJECT = rb"(%b)\)\x81\x94}\x94\(%b%b(?:%b|)ub" % (_GET, _FIELD, _FIELD, _FIELD)
# A dict's entry: an object of a name, a number and a size, and one of a known text and two numbers.
_START = rb"%b\)\x81\x94}\x94\(%b" % (_GET, _GET)
_ENTRY = rb"%b(%b|\x8c.[^\x94]{0,255}+\x94)" % (_START, _GET)
_ENTRY += rb"%b(?:%b|N)%b%b%bub" % (_GET, _NUMBER, _GET, _GET, _CALL)
_ENTRY += rb"%b%b(?:%b%b){2}ub" % (_START, _GET, _GET, _NUMBER)
_ENTRY_MEMOS = 7  # memo entries of a dict's entry, not counting its name
_LONGEST = 256  # bytes, of an object that is looked up whole
_KEPT_VALUES = 2**18

Make = Callable[[Any, tuple[Any, ...]], Any]
Skips = Callable[[str], bool]
_Object = tuple[Fields, int, int]  # with the length of its opcodes, and its entries in the memo
_Pick = Callable[[tuple[Any, ...]], tuple[Any, ...]]  # the wanted fields, from the stored ones


@cache
def _compiled(pattern: bytes) -> re.Pattern[bytes]:
    return re.compile(pattern, re.DOTALL)


class _Unsure(Exception):
    pass


class _Values(dict[bytes | None, tuple[Any, int]]):
    """What the opcodes of a `_VALUE` give, and how many entries they add to the memo."""

    def __init__(self, memo: dict[int, Any], call: Make) -> None:
        self._memo, self._call = memo, call

    def __missing__(self, opcodes: bytes | None) -> tuple[Any, int]:
        if len(self) > _KEPT_VALUES:
            self.clear()
        found = self[opcodes] = self._decode(opcodes or b"N")
        return found

    def _decode(self, opcodes: bytes) -> tuple[Any, int]:
        op, argument = opcodes[:1], opcodes[1:]
        if op in b"KMJ\x8a":
            digits = argument[1:] if op == b"\x8a" else argument
            return int.from_bytes(digits, "little", signed=len(digits) > 2), 0
        if op == b"N":
            return None, 0
        if op == b"\x8c":
            if argument[0] != len(argument) - 2 or not argument[1:-1].isascii():
                raise _Unsure
            return argument[1:-1].decode(), 1
        width = 1 if op == b"h" else 4
        index, call = int.from_bytes(argument[:width], "little"), argument[width:]
        # The index may name a part of this very object, or an object that is not `Fields` yet.
        if index not in self._memo or type(self._memo[index]) is Record:
            raise _Unsure
        if not call:
            return checked_keys([self._memo[index]])[0], 0
        numbers = tuple(self[number][0] for number in _compiled(_NUMBER).findall(call))
        made = self._call(self._memo[index], (numbers,))
        if type(made) is not tuple:  # only what is immutable can be shared
            raise _Unsure
        return made, 3


class FlatObjects:
    """Reads objects of the classes in `compact` that have two or three simple fields.

    `fetched` are the memo's indices that something may refer to. This class puts nothing in the
    memo, so an object that would take one of those indices is left to the unpickler.
    """

    def __init__(
        self,
        data: bytes,
        memo: dict[int, Any],
        fetched: set[int],
        compact: Mapping[str, tuple[str, ...]],
        call: Make,
        skips: Skips | None = None,
    ) -> None:
        self._data, self._compact, self._skips = data, compact, skips
        self._fetched = [*sorted(fetched), 2**62]
        self._values = _Values(memo, call)
        self._known: dict[bytes, _Object] = {}
        self._picks: dict[tuple[bytes | None, ...], _Pick] = {}

    def push_run(self, stack: list[Any], at: int, memoized: int) -> tuple[int, int]:
        """Push the objects from `at` on. Returns where they end, and the memo's length there."""
        data, known, skips = self._data, self._known, self._skips
        limit = self._fetched[bisect_left(self._fetched, memoized)]
        try:
            while True:
                # All layers have the same chunks. An object ends in `ub`, mostly at the first.
                opcodes = data[at : data.find(b"ub", at, at + _LONGEST) + 2]
                fields, length, entries = known.get(opcodes) or self._read(at, opcodes)
                if memoized + entries > limit:
                    return at, memoized
                if skips and entries > 4 and type(fields[0]) is str and skips(fields[0]):
                    start, (at, memoized) = at, self._skip(at, memoized, limit, skips)
                    if at > start:
                        continue
                stack.append(fields)
                at, memoized = at + length, memoized + entries
        except _Unsure:
            return at, memoized

    def _skip(self, at: int, memoized: int, limit: int, skips: Skips) -> tuple[int, int]:
        """Pass over unwanted entries, with one match each."""
        match, data, values = _compiled(_ENTRY).match, self._data, self._values
        with suppress(_Unsure):
            while found := match(data, at):
                name, entries = values[found[1]]
                after = memoized + _ENTRY_MEMOS + entries
                if after > limit or type(name) is not str or not skips(name):
                    break
                at, memoized = found.end(), after
        return at, memoized

    def _read(self, at: int, guess: bytes) -> _Object:
        if not (found := _compiled(_OBJECT).match(self._data, at)):
            raise _Unsure
        maker, key_a, a, key_b, b, key_c, c = found.groups()
        keys, values = (maker, key_a, key_b, key_c), self._values
        pick = self._picks.get(keys) or self._pick(keys)
        (a, in_a), (b, in_b), (c, in_c) = values[a], values[b], values[c]
        read = Fields(pick((a, b, c, None))), found.end() - at, 2 + in_a + in_b + in_c
        if key_c is None and len(guess) == read[1]:  # objects with a third field never recur
            if len(self._known) > _KEPT_VALUES:
                self._known.clear()
            self._known[guess] = read
        return read

    def _pick(self, keys: tuple[bytes | None, ...]) -> _Pick:
        maker, *names = (self._values[key][0] for key in keys if key)
        fields = self._compact.get(maker.name, ()) if type(maker) is Global else ()
        if len(fields) < 2 or any(type(name) is not str for name in names):
            raise _Unsure
        places = {name: place for place, name in enumerate(names)}
        self._picks[keys] = itemgetter(*(places.get(field, -1) for field in fields))
        return self._picks[keys]
