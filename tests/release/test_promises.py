"""What was stored with release 0.1.0, or written against it, still works."""

import codecs
import inspect
import json
import shutil
from importlib import import_module

import pytest
import torch
from safetensors.torch import load_file

import ckptcore
from ckptflow.cli import arguments
from tests.release.stored import FOLDER, JOBS, job
from tests.support.tensors import assert_same, digests, exported, save_hf, weights

KEYS = json.loads((FOLDER / "keys.json").read_text())
TARGETS = ["hf", "dcp", "meta", "colossal"]


@pytest.mark.parametrize("name", JOBS)
def test_its_exports_verify_and_are_unchanged_by_their_job(cli, out, name):
    cli("verify", shutil.copytree(FOLDER / name, out))
    assert ckptcore.convert(job(name, out)).status == "unchanged"
    assert digests(out, "*") == digests(FOLDER / name, "*")


@pytest.mark.parametrize("name", TARGETS)
def test_its_exports_read_back(convert, out, name):
    convert(FOLDER / name)
    want = load_file(FOLDER / "sources" / "llama.safetensors")
    del want["lm_head.weight"]
    dtype = torch.bfloat16 if name == "hf" else torch.float32
    assert_same(exported(out), {key: tensor.to(dtype) for key, tensor in want.items()})


@pytest.mark.parametrize("name", [*TARGETS, "split", "renamed"])
def test_its_jobs_write_the_same_files(out, name):
    ckptcore.convert(job(name, out))
    got, want = digests(out, "*"), digests(FOLDER / name, "*")
    assert got | {"ckptflow.json": ""} == want | {"ckptflow.json": ""}


@pytest.mark.parametrize("name", ["fused", "t5"])
def test_stored_names_give_its_files_where_the_default_is_corrected(tmp_path, out, name):
    ckptcore.convert(job(name, out) | {"names": "stored"})
    assert digests(out, "[cm]o*") == digests(FOLDER / name, "[cm]o*")
    old = shutil.copytree(FOLDER / name, tmp_path / "old")
    repeated = ckptcore.convert(job(name, old))
    assert (repeated.names, repeated.loads) == ("stored", None)
    assert "--overwrite corrects it" in repeated.warnings[-1]
    repeated = ckptcore.convert(job(name, old) | {"names": "stored"})
    assert (repeated.status, repeated.warnings) == ("unchanged", [])


YAML = "To: HF\nmax-shard-size: 1 KiB\n--dtype: Half\nrename: {layer: é}\nexclude: 'layer2*'\n"
JSON = '{"to": "hf", "dtype": "torch.float16", "rename": ["layer=é"], "exclude": ["layer2*"]}'
TOML = 'dtype = "f16"\r\nrename = "layer=é"\r\nexclude = ["layer2*"]\r\ncheck_finite = true\r\n'


@pytest.mark.parametrize(
    ("mark", "encoding"),
    [
        (b"", "utf-8"),
        (codecs.BOM_UTF8, "utf-8"),
        (codecs.BOM_UTF16_LE, "utf-16-le"),
        (codecs.BOM_UTF16_BE, "utf-16-be"),
    ],
)
@pytest.mark.parametrize("kind", ["yaml", "json", "toml"])
def test_its_job_files(convert, tmp_path, out, kind, mark, encoding):
    text = {"yaml": YAML, "json": JSON, "toml": TOML}[kind]
    (file := tmp_path / f"job.{kind}").write_bytes(mark + text.encode(encoding))
    convert(save_hf(weights(), tmp_path / "in"), "--config", file)
    want = {name.replace("layer", "é"): t.half() for name, t in weights(count=2).items()}
    assert_same(exported(out), want)


@pytest.mark.parametrize(
    "line",
    [
        "convert a b --direct --dry-run --json --config f --to hf --select all --include g "
        "--exclude g --rename a=b --dtype bf16 --split-experts --no-split-experts "
        "--max-shard-size 1GB --file-map f --assets d --diff p --lora p --average p:2 --ranks 2 "
        "--sharding f --replicas first --verify model --reference-logits f --check-finite "
        "--no-check-finite --within d --workers 2 --memory 1GB --dask x --overwrite --no-overwrite",
        "inspect a --json",
        "verify a --json",
        "diff a b --select all --json",
        "clean a --remove --json",
        "notify a --name n --config f --json",
        "serve --source-root a --dest-root b --port 1 --config f --sweep off --audit off --newest "
        "--wait 1 --settle 1 --limit 1",
        "demo --folder f",
    ],
)
def test_its_flags(line):
    assert arguments.parse(line.split()).command == line.split()[0]


def test_its_json_keys(cli, convert, tmp_path, out):
    def has(found, keys):
        assert set(keys.split()) <= set(found)
        return found

    source = FOLDER / "sources" / "llama"
    result = has(convert(source, "--json").json, " ".join(KEYS["result"]))
    has(result["savings"], "replica_bytes tied_bytes")
    has(result["files"][0], "name size tensors")
    has(result["seconds"], "plan dedup write consolidate verify publish")
    has(cli("verify", out, "--json").json, "status dest files tensors size")
    has(cli("verify", tmp_path / "no", "--json", code=4).json, "status error exit_code")
    has(cli("clean", tmp_path, "--json").json, "leftovers")
    found = cli("inspect", source, "--json").json
    has(found, "source format ranks files size selection warnings tensors values")
    has(found["selection"], "tensors size notes")
    has(found["tensors"]["model.lm_head.weight"], "dtype shape size")
    found = cli("diff", source, FOLDER / "hf", "--json", code=1).json
    has(found, "equal notes identical only_in_a only_in_b different")
    has(found["different"]["model.norm.weight"], "shapes dtypes max_difference")
    old, new = (json.loads((f / "ckptflow.json").read_text()) for f in (FOLDER / "hf", out))
    for before, now in ((old, new), (old["job"], new["job"]), (old["source"], new["source"])):
        has(now, " ".join(before))


@pytest.mark.parametrize(
    ("entry", "parameters"),
    [
        ("ckptcore:convert", "job"),
        ("ckptcore:open_checkpoint", "url select"),
        (
            "ckptcore:load_into",
            "state_dict url threads mode resize strict select assets sharding rank",
        ),
        ("ckptflow.client:notify", "source name options timeout"),
        ("ckptflow.flows.convert:convert", "job"),
        ("ckptflow.flows.event:on_training_finished", "payload site"),
        ("ckptflow.flows.sweep:sweep", "site"),
        ("ckptflow.flows.audit:audit", "site"),
    ],
)
def test_its_functions_and_flows(entry, parameters):
    module, name = entry.split(":")
    found = getattr(import_module(module), name)
    now = list(inspect.signature(getattr(found, "fn", found)).parameters.values())
    count = len(parameters.split())
    assert [parameter.name for parameter in now[:count]] == parameters.split()
    assert all(parameter.default is not parameter.empty for parameter in now[count:])


def test_its_classes_and_a_deployments_site():
    from ckptflow.flows.sweep import sweep

    errors = ("OptionError", "SourceError", "VerificationError", "StorageError")
    assert [getattr(ckptcore, name).exit_code for name in errors] == [2, 3, 4, 5]
    assert all(issubclass(getattr(ckptcore, name), ckptcore.CkptError) for name in errors)
    assert issubclass(import_module("ckptflow.client").NotifyError, Exception)
    assert set(KEYS["job"]) <= set(ckptcore.Job.model_fields)
    specs = {
        "a": ckptcore.ChunkSpec(dim=0, placements=["rank:0", "w"]),
        "b": ckptcore.GridSpec(dims=[0, 1], parts=[1, 2]),
        "c": ckptcore.FlatSpec(flat=["rank:0", "rank:1"], offsets=[0, 3]),
        "d": ckptcore.ReplicateSpec(replicate="all"),
    }
    assert ckptcore.Sharding(ranks=2, workers=["v", "w"], tensors=specs).tensors == specs
    defaults = json.loads((FOLDER / "hf" / "ckptflow.json").read_text())["job"]
    del defaults["source"]
    site = {"source_root": "/a", "dest_root": "/b", "defaults": defaults, "newest_only": True}
    site |= {"wait_seconds": 1, "settle_seconds": 1}
    assert sweep.validate_parameters({"site": site})["site"].defaults.dtype == "bf16"
