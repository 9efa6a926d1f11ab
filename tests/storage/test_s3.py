"""Against a real S3 server."""

import hashlib
import itertools
import json
import os
import random
import signal
import subprocess
import threading
import time
from urllib.parse import unquote

import pytest
import torch
from safetensors.torch import load_file

import ckptcore
from ckptcore.workspace.run import Run
from tests.support import ranks, training
from tests.support.models import config_in
from tests.support.quantized import in_fp8, plain, wide
from tests.support.servers import CKPTFLOW, process, wait_for
from tests.support.tensors import (
    FIXTURES,
    assert_same,
    digests,
    exported,
    load_dcp,
    save_dcp,
    save_hf,
    weights,
)
from tests.support.wide_dcp import save_tiles, tiles

OPTIONS = ("--direct", "--max-shard-size", "30MB")


def tensors_of_rows():
    tensors = weights(count=3, shape=(3001, 1500)) | {"empty": torch.ones(0)}
    return tensors | {f"small.{n}": t for n, t in weights(count=200, shape=(90, 50)).items()}


def write_rows(rank, folder):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Shard, distribute_tensor

    mesh = init_device_mesh("cpu", (3,))
    state = {
        name: distribute_tensor(tensor, mesh, [Shard(0)], src_data_rank=None)
        for name, tensor in tensors_of_rows().items()
    }
    dcp.save(state, checkpoint_id=folder)


@pytest.fixture(scope="module")
def local(fs, tmp_path_factory):
    """The source, also as s3://bucket/rows, and the files that a local run makes of it."""
    folder = tmp_path_factory.mktemp("rows")
    ranks.run(write_rows, 3, folder / "in")
    fs.put(str(folder / "in"), "bucket/rows", recursive=True)
    ckptcore.convert({"source": folder / "in", "dest": folder / "out", "max_shard_size": "30MB"})
    assert_same(exported(folder / "out"), tensors_of_rows())
    return folder


@pytest.fixture(scope="module")
def small(fs, tmp_path_factory):
    """A source that needs no ranks, also as s3://bucket/small."""
    source = save_dcp(weights(), tmp_path_factory.mktemp("small") / "in")
    fs.put(str(source), "bucket/small", recursive=True)
    return source


def stored(fs, folder):
    names = [name for name in fs.find(folder) if name.endswith(".safetensors")]
    return {
        name.rpartition("/")[2]: hashlib.sha256(fs.cat_file(name)).hexdigest() for name in names
    }


def objects(fs, prefix):
    listed = fs.call_s3("list_objects_v2", Bucket="bucket", Prefix=prefix).get("Contents", [])
    return [item["Key"] for item in listed if not item["Key"].endswith("/")]


def uploads(fs, folder):
    listed = fs.call_s3("list_multipart_uploads", Bucket="bucket").get("Uploads", [])
    return [upload for upload in listed if folder in upload["Key"]]


@pytest.mark.slow
def test_s3_to_s3_equals_local_and_reads_the_source_once(cli, fs, local, proxy):
    cli("convert", "s3://bucket/rows", "s3://bucket/plain [1]", *OPTIONS)
    assert stored(fs, "bucket/plain [1]") == digests(local / "out")
    reads = [size for method, path, size, _ in proxy.log if method == "GET" and "/rows/" in path]
    assert 1 <= sum(reads) / sum(f.stat().st_size for f in (local / "in").iterdir()) * 1.001 < 1.1
    assert len(reads) < 100  # for 609 chunks
    published = [path for method, path, *_ in proxy.log if method == "PUT" and "/plain" in path]
    assert [path.rpartition("/")[2] for path in published[-2:]] == [
        "model.safetensors.index.json",
        "ckptflow.json",
    ]
    assert not objects(fs, ".plain")
    copied = [path for _, path, _, headers in proxy.log if "x-amz-copy-source" in headers]
    assert copied and not any(path.endswith(".safetensors") for path in copied)
    cli("verify", "s3://bucket/plain [1]")
    assert (
        cli("convert", "s3://bucket/rows", "s3://bucket/plain [1]", *OPTIONS, "--json").json[
            "status"
        ]
        == "unchanged"
    )
    cli(
        "convert",
        "s3://bucket/rows",
        "s3://bucket/plain [1]",
        "--direct",
        "--overwrite",
        "--verify",
        "source",
    )
    assert list(stored(fs, "bucket/plain [1]")) == ["model.safetensors"]


@pytest.mark.slow
def test_through_dropped_connections_and_503s(cli, fs, local, proxy):
    chance, faults = random.Random(0), []

    def fault(method, path):
        faults.append(chance.choice([503, "drop", "cut", "lose", *[None] * 16]))
        return faults[-1]

    proxy.fault = fault
    cli("convert", "s3://bucket/rows", "s3://bucket/flaky", *OPTIONS)
    assert {503, "drop", "cut", "lose"} <= set(faults)
    assert stored(fs, "bucket/flaky") == digests(local / "out")


@pytest.mark.parametrize(
    "failing", ["00003.safetensors?uploadId", "/bucket/failed/model.safetensors.index"]
)
@pytest.mark.slow
def test_a_failed_upload_leaves_nothing_that_loads_and_is_resumed(cli, fs, local, proxy, failing):
    def fault(method, path):
        return (
            500 if method == "PUT" and failing in path.replace("partNumber", "uploadId") else None
        )

    proxy.fault = fault
    cli("convert", "s3://bucket/rows", "s3://bucket/failed", *OPTIONS, code=5)
    assert all("-of-00003.safetensors" in key for key in objects(fs, "failed"))
    assert not uploads(fs, "failed")
    proxy.fault = lambda *_: None
    proxy.log.clear()
    cli("convert", "s3://bucket/rows", "s3://bucket/failed", *OPTIONS)
    assert any("partNumber" in path for _, path, *_ in proxy.log) == ("uploadId" in failing)
    assert stored(fs, "bucket/failed") == digests(local / "out")
    fs.rm("bucket/failed", recursive=True)


def test_a_refusal_is_not_retried(cli, small, proxy, out):
    tries = itertools.count()
    proxy.fault = lambda method, path: 403 if ".metadata" in path and next(tries) >= 0 else None
    cli("convert", "s3://bucket/small", out, "--direct", code=5)
    assert next(tries) == 1


def test_a_small_model_from_s3_to_s3_past_a_lock_and_faults(cli, convert, fs, small, proxy, out):
    arguments = ("convert", "s3://bucket/small", "s3://bucket/copied", "--direct")
    with Run(ckptcore.Job(source="s3://bucket/small", dest="s3://bucket/copied")):
        assert "another run is writing it" in cli(*arguments, code=5).err
    faults = [503, "drop"]
    proxy.fault = lambda _, path: faults.pop() if faults and ".distcp" in path else None
    cli(*arguments)
    assert not faults and not objects(fs, ".copied")
    convert(small)
    assert_same(exported(out), weights())
    assert stored(fs, "bucket/copied") == digests(out)


@pytest.mark.slow
def test_locks_and_a_killed_run(cli, fs, local, proxy, tmp_path):
    arguments = ("convert", "s3://bucket/rows", "s3://bucket/raced", *OPTIONS)
    with Run(ckptcore.Job(source="s3://bucket/rows", dest="s3://bucket/raced")):
        assert "another run is writing it" in cli(*arguments, code=5).err
    proxy.fault = lambda method, path: 503 if "partNumber=2" in path else None
    with process([CKPTFLOW, *arguments], tmp_path / "log") as child:
        wait_for(lambda: len({p for _, p, *_ in proxy.log if "partNumber=1" in p}) == 3)
        child.kill()
    assert uploads(fs, "raced") and not objects(fs, "raced")
    proxy.fault = lambda *_: None
    assert "abandoned" in cli("clean", "s3://bucket").out
    lock = "bucket/.raced.ckptflow/lock.7"
    fs.pipe_file(lock, json.dumps(["x", "another machine", 1, time.time()]).encode())
    assert "its lock ends in" in cli(*arguments, code=5).err
    fs.pipe_file(lock, json.dumps(["x", "another machine", 1, time.time() - 61]).encode())
    cli(*arguments)
    assert stored(fs, "bucket/raced") == digests(local / "out")
    assert not uploads(fs, "raced") and not objects(fs, ".raced")


@pytest.mark.slow
def test_assets_from_s3_and_a_remote_model_check(fs, server, tmp_path):
    model = training.llama()
    fs.pipe_file("bucket/assets/config.json", model.config.to_json_string().encode())
    fs.pipe_file("bucket/assets/merges.txt", b"")
    source = save_dcp(model.state_dict(), tmp_path / "in")
    command = [CKPTFLOW, "convert", source, "s3://bucket/checked", "--direct", "--verify", "model"]
    subprocess.run(
        [*command, "--assets", "s3://bucket/assets"], env=os.environ | server, check=True
    )
    assert fs.size("bucket/checked/merges.txt") == 0
    fs.get("bucket/checked", str(tmp_path / "fetched"), recursive=True)
    assert_same(exported(tmp_path / "fetched"), model.state_dict())


@pytest.mark.slow
def test_what_r2_and_older_minio_insist_on(cli, fs, local, proxy):
    for _ in range(2):
        cli("convert", "s3://bucket/rows", "s3://bucket/strict", "--direct", "--overwrite")
    sizes = {
        int(path.rpartition("partNumber=")[2].split("&")[0]): int(headers["Content-Length"])
        for _, path, _, headers in proxy.log
        if "partNumber" in path
    }
    assert len(sizes) > 3 and len({sizes[number] for number in range(1, len(sizes))}) == 1
    deletes = [headers for _, path, _, headers in proxy.log if path.endswith("?delete")]
    assert deletes and all("Content-MD5" in headers for headers in deletes)


@pytest.mark.slow
def test_rights_that_are_missing(cli, fs, local, proxy):
    arguments = ("convert", "s3://bucket/rows", "s3://bucket/rights/model", *OPTIONS, "--overwrite")
    proxy.fault = lambda method, path: 403 if method == "GET" and "uploads" in path else None
    cli(*arguments)
    before = stored(fs, "bucket/rights/model")
    proxy.fault = lambda method, path: 403 if method == "PUT" and "/rights/model/" in path else None
    assert "s3:PutObject" in cli(*arguments, "--dtype", "bf16", code=5).err
    assert stored(fs, "bucket/rights/model") == before == digests(local / "out")

    fs.pipe_file("bucket/rights/secret/file", b"1")
    fs.pipe_file("bucket/rights/z/.old.ckptflow/lock.1", json.dumps(["", "far", 1, 0]).encode())
    proxy.fault = lambda method, path: 403 if "secret" in path else None
    outcome = cli("clean", "s3://bucket/rights")
    assert "s3:ListBucket" in outcome.err and ".old.ckptflow" in outcome.out


@pytest.mark.slow
def test_a_copy_that_arrives_empty_is_not_called_published(cli, fs, local, proxy):
    def empty_once_copied(method, path):
        if path.endswith("/hollow/model.safetensors.index.json"):
            if "PUT" in seen:
                fs.pipe_file("bucket/hollow/model.safetensors.index.json", b"")
            seen.add(method)

    seen = set()

    arguments = ("convert", "s3://bucket/rows", "s3://bucket/hollow", *OPTIONS)
    proxy.fault = empty_once_copied
    assert "did not arrive" in cli(*arguments, code=5).err
    assert "hollow/ckptflow.json" not in objects(fs, "hollow")
    proxy.fault = lambda *_: None
    cli(*arguments)
    assert stored(fs, "bucket/hollow") == digests(local / "out")
    index = "model.safetensors.index.json"
    assert fs.cat_file(f"bucket/hollow/{index}") == (local / "out" / index).read_bytes()


@pytest.mark.slow
def test_sigterm_is_obeyed_while_the_store_hangs(local, proxy, tmp_path):
    hanging, ended = threading.Event(), threading.Event()

    def hang(method, path):
        if "partNumber" in path or hanging.is_set():
            hanging.set()
            ended.wait()
            return "drop"

    proxy.fault = hang
    command = [CKPTFLOW, "convert", "s3://bucket/rows", "s3://bucket/hung", *OPTIONS]
    try:
        with process(command, tmp_path / "log") as child:
            wait_for(hanging.is_set)
            child.terminate()
            assert child.wait(50) == 128 + signal.SIGTERM  # before the client's own timeout
    finally:
        ended.set()


@pytest.mark.parametrize("scheme", ["block", "channel"])
@pytest.mark.slow
def test_quantizing_and_dequantizing_fetch_their_source_once(cli, fs, proxy, tmp_path, out, scheme):
    wide("llama", hidden_size=384, intermediate_size=5120).save_pretrained(tmp_path / "in")
    options = ("--quantize", f"fp8-{scheme}"), ("--dequantize",)
    for source, dest, option in zip(
        (tmp_path / "in", out), (out, tmp_path / "back"), options, strict=True
    ):
        fs.put(str(source), prefix := f"bucket/{scheme}{option[0]}", recursive=True)
        cli("convert", f"s3://{prefix}", dest, "--direct", *option)
        reads = [size for method, path, size, _ in proxy.log if method == "GET" and prefix in path]
        assert 1 <= sum(reads) / (source / "model.safetensors").stat().st_size < 1.2
    assert_same(exported(tmp_path / "back"), plain(in_fp8(exported(tmp_path / "in"), scheme)))


def test_the_search_for_a_grid_fetches_its_sample_once(cli, convert, fs, proxy, tmp_path, out):
    wide("llama", intermediate_size=1024).save_pretrained(tmp_path / "plain")
    convert(tmp_path / "plain", *(fp8 := ("--quantize", "fp8-channel")), dest=tmp_path / "base")
    convert(tmp_path / "base", "--dequantize", "--dtype", "fp32", dest=tmp_path / "on-grid")
    torch.manual_seed(0)
    tuned = {n: t + 1e-4 * torch.randn_like(t) for n, t in exported(tmp_path / "on-grid").items()}
    save_hf(tuned, tmp_path / "tuned", config_in(tmp_path / "on-grid"))
    fs.put(str(tmp_path / "tuned"), "bucket/tuned", recursive=True)
    assert (
        "Rounded stochastically" in cli("convert", "s3://bucket/tuned", out, "--direct", *fp8).out
    )
    assert sum(method == "GET" and ".safet" in path for method, path, *_ in proxy.log) < 20
    convert(tmp_path / "tuned", *fp8, dest=tmp_path / "from-disk")
    assert_same(exported(out), exported(tmp_path / "from-disk"))


@pytest.mark.slow
def test_column_shards_of_many_ranks_are_fetched_once(cli, fs, proxy, tmp_path, out):
    tensors = weights(count=1, shape=(2048, 2048))
    (spec := tmp_path / "spec.yaml").write_text(
        "ranks: 128\ntensors: {'*': {dims: [1], parts: [128]}}\n"
    )
    options = ("--direct", "--to", "dcp", "--sharding", spec)
    cli("convert", save_dcp(tensors, tmp_path / "in"), tmp_path / "columns", *options)
    fs.put(str(tmp_path / "columns"), "bucket/columns", recursive=True)
    cli("convert", "s3://bucket/columns", out, "--direct")
    assert_same(exported(out), tensors)
    reads = [size for method, path, size, _ in proxy.log if method == "GET" and ".distcp" in path]
    assert len(reads) <= 128 and sum(reads) < 1.1 * tensors["layer0.weight"].nbytes


@pytest.mark.parametrize("fault", [None, "encrypt", "flip"])
def test_a_large_file_is_downloaded_again_unless_its_etag_proves_it(
    cli, fs, proxy, tmp_path, fault
):
    source, dest = save_dcp(weights(shape=(1024, 1500)), tmp_path / "in"), f"bucket/etag-{fault}"
    proxy.fault = lambda method, path: (
        fault if "partNumber=2" in path and "/.etag" in path else None
    )
    outcome = cli("convert", source, f"s3://{dest}", "--direct", code=4 if fault == "flip" else 0)
    reads = [size for method, path, size, _ in proxy.log if method == "GET" and ".safet" in path]
    assert (sum(reads) > 18e6) == bool(fault)
    if fault == "flip":
        assert "layer1.weight have changed" in outcome.err and not objects(fs, "etag-flip/")
    else:
        fs.get(dest, str(tmp_path / "got"), recursive=True)
        assert_same(exported(tmp_path / "got"), weights(shape=(1024, 1500)))


def test_many_small_chunks_from_a_store(cli, fs, proxy, tmp_path, out):
    tensors = weights(count=5, shape=(1200, 700))
    save_tiles(((name, tiles(t, (15, 2))) for name, t in tensors.items()), tmp_path / "in")
    fs.put(str(tmp_path / "in"), "bucket/tiles", recursive=True)
    cli("convert", "s3://bucket/tiles", out, "--direct")
    assert_same(exported(out), tensors)
    assert sum(method == "GET" and ".distcp" in path for method, path, *_ in proxy.log) <= 30
    cli("convert", "s3://bucket/tiles", tmp_path / "dcp", "--direct", "--to", "dcp", "--ranks", 9)
    assert_same(load_dcp(tmp_path / "dcp"), tensors)


def test_rights_on_exactly_the_checkpoints_prefix(convert, fs, proxy, tmp_path, out):
    fixture, prefix = FIXTURES / "megatron-qwen3moe-ep2", "only/iter_0000010/"
    fs.put(str(fixture / "checkpoint/iter_0000010"), f"bucket/{prefix}", recursive=True)
    proxy.fault = lambda method, path: None if prefix in unquote(path) else 403
    convert(f"s3://bucket/{prefix}", "--assets", fixture)
    assert_same(exported(out), load_file(fixture / "expected-hf.safetensors"))


def test_a_card_goes_to_a_store(cli, fs, local, proxy):
    cli("convert", "s3://bucket/rows", "s3://bucket/carded/model", *OPTIONS, "--card")
    assert b"ckptflow" in fs.cat_file("bucket/carded/model/README.md")
    cli("convert", "s3://bucket/rows", "s3://bucket/carded/model", *OPTIONS, "--overwrite")
    assert stored(fs, "bucket/carded/model") == digests(local / "out")
