import errno
import json
import os

import fsspec
import pytest

from ckptcore.errors import BusyError
from ckptcore.storage import lock


def acquire_without_flock(folder):
    def unsupported(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lock.fcntl, "flock", unsupported)
        return lock.acquire(str(folder))


def test_machines_with_and_without_flock_never_both_win(tmp_path):
    first = lock.acquire(str(tmp_path))
    second = acquire_without_flock(tmp_path)
    second.check()
    for overtaken in (first.check, lambda: lock.acquire(str(tmp_path))):
        with pytest.raises(BusyError):
            overtaken()
    assert lock.is_held(str(tmp_path))
    first.release(), second.release()
    assert not lock.is_held(str(tmp_path)) and not os.listdir(tmp_path)


def test_a_renewal_keeps_the_leases_length(tmp_path, monkeypatch):
    held = acquire_without_flock(tmp_path)
    before = (tmp_path / "lock.1").read_bytes()
    monkeypatch.setattr(lock.time, "time", lambda: 1.5)
    held._renew()
    after = (tmp_path / "lock.1").read_bytes()
    held.release()
    assert before != after and len(before) == len(after)


def test_a_folder_that_cannot_be_made_is_an_error(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "makedirs", lambda *_, **__: None)
    with pytest.raises(FileNotFoundError):
        lock.acquire(str(tmp_path / "absent"))


def test_listing_leftovers_changes_nothing(cli):
    fs = fsspec.filesystem("memory")
    fs.pipe_file("/listed/.model.ckptflow/publishing", json.dumps(["a.safetensors"]).encode())
    fs.pipe_file("/listed/model/a.safetensors", b"mine")
    before = fs.find("/listed")
    assert "abandoned" in cli("clean", "memory://listed").out
    assert fs.find("/listed") == before


def test_clean_passes_over_a_folder_that_it_may_not_list(cli, tmp_path, monkeypatch):
    def listdir(path):
        if path.endswith("lost+found"):
            raise PermissionError(errno.EACCES, "Permission denied")
        return real(path)

    real = os.listdir
    for name in ("lost+found", ".model.ckptflow"):
        (tmp_path / name).mkdir()
    monkeypatch.setattr(os, "listdir", listdir)
    outcome = cli("clean", tmp_path)
    assert "lost+found" in outcome.err and ".model.ckptflow" in outcome.out
