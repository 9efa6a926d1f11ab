"""A run's steps, and a step's folder that its trainer resumes from."""

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model

from tests.support import ranks, trainers, training
from tests.support.tensors import assert_same, exported


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    trainers.with_trainer(training.llama(), folder := tmp_path_factory.mktemp("run"))
    return folder


@pytest.mark.parametrize(("step", "number"), [("latest", 4), ("BEST", 2), ("3", 3)])
def test_a_step_of_a_run(convert, run, out, step, number):
    convert(run, "--step", step, "--verify", "source")
    assert_same(exported(out), exported(run / f"checkpoint-{number}"))
    assert convert(run / f"checkpoint-{number}", "--json").json["status"] == "unchanged"


def test_the_average_of_the_last_steps(convert, run, out):
    assert "It has: 1, 2, 3, 4." in convert(run, "--step", 7, code=2).err
    assert "and not 3" in convert(run, "--step", "best", "--average-last", 3, code=2).err
    convert(run, "--average-last", 2)
    a, b = (exported(run / f"checkpoint-{number}") for number in (4, 3))
    assert_same(exported(out), {name: (a[name] + b[name]) / 2 for name in a})


def test_a_lora_runs_steps_are_merged_before_they_are_averaged(convert, tmp_path, out):
    training.llama().save_pretrained(tmp_path / "base")
    trainers.with_trainer(get_peft_model(training.llama(), LoraConfig()), run := tmp_path / "run")
    assert "--base" in convert(run, "--average-last", 2, code=2).err
    convert(run, "--average-last", 2, "--base", tmp_path / "base")
    tuned = (PeftModel.from_pretrained(training.llama(), run / f"checkpoint-{n}") for n in (4, 3))
    a, b = (model.merge_and_unload().state_dict() for model in tuned)
    torch.testing.assert_close(exported(out), {name: (a[name] + b[name]) / 2 for name in a})


def test_a_step_that_cannot_be_resumed_from_says_so(convert, run):
    assert "optimizer.pt" in convert(run / "checkpoint-4", "--to", "dcp").err


def test_trainers_fsdp_folder_resumes_on_other_ranks(cli, convert, tmp_path, out):
    ranks.run(trainers.with_accelerate, 2, tmp_path)
    step = tmp_path / "checkpoint-2"
    for _ in range(2):
        convert(step, "--to", "dcp", "--ranks", 3, "--verify", "source", "--overwrite")
    cli("verify", out)
    assert (out / "optimizer_0" / "__2_0.distcp").exists()
    for name in ("trainer_state.json", "scheduler.pt", "rng_state_1.pth"):
        assert (out / name).read_bytes() == (step / name).read_bytes()
    ranks.run(trainers.with_accelerate, 3, tmp_path, out)
    convert(step / "pytorch_model_fsdp_0", "--to", "dcp", "--overwrite")
    assert (out / ".metadata").exists()


def test_lightnings_folder_resumes_on_other_ranks(convert, tmp_path, out):
    ranks.run(trainers.with_lightning, 2, tmp_path)
    convert(tmp_path, "--step", 2, "--to", "dcp", "--ranks", 3)
    ranks.run(trainers.with_lightning, 3, tmp_path, out)
