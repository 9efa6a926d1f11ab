"""Filters, renames and --set, where they meet ties, prefixes and scales."""

import logging

import pytest
import torch
from peft import LoraConfig, get_peft_model

import ckptcore
from tests.support import models
from tests.support.tensors import assert_same, exported, load_dcp, save_hf

EXTRA = {"loss.weight": torch.ones(1)}


def under(prefix, model):
    return {prefix + name: tensor for name, tensor in model.state_dict().items()}


def test_a_filter_never_chooses_between_two_models_by_chance(convert, tmp_path, out):
    teacher, student = models.tiny("llama", seed=1), models.tiny("llama")
    state = under("a_teacher.", teacher) | under("student.", student)
    source = models.step(tmp_path / "in", student, state | EXTRA)
    assert "--select" in convert(source, "--exclude", "a_teacher.*", code=2).err
    convert(source, "--select", "model.student.")
    assert_same(exported(out), student.state_dict())


def test_a_wrappers_prefix_goes_although_the_wrapper_has_tensors(convert, tmp_path, out):
    model = models.tiny("mixtral", tie_word_embeddings=True)
    source = models.step(tmp_path / "in", model, under("model.", model) | EXTRA)
    convert(source, "--exclude", "loss.*")
    assert_same(exported(out), models.saved(tmp_path / "saved", model))


def test_a_rename_does_not_hide_an_adapter(convert, tmp_path):
    model = models.tiny("llama")
    get_peft_model(model, LoraConfig(target_modules="all-linear"))
    source = models.step(tmp_path / "in", model)
    hidden = ("--names", "stored", "--rename", r"\.base_layer=")
    assert "not merged" in convert(source, *hidden, code=3).err


def test_a_tied_head_survives_renames_and_other_filters(convert, tmp_path, out):
    model = models.tiny("llama", tie_word_embeddings=True)
    tensors = models.saved(source := tmp_path / "in", model)
    convert(source, "--to", "dcp", "--select", "model", "--rename", "^=model.")
    assert_same(load_dcp(out), under("model.", model))
    save_hf(tensors | EXTRA, source)
    convert(source, "--to", "dcp", "--names", "live", "--exclude", "loss.*", "--overwrite")
    assert_same(load_dcp(out), model.state_dict())


def test_keeping_the_dtype_of_a_tied_head_keeps_the_embeddings(convert, tmp_path, out):
    source = models.step(tmp_path / "in", models.tiny("llama", tie_word_embeddings=True))
    convert(source, "--dtype", "bf16", "--keep-dtype", "lm_head*")
    kept = [name for name, tensor in exported(out).items() if tensor.dtype == torch.float32]
    assert kept == ["model.embed_tokens.weight"]


def test_stored_names_are_metas_own_for_its_format(convert, tmp_path):
    source = models.step(tmp_path / "in", models.tiny("llama"))
    result = convert(source, "--to", "meta", "--names", "stored", "--json").json
    assert (result["names"], result["loads"]) == ("meta", True)


def test_packed_weights_need_every_part(convert, tmp_path):
    model, stem = models.tiny("llama"), "model.layers.0.mlp.up_proj"
    state = {name: t for name, t in model.state_dict().items() if name != f"{stem}.weight"}
    state[f"{stem}.qweight"] = torch.ones(6, 20).int()  # 48 inputs, in 4 bits each
    state[f"{stem}.qzeros"] = torch.ones(1, 3).int()
    config = {"quantization_config": {"quant_method": "gptq", "bits": 4, "group_size": -1}}
    source = models.step(tmp_path / "in", model, state, **config)
    assert "its part scales is missing" in convert(source, code=3).err
    models.step(source, model, state | {f"{stem}.scales": torch.ones(1, 20)}, **config)
    assert convert(source, "--json").json["loads"] is True
    result = convert(source, "--exclude", "*.scales", "--json", dest=tmp_path / "part").json
    assert result["loads"] is False and "lack their scales" in result["warnings"][0]


def test_set_is_checked_after_a_merge_and_against_layer_types(convert, tmp_path):
    model = models.tiny("qwen3", tie_word_embeddings=True)
    source = models.step(tmp_path / "in", model)
    fewer = ("--set", "num_hidden_layers=1", "--exclude", "*.layers.1.*")
    assert "layer_types" in convert(source, *fewer, code=3).err
    convert(source, *fewer, "--set", 'layer_types=["full_attention"]', "--verify", "model")
    settings = LoraConfig(target_modules=["lm_head"], init_lora_weights=False)
    get_peft_model(model, settings).save_pretrained(tmp_path / "lora", save_embedding_layers=False)
    tied = ("--lora", tmp_path / "lora", "--set", "tie_word_embeddings=true", "--overwrite")
    assert "they differ" in convert(source, *tied, code=3).err


def test_untying_a_t5_keeps_its_output_scaling(convert, tmp_path, out):
    model, ids = models.tiny("t5"), {"input_ids": models.IDS, "decoder_input_ids": models.IDS}
    model.lm_head.weight = torch.nn.Parameter(torch.randn(37, 16))
    config = models.config_in(source := models.step(tmp_path / "in", model))
    del config["scale_decoder_outputs"], config["tie_word_embeddings"]  # as on the Hub
    (source / "state.pt").unlink()
    save_hf({name: t.clone() for name, t in model.state_dict().items()}, source, config)
    untie = ("--set", "tie_word_embeddings=false")
    assert "--set scale_decoder_outputs=true" in convert(source, *untie, code=2).err
    convert(source, *untie, "--set", "scale_decoder_outputs=true")
    torch.testing.assert_close(type(model).from_pretrained(out)(**ids).logits, model(**ids).logits)


@pytest.mark.parametrize(
    ("model_type", "stated", "options", "wanted"),
    [
        ("qwen3_moe", {}, (), {"num_experts": 3, "num_local_experts": 3}),
        ("qwen3_moe", {"num_local_experts": 9}, ("--set", "num_experts=3"), {"num_experts": 3}),
        ("gpt_oss", {"rope_parameters": {"rope_type": "default"}}, (), {"rope_scaling": None}),
        ("t5", {"scale_decoder_outputs": False}, (), {"tie_word_embeddings": False}),
    ],
)
def test_the_keys_that_transformers_4_reads(
    convert, tmp_path, out, model_type, stated, options, wanted
):
    model = models.tiny(model_type)
    state = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    convert(models.step(tmp_path / "in", model, state, **stated), *options)
    assert wanted.items() <= models.config_in(out).items()


def test_load_into_refuses_another_familys_config_and_tells_of_a_lost_bias(
    convert, tmp_path, out, caplog, monkeypatch
):
    monkeypatch.setattr(logging.getLogger("ckptcore"), "propagate", True)
    llama, moe = models.tiny("llama"), models.tiny("qwen3_moe")
    convert(models.step(tmp_path / "moe", moe), "--to", "dcp", "--names", "torchtitan")
    state = load_dcp(out)

    def biased_by(size):
        biased = {n: torch.arange(3) * size if "expert_bias" in n else t for n, t in state.items()}
        return models.step(tmp_path / "in", moe, biased)

    with pytest.raises(ckptcore.SourceError, match=r"Unexpected keys: .*expert_bias"):
        ckptcore.load_into(moe.state_dict(), biased_by(0.3))
    ckptcore.load_into(moe.state_dict(), source := biased_by(1e-3))
    assert "routing bias" in caplog.text
    with pytest.raises(ckptcore.SourceError, match="another model's"):
        assets = models.step(tmp_path / "llama", llama)
        (source / "config.json").unlink()
        ckptcore.load_into(moe.state_dict(), source, assets=str(assets), strict=False)
