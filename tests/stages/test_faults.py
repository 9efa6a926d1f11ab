"""Every storage operation of a small job fails in turn, and then kills the process in turn."""

import builtins
import errno
import itertools
import multiprocessing
import os
import shutil
import signal

import pytest

import ckptcore
from ckptcore.api.convert import verify_export
from ckptcore.storage import linux
from tests.support import ranks, stalling  # noqa: F401 (ranks sets up the fork server)
from tests.support.servers import process, wait_for
from tests.support.tensors import assert_same, digests, exported, save_dcp, weights

OPERATIONS = "open pread preadv pwrite fsync rename unlink rmdir mkdir listdir scandir stat".split()  # noqa: SIM905


def sabotage(patch, folder, number, act):
    """Make the `number`th operation on `folder` or on a descriptor call `act`."""
    counter, hit = itertools.count(), []

    def wrap(real):
        def operation(target, *args, **kwargs):
            ours = isinstance(target, int) or "dir_fd" in kwargs or str(folder) in str(target)
            if ours and next(counter) == number:
                hit.append(real.__name__)
                act()
            return real(target, *args, **kwargs)

        return operation

    for module, name in [
        *((os, name) for name in OPERATIONS),
        (builtins, "open"),
        (linux, "reserve"),
        (linux, "_sync_range"),
    ]:
        patch.setattr(module, name, wrap(getattr(module, name)))
    return hit


def fail():
    raise OSError(errno.EIO, "injected")


def fail_once(job, folder, number, can_exchange, act=fail):
    with pytest.MonkeyPatch.context() as patch:
        if not can_exchange:
            patch.setattr(linux, "exchange", lambda *_: False)
        hit = sabotage(patch, folder, number, act)
        try:
            ckptcore.convert(job)
        except ckptcore.StorageError as error:
            assert error.exit_code == 5
            return hit, False
    return hit, True


def die_at_each(job, folder, can_exchange, connection):
    """In a helper without threads, from which a fork per operation is safe and quick."""
    while (number := connection.recv()) is not None:
        if not (child := os.fork()):
            fail_once(
                job, folder, number, can_exchange, lambda: os.kill(os.getpid(), signal.SIGKILL)
            )
            os._exit(0)
        connection.send(os.waitpid(child, 0)[1] != 0)


@pytest.mark.slow
@pytest.mark.parametrize("old", ["none", "exchanged", "renamed"])
@pytest.mark.parametrize("how", ["error", "kill"])
def test_whatever_fails_the_destination_is_whole_and_the_job_resumes(tmp_path, out, old, how):
    source = save_dcp(weights(count=2), tmp_path / "in")
    job = {"source": source, "dest": out, "max_shard_size": 100, "workers": 1, "overwrite": True}
    ckptcore.convert(
        {"source": save_dcp(weights(seed=1), tmp_path / "before"), "dest": tmp_path / "old"}
    )
    ckptcore.convert({**job, "dest": tmp_path / "new"})
    before = digests(tmp_path / "old", "*") if old != "none" else {}
    after, untouched, kept = digests(tmp_path / "new", "*"), digests(source, "*"), set()
    ours, theirs = multiprocessing.Pipe()
    arguments = (job, tmp_path, old == "exchanged", theirs)
    helper = multiprocessing.get_context("forkserver").Process(
        target=die_at_each, args=arguments, daemon=True
    )
    if how == "kill":
        helper.start()
    for number in itertools.count():
        shutil.rmtree(out, ignore_errors=True)
        if before:
            shutil.copytree(tmp_path / "old", out)
        if how == "kill":
            ours.send(number)
            hit, succeeded = ours.recv(), False
        else:
            hit, succeeded = fail_once(job, tmp_path, number, old == "exchanged")
        if not hit:
            break
        allowed = [after] if succeeded else [before, after]
        if (how, old) == ("kill", "renamed") and not out.exists():
            assert digests(tmp_path / ".out.ckptflow" / "previous", "*") == before
        else:
            assert digests(out, "*") in allowed, (number, hit)
        kept.add(ckptcore.convert(job).kept)
        assert digests(out, "*") == after
        assert not (tmp_path / ".out.ckptflow").exists()
    ours.send(None)
    assert number > 80 and kept == {0, 1, 2}
    assert digests(source, "*") == untouched
    verify_export(str(out))


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """Three small files, and then one that takes 40 writes."""
    tensors = weights() | {"z.weight": weights(count=1, shape=(10240, 1024))["layer0.weight"]}
    return save_dcp(tensors, tmp_path_factory.mktemp("large")), tensors


OPTIONS = ("--direct", "--max-shard-size", "100", "--workers", "1", "--memory", "3MiB")


def interrupt(source, tmp_path, number):
    """Send a signal in the middle of the large file. Returns the exit code and the writes after."""
    mark = tmp_path / "mark"
    command = stalling.command(
        mark, 2**22, "ckptflow.cli", "convert", source, tmp_path / "out", *OPTIONS
    )
    with process(command, tmp_path / "log") as child:
        wait_for(lambda: mark.exists() and len(list(tmp_path.glob(".out*/*/receipts/*.json"))) == 3)
        writes = len(mark.read_text().split())
        child.send_signal(number)
        return child.wait(60), len(mark.read_text().split()) - writes


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_stops_the_writers_and_the_same_command_resumes(cli, large, tmp_path, out, number):
    source, tensors = large
    code, later_writes = interrupt(source, tmp_path, number)
    assert code == (-number if number == signal.SIGKILL else 128 + number)
    assert later_writes <= 1 and not out.exists()
    assert "Traceback" not in (tmp_path / "log").read_text()
    (staged,) = tmp_path.glob(".out*/*/export/model-00002*")
    staged.write_bytes(staged.read_bytes()[:-4] + bytes(4))
    assert "kept 2 of 4 files" in cli("convert", source, out, *OPTIONS).out
    assert_same(exported(out), tensors)


def test_a_file_whose_receipt_cannot_be_read_is_written_again(cli, large, tmp_path, out):
    interrupt(large[0], tmp_path, signal.SIGKILL)
    torn, foreign, _ = tmp_path.glob(".out*/*/receipts/*.json")
    torn.write_bytes(torn.read_bytes()[:-9])
    foreign.write_text('[4, [], null]\n[{"size": 4}, [], {}, "fingerprint"]\n')
    assert cli("convert", large[0], out, *OPTIONS, "--json").json["kept"] == 1
    assert_same(exported(out), large[1])


def test_another_option_never_mixes_with_earlier_work(cli, large, tmp_path, out):
    interrupt(large[0], tmp_path, signal.SIGKILL)
    assert cli("convert", large[0], out, *OPTIONS, "--dtype", "bf16", "--json").json["kept"] == 0
    assert_same(exported(out), {name: tensor.bfloat16() for name, tensor in large[1].items()})


def test_abandoned_work_is_listed_and_removed(cli, large, tmp_path, out):
    interrupt(large[0], tmp_path, signal.SIGKILL)
    (found,) = cli("clean", tmp_path, "--json").json["leftovers"]
    assert (found["dest"], found["state"]) == (str(out), "abandoned") and found["size"] > 2**22
    cli("clean", out, "--remove")
    assert not list(tmp_path.glob(".out*"))
