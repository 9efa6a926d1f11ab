"""The unpickler's short cut through runs of small objects, which are nearly all of DCP's metadata.

A regular expression takes the twenty opcodes of each object in a run at once, and their values are
decoded column by column. The result is exactly what running the opcodes would give. Any object that
does not surely match is left to the unpickler.
"""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from itertools import accumulate, chain, compress, repeat, takewhile
from operator import itemgetter
from typing import Any, NamedTuple

from ckptcore.containers.pickle.plain_data import checked_keys
from ckptcore.containers.pickle.records import Fields, Global, Record

# `(?:x|)` is quicker than `(?:x)?`, which the engine treats as a loop.
_GET = rb"(?:h.|j....)"
_NUMBER = rb"(?:K.|M..|J....|\x8a\x05.....)"
_TUPLE = rb"(?:%b(?:\x85|%b(?:\x86|%b\x87))|\(%b{4,16}t)\x94" % ((_NUMBER,) * 4)
# The first form is that of Python's pickler, and the second that of `pickling.py`.
_CALL = rb"%b\x85\x94R\x94|\(\(%b{0,16}ttR" % (_TUPLE, _NUMBER)  # of a class such as torch.Size
_NEW = rb"\)\x81\x94}\x94\(|\(t\x81}\("  # between an object's class and its fields
_VALUE = rb"%b(?:%b|)|%b|N|\x8c.[^\x94]{0,255}+\x94" % (_GET, _CALL, _NUMBER)
_FIELD = rb"(%b)(%b)" % (_GET, _VALUE)
_END = b"ub"
_OBJECT = rb"(%b)(%b)%b%b(?:%b|)%b" % (_GET, _NEW, _FIELD, _FIELD, _FIELD, _END)
_MEMOIZE = b"\x94"
_CALL_MEMOS = 3  # Python's pickler memoizes a call's tuple, its arguments and its result
_UNSURE = None, 2**62  # a value that adds so many entries to the memo that every run ends there
_SHORTEST_WINDOW, _LONGEST_WINDOW = 512, 2**16  # bytes that are looked at in one go
_BYTES_PER_MEMO = 24  # more than torch's objects have
_KEPT_VALUES = 2**16

Make = Callable[[Any, tuple[Any, ...]], Any]
Skips = Callable[[str], bool]
_Keys = tuple[bytes, ...]  # the opcodes of an object's class, of `_NEW`, and of its fields' names
_Pick = Callable[[tuple[Any, ...]], tuple[Any, ...]]  # the wanted fields, from the stored ones


class _Object(NamedTuple):
    fields: Fields
    length: int  # of its opcodes
    memos: int
    keys: _Keys


@lru_cache(64)
def _compiled(pattern: bytes) -> re.Pattern[bytes]:
    return re.compile(pattern, re.DOTALL)


@lru_cache(64)
def _entry_pattern(key: _Keys, value: _Keys) -> tuple[re.Pattern[bytes], int]:
    """Match a dict's entry of two such objects, or else all the rest. Count its fixed bytes."""
    pattern, fixed = b"", 0
    for maker, new, *names in (key, value):
        fields = b"".join(re.escape(name) + b"(%b)" % _VALUE for name in names)
        pattern += re.escape(maker + new) + fields + _END
        fixed += len(b"".join((maker, new, *names, _END)))
    return _compiled(pattern + b"|.+"), fixed


class _Values(dict[bytes, tuple[Any, int]]):
    """What the opcodes of a `_VALUE` give, and how many entries they add to the memo."""

    def __init__(self, memo: dict[int, Any], call: Make) -> None:
        self._memo, self._call = memo, call

    def __missing__(self, opcodes: bytes) -> tuple[Any, int]:
        if len(self) > _KEPT_VALUES:
            self.clear()
        if (found := self._decode(opcodes)) is not _UNSURE:
            self[opcodes] = found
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
                return _UNSURE
            return argument[1:-1].decode(), 1
        width = 1 if op == b"h" else 4
        index, call = int.from_bytes(argument[:width], "little"), argument[width:]
        # The index may name a part of this very object, or an object that is not `Fields` yet.
        if index not in self._memo or type(self._memo[index]) is Record:
            return _UNSURE
        if not call:
            return checked_keys([self._memo[index]])[0], 0
        numbers = tuple(self[number][0] for number in _compiled(_NUMBER).findall(call))
        made = self._call(self._memo[index], (numbers,))
        if type(made) is not tuple:  # only what is immutable can be shared
            return _UNSURE
        return made, _CALL_MEMOS if call.endswith(_MEMOIZE) else 0


class FlatObjects:
    """Reads objects of the classes in `compact` that have two or three simple fields.

    `fetched` are the memo's indices that something may refer to. This class puts nothing in the
    memo, so an object that would take one of those indices is left to the unpickler. `room`
    is how many entries the memo can take before the next of those indices.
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
        self._fetched = [*sorted(fetched), 2**61]
        self._values = _Values(memo, call)
        self._known: dict[bytes, _Object] = {}
        self._picks: dict[_Keys, _Pick] = {}

    def push_run(self, stack: list[Any], at: int, memoized: int) -> tuple[int, int]:
        """Push the objects from `at` on. Returns where they end, and the memo's length there."""
        room = first_room = self._fetched[bisect_left(self._fetched, memoized)] - memoized
        window = _SHORTEST_WINDOW
        while (first := self._read(at)) and first.memos <= room:
            length, memos = self._push_several(stack, at, first, room, window)
            if not length:
                stack.append(first.fields)
                length, memos = first.length, first.memos
            at, room = at + length, room - memos
            window = min(max(_SHORTEST_WINDOW, 8 * length), _LONGEST_WINDOW)
        return at, memoized + first_room - room

    def _push_several(
        self, stack: list[Any], at: int, first: _Object, room: int, window: int
    ) -> tuple[int, int]:
        """Push objects that add at most `room` memo entries. Return their bytes and entries."""
        if len(_names(first.keys)) == 2:
            return self._push_known(stack, self._data[at : at + window], room)
        is_key = tuple in map(type, first.fields)  # a value has no torch.Size
        if not is_key or not (value := self._read(at + first.length)):
            return 0, 0
        window = min(_LONGEST_WINDOW, _SHORTEST_WINDOW + room * _BYTES_PER_MEMO)
        return self._push_entries(stack, at, at + window, (first.keys, value.keys), room)

    def _push_known(self, stack: list[Any], opcodes: bytes, room: int) -> tuple[int, int]:
        """Push objects that have been read before, since all layers have the same chunks."""
        found: list[Any] = list(takewhile(bool, map(self._known.get, opcodes.split(_END)[:-1])))
        fields, lengths, memos, _ = zip(*found, strict=True) if found else ((),) * 4
        count = bisect_right(list(accumulate(memos)), room)
        stack += fields[:count]
        return sum(lengths[:count]), sum(memos[:count])

    def _push_entries(
        self, stack: list[Any], start: int, stop: int, pair: tuple[_Keys, _Keys], room: int
    ) -> tuple[int, int]:
        """Push the keys and values of a dict's entries, except for those that are skipped."""
        pattern, fixed = _entry_pattern(*pair)
        rows = pattern.findall(self._data, start, stop)
        opcodes = list(zip(*(rows if rows[-1][0] else rows[:-1]), strict=True))
        decoded = [tuple(zip(*map(self._values.__getitem__, c), strict=True)) for c in opcodes]
        own = (pair[0][1] + pair[1][1]).count(_MEMOIZE)
        count, memos = _fitting([added for _, added in decoded], own, room)
        if not count:
            return 0, 0
        columns, split = [values[:count] for values, _ in decoded], len(_names(pair[0]))
        keys, values = (
            self._objects(pair[0], columns[:split]),
            self._objects(pair[1], columns[split:]),
        )
        entries: Iterable[tuple[Fields, Fields]] = zip(keys, values, strict=True)
        if self._skips:
            names = [key[0] for key in keys]
            wanted = {name: type(name) is not str or not self._skips(name) for name in set(names)}
            entries = compress(entries, map(wanted.get, names))
        stack += chain.from_iterable(entries)
        return count * fixed + sum(len(b"".join(column[:count])) for column in opcodes), memos

    def _objects(self, keys: _Keys, columns: list[tuple[Any, ...]]) -> list[Fields]:
        picked = self._picks[keys]((*columns, (None,) * len(columns[0])))
        return list(map(Fields, zip(*picked, strict=True)))

    def _read(self, at: int) -> _Object | None:
        if not (found := _compiled(_OBJECT).match(self._data, at)):
            return None
        maker, new, *fields = filter(None, found.groups())
        keys = maker, new, *fields[::2]
        if not (pick := self._picks.get(keys) or self._make_pick(keys)):
            return None
        values, memos = zip(*map(self._values.__getitem__, fields[1::2]), strict=True)
        if _UNSURE[1] in memos:
            return None
        added = new.count(_MEMOIZE) + sum(memos)
        read = _Object(Fields(pick((*values, None))), len(found[0]), added, keys)
        if len(values) == 2:  # objects with a third field never recur
            if len(self._known) > _KEPT_VALUES:
                self._known.clear()
            self._known[found[0].removesuffix(_END)] = read
        return read

    def _make_pick(self, keys: _Keys) -> _Pick | None:
        maker, *names = (self._values[key][0] for key in (keys[0], *_names(keys)))
        fields = self._compact.get(maker.name, ()) if type(maker) is Global else ()
        if len(fields) < 2 or any(type(name) is not str for name in names):
            return None
        places = {name: place for place, name in enumerate(names)}
        self._picks[keys] = itemgetter(*(places.get(field, -1) for field in fields))
        return self._picks[keys]


def _names(keys: _Keys) -> _Keys:
    return keys[2:]


def _fitting(columns: list[tuple[int, ...]], own: int, room: int) -> tuple[int, int]:
    """How many of a dict's entries fit into the memo's `room`, and how much they take of it.

    Each of `columns` has what one field adds to the memo, for every entry of the dict. An entry's
    two objects add `own` by themselves.
    """
    count = len(columns[0]) if columns else 0
    total = own * count + sum(map(sum, columns))
    if total <= room:
        return count, total
    per_entry = map(sum, zip(*columns, repeat(own), strict=False))
    totals = list(accumulate(per_entry, initial=0))
    count = bisect_right(totals, room) - 1
    return count, totals[count]
