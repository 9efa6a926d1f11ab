"""Megatron's own Qwen3-Next, built from the arguments that we write."""

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from tests.support import megatron_hybrid, models, ranks
from tests.support.tensors import FIXTURES, save_hf


@pytest.mark.slow
def test_it_gives_the_logits_of_transformers(convert, tmp_path, out):
    fixture = FIXTURES / "bridge-qwen3next"
    weights = load_file(fixture / "expected-hf.safetensors")
    source = save_hf(weights, tmp_path / "hf", models.config_in(fixture))
    convert(source, "--to", "megatron", "--dtype", "float32")
    ranks.run(megatron_hybrid.save_logits, 1, out / "release", tmp_path / "logits.pt")
    want = models.logits(AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32))
    torch.testing.assert_close(torch.load(tmp_path / "logits.pt"), want, atol=1e-4, rtol=1e-4)
