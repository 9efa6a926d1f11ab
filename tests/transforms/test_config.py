"""The run's own statements decide the export's config, tokenizer and token ids."""

import json
import shutil

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoTokenizer, GenerationConfig
from transformers.trainer_utils import align_special_tokens

from tests.support import models
from tests.support.tensors import FIXTURES, assert_same, exported, load_dcp, save_dcp


def rotary(base):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": base}}


def edit_config(folder, **keys):
    (folder / "config.json").write_text(json.dumps(models.config_in(folder) | keys))


@pytest.fixture
def base(tmp_path):
    models.tiny("llama").save_pretrained(tmp_path / "base")
    models.tokenizer(chat_template="base").save_pretrained(tmp_path / "base")
    return tmp_path / "base"


def test_the_runs_files_win_and_assets_fill_gaps(convert, base, tmp_path, out):
    model = models.tiny("llama", **rotary(1e6))
    source = models.step(tmp_path / "in", model)
    assert "Passed over" in convert(source, "--assets", base).out
    models.assert_same_logits(out, model)
    assert AutoTokenizer.from_pretrained(out).chat_template == "base"
    convert(source, "--assets", base, "--prefer-assets", "--overwrite")
    models.assert_same_logits(out, models.tiny("llama"))


def test_a_steps_files_win_over_its_runs(convert, base, out):
    model = models.tiny("llama", seed=1)
    step = save_dcp({"model": model.state_dict()}, base / "checkpoint-2")
    models.tokenizer(chat_template="trained").save_pretrained(step)
    convert(base, "--step", "latest")
    assert AutoTokenizer.from_pretrained(out).chat_template == "trained"
    models.assert_same_logits(out, model)


@pytest.mark.parametrize(
    "wrong",
    [
        rotary(5e5),
        {"rms_norm_eps": 0.1},
        {"rope_parameters": {"rope_type": "linear", "factor": 2.0}},
    ],
)
def test_params_json_is_held_against_the_config(convert, base, tmp_path, wrong):
    convert(base, "--to", "meta", dest=(meta := tmp_path / "meta"))
    edit_config(meta, **wrong)
    assert "params.json" in convert(meta, code=3).err


@pytest.mark.parametrize(
    ("fixture", "wrong", "key"),
    [
        ("titan-llama3", rotary(5e5), "rope_scaling"),
        ("titan-qwen3-moe", {"norm_topk_prob": False}, "norm_topk_prob"),
    ],
)
def test_what_torchtitan_never_varies(convert, tmp_path, out, fixture, wrong, key):
    right, assets = FIXTURES / fixture, tmp_path / "assets"
    assets.mkdir()
    shutil.copyfile(right / "config.json", assets / "config.json")
    edit_config(assets, **wrong)
    error = convert(right / "checkpoint", "--assets", assets, code=3).err
    advice = error.partition("--set '")[2].partition("'")[0]
    assert advice.startswith(key)
    convert(right / "checkpoint", "--assets", assets, "--set", advice)
    got, want = (AutoConfig.from_pretrained(folder).to_dict() for folder in (out, right))
    assert all(got[each] == want[each] for each in wrong)


@pytest.mark.parametrize("flag", ["--average", "--diff"])
@pytest.mark.parametrize("other", [rotary(1e6), {"hidden_act": "gelu"}, {"rms_norm_eps": 1e-3}])
def test_models_that_compute_other_things_are_not_summed(convert, base, tmp_path, flag, other):
    models.tiny("llama", seed=1, **other).save_pretrained(tmp_path / "other")
    assert "other/config.json" in convert(base, flag, tmp_path / "other", code=3).err


def test_configs_may_differ_in_what_the_forward_pass_ignores(convert, base, tmp_path):
    harmless = {"use_cache": False, "attention_dropout": 0.1, "pad_token_id": 5}
    models.tiny("llama", seed=1, **harmless).save_pretrained(tmp_path / "other")
    assert not convert(base, "--average", tmp_path / "other").warnings


@pytest.mark.parametrize("has_generation_config", [True, False])
def test_token_ids_follow_the_runs_tokenizer(convert, base, tmp_path, out, has_generation_config):
    if not has_generation_config:
        (base / "generation_config.json").unlink()
    model = models.class_of("llama").from_pretrained(base)
    tokenizer = models.tokenizer(eos_token="w7", pad_token="w8")
    align_special_tokens(model, tokenizer)  # as Trainer does before it trains
    tuned = get_peft_model(model, LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    tuned.save_pretrained(tmp_path / "step")
    tokenizer.save_pretrained(tmp_path / "step")
    convert(tmp_path / "step", "--base", base)
    loaded = type(model).from_pretrained(out)
    for key in ("eos_token_id", "bos_token_id", "pad_token_id"):
        assert getattr(loaded.config, key) == getattr(model.config, key)
        assert getattr(loaded.generation_config, key) == getattr(model.generation_config, key)


def test_a_bases_generation_config_gets_the_runs_end_token(convert, base, tmp_path, out):
    convert(models.step(tmp_path / "in", models.tiny("llama", eos_token_id=9)), "--assets", base)
    assert GenerationConfig.from_pretrained(out).eos_token_id == [9, 2]


def test_a_config_that_is_made_gets_the_tokenizers_ids(convert, base, tmp_path, out):
    convert(base, "--to", "megatron", dest=(run := tmp_path / "run"))
    for path in run.glob("*.json"):
        path.unlink()
    family = ("--set", "model_type=llama")
    assert "would not stop" in convert(run, *family).err
    models.tokenizer(eos_token="w7").save_pretrained(tmp_path / "tokenizer")
    assert not convert(run, *family, "--assets", tmp_path / "tokenizer", "--overwrite").warnings
    assert AutoConfig.from_pretrained(out).eos_token_id == 7


def test_a_tokenizer_must_parse_and_fit_the_embedding(convert, base):
    tokenizer = models.tokenizer()
    tokenizer.add_tokens(["<image_soft_token>"])  # as in Gemma 3's text models
    tokenizer.save_pretrained(base)
    assert convert(base, "--dry-run", "--json").json["loads"]
    tokenizer.add_tokens(["<|tool|>"])
    tokenizer.save_pretrained(base)
    assert "<|tool|>" in convert(base, code=3).err
    models.tokenizer(words=50).save_pretrained(base)
    assert "only 37 rows" in convert(base, code=3).err
    (base / "tokenizer.json").write_bytes((base / "tokenizer.json").read_bytes()[:300])
    assert "no tokenizer that would load" in convert(base, code=3).err


def test_a_routing_bias_of_a_real_size_is_refused_unless_excluded(convert, tmp_path, out):
    model = models.tiny("qwen3_moe", norm_topk_prob=True)
    convert(
        models.step(tmp_path / "in", model),
        "--to",
        "dcp",
        "--names",
        "torchtitan",
        dest=tmp_path / "titan",
    )
    state = load_dcp(tmp_path / "titan")
    state["layers.1.moe.expert_bias_E"] = torch.tensor([-0.2, 0, 0.2])
    source = models.step(tmp_path / "biased", model, state)
    assert "other experts" in convert(source, "--dtype", "bf16", code=3).err
    convert(source, "--exclude", "*expert_bias*")
    assert_same(exported(out), models.saved(tmp_path / "saved", model))


def test_deepseek_gets_the_routing_keys_that_engines_read(convert, tmp_path, out):
    convert(models.step(tmp_path / "in", models.tiny("deepseek_v3")))
    wanted = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}
    assert wanted.items() <= models.config_in(out).items()


def test_an_end_token_that_is_set_reaches_the_generation_config(convert, base, out):
    convert(base, "--set", "eos_token_id=9")
    assert GenerationConfig.from_pretrained(out).eos_token_id == [9, 2]


@pytest.mark.parametrize(
    ("model_type", "kind"),
    [
        ("gemma3", "Gemma3ForSequenceClassification"),
        ("t5", "T5ForSequenceClassification"),
        ("qwen3", "Qwen3ForQuestionAnswering"),
    ],
)
def test_a_new_head_under_the_bases_config(convert, tmp_path, out, model_type, kind):
    labels = 2 if "Question" in kind else 3
    tuned = models.tiny(model_type, kind, num_labels=labels)
    source = models.step(tmp_path / "in", models.tiny(model_type), tuned.state_dict())
    assert not convert(source).warnings
    loaded = getattr(transformers, models.config_in(out)["architectures"][0]).from_pretrained(out)
    assert_same(loaded.state_dict(), tuned.state_dict())


def test_a_new_generation_config_has_all_that_the_config_gave(convert, tmp_path, out):
    source = models.step(tmp_path / "in", models.tiny("t5", decoder_start_token_id=3))
    convert(source, "--set", "generation_config.max_new_tokens=1,024")
    generation = GenerationConfig.from_pretrained(out)
    assert (generation.decoder_start_token_id, generation.max_new_tokens) == (3, 1024)
