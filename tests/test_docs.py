"""The docs' examples run as they are printed."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from peft import LoraConfig, get_peft_model

from ckptcore import Job
from ckptcore.api.open_checkpoint import LazyCheckpoint
from ckptcore.storage.folder import Folder, Inputs
from ckptflow.cli.flags import flag_of
from tests.formats.test_deepspeed import train
from tests.support import ranks, trainers, training
from tests.support.servers import BIN
from tests.support.tensors import FIXTURES

ROOT = Path(__file__).parents[1]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


def block_with(word, language="python"):
    (found,) = [block for block in blocks("operations.md", language) if word in block]
    return found


def save_as_verl(rank, folder):
    model = training.sharded(training.llama())
    model.config.save_pretrained(folder / "huggingface")
    torch.save(model.state_dict(), folder / f"model_world_size_2_rank_{rank}.pt")


def save_in_house(path, model):
    state = model.state_dict()
    for name in [name for name in state if "q_proj" in name]:
        parts = [state.pop(name.replace("q_proj", f"{x}_proj")) for x in "qkv"]
        state[name.replace("q_proj", "qkv")] = torch.cat(parts)
    own = {"model.embed_tokens": "embed", "model.layers": "blocks"}
    torch.save({re.sub("|".join(own), lambda m: own[m[0]], n): t for n, t in state.items()}, path)


@pytest.fixture(scope="module")
def folder(tmp_path_factory, trained):
    folder = tmp_path_factory.mktemp("recipes")
    shutil.copytree(trained / "checkpoint", folder / "step-5000")
    training.llama().save_pretrained(folder / "base")
    return folder


@pytest.fixture(scope="module")
def every_trainer(folder):
    """Adds the other checkpoints that the shell recipes name."""
    shutil.copytree(FIXTURES / "colossal-tp2-dp2/checkpoint", folder / "colossal-run")
    shutil.copytree(FIXTURES / "accessory-diff-tp4/checkpoint/base", folder / "llama-2")
    shutil.copytree(FIXTURES / "accessory-diff-tp4/checkpoint/diff", folder / "weight-diff")
    save_in_house(folder / "in-house.pt", training.llama())
    training.llama(vocab_size=40).save_pretrained(folder / "llama")
    lora = LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    dcp.save(
        get_peft_model(training.llama(), lora).state_dict(), checkpoint_id=folder / "lora-step"
    )
    ranks.run(trainers.with_accelerate, 2, folder / "trainer-run")
    ranks.run(trainers.with_lightning, 2, folder / "lightning-run")
    ranks.run(save_as_verl, 2, folder / "verl-run/global_step_20/actor")
    ranks.run(train, 2, folder, (2,), True)
    (folder / "2").rename(folder / "deepspeed-run")


@pytest.mark.slow
@pytest.mark.usefixtures("every_trainer")
@pytest.mark.parametrize("script", blocks("recipes.md", "sh"), ids=lambda text: text.split()[3])
def test_shell_recipes(folder, script):
    path = f"{BIN}:{os.environ['PATH']}"
    subprocess.run(["sh", "-ec", script], cwd=folder, env=os.environ | {"PATH": path}, check=True)


@pytest.mark.parametrize("code", blocks("recipes.md", "python"), ids=["load", "look"])
def test_python_recipes(folder, code, monkeypatch):
    monkeypatch.chdir(folder)
    exec(code, {})


def test_the_example_files(convert, folder, tmp_path):
    convert(folder / "step-5000", "--config", ROOT / "deployments" / "job.yaml")
    (tmp_path / "spec.yaml").write_text(blocks("formats.md", "yaml")[0])
    options = ("--to", "dcp", "--sharding", tmp_path / "spec.yaml", "--verify", "source")
    convert(folder / "step-5000", *options, "--overwrite")


def test_every_option_is_in_the_reference():
    page = (ROOT / "docs" / "reference.md").read_text()
    flags = set(map(flag_of, Job.model_fields)) - {"--source", "--dest"}
    assert flags <= set(re.findall(r"--[a-z-]+", page))


def test_the_example_format(tmp_path):
    whole = torch.arange(12.0).reshape(3, 4)
    for rank, piece in enumerate(whole.chunk(2, dim=1)):
        torch.save({"w": piece.clone()}, tmp_path / f"columns-{rank}.pt")
    source, reference = {}, {}
    exec(blocks("architecture.md", "python")[0], source)
    exec(blocks("architecture.md", "python")[1], reference)
    described = source["SOURCE"].describe(Folder(str(tmp_path), Inputs()))
    assert torch.equal(LazyCheckpoint(described).tensors["w"].read(), whole)
    assert torch.equal(reference["tensors"](tmp_path, sorted(tmp_path.iterdir()))["w"](), whole)


@pytest.mark.parametrize(
    "page", [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))], ids=lambda p: p.name
)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings], (
            path
        )
