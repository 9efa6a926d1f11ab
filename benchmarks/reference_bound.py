"""`python -m benchmarks.reference_bound` holds right and wrong exports against recorded output.

Each model of the Hub is recorded in bf16, as a trainer would have it.
"""

import re
import shutil
import tempfile
from pathlib import Path

import torch
import transformers
from huggingface_hub import snapshot_download

import ckptcore
from ckptflow.client import record_reference

_OF_LLAMA = ("rope_theta=1000000", "rope_theta=10000", "rope_theta=200000", "hidden_act=gelu")
FAULTS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": (*_OF_LLAMA, "rms_norm_eps=1e-6"),
    "HuggingFaceTB/SmolLM2-360M-Instruct": _OF_LLAMA,
    "openai-community/gpt2": ("activation_function=relu",),
    "google/flan-t5-small": ("relative_attention_max_distance=32",),
    "google-bert/bert-base-uncased": ("hidden_act=relu",),
    "cross-encoder/ms-marco-MiniLM-L6-v2": ("num_attention_heads=6",),
}


def outcome(source, fault):
    with tempfile.TemporaryDirectory() as folder:
        try:
            return ckptcore.convert(
                {"source": source, "dest": f"{folder}/a", "set": fault}
            ).reference.detail
        except ckptcore.VerificationError as error:
            return f"refused: {error.cause}"


if __name__ == "__main__":
    for name, faults in FAULTS.items():
        files = ["*.json", "model.safetensors"]
        original = snapshot_download(name, allow_patterns=files, ignore_patterns=["*/*"])
        kind = getattr(
            transformers, transformers.AutoConfig.from_pretrained(original).architectures[0]
        )
        model = kind.from_pretrained(original, dtype=torch.bfloat16)
        model.save_pretrained(source := Path(tempfile.mkdtemp()))
        record_reference(model, source)
        for fault in (None, *faults):
            said = outcome(source, fault)
            error, bound = re.search(
                r"error is (\S+), and rounding explains (\S+)\.", said
            ).groups()
            verdict = "refused" if said.startswith("refused") else "passes"
            print(f"| {name} | {fault or 'none'} | {error} | {bound} | {verdict} |", flush=True)
        shutil.rmtree(source)
