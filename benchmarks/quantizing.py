"""The peers of --quantize and --dequantize. Each imports only what it needs."""

import os

CORES = os.cpu_count()
LEFT = ["lm_head", "model.embed_tokens"]


def in_blocks(state):
    import torch

    for name in [name for name in state if "_proj" in name]:
        blocks = state[name].float().unflatten(1, (-1, 128)).unflatten(0, (-1, 128))
        multipliers = 448 / blocks.abs().amax((1, 3), keepdim=True)
        codes = (blocks * multipliers).clamp(-448, 448).to(torch.float8_e4m3fn)
        state[name] = codes.reshape(state[name].shape)
        state[f"{name}_scale_inv"] = 1 / multipliers[:, 0, :, 0]
    return state


def by_rows(state):
    import torch

    for name in [name for name in state if "_proj" in name]:
        scales = state[f"{name}_scale"] = state[name].abs().amax(1, keepdim=True) / 448
        state[name] = (state[name] / scales).clamp(-448, 448).to(torch.float8_e4m3fn)
    return state


def from_blocks(state):
    for name in [name for name in state if name.endswith("_proj.weight")]:
        blocks = state[name].float().unflatten(1, (-1, 128)).unflatten(0, (-1, 128))
        blocks *= state.pop(f"{name}_scale_inv")[:, None, :, None]
        state[name] = blocks.bfloat16().reshape(state[name].shape)
    return state


def script(change, source, out):
    from safetensors.torch import load_file, save_file

    state = {n: t for path in source.glob("*.safetensors") for n, t in load_file(path).items()}
    save_file(change(state), out / "model.safetensors")


def model_free_ptq(scheme, source, out):
    from llmcompressor import model_free_ptq

    model_free_ptq(str(source), str(out), scheme, ignore=LEFT, max_workers=CORES, device="cpu")


def convert_checkpoint(source, out):
    from compressed_tensors.entrypoints.convert import FP8BlockDequantizer, convert_checkpoint

    converter = FP8BlockDequantizer(targets=["re:.*_proj$"])
    convert_checkpoint(str(source), str(out), converter, max_workers=CORES)
