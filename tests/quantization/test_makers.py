"""Each scheme against its maker's own writer and reader."""

import json
import shutil

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from tests.support import makers, models
from tests.support.makers import PRESETS, digests_of
from tests.support.tensors import assert_same, exported, save_hf

UP = "model.layers.0.mlp.up_proj"


def recorded(name):
    return json.loads((makers.FOLDER / f"{name}.json").read_text())


def read_digests(folder, source):
    """ModelOpt reads NVFP4's code of minus zero as zero."""
    zero = 0.0 if "nvfp4" in source else -0.0
    return digests_of({name: tensor + zero for name, tensor in exported(folder).items()})


def read_by_compressed_tensors(folder):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationConfig

    config = QuantizationConfig.model_validate(models.config_in(folder)["quantization_config"])
    (scheme,), stored = config.config_groups.values(), exported(folder)
    compressor, weights = BaseCompressor.get_value_from_registry(config.format), {}
    for module in (n.removesuffix("weight_scale") for n in stored if n.endswith("weight_scale")):
        own = {n.removeprefix(module): t for n, t in stored.items() if n.startswith(module)}
        weights[f"{module}weight"] = compressor.decompress(own, scheme)["weight"]
    return weights


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("scheme", PRESETS)
def test_the_bytes_are_llm_compressors(convert, tmp_path, out, scheme, dtype):
    convert(makers.save_source(tmp_path / "in", dtype), "--quantize", scheme, "--verify", "source")
    assert digests_of(exported(out)) == recorded("llm-compressor")[f"{scheme} {dtype}"]


@pytest.mark.parametrize(
    "options", [*PRESETS, "int4 --group-size 32", "nvfp4 --rounding stochastic"]
)
def test_compressed_tensors_reads_what_we_read(convert, tmp_path, out, options):
    source = makers.save_source(tmp_path / "in", "bfloat16")
    convert(source, "--quantize", *options.split(), dest=(packed := tmp_path / "packed"))
    convert(packed, "--dequantize", "--verify", "source")
    want = read_by_compressed_tensors(packed)
    assert len(want) == 7
    assert_same({name: exported(out)[name] for name in want}, want)
    assert exported(out).keys() == exported(source).keys()


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        *(("modelopt-fp8", "fp32"), ("modelopt-nvfp4", "fp32")),
        *(("gptq-4", "fp16"), ("gptq-8", "fp16"), ("awq", "fp16")),
    ],
)
def test_we_read_what_the_maker_reads(convert, out, name, dtype):
    convert(makers.FOLDER / name, "--dequantize", "--dtype", dtype, "--verify", "source")
    assert read_digests(out, name) == recorded(name)
    assert "quantization_config" not in models.config_in(out)
    assert not (out / "hf_quant_config.json").exists()
    assert AutoModelForCausalLM.from_pretrained(out).state_dict().keys() == exported(out).keys()


def test_modelopts_settings_in_their_side_file_alone(convert, tmp_path, out):
    source = shutil.copytree(makers.FOLDER / "modelopt-nvfp4", tmp_path / "in")
    del (config := models.config_in(source))["quantization_config"]
    (source / "config.json").write_text(json.dumps(config))
    convert(source, "--dequantize", "--dtype", "fp32")
    assert read_digests(out, "nvfp4") == recorded("modelopt-nvfp4")
    assert not (out / "hf_quant_config.json").exists()


@pytest.mark.parametrize(
    ("name", "lost"),
    [
        ("gptq-4", "g_idx"),
        ("gptq-4", "qzeros"),
        ("awq", "scales"),
        ("modelopt-nvfp4", "weight_scale_2"),
    ],
)
def test_a_lost_part_is_refused(convert, tmp_path, name, lost):
    del (tensors := exported(makers.FOLDER / name))[f"{UP}.{lost}"]
    source = save_hf(tensors, tmp_path / "in", models.config_in(makers.FOLDER / name))
    said = convert(source, "--dequantize", code=3).err
    assert UP in said


def test_a_group_index_beyond_the_groups_is_refused(convert, tmp_path):
    (tensors := exported(makers.FOLDER / "gptq-4"))[f"{UP}.g_idx"][5] = 4
    source = save_hf(tensors, tmp_path / "in", models.config_in(makers.FOLDER / "gptq-4"))
    assert "g_idx names a group" in convert(source, "--dequantize", code=3).err


def in_4_bits(folder, **settings):
    source = makers.save_source(folder / "plain", "bfloat16", is_plain=True)
    options = BitsAndBytesConfig(
        load_in_4bit=True, **{f"bnb_4bit_{k}": v for k, v in settings.items()}
    )
    model = AutoModelForCausalLM.from_pretrained(
        source, quantization_config=options, device_map="cpu"
    )
    model.save_pretrained(folder / "base")
    return model


def read_by_bitsandbytes(model):
    from bitsandbytes.functional import dequantize_4bit

    coded = {n: p for n, p in model.named_parameters() if getattr(p, "quant_state", None)}
    return {
        name: dequantize_4bit(weight.data, weight.quant_state) for name, weight in coded.items()
    }


@pytest.mark.parametrize("storage", ["uint8", "bfloat16"])
@pytest.mark.parametrize("is_nested", [False, True])
@pytest.mark.parametrize("kind", ["nf4", "fp4"])
def test_we_read_what_bitsandbytes_reads(convert, tmp_path, out, kind, is_nested, storage):
    model = in_4_bits(tmp_path, quant_type=kind, use_double_quant=is_nested, quant_storage=storage)
    convert(tmp_path / "base", "--dequantize", "--verify", "source")
    want = read_by_bitsandbytes(model)
    assert len(want) == 7
    for name, weight in want.items():
        assert torch.equal(exported(out)[name], weight)


def test_a_qlora_adapter_merges_into_the_base_that_it_was_trained_on(convert, tmp_path, out):
    base = in_4_bits(tmp_path, quant_type="nf4", use_double_quant=True)
    tuned = get_peft_model(base, LoraConfig(target_modules="all-linear", init_lora_weights=False))
    tuned.save_pretrained(tmp_path / "adapter")
    convert(tmp_path / "adapter", "--base", tmp_path / "base", "--dequantize")
    got, want = (
        models.logits(AutoModelForCausalLM.from_pretrained(out)),
        models.logits(tuned.eval()),
    )
    assert (got - want).float().norm() < 0.02 * want.float().norm()
    said = convert(
        tmp_path / "adapter",
        "--base",
        tmp_path / "base",
        "--quantize",
        "like-base",
        dest=tmp_path / "again",
        code=2,
    ).err
    assert "bitsandbytes, which ckptflow cannot write" in said


@pytest.mark.parametrize("skipped", [[], ["c_attn", "c_fc", "mlp.c_proj"]], ids=["all", "square"])
def test_gpt_2_gets_its_inputs_first_again(convert, tmp_path, out, skipped):
    models.tiny("gpt2", n_embd=64).save_pretrained(tmp_path / "plain")
    options = BitsAndBytesConfig(load_in_4bit=True, llm_int8_skip_modules=[*skipped, "lm_head"])
    base = AutoModelForCausalLM.from_pretrained(
        tmp_path / "plain", quantization_config=options, device_map="cpu"
    )
    base.save_pretrained(tmp_path / "base")
    convert(tmp_path / "base", dest=tmp_path / "as-it-is")
    settings = LoraConfig(target_modules="all-linear", init_lora_weights=False)
    (tuned := get_peft_model(base, settings).eval()).save_pretrained(tmp_path / "adapter")
    convert(tmp_path / "adapter", "--base", tmp_path / "base", "--dequantize", "--dtype", "fp32")
    got, want = models.logits(AutoModelForCausalLM.from_pretrained(out)), models.logits(tuned)
    assert (got - want).norm() < 0.02 * want.norm()
