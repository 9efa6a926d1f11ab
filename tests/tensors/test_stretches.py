"""Stretches of blobs are joined in bulk. The expected CRCs are zlib's."""

import json
import random
import zlib
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ckptcore.errors import SourceError
from ckptcore.tensors.checksums import Blob, Stretch
from ckptcore.tensors.crc_tracker import CrcTracker
from ckptcore.tensors.stretches import Account, Stretches

DATA = random.Random(0).randbytes(70_000)
BLOBS = [Blob(url, at, len(DATA), zlib.crc32(DATA)) for url, at in (("a", 0), ("a", 9), ("b", 0))]
cuts = st.sets(st.integers(1, len(DATA) - 1), min_size=1, max_size=8)


def stretch(start, stop, flip=0):
    return Stretch(start, stop, zlib.crc32(DATA[start:stop]) ^ flip)


def tables(blob, cuts, flipped=None):
    """A table for each part of the blob, as if each part went into another file."""
    parts = enumerate(pairwise([0, *sorted(cuts), len(DATA)]))
    accounts = (Account(blob, "w", [stretch(*part, n == flipped)]) for n, part in parts)
    return [Stretches.of([account]) for account in accounts]


@given(st.lists(cuts, min_size=3, max_size=3), st.randoms())
def test_whole_blobs_are_settled_and_the_rest_is_joined(cuts, rng):
    *given, _ = (table for pair in zip(BLOBS, cuts, strict=True) for table in tables(*pair))
    rng.shuffle(given)
    stored = [Stretches.decode(json.loads(json.dumps(table.encode()))) for table in given]
    rest = Stretches.join_and_check(stored).accounts()
    assert rest == [Account(BLOBS[2], "w", [stretch(0, max(cuts[2]))])]


@given(cuts, cuts, st.data())
def test_a_wrong_stretch_is_found_in_either_pass_over_a_blob(right, wrong, data):
    given = [*tables(BLOBS[0], right), *tables(BLOBS[0], wrong, data.draw(st.integers(0, 1)))]
    with pytest.raises(SourceError, match=r"Tensor w, .*a is corrupt: bytes 0 to 70000"):
        Stretches.join_and_check(data.draw(st.permutations(given)))


def test_deferred_stretches_are_checked_before_they_pile_up():
    tracker, parts = CrcTracker(), tables(BLOBS[0], range(700, len(DATA), 700), flipped=3)
    with pytest.raises(SourceError, match="corrupt"):
        for table in [*parts, *tables(BLOBS[1], range(10, len(DATA), 10))]:
            tracker.defer(table)
