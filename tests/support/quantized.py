"""The fp8 schemes in plain torch, and models that are wide enough for them."""

import torch

from tests.support import models

FP8 = torch.float8_e4m3fn
_WIDTHS = {
    "hidden_size": 128,
    "intermediate_size": 256,
    "moe_intermediate_size": 128,
    "shared_expert_intermediate_size": 128,
    "q_lora_rank": 128,
    "kv_lora_rank": 128,
    "qk_rope_head_dim": 128,
    "qk_nope_head_dim": 32,
    "v_head_dim": 32,
}


def wide(model_type, **changes):
    """A bf16 model whose linear layers are whole blocks."""
    whole = models.SETTINGS[model_type]
    settings = whole.get("text_config", whole)
    widths = {key: size for key, size in _WIDTHS.items() if key in settings}
    widths |= {"num_key_value_heads": 4} | ({"head_dim": 32} if "head_dim" in settings else {})
    if "text_config" in whole:
        tower = whole["vision_config"]
        tower = tower | ({"out_hidden_size": 128} if "out_hidden_size" in tower else {})
        widths = {"text_config": settings | widths, "vision_config": tower}
    model = models.tiny(model_type, **widths | changes)
    for tensor in model.state_dict().values():
        if tensor.dim() > 1:
            tensor /= 8
    return model.bfloat16()


def spread(per_block, block, shape):
    for dim, side in enumerate(block):
        per_block = per_block.repeat_interleave(side, dim).narrow(dim, 0, shape[dim])
    return per_block


def in_blocks(weight):
    largest = torch.nn.functional.max_pool2d(weight.float().abs()[None], 128)[0]
    multipliers = torch.where(largest == 0, 1, largest.reciprocal() * 448)
    product = weight.float() * spread(multipliers, (128, 128), weight.shape)
    return product.clamp(-448, 448).to(FP8), multipliers.reciprocal()


def by_rows(weight):
    scales = weight.abs().amax(1, keepdim=True) / 448
    scales[scales == 0] = torch.finfo(weight.dtype).eps
    return (weight / scales).clamp(-448, 448).to(FP8), scales


QUANTIZERS = {"block": in_blocks, "channel": by_rows}


def in_fp8(tensors, scheme, chosen=lambda name: name.endswith("_proj.weight")):
    result, suffix = dict(tensors), "_scale_inv" if scheme == "block" else "_scale"
    for name in filter(chosen, tensors):
        result[name], result[name + suffix] = QUANTIZERS[scheme](tensors[name])
    return result


def plain(tensors, dtype=torch.bfloat16):
    """What fp8 weights stand for."""
    result = {name: tensor for name, tensor in tensors.items() if "weight_scale" not in name}
    for name in [name for name, tensor in result.items() if tensor.dtype == FP8]:
        if (scales := tensors.get(f"{name}_scale")) is None:
            scales = spread(tensors[f"{name}_scale_inv"].float(), (128, 128), tensors[name].shape)
        result[name] = (tensors[name].float() * scales.float()).to(dtype)
    return result
