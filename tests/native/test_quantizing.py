"""The kernels of quantizing and dequantizing against plain torch, bit for bit."""

import json
import tempfile
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ckptcore.errors import SourceError
from ckptcore.quantization.registry import recipes
from ckptcore.tensors.boxes import Box
from ckptcore.tensors.checksums import Blob
from ckptcore.tensors.dequantized import Scaled
from ckptcore.tensors.dtypes import BY_NAME
from ckptcore.tensors.quantized import Matrix, quantize
from ckptcore.tensors.reader import Reader
from ckptcore.tensors.stored import Stored
from ckptcore.tensors.unpacked import unpack
from ckptcore.workspace.plan_codec import load_node
from tests.support.quantized import FP8, QUANTIZERS, spread
from tests.support.tensors import raw
from tests.tensors.test_nodes import box_in

FLOATS = [torch.bfloat16, torch.float16, torch.float32]


def dtype_of(kind):
    return BY_NAME[str(kind).removeprefix("torch.")]


@contextmanager
def on_disk(*tensors):
    with tempfile.NamedTemporaryFile() as file:
        nodes = []
        for tensor in (tensor.contiguous() for tensor in tensors):
            blob = Blob(file.name, file.tell(), file.write(raw(tensor)), None)
            nodes.append(Stored(dtype_of(tensor.dtype), (*tensor.shape,), blob, 0, tensor.stride()))
        file.flush()
        yield nodes


def assert_reads(node, want, box=None, reader=None):
    """Through the plan's encoding, which every run takes."""
    node, box = load_node(json.loads(json.dumps(node.encode()))), box or Box.whole(node.shape)
    node.read(box, got := np.empty(box.shape, node.dtype.carrier), reader or Reader())
    assert (node.dtype, node.shape) == (dtype_of(want.dtype), want.shape)
    np.testing.assert_array_equal(got.ravel(), np.frombuffer(raw(want[box.slices]), got.dtype))


def in_fp8(node, scheme):
    return quantize(Matrix(node), recipes()[f"fp8-{scheme}"].encoding)[:2]


def assert_quantizes(weight, scheme):
    with on_disk(weight) as (node,):
        for got, want in zip(in_fp8(node, scheme), QUANTIZERS[scheme](weight), strict=True):
            assert_reads(got, want)


def every_value(dtype):
    values = torch.arange(-(2**15), 2**15).short().view(dtype)
    return values[values.isfinite()]


@pytest.mark.parametrize("scheme", QUANTIZERS)
@pytest.mark.parametrize("dtype", FLOATS[:2])
@pytest.mark.parametrize("top", [448, 1, 0.0371, 3e-4, 6e4, 1e-6, 3e38, 1e-35])
def test_every_value_under_a_maximum(scheme, dtype, top):
    """Under 448 the scale is 1, so these are all ties and subnormals of fp8, and both zeros."""
    values = every_value(dtype)
    values = values[values.float().abs() <= top]
    weight = torch.zeros(5 * 128 * 127, dtype=dtype)
    weight[: len(values)] = values
    assert_quantizes(torch.cat([weight.view(-1, 127), values.max().expand(640, 1)], 1), scheme)


@pytest.mark.parametrize("dtype", FLOATS[:2])
def test_every_value_as_the_maximum_of_a_row(dtype):
    factors = torch.tensor([1, -0.99, 0.7, 0.013, 3e-5, -0.0])
    assert_quantizes((every_value(dtype)[:, None] * factors).to(dtype), "channel")


def test_every_quotient_of_two_mantissas():
    mantissas = 1 + torch.arange(128) / 128
    values = torch.cat([mantissas * 2.0**-shift for shift in range(1, 21)]).expand(128, -1)
    assert_quantizes(torch.cat([values, mantissas[:, None]], 1).bfloat16(), "channel")


def test_the_neighbours_of_every_tie_in_fp32():
    codes = torch.arange(127, dtype=torch.uint8).view(FP8).float()
    ties = (codes[1:] + codes[:-1]) / 2
    rows = [ties, ties.nextafter(codes[1:]), ties.nextafter(codes[:-1]), -ties]
    weight = torch.cat([torch.stack(rows).repeat(32, 1), torch.full((128, 2), 448.0)], 1)
    for scheme in QUANTIZERS:
        assert_quantizes(weight, scheme)


@pytest.mark.parametrize("scheme", QUANTIZERS)
@pytest.mark.parametrize("bad", ["nan", "inf", "-inf"])
def test_nan_and_inf_are_refused(scheme, bad):
    (weight := torch.ones(128, 128).bfloat16())[77, 5] = float(bad)
    with pytest.raises(SourceError, match="NaN or Inf"):
        assert_quantizes(weight, scheme)


@given(st.data(), st.sampled_from(list(QUANTIZERS)), st.sampled_from(FLOATS))
def test_boxes_that_cut_through_blocks_in_any_order(data, scheme, dtype):
    sides = st.sampled_from([128, 256, 384]) if scheme == "block" else st.integers(1, 300)
    shape = data.draw(sides), data.draw(sides)
    torch.manual_seed(data.draw(st.integers(0, 99)))
    weight = (torch.randn(shape) * torch.rand(shape[0], 1) ** 4).to(dtype)
    if data.draw(st.booleans()):
        weight[:128, : data.draw(st.sampled_from([128, None]))] = 0
    with on_disk(weight) as (node,):
        pairs = list(zip(in_fp8(node, scheme), QUANTIZERS[scheme](weight), strict=True))
        reader = Reader()
        for got, want in data.draw(st.permutations(pairs * 2)):
            assert_reads(got, want, box_in(data.draw, got.shape), reader)


@given(
    st.data(),
    st.sampled_from(["float8_e4m3fn", "float8_e5m2", "int4", "float4"]),
    st.sampled_from([*FLOATS, torch.float8_e8m0fnu]),
    st.sampled_from(FLOATS),
)
def test_dequantizing_ragged_blocks_through_crops_and_boxes(data, codes, scale_dtype, dtype):
    shape = tuple(data.draw(st.lists(st.integers(1, 40), min_size=2, max_size=3)))
    block = tuple(data.draw(st.integers(1, size)) for size in shape)
    counts = [-(-size // side) for size, side in zip(shape, block, strict=True)]
    torch.manual_seed(data.draw(st.integers(0, 99)))
    scales, zeros = torch.rand(counts).to(scale_dtype), torch.randint(16, counts).byte()
    has_zeros = codes == "int4" and data.draw(st.booleans())
    if codes.startswith("float8"):
        values = torch.randint(256, shape).byte()
        values[~values.view(getattr(torch, codes)).float().isfinite()] = 0x80
        stored = values.view(getattr(torch, codes))
        numbers = stored.float()
    else:
        stored = torch.randint(256, (*shape[:-1], -(-shape[-1] // 2))).byte()
        values = torch.stack([stored % 16, stored // 16], -1).flatten(-2)[..., : shape[-1]]
        numbers = values.float() - (spread(zeros, block, shape) if has_zeros else 8)
    if codes == "float4":
        positive = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
        numbers = torch.cat([positive, -positive])[values.long()]
    want = (numbers * spread(scales.float(), block, shape)).to(dtype)
    with on_disk(stored, scales, zeros) as (values, scales, zeros):
        values = unpack(values, len(shape) - 1, shape[-1]) if codes[-1] == "4" else values
        node = Scaled(
            dtype_of(dtype), shape, codes, block, values, scales, zeros if has_zeros else None
        )
        crop, reader = box_in(data.draw, shape), Reader(data.draw(st.sampled_from([4096, 2**22])))
        assert_reads(node, want, reader=reader)
        assert_reads(node.crop(crop), want[crop.slices], box_in(data.draw, crop.shape), reader)
