"""Nothing that cannot load is published as a model. Each fault is tried on both kinds of check."""

import json

import pytest
import torch
import transformers
from transformers import AutoModelForSequenceClassification, AutoModelForTokenClassification

from ckptcore.models.check import by_class
from ckptcore.util import child
from tests.support import models
from tests.support.tensors import assert_same, exported, save_hf, weights

BOTH = pytest.mark.parametrize("model_type", ["olmoe", "flex_olmo"], ids=["file", "transformers"])
NORM, EMBEDDING = "model.norm.weight", "model.embed_tokens.weight"


def without(state, words):
    return {name: tensor for name, tensor in state.items() if words not in name}


def changed(state, words, change):
    return {name: change(tensor) if words in name else tensor for name, tensor in state.items()}


def padded(state):
    return state | dict.fromkeys((EMBEDDING, "lm_head.weight"), torch.ones(40, 48))


FAULTS = {
    "lost": (lambda s: without(s, "1.self_attn.q_norm"), "q_norm.weight", "another model's"),
    "lost head": (lambda s: without(s, "lm_head"), "lm_head.weight", "random"),
    "lost experts": (lambda s: without(s, "0.mlp.experts.down"), "down_proj", "random"),
    "few experts": (
        lambda s: changed(s, ".experts.", lambda t: t[:2]),
        "experts",
        "another model's",
    ),
    "short": (lambda s: changed(s, "proj.weight", lambda t: t[:12]), "[12, 48]", "another model's"),
    "wide": (lambda s: changed(s, NORM, lambda t: t.repeat(2)), "[96]", "another model's"),
    "tokens": (padded, "[40, 48]", "--set vocab_size=40"),
    "foreign": (lambda s: {n.replace(".", "_"): t for n, t in s.items()}, "model_", "trainer's"),
    "more layers": (
        lambda s: s | {n.replace(".1.", ".2."): t for n, t in s.items()},
        "layers.2",
        "more layers",
    ),
    "placeholders": (lambda s: changed(s, "", lambda t: t.new_empty(0)), "ZeRO-3", "global_stepN"),
    "adapter": (lambda s: s | {"lm_head.lora_up": torch.ones(2, 48)}, "lora_up", "not merged"),
}


@BOTH
@pytest.mark.parametrize("fault", FAULTS)
def test_a_broken_source_is_refused_with_its_likely_cause(convert, tmp_path, model_type, fault):
    model, (damage, *words) = models.tiny(model_type), FAULTS[fault]
    source = models.step(tmp_path / "in", model, damage(model.state_dict()))
    for options in ((), ("--dry-run",), ("--names", "stored"), ("--to", "dcp", "--names", "live")):
        error = convert(source, *options, code=3).err
        assert all(word in error for word in words), error
        assert "rank's file" not in error  # this format would show a lost rank by itself
        assert "--exclude" not in error and "--include" not in error


@BOTH
def test_one_lost_expert_of_a_published_model(convert, tmp_path, model_type):
    tensors = models.saved(source := tmp_path / "in", models.tiny(model_type))
    for lost in ("1.mlp.experts.0.up_proj", "1.mlp.experts.2."):
        assert "1.mlp.experts" in convert(save_hf(without(tensors, lost), source), code=3).err


@BOTH
def test_the_advice_on_added_tokens_gives_a_model(convert, tmp_path, out, model_type):
    model = models.tiny(model_type)
    source = models.step(tmp_path / "in", model, padded(model.state_dict()))
    convert(source, "--set", "vocab_size=40", "--verify", "model")


@BOTH
@pytest.mark.parametrize(
    "name", ["model.layers.0.self_attn.o_proj.bias", "lm_head.bias", "prompt.weight"]
)
def test_a_trained_tensor_that_the_loader_would_pass_over(convert, tmp_path, out, model_type, name):
    model = models.tiny(model_type)
    source = models.step(tmp_path / "in", model, model.state_dict() | {name: torch.ones(48)})
    assert name in convert(source, code=3).err
    assert "no place" in convert(source, "--rename", f"{name}=other", code=3).err
    convert(source, "--exclude", name)
    assert_same(exported(out), models.saved(tmp_path / "saved", model))


@BOTH
def test_harmless_surplus_tensors_are_kept_and_named(convert, tmp_path, out, model_type):
    model = models.tiny(model_type)
    extra = {"v_head.weight": torch.ones(1, 48), "model.rotary_emb.inv_freq": torch.ones(6)}
    source = models.step(tmp_path / "in", model, model.state_dict() | extra)
    result = convert(source, "--json").json
    (warning,) = result["warnings"]
    assert result["loads"] and "v_head.weight" in warning and "inv_freq" not in warning
    assert extra.keys() <= exported(out).keys()
    assert "v_head.weight" in convert(source, "--overwrite", "--verify", "model", code=4).err
    convert(source, "--overwrite", "--verify", "model", "--exclude", "v_head.*")


@BOTH
@pytest.mark.parametrize(
    "options",
    [("--select", "all"), ("--include", "*.0.*"), ("--exclude", NORM), ("--rename", "^model=body")],
)
def test_a_job_that_is_partial_on_purpose_works_and_says_so(
    convert, tmp_path, out, model_type, options
):
    outcome = convert(models.step(tmp_path / "in", models.tiny(model_type)), *options, "--json")
    assert outcome.json["loads"] is False and "does not load" in outcome.err
    recorded = json.loads((out / "ckptflow.json").read_text())["model"]
    assert all(
        recorded[key] == outcome.json[key] for key in ("names", "checked", "loads", "warnings")
    )


@BOTH
@pytest.mark.parametrize("options", [("--exclude", "lm_head.*"), ("--rename", "lm_head=head")])
def test_filters_and_renames_do_not_excuse_another_loss(convert, tmp_path, model_type, options):
    model = models.tiny(model_type)
    source = models.step(tmp_path / "in", model, without(model.state_dict(), NORM))
    assert NORM in convert(source, *options, code=3).err


@BOTH
def test_renames_can_make_foreign_names_the_model(convert, tmp_path, out, model_type):
    model = models.tiny(model_type)
    foreign = {name.replace(".", "/"): tensor for name, tensor in model.state_dict().items()}
    assert convert(models.step(tmp_path / "in", model, foreign), "--rename", "/=.", "--json").json[
        "loads"
    ]
    assert torch.equal(models.logits(type(model).from_pretrained(out)), models.logits(model))


def test_what_is_said_when_nothing_can_be_checked(convert, tmp_path, monkeypatch):
    def verdict(source):
        result = convert(source, "--json", "--overwrite").json
        return result["checked"], result["loads"], result["warnings"][0]

    source = save_hf(weights(), tmp_path / "in")
    assert verdict(source)[:2] == ("nothing", False)
    save_hf(weights(), source, {"model_type": "new", "architectures": ["NewForCausalLM"]})
    assert verdict(source)[:2] == ("nothing", None)
    source = models.step(tmp_path / "bert", models.tiny("bert"), num_attention_heads=3)
    assert "transformers cannot build" in convert(source, "--overwrite", code=3).err
    monkeypatch.setattr(by_class, "find_spec", lambda name: None)
    assert "not installed" in verdict(source)[2]


def test_a_models_own_code_is_never_run(convert, tmp_path, out):
    code = {"AutoConfig": "own.Config", "AutoModelForMaskedLM": "own.Model"}
    source = models.step(tmp_path / "in", models.tiny("bert"), weights(), auto_map=code)
    (source / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    assert convert(source, "--json").json["loads"] is None
    assert (out / "own.py").exists() and not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"hidden_size": "48"}, "takes only a whole number"),
        ({"attention_bias": "false"}, "takes only true or false"),
        ({"architectures": "LlamaForCausalLM"}, "architectures as a list"),
        ({"num_hidden_layers": 10**12}, "more than 2,000,000 tensors"),
        ({"num_attention_heads": 0}, "makes it [0, 48]"),
    ],
)
def test_a_config_that_is_wrong_is_named(convert, tmp_path, config, words):
    assert words in convert(models.step(tmp_path, models.tiny("llama"), **config), code=3).err


def test_a_bug_of_ours_is_not_called_damage(convert, tmp_path, monkeypatch):
    source = models.step(tmp_path / "in", models.tiny("llama"))
    for place in (
        "transforms.check.compare_with_family",
        "formats.hf.target._by_size",
        "formats.hf.index.choose",
    ):
        with monkeypatch.context() as patch, pytest.raises(KeyError):
            patch.setattr(f"ckptcore.{place}", lambda *_: {}["bug"])
            convert(source)


@pytest.mark.parametrize("labels", [1, 2, 3])
@pytest.mark.parametrize(
    ("model_type", "kind", "tied"),
    [
        ("qwen2", "Qwen2ForSequenceClassification", True),
        ("qwen2", "Qwen2ForTokenClassification", False),
        ("gpt2", "GPT2ForSequenceClassification", True),
        ("bert", "BertForSequenceClassification", True),
        ("bert", "BertForTokenClassification", True),
    ],
)
def test_the_config_follows_a_trained_head(convert, tmp_path, out, model_type, kind, tied, labels):
    model = models.tiny(model_type, kind, num_labels=labels, pad_token_id=0)
    base = models.tiny(model_type, pad_token_id=0, tie_word_embeddings=tied)
    outcome = convert(models.step(tmp_path / "in", base, model.state_dict()), "--verify", "model")
    assert f"architectures is {kind}" in outcome.out and not outcome.err
    auto = (
        AutoModelForTokenClassification if "Token" in kind else AutoModelForSequenceClassification
    )
    torch.testing.assert_close(models.logits(auto.from_pretrained(out)), models.logits(model))


def test_label_names_and_what_is_set_stay(convert, tmp_path, out):
    names = {"0": "no", "1": "maybe", "2": "yes"}
    model = models.tiny("llama", "LlamaForSequenceClassification", id2label=names)
    source = models.step(tmp_path / "in", model, architectures=["LlamaForCausalLM"])
    convert(source)
    assert models.config_in(out)["id2label"] == names
    for setting in ("architectures=LlamaForCausalLM", "num_labels=2"):
        convert(source, "--set", setting, "--overwrite", code=3)


FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
GPTQ = {"quant_method": "gptq", "bits": 4}


def quantized(tensors, method):
    result = dict(tensors)
    for name in [name for name in tensors if name.endswith("proj.weight")]:
        weight, module = result.pop(name), name.removesuffix("weight")
        if method is FP8:
            result |= {name: weight.to(torch.float8_e4m3fn), f"{name}_scale_inv": torch.ones(1, 1)}
        else:
            packed = torch.ones(weight.shape[1] // 4, weight.shape[0], dtype=torch.int32)
            result |= {f"{module}qweight": packed, f"{module}qzeros": packed[:1]}
            result[f"{module}scales"] = torch.ones(1, weight.shape[0], dtype=torch.float16)
    return result


@BOTH
@pytest.mark.parametrize("method", [FP8, GPTQ], ids=["fp8", "gptq"])
def test_quantized_weights_and_their_config_go_together(convert, tmp_path, out, model_type, method):
    model, source = models.tiny(model_type), tmp_path / "in"
    plain = models.saved(tmp_path / "plain", model)
    coded = quantized(plain, method)

    def attempt(tensors, stated, *options, code=0):
        config = models.config_in(tmp_path / "plain") | {"quantization_config": stated}
        return convert(save_hf(tensors, source, config), "--overwrite", *options, code=code)

    assert "quantization_config is left out" in attempt(plain, method).out
    assert "quantization_config" not in models.config_in(out)
    assert not attempt(coded, method).err
    assert_same(exported(out), coded)
    assert models.config_in(out)["quantization_config"] == method
    assert "no quantization_config" in attempt(coded, None, code=3).err
    assert "another model's" in attempt(coded, GPTQ if method is FP8 else FP8, code=3).err
    lost = "1.self_attn.q_proj." + ("weight_scale" if method is FP8 else "scales")
    assert "scale is missing" in attempt(without(coded, lost), method, code=3).err
    assert "q_proj" in attempt(without(coded, "1.self_attn.q_proj"), method, code=3).err
    assert "bare cast" in attempt(coded, method, "--dtype", "bf16", code=2).err
    attempt(coded, method, "--average", source, code=3)
    scales = {n: t for n, t in coded.items() if "scale" in n}
    attempt(coded, method, "--diff", save_hf(scales, tmp_path / "diff"), code=3)
    attempt(coded, method, "--names", "live", "--to", "dcp", code=2)


def test_a_config_that_quantizes_as_it_runs_stays(convert, tmp_path, out):
    online = {"quant_method": "bitnet", "quantization_mode": "online"}
    convert(models.step(tmp_path / "in", models.tiny("llama"), quantization_config=online))
    assert models.config_in(out)["quantization_config"] == online


def test_a_check_that_cannot_run_is_an_error(convert, tmp_path, monkeypatch):
    child.end_idle()
    monkeypatch.setattr(child.sys, "executable", "false")  # a child that dies at once
    assert "could not run" in convert(models.step(tmp_path / "in", models.tiny("bert")), code=4).err


def test_infinity_in_a_config_does_not_stop_the_check(convert, tmp_path):
    sizes = {"vocab_size": 37, "hidden_size": 16, "num_heads": 4, "head_dim": 8, "n_groups": 1}
    config = transformers.Mamba2Config(**sizes, state_size=4, num_hidden_layers=1)
    transformers.Mamba2ForCausalLM(config).save_pretrained(tmp_path / "in")
    assert "__float__" in (tmp_path / "in/config.json").read_text()
    result = convert(tmp_path / "in", "--json").json
    assert (result["checked"], result["loads"]) == ("transformers", True)
