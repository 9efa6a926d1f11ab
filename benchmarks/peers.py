"""`python -m benchmarks.peers NAME SOURCE OUT`: what people would run instead.

Each ends by flushing its files, as a durable export must. None verifies them.
"""

import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from benchmarks import quantizing as quantizing

CORES = os.cpu_count()


def flush(path):
    with open(path) as file:
        os.fsync(file.fileno())


def copy(source, out):
    """The limit: a kernel copy of all the source's files."""
    files = [path for path in source.rglob("*") if path.is_file()]
    with ThreadPoolExecutor(CORES) as pool:
        list(pool.map(lambda path: flush(shutil.copyfile(path, out / path.name)), files))


def blank_weights(reader):
    import torch

    stored = reader.read_metadata().state_dict_metadata
    wanted = {name: item for name, item in stored.items() if not name.startswith("optimizer.")}
    return {name: torch.empty(item.size, dtype=torch.bfloat16) for name, item in wanted.items()}


def loaded_weights(source):
    import torch.distributed.checkpoint as dcp

    dcp.load(
        state := blank_weights(dcp.FileSystemReader(source)), checkpoint_id=source, no_dist=True
    )
    return state


def file_numbers(names):
    """Enough files to keep every core busy."""
    return {name: position % (2 * CORES) + 1 for position, name in enumerate(names)}


def dcp_load(source, out):
    from safetensors.torch import save_file

    save_file(loaded_weights(source), out / "model.safetensors")


def megatron_script(source, out):
    """Under names of its own: only the cutting and copying take time."""
    from safetensors.torch import save_file

    state = {}
    for name, tensor in loaded_weights(source).items():
        stacked = ("layers." in name) + (".experts." in name)
        for number, one in enumerate(tensor.flatten(0, stacked - 1) if stacked else [tensor]):
            parts = one.chunk(2) if "fc1.weight" in name else [one]
            if "qkv.weight" in name:
                parts = [p.flatten(0, 1) for p in one.view(8, 384, -1).split([256, 64, 64], 1)]
            state |= {f"{name}.{number}.{i}": part.clone() for i, part in enumerate(parts)}
    save_file(state, out / "model.safetensors")


def torchtitan(source, out):
    import torch.distributed.checkpoint as dcp

    state = loaded_weights(source)
    options = {
        "save_distributed": True,
        "enable_consolidation": True,
        "thread_count_consolidation": CORES,
    }
    writer = dcp.HuggingFaceStorageWriter(str(out), file_numbers(state), **options)
    dcp.save(state, storage_writer=writer, no_dist=True)


def accelerate(source, out):
    from accelerate.utils import merge_fsdp_weights

    merge_fsdp_weights(str(source), str(out))


def consolidate(source, out):
    from torch.distributed.checkpoint import HuggingFaceStorageReader, _consolidate_hf_safetensors

    numbers = file_numbers(
        HuggingFaceStorageReader(str(source)).read_metadata().state_dict_metadata
    )
    _consolidate_hf_safetensors.consolidate_safetensors_files(str(source), str(out), numbers, CORES)


def load_and_cat(source, out):
    import torch
    from safetensors.torch import save_file

    shards, state = [torch.load(path, mmap=True) for path in sorted(source.glob("*.pth"))], {}
    for name, first in shards[0].items():
        dim = int(".wo." in name or ".w2." in name)
        tensor = first if first.ndim == 1 else torch.cat([shard[name] for shard in shards], dim)
        if ".wq." in name or ".wk." in name:
            tensor = tensor.view(-1, 32, 2, 2048).transpose(1, 2).reshape(tensor.shape)
        state[name] = tensor
    save_file(state, out / "model.safetensors")


def zero_to_fp32(source, out):
    os.environ["DS_ACCELERATOR"] = "cpu"
    from deepspeed.utils.zero_to_fp32 import convert_zero_checkpoint_to_fp32_state_dict

    convert_zero_checkpoint_to_fp32_state_dict(str(source), str(out), safe_serialization=True)


def ds_to_universal(source, out):
    os.environ["DS_ACCELERATOR"] = "cpu"
    from deepspeed.checkpoint import ds_to_universal as tool

    tag = source / (source / "latest").read_text()
    sys.argv[1:] = ["--input_folder", str(tag), "--output_folder", str(out / "universal")]
    sys.argv += ["--num_extract_workers", str(CORES), "--num_merge_workers", str(CORES)]
    tool.main(tool.parse_arguments())


def via_disk(source, out):
    """Download s3://bucket/NAME, convert it here, and upload the result."""
    import s3fs

    fs = s3fs.S3FileSystem()
    fs.get(f"bucket/{source.name}", str(out / "in"), recursive=True)
    (out / "out").mkdir()
    dcp_load(out / "in", out / "out")
    fs.put(str(out / "out"), "bucket/out", recursive=True)


def plain_stream(source, out):
    """Every file from S3 to S3 through s3fs, several at once, and nothing else."""
    import s3fs

    fs = s3fs.S3FileSystem()

    def stream(key):
        with fs.open(key) as old, fs.open(f"bucket/out/{Path(key).name}", "wb") as new:
            shutil.copyfileobj(old, new, 2**23)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(stream, fs.find(f"bucket/{source.name}")))


def rclone(source, out):
    os.environ.pop("AWS_CA_BUNDLE", None)  # which it cannot combine with its own transport
    options = ["--s3-env-auth", "--s3-provider", "SeaweedFS"]
    options += ["--s3-endpoint", os.environ["AWS_ENDPOINT_URL"]]
    subprocess.run(["rclone", "copy", *options, f":s3:bucket/{source.name}", out], check=True)


def timed_load(how, source):
    """Into tensors that exist already, as a model's do. Prints the seconds of the call alone."""
    import torch.distributed.checkpoint as dcp

    import ckptcore

    is_dcp = (source / ".metadata").exists()
    threads = {"thread_count": int(how.rpartition("-")[2])} if how.startswith("hf-reader") else {}
    reader = (
        dcp.FileSystemReader(source)
        if is_dcp
        else dcp.HuggingFaceStorageReader(str(source), **threads)
    )
    state = {name: tensor.zero_() for name, tensor in blank_weights(reader).items()}
    load_into, started = ckptcore.load_into, time.perf_counter()
    if how == "load_into":
        load_into(state, source)
    else:
        dcp.load(state, storage_reader=reader, no_dist=True)
    print(f"seconds={time.perf_counter() - started}")


def load_and_run(source, out):
    """In fp32, on as many tokens as `ckptflow eval` has without a tokenizer."""
    import torch
    from transformers import AutoModelForCausalLM

    with torch.no_grad():
        AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)(torch.arange(128)[None])


PEERS = {
    "from_pretrained": load_and_run,
    "kernel copy": copy,
    "dcp.load + save_file": dcp_load,
    "dcp.load + split": megatron_script,
    "torchtitan's route": torchtitan,
    "accelerate merge-weights": accelerate,
    "torch's consolidation": consolidate,
    "torch.load + cat": load_and_cat,
    "zero_to_fp32": zero_to_fp32,
    "ds_to_universal": ds_to_universal,
    "download, dcp.load + save_file, upload": via_disk,
    "plain stream": plain_stream,
    "rclone": rclone,
    "torch script, to blocks": partial(quantizing.script, quantizing.in_blocks),
    "torch script, to rows": partial(quantizing.script, quantizing.by_rows),
    "torch script, from blocks": partial(quantizing.script, quantizing.from_blocks),
    **{
        f"model_free_ptq, {preset}": partial(quantizing.model_free_ptq, preset)
        for preset in ("FP8_BLOCK", "FP8_DYNAMIC", "W4A16", "NVFP4A16", "MXFP4A16", "MXFP8A16")
    },
    "convert_checkpoint": quantizing.convert_checkpoint,
}

if __name__ == "__main__":
    name, source, out = sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3])
    if name in PEERS:
        out.mkdir()
        PEERS[name](source, out)
        for written in filter(Path.is_file, out.iterdir()):
            flush(written)
    else:
        timed_load(name, source)
