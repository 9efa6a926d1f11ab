"""`record_reference`, and what `convert` makes of its file."""

import copy
import json
import os
import random
import shutil

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from peft import LoraConfig, get_peft_model

from ckptcore import OptionError
from ckptcore.util import child
from ckptflow.client import record_reference
from tests.support import models, ranks, training

FILE = "model.ckptflow-reference"
WRONG_BASE = "--set", "rope_theta=100000"


def recorded(folder, model, state=None):
    record_reference(model, models.step(folder, model, state))
    return folder


def status(convert, source, *options, **settings):
    result = convert(source, *options, "--json", "--overwrite", **settings).json
    assert bool(result["warnings"]) == (result["reference"]["status"] == "unchecked")
    return result["reference"]["status"]


def train(model):
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 0.01)
    model(models.IDS, labels=models.IDS).loss.backward()
    optimizer.step()
    return model


def reordered_q(model):
    state = model.state_dict()
    for name in [name for name in state if "q_proj" in name]:
        state[name] = state[name].view(4, 2, -1, 48).transpose(1, 2).reshape(48, 48)
    return state


def test_a_right_export_says_so_everywhere(convert, tmp_path, out):
    summary = convert(recorded(tmp_path / "in", models.tiny("llama"))).out
    assert "matches the trainer's" in summary and "Left behind" not in summary
    assert json.loads((out / "ckptflow.json").read_text())["reference"]["status"] == "matches"
    assert not (out / FILE).exists()
    again = convert(tmp_path / "in", "--json").json
    assert (again["status"], again["reference"]["status"]) == ("unchanged", "matches")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_what_shapes_cannot_show_is_refused(convert, tmp_path, dtype):
    model = models.tiny("llama").to(dtype)
    source = recorded(tmp_path / "in", model)
    swap = [f"--rename={rule}" for rule in ("gate_=held_", "up_=gate_", "held_=up_")]
    for fault in (WRONG_BASE, ("--set", "hidden_act=relu"), swap):
        assert "trainer recorded" in convert(source, *fault, code=4).err
    convert(source, *swap, "--quantize", "fp8-channel", code=4)
    convert(source, *WRONG_BASE, "--to", "dcp", code=4)
    convert(recorded(tmp_path / "q", model, reordered_q(model)), code=4)
    ones = {n: t + 1 if "norm" in n else t for n, t in model.state_dict().items()}
    convert(recorded(tmp_path / "norms", model, ones), code=4)
    assert status(convert, source) == "matches"
    assert status(convert, source, *WRONG_BASE, "--no-reference") == "not applicable"


def test_rounding_is_not_refused(convert, tmp_path):
    model = models.tiny("llama")
    source = recorded(tmp_path / "in", model)
    assert status(convert, source, "--dtype", "bf16") == "matches"
    result = convert(source, "--quantize", "fp8-channel", "--json", "--overwrite").json
    assert result["reference"]["error"] < 1e-4 < result["metrics"]["kl"]
    with torch.autocast("cpu", torch.bfloat16):
        record_reference(model, source)
    assert status(convert, source) == "matches"


@pytest.mark.parametrize(
    "model_type, kind, fault",
    [
        ("bert", None, "hidden_act=tanh"),
        ("bert", "BertModel", "hidden_act=tanh"),
        ("t5", None, "relative_attention_max_distance=20"),
        ("gemma3", None, "text_config.query_pre_attn_scalar=2"),
        ("llama", "LlamaForSequenceClassification", "hidden_act=relu"),
    ],
)
def test_other_kinds_of_class(convert, tmp_path, model_type, kind, fault):
    unpadded = {"pad_token_id": None} if model_type == "llama" else {}
    source = recorded(tmp_path / "in", models.tiny(model_type, kind, **unpadded))
    convert(source, "--set", fault, code=4)
    assert status(convert, source) == "matches"


def test_a_reference_of_an_earlier_save_refuses_nothing(convert, tmp_path):
    model = models.tiny("llama")
    source = recorded(tmp_path / "in", model)
    models.step(source, train(model))
    os.utime(source / FILE)  # as after a copy
    assert status(convert, source) == "unchecked"


def test_nor_does_one_from_before_a_step_that_trained_a_small_part(convert, tmp_path):
    model = models.tiny("llama")
    source = recorded(tmp_path / "in", model)
    model.lm_head.weight.data += 0.1 * torch.randn_like(model.lm_head.weight)
    assert status(convert, models.step(source, model)) == "unchecked"


def test_a_lost_end_of_the_vocabulary_is_refused(convert, tmp_path):
    model = models.tiny("llama", vocab_size=40)
    state = {name: t[:37] if len(t) == 40 else t for name, t in model.state_dict().items()}
    record_reference(model, models.step(tmp_path / "in", model, state, vocab_size=37))
    assert "another vocabulary" in convert(tmp_path / "in", code=4).err


def test_a_comparison_that_fails_publishes_nothing(convert, tmp_path, monkeypatch):
    source = recorded(tmp_path / "in", models.tiny("llama"))
    assert "cuda:99" in convert(source, "--device", "cuda:99", code=2).err
    child.end_idle()
    monkeypatch.setattr(child.sys, "executable", "false")  # a child that dies at once
    assert "--no-reference" in convert(source, code=4).err


def test_a_plain_function_with_a_padded_vocabulary(convert, tmp_path):
    model = models.tiny("llama")

    def forward(ids):
        return torch.nn.functional.pad(model(ids).logits, (0, 11), value=-torch.inf)

    record_reference(forward, source := models.step(tmp_path / "in", model))
    convert(source, *WRONG_BASE, code=4)
    assert status(convert, source) == "matches"
    assert status(convert, models.step(source, train(model))) == "unchecked"


def test_a_job_that_changes_the_function_on_purpose(convert, tmp_path):
    source = recorded(tmp_path / "in", models.tiny("llama"))
    other = models.step(tmp_path / "other", models.tiny("llama", seed=1))
    lora = LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    get_peft_model(models.tiny("llama"), lora).save_pretrained(tmp_path / "lora")
    for change in (("--average", other), ("--diff", other), ("--lora", tmp_path / "lora")):
        assert status(convert, source, *change) == "not applicable"
    part = convert(source, "--include", "lm_head.*", "--json", dest=tmp_path / "part").json
    assert part["reference"]["status"] == "not applicable"
    ranks_part = "--to", "dcp", "--exclude", "*.1.*", "--json"
    assert convert(source, *ranks_part, dest=tmp_path / "dcp").json["reference"]["error"] is None


def test_peft(convert, tmp_path):
    models.tiny("llama").save_pretrained(base := tmp_path / "base")
    models.tiny("llama", seed=1).save_pretrained(tmp_path / "other")
    lora = LoraConfig(target_modules="all-linear", init_lora_weights=False, lora_dropout=0.5)
    tuned = get_peft_model(models.tiny("llama"), lora).train()
    tuned.save_pretrained(adapter := tmp_path / "adapter")
    record_reference(tuned, adapter)
    convert(adapter, "--base", tmp_path / "other", code=4)
    convert(tmp_path / "other", "--lora", adapter, code=4)
    assert status(convert, adapter, "--base", base) == "matches"
    assert status(convert, base, "--lora", adapter) == "matches"
    assert status(convert, adapter, dest=tmp_path / "alone") == "not applicable"
    train(tuned).save_pretrained(adapter)
    assert status(convert, adapter, "--base", base) == "unchecked"


def test_a_merged_adapter_is_held_against_the_adapters_reference(convert, tmp_path):
    lora = LoraConfig(target_modules="all-linear", init_lora_weights=False, r=3)
    tuned = get_peft_model(models.tiny("llama"), lora)
    copy.deepcopy(tuned).merge_and_unload().save_pretrained(source := tmp_path / "in")
    record_reference(tuned, source)
    convert(source, *WRONG_BASE, code=4)
    assert status(convert, source) == "matches"


@pytest.mark.parametrize("name", ["RwkvForCausalLM", "BigBirdForMaskedLM"])
def test_a_model_that_running_would_change_is_not_run(tmp_path, name):
    kind, sizes = getattr(transformers, name), {"hidden_size": 12, "num_hidden_layers": 2}
    model = kind(kind.config_class(vocab_size=37, intermediate_size=8, rescale_every=1, **sizes))
    before = copy.deepcopy(model)
    with pytest.raises(OptionError, match="would change it"):
        record_reference(model, tmp_path)
    assert repr(model) == repr(before)
    torch.testing.assert_close(model.state_dict(), before.state_dict(), atol=0, rtol=0)


def test_recording_leaves_no_trace_and_a_small_file(tmp_path):
    model = models.tiny("llama", vocab_size=200_000, attention_dropout=0.5).train()
    model.model.layers[0].eval()
    model.register_forward_pre_hook(lambda *_: [torch.rand(1), random.random()].clear())

    def state():
        modes = [module.training for module in model.modules()]
        return modes, torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[2]

    before = state()
    record_reference(model, tmp_path / "new")
    assert state() == before and all(parameter.grad is None for parameter in model.parameters())
    assert 100_000 < (tmp_path / "new" / FILE).stat().st_size < 400_000


def test_each_single_file_has_its_own_reference(convert, tmp_path):
    for seed in (1, 2):
        (model := models.tiny("llama", seed=seed)).config.save_pretrained(tmp_path / "run")
        torch.save({"state_dict": model.state_dict()}, tmp_path / f"run/{seed}.ckpt")
        record_reference(model, tmp_path / f"run/{seed}.ckpt")
    (tmp_path / "run/last.ckpt").symlink_to("1.ckpt")
    names = ("1", "2", "last")
    assert {status(convert, tmp_path / f"run/{name}.ckpt") for name in names} == {"matches"}


def test_a_damaged_reference_is_named(convert, tmp_path):
    source = recorded(tmp_path / "in", models.tiny("llama"))
    (source / FILE).write_bytes((source / FILE).read_bytes()[:-9])
    assert FILE in convert(source, code=3).err
    convert(source, "--no-reference")


def test_a_class_that_cannot_be_run_is_not_said_to_match(convert, tmp_path):
    source = recorded(tmp_path / "in", model := models.tiny("llama"))
    models.step(source, model, model_type="own", architectures=["OwnForCausalLM"])
    assert convert(source, "--json").json["reference"]["status"] == "unchecked"


def train_with_fsdp2(rank, folder):
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    losses = {}
    for is_recorded in (False, True):
        model, policy = training.llama(), MixedPrecisionPolicy(torch.bfloat16)
        for module in (*model.model.layers, model):
            fully_shard(module, mp_policy=policy)
        optimizer = training.adamw(model)
        training.steps(model, optimizer, 2)
        if is_recorded:
            dcp.save({"model": model.state_dict()}, checkpoint_id=folder)
            model.config.save_pretrained(folder)
            record_reference(model, folder)
        losses[is_recorded] = training.steps(model, optimizer, 2)
    torch.testing.assert_close(losses[True], losses[False], atol=0, rtol=0)


def train_with_deepspeed(rank, folder, stage):
    import deepspeed

    settings = {"train_micro_batch_size_per_gpu": 2, "bf16": {"enabled": True}}
    settings["zero_optimization"] = {"stage": stage, "stage3_param_persistence_threshold": 0}
    model = training.llama()
    engine, *_ = deepspeed.initialize(model=model, optimizer=training.adamw(model), config=settings)
    for step in range(3):
        engine.backward(engine(training.IDS, labels=training.IDS).loss)
        engine.step()
        if step == 1:
            engine.save_checkpoint(folder)
            model.config.save_pretrained(folder)
            record_reference(engine, folder)


@pytest.mark.parametrize(
    "trainer",
    [
        (train_with_fsdp2,),
        pytest.param((train_with_deepspeed, 2), marks=pytest.mark.slow),
        pytest.param((train_with_deepspeed, 3), marks=pytest.mark.slow),
    ],
    ids=["fsdp2", "zero2", "zero3"],
)
def test_sharded_trainers(convert, tmp_path, trainer):
    ranks.run(trainer[0], 2, tmp_path / "in", *trainer[1:])
    convert(tmp_path / "in", "--set", "hidden_act=sigmoid", code=4)
    assert status(convert, tmp_path / "in") == "matches"


@pytest.mark.slow
def test_a_real_model_in_bf16(convert, smollm, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(smollm, dtype=torch.bfloat16)
    dcp.save({"model": model.state_dict()}, checkpoint_id=(source := tmp_path / "in"))
    record_reference(model, source)
    assets = "--assets", smollm
    for fault in ("rope_theta=1000000", "rope_theta=10000", "hidden_act=gelu"):
        assert "trainer recorded" in convert(source, *assets, "--set", fault, code=4).err
    state = model.state_dict()
    for name in [name for name in state if "q_proj" in name]:
        state[name] = state[name].view(9, 2, 32, 576).transpose(1, 2).reshape(576, 576)
    dcp.save({"model": state}, checkpoint_id=tmp_path / "q")
    shutil.copy(source / FILE, tmp_path / "q")
    assert "trainer recorded" in convert(tmp_path / "q", *assets, code=4).err
    assert status(convert, source, *assets) == "matches"
    fp8 = convert(source, *assets, "--quantize", "fp8-channel", "--json", "--overwrite").json
    assert fp8["reference"]["status"] == "matches" and 0.001 < fp8["metrics"]["kl"] < 0.05
