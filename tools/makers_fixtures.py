"""`python -m tools.makers_fixtures MAKER` writes that maker's fixtures in tests/fixtures/makers.

The makers' packages cannot share an environment with ours, so each runs in its own: llmcompressor,
nvidia-modelopt, gptqmodel or autoawq. Each quantizes the model of `tests/support/makers.py`.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from tests.support.makers import FOLDER, PRESETS, digests_of, model, save_source

IDS = torch.arange(256).reshape(4, 64) * 7 % 37


def llm_compressor():
    """The digests of what it writes."""
    from llmcompressor import model_free_ptq

    found = {}
    for scheme, preset in PRESETS.items():
        for dtype in ("bfloat16", "float16", "float32"):
            with tempfile.TemporaryDirectory() as scratch:
                source, out = save_source(Path(scratch, "in"), dtype), Path(scratch, "out")
                left = ["lm_head", "model.embed_tokens"]
                model_free_ptq(str(source), str(out), preset, ignore=left, device="cpu")
                found[f"{scheme} {dtype}"] = digests_of(load_file(out / "model.safetensors"))
    (FOLDER / "llm-compressor.json").write_text(json.dumps(found, indent=1) + "\n")


def keep(name, saved, weights):
    """Keep a maker's files, with the digests of the weights that its own reader gives, in fp32."""
    shutil.rmtree(folder := FOLDER / name, ignore_errors=True)
    folder.mkdir(parents=True)
    for file in ("model.safetensors", "config.json", "hf_quant_config.json"):
        if (saved / file).exists():
            shutil.copy(saved / file, folder)
    (FOLDER / f"{name}.json").write_text(json.dumps(digests_of(weights), indent=1) + "\n")


def modelopt():
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor

    def read(stored, name):
        codes, scales = stored[name], stored[f"{name}_scale"]
        if codes.dtype != torch.uint8:
            return FP8QTensor(codes.shape, torch.float32, codes).dequantize(scale=scales)
        packed = NVFP4QTensor(torch.Size((len(codes), 2 * codes.shape[1])), torch.float32, codes)
        outer = stored[f"{name}_scale_2"]
        return packed.dequantize(scale=scales, double_scale=outer, block_sizes={-1: 16})

    for name, settings in (("fp8", mtq.FP8_DEFAULT_CFG), ("nvfp4", mtq.NVFP4_DEFAULT_CFG)):
        with tempfile.TemporaryDirectory() as scratch:
            quantized = mtq.quantize(model().bfloat16(), settings, lambda each: each(IDS))
            export_hf_checkpoint(quantized, export_dir=scratch)
            stored = load_file(f"{scratch}/model.safetensors")
            weights = {n: read(stored, n) for n in stored if n.endswith("_proj.weight")}
            keep(f"modelopt-{name}", Path(scratch), weights)


def gptqmodel():
    """Real GPTQ with reordered groups and zero points. Its reader computes in fp16."""
    from gptqmodel import BACKEND, GPTQModel, QuantizeConfig

    from tests.support.makers import save_tokenizer

    batches = [{"input_ids": row.tolist(), "attention_mask": [1] * len(row)} for row in IDS]
    for bits in (4, 8):
        with tempfile.TemporaryDirectory() as scratch:
            save_tokenizer(source := save_source(Path(scratch, "in"), "float16", is_plain=True))
            settings = QuantizeConfig(bits=bits, group_size=32, desc_act=True, sym=False)
            tuned = GPTQModel.load(str(source), settings, dtype=torch.float16)
            tuned.quantize(batches)
            tuned.save(str(out := Path(scratch, "out")))
            loaded = GPTQModel.load(str(out), backend=BACKEND.TORCH, dtype=torch.float16).model
            modules = [(n, m) for n, m in loaded.named_modules() if hasattr(m, "qweight")]
            weights = {f"{n}.weight": m.dequantize_weight().T.half() for n, m in modules}
            keep(f"gptq-{bits}", out, weights)


def autoawq():
    """Its packing and its reader, which computes in fp16. The search for scales is left out."""
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.utils.packing_utils import dequantize_gemm

    plain, weights = model().half(), {}
    stored = dict(plain.state_dict())
    for name, linear in [(n, m) for n, m in plain.named_modules() if n.endswith("_proj")]:
        groups = linear.weight.data.unflatten(1, (-1, 32))
        scales = (groups.amax(2) - groups.amin(2)) / 14
        zeros = (-groups.amin(2) / scales).round()
        packed = WQLinear_GEMM.from_linear(linear, 4, 32, False, scales.T.contiguous(), zeros.T)
        del stored[f"{name}.weight"]
        stored |= packed.state_dict(prefix=f"{name}.")
        weights[f"{name}.weight"] = dequantize_gemm(
            packed.qweight, packed.qzeros, packed.scales, 4, 32
        ).T
    settings = {"bits": 4, "group_size": 32, "version": "gemm", "zero_point": True}
    plain.config.quantization_config = {"quant_method": "awq"} | settings
    with tempfile.TemporaryDirectory() as scratch:
        plain.config.architectures = [type(plain).__name__]
        plain.config.save_pretrained(scratch)
        save_file(stored, f"{scratch}/model.safetensors")
        keep("awq", Path(scratch), weights)


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    makers = {each.__name__: each for each in (llm_compressor, modelopt, gptqmodel, autoawq)}
    with torch.no_grad():
        makers[sys.argv[1]]()
