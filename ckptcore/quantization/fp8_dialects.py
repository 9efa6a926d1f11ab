"""How each fp8 scheme names its scales, and what it writes in `quantization_config`."""

from typing import Any

from ckptcore.tensors import fp8

SCALE_SUFFIX: dict[fp8.Scheme, str] = {"block": "_scale_inv", "channel": "_scale"}


def settings(scheme: fp8.Scheme, left: list[str]) -> dict[str, Any]:
    """Loaders take every linear layer for quantized but the modules `left`."""
    if scheme == "block":
        return {
            "quant_method": "fp8",
            "fmt": "e4m3",
            "activation_scheme": "dynamic",
            "weight_block_size": [fp8.BLOCK, fp8.BLOCK],
            "modules_to_not_convert": left,
        }
    numbers = {"type": "float", "num_bits": 8, "symmetric": True}
    group = {
        "targets": ["Linear"],
        "format": "float-quantized",
        "weights": numbers | {"strategy": "channel", "dynamic": False},
        "input_activations": numbers | {"strategy": "token", "dynamic": True},
    }
    return {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "quantization_status": "compressed",
        "config_groups": {"FP8_DYNAMIC": group},
        "ignore": left,
    }
