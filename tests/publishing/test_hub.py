"""Publishing to a Hub on loopback, and reading from it, with the real client library."""

import json
import os
import subprocess
import sys
import threading

import pytest
import torch
import yaml
from peft import LoraConfig, get_peft_model

from tests.conftest import Outcome
from tests.support import models, training
from tests.support.hub import READER, Refusal, running_hub
from tests.support.servers import CKPTFLOW, process, wait_for
from tests.support.tensors import assert_same, exported

DEST, SHARDS = "hf://me/model", ("--max-shard-size", "6KB")
LOAD = """
import sys, torch, transformers
exec(sys.argv[1].split("```python")[1].split("```")[0])
torch.save(model.state_dict(), sys.argv[2])
"""


@pytest.fixture
def hub(tmp_path):
    with running_hub(tmp_path / "hf") as hub:
        yield hub


@pytest.fixture
def run(hub, tmp_path):
    """The library reads its settings when it is imported, so each command is a process."""

    def run(*arguments, code=0, **settings):
        command = [CKPTFLOW, *map(str, arguments), *["--direct"] * (arguments[0] == "convert")]
        environment = os.environ | hub.environment | settings
        done = subprocess.run(
            command, env=environment, cwd=tmp_path, capture_output=True, text=True
        )
        assert done.returncode == code, done.stderr
        return Outcome(code, done.stdout, done.stderr)

    return run


@pytest.fixture
def step(tmp_path):
    return models.step(tmp_path / "secret-project" / "step-3", training.llama())


def as_files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def commits(hub, branch="main"):
    return len(hub.repos["me/model"].branches[branch]) - 1  # the first is the Hub's own


def uploads(hub):
    return [path for method, path in hub.log if method == "PUT"]


def test_kill_repeat_overwrite_and_load(hub, run, step, tmp_path):
    release = threading.Event()
    hub.before = lambda method, _: method == "PUT" and len(uploads(hub)) > 4 and release.wait()
    command = [CKPTFLOW, "convert", step, DEST, "--direct", *SHARDS]
    with process(command, tmp_path / "log", **hub.environment) as child:
        wait_for(lambda: len(list(tmp_path.rglob("*.uploaded"))) > 4)
        child.kill()
    release.set()
    repo, early = hub.repos["me/model"], set(uploads(hub))
    assert repo.is_private and commits(hub) == 0
    assert "abandoned" in run("clean", DEST).out

    hub.log.clear()
    assert run("convert", step, DEST, *SHARDS, "--json").json["kept"] > 4
    assert commits(hub) == 1 and uploads(hub) and len(early & set(uploads(hub))) < 5
    assert run("convert", step, DEST, *SHARDS, "--json").json["status"] == "unchanged"
    run("verify", DEST)
    assert commits(hub) == 1

    own = {"notes.txt": b"mine", "evals/scores.json": b"{}", "probe.pth": b"mine too"}
    repo.commit("main", own)
    later = models.step(tmp_path / "step-4", model := training.llama(seed=1))
    assert "--overwrite" in run("convert", later, DEST, code=5).err
    run("convert", later, DEST, "--overwrite")
    assert commits(hub) == 3 and own.items() <= repo.files().items()
    assert [name for name in repo.files() if "safetensors" in name] == ["model.safetensors"]
    run("verify", DEST)
    loading = [sys.executable, "-c", LOAD, repo.files()["README.md"].decode(), tmp_path / "got.pt"]
    subprocess.run(loading, env=os.environ | hub.environment, check=True)
    assert_same(torch.load(tmp_path / "got.pt"), model.state_dict())
    assert not list((tmp_path / "hf").rglob("export"))


def test_uploaded_files_leave_the_disk(hub, run, tmp_path):
    source, most = models.step(tmp_path / "in", training.llama(intermediate_size=8192)), []

    def measure(method, path):
        files = (tmp_path / "hf").rglob("export/*.safetensors")
        most.append(sum(file.stat().st_blocks * 512 for file in files if "/commit/" in path))

    hub.before = measure
    said = run("convert", source, DEST, "--max-shard-size", "1MB", "--json").json
    assert 0 < max(most) < said["size"] / 20 and "of local disk" in str(said["notes"])


def test_a_branch_and_a_folder(hub, run, step, out):
    run("convert", step, DEST)
    run("convert", step, dest := f"{DEST}@v2/steps/3", "--dtype", "bf16", "--verify", "source")
    files = hub.repos["me/model"].files("v2")
    assert commits(hub, "v2") == 1 and "model.safetensors" not in files
    assert b'revision="v2", subfolder="steps/3"' in files["steps/3/README.md"]
    run("convert", dest, out)
    assert_same(exported(out), training.llama().bfloat16().state_dict())
    assert "no branch" in run("convert", step, "hf://me", code=2).err


def test_a_missing_right_is_found_before_any_work(hub, run, step, tmp_path):
    hub.add("me/theirs", {})
    for dest in (DEST, "hf://me/theirs"):
        assert "right to write" in run("convert", step, dest, code=5, HF_TOKEN=READER).err
    assert not list((tmp_path / "hf").rglob("*.safetensors")) and "me/model" not in hub.repos


def test_a_gate_that_refuses_leaves_no_commit_and_no_upload(hub, run, step):
    run("convert", step, DEST, "--gate", "false", code=4)
    assert commits(hub) == 0 and not uploads(hub)


def test_a_foreign_model_is_replaced_whole_and_the_users_files_stay(hub, run, step, tmp_path):
    own = {"README.md": b"My card", "LICENSE": b"Mine", "model.gguf": b"..."}
    old = ["pytorch_model.bin", "consolidated.safetensors", "params.json", "tokenizer.model"]
    hub.add("me/model", own | dict.fromkeys([*old, "config.json"], b"{}"))
    (step / "LICENSE").write_text("The base's")
    assert "config.json" in run("convert", step, DEST, code=5).err
    warnings = str(run("convert", step, DEST, "--overwrite", "--json").json["warnings"])
    assert "model.gguf stay" in warnings and "removes tokenizer.model" in warnings
    files = hub.repos["me/model"].files()
    assert own.items() <= files.items() and files.keys().isdisjoint(old)
    assert run("convert", step, DEST, "--json").json["status"] == "unchanged"


def test_an_edited_licence_and_an_export_in_a_subfolder_stay(hub, run, step, tmp_path):
    run("convert", step, f"{DEST}/new_tokenizer")
    inner = (repo := hub.repos["me/model"]).files()
    (step / "LICENSE").write_text("Old terms")
    run("convert", step, DEST)
    repo.commit("main", {"LICENSE": b"New terms"})
    run("convert", models.step(tmp_path / "step-4", training.llama(seed=1)), DEST, "--overwrite")
    assert repo.files()["LICENSE"] == b"New terms" and inner.items() <= repo.files().items()


def test_an_edited_card_stays_and_verifies_but_changed_weights_do_not(hub, run, step):
    run("convert", step, DEST)
    (repo := hub.repos["me/model"]).commit("main", {"README.md": b"Better words"})
    run("verify", DEST)
    run("convert", step, DEST, "--overwrite", "--dtype", "bf16")
    assert repo.files()["README.md"] == b"Better words"
    repo.commit("main", {"model.safetensors": repo.files()["model.safetensors"][:-2] + b"xx"})
    run("verify", DEST, code=4)


@pytest.mark.parametrize(("file", "code"), [("notes.txt", 0), ("model.safetensors", 5)])
def test_somebody_commits_meanwhile(hub, run, step, file, code):
    def interfere(method, path):
        if "/commit/" in path and file not in hub.repos["me/model"].files():
            hub.repos["me/model"].commit("main", {file: b"theirs"})

    hub.before = interfere
    run("convert", step, DEST, code=code)
    assert hub.repos["me/model"].files()[file] == b"theirs" and commits(hub) == 2 - bool(code)


def test_uploads_that_the_hub_has_dropped_are_made_again(hub, run, step):
    hub.before = lambda method, path: "/commit/" in path and hub.objects.clear()
    run("convert", step, DEST, code=5)
    hub.before = lambda method, path: None
    run("convert", step, DEST)
    run("verify", DEST)


def test_clean_removes_what_a_failed_upload_has_left(hub, run, step, tmp_path):
    hub.before = lambda method, path: "/commit/" in path and hub.objects.clear()
    run("convert", step, DEST, code=5)
    assert list((tmp_path / "hf").rglob("plan.json"))
    run("clean", DEST, "--remove")
    assert not list((tmp_path / "hf").rglob("plan.json"))


def test_an_adapter_merges_only_into_the_revision_that_it_names(hub, run, tmp_path, out):
    for seed, folder in enumerate((old := tmp_path / "old", new := tmp_path / "new")):
        training.llama(seed).save_pretrained(folder)
    commit = hub.add("them/base", as_files(old))
    tuned = get_peft_model(training.llama(), LoraConfig(init_lora_weights=False), revision=commit)
    tuned.peft_config["default"].base_model_name_or_path = "them/base"
    tuned.save_pretrained(adapter := tmp_path / "adapter", save_embedding_layers=False)
    hub.repos["them/base"].commit("main", {"README.md": b"The same weights"})
    run("convert", adapter, out, "--base", "them/base", "--dry-run")
    assert "nothing shows" in run("convert", adapter, out, "--base", new, "--dry-run").out
    hub.repos["them/base"].commit("main", as_files(new))
    said = run("convert", adapter, out, "--base", "them/base", code=3).err
    pinned = f"hf://them/base@{commit}"
    assert pinned in said
    run("convert", adapter, out, "--base", pinned)
    models.assert_same_logits(out, tuned)


def test_a_gitignore_cannot_drop_a_file(hub, run, step):
    hub.add("me/model", {".gitignore": b"config.json"})
    assert ".gitignore" in run("convert", step, DEST, code=5).err and commits(hub) == 1


def test_the_card_has_the_base_and_nothing_private(hub, run, step, tmp_path):
    models.tokenizer().save_pretrained(tmp_path / "base")
    card = b"---\nlicense: other\nlicense_name: tiny-1.0\n---\n# Base"
    commit = hub.add("them/base", as_files(tmp_path / "base") | {"README.md": card})
    config = json.loads((step / "config.json").read_text()) | {"_name_or_path": str(step)}
    (step / "config.json").write_text(json.dumps(config))
    gate = """sh -c 'echo "{\\"<img src=x> | \\`a\\`\\": 0.5}"' TOKEN123"""
    run("convert", step, DEST, "--assets", "them/base", "--average", step, "--gate", gate)
    files = hub.repos["me/model"].files()
    card, manifest = files["README.md"].decode(), files["ckptflow.json"].decode()
    assert yaml.safe_load(card.split("---")[1]) == {
        "library_name": "transformers",
        "base_model": "them/base",
        "base_model_relation": "finetune",
        "license": "other",
        "license_name": "tiny-1.0",
        "tags": ["ckptflow"],
    }
    assert "| `` <img src=x> \\| `a` `` | 0.5 |" in card and "average of 2" in card
    assert json.loads(manifest)["commits"] == {"them/base@main": commit}
    for private in ("secret-project", str(tmp_path), "TOKEN123", "127.0.0.1", "hf_writer"):
        assert private not in card + manifest + files["config.json"].decode()


def test_a_source_stays_at_one_commit(hub, run, tmp_path, out):
    for seed in (0, 1):
        training.llama(seed).save_pretrained(tmp_path / f"{seed}", max_shard_size="20KB")
    commit = hub.add("them/base", as_files(tmp_path / "0"))

    def move_on(method, path):
        if "/resolve/" in path:
            hub.repos["them/base"].commit("main", as_files(tmp_path / "1"))

    hub.before = move_on
    run("convert", "them/base", out, "--verify", "source")
    assert_same(exported(out), training.llama().state_dict())
    assert json.loads((out / "ckptflow.json").read_text())["commits"] == {"them/base@main": commit}


def test_the_cache_serves_online_and_offline(hub, run, tmp_path, out):
    training.llama().save_pretrained(tmp_path / "base")
    hub.add("them/base", as_files(tmp_path / "base"))
    assert "HF_HUB_OFFLINE" in run("convert", "them/base", out, code=3, HF_HUB_OFFLINE="1").err
    download = "import huggingface_hub as hf; hf.snapshot_download('them/base')"
    subprocess.run([sys.executable, "-c", download], env=os.environ | hub.environment, check=True)
    hub.log.clear()
    run("convert", "them/base", out)
    assert hub.log and not [path for _, path in hub.log if "/resolve/" in path]
    hub.log.clear()
    said = run("convert", "them/base", out, "--json", HF_HUB_OFFLINE="1").json
    assert said["status"] == "unchanged" and not hub.log
    next((tmp_path / "hf").rglob("snapshots/*/generation_config.json")).unlink()
    said = run("convert", "them/base", tmp_path / "other", code=3, HF_HUB_OFFLINE="1").err
    assert "lacks generation_config.json" in said
    assert "here or on the Hub" in run("inspect", "them/nothing", code=3).err


def test_a_hub_that_fails_for_a_moment(hub, run, step):
    failures = ["commit", "preupload", "tree"]

    def fail_once(method, path):
        if kind := next((kind for kind in failures if f"/{kind}/" in path), None):
            failures.remove(kind)
            raise Refusal(503, "Unavailable")

    hub.before = fail_once
    run("convert", step, DEST)
    assert commits(hub) == 1 and not failures
