"""`python -m benchmarks.fp8_logits MODEL` shows how fp8 changes a Hub model's logits."""

import sys
import tempfile
from pydoc_data.topics import topics

import torch
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM, AutoTokenizer

import ckptcore


def logits(folder, ids):
    with torch.no_grad():
        return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)(ids).logits[0]


if __name__ == "__main__":
    files = ["*.json", "merges.txt", "*.safetensors"]
    source = snapshot_download(sys.argv[1], allow_patterns=files, ignore_patterns=["*/*"])
    ids = AutoTokenizer.from_pretrained(source)(topics["objects"], return_tensors="pt").input_ids
    want = logits(source, ids := ids[:, :512])
    for scheme in ("fp8-block", "fp8-channel"):
        with tempfile.TemporaryDirectory() as folder:
            job = {"source": source, "dest": f"{folder}/a", "quantize": scheme}
            try:
                result = ckptcore.convert(job)
            except ckptcore.CkptError as error:
                print(f"{scheme}: {error}")
                continue
            got = logits(result.dest, ids)
        divergence = (want.softmax(1) * (want.log_softmax(1) - got.log_softmax(1))).sum(1).mean()
        same = (got.argmax(1) == want.argmax(1)).float().mean()
        print(
            f"{scheme}: {result.quantization}; logits differ by {(got - want).abs().mean():.2f} on "
            f"average and {(got - want).abs().max():.1f} at most, of {want.abs().max():.0f}; "
            f"KL {divergence:.4f}; same top token {same:.1%}"
        )
