"""torchtitan 0.4's own checkpoints, with its logits, and the way back to its fused weights."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

import ckptcore
from tests.support import models
from tests.support.tensors import FIXTURES, assert_same, exported, load_dcp, save_dcp

TITANS = sorted(FIXTURES.glob("titan04-*"))
LLAMA, QWEN = FIXTURES / "titan04-llama3", FIXTURES / "titan04-qwen3-moe"
DEEPSEEK = FIXTURES / "titan04-deepseek-mtp"
TO_03 = ("--to", "dcp", "--names", "torchtitan")
TO_04 = ("--to", "dcp", "--names", "torchtitan-0.4")

each_fixture = pytest.mark.parametrize("fixture", TITANS, ids=lambda path: path.name)


def trainers(fixture):
    return load_dcp(fixture / "checkpoint")


@each_fixture
def test_the_export_gives_torchtitans_logits(convert, cli, out, fixture):
    assert not convert(fixture / "checkpoint", "--assets", fixture, "--verify", "source").err
    has_vision = "vision_config" in models.config_in(fixture)
    model = (AutoModelForImageTextToText if has_vision else AutoModelForCausalLM).from_pretrained(
        out
    )
    want = load_file(fixture / "expected-logits.safetensors")
    assert (model(want["input_ids"]).logits - want["logits"]).abs().max() < 1e-4
    cli("diff", fixture / "checkpoint", out)


@each_fixture
def test_back_to_what_torchtitan_saved(convert, tmp_path, out, fixture):
    model, want = tmp_path / "model", trainers(fixture)
    convert(fixture / "checkpoint", "--assets", fixture, dest=model)
    convert(model, *TO_04, "--ranks", 3, "--verify", "source")
    assert_same(load_dcp(out), want)
    state = {name: torch.full_like(tensor, 7) for name, tensor in want.items()}
    assert ckptcore.load_into(state, model) == ([], [])
    assert_same(state, want)


def test_from_one_release_to_the_other(convert, tmp_path, out):
    convert(QWEN / "checkpoint", "--assets", QWEN, *TO_03, dest=tmp_path / "old")
    assert "layers.0.attention.qkv_linear.wq.weight" in load_dcp(tmp_path / "old")
    convert(tmp_path / "old", *TO_04)
    assert_same(load_dcp(out), trainers(QWEN))


@pytest.mark.parametrize(
    "damage",
    [lambda w13: w13.transpose(0, 1).contiguous(), lambda w13: w13.flatten(0, 1)],
    ids=["interleaved", "flat"],
)
def test_a_w13_in_another_layout_is_refused(convert, tmp_path, damage):
    state, name = trainers(LLAMA), "layers.0.feed_forward.w13.weight"
    source = save_dcp(state | {name: damage(state[name])}, tmp_path / "in")
    assert "no two halves" in convert(source, "--assets", LLAMA, code=3).err


def test_a_mix_of_releases_is_refused(convert, tmp_path):
    state = {n.replace("feed_forward.router", "moe.router"): t for n, t in trainers(QWEN).items()}
    source = save_dcp(state, tmp_path / "in")
    assert "does not have" in convert(source, "--assets", QWEN, code=3).err


def test_a_routing_bias_that_a_run_turned_on(convert, tmp_path, out):
    state = trainers(QWEN)
    state |= {f"layers.{i}.feed_forward.expert_bias_E": torch.arange(4.0) for i in range(2)}
    source = save_dcp(state, tmp_path / "in")
    assert "routing bias" in convert(source, "--assets", QWEN, code=3).err
    convert(source, "--assets", QWEN, *TO_04)
    assert_same(load_dcp(out), state)


def test_an_older_routing_bias_is_not_passed_to_a_release_that_ignores_it(convert, tmp_path):
    older = FIXTURES / "titan-qwen3-moe"
    state = load_file(older / "expected.safetensors")
    state = {n: t for n, t in state.items() if not n.startswith(("optimizer.", "train_state."))}
    state["layers.1.moe.expert_bias_E"][1] = 0.5
    source = save_dcp(state, tmp_path / "in")
    assert "routing bias" in convert(source, "--assets", older, *TO_04, code=3).err


def test_the_1b_llama_has_its_own_rotary_scaling(convert, tmp_path):
    sizes = {"hidden_size": 2048, "num_hidden_layers": 16, "intermediate_size": 4, "head_dim": 2}
    rope = models.config_in(LLAMA)["rope_parameters"]
    model = models.tiny("llama", **sizes, rope_parameters=rope, max_position_embeddings=131072)
    hf = models.step(tmp_path / "hf", model)
    convert(hf, *TO_04, dest=tmp_path / "ours")
    source = save_dcp(load_dcp(tmp_path / "ours"), tmp_path / "in")
    assert '"factor": 32.0' in convert(source, "--assets", hf, code=3).err


@pytest.mark.parametrize("declared", [0, 1])
def test_multi_token_prediction_is_what_torchtitans_adapter_gives(convert, tmp_path, out, declared):
    config = models.config_in(DEEPSEEK) | {"num_nextn_predict_layers": declared}
    (tmp_path / "assets").mkdir()
    (tmp_path / "assets" / "config.json").write_text(json.dumps(config))
    convert(DEEPSEEK / "checkpoint", "--assets", tmp_path / "assets")
    want = load_file(DEEPSEEK / "expected-hf.safetensors")
    del want["model.layers.2.embed_tokens.weight"], want["model.layers.2.shared_head.head.weight"]
    assert_same(exported(out), want)
    assert models.config_in(out)["num_nextn_predict_layers"] == 1


def test_the_published_copies_of_embedding_and_head_are_left_out(convert, tmp_path, out):
    (model := tmp_path / "model").mkdir()
    shutil.copy(DEEPSEEK / "expected-hf.safetensors", model / "model.safetensors")
    convert(model, "--assets", DEEPSEEK, *TO_04)
    assert_same(load_dcp(out), trainers(DEEPSEEK))


def test_a_last_layer_is_not_taken_for_multi_token_prediction(convert, tmp_path):
    state = {n.replace("mtp_layers.0.", "layers.2."): t for n, t in trainers(DEEPSEEK).items()}
    source = save_dcp(state, tmp_path / "in")
    assert "another model's" in convert(source, "--assets", DEEPSEEK, code=3).err
