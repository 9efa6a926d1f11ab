import json
import shutil

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import save_file
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    MixtralConfig,
    Qwen2MoeConfig,
)

from tests.support import training
from tests.support.side_files import side_files, tokenizer, write
from tests.support.tensors import assert_same, exported, save_dcp, weights


def checkpoint(folder, model, state=None, **config):
    save_dcp({"model": model.state_dict() if state is None else state}, folder)
    (folder / "config.json").write_text(json.dumps(model.config.to_dict() | config))
    return folder


def test_assets_are_copied_and_their_weights_are_not(convert, tmp_path, out):
    model, assets = training.llama(), tmp_path / "assets"
    training.llama(seed=1).save_pretrained(assets)
    (assets / "additional_chat_templates").mkdir()
    names = ["chat_template.jinja", "additional_chat_templates/tools.jinja"]
    for name in (*names, "pytorch_model.bin", "model.safetensors.index.json"):
        (assets / name).write_text(f"é {name}")
    tokenizer().save_pretrained(assets)
    names += ["tokenizer.json", "tokenizer_config.json"]
    source = save_dcp({"model": model.state_dict()}, tmp_path / "in")
    (source / "vocab.json").write_text("of another tokenizer")
    convert(source, "--assets", assets, "--prefer-assets")
    assert side_files(out) == set(names)
    settings = json.loads((assets / names.pop()).read_text())
    for_both_versions = settings | {"tokenizer_class": "PreTrainedTokenizerFast"}
    assert json.loads((out / "tokenizer_config.json").read_text()) == for_both_versions
    assert all((out / name).read_bytes() == (assets / name).read_bytes() for name in names)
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
    convert(source, "--select", "all", "--split-experts", dest=tmp_path / "all")
    assert_same(
        exported(tmp_path / "all"), {f"model.{name}": tensor for name, tensor in saved.items()}
    )


def test_only_files_that_a_loader_knows_are_carried(convert, tmp_path, out):
    training.llama().save_pretrained(source := tmp_path / "in")
    tokenizer().save_pretrained(source / "qformer_tokenizer")
    carried = dict.fromkeys(("LICENSE.txt", "tokenizer.model.v3", "o200k_base.tiktoken"), "text")
    carried |= {"additional_chat_templates/tools.jinja": "text"}
    carried |= {"speaker_embeddings/v2/en_speaker_0_fine_prompt.npy": "text"}
    secrets = ["license_key.txt", "my_notice.txt", "keys.tiktoken", "private_vocab.txt", "a.spm"]
    secrets += ["modeling_unused.py", "keys_tokenizer/config.json", "speaker_embeddings/list.csv"]
    for folder in ("qformer_tokenizer", "additional_chat_templates"):
        secrets += [f"{folder}/{name}" for name in (".env", ".git/config", ".a.jinja", "run.py")]
    convert(write(source, *secrets, **carried))
    inner = {"qformer_tokenizer/tokenizer.json", "qformer_tokenizer/tokenizer_config.json"}
    assert side_files(out) == carried.keys() | inner


def test_special_tokens_are_spelled_for_both_versions(convert, tmp_path, out):
    training.llama().save_pretrained(source := tmp_path / "in")
    trained = tokenizer(extra_special_tokens=["<a>", "<b>"], image_token="<img>", eos_token="w2")
    trained.save_pretrained(source)
    convert(source)
    config = json.loads((out / "tokenizer_config.json").read_text())
    assert config["additional_special_tokens"] == ["<a>", "<b>"]
    assert config["extra_special_tokens"] == {"image_token": "<img>"}
    loaded = AutoTokenizer.from_pretrained(out)
    assert loaded.all_special_tokens == trained.all_special_tokens
    assert loaded("w1<a>w5 <img>").input_ids == trained("w1<a>w5 <img>").input_ids
    assert (out / "tokenizer.json").read_bytes() == (source / "tokenizer.json").read_bytes()


def test_a_rewritten_tokenizer_config_is_still_checked(convert, tmp_path):
    training.llama().save_pretrained(source := tmp_path / "in")
    config = {"extra_special_tokens": ["<a>"], "added_tokens_decoder": {"99": {"content": "<a>"}}}
    assert "<a>" in convert(write(source, **{"tokenizer_config.json": config}), code=3).err


@pytest.fixture
def reward_model(tmp_path):
    training.llama().save_pretrained(folder := tmp_path / "reward")
    save_file({"v_head.summary.weight": torch.ones(1, 32)}, folder / "value_head.safetensors")
    return folder


def test_a_value_head_comes_only_from_the_checkpoint(convert, reward_model, tmp_path, out):
    convert(reward_model)
    name = "value_head.safetensors"
    assert (out / name).read_bytes() == (reward_model / name).read_bytes()
    convert(checkpoint(tmp_path / "in", training.llama()), "--assets", reward_model, "--overwrite")
    assert not side_files(out)


def test_a_value_head_is_resharded_with_its_model(convert, reward_model, tmp_path, out):
    convert(reward_model, "--to", "dcp", dest=tmp_path / "dcp")
    convert(tmp_path / "dcp")
    assert side_files(out) == {"value_head.safetensors"}


def test_a_value_head_is_not_put_on_another_model(convert, reward_model, tmp_path, out):
    lora = LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    get_peft_model(training.llama(), lora).save_pretrained(adapter := tmp_path / "adapter")
    convert(adapter, "--base", reward_model)
    assert not side_files(out)
    assert "value_head" in convert(reward_model, "--lora", adapter, "--overwrite").out
    assert not side_files(out)


@pytest.mark.parametrize("option", ["--average", "--diff"])
def test_a_value_head_is_never_left_out_of_a_sum(convert, reward_model, tmp_path, option):
    training.llama(seed=1).save_pretrained(plain := tmp_path / "plain")
    for source, other in ((reward_model, plain), (plain, reward_model)):
        assert "value_head.safetensors" in convert(source, option, other, code=3).err
