"""NaN and Inf are refused in weights, and pass where they are no fault."""

import re
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch

from ckptcore.stages.finite import Search
from ckptcore.tensors.dtypes import BY_NAME
from tests.support.tensors import (
    assert_same,
    digests,
    exported,
    load_dcp,
    save_dcp,
    save_hf,
    weights,
)

INF, NAN = float("inf"), float("nan")
SMALL_TYPES = [name for name, dtype in BY_NAME.items() if dtype.floating and dtype.size <= 2]


def faults(outcome):
    return re.search(r"hold NaN or Inf: (.*?)\. The", outcome.err)[1].split(", ")


def is_finite(bits, dtype):
    (search := Search()).look_at(bits.view(np.uint8), [("w", dtype.name, 0, bits.nbytes)])
    return not search.names


@pytest.mark.parametrize("name", SMALL_TYPES)
def test_every_bit_pattern_is_judged_as_torch_judges_it(name):
    dtype = BY_NAME[name]
    bits = np.arange(256**dtype.size, dtype=dtype.carrier)
    finite = torch.from_numpy(bits).view(getattr(torch, name)).double().isfinite().numpy()
    assert is_finite(bits[finite], dtype)
    for pattern in bits[~finite]:
        assert not is_finite(np.insert(bits[finite][::61], 1, pattern), dtype)
        assert not is_finite(np.append(np.zeros(2000, bits.dtype), pattern), dtype)


@pytest.mark.parametrize("value", [NAN, -NAN, INF, -INF])
@pytest.mark.parametrize(
    "dtype", [torch.bfloat16, torch.float32, torch.float64, torch.float8_e5m2, torch.complex64]
)
def test_one_element_of_a_large_weight_is_found(convert, tmp_path, dtype, value):
    weight = torch.ones(1500, 1000, dtype=torch.float64)
    weight[1499, 999] = value
    largest = torch.tensor([torch.finfo(dtype).max, torch.finfo(dtype).min], dtype=torch.float64)
    source = save_hf({"a.weight": largest.to(dtype), "b.weight": weight.to(dtype)}, tmp_path / "in")
    assert faults(convert(source, "--memory", "3MiB", code=4)) == ["b.weight"]


def test_an_export_made_without_the_check_still_verifies_and_repeats(cli, convert, tmp_path, out):
    source = save_hf(tensors := {"w": torch.tensor([1, NAN])}, tmp_path / "in")
    convert(source, "--no-check-finite")
    assert_same(exported(out), tensors)
    before = digests(out, "*")
    assert cli("verify", out, "--json").json["tensors"] == 1
    repeated = convert(source, "--json")
    assert repeated.json["status"] == "unchanged" and "holds NaN or Inf: w" in repeated.err
    assert faults(convert(source, "--overwrite", code=4)) == ["w"]
    assert digests(out, "*") == before


def test_infinity_by_design_passes_but_nan_there_does_not(convert, tmp_path, out):
    observer = torch.ao.quantization.MinMaxObserver().state_dict(prefix="observer.")
    mask = torch.nn.Transformer.generate_square_subsequent_mask(4)
    tensors = weights() | observer | {"text.attn_mask": mask, "q.input_max": torch.tensor(INF)}
    convert(save_hf(tensors, tmp_path / "in"))
    assert_same(exported(out), tensors)
    source = save_hf(tensors | {"text.attn_mask": mask * 0}, tmp_path / "nan")
    assert faults(convert(source, "--overwrite", code=4)) == ["text.attn_mask"]


def test_the_infinite_buffers_of_transformers_and_diffusers_pass(convert, tmp_path, out):
    declaration = re.compile(
        r"(?:self\.(\w+) = (?:torch\.)?nn\.(?:Buffer|Parameter)\(|register_buffer\(\s*\"(\w+)\""
        r"|init\.\w+\(module\.(\w+)).*\binf\b(?!.*persistent=False)"
    )
    names = set()
    for package in ("transformers", "diffusers"):
        for path in (Path(find_spec(package).origin).parent / "models").rglob("*.py"):
            if re.search(r"[\".]-?inf\b", text := path.read_text()):
                names |= {"".join(groups) for groups in declaration.findall(text)}
    assert "input_min" in names
    tensors = {f"layer.{name}": torch.tensor([INF, -INF]) for name in names}
    convert(save_hf(tensors, tmp_path / "in"))
    assert_same(exported(out), tensors)


def training_state():
    model = {"a.weight": torch.ones(2, 2), "logit_scale": torch.ones(()), "loss": torch.ones(())}
    moments = {"exp_avg": torch.ones(2), "exp_avg_sq": torch.ones(())}
    return {"model": model, "optimizer": {"state": {"a.weight": moments}}}


def test_a_trainers_bookkeeping_passes(convert, tmp_path, out):
    state = training_state() | {
        "best_loss": torch.tensor(INF),
        "lowest_perplexity": torch.tensor(INF),
        "scaler": {"scale": torch.tensor(INF)},
        "callbacks": {"ModelCheckpoint": {"kth_value": torch.tensor(INF)}},
        "history": torch.tensor([2.0, NAN]),
        "queue": torch.full((2, 2), NAN),
    }
    state["optimizer"]["loss_scaler"] = {"cur_scale": torch.tensor(INF)}
    bucket = "distributed.dp_group_idx_0.gbuf_idx_0.dtype_bf16.bucket_idx_0.exp_avg"
    state["optimizer"][bucket] = torch.tensor([1.0, NAN])  # Megatron's padding
    convert(source := save_dcp(state, tmp_path / "in"), "--to", "dcp")
    assert_same(load_dcp(out), load_dcp(source))


def test_nan_in_a_training_states_model_or_moments_is_refused(convert, tmp_path):
    state = training_state() | {"ema": {"gamma": torch.ones(2)}}
    moments = state["optimizer"]["state"]["a.weight"]
    for tensor in (*state["model"].values(), *moments.values(), state["ema"]["gamma"]):
        tensor.fill_(NAN)
    source = save_dcp(state, tmp_path / "in")
    assert faults(convert(source, "--to", "dcp", code=4)) == sorted(load_dcp(source))


@pytest.mark.parametrize("to", ["hf", "dcp"])
def test_a_models_own_scalars_are_no_bookkeeping(convert, tmp_path, to):
    scalars = {name: torch.tensor(NAN) for name in ("logit_scale", "scaler.mean", "temperature")}
    source = save_hf(weights() | scalars | {"best_loss": torch.tensor(INF)}, tmp_path / "in")
    assert faults(convert(source, "--to", to, code=4)) == list(scalars)


def test_nan_that_is_not_exported_passes(convert, tmp_path, out):
    padded = torch.tensor([1, 2, NAN])  # FSDP saves a shard's padding with its storage
    state = {"model": {"w": padded[:2]}, "optimizer": {"state": {0: {"exp_avg": padded}}}}
    torch.save(state, tmp_path / "state.pt")
    convert(tmp_path / "state.pt")
    assert_same(exported(out), {"w": torch.tensor([1.0, 2.0])})


def test_packed_codes_pass_and_their_scales_are_checked(convert, tmp_path, out):
    ones = torch.full((4, 2), 0xFF, dtype=torch.uint8)
    tensors = {
        "a.weight": ones.view(torch.bfloat16),
        "a.weight.absmax": torch.ones(1),
        "a.weight.quant_state.bitsandbytes__nf4": ones[0],
        "b.up_proj_blocks": ones,
        "b.up_proj_scales": ones - 1,
        "c.weight": ones.view(torch.float4_e2m1fn_x2),
    }
    convert(save_hf(tensors, tmp_path / "in"), "--select", "all")
    assert_same(exported(out), tensors)
    scales = {"a.weight.absmax": torch.tensor([NAN]), "b.up_proj_scales": ones}
    source = save_hf(tensors | scales, tmp_path / "nan")
    assert faults(convert(source, "--select", "all", "--overwrite", code=4)) == list(scales)
