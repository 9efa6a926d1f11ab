"""Writes a universal checkpoint, which DeepSpeed resumes at any world size and ZeRO stage."""

from typing import Any

from ckptcore.checkpoint.optimizer.state import ADAM_SETTINGS, MOMENTS, OptimizerState, Settings
from ckptcore.checkpoint.optimizer.writing import scheduler_state, step_tensor, torch_groups
from ckptcore.containers import torchzip
from ckptcore.containers.layout import FileLayout, RawBytes, Role, TensorBytes
from ckptcore.errors import OptionError, some
from ckptcore.formats.deepspeed.universal import FOLDER, MASTER, SETTINGS, TRACKER
from ckptcore.formats.export import Export
from ckptcore.formats.target import Target
from ckptcore.job.options import Options
from ckptcore.storage import urls
from ckptcore.storage.folder import Inputs
from ckptcore.tensors.compute import cast
from ckptcore.tensors.dtypes import F32
from ckptcore.tensors.node import Node

_VERSION = "0.20.3"  # of the DeepSpeed whose layout this is
# Stage 3 looks for the second file, and the other stages for the first.
_MODEL_FILES = ("mp_rank_00_model_states.pt", "zero_pp_rank_0_mp_rank_00_model_states.pt")
_SPARE_GROUPS = 64


def lay_out(export: Export, options: Options, inputs: Inputs) -> list[FileLayout]:
    optimizer, tensors = _optimizer_of(export), as_stored(export, options)
    tag, files = f"global_step{optimizer.step}", []

    def add(name: str, role: Role, content: Any) -> None:
        files.append(FileLayout(f"{tag}/{name}", role, torchzip.save(content)))

    def whole(name: str) -> TensorBytes:
        return TensorBytes.whole(name, tensors[name])

    for name in optimizer.parameters:
        if "/" in name or not urls.stays_inside(name):
            raise OptionError(f"The parameter {name!r} cannot be the name of a folder.")
        folder, state = f"{FOLDER}/{name}", f"optimizer.state.{name}"
        add(f"{folder}/{MASTER}.pt", Role.WEIGHTS, {"param": whole(f"model.{name}")})
        for slot in MOMENTS:
            add(f"{folder}/{slot}.pt", Role.WEIGHTS, {"param": whole(f"{state}.{slot}")})
        add(f"{folder}/step.pt", Role.SIDE, TensorBytes("step", tensors[f"{state}.step"], None))
    add(f"{FOLDER}/{SETTINGS}", Role.SIDE, _global_state(optimizer))
    untrained = {name: whole(f"model.{name}") for name in _untrained(export, optimizer)}
    for name in _MODEL_FILES:
        add(name, Role.WEIGHTS, _model_state(optimizer, export, untrained))
    return [*files, FileLayout(TRACKER, Role.MARKER, [RawBytes(tag.encode())])]


def as_stored(export: Export, options: Options) -> dict[str, Node]:
    optimizer, weights = _optimizer_of(export), export.model_tensors
    tensors = {f"model.{n}": t for n, t in weights.items() if n not in optimizer.aliases}
    for name in optimizer.parameters:
        slots = {slot: optimizer.moment(name, slot, weights[name]) for slot in MOMENTS}
        slots["step"] = step_tensor(optimizer.step)
        tensors |= {f"optimizer.state.{name}.{slot}": node for slot, node in slots.items()}
        tensors[f"model.{name}"] = cast(weights[name], F32)
    return tensors


def _optimizer_of(export: Export) -> OptimizerState:
    if not export.optimizer:
        raise OptionError(
            f"A universal checkpoint needs an optimizer, and the job has none from {export.url}.",
            "To begin a new run from these weights, export them with --to hf.",
        )
    export.optimizer.require_plain_adam("DeepSpeed")
    return export.optimizer


def _untrained(export: Export, optimizer: OptimizerState) -> list[str]:
    trained = optimizer.parameters.keys() | optimizer.aliases.keys()
    names = [name for name in export.model_tensors if name not in trained]
    frozen = [name for name in names if name.endswith((".weight", ".bias"))]
    if frozen := frozen + [name for name, each in optimizer.parameters.items() if not each.slots]:
        export.report.warn(
            f"DeepSpeed does not load the frozen weights of a universal checkpoint: "
            f"{some(frozen, 2)}.",
            "Give it a model that has them already, such as this checkpoint's export --to hf.",
        )
    return names


def _global_state(optimizer: OptimizerState) -> dict[str, Any]:
    keys = (*ADAM_SETTINGS, "initial_lr")
    groups = [{key: group[key] for key in keys} for group in torch_groups(optimizer)]
    return {
        "ds_version": _VERSION,
        # Stages 1 and 2 load nothing, and say nothing, for a live group beyond this list's end.
        "param_groups": [*groups, *({} for _ in range(_SPARE_GROUPS))],
        "optimizer_state_dict": _for_stage_3(groups, optimizer.step),
    }


def _for_stage_3(groups: list[Settings], step: int) -> dict[str, Any]:
    """Stage 3 gives the first group's settings and step to all of its groups.

    So only the shared settings are written. All groups would count in one shared tensor, and torch
    refuses a plain number. With `fused`, DeepSpeed makes a tensor of that number for each group.
    """
    shared = {k: v for k, v in groups[0].items() if all(group[k] == v for group in groups)}
    return {"state": {0: {"step": step}}, "param_groups": [shared | {"fused": True}]}


def _model_state(
    optimizer: OptimizerState, export: Export, untrained: dict[str, TensorBytes]
) -> dict[str, Any]:
    weights = export.model_tensors
    shapes = [
        {name: torchzip.torch_size(weights[name].shape) for name in optimizer.members(group)}
        for group in range(len(optimizer.groups))
    ]
    return {
        "module": untrained,
        "buffer_names": list(untrained),
        "param_shapes": shapes,
        "shared_params": dict(optimizer.aliases),
        "lr_scheduler": scheduler_state(optimizer),
        "sparse_tensor_module_names": set(),
        "global_steps": optimizer.step,
        "skipped_steps": 0,
        "dp_world_size": 1,
        "mp_world_size": 1,
        "ds_version": _VERSION,
    } | ({"global_samples": optimizer.samples} if optimizer.samples else {})


TARGET = Target(lay_out, as_stored=as_stored)
