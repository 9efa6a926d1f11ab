"""A mixture of experts with many small modules, on which the work per tensor shows."""

import torch
from peft import LoraConfig
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, Qwen3MoeConfig

from benchmarks.quantizing import in_blocks

WIDTH, RANK, EXPERTS = 128, 4, 32  # A layer has 100 linear modules.
LINEARS = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]


def mixture(folder, layers):
    """Writes the model, its form in fp8, and an adapter on all of its linear modules."""
    torch.manual_seed(0)
    sizes = {"hidden_size": WIDTH, "moe_intermediate_size": WIDTH, "vocab_size": WIDTH}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    config = Qwen3MoeConfig(**sizes, **heads, num_experts=EXPERTS, num_hidden_layers=layers)
    AutoModelForCausalLM.from_config(config).bfloat16().save_pretrained(folder / "model")
    state = load_file(folder / "model/model.safetensors")

    modules = [name.removesuffix(".weight") for name in state if name.split(".")[-2] in LINEARS]
    ranks = dict.fromkeys(modules, RANK)  # as tools save that choose a rank for each module
    LoraConfig(target_modules=LINEARS, rank_pattern=ranks).save_pretrained(folder / "adapter")
    save_file(factors(modules), folder / "adapter/adapter_model.safetensors")

    scheme = {"quant_method": "fp8", "activation_scheme": "dynamic"}
    config.quantization_config = scheme | {"weight_block_size": [128, 128]}
    config.save_pretrained(folder / "fp8")
    save_file(in_blocks(state), folder / "fp8/model.safetensors")


def factors(modules):
    shapes = {"lora_A": (RANK, WIDTH), "lora_B": (WIDTH, RANK)}
    return {
        f"base_model.model.{module}.{factor}.weight": torch.randn(shape) / 50
        for module in modules
        for factor, shape in shapes.items()
    }
