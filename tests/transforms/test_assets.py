import json
import shutil

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM, MixtralConfig, Qwen2MoeConfig

from tests.support import training
from tests.support.tensors import assert_same, exported, save_dcp, weights


def checkpoint(folder, model, state=None, **config):
    save_dcp({"model": model.state_dict() if state is None else state}, folder)
    (folder / "config.json").write_text(json.dumps(model.config.to_dict() | config))
    return folder


def test_assets_are_copied_and_their_weights_are_not(convert, tmp_path, out):
    model, assets = training.llama(), tmp_path / "assets"
    training.llama(seed=1).save_pretrained(assets)
    (assets / "additional_chat_templates").mkdir()
    names = ["tokenizer.json", "chat_template.jinja", "additional_chat_templates/tools.jinja"]
    for name in (*names, "pytorch_model.bin", "model.safetensors.index.json"):
        (assets / name).write_text(f"é {name}")
    source = save_dcp({"model": model.state_dict()}, tmp_path / "in")
    (source / "vocab.json").write_text("of another tokenizer")
    convert(source, "--assets", assets)
    found = {str(path.relative_to(out)) for path in out.rglob("*") if path.is_file()}
    own = {"config.json", "generation_config.json", "model.safetensors", "ckptflow.json"}
    assert found == {*names, *own}
    assert all((out / name).read_text() == f"é {name}" for name in names)
    assert_same(exported(out), model.state_dict())


def test_the_config_suits_transformers_4_and_5(convert, tmp_path, out):
    rope = {"rope_type": "linear", "factor": 4.0, "rope_theta": 5e5}
    model = training.llama(rope_parameters=dict(rope))
    convert(checkpoint(tmp_path / "in", model, architectures=["FSDPLlamaForCausalLM"]))
    config = json.loads((out / "config.json").read_text())
    assert config["architectures"] == ["LlamaForCausalLM"]
    assert config["rope_theta"] == 5e5
    assert config["rope_scaling"] == {"rope_type": "linear", "factor": 4.0}
    assert AutoConfig.from_pretrained(out).rope_parameters == rope


@pytest.mark.parametrize(
    "family", ["gemma3_text", "qwen3", "gpt_neox", "phi3", "olmo3", "gemma4_text", "modernbert"]
)
def test_other_families_keep_their_rotary_settings(convert, tmp_path, out, family):
    config = AutoConfig.for_model(family)
    if "full_attention" in config.rope_parameters and family != "gemma4_text":
        config.rope_parameters["full_attention"] |= {"rope_type": "linear", "factor": 8.0}
    config.save_pretrained(tmp_path / "assets")
    source = save_dcp({"model": weights()}, tmp_path / "in")
    convert(source, "--assets", tmp_path / "assets", "--select", "all")
    assert AutoConfig.from_pretrained(out).rope_parameters == config.rope_parameters


def test_without_a_config_it_exports_and_warns(convert, tmp_path, out):
    assert "No config.json" in convert(save_dcp(weights(), tmp_path / "in")).err
    assert_same(exported(out), weights())


def test_a_tied_head_is_written_once(convert, tmp_path, out):
    model = training.llama(tie_word_embeddings=True)
    result = convert(checkpoint(tmp_path / "in", model), "--json", "--verify", "model").json
    assert "lm_head.weight" not in exported(out)
    assert result["savings"]["tied_bytes"] == 37 * 32 * 4


def test_a_tie_that_does_not_hold_is_refused(convert, tmp_path):
    source = checkpoint(tmp_path / "in", training.llama(), tie_word_embeddings=True)
    assert "lm_head.weight" in convert(source, code=3).err


def test_a_shape_that_contradicts_the_config(convert, tmp_path):
    error = convert(checkpoint(tmp_path / "in", training.llama(), intermediate_size=24), code=3).err
    assert "gate_proj" in error and "__0_0.distcp" in error and "[24, 32]" in error


@pytest.mark.parametrize("lost", ["model.layers.1.", "lm_head."])
def test_a_lost_stage_is_refused(convert, tmp_path, lost):
    model = training.llama()
    state = {name: t for name, t in model.state_dict().items() if not name.startswith(lost)}
    assert (
        lost.removeprefix("model.")
        in convert(checkpoint(tmp_path / "in", model, state), code=3).err
    )


def test_the_level_model_finds_wrong_names_and_logits(convert, trained, tmp_path):
    source, logits = trained / "checkpoint", training.expected(trained)["logits"]
    error = convert(source, "--verify", "model", "--rename", "up_proj=up", code=4).err
    assert "up_proj.weight" in error
    options = ("--verify", "model", "--reference-logits", tmp_path / "logits")
    save_file({"input_ids": training.IDS, "logits": logits + 0.01}, tmp_path / "logits")
    assert "off the reference" in convert(source, *options, code=4).err
    save_file({"input_ids": training.IDS, "logits": logits}, tmp_path / "logits")
    convert(source, *options)


def test_accelerates_folder_is_one_checkpoint(convert, tmp_path, out):
    model, top = training.llama(), tmp_path / "run" / "checkpoint-500"
    save_dcp({"model": model.state_dict()}, top / "pytorch_model_fsdp_0")
    save_dcp({"optimizer": {"state": weights()}}, top / "optimizer_0")
    for name in ("scheduler.pt", "rng_state_0.pth", "training_args.bin"):
        torch.save({}, top / name)
    model.config.save_pretrained(top)
    for source in (top, top.parent, top / "pytorch_model_fsdp_0"):
        convert(source, "--overwrite", "--verify", "model")
        assert_same(exported(out), model.state_dict())
    shutil.copytree(top, top.with_name("checkpoint-1000"))
    error = convert(top.parent, code=2).err
    assert "checkpoint-500" in error and "checkpoint-1000" in error


@pytest.mark.parametrize(
    ("kind", "sizes"),
    [
        (MixtralConfig, {"num_local_experts": 3}),
        (
            Qwen2MoeConfig,
            {"num_experts": 3, "moe_intermediate_size": 4, "shared_expert_intermediate_size": 8},
        ),
    ],
)
def test_split_experts_equal_what_transformers_saves(convert, tmp_path, out, kind, sizes):
    common = {"vocab_size": 37, "hidden_size": 16, "intermediate_size": 12, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "num_experts_per_tok": 2}
    model = AutoModelForCausalLM.from_config(kind(**common, **heads, **sizes))
    model.save_pretrained(tmp_path / "saved")
    source = checkpoint(tmp_path / "in", model)
    convert(source, "--names", "stored")
    assert_same(exported(out), model.state_dict())
    convert(source, "--names", "stored", "--split-experts", "--overwrite", "--verify", "model")
    assert_same(exported(out), saved := exported(tmp_path / "saved"))
    convert(source, "--select", "all", "--split-experts", "--overwrite")
    assert_same(exported(out), {f"model.{name}": tensor for name, tensor in saved.items()})
