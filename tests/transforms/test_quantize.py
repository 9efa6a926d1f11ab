"""--quantize, against the real tools' bytes, plain torch and transformers' loader."""

import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from tests.support import models, stalling
from tests.support.quantized import FP8, in_fp8, plain, wide
from tests.support.servers import process, wait_for
from tests.support.tensors import FIXTURES, assert_same, digests, exported, save_hf

SCHEMES = ("block", "channel")
CORE = ("llama", "qwen3_moe")
FAMILIES = (
    *("llama", "mistral", "qwen2", "qwen3", "phi3", "granite", "olmo2", "smollm3", "gemma"),
    *("gemma2", "gemma3_text", "mixtral", "olmoe", "qwen2_moe", "qwen3_moe", "glm4_moe"),
    *("deepseek_v3", "gpt_oss"),
)
NEWER = ("qwen3_next", "qwen3_5_moe", "qwen3_vl", "qwen3_vl_moe", "gemma3", "hy_v3", "nemotron_h")


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    wide("llama").save_pretrained(folder := tmp_path_factory.mktemp("llama"))
    return folder


def coded(folder):
    return {name for name, tensor in exported(folder).items() if tensor.dtype == FP8}


def left_in(folder):
    settings = models.config_in(folder)["quantization_config"]
    return set(settings.get("ignore") or settings["modules_to_not_convert"])


def gap(got, want):
    return ((got.float() - want.float()).norm() / want.float().norm()).item()


@pytest.mark.parametrize("scheme", SCHEMES)
def test_the_bytes_are_those_of_transformers_and_llm_compressor(convert, out, scheme):
    fixture = FIXTURES / f"quantize-fp8-{scheme}"
    convert(fixture / "checkpoint", "--quantize", f"fp8-{scheme}", "--verify", "model")
    assert_same(exported(out), load_file(fixture / "expected-hf.safetensors"))


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize(
    "family", [pytest.param(f, marks=() if f in CORE else pytest.mark.slow) for f in FAMILIES]
)
def test_every_family_loads_and_is_nearly_the_trained_model(convert, tmp_path, out, family, scheme):
    model = wide(family)
    convert(models.step(tmp_path / "in", model), "--quantize", f"fp8-{scheme}")
    published, chosen = models.saved(tmp_path / "plain", model), coded(out)
    matrices = {n for n, t in published.items() if t.dim() == 2 and n.endswith(".weight")}
    left = {name.split(".")[-2] for name in matrices - chosen}
    assert left <= {"embed_tokens", "lm_head", "gate", "router", "shared_expert_gate"}
    assert {name.removesuffix(".weight") for name in matrices - chosen} <= left_in(out)
    assert_same(exported(out), in_fp8(published, scheme, chosen.__contains__))
    loaded, info = type(model).from_pretrained(out, output_loading_info=True)
    assert not info["missing_keys"] and not info["unexpected_keys"]
    assert gap(models.logits(loaded), models.logits(model)) < 0.1


@pytest.mark.parametrize("scheme", SCHEMES)
def test_it_says_what_it_cost(convert, llama, out, scheme):
    said = convert(llama, "--quantize", f"fp8-{scheme}", "--json").json["quantization"]
    before, after = exported(llama), plain(exported(out), torch.float32)
    errors = {name: gap(after[name], before[name]) for name in coded(out)}
    worst = sorted(errors, key=errors.get, reverse=True)[:5]
    whole = (torch.cat([side[name].flatten() for name in errors]) for side in (after, before))
    assert said["tensors"] == 14 and said["relative_error"] == pytest.approx(gap(*whole), 1e-3)
    assert said["worst"] == pytest.approx({name: errors[name] for name in worst}, 1e-3)


def test_keep_dtype_leaves_all_that_vllm_joins(convert, llama, out):
    spared = ("--keep-dtype", "*.0.self_attn.k_proj.*", "--keep-dtype", "*.1.mlp.up_proj.*")
    convert(llama, "--quantize", "fp8-block", *spared)
    left = {f"model.layers.0.self_attn.{part}_proj" for part in "qkv"}
    left |= {f"model.layers.1.mlp.{part}_proj" for part in ("gate", "up")}
    assert left_in(out) == left | {"lm_head", "model.embed_tokens"} and len(coded(out)) == 9


def test_ragged_weights_are_left_with_a_note(convert, tmp_path, out):
    model = wide("llama", num_key_value_heads=2)
    said = convert(models.step(tmp_path / "in", model), "--quantize", "fp8-block").out
    assert "no whole number of 128 x 128 blocks" in said
    kinds = {name.split(".")[-2] for name in coded(out)}
    assert kinds == {"o_proj", "gate_proj", "up_proj", "down_proj"}
    assert gap(models.logits(type(model).from_pretrained(out)), models.logits(model)) < 0.1


def test_a_job_that_would_quantize_nothing_is_refused(convert, tmp_path):
    source = models.step(tmp_path / "in", models.tiny("llama"))
    assert "--quantize fp8-channel" in convert(source, "--quantize", "fp8-block", code=2).err


def test_stacked_experts_are_ignored_by_the_names_that_engines_ask_about(convert, tmp_path, out):
    from compressed_tensors.utils.match import match_name

    convert(models.step(tmp_path / "in", wide("gpt_oss")), "--quantize", "fp8-channel")
    for module, is_left in (("mlp.experts.0.gate_proj", True), ("self_attn.q_proj", False)):
        assert any(match_name(f"model.layers.1.{module}", each) for each in left_in(out)) == is_left


def test_a_classifiers_head_and_a_tied_one_are_left(convert, tmp_path):
    kinds = {"score": {"kind": "LlamaForSequenceClassification"}}
    for head, changes in (kinds | {"lm_head": {"tie_word_embeddings": True}}).items():
        model, dest = wide("llama", **changes), tmp_path / f"{head}-fp8"
        convert(models.step(tmp_path / head, model), "--quantize", "fp8-channel", dest=dest)
        assert left_in(dest) == {head, "model.embed_tokens"}
        assert gap(models.logits(type(model).from_pretrained(dest)), models.logits(model)) < 0.2


def test_what_cannot_be_quantized_is_refused(convert, llama, tmp_path):
    option = ("--quantize", "fp8-block")
    gpt2 = models.step(tmp_path / "gpt2", models.tiny("gpt2"))
    assert "has none for this class of gpt2" in convert(gpt2, *option, code=2).err
    assert "--assets" in convert(save_hf(exported(llama), tmp_path / "bare"), *option, code=2).err
    assert "--quantize" in convert(llama, *option, "--to", "dcp", code=2).err
    assert "--dequantize" in convert(FIXTURES / "quant-fp8-block/checkpoint", *option, code=3).err
    (tensors := exported(llama))[name := "model.layers.1.mlp.up_proj.weight"][200, 3] = torch.nan
    diverged = save_hf(tensors, tmp_path / "nan", models.config_in(llama))
    said = convert(diverged, *option, code=3).err
    assert name in said and "NaN or Inf" in said


def test_from_one_scheme_to_the_other(convert, llama, tmp_path, out):
    convert(llama, "--quantize", "fp8-block", dest=tmp_path / "blocks")
    convert(tmp_path / "blocks", "--dequantize", "--quantize", "fp8-channel", "--verify", "source")
    assert_same(exported(out), in_fp8(plain(in_fp8(exported(llama), "block")), "channel"))


def test_a_megatron_moe_goes_to_fp8_in_one_command(convert, out):
    fixture = FIXTURES / "megatron-qwen3moe-ep2"
    options = ("--assets", fixture, "--quantize", "fp8-channel", "--verify", "model")
    convert(fixture / "checkpoint", *options)
    assert_same(exported(out), in_fp8(load_file(fixture / "expected-hf.safetensors"), "channel"))


def test_reference_logits_allow_for_the_rounding_and_no_more(convert, tmp_path):
    model, reference = wide("llama").float(), tmp_path / "logits.safetensors"
    options = ("--quantize", "fp8-block", "--verify", "model", "--reference-logits", reference)
    for logits, code in ((models.logits(wide("llama", seed=1)), 4), (models.logits(model), 0)):
        save_file({"input_ids": models.IDS, "logits": logits}, reference)
        convert(models.step(tmp_path / "in", model), *options, code=code)


@pytest.mark.parametrize("scheme", ["block", pytest.param("channel", marks=pytest.mark.slow)])
def test_threads_memory_and_a_kill_change_nothing(convert, tmp_path, out, scheme):
    source, mark = tmp_path / "in", tmp_path / "mark"
    wide("llama", hidden_size=384, intermediate_size=5120).save_pretrained(source)
    options = ("--quantize", f"fp8-{scheme}", "--max-shard-size", "5MB", "--json")
    whole = convert(source, *options, dest=tmp_path / "whole").json
    options += ("--workers", "1", "--memory", "3MiB")
    command = ("ckptflow.cli", "convert", source, out, "--direct", *options)
    with process(stalling.command(mark, 6_000_000, *command), tmp_path / "log") as child:
        wait_for(mark.exists)
        child.kill()
    resumed = convert(source, *options).json
    assert resumed["kept"] and digests(out) == digests(tmp_path / "whole")
    assert resumed["quantization"] == whole["quantization"]
    assert_same(exported(out), in_fp8(exported(source), scheme))


def test_torch_is_not_imported(llama, tmp_path, out):
    jobs = [
        {"source": str(llama), "dest": str(out), "quantize": "fp8-block"},
        {"source": str(out), "dest": str(tmp_path / "back"), "dequantize": True},
    ]
    script = (
        f"import sys, ckptcore; [*map(ckptcore.convert, {jobs})]; assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-P", "-c", script], check=True)
    assert "quantization_config" not in models.config_in(tmp_path / "back")


@pytest.mark.parametrize("scheme", ["int4", "nvfp4", "mxfp4", "mxfp8"])
@pytest.mark.parametrize(
    "family",
    [pytest.param(f, marks=() if f in CORE else pytest.mark.slow) for f in FAMILIES + NEWER],
)
def test_transformers_gives_the_logits_of_what_we_read(convert, tmp_path, out, family, scheme):
    model = wide(family)
    said = convert(models.step(tmp_path / "in", model), "--quantize", scheme, "--verify", "source")
    convert(out, "--dequantize", dest=tmp_path / "plain")
    want = models.logits(type(model).from_pretrained(tmp_path / "plain"))
    assert gap(want, models.logits(model)) < 0.5
    try:
        loaded, info = type(model).from_pretrained(out, output_loading_info=True)
        is_right = not any(info.values()) and gap(models.logits(loaded), want) < 0.02
    except RuntimeError:
        is_right = False
    # This fails once transformers has mended its loader, and the warning should then go.
    assert is_right != ("transformers 5.27" in said.err)


def test_gpt_oss_gets_its_own_mxfp4(convert, tmp_path, out):
    model = wide("gpt_oss")
    convert(models.step(tmp_path / "in", model), "--quantize", "mxfp4", "--verify", "source")
    coded = {name: tensor for name, tensor in exported(out).items() if tensor.dtype == torch.uint8}
    assert coded["model.layers.1.mlp.experts.gate_up_proj_blocks"].shape == (3, 512, 4, 16)
    assert (
        len(coded) == 8 and models.config_in(out)["quantization_config"]["quant_method"] == "mxfp4"
    )
    assert gap(models.logits(type(model).from_pretrained(out)), models.logits(model)) < 0.2
    said = convert(tmp_path / "in", "--quantize", "int4", "--overwrite")
    assert "--quantize mxfp4 quantizes them" in said.err


def test_stacked_experts_that_transformers_would_misread_stay_plain(convert, tmp_path, out):
    model = wide("qwen3_vl_moe")
    said = convert(models.step(tmp_path / "in", model), "--quantize", "fp8-block")
    assert "stacked experts stay unquantized" in said.err and coded(out)
    assert gap(models.logits(type(model).from_pretrained(out)), models.logits(model)) < 0.1


def test_the_language_model_loads_alone_from_a_model_with_a_tower(convert, tmp_path, out):
    wide("qwen3_5").save_pretrained(source := tmp_path / "in")
    convert(source, "--quantize", "fp8-channel")
    got, want = (models.logits(AutoModelForCausalLM.from_pretrained(f)) for f in (out, source))
    assert (got - want).float().norm() < 0.1 * want.float().norm()
