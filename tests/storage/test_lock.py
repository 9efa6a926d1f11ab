import errno
import os

import pytest

from ckptcore.errors import BusyError
from ckptcore.storage import lock


def acquire_without_flock(folder):
    def unsupported(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lock.fcntl, "flock", unsupported)
        return lock.acquire(str(folder))


def acquire_with_local_flock(folder):
    """As on another node of Lustre's `localflock` or NFS's `nolock`."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lock.fcntl, "flock", lambda *_: None)
        return lock.acquire(str(folder))


@pytest.mark.parametrize("first", [lock.acquire, acquire_without_flock, acquire_with_local_flock])
@pytest.mark.parametrize("second", [lock.acquire, acquire_without_flock, acquire_with_local_flock])
def test_whatever_flock_does_on_two_machines_only_one_wins(tmp_path, first, second):
    held = first(str(tmp_path))
    with pytest.raises(BusyError):
        second(str(tmp_path))
    held.check()
    assert lock.is_held(str(tmp_path))
    held.release()
    assert not lock.is_held(str(tmp_path)) and set(os.listdir(tmp_path)) <= {"lock"}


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
