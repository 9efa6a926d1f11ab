"""Google Cloud Storage and Azure on their emulators, and a store whose URLs name a host."""

import shutil
import sys

import fsspec
import pytest

from ckptcore.storage import parts
from ckptflow.service.servers import free_port
from tests.support.servers import azurite, gcs_emulator, is_listening, process, wait_for
from tests.support.tensors import assert_same, exported, require, save_dcp, weights


@pytest.fixture(params=["gs", "az"])
def root(request, tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp(request.param)
    if request.param == "gs":
        emulator, schemes = gcs_emulator(folder), ("gs", "gcs")
    else:
        program = require(shutil.which("azurite-blob"), "needs Azurite on PATH (npm: azurite)")
        emulator, schemes = azurite(folder, program), ("az", "abfs")
    with emulator as settings:
        for scheme in schemes:
            monkeypatch.setitem(fsspec.config.conf, scheme, settings)
        yield f"{request.param}://bucket"


@pytest.mark.slow
def test_as_destination_and_as_source(cli, root, tmp_path, out):
    tensors = weights(shape=(3000, 1000))
    source, old = save_dcp(tensors, tmp_path / "in"), save_dcp(weights(seed=1), tmp_path / "old")
    cli("convert", source, f"{root}/step", "--direct", "--to", "dcp", "--ranks", 2)
    cli("convert", old, f"{root}/model", "--direct", "--max-shard-size", 100)
    cli("convert", f"{root}/step", f"{root}/model", "--direct", "--overwrite")
    fs, path = fsspec.url_to_fs(root, use_listings_cache=False)
    assert not [name for name in fs.find(path) if ".ckptflow" in name]
    fs.get(f"{path}/model", str(tmp_path / "fetched"), recursive=True)
    assert_same(exported(tmp_path / "fetched"), tensors)
    cli("convert", f"{root}/step", out, "--direct")
    assert_same(exported(out), tensors)


def test_a_url_reaches_the_host_that_it_names(convert, tmp_path, out):
    save_dcp(weights(), tmp_path / "served" / "step")
    port = free_port()
    command = [sys.executable, "-m", "pyftpdlib", "-i", "127.0.0.1", "-p", port, "-d", "served"]
    with process(command, tmp_path / "log", cwd=tmp_path):
        wait_for(lambda: is_listening(port))
        convert(f"ftp://127.0.0.1:{port}/step")
    assert_same(exported(out), weights())


def test_a_password_in_the_url_or_in_fsspecs_configuration(cli, tmp_path, monkeypatch):
    save_dcp(weights(), tmp_path / "served" / "step")
    port, password = free_port(), "Xq7@secret"
    command = [sys.executable, "-m", "pyftpdlib", "-i", "127.0.0.1", "-p", port, "-d", "served"]
    with process([*command, "-u", "me", "-P", password], tmp_path / "log", cwd=tmp_path):
        wait_for(lambda: is_listening(port))
        url = f"ftp://me:{password}@127.0.0.1:{port}/step"
        outcome = cli("convert", url, tmp_path / "a", "--direct", "--json")
        monkeypatch.setitem(fsspec.config.conf, "ftp", {"password": password})
        cli("convert", f"ftp://me@127.0.0.1:{port}/step", tmp_path / "b", "--direct")
    for name in "ab":
        assert_same(exported(tmp_path / name), weights())
    assert outcome.json["source"] == f"ftp://127.0.0.1:{port}/step"
    shown = outcome.out + outcome.err + (tmp_path / "a" / "ckptflow.json").read_text()
    assert "Xq7" not in shown and "secret" not in shown


@pytest.mark.parametrize("size", [1, 5 * 10**9, 10**12])
def test_no_file_has_more_parts_than_s3_takes(size):
    assert size <= 10_000 * parts.part_size(size)
