"""`python -m benchmarks.schemes` prints the tables of docs/quantization.md, for SmolLM2.

The first has what each scheme costs. The second has what is left of a real LoRA that was trained on
a quantized base.
"""

import tempfile
from pathlib import Path
from pydoc_data.topics import topics

from huggingface_hub import snapshot_download

import ckptcore
from ckptcore.api.evaluate import evaluate
from tests.support.learning import SENTENCE, learn_sentence, loss_of
from tests.support.models import SMOLLM

INT4 = {"quantize": "int4", "group_size": 32}  # the width of 576 is no multiple of 128
SCHEMES = [{"quantize": name} for name in ("fp8-channel", "mxfp8", "nvfp4", "mxfp4")] + [INT4]


def print_costs(source, folder):
    (text := folder / "text.txt").write_text(topics["objects"])
    for options in SCHEMES:
        job = {"source": source, "dest": folder / options["quantize"], **options}
        error = ckptcore.convert(job).quantization.relative_error
        scores = evaluate(str(job["dest"]), source, {"text": str(text)}, lambda progress: None)
        print(options, f"{error:.1%}", scores)


def print_losses(base, folder):
    print(base.name, "on", repr(SENTENCE))
    ckptcore.convert(
        {"source": base, "dest": folder / "plain", "dequantize": True, "dtype": "fp32"}
    )
    learn_sentence(folder / "plain", folder / "adapter")
    merges = {
        "exact": {"dequantize": True, "dtype": "fp32"},
        "bf16": {"dequantize": True},
        "nearest": {"quantize": "like-base", "rounding": "nearest"},
        "like-base": {"quantize": "like-base"},
    }
    print(f"  base: {loss_of(folder / 'plain'):.3f}")
    for name, options in merges.items():
        job = {"source": base, "dest": folder / name, "lora": folder / "adapter", **options}
        print(f"  {name}: {ckptcore.convert(job).quantization}", f"{loss_of(job['dest']):.3f}")


if __name__ == "__main__":
    files = ["*.json", "merges.txt", "*.safetensors"]
    model = snapshot_download(SMOLLM, allow_patterns=files, ignore_patterns=["*/*"])
    with tempfile.TemporaryDirectory() as scratch:
        print_costs(model, Path(scratch))
        for scheme in ("fp8-channel", "int4"):
            print_losses(Path(scratch, scheme), Path(scratch, f"{scheme}-tuned"))
