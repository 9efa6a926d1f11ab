"""Against a real S3 server."""

import hashlib
import itertools
import json
import os
import random
import shutil
import subprocess
import time

import pytest
import s3fs
import torch

import ckptcore
from ckptcore.storage import retry
from ckptcore.workspace.run import Run
from tests.support import ranks, training
from tests.support.servers import CKPTFLOW, Proxy, process, seaweed, wait_for
from tests.support.tensors import digests, require, save_dcp, weights

OPTIONS = ("--direct", "--max-shard-size", "30MB")


def write_rows(rank, folder):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Shard, distribute_tensor

    tensors = weights(count=3, shape=(3001, 1500)) | {"empty": torch.ones(0)}
    tensors |= {f"small.{name}": t for name, t in weights(count=200, shape=(90, 50)).items()}
    mesh = init_device_mesh("cpu", (3,))
    state = {
        n: distribute_tensor(t, mesh, [Shard(0)], src_data_rank=None) for n, t in tensors.items()
    }
    dcp.save(state, checkpoint_id=folder)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    weed = require(shutil.which("weed"), "needs SeaweedFS on PATH (conda-forge: seaweedfs)")
    with seaweed(tmp_path_factory.mktemp("weed"), weed) as environment:
        yield environment


@pytest.fixture(scope="module")
def fs(server):
    endpoint = server["AWS_ENDPOINT_URL"]
    return s3fs.S3FileSystem(
        key="KEY", secret="SECRET", endpoint_url=endpoint, use_listings_cache=False
    )


@pytest.fixture(scope="module")
def local(fs, tmp_path_factory):
    """The source, also as s3://bucket/rows, and the files that a local run makes of it."""
    folder = tmp_path_factory.mktemp("rows")
    ranks.run(write_rows, 3, folder / "in")
    fs.put(str(folder / "in"), "bucket/rows", recursive=True)
    ckptcore.convert({"source": folder / "in", "dest": folder / "out", "max_shard_size": "30MB"})
    return folder


@pytest.fixture
def proxy(server, monkeypatch):
    """Our side reaches the server through this."""
    with Proxy(server["AWS_ENDPOINT_URL"]) as proxy:
        for name, value in (server | {"AWS_ENDPOINT_URL": proxy.url}).items():
            monkeypatch.setenv(name, value)
        s3fs.S3FileSystem.clear_instance_cache()
        monkeypatch.setattr(retry, "FIRST_WAIT", 0.001)
        yield proxy


def stored(fs, folder):
    names = [name for name in fs.find(folder) if name.endswith(".safetensors")]
    return {
        name.rpartition("/")[2]: hashlib.sha256(fs.cat_file(name)).hexdigest() for name in names
    }


def objects(fs, prefix):
    listed = fs.call_s3("list_objects_v2", Bucket="bucket", Prefix=prefix).get("Contents", [])
    return [item["Key"] for item in listed if not item["Key"].endswith("/")]


def uploads(fs):
    return fs.call_s3("list_multipart_uploads", Bucket="bucket").get("Uploads", [])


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
def test_a_failed_upload_publishes_nothing_and_is_resumed(cli, fs, local, proxy, failing):
    def fault(method, path):
        return (
            500 if method == "PUT" and failing in path.replace("partNumber", "uploadId") else None
        )

    proxy.fault = fault
    cli("convert", "s3://bucket/rows", "s3://bucket/failed", *OPTIONS, code=5)
    assert not objects(fs, "failed") and not uploads(fs)
    proxy.fault = lambda *_: None
    result = cli("convert", "s3://bucket/rows", "s3://bucket/failed", *OPTIONS, "--json").json
    assert result["kept"] == 3 or "uploadId" in failing
    assert stored(fs, "bucket/failed") == digests(local / "out")
    fs.rm("bucket/failed", recursive=True)


def test_a_refusal_is_not_retried(cli, local, proxy, out):
    tries = itertools.count()
    proxy.fault = lambda method, path: 403 if ".metadata" in path and next(tries) >= 0 else None
    cli("convert", "s3://bucket/rows", out, "--direct", code=5)
    assert next(tries) == 1


def test_locks_and_a_killed_run(cli, fs, local, proxy, tmp_path):
    arguments = ("convert", "s3://bucket/rows", "s3://bucket/raced", *OPTIONS)
    with Run(ckptcore.Job(source="s3://bucket/rows", dest="s3://bucket/raced")):
        assert "another run is writing it" in cli(*arguments, code=5).err
    proxy.fault = lambda method, path: 503 if "partNumber=2" in path else None
    with process([CKPTFLOW, *arguments], tmp_path / "log") as child:
        wait_for(lambda: uploads(fs))
        child.kill()
    assert not objects(fs, "raced")
    proxy.fault = lambda *_: None
    assert "abandoned" in cli("clean", "s3://bucket").out
    lock = "bucket/.raced.ckptflow/lock.7"
    fs.pipe_file(lock, json.dumps(["x", "another machine", 1, time.time()]).encode())
    assert "its lock ends in" in cli(*arguments, code=5).err
    fs.pipe_file(lock, json.dumps(["x", "another machine", 1, time.time() - 61]).encode())
    cli(*arguments)
    assert stored(fs, "bucket/raced") == digests(local / "out")
    assert not uploads(fs) and not objects(fs, ".raced")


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
