"""Quantizing and dequantizing in plain torch, on whole tensors."""

import torch

from ckptcore.tensors.boxes import Box
from ckptcore.tensors.dequantized import Nibbles, Scaled
from ckptcore.tensors.fp8 import Scheme


def nibbles(node: Nibbles, words: torch.Tensor) -> torch.Tensor:
    fields = [(words >> shift) & 15 for shift in range(0, 8 * words.element_size(), 4)]
    codes = torch.stack(fields, node.axis + 1).flatten(node.axis, node.axis + 1)
    return codes.narrow(node.axis, 0, node.shape[node.axis]).to(torch.uint8)


def scaled(
    node: Scaled, values: torch.Tensor, scales: torch.Tensor, zeros: torch.Tensor | None = None
) -> torch.Tensor:
    def per_element(per_block: torch.Tensor) -> torch.Tensor:
        for dim, side in enumerate(node.block):
            per_block = per_block.repeat_interleave(side, dim)
        return per_block[Box.whole(node.shape).slices]

    if node.codes == "int4":
        numbers = values.float() - (8 if zeros is None else per_element(zeros.float()))
    elif node.codes == "float4":
        magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])[values.int() & 7]
        numbers = torch.where(values > 7, -magnitudes, magnitudes)
    else:
        numbers = values.float()
    if scales.element_size() == 1:
        scales = scales.view(torch.float8_e8m0fnu)
    return numbers * per_element(scales.float())


def quantize(weight: torch.Tensor, scheme: Scheme) -> tuple[torch.Tensor, torch.Tensor]:
    """Codes and scales."""
    if scheme == "channel":
        scales = weight.abs().amax(1, keepdim=True) / 448
        scales[scales == 0] = torch.finfo(weight.dtype).eps
        return _codes(weight / scales), scales
    blocks = weight.float().unflatten(1, (-1, 128)).unflatten(0, (-1, 128))
    largest = blocks.abs().amax((1, 3), keepdim=True)
    multipliers = torch.where(largest > 0, 448 / largest, 1)
    product = torch.where(blocks == 0, blocks, blocks * multipliers)  # which may be infinite
    return _codes(product).reshape(weight.shape), 1 / multipliers[:, 0, :, 0]


def _codes(numbers: torch.Tensor) -> torch.Tensor:
    return numbers.clamp(-448, 448).to(torch.float8_e4m3fn)
