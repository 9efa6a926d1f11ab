"""The shapes of scales and packed weights are checked when a quantized model is copied."""

import json

import pytest
import torch

from tests.support import models
from tests.support.quantized import wide
from tests.support.tensors import FIXTURES, assert_same, exported, save_hf


def words(*shape):
    return torch.zeros(shape, dtype=torch.int32)


def gptq(rows, columns, bits=4, group=32):
    return {
        "qweight": words(columns * bits // 32, rows),
        "scales": torch.ones(columns // group, rows).half(),
        "qzeros": words(columns // group, rows * bits // 32),
        "g_idx": words(columns),
    }


def awq(rows, columns):
    parts = gptq(rows, columns)
    return {"qweight": words(columns, rows // 8)} | {k: parts[k] for k in ("scales", "qzeros")}


def nf4(rows, columns, storage=torch.uint8):
    state = json.dumps({"shape": [rows, columns], "blocksize": 64, "nested_blocksize": 256})
    return {
        "weight": torch.zeros(rows * columns // 2 // storage.itemsize, 1, dtype=storage),
        "weight.absmax": torch.ones(rows * columns // 64).byte(),
        "weight.nested_absmax": torch.ones(-(-rows * columns // 64 // 256)),
        "weight.quant_map": torch.ones(16),
        "weight.quant_state.bitsandbytes__nf4": torch.tensor(list(state.encode())).byte(),
    }


def int8(rows, columns):
    return {"weight": torch.zeros(rows, columns).char(), "SCB": torch.ones(rows)}


def nvfp4(rows, columns):
    return {
        "weight_packed": torch.zeros(rows, columns // 2).byte(),
        "weight_scale": torch.ones(rows, columns // 16).to(torch.float8_e4m3fn),
        "weight_global_scale": torch.ones(1),
    }


GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32}
FP4 = {"type": "float", "num_bits": 4, "strategy": "tensor_group", "group_size": 16}
LAYOUTS = {
    "gptq": (gptq, GPTQ),
    "gptq in 3 bits": (lambda *shape: gptq(*shape, bits=3), GPTQ | {"bits": 3}),
    "gptq by rows": (lambda rows, n: gptq(rows, n, group=n), GPTQ | {"group_size": -1}),
    "gptq by module": (
        lambda *shape: gptq(*shape, bits=8),
        GPTQ | {"dynamic": {".*": {"bits": 8}}},
    ),
    "awq": (awq, GPTQ | {"quant_method": "awq", "version": "gemm"}),
    "nf4": (nf4, {"load_in_4bit": True}),
    "nf4 in floats": (lambda *shape: nf4(*shape, torch.bfloat16), {"load_in_4bit": True}),
    "int8": (int8, {"load_in_8bit": True}),
    "nvfp4": (
        nvfp4,
        {
            "quant_method": "compressed-tensors",
            "format": "nvfp4-pack-quantized",
            "config_groups": {"g": {"weights": FP4}},
        },
    ),
}
UP = "model.layers.1.mlp.up_proj"


@pytest.fixture(scope="module")
def llama():
    return wide("llama")


def packed(model, pack, settings, ending="_proj.weight"):
    tensors = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    for name in [name for name in tensors if name.endswith(ending)]:
        parts = pack(*tensors.pop(name).shape)
        tensors |= {name.removesuffix("weight") + part: t for part, t in parts.items()}
    return tensors, model.config.to_dict() | {"quantization_config": settings}


def halve(tensors, name, dim=0):
    return tensors | {name: tensors[name].narrow(dim, 0, tensors[name].shape[dim] // 2).clone()}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_whole_model_is_copied_and_a_cut_one_is_refused(convert, llama, tmp_path, out, layout):
    tensors, config = packed(llama, *LAYOUTS[layout])
    assert convert(save_hf(tensors, tmp_path / "in", config), "--json").json["loads"]
    assert_same(exported(out), tensors)
    for name in [
        n for n in tensors if n.startswith(UP) and not n.endswith(("map", "global_scale"))
    ]:
        cut = save_hf(halve(tensors, name), tmp_path / name, config)
        assert UP in convert(cut, code=3, dest=tmp_path / "refused").err


@pytest.mark.parametrize("layout", ["gptq", "awq", "nf4", "nvfp4"])
def test_packed_weights_are_held_against_the_models_sizes(convert, llama, tmp_path, layout):
    tensors, config = packed(llama, *LAYOUTS[layout])
    source = save_hf(tensors, tmp_path / "in", config | {"intermediate_size": 512})
    assert "[512, 128]" in convert(source, code=3).err


@pytest.mark.parametrize(
    ("fixture", "ending", "dim"),
    [
        ("fp8-block", "weight_scale_inv", 0),
        ("fp8-block", "weight_scale_inv", 1),
        ("ct-fp8-channel", "weight_scale", 0),
        ("ct-int4", "weight_scale", 0),
        ("ct-int4", "weight_packed", 1),
        ("mxfp4-gpt-oss", "_scales", 0),
        ("mxfp4-gpt-oss", "_blocks", 1),
    ],
)
def test_a_real_tools_model_that_is_cut_short(convert, tmp_path, fixture, ending, dim):
    tensors = exported(source := FIXTURES / f"quant-{fixture}" / "checkpoint")
    name = next(n for n, t in tensors.items() if n.endswith(ending) and t.shape[dim] > 1)
    cut = save_hf(halve(tensors, name, dim), tmp_path / "in", models.config_in(source))
    assert name.removesuffix(ending) in convert(cut, code=3).err
    assert convert(cut, "--select", "all", "--json").json["loads"] is False


def test_settings_in_a_side_file_are_checked_too(convert, llama, tmp_path):
    tensors, _ = packed(llama, gptq, GPTQ)
    source = save_hf(tensors, tmp_path / "in", llama.config.to_dict())
    for group_size, code in ((64, 3), (32, 0)):
        settings = {"bits": 4, "group_size": group_size}
        (source / "quantize_config.json").write_text(json.dumps(settings))
        assert ("its part scales is" in convert(source, code=code).err) == bool(code)


def test_a_layout_that_is_not_known_is_copied(convert, llama, tmp_path, out):
    tensors, config = packed(llama, gptq, GPTQ | {"quant_method": "awq", "version": "gemv"})
    convert(save_hf(tensors, tmp_path / "in", config))
    assert_same(exported(out), tensors)


def test_gpt2_is_quantized_with_its_inputs_last(convert, tmp_path):
    model = models.tiny("gpt2", n_embd=32)
    tensors, config = packed(model, lambda inputs, rows: gptq(rows, inputs), GPTQ, "c_fc.weight")
    assert convert(save_hf(tensors, tmp_path / "in", config), "--json").json["loads"]
