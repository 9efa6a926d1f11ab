"""Publishing on S3 stops before each of its writes in turn, as if the process had been killed."""

import itertools
import json

import pytest

from tests.support.tensors import save_hf, weights

THEIRS = {"model.safetensors": b"my weights", "config.json": b'{"mine": true}'}


def files(fs, folder):
    found = [name for name in fs.find(folder) if name != folder]  # SeaweedFS keeps empty folders
    data = fs.cat_ranges(found, None, None) if found else []
    return {name.removeprefix(f"{folder}/"): each for name, each in zip(found, data, strict=True)}


def put(fs, folder, contents):
    for name, data in contents.items():
        fs.pipe_file(f"{folder}/{name}", data)


def read(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def cutting_off(dest, number):
    """No request gets through, from the `number`th write since the first that concerns `dest`."""
    writes = []

    def fault(method, path):
        if method not in ("GET", "HEAD") and (writes or path.startswith(f"/{dest}/")):
            is_idle = "/plan/" in path or "/receipts/" in path or "/export/" in path
            writes.extend([] if is_idle else [path])  # those change nothing that is at stake
        return 403 if len(writes) > number else None

    return fault, lambda: len(writes) > number


@pytest.fixture
def models(cli, tmp_path):
    """A source, the options for it, and the files of its export and of an older one."""
    options = ("--direct", "--max-shard-size", 100, "--select", "all")
    for seed, name in enumerate(("new", "old")):
        config = {"model_type": name}
        source = save_hf(weights(seed, count=2 + seed), tmp_path / f"{name}-in", config)
        cli("convert", source, tmp_path / name, *options)
        assert (tmp_path / name / "config.json").exists()
    return tmp_path / "new-in", options, read(tmp_path / "new"), read(tmp_path / "old")


@pytest.mark.slow
@pytest.mark.parametrize("stranger", [False, True])
@pytest.mark.parametrize("overwrite", [False, True])
def test_a_whole_model_is_one_command_away(cli, fs, proxy, models, tmp_path, overwrite, stranger):
    source, options, new, old = models
    options += ("--overwrite",) if overwrite else ()
    outcomes = set()
    for number in itertools.count():
        dest = f"bucket/stops-{overwrite}-{stranger}-{number}/model"
        url = f"s3://{dest}"
        put(fs, dest, old if overwrite else {})
        proxy.fault, was_cut_off = cutting_off(dest, number)
        cli("convert", source, url, *options, code=(0, 5))
        if not was_cut_off():
            break
        proxy.fault = lambda *_: None
        left = {n: data for n, data in files(fs, dest).items() if not n.startswith(".")}
        if "ckptflow.json" in left:
            assert left in (old, new)
        elif {"config.json", "model.safetensors.index.json"} <= left.keys():
            assert any(left | {"ckptflow.json": m["ckptflow.json"]} == m for m in (old, new))
        if stranger:
            # They do not damage a finished export.
            theirs = {n: d for n, d in THEIRS.items() if not {n, "ckptflow.json"} <= left.keys()}
            put(fs, dest, theirs)
            cli("convert", tmp_path / "mistyped", url, *options, code=(3, 5))
            cli("clean", url, "--remove")
            assert files(fs, dest).items() >= theirs.items()
            fs.rm([f"{dest}/{name}" for name in theirs])
        cli("clean", url, "--remove")  # which does not know the source
        left = files(fs, dest)
        assert left in (new, old if overwrite else {}), number
        outcomes.add(left == new)
        assert not files(fs, dest.replace("/model", "/.model.ckptflow"))
    assert number > 8 and outcomes == {False, True}


def test_a_stopped_overwrite_is_finished_by_the_same_command(cli, fs, proxy, models):
    source, options, new, old = models
    put(fs, "bucket/again", old)
    proxy.fault = lambda method, path: (
        403 if "/again/model-00002" in path and method == "PUT" else None
    )
    cli("convert", source, "s3://bucket/again", *options, "--overwrite", code=5)
    proxy.fault = lambda *_: None
    assert "unpublished" in cli("clean", "s3://bucket/again").out
    cli("convert", source, "s3://bucket/again", *options, "--overwrite")
    assert files(fs, "bucket/again") == new


def test_the_journal_of_release_0_1_is_refused_and_nothing_is_removed(cli, fs, proxy, models):
    source, options, new, old = models
    url, staging = "s3://bucket/left/model", "bucket/left/.model.ckptflow"
    put(fs, "bucket/left/model", {n: d for n, d in old.items() if n.endswith(".safetensors")})
    put(fs, f"{staging}/{'0' * 32}-0.1.0/export", new)
    stale_lease = json.dumps(["", "far", 1, 0]).encode()
    put(fs, staging, {"publishing": json.dumps([*old, *new]).encode(), "lock.1": stale_lease})
    before = files(fs, "bucket/left")
    for outcome in (
        cli("convert", source, url, *options, code=5),
        cli("convert", source, url, *options, "--overwrite", code=5),
        cli("clean", url, "--remove", code=5),
        cli("clean", url),
        listed := cli("clean", "s3://bucket/left", "--remove", "--json"),
    ):
        assert f"`ckptflow clean {url} --remove` with ckptflow 0.2.0" in outcome.err
    assert [each["state"] for each in listed.json["leftovers"]] == ["unpublished"]
    assert files(fs, "bucket/left") == before
