"""No pickle is ever run, and input past a limit is refused under a cap on memory and time."""

import collections
import os
import pickle
import resource
import shutil
import subprocess

import pytest
import torch
import zstandard
from hypothesis import given
from hypothesis import strategies as st
from torch.distributed.checkpoint._extension import ZStandard

import ckptcore
from ckptcore.containers.pickle import pickling, unpickle
from tests.fuzz.targets import repacked
from tests.support import training
from tests.support.servers import CKPTFLOW
from tests.support.tensors import FIXTURES, save_dcp, weights

leaves = (
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text() | st.binary()
)
values = st.recursive(
    leaves,
    lambda inner: (
        st.lists(inner) | st.tuples(inner, inner) | st.sets(leaves) | st.dictionaries(leaves, inner)
    ),
    max_leaves=20,
)


@given(values, st.integers(2, 5))
def test_pickles_agree_with_pythons(value, protocol):
    assert unpickle.loads(pickle.dumps([value, value], protocol), {}) == [value, value]
    assert pickle.loads(pickling.dumps(value)) == value


def test_unknown_objects_are_written_back_as_they_were():
    value = [collections.Counter("aab"), collections.deque([1]), bytearray(b"x"), range(3)]
    for protocol in (2, 5):
        assert (
            pickle.loads(pickling.dumps(unpickle.loads(pickle.dumps(value, protocol), {}))) == value
        )


class Trap:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def in_dcp(folder, state, trap):
    save_dcp({"model": state, "value": trap}, folder)
    metadata = pickle.loads((folder / ".metadata").read_bytes())
    metadata.storage_meta.checkpoint_id = trap
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))


def in_colossal(folder, state, trap):
    shutil.copytree(FIXTURES / "colossal-global" / "checkpoint", folder, dirs_exist_ok=True)
    torch.save(state, folder / "model-shard0.bin")
    torch.save({"value": trap}, folder / "other.bin")
    torch.save({"dist_meta": None, "model": ["model-shard0.bin"], "x": trap}, folder / "meta.bin")


def in_file(name, key):
    return lambda folder, state, trap: torch.save({key: state, "value": trap}, folder / name)


@pytest.mark.parametrize(
    "write",
    [
        in_dcp,
        in_colossal,
        in_file("a.pt", "model"),
        in_file("consolidated.00-of-01.model.pth", "model"),
        in_file("mp_rank_00_model_states.pt", "module"),
        lambda folder, state, trap: torch.save(
            {**state, "value": trap}, folder / "model_world_size_1_rank_0.pt"
        ),
    ],
)
def test_no_pickle_is_run(cli, convert, tmp_path, write):
    model, source, sprung = training.llama(), tmp_path / "in", tmp_path / "sprung"
    source.mkdir()
    write(source, model.state_dict(), Trap(sprung))
    model.config.save_pretrained(source)
    for level in ("reload", "source", "model"):
        convert(source, "--verify", level, "--overwrite")
    convert(source, "--to", "dcp", "--verify", "source", "--overwrite")
    cli("diff", source, source, "--select", "all")
    dict(ckptcore.open_checkpoint(source).values)
    assert not sprung.exists()
    pickle.loads(pickle.dumps(Trap(sprung)))  # the control
    assert sprung.exists()


def doubled(wrap, times=60):
    value = wrap(0, 0)
    for _ in range(times):
        value = wrap(value, value)
    return pickle.dumps({"a": value}, 2)


def zstd_bomb(folder):
    save_dcp(weights(count=1), folder, _extensions=[ZStandard()])
    packer = zstandard.ZstdCompressor().compressobj()
    data = b"".join(packer.compress(bytes(2**24)) for _ in range(128)) + packer.flush()
    (folder / "__0_0.distcp").write_bytes(data)
    metadata = pickle.loads((folder / ".metadata").read_bytes())
    for info in metadata.storage_data.values():
        info.length = len(data)
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))


def chunk_bomb(folder):
    save_dcp(weights(count=1), folder)
    metadata = pickle.loads((folder / ".metadata").read_bytes())
    (item,) = metadata.state_dict_metadata.values()
    item.chunks = item.chunks * 80_000
    metadata.state_dict_metadata = {f"t{number}": item for number in range(1000)}
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))


def key_bomb(folder):
    """An index whose offset is a tuple that holds its predecessor twice, sixty times over."""
    index = b"\x80\x02}ctorch\nMetadataIndex\n)\x81}X\x06\0\0\0offset)"
    (folder / ".metadata").write_bytes(index + b"q\0h\0\x86" * 60 + b"sbNs.")


def file(name, data, size=0):
    def write(folder):
        (folder / name).write_bytes(data)
        os.truncate(folder / name, size or len(data))

    return write


def pickled(data):
    return file("a.pt", repacked({}, data))


@pytest.mark.parametrize(
    ("write", "words"),
    [
        (file("a.safetensors", (2**30).to_bytes(8, "little"), 2**31), "past the limit"),
        (file("a.safetensors", (10**5).to_bytes(8, "little") + b"[" * 10**5), "RecursionError"),
        (file(".metadata", b"\x80\x04", 2**32), "cut short"),
        (file(".metadata", b"\x80\x04", 2**36), "past the limit"),
        (file("model.safetensors.index.json", b"{", 2**30), "past the limit"),
        (pickled(b"\x80\x02" + b"]" * 10**5 + b"a" * (10**5 - 1) + b"."), "nested past the limit"),
        (pickled(b"\x80\x02]q\0h\0a."), "nested past the limit"),
        (pickled(doubled(lambda *pair: list(pair))), "limit of objects"),
        (pickled(b"\x80\x02})" + b"q\0h\0\x86" * 60 + b"Ns."), "key is nested"),
        (pickled(b"\x80\x04\x8e" + (2**40).to_bytes(8, "little")), "cut short"),
        (pickled(b"\x80\x02Nr\xff\xff\xff\x7f"), "damaged"),
        (key_bomb, "key is nested"),
        (zstd_bomb, "inflates past its limit"),
        (chunk_bomb, "past the limit of 64,000,000 chunks"),
    ],
)
def test_past_a_limit_comes_a_quick_refusal(tmp_path, out, write, words):
    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (2**29, 2**29))
        resource.setrlimit(resource.RLIMIT_CPU, (10, 10))

    (source := tmp_path / "in").mkdir()
    write(source)
    command = [CKPTFLOW, "convert", source, out, "--direct", "--workers", "1"]
    run = subprocess.run(command, capture_output=True, text=True, preexec_fn=cap)
    assert (run.returncode, words in run.stderr) == (3, True), run.stderr
