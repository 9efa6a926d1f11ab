"""Quantizing and dequantizing in plain torch, on whole tensors."""

from typing import NamedTuple
from zlib import crc32

import torch

from ckptcore.tensors.boxes import Box, Shape
from ckptcore.tensors.dequantized import Codes, Scaled
from ckptcore.tensors.encoding import LARGEST, REACH, Encoding
from ckptcore.tensors.kernels import Kind
from ckptcore.tensors.quantized import STRIP
from ckptcore.tensors.unpacked import Unpacked

_FLOAT4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
_FP8 = torch.float8_e4m3fn


def unpacked(node: Unpacked, words: torch.Tensor) -> torch.Tensor:
    size = words.element_size()
    bits, signed = 8 * size // len(node.order), getattr(torch, f"int{8 * size}")
    numbers = words.contiguous().view(signed).long() + node.addend
    fields = [(numbers >> bits * field) & (2**bits - 1) for field in node.order]
    codes = torch.stack(fields, node.axis + 1).flatten(node.axis, node.axis + 1)
    return codes.narrow(node.axis, 0, node.shape[node.axis]).to(torch.uint8)


def as_scales(stored: torch.Tensor) -> torch.Tensor:
    return (stored.view(torch.float8_e8m0fnu) if stored.dtype is torch.uint8 else stored).float()


def per_element(per_block: torch.Tensor, block: Shape, shape: Shape) -> torch.Tensor:
    for dim, side in enumerate(block):
        per_block = per_block.repeat_interleave(side, dim)
    return per_block[Box.whole(shape).slices]


def scaled(
    node: Scaled, values: torch.Tensor, scales: torch.Tensor, zeros: torch.Tensor | None = None
) -> torch.Tensor:
    numbers = _meanings(node.codes, values)
    if zeros is not None:
        numbers -= per_element(_meanings(node.codes, zeros), node.block, node.shape)
    return numbers * per_element(as_scales(scales), node.block, node.shape)


def _meanings(kind: Codes, codes: torch.Tensor) -> torch.Tensor:
    if isinstance(kind, tuple):
        return torch.tensor(kind)[codes.long()]
    if kind == "float4":
        return torch.cat([_FLOAT4, -_FLOAT4])[codes.long()]
    return codes.float() - {"int4": 8, "int8": 128}.get(kind, 0) if "int" in kind else codes.float()


def global_scale(
    weights: list[torch.Tensor], dtype: torch.dtype, earlier: torch.Tensor | None
) -> torch.Tensor:
    maximum = max(weight.abs().max().float() for weight in weights).reshape(1)
    if earlier is not None and 0 < maximum * earlier.float() <= 448 * REACH["float4"]:
        return earlier.float()
    scale = (maximum.reciprocal().to(dtype).float() * (448 * 6)).to(dtype)
    return torch.nan_to_num(scale, posinf=1).float()


class Inputs(NamedTuple):
    """A matrix to quantize. `earlier` has the scales of `before`, if they are to be kept."""

    weight: torch.Tensor
    dtype: torch.dtype
    encoding: Encoding
    outer: torch.Tensor
    seed: int | None
    before: torch.Tensor | None
    earlier: torch.Tensor | None


def stored_scales(inputs: Inputs) -> torch.Tensor:
    return _as_stored(_scales(inputs) * inputs.outer, inputs)


def codes(inputs: Inputs) -> torch.Tensor:
    """The codes as bytes, two in each if they have 4 bits."""
    weight, dtype, encoding, *_ = inputs
    block, kind, numbers = encoding.block_in(weight.shape), encoding.codes, weight.float()
    scales = per_element(_scales(inputs), block, weight.shape)
    if inputs.seed is not None:
        quotients = _by_chance(inputs, scales, inputs.seed)
    elif encoding.rule == "reciprocal":
        multipliers = per_element(_multipliers(_maxima(inputs)), block, weight.shape)
        quotients = torch.where(numbers == 0, numbers, numbers * multipliers)
    else:
        quotients = numbers / scales
        if encoding.rule in ("quotient", "exponent"):
            quotients = quotients.to(dtype).float()
        if kind == "float4":
            quotients = quotients * (1 + 2**-23) if encoding.rule == "ceiling" else quotients + 0
    found = _nearest(kind, quotients)
    return found if kind == "float8_e4m3fn" else found[:, ::2] | found[:, 1::2] << 4


def _maxima(inputs: Inputs) -> torch.Tensor:
    block = inputs.encoding.block_in(inputs.weight.shape)
    return torch.nn.functional.max_pool2d(inputs.weight.float().abs()[None], block, ceil_mode=True)[
        0
    ]


def _multipliers(maxima: torch.Tensor) -> torch.Tensor:
    return torch.where(maxima > 0, 448 / maxima, 1)


def _scales(inputs: Inputs) -> torch.Tensor:
    _, dtype, (kind, _, rule, _), outer, _, _, earlier = inputs
    maxima = _maxima(inputs)
    if rule == "reciprocal":
        scales = 1 / _multipliers(maxima)
    elif rule == "ceiling":
        mantissas, exponents = torch.frexp(maxima / LARGEST[kind])
        scales = torch.exp2((exponents - (mantissas == 0.5).int()).float()).clamp(min=2.0**-126)
        scales[maxima / LARGEST[kind] == 0] = 2.0**-127
    elif rule == "exponent":
        if dtype is torch.float16:
            maxima = torch.where(maxima < 0.75 * 2**-14, 0, maxima.clamp(min=2**-14))
        mantissas, exponents = torch.frexp(maxima)
        exponents = exponents - (mantissas < 0.875).int() - (2 if kind == "float4" else 8)
        scales = torch.exp2(torch.where(maxima > 0, exponents, -127).clamp(min=-127).double())
        scales = torch.where(scales.to(dtype) == 0, 1, scales).float()
    else:
        stored = _as_stored((maxima / LARGEST[kind]).to(dtype).float() * outer, inputs)
        scales = (
            torch.where(stored.float() == 0, torch.finfo(stored.dtype).eps, stored.float()) / outer
        )
    if earlier is None:
        return scales
    earlier = earlier if rule == "two-level" else as_scales(_as_stored(earlier, inputs))
    return torch.where((_maxima(inputs) <= earlier * REACH[kind]) & (earlier > 0), earlier, scales)


def _as_stored(scales: torch.Tensor, inputs: Inputs) -> torch.Tensor:
    name = inputs.encoding.scale_dtype
    dtype = getattr(torch, name) if name else inputs.dtype
    if dtype in (torch.uint8, torch.float8_e8m0fnu):
        return (scales.double().log2().floor() + 127).clamp(min=0).to(torch.uint8).view(dtype)
    return (scales.clamp(max=448) if dtype is _FP8 else scales).to(dtype)


def _nearest(kind: Kind, numbers: torch.Tensor) -> torch.Tensor:
    if kind == "float8_e4m3fn":
        return numbers.clamp(-448, 448).to(_FP8).view(torch.uint8)
    if kind == "int4":
        return (numbers.round().clamp(-8, 7) + 8).to(torch.uint8)
    steps = _steps(kind, numbers)
    sizes = ((numbers.abs() / steps).round() * steps).clamp(max=6)
    return (torch.bucketize(sizes, _FLOAT4) + 8 * numbers.signbit()).to(torch.uint8)


def _steps(kind: Kind, numbers: torch.Tensor) -> torch.Tensor:
    """The distance between the two values around each number."""
    if kind == "int4":
        return torch.ones_like(numbers)
    least, bits = (1.0, 1) if kind == "float4" else (2.0**-6, 3)
    exponents = torch.frexp(numbers.abs().clamp(least, LARGEST[kind])).exponent
    return torch.exp2((exponents - 1 - bits).float())


def _by_chance(inputs: Inputs, scales: torch.Tensor, seed: int) -> torch.Tensor:
    kind, numbers, before = inputs.encoding.codes, inputs.weight.float(), inputs.before
    if before is None:
        nearest = _nearest(kind, numbers / scales)
        before = _meanings(kind, nearest.view(_FP8) if "8" in kind else nearest) * scales
    quotients = numbers / scales
    steps = _steps(kind, quotients)
    sizes = quotients.abs().clamp(max=512) / steps
    is_up = _chances(seed, inputs.weight) < sizes - sizes.floor()
    moved = ((sizes.floor() + is_up) * steps).copysign(quotients)
    return torch.where(inputs.weight == before.to(inputs.weight.dtype), before / scales, moved)


def _chances(seed: int, weight: torch.Tensor) -> torch.Tensor:
    upper_bits = weight.contiguous().view(torch.int16).view(*weight.shape, -1)[..., -1]
    seeds = torch.tensor([[crc32(s.numpy().tobytes(), seed)] for s in upper_bits.split(STRIP)])
    indices = torch.arange(weight.numel()).view(weight.shape)
    hashes = indices * 0x9E3779B1 + per_element(seeds, (STRIP, 1), (len(weight), 1)) & 0xFFFFFFFF
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
        hashes = (hashes ^ hashes >> shift) * factor & 0xFFFFFFFF
    return (hashes >> 8).float() / 2**24
