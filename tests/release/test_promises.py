"""What was stored with a release, or written against a release, still works."""

import codecs
import inspect
import json
import shutil
from importlib import import_module
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import ckptcore
from ckptflow.cli import arguments
from tests.release.stored import JOBS, SOURCES, folder_of, job
from tests.support.tensors import assert_same, digests, exported, save_hf, weights

FOLDER = folder_of("0.1.0")
_KEYS = [json.loads((folder_of(release) / "keys.json").read_text()) for release in JOBS]
KEYS = {kind: [key for keys in _KEYS for key in keys[kind]] for kind in ("result", "job")}
EXPORTS = [(release, name) for release, jobs in JOBS.items() for name in jobs]
LLAMAS = [(r, name) for r, name in EXPORTS if JOBS[r][name]["source"] == "llama" and name != "fp8"]


def job_today(release, name, dest):
    """The releases matched this job's `--include` against the stored names. Now it must say so."""
    return job(release, name, dest) | ({"names": "stored"} if name == "renamed" else {})


def content(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def trained_llama(name):
    """The trainer's tensors, cast as the job `name` casts them."""
    tensors = load_file(SOURCES / "llama.safetensors")
    del tensors["lm_head.weight"]
    dtype = {"hf": torch.bfloat16, "edited": torch.float16}.get(name, torch.float32)
    is_kept = name == "edited"
    return {key: t if is_kept and "norm" in key else t.to(dtype) for key, t in tensors.items()}


@pytest.mark.parametrize(("release", "name"), EXPORTS)
def test_its_exports_verify_and_their_job_never_harms_them(cli, out, release, name):
    stored = folder_of(release) / name
    assert cli("verify", shutil.copytree(stored, out), "--json").json["tensors"] > 0
    try:
        assert ckptcore.convert(job_today(release, name, out)).status == "unchanged"
    except ckptcore.StorageError as error:
        assert "--overwrite" in error.remedy
    assert content(out) == content(stored)


@pytest.mark.parametrize("release", JOBS)
def test_a_filter_on_stored_names_is_refused_until_the_job_says_so(out, release):
    shutil.copytree(stored := folder_of(release) / "renamed", out)
    with pytest.raises(ckptcore.OptionError, match="matches nothing"):
        ckptcore.convert(job(release, "renamed", out) | {"overwrite": True})
    assert content(out) == content(stored)
    ckptcore.convert(job_today(release, "renamed", out) | {"overwrite": True})
    assert_same(exported(out), exported(stored))


@pytest.mark.parametrize(
    ("release", "name"),
    [pytest.param(*e, marks=[pytest.mark.slow] if e[1] == "t5" else []) for e in EXPORTS],
)
def test_overwrite_exports_its_jobs_again(tmp_path, out, release, name):
    shutil.copytree(folder_of(release) / name, out)
    ckptcore.convert(job_today(release, name, out) | {"overwrite": True})
    ckptcore.convert(job_today(release, name, tmp_path / "fresh"))
    assert content(out) == content(tmp_path / "fresh")


def test_an_export_that_would_differ_today_is_not_said_to_load(out):
    """Release 0.1.0 left Mixtral's experts fused."""
    shutil.copytree(FOLDER / "fused", out)
    repeated = ckptcore.convert(job("0.1.0", "fused", out))
    assert (repeated.status, repeated.names, repeated.loads) == ("unchanged", "stored", None)
    assert repeated.tensors == len(exported(out))
    assert "--overwrite" in repeated.messages[-1].remedy


@pytest.mark.parametrize(("release", "name"), LLAMAS)
def test_its_exports_convert_to_the_trainers_tensors(convert, out, release, name):
    convert(folder_of(release) / name)
    assert_same(exported(out), trained_llama(name))


@pytest.mark.parametrize(("release", "name"), LLAMAS)
def test_its_exports_diff_against_their_source(cli, release, name):
    cast = {key for key, t in trained_llama(name).items() if t.dtype != torch.float32}
    arguments = ("diff", SOURCES / "llama", folder_of(release) / name, "--json")
    found = cli(*arguments, code=1 if cast else 0).json
    assert set(found["different"]) - {"lm_head.weight"} == cast


def test_its_quantized_export_converts(convert, out):
    stored = exported(folder := folder_of("0.2.0") / "fp8")
    convert(folder, "--dequantize", "--dtype", "fp32")
    want = {key: t.float() for key, t in stored.items() if not key.endswith("_scale")}
    scaled = [key for key in want if f"{key}_scale" in stored]
    assert len(scaled) == 7
    assert_same(exported(out), want | {k: want[k] * stored[f"{k}_scale"].float() for k in scaled})


@pytest.mark.parametrize("release", JOBS)
@pytest.mark.parametrize("name", ["hf", "dcp", "meta", "colossal", "split"])
def test_its_jobs_write_the_same_weights(out, release, name):
    ckptcore.convert(job(release, name, out))
    got, want = digests(out, "*"), digests(folder_of(release) / name, "*")
    varying = {"ckptflow.json": "", "config.json": ""}
    assert got | varying == want | varying


@pytest.mark.parametrize("name", [name for name in JOBS["0.2.0"] if name not in ("t5", "renamed")])
def test_its_full_job_files_mean_the_same_job(cli, tmp_path, out, name):
    options = job("0.2.0", name, tmp_path / "want")
    ckptcore.convert(options)
    file = folder_of("0.2.0") / "jobs" / f"{name}.json"
    cli("convert", options["source"], out, "--direct", "--config", file)
    got, want = content(out), content(tmp_path / "want")
    manifest = Path("ckptflow.json")
    assert json.loads(got.pop(manifest))["files"] == json.loads(want.pop(manifest))["files"]
    assert got == want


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

    source = SOURCES / "llama"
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
    released = parameters.split()
    assert set(released) <= {parameter.name for parameter in now}
    positional = [p.name for p in now if p.kind is not p.KEYWORD_ONLY][: len(released)]
    assert positional == released[: len(positional)]
    assert all(p.default is not p.empty for p in now if p.name not in released)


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
