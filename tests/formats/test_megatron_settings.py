"""The allow-list of Megatron's settings, and the files in which trainers keep them."""

import dataclasses
import json
import shutil
import warnings

import pytest
import torch
import yaml
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from ckptcore.formats.megatron import allow_list
from tests.support.megatron import stored_args, with_args
from tests.support.tensors import FIXTURES, assert_same, exported

MOE = FIXTURES / "megatron-qwen3moe-ep2"
WEIGHTS = MOE / "expected-hf.safetensors"
BRIDGE = "megatron.bridge.models.gpt_provider"


@pytest.mark.parametrize("name", ["TransformerConfig", "MLATransformerConfig"])
def test_every_field_of_megatrons_config_is_classified(name):
    with warnings.catch_warnings(action="ignore"):
        from megatron.core import transformer
    fields = [field.name for field in dataclasses.fields(getattr(transformer, name))]
    assert allow_list.unclassified(dict.fromkeys(fields)) == []


@pytest.mark.parametrize("path", sorted(FIXTURES.glob("megatron-*/checkpoint/*/common.pt")))
def test_every_argument_of_megatron_lm_is_classified(path):
    assert allow_list.unclassified(stored_args(path.parent)) == []


@pytest.mark.parametrize(
    "change",
    [
        {"attention_output_gate": True},
        {"attn_logit_softcapping": 30.0},
        {"activation_func_tanh_clamp_scale": 7.0},
        {"moe_mlp_glu_interleave_size": 32},
        {"spec": ["my_module", "my_spec"]},
        {"swiglu": False},
        {"moe_router_load_balancing_type": ["aux_loss", "sinkhorn"]},
        {"normalization": "LayerNorm"},
        {"position_embedding_type": "none"},
        {"mup_output_mult": 0.5},
        {"transformer_layer_spec": {"_target_": "my_models.my_spec"}},
        {"transformer_layer_spec": {"_target_": "get_gpt_decoder_block_spec", "qk_l2_norm": True}},
    ],
)
def test_a_setting_that_changes_the_function_cannot_be_ignored(convert, tmp_path, out, change):
    with_args(MOE, source := tmp_path / "in", **change)
    (name,) = change
    assert name in convert(source, "--assets", MOE, "--ignore-setting", name, code=3).err
    convert(source, "--select", "all")
    assert "decoder.layers.mlp.router.weight" in exported(out)


def test_unknown_settings_are_refused_until_each_is_named(convert, tmp_path, out):
    unknown = {"cluster_queue": "night", "logit_boost": 2.0}
    with_args(MOE, source := tmp_path / "in", **unknown, new_gate=False, new_scale=None, new_n=0)
    assert "cluster_queue,logit_boost" in convert(source, "--assets", MOE, code=3).err
    error = convert(source, "--assets", MOE, "--ignore-setting", "cluster_queue", code=3).err
    assert "logit_boost" in error and "cluster_queue" not in error
    convert(source, "--assets", MOE, "--ignore-setting", "cluster_queue,logit_boost")
    assert_same(exported(out), load_file(WEIGHTS))
    recorded = json.dumps(json.loads((out / "ckptflow.json").read_text())["model"]["warnings"])
    assert all(name in recorded for name in unknown)


@pytest.mark.parametrize(
    ("marker", "own"),
    [
        ({"hf_checkpoint": "Qwen3"}, {"gamma": 1.0, "sglang_mem_fraction_static": 0.7}),  # slime
        ({"train_type": "full"}, {"beta": 0.1, "template": "qwen3"}),  # ms-swift
        ({"patch_tokenizer_type": "Qwen3Tokenizer"}, {"version": "plain"}),  # Pai
    ],
)
def test_a_forks_arguments_are_known_only_in_its_runs(convert, tmp_path, out, marker, own):
    with_args(MOE, tmp_path / "other", **own)
    assert next(iter(own)) in convert(tmp_path / "other", "--assets", MOE, code=3).err
    with_args(MOE, tmp_path / "fork", **own, **marker)
    assert not convert(tmp_path / "fork", "--assets", MOE).err
    assert_same(exported(out), load_file(WEIGHTS))


def without_args(run, weights):
    """The fixture's weights in `run`, and its settings under TransformerConfig's names."""
    args = with_args(MOE, run / weights)
    torch.save({}, run / weights / "common.pt")
    args |= {"num_moe_experts": args.pop("num_experts"), "gated_linear_unit": args.pop("swiglu")}
    return args


def assert_gives_megatrons_logits(folder):
    want = load_file(MOE / "expected-logits.safetensors")
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    torch.testing.assert_close(
        model(want["input_ids"]).logits, want["logits"], atol=1e-4, rtol=1e-4
    )


def test_bridges_nested_settings(convert, tmp_path, out):
    layers = without_args(run := tmp_path / "run", "iter_0000010")
    outer = {key: layers.pop(key) for key in ("rotary_base", "position_embedding_type")}
    outer["transformer_layer_spec"] = {"_target_": f"{BRIDGE}.default_layer_spec"}
    layers["activation_func"] = {"_target_": "torch.nn.functional.silu"}
    changes = [{"moe_router_topk": 3}, {"attn_logit_softcapping": 5.0}, {"new_trick": True}, {}]
    for change in changes:
        model = outer | {"transformer": layers | change}
        (run / "iter_0000010/run_config.yaml").write_text(yaml.safe_dump({"model": model}))
        convert(run, "--assets", MOE, code=3 if change else 0)
    assert_gives_megatrons_logits(out)


@pytest.mark.parametrize("given", [".", "model", "model/dist_ckpt"])
def test_verls_folders_for_model_optimizer_and_extra(convert, tmp_path, out, given):
    args = without_args(run := tmp_path / "actor", "model/dist_ckpt")
    for other in ("extra", "optimizer"):
        shutil.copytree(run / "model", run / other)
    (run / "model/huggingface").mkdir()
    shutil.copy(MOE / "config.json", run / "model/huggingface")
    for topk, code in ((3, 3), (2, 0)):
        (run / "transformer_config.json").write_text(json.dumps(args | {"moe_router_topk": topk}))
        convert(run / given, code=code)
    assert_gives_megatrons_logits(out)
