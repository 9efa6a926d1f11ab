"""A file is read back while it is written, and again only if that has not proved its bytes."""

import os

import pytest

from ckptcore.api import convert as api
from ckptcore.stages.pipeline import Stages
from ckptcore.storage import mounts
from tests.support.tensors import assert_same, bytes_read, exported, save_hf, weights

TENSORS = weights(count=3, shape=(1024, 1500))
SIZE = sum(tensor.nbytes for tensor in TENSORS.values())


@pytest.fixture
def source(tmp_path):
    return save_hf(TENSORS, tmp_path / "source")


@pytest.fixture(params=["ext4", "nfs4"])
def kind(request, monkeypatch):
    monkeypatch.setattr(mounts, "kind_of", lambda folder: request.param)
    return request.param


def test_every_byte_is_read_back_once_and_on_a_network_only_after_closing(
    convert, source, out, kind, monkeypatch
):
    def verify_file(*arguments):
        before = bytes_read()
        found = Stages().verify_file(*arguments)
        later.append(bytes_read() - before)
        return found

    convert(source, dest=out.with_name("warm-up"))
    monkeypatch.setattr(api, "Stages", lambda: Stages(verify_file=verify_file))
    later, before = [], bytes_read()
    convert(source)
    assert round((bytes_read() - before) / SIZE, 1) == 2
    assert round(sum(later) / SIZE, 1) == (kind == "nfs4")
    assert_same(exported(out), TENSORS)


def test_a_write_that_stores_other_bytes_is_found(convert, source, out, kind, monkeypatch):
    def pwrite(descriptor, data, offset):
        wrong = bytearray(data)
        if offset <= SIZE // 2 < offset + len(data):
            wrong[SIZE // 2 - offset] ^= 1
        return real(descriptor, wrong, offset)

    real = os.pwrite
    monkeypatch.setattr(os, "pwrite", pwrite)
    assert "the bytes of layer1.weight have changed" in convert(source, code=4).err
    assert not out.exists()


def test_a_change_right_after_the_writing_is_found(convert, source, out, kind, monkeypatch):
    def write(workspace, file):
        written = Stages().write(workspace, file)
        with open(workspace.url(file), "r+b") as staged:
            staged.seek(-3, os.SEEK_END)
            staged.write(b"bad")
        return written

    monkeypatch.setattr(api, "Stages", lambda: Stages(write=write))
    assert "the bytes of layer2.weight have changed" in convert(source, code=4).err
    assert not out.exists()
