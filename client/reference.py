"""Records what a trainer's live model computes, so that its export can be held against that."""

import math
import os
import random
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.overrides import TorchFunctionMode

from ckptcore.errors import OptionError, storage_faults
from ckptcore.evaluation.probe import CLASSIFIERS, OUTPUTS, context_length, make_probe
from ckptcore.evaluation.reference import Checksum, Recording, Reference, choose_indices
from ckptcore.formats.reference_file import IN_FOLDER, SUFFIX
from ckptcore.storage import store, urls

Forward = Callable[[torch.Tensor], Any]

LENGTH = 128
_CLASSIFIER_ROWS = 8  # a classifier gives only a few numbers for each sequence
_MATRICES = 1000  # at most so many get a checksum, which keeps the file small
_LARGEST_MATRIX = 2**26  # each is gathered on every rank
_SUMMED = 2**20  # elements at a time, since torch widens them to 64 bits
# A forward pass in eval mode, or on a short input, changes these models for good.
_CHANGED_BY_RUNNING = ("big_bird", "bigbird_pegasus", "nllb-moe", "reformer", "rwkv")
_FILE_ENDINGS = (".bin", ".ckpt", ".pt", ".pth", ".safetensors")


def record_reference(
    model: torch.nn.Module | Forward, folder: str | os.PathLike[str], length: int = LENGTH
) -> None:
    """Run the live model on a fixed input, and write its output beside a checkpoint.

    Call this on every rank, after the checkpoint is saved. Rank 0 writes the file. The model's mode
    and the random state stay as they were.

    Args:
        model: A module, or a function from token ids of shape [1, length] to logits. The function
            gets its ids on the CPU, and must turn off dropout itself.
        folder: The checkpoint: a folder or a single file, local or a URL.
        length: The number of tokens, if the model allows that many.
    """
    reference = run_live_model(model, length)
    if not dist.is_initialized() or dist.get_rank() == 0:
        write_reference(reference, folder)


def find_obstacle(model: torch.nn.Module) -> str | None:
    """Say why the model can have no reference, if it cannot."""
    if getattr(_unwrap(model), "main_input_name", "input_ids") != "input_ids":
        return "it takes no text"
    types = (getattr(getattr(each, "config", None), "model_type", "") for each in model.modules())
    return "running it would change it" if any(t in _CHANGED_BY_RUNNING for t in types) else None


def run_live_model(model: torch.nn.Module | Forward, length: int = LENGTH) -> Reference:
    module = _unwrap(model) if isinstance(model, torch.nn.Module) else None
    if module is not None and (obstacle := find_obstacle(module)):
        raise OptionError(f"{type(module).__name__} can have no reference: {obstacle}.")
    config = getattr(module, "config", None)
    config = config if hasattr(config, "get_text_config") else None
    forward = model if module is None else _forward_of(module, config)
    with _leaving_no_trace(module), _Precision() as precision:
        ids = _choose_input(forward, module, config, length)
        # One row at a time, because a classifier without a padding token takes no more.
        output = torch.cat([_find_output(forward(row[None])) for row in torch.from_numpy(ids)])
    indices = choose_indices(output.shape[-1])
    recording = Recording(
        bits=8 if getattr(module, "is_quantized", False) else precision.bits,
        attention=getattr(config, "_attn_implementation", None),
        width=None if config is None else output.shape[-1],
        checksums=[] if module is None else _checksums(module),
    )
    picked = output[..., torch.from_numpy(indices).to(output.device)]
    if (picked.isnan() | picked.isposinf()).any():
        raise OptionError("The model's logits are not finite, so they are no reference.")
    return Reference(ids, indices, picked.float().cpu().contiguous().numpy(), recording)


def write_reference(reference: Reference, checkpoint: str | os.PathLike[str]) -> None:
    url = urls.normalize(os.fspath(checkpoint))
    with storage_faults():
        place = store(url)
        entry = place.stat(url)  # an asynchronous save may not have begun
        if not entry.is_folder if entry else url.endswith(_FILE_ENDINGS):
            files, target = [entry] if entry else [], url + SUFFIX
        else:
            place.make_folder(url)
            files, target = list(place.walk(url)), urls.join(url, IN_FOLDER)
        saved_at = max((file.modified for file in files), default=None)
        recording = reference.recording.model_copy(update={"saved_at": saved_at})
        place.write_bytes(target, reference._replace(recording=recording).dump())


def _unwrap(model: torch.nn.Module) -> torch.nn.Module:
    """The wrappers for data parallelism hide the config, and a forward pass needs none of them."""
    is_engine = type(model).__name__ == "DeepSpeedEngine"  # its hooks are on the inner modules
    parallel = (torch.nn.parallel.DistributedDataParallel, torch.nn.DataParallel)
    inner = model.module if is_engine or isinstance(model, parallel) else model
    assert isinstance(inner, torch.nn.Module)
    return model if inner is model else _unwrap(inner)


def _forward_of(module: torch.nn.Module, config: Any) -> Forward:
    def forward(ids: torch.Tensor) -> Any:
        # An offloaded parameter is on the CPU, but the model computes where its buffers are.
        devices = [tensor.device for tensor in (*module.parameters(), *module.buffers())]
        ids = ids.to(next((each for each in devices if each.type not in ("cpu", "meta")), "cpu"))
        if config is None:
            return module(ids)
        has_decoder = config.is_encoder_decoder and not _is_classifier(module)
        return module(input_ids=ids, **({"decoder_input_ids": ids} if has_decoder else {}))

    return forward


def _is_classifier(module: Any) -> bool:
    names = (type(each).__name__ for each in module.modules())
    return any(name.endswith(CLASSIFIERS) for name in names)


def _choose_input(forward: Forward, module: Any, config: Any, length: int) -> Any:
    if config is None:
        width = _find_output(forward(torch.zeros(1, length, dtype=torch.int64))).shape[-1]
        return make_probe(1, length, max(width // 2, 1))  # the upper part may be padding
    text = config.get_text_config()
    rows = _CLASSIFIER_ROWS if _is_classifier(module) else 1
    return make_probe(rows, min(length, context_length(text) or length), text.vocab_size, text)


def _find_output(output: Any) -> torch.Tensor:
    if isinstance(output, Mapping):
        output = next((output[name] for name in OUTPUTS if name in output), None)
    elif isinstance(output, tuple | list):
        output = output[0]
    if not isinstance(output, torch.Tensor) or not output.is_floating_point():
        raise OptionError(
            "The model has returned no logits.",
            "Pass a function that takes token ids, and returns the logits on every rank.",
        )
    return _whole(output)


def _whole(tensor: Any) -> torch.Tensor:
    if hasattr(tensor, "full_tensor"):  # a DTensor, whose shard may be offloaded
        tensor = tensor.to(tensor.device_mesh.device_type).full_tensor()
    whole: torch.Tensor = tensor
    return whole


@contextmanager
def _leaving_no_trace(module: torch.nn.Module | None) -> Iterator[None]:
    modes = [] if module is None else [(each, each.training) for each in module.modules()]
    gpus = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    with ExitStack() as undo, torch.no_grad(), torch.random.fork_rng(gpus):
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        if "torch._dynamo" in sys.modules:  # another shape would have the model compiled again
            undo.enter_context(torch.compiler.set_stance("force_eager"))
        for each, is_training in modes:
            undo.callback(setattr, each, "training", is_training)
            each.training = False
            if reshard := getattr(each, "reshard", None):  # FSDP2 leaves its root gathered
                undo.callback(reshard)
        yield


class _Precision(TorchFunctionMode):
    """Notes the coarsest floating type that a forward pass produces, as under autocast."""

    def __init__(self) -> None:
        super().__init__()
        # A GPU may multiply fp32 numbers in TF32, which has the 10 bits of fp16.
        self.bits: Any = 16 if torch.cuda.is_initialized() else 32

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            dtype = result.dtype
            self.bits = min(self.bits, 8 * dtype.itemsize if dtype.is_floating_point else 32)
        return result


def _checksums(module: torch.nn.Module) -> list[Checksum]:
    def gets_checksum(parameter: Any) -> bool:
        shape = torch.Size(getattr(parameter, "ds_shape", parameter.shape))  # ZeRO-3 hides it
        return parameter.requires_grad and len(shape) > 1 and 0 < shape.numel() <= _LARGEST_MATRIX

    trained = list(filter(gets_checksum, module.parameters()))
    return [_checksum(each) for each in trained[:: max(1, math.ceil(len(trained) / _MATRICES))]]


@torch.no_grad()
def _checksum(parameter: Any) -> Checksum:
    is_partitioned = hasattr(parameter, "ds_id")
    zero = sys.modules["deepspeed"].zero if is_partitioned else None
    with zero.GatheredParameters([parameter]) if zero else nullcontext():
        whole = _whole(parameter.detach())
        pieces = whole.reshape(-1).split(_SUMMED)
        bf16_sum, fp16_sum = (
            int(sum(piece.to(dtype).view(torch.int16).sum() for piece in pieces))
            for dtype in (torch.bfloat16, torch.float16)
        )
        return Checksum(whole.numel(), bf16_sum, fp16_sum)
