import json

import pytest
import torch

from tests.support.tensors import assert_same, exported, load_dcp, raw, save_dcp, save_hf

TARGETS = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
EIGHT_BITS = ["e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz", "e8m0fnu"]


def bit_patterns():
    """All of the narrow types. Of the wide ones random bits, and the ties between roundings."""
    generator = torch.Generator().manual_seed(0)
    every = torch.arange(-(2**15), 2**15, dtype=torch.int32)
    ties = torch.cat([(every << 16) + low for low in (0x7FFF, 0x8000, 0x8001, 0x1000, 0x0FFF)])
    noise = torch.randint(-(2**31), 2**31, (2**16,), generator=generator).to(torch.int32)
    single = torch.cat([ties, noise]).view(torch.float32)
    patterns = {
        "f32": single,
        "f64": torch.cat([single.double() * (1 + 2**-40), single.double() * (1 - 2**-40)]),
        "bf16": every.to(torch.int16).view(torch.bfloat16),
        "f16": every.to(torch.int16).view(torch.float16),
    }
    octets = torch.arange(256, dtype=torch.uint8)
    return patterns | {n: octets.view(getattr(torch, f"float8_{n}")) for n in EIGHT_BITS}


@pytest.mark.parametrize("option", TARGETS)
def test_casts_equal_torch(convert, tmp_path, out, option):
    source = {}
    for name, tensor in bit_patterns().items():
        overflows = tensor.double().isfinite() & tensor.to(TARGETS[option]).isinf()
        source[name] = tensor[~overflows].clone()
    torch.save(source, tmp_path / "model.pt")
    convert(tmp_path / "model.pt", "--dtype", option, "--verify", "source", "--no-check-finite")
    for name, got in exported(out).items():
        want = source[name].to(TARGETS[option])
        assert torch.equal(got.isnan(), want.isnan()), name
        assert raw(got[~got.isnan()]) == raw(want[~want.isnan()]), name


def test_integers_and_step_counts_stay_and_the_config_follows(convert, tmp_path, out):
    kept = {"ids": torch.tensor([2**40 + 1]), "mask": torch.tensor([True])}
    counts = ("optimizer.state.w.step", "opt_state.0.count", "global_step", "ema.num_updates")
    kept |= dict.fromkeys(counts, torch.tensor(1001.0))
    config = {"model_type": "x", "dtype": "float32", "torch_dtype": "float32"}
    save_hf({**kept, "w": torch.ones(30)}, tmp_path / "in", config)
    convert(tmp_path / "in", "--dtype", "torch.bfloat16", "--select", "all")
    assert_same(exported(out), {**kept, "w": torch.ones(30, dtype=torch.bfloat16)})
    written = json.loads((out / "config.json").read_text())
    assert written["dtype"] == written["torch_dtype"] == "bfloat16"


@pytest.mark.parametrize(("option", "value"), [("fp16", 65520.0), ("fp16", -1e9), ("bf16", 3.4e38)])
def test_an_overflow_is_refused(convert, tmp_path, option, value):
    save_dcp({"big": torch.tensor([1.0, float("nan"), value])}, tmp_path / "in")
    error = convert(tmp_path / "in", "--dtype", option, code=2).err
    assert "big" in error and "overflows" in error


@pytest.mark.parametrize(
    "scale", ["up.weight_scale_inv", "up.weight_scale", "up.scale", "up.weight._scale"]
)
@pytest.mark.parametrize("options", [(), ("--exclude", "*scale*")])
def test_scaled_fp8_is_not_cast(convert, tmp_path, scale, options):
    tensors = {"up.weight": torch.ones(2, 2).to(torch.float8_e4m3fn), scale: torch.ones(1)}
    save_hf(tensors, tmp_path / "in")
    assert scale in convert(tmp_path / "in", "--dtype", "bf16", *options, code=2).err


@pytest.mark.parametrize("option", ["fp16", "bf16"])
def test_a_cast_never_flushes_adams_moments_to_zero(convert, tmp_path, out, option):
    model = torch.nn.Linear(4, 4, bias=False)
    optimizer = torch.optim.AdamW(model.parameters())
    (model.weight.sum() * 1e-4).backward()
    optimizer.step()
    save_dcp({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, tmp_path / "in")
    convert(tmp_path / "in", "--to", "dcp", "--dtype", option)
    got, want = load_dcp(out), optimizer.state[model.weight]["exp_avg_sq"]
    assert got["model.weight"].dtype == TARGETS[option]
    torch.testing.assert_close(got["optimizer.state.0.exp_avg_sq"].float(), want, rtol=0.01, atol=0)
