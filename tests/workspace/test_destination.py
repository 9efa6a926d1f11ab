import errno
import json
import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

import ckptcore
from ckptcore.stages import write
from ckptcore.storage import linux, lock, mounts
from ckptcore.workspace.run import Run
from tests.support.tensors import (
    FIXTURES,
    assert_same,
    digests,
    exported,
    flip_bit,
    save_dcp,
    save_hf,
    under,
    weights,
)


@pytest.fixture
def source(tmp_path):
    return save_dcp(weights(), tmp_path / "in")


def test_an_empty_folder_and_this_very_export_are_taken(convert, source, out):
    out.mkdir()
    assert convert(source, "--json").json["status"] == "published"
    stamp = (out / "model.safetensors").stat()
    assert convert(source, "--json", "--workers", 1).json["status"] == "unchanged"
    assert os.path.samestat(stamp, (out / "model.safetensors").stat())
    assert "--overwrite" in convert(source, "--dtype", "bf16", code=5).err
    flip_bit(out / "model.safetensors", weights()["layer1.weight"])
    assert "layer1.weight" in convert(source, code=4).err


def test_a_source_saved_again_is_another_export(convert, source, out):
    convert(source)
    times = {path: path.stat() for path in source.iterdir()}
    save_dcp(weights(seed=1), source)
    for path, before in times.items():
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    convert(source, code=5)
    assert_same(exported(out), weights())


@pytest.mark.parametrize("can_exchange", [True, False])
def test_overwriting_leaves_no_stale_file(
    convert, source, tmp_path, out, monkeypatch, can_exchange
):
    if not can_exchange:
        monkeypatch.setattr(linux, "exchange", lambda *_: False)
    save_hf(weights(seed=1), out)
    convert(source, "--overwrite", "--max-shard-size", 100)
    assert not (out / "model.safetensors").exists()
    assert_same(exported(out), weights())
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in", "out"]


def test_the_old_export_stays_until_the_new_one_has_verified(convert, source, tmp_path, out):
    convert(source)
    before = digests(out, "*")
    bad = save_hf(
        {"fine": torch.ones(1), "w": torch.tensor([float("inf")]).bfloat16()}, tmp_path / "bad"
    )
    assert "NaN or Inf: w." in convert(bad, "--overwrite", code=4).err
    assert digests(out, "*") == before


def test_what_overwrite_never_replaces(convert, source, tmp_path, out):
    assert "contains the source" in convert(source, "--overwrite", dest=tmp_path, code=5).err
    assert "contains the source" in convert(source, "--overwrite", dest=source, code=5).err
    out.mkdir()
    (out / "thesis.txt").write_text("mine")
    assert "no checkpoint" in convert(source, "--overwrite", code=5).err
    assert "is a file" in convert(source, "--overwrite", dest=out / "thesis.txt", code=5).err
    save_hf(weights(), out)
    (links := tmp_path / "links").mkdir()
    (links / "model.safetensors").symlink_to(out / "model.safetensors")
    assert "contains the source" in convert(links, "--overwrite", code=5).err
    (out / "checkpoint-500").mkdir()
    assert "checkpoint-500" in convert(source, "--overwrite", code=5).err
    assert (out / "thesis.txt").read_text() == "mine"


def test_a_dry_run_writes_nothing(cli, source, tmp_path):
    result = cli("convert", source, tmp_path / "a" / "b", "--dry-run", "--json").json
    assert (result["status"], result["tensors"]) == ("planned", 3)
    assert list(tmp_path.iterdir()) == [source]


@pytest.mark.parametrize("has_flock", [True, False])
def test_of_two_runs_one_wins(convert, cli, source, tmp_path, out, monkeypatch, has_flock):
    def unsupported(*_):
        raise OSError(38, "Function not implemented")

    if not has_flock:
        monkeypatch.setattr(lock.fcntl, "flock", unsupported)
    with Run(ckptcore.Job(source=source, dest=out)):
        assert "another run is writing it" in convert(source, code=5).err
        assert "in use" in cli("clean", tmp_path, "--remove").out
        assert not out.exists()
    convert(source)
    assert_same(exported(out), weights())


def test_too_little_space_is_refused_before_writing(convert, source, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=100))
    assert "Not enough space" in convert(source, code=5).err
    assert list(tmp_path.iterdir()) == [source]


def after_each_write(monkeypatch, act):
    real = write.write_receipt

    def then_act(folder, file, receipt):
        real(folder, file, receipt)
        act(Path(folder, "export", file))

    monkeypatch.setattr(write, "write_receipt", then_act)


def test_a_source_that_changes_during_the_run_fails_it(convert, source, monkeypatch):
    after_each_write(monkeypatch, lambda *_: save_dcp(weights(seed=1), source))
    assert "changed during the run" in convert(source, code=3).err


def test_a_bad_write_is_caught_by_the_reload(convert, source, monkeypatch):
    after_each_write(monkeypatch, lambda file: flip_bit(file, weights()["layer2.weight"]))
    assert "layer2.weight" in convert(source, code=4).err


def test_the_level_source_catches_a_fault_in_our_own_reading(convert, trained, monkeypatch):
    from ckptcore.formats.dcp import source as dcp

    def shifted(shape, pieces):  # the first two of three shards change places
        if len(pieces) == 3 and pieces[0][1].shape == pieces[1][1].shape:
            pieces = [(pieces[0][0], pieces[1][1]), (pieces[1][0], pieces[0][1]), pieces[2]]
        return real(shape, pieces)

    real = dcp.assemble
    monkeypatch.setattr(dcp, "assemble", shifted)
    assert "as torch loads it" in convert(trained / "checkpoint", "--verify", "source", code=4).err
    convert(trained / "checkpoint")


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda f: (f / "model-00002-of-00003.safetensors").unlink(), "is missing"),
        (lambda f: (f / "model.safetensors").write_bytes(b""), "another save"),
        (lambda f: (f / "ckptflow.json").write_text("{}"), "damaged"),
        (lambda f: (f / "ckptflow.json").write_text('{"format_version": 99}'), "Upgrade"),
        (
            lambda f: flip_bit(
                f / "model.safetensors.index.json", torch.tensor(list(b"layer"), dtype=torch.uint8)
            ),
            "index.json has changed",
        ),
    ],
)
def test_verify_finds_later_damage(convert, cli, source, out, damage, words):
    convert(source, "--max-shard-size", 100)
    assert cli("verify", out, "--json").json["tensors"] == 3
    damage(out)
    assert words in cli("verify", out, code=4).err


def test_an_export_of_format_version_1_still_verifies(cli):
    want = under("model.", load_file(FIXTURES / "colossal-tp2-dp2" / "expected.safetensors"))
    assert cli("verify", FIXTURES / "export-v1", "--json").json["tensors"] == len(want)
    assert_same(exported(FIXTURES / "export-v1"), want)
    compared = FIXTURES / "export-v1", FIXTURES / "colossal-tp2-dp2" / "checkpoint"
    assert cli("diff", *compared, "--json").json["equal"]


def test_the_manifest_has_the_job_and_no_credential(cli, out):
    import fsspec

    data = (save_hf(weights(), out.with_name("in")) / "model.safetensors").read_bytes()
    fsspec.filesystem("memory").pipe_file("/me:hunter2@host/model.safetensors", data)
    result = cli("convert", "memory://me:hunter2@host", out, "--direct", "--dtype", "half")
    text = (out / "ckptflow.json").read_text()
    assert "hunter2" not in text + result.out + result.err
    manifest = json.loads(text)
    assert (manifest["format_version"], manifest["source"]["url"]) == (1, "memory://host")
    assert manifest["job"]["dtype"] == "fp16"


def test_a_store_that_only_streams(cli, tmp_path, out):
    tensors = weights(shape=(3000, 1000))
    source = save_dcp(tensors, tmp_path / "in")
    cli("convert", source, "memory://exports/a", "--direct", "--to", "dcp", "--ranks", 2)
    cli("convert", "memory://exports/a", out, "--direct", "--verify", "source")
    assert_same(exported(out), tensors)


@pytest.mark.parametrize("tensors", ["embeddings.safetensors", "model.safetensors"])
def test_a_project_folder_with_a_tensor_file_is_no_checkpoint(convert, source, out, tensors):
    out.mkdir()
    for name in (tensors, "train.py"):
        (out / name).write_text("mine")
    assert "no checkpoint" in convert(source, "--overwrite", code=5).err
    assert {p.name: p.read_text() for p in out.iterdir()} == {tensors: "mine", "train.py": "mine"}


def test_a_sink_that_recycles_its_pages_writes_the_same(convert, tmp_path, out, monkeypatch):
    monkeypatch.setattr("ckptcore.storage.paging.Paging.recycles", lambda _: True)
    convert(save_dcp(tensors := weights(shape=(1531, 1009)), tmp_path / "in"))
    assert_same(exported(out), tensors)


def test_a_source_that_is_removed_during_the_run_is_the_sources_fault(convert, source, monkeypatch):
    real = write.Workspace.sections
    monkeypatch.setattr(
        write.Workspace, "sections", lambda *a: (shutil.rmtree(source), real(*a))[1]
    )
    assert "was removed during the run" in convert(source, code=3).err


def test_overwrite_spares_what_a_merged_checkpoint_links_to(convert, source, tmp_path, out):
    save_hf(weights(seed=1), out)
    (links := tmp_path / "links").mkdir()
    (links / "model.safetensors").symlink_to(out / "model.safetensors")
    for flag in ("--average", "--diff"):
        assert "contains the source" in convert(source, flag, links, "--overwrite", code=5).err
    assert_same(exported(out), weights(seed=1))


def test_the_old_exports_links_are_not_followed(convert, source, tmp_path, out, monkeypatch):
    def exchange_and_stop(*folders):
        real(*folders)
        raise KeyboardInterrupt

    save_hf(weights(seed=1), out)
    kept, real = digests(save_hf(weights(), tmp_path / "cache")), linux.exchange
    (out / ".cache").mkdir()
    (out / ".cache" / "huggingface").symlink_to(tmp_path / "cache")
    (out / ".gitattributes").symlink_to(tmp_path / "nothing")
    with monkeypatch.context() as patch:
        patch.setattr(linux, "exchange", exchange_and_stop)
        convert(source, "--overwrite", code=130)
    convert(source, "--overwrite")
    assert digests(tmp_path / "cache") == kept
    assert sorted(os.listdir(out)) == ["ckptflow.json", "model.safetensors"]


def test_a_private_destination_stays_private(convert, source, out, monkeypatch):
    out.mkdir(0o700)
    monkeypatch.chdir(out)
    assert "`cd` into it again" in convert(source).err
    assert out.stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize(
    "names",
    [
        ["ckptflow.json", "train.py"],
        ["a.pt", "b.pt", "model.json"],
        ["small/model.safetensors", "large/model.safetensors"],
        ["model.safetensors", "notes.txt"],
        ["model.safetensors", "embeddings.safetensors"],
    ],
)
def test_overwrite_names_what_is_not_one_checkpoints(convert, source, tmp_path, out, names):
    valid = (save_hf(weights(), tmp_path / "hf") / "model.safetensors").read_bytes()
    for path in (out / name for name in names):
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.suffix == ".pt":
            torch.save(weights(), path)
        else:
            path.write_bytes(valid if path.suffix == ".safetensors" else b'{"source": "x"}')
    assert names[1] in convert(source, "--overwrite", code=5).err
    assert all((out / name).exists() for name in names)


def test_a_folder_that_only_has_our_name_is_left(cli, convert, source, tmp_path):
    (theirs := tmp_path / ".out.ckptflow" / "previous").mkdir(parents=True)
    (theirs / "thesis.txt").write_text("mine")
    assert "did not put it there" in cli("clean", tmp_path, "--remove").err
    assert "did not put there" in convert(source, code=5).err
    theirs = theirs.rename(theirs.with_name("drafts"))
    convert(source)
    assert (theirs / "thesis.txt").read_text() == "mine"


@pytest.mark.parametrize("touch", ["chmod", "link", "symlink"])
def test_a_source_that_is_only_touched_is_the_same(convert, source, tmp_path, touch):
    convert(source)
    if touch == "chmod":
        (source / ".metadata").chmod(0o400)
    elif touch == "link":
        os.link(source / "__0_0.distcp", tmp_path / "kept")
    else:
        (source := tmp_path / "latest").symlink_to("in")
    assert convert(source, "--json").json["status"] == "unchanged"


def test_a_chmod_during_the_run_does_not_fail_it(convert, source, out, monkeypatch):
    after_each_write(monkeypatch, lambda *_: (source / "__0_0.distcp").chmod(0o400))
    convert(source)
    assert_same(exported(out), weights())


def failing(number):
    def call(*_, **__):
        raise OSError(number, os.strerror(number))

    return call


def test_a_mounted_bucket_is_refused_with_its_url(convert, source, tmp_path, monkeypatch):
    (table := tmp_path / "mounts").write_text(f"models {tmp_path} fuse.gcsfuse rw 0 0\n")
    monkeypatch.setattr(mounts, "TABLE", str(table))
    monkeypatch.setattr(os, "rename", failing(errno.EMFILE))
    assert "gs://models/out" in convert(source, code=5).err
    assert sorted(os.listdir(tmp_path)) == ["in", "mounts"]


def test_a_container_that_cannot_chown(convert, source, out, monkeypatch):
    out.mkdir()
    monkeypatch.setattr(os, "chown", failing(errno.EINVAL))
    convert(source)
    assert_same(exported(out), weights())


def test_an_export_on_a_read_only_disk_can_be_repeated(convert, source, tmp_path, monkeypatch):
    def mkdir(path, *more):
        (failing(errno.EROFS) if str(path).startswith(str(tmp_path)) else real)(path, *more)

    convert(source)
    real = os.mkdir
    monkeypatch.setattr(os, "mkdir", mkdir)
    assert convert(source, "--json").json["status"] == "unchanged"
    assert "Read-only" in convert(source, "--overwrite", code=5).err


def test_a_file_that_is_emptied_after_verifying_is_not_published(convert, source, out, monkeypatch):
    def check_free(job):
        (staged,) = out.parent.glob(".out*/*/export/model.safetensors")
        staged.write_bytes(b"")
        return {}

    monkeypatch.setattr(
        "ckptcore.stages.publish.destination", SimpleNamespace(check_free=check_free)
    )
    assert "changed or vanished" in convert(source, code=5).err and not out.exists()
