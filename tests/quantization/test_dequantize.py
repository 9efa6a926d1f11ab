"""--dequantize, and what becomes of quantized weights without it."""

import json

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file

import ckptcore
from tests.support import models
from tests.support.quantized import FP8, in_fp8, plain, spread, wide
from tests.support.tensors import FIXTURES, assert_same, exported, load_dcp, save_hf

RELEASED = ("fp8-block", "ct-fp8-channel", "ct-int4", "mxfp4-gpt-oss")
BLOCKS = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
UP = "model.layers.0.mlp.up_proj.weight"


def released(name):
    folder = FIXTURES / f"quant-{name}"
    return folder / "checkpoint", load_file(folder / "expected-hf.safetensors")


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    wide("llama").save_pretrained(folder := tmp_path_factory.mktemp("llama"))
    return folder


@pytest.fixture
def quantized(llama, tmp_path):
    def save(tensors=None, settings=BLOCKS):
        config = models.config_in(llama) | {"quantization_config": settings}
        return save_hf(tensors or in_fp8(exported(llama), "block"), tmp_path / "in", config)

    return save


@pytest.mark.parametrize("name", RELEASED)
def test_the_real_tools_result(cli, convert, out, name):
    source, want = released(name)
    convert(source, "--dequantize", "--verify", "model")
    assert_same(exported(out), want)
    assert "quantization_config" not in models.config_in(out)
    cli("diff", source, out)


@pytest.mark.parametrize("name", RELEASED)
def test_without_the_flag_it_is_copied(convert, out, name):
    source, _ = released(name)
    convert(source)
    assert_same(exported(out), exported(source))
    assert (
        models.config_in(out)["quantization_config"]
        == (models.config_in(source)["quantization_config"])
    )


def test_four_bit_floats_are_copied(convert, tmp_path, out):
    tensors = {"w": torch.arange(24).byte().view(4, 6).view(torch.float4_e2m1fn_x2)}
    convert(save_hf(tensors, tmp_path / "in"), "--verify", "source")
    assert_same(exported(out), tensors)


@pytest.mark.parametrize("name", RELEASED)
def test_into_live_tensors_and_dcp(convert, out, name, tmp_path):
    source, want = released(name)
    config = models.config_in(source)
    del config["quantization_config"]
    kind = models.class_of(config["model_type"])
    model = kind.from_pretrained(save_hf(want, tmp_path / "plain", config), dtype=torch.bfloat16)
    live = {key: torch.zeros_like(tensor) for key, tensor in model.state_dict().items()}
    ckptcore.load_into(live, str(source))
    assert_same(live, model.state_dict())
    convert(source, "--dequantize", "--to", "dcp", "--names", "live", "--ranks", 3)
    torch.testing.assert_close(load_dcp(out), live, rtol=0, atol=0, check_dtype=False)


def test_to_megatron(convert, tmp_path, out):
    source, want = released("fp8-block")
    convert(source, "--dequantize", "--to", "megatron", dest=tmp_path / "mcore")
    convert(tmp_path / "mcore")
    assert_same(exported(out), want)


@pytest.mark.parametrize(("option", "dtype"), [("fp32", torch.float32), ("fp16", torch.float16)])
def test_it_is_rounded_once(convert, quantized, out, option, dtype):
    convert(source := quantized(), "--dequantize", "--dtype", option)
    assert_same({UP: exported(out)[UP]}, {UP: plain(exported(source), dtype)[UP]})


@pytest.mark.parametrize("stored_as", [torch.uint8, torch.float8_e8m0fnu, torch.float32])
def test_scales_that_are_powers_of_two(convert, llama, quantized, out, stored_as):
    tensors = in_fp8(exported(llama), "block")
    powers = {n: t.to(torch.float8_e8m0fnu) for n, t in tensors.items() if n.endswith("_inv")}
    stored = {
        n: t.view(stored_as) if stored_as.itemsize == 1 else t.float() for n, t in powers.items()
    }
    convert(quantized(tensors | stored, BLOCKS | {"scale_fmt": "ue8m0"}), "--dequantize")
    assert_same(exported(out), plain(tensors | powers))


def compressed(format, **weights):
    group = {"targets": ["Linear"], "weights": weights}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": {"g": group}}


@pytest.mark.parametrize(
    ("strategy", "block"), [("tensor", (256, 128)), ("channel", (1, 128)), ("block", (96, 48))]
)
def test_compressed_tensors_fp8(convert, llama, quantized, out, strategy, block):
    tensors = exported(llama)
    codes, scales = tensors[UP].to(FP8), torch.rand(-(-256 // block[0]), -(-128 // block[1]))
    stored = {UP: codes, f"{UP}_scale": scales.flatten() if strategy == "tensor" else scales}
    stored["model.layers.0.mlp.up_proj.input_scale"] = torch.ones(1)
    stored["model.layers.0.self_attn.k_scale"] = torch.ones(1)
    weights = {"type": "float", "num_bits": 8, "strategy": strategy, "block_structure": block}
    convert(quantized(tensors | stored, compressed("float-quantized", **weights)), "--dequantize")
    want = codes.float() * spread(scales, block, codes.shape)
    assert_same(exported(out), tensors | {UP: want.bfloat16()})


def test_asymmetric_int4(convert, llama, quantized, out):
    from compressed_tensors.compressors import pack_to_int32

    tensors = exported(llama)
    codes, zeros = (torch.randint(-8, 8, (256, n), dtype=torch.int8) for n in (128, 4))
    scales = torch.rand(256, 4).bfloat16()
    stored = {n: t for n, t in tensors.items() if n != UP} | {
        f"{UP}_packed": pack_to_int32(codes, 4),
        f"{UP}_zero_point": pack_to_int32(zeros, 4, packed_dim=0),
        f"{UP}_scale": scales,
        f"{UP}_shape": torch.tensor([256, 128]),
    }
    weights = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 32}
    settings = compressed("pack-quantized", symmetric=False, **weights)
    convert(quantized(stored, settings), "--dequantize", "--verify", "source")
    want = (codes - zeros.repeat_interleave(32, 1)) * scales.repeat_interleave(32, 1)
    assert_same(exported(out), tensors | {UP: want})
    del stored[f"{UP}_zero_point"]
    refusal = convert(quantized(stored, settings), "--dequantize", "--overwrite", code=3)
    assert "zero points" in refusal.err


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"quant_method": "hqq"}, "hqq"),
        ({"quant_method": "awq", "bits": 3}, "bits = 3"),
        ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "W4A8_AWQ"),
        (compressed("marlin-24"), "marlin-24"),
        (compressed("pack-quantized", num_bits=8, strategy="channel"), "num_bits"),
        (BLOCKS | {"expert_dtype": "fp4"}, "fp4"),
        (BLOCKS | {"weight_block_size": [64, 64]}, "blocks of [64, 64]"),
        (None, "no config.json with a quantization_config"),
    ],
)
def test_other_schemes_are_refused_by_name(convert, quantized, settings, named):
    assert named in convert(quantized(settings=settings), "--dequantize", code=3).err


def test_a_weight_that_lacks_its_scale_is_refused(convert, llama, quantized):
    del (tensors := in_fp8(exported(llama), "block"))[f"{UP}_scale_inv"]
    assert UP in convert(quantized(tensors), "--dequantize", code=3).err


def test_a_scale_follows_its_weight_or_the_job_is_refused(convert, quantized, out):
    source = quantized()
    said = convert(source, "--rename", r"up_proj\.weight$=up.weight", code=2).err
    assert "parts the quantized" in said
    convert(source, "--to", "megatron", code=(2, 3))
    convert(source, "--rename", "up_proj=up")
    assert_same(exported(out), {n.replace("up_proj", "up"): t for n, t in exported(source).items()})


@pytest.mark.parametrize("option", ["--average", "--diff"])
def test_sums_take_the_unrounded_weights(convert, llama, quantized, out, option):
    source = quantized()
    assert "--dequantize" in convert(source, option, llama, code=(2, 3)).err
    convert(source, "--dequantize", option, llama, "--verify", "source")
    total = plain(exported(source), torch.float32)[UP] + exported(llama)[UP]
    assert_same({UP: exported(out)[UP]}, {UP: (total / (1 + (option == "--average"))).bfloat16()})


def test_an_adapter_is_merged_into_a_quantized_base(convert, quantized, tmp_path, out):
    source, model = quantized(), wide("llama").float()
    model.load_state_dict(plain(exported(source), torch.float32))
    tuned = get_peft_model(model, LoraConfig(target_modules=["up_proj"], init_lora_weights=False))
    tuned.save_pretrained(tmp_path / "adapter")
    convert(tmp_path / "adapter", "--base", source, "--dequantize", "--dtype", "fp32")
    torch.testing.assert_close(exported(out), dict(tuned.merge_and_unload().state_dict()))
    assert "quantization_config" not in json.dumps(models.config_in(out))


def test_diff_shows_what_quantizing_changed(cli, llama, quantized):
    found = cli("diff", source := quantized(), llama, "--json", code=1).json
    want = (plain(exported(source))[UP].float() - exported(llama)[UP]).abs().max().item()
    assert found["different"][UP]["max_difference"] == want and not found["only_in_a"]


def test_a_parameter_that_is_named_like_a_scale_stays(convert, llama, quantized, out):
    own = {"model.layers.0.altup.correct_output_scale": torch.ones(4)}
    stored = {UP: exported(llama)[UP].to(FP8), f"{UP}_scale": torch.ones(1)}
    config = compressed("float-quantized", type="float", num_bits=8, strategy="tensor")
    convert(quantized(exported(llama) | stored | own, config), "--dequantize", "--select", "all")
    assert own.keys() < exported(out).keys()


def test_the_config_of_the_other_fp8_scheme_is_refused(convert, llama, quantized):
    assert "another model's" in convert(quantized(in_fp8(exported(llama), "channel")), code=3).err
    rows = compressed("float-quantized", type="float", num_bits=8, strategy="channel")
    assert "another model's" in convert(quantized(settings=rows), code=3).err
