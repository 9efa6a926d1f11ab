"""torchtitan's own checkpoints, with its logits, and the way back to its names."""

import json
import shutil
from itertools import product

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import ckptcore
from tests.support import models
from tests.support.tensors import FIXTURES, assert_same, exported, load_dcp, save_dcp

TITANS = sorted(path.name for path in FIXTURES.glob("titan-*"))
QWEN, LLAMA = FIXTURES / "titan-qwen3-moe", FIXTURES / "titan-llama3"
OLDER = [
    {".qkv_linear": ""},
    {"lm_head": "output"},
    dict.fromkeys(("_EFD", "_EDF", "_EGD", "_EG", "_ED"), ""),
    {"expert_bias_E": "expert_bias"},
    {"routed_experts.inner_experts": "experts"},
]


def trainers(fixture):
    """The model's tensors as torchtitan had them."""
    whole = fixture / "expected.safetensors"
    tensors = load_file(whole) if whole.exists() else load_dcp(fixture / "checkpoint")
    return {n: t for n, t in tensors.items() if not n.startswith(("optimizer.", "train_state."))}


def unplaced(fixture):
    return json.loads((fixture / "about.json").read_text())["dropped"]


def respelled(tensors, *changes):
    for old, new in (pair for change in changes for pair in change.items()):
        tensors = {name.replace(old, new): tensor for name, tensor in tensors.items()}
    return tensors


@pytest.mark.parametrize("name", TITANS)
def test_the_export_gives_torchtitans_logits(convert, cli, out, name):
    fixture = FIXTURES / name
    warned = convert(fixture / "checkpoint", "--assets", fixture, "--verify", "source").err
    assert bool(warned) == any(trainers(fixture)[name].any() for name in unplaced(fixture))
    assert_same(exported(out), load_file(fixture / "expected-hf.safetensors"))
    want = load_file(fixture / "expected-logits.safetensors")
    got = AutoModelForCausalLM.from_pretrained(out)(want["input_ids"]).logits
    assert (got - want["logits"]).abs().max() < 1e-4
    cli("diff", fixture / "checkpoint", out)


@pytest.mark.parametrize("name", [name for name in TITANS if "v02" not in name])
def test_back_to_what_torchtitan_saved(convert, tmp_path, out, name):
    fixture, model = FIXTURES / name, tmp_path / "model"
    model.mkdir()
    shutil.copy(fixture / "expected-hf.safetensors", model / "model.safetensors")
    convert(model, "--assets", fixture, "--to", "dcp", "--ranks", 3, "--names", "torchtitan")
    want = trainers(fixture)
    want |= {name: torch.zeros_like(want[name]) for name in unplaced(fixture)}
    assert_same(load_dcp(out), want)
    for names in (want, respelled(want, *OLDER)):
        state = {name: torch.full_like(tensor, 7) for name, tensor in names.items()}
        assert ckptcore.load_into(state, model, assets=str(fixture)) == ([], [])
        assert_same(state, names)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["titan-qwen3-moe", "titan-gpt-oss", "titan-deepseek-v3"])
def test_any_mix_of_the_two_spellings(convert, tmp_path, out, name):
    fixture = FIXTURES / name
    want = load_file(fixture / "expected-hf.safetensors")
    for chosen in product((False, True), repeat=len(OLDER)):
        changes = [change for change, is_old in zip(OLDER, chosen, strict=True) if is_old]
        torch.save(respelled(trainers(fixture), *changes), tmp_path / "model.pt")
        convert(tmp_path / "model.pt", "--assets", fixture, "--overwrite")
        assert_same(exported(out), want)


def test_a_fused_wqkv(convert, tmp_path, out):
    state, groups = trainers(LLAMA), models.config_in(LLAMA)["num_key_value_heads"]
    for stem in {name[: -len("wq.weight")] for name in state if name.endswith("wq.weight")}:
        parts = [state.pop(f"{stem}w{part}.weight").unflatten(0, (groups, -1)) for part in "qkv"]
        state[f"{stem}wqkv.weight"] = torch.cat(parts, 1).flatten(0, 1)
    convert(save_dcp(state, tmp_path / "in"), "--assets", LLAMA, "--verify", "source")
    assert_same(exported(out), load_file(LLAMA / "expected-hf.safetensors"))


def test_a_routing_bias_that_is_not_zero(convert, tmp_path, out):
    state = trainers(QWEN)
    state["layers.1.moe.expert_bias_E"][1] = -0.2501
    source = save_dcp(respelled(state, *OLDER), tmp_path / "in")
    assert "up to 0.25" in convert(source, "--assets", QWEN, code=3).err
    options = ("--to", "dcp", "--names", "torchtitan", "--dtype", "bf16", "--overwrite")
    assert not convert(source, "--assets", QWEN, *options).err
    assert_same(load_dcp(out), {n: t if "bias_E" in n else t.bfloat16() for n, t in state.items()})


@pytest.mark.parametrize("options", [(), ("--exclude", "*_norm.weight")])
def test_qwen3_under_a_llamas_config_is_refused_whatever_is_excluded(convert, tmp_path, options):
    """All shapes would fit, and the rows would be permuted."""
    source = models.step(tmp_path / "hf", models.tiny("qwen3"))
    convert(source, "--to", "dcp", "--names", "torchtitan", dest=tmp_path / "in")
    error = convert(tmp_path / "in", "--set", "model_type=llama", *options, code=3).err
    assert "q_norm" in error and "another model's" in error and "--exclude" not in error


def test_stored_names_are_untouched(convert, out):
    result = convert(LLAMA / "checkpoint", "--assets", LLAMA, "--names", "stored", "--json").json
    assert result["loads"] is False
    assert_same(exported(out), trainers(LLAMA))


def test_a_family_that_torchtitan_does_not_have(convert, tmp_path):
    for change in ("model_type=granite", "model_type=unheard_of"):
        error = convert(LLAMA / "checkpoint", "--assets", LLAMA, "--set", change, code=2).err
        assert "ckptflow families" in error
    source = models.step(tmp_path / "in", models.tiny("gemma"))
    assert "gemma" in convert(source, "--names", "torchtitan", "--to", "dcp", code=2).err
    deepseek = FIXTURES / "titan-deepseek-v3"
    options = ("--assets", deepseek, "--set", "rope_interleave=false")
    assert "rope_interleave" in convert(deepseek / "checkpoint", *options, code=3).err


@pytest.mark.parametrize("beside", [False, True])
def test_a_params_json_stands_in_for_the_config(convert, tmp_path, out, beside):
    source, config = shutil.copytree(LLAMA / "checkpoint", tmp_path / "in"), models.config_in(LLAMA)
    keys = {"dim": "hidden_size", "n_layers": "num_hidden_layers", "norm_eps": "rms_norm_eps"}
    keys |= {"n_heads": "num_attention_heads", "n_kv_heads": "num_key_value_heads"}
    params = {key: config[theirs] for key, theirs in keys.items()}
    params |= {"rope_theta": config["rope_parameters"]["rope_theta"], "use_scaled_rope": True}
    (folder := source if beside else tmp_path / "assets").mkdir(exist_ok=True)
    (folder / "params.json").write_text(json.dumps(params))
    checks = ("--verify", "model", "--reference-logits", LLAMA / "expected-logits.safetensors")
    convert(source, *(() if beside else ("--assets", folder)), *checks)
    assert_same(exported(out), load_file(LLAMA / "expected-hf.safetensors"))
