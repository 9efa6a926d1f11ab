"""The unpickler's short cut gives what Python's unpickler does."""

import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.distributed.checkpoint.filesystem import _StorageInfo
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex

from ckptcore.containers.pickle import unpickle

FIELDS = {
    "ChunkStorageMetadata": ("offsets", "sizes"),
    "MetadataIndex": ("fqn", "offset", "index"),
    "_StorageInfo": ("relative_path", "offset", "length", "transform_descriptors"),
}
# Around every change of opcode, and numbers whose bytes look like opcodes.
numbers = st.sampled_from(
    [0, 0x6A, 0x94, 255, 256, 0x6275, 65535, 65536, 2**31 - 1, 2**31, 2**39, 2**40, -1, -(2**35)]
)
sizes = st.lists(numbers, max_size=5).map(torch.Size)
names = st.text("ab.\x14\x94é", max_size=3) | st.integers(146, 258).map(lambda count: "u" * count)


@st.composite
def objects(draw):
    """Some names, sizes and objects occur twice, so that the pickle refers back to them."""
    name = names | st.sampled_from(draw(st.lists(names, min_size=1, max_size=2)))
    size = sizes | st.sampled_from(draw(st.lists(sizes, min_size=1, max_size=2)))
    kinds = (
        st.builds(ChunkStorageMetadata, size, size)
        | st.builds(MetadataIndex, name, st.none() | size, st.none() | numbers)
        | st.builds(_StorageInfo, name, numbers, numbers, st.none() | st.just(["zstd"]))
    )
    listed = draw(st.lists(kinds, min_size=8, max_size=20))
    return listed + draw(st.lists(st.sampled_from(listed), max_size=2))


def loads(data):
    found = unpickle.loads(data, {("torch", "Size"): tuple}, compact=FIELDS)
    return found[1]


def pythons(data):
    listed = pickle.loads(data)[1]
    return [tuple(getattr(item, name) for name in FIELDS[type(item).__name__]) for item in listed]


@settings(max_examples=300)
@given(objects(), st.sampled_from([0, 300]), st.integers(3, 5))
def test_any_objects(listed, filler, protocol):
    # The first 256 entries of the memo are always kept, so the short cut begins after them.
    data = pickle.dumps([[[] for _ in range(filler)], listed], protocol)
    assert loads(data) == pythons(data)


def test_nearly_all_of_large_metadata_takes_the_short_cut(monkeypatch):
    listed = []
    for number in range(5000):  # several frames
        start = torch.Size((number * 4096, 0))
        listed += [
            ChunkStorageMetadata(start, torch.Size((4096, 16))),
            MetadataIndex(f"layers.{number}.weight", start, number),
            _StorageInfo("__0_0.distcp", number * 2**21, 2**21),
        ]
    data, slow, real = pickle.dumps([None, listed], 4), [], unpickle._Machine.build
    monkeypatch.setattr(unpickle._Machine, "build", lambda *a: (slow.append(1), real(*a)))
    assert loads(data) == pythons(data)
    assert len(slow) < len(listed) / 50


@pytest.mark.parametrize("length", [b"\x04", b"\x06"])
def test_a_text_of_the_wrong_length_is_not_taken_for_sound(length):
    listed = [MetadataIndex(f"w{number:04}", (0,), 0) for number in range(100)]
    data = pickle.dumps([None, listed], 4).replace(b"\x05w0090", length + b"w0090")
    try:
        found = loads(data)
    except (ValueError, LookupError, TypeError):
        return
    assert ("w0090", (0,), 0) not in found
