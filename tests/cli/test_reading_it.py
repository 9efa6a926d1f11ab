"""The help, the suggestions, and what `inspect` and `diff` show of a large model."""

import shlex
import subprocess
import sys

import pytest
import torch
from peft import LoraConfig, get_peft_model

from ckptcore.job.options import Options
from ckptflow.cli.flags import GROUPS
from tests.support import models, training
from tests.support.servers import CKPTFLOW


def test_each_option_is_in_one_group():
    assert sorted(name for names in GROUPS.values() for name in names) == sorted(
        Options.model_fields
    )


def test_the_first_screen_has_examples_and_the_common_case(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    lines = subprocess.check_output([CKPTFLOW, "convert", "--help"], text=True).splitlines()
    screen = "\n".join(lines[:24])
    assert all(word in screen for word in ("ckptflow convert run/", "--assets DIR", "--overwrite"))


@pytest.mark.parametrize(
    ("typed", "meant"),
    [("--dtpye=bf16", "--dtype"), ("--to=megatorn", "megatron"), ("--quantize=nvpf4", "nvfp4")],
)
def test_the_nearest_is_suggested(convert, tmp_path, typed, meant):
    assert f"Did you mean {meant}?" in convert(tmp_path, typed, code=2).err


def test_quiet_prints_only_warnings(cli, convert, tmp_path, out):
    torch.save({"w": torch.ones(2)}, tmp_path / "model.pt")
    said = convert(tmp_path / "model.pt", "--quiet")
    assert not said.out and said.warnings == said.err.splitlines() != []
    assert cli("verify", out, "-q") == (0, "", "")


@pytest.mark.parametrize(
    ("line", "offered"),
    [("conv", "convert"), ("convert --ran", "--ranks"), ("convert --to me", "meta")],
)
def test_bash_completes(cli, line, offered):
    words = ["ckptflow", *line.split()]
    script = cli("completion", "bash").out + f"\nCOMP_WORDS=({shlex.join(words)})"
    script += f'\nCOMP_CWORD={len(words) - 1}; _shtab_ckptflow; echo "${{COMPREPLY[@]}}"'
    assert offered in subprocess.check_output(["bash"], input=script, text=True).split()
    assert "#compdef ckptflow" in cli("completion", "zsh").out


def test_help_imports_nothing_heavy():
    code = "import sys, ckptflow.cli.arguments as a; a.build_parser(); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert {"torch", "prefect", "shtab", "rich", "huggingface_hub", "mlflow"}.isdisjoint(loaded)


def test_inspect_folds_layers_and_experts(cli, tmp_path):
    model = models.tiny("qwen3_moe", num_hidden_layers=12, num_experts=16)
    model.save_pretrained(tmp_path)
    lines = cli("inspect", tmp_path).out.splitlines()
    (row,) = (line for line in lines if "layers.{0..11}.mlp.experts.{0..15}.up_proj" in line)
    assert row.split()[1] == "192" and len(lines) < 30
    assert f"{sum(p.numel() for p in model.parameters()):,}" in next(
        x for x in lines if " all " in x
    )
    assert lines[-1].split() == ["ckptflow", "convert", str(tmp_path), "DEST"]


def test_inspect_lists_a_runs_steps_and_what_the_command_lacks(cli, tmp_path, out):
    for step in (5, 10):
        (models.step(tmp_path / f"run/step-{step}", training.llama()) / "config.json").unlink()
    found = cli("inspect", tmp_path / "run", "--json").json
    assert list(found["steps"]) == ["5", "10"] and "step-10" in found["source"]
    assert (
        "--assets" in found["lacks"][0]
        and "A run of 2 steps" in cli("inspect", tmp_path / "run").out
    )
    cli(*(out if word == "DEST" else word for word in found["command"][1:]), "--direct")


def test_diff_leads_with_the_verdict_and_the_worst_module(cli, tmp_path):
    (model := training.llama()).save_pretrained(tmp_path / "a")
    model.save_pretrained(tmp_path / "same")
    for number, parameter in enumerate(model.parameters()):
        parameter.data += 5 if number == 5 else 0.01
    model.config.rms_norm_eps = 0.5
    model.save_pretrained(tmp_path / "b")
    assert cli("diff", tmp_path / "a", tmp_path / "same").out.startswith("The weights are equal.\n")
    lines = cli("diff", tmp_path / "a", tmp_path / "b", code=1).out.splitlines()
    assert lines[0] == "The weights differ. The configs differ in 1 key."
    assert "layers.0.mlp.gate_proj" in lines[2]
    assert "config     rms_norm_eps: 1e-06 against 0.5" in lines


def test_inspect_passes_over_a_step_that_is_being_saved(cli, tmp_path):
    for step in (50, 100):
        training.llama().save_pretrained(whole := tmp_path / f"run/checkpoint-{step}")
    (tmp_path / "run/checkpoint-200").mkdir()
    (tmp_path / "run/checkpoint-200/config.json").write_bytes((whole / "config.json").read_bytes())
    assert cli("inspect", tmp_path / "run", "--json").json["command"][-2:] == ["--step", "100"]


def test_diff_compares_the_settings_of_two_adapters(cli, tmp_path):
    for alpha in (8, 64):
        get_peft_model(training.llama(), LoraConfig(lora_alpha=alpha)).save_pretrained(
            tmp_path / f"{alpha}"
        )
    found = cli("diff", tmp_path / "8", tmp_path / "64", "--json").json
    assert found["config"] == {"lora_alpha": [8, 64]}
