"""The model that the makers' tools quantized for tests/fixtures/makers. It needs no ckptflow."""

import hashlib
from pathlib import Path

import numpy as np
import torch
from transformers import LlamaConfig, LlamaForCausalLM

FOLDER = Path(__file__).parents[1] / "fixtures" / "makers"
PRESETS = {"int4": "W4A16", "nvfp4": "NVFP4A16", "mxfp4": "MXFP4A16", "mxfp8": "MXFP8A16"}


def model():
    sizes = {"hidden_size": 128, "intermediate_size": 256, "vocab_size": 37}
    built = LlamaForCausalLM(LlamaConfig(**sizes, num_hidden_layers=1, num_attention_heads=4))
    generator = np.random.RandomState(0)  # whose numbers numpy promises to keep
    for _, tensor in sorted(built.state_dict().items()):
        tensor.copy_(torch.from_numpy(generator.standard_normal(tensor.shape) / 20))
    return built


def save_source(folder, dtype, is_plain=False):
    """Unless `is_plain`, with zeros of both signs, ties, and rows of very different sizes."""
    built = model()
    for name, weight in () if is_plain else built.state_dict().items():
        if name.endswith("_proj.weight"):
            weight[0], weight[1], weight[2, ::3] = 0, -0.0, -0.0
            weight[3] = torch.arange(weight.shape[1]) % 49 / 32 - 0.75
            weight[4:40] *= 2.0 ** -torch.arange(36)[:, None]
    built.to(getattr(torch, dtype)).save_pretrained(folder)
    return folder


def save_tokenizer(folder):
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({f"w{n}": n for n in range(37)}, "w0"))
    PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0").save_pretrained(folder)


def digests_of(tensors):
    def digest(tensor):
        data = tensor.detach().contiguous().reshape(-1).view(torch.uint8).numpy()
        return f"{tensor.dtype} {list(tensor.shape)} {hashlib.sha256(data).hexdigest()[:16]}"

    return {name: digest(tensors[name]) for name in sorted(tensors) if "_proj" in name}
