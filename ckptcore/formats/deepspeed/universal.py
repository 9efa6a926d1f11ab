"""Reads the universal checkpoints that DeepSpeed's `ds_to_universal` makes of ZeRO's.

`zero/NAME/` holds a trained parameter's master and its moments, each whole in a file. They are flat
if the run was in stage 3 without AutoTP. The run's model states lie beside `zero/`, unchanged.

Only the trained parameters are taken from `zero/`. What the converter puts there for a frozen or
tied weight is a copy of the first rank's shard in the training dtype, and not the master.
"""

from math import prod
from typing import Any

from ckptcore.checkpoint.checkpoint import Checkpoint
from ckptcore.checkpoint.optimizer.state import MOMENTS
from ckptcore.containers import torchzip
from ckptcore.errors import IncompleteError, SourceError, expect
from ckptcore.formats.deepspeed.autotp import Splits
from ckptcore.formats.deepspeed.one_save import Files
from ckptcore.formats.deepspeed.states import (
    MODEL_FILE,
    OPTIMIZER_FILE,
    RankGroup,
    files_of_group,
    load_by_url,
    unsupported,
)
from ckptcore.formats.deepspeed.zero import Zero
from ckptcore.formats.rank_files import read_step, require_one_step
from ckptcore.storage import urls
from ckptcore.storage.folder import Folder
from ckptcore.tensors.boxes import Shape
from ckptcore.tensors.dtypes import F32
from ckptcore.tensors.node import Fill, Node
from ckptcore.tensors.views import reshape

FOLDER = "zero"
SETTINGS = "optimizer_state.pt"
MASTER = "fp32"
TRACKER = "latest_universal"


def is_universal(folder: Folder) -> bool:
    """Whether `zero/` is the converter's. If ZeRO's own files are there too, those are read."""
    entry = folder.entries.get(FOLDER)
    if entry is None or not entry.is_folder or folder.matches(OPTIMIZER_FILE):
        return False
    if folder.matches(MODEL_FILE):
        return True
    return folder.inputs.allows(entry.url) and SETTINGS in folder.at(entry.url).names


def read_group(folder: Folder, tp_rank: int | None) -> RankGroup:
    """Load the model states of one `tp_rank`, or all if the run had no tensor parallelism."""
    files = files_of_group(folder, MODEL_FILE, tp_rank)
    if not files:
        raise IncompleteError(
            f"{folder.url} lacks the *_model_states.pt files, which list the model's tensors.",
            "Let ds_to_universal finish, or copy them from the checkpoint that it converted.",
        )
    is_stage_3 = files[0]["dp"] is not None
    models = load_by_url(folder, [match[0] for match in (files if is_stage_3 else files[:1])])
    first = next(iter(models.values()))
    if first["module"] is None:
        raise unsupported(folder, "pipeline", files[0][0])
    if any(first.get(key) for key in ("num_experts", "ds_autoep_layers", "autoep_layers")):
        raise unsupported(folder, "expert", files[0][0])
    if is_stage_3:
        pattern = f"zero_pp_rank_{{}}_mp_rank_{tp_rank or 0:02}_model_states.pt"
        folder.require_ranks((int(match["dp"]) for match in files), first["dp_world_size"], pattern)
    return RankGroup(models, {}, Zero([], first["param_shapes"], is_stage_3, folder.url))


def add_tensors(checkpoint: Checkpoint, folder: Folder, groups: list[RankGroup]) -> None:
    splits = Splits(groups) if len(groups) > 1 else None
    shapes = _whole_shapes(groups, splits)
    saved = {slot: _load_slot(folder, slot, shapes) for slot in (MASTER, *MOMENTS)}
    ranks = [group.weights(saved[MASTER], groups[0]) for group in groups]
    for name, weight in _join_untrained(ranks, set(saved[MASTER].values()), splits).items():
        checkpoint.put(("model", name), weight)
    for slot in MOMENTS:
        for name, moment in saved[slot].items():
            checkpoint.put(("optimizer", "state", name, slot), moment)
    settings = torchzip.load_file(folder.file(f"{FOLDER}/{SETTINGS}"))
    for name, step in _steps(folder, groups[0].zero, settings).items():
        checkpoint.put(("optimizer", "state", name, "step"), step)
    groups[0].zero.add_param_groups(checkpoint, settings)


def _whole_shapes(groups: list[RankGroup], splits: Splits | None) -> dict[str, Shape]:
    """The shape of each trained parameter. The model states list only the shards' shapes."""
    ranks = [{n: s for shapes in g.zero.shapes for n, s in shapes.items()} for g in groups]
    if splits is None:
        return ranks[0]
    return {n: splits.join(n, [Fill(F32, rank[n]) for rank in ranks]).shape for n in ranks[0]}


def _load_slot(folder: Folder, slot: str, shapes: dict[str, Shape]) -> dict[str, Node]:
    """The masters, or one of the moments, of all trained parameters."""
    files = load_by_url(folder, [f"{FOLDER}/{name}/{slot}.pt" for name in shapes])
    return {
        name: _with_shape(saved["param"] if isinstance(saved, dict) else saved, shape, url)
        for (name, shape), (url, saved) in zip(shapes.items(), files.items(), strict=True)
    }


def _with_shape(saved: Any, shape: Shape, url: str) -> Node:
    """A file has the parameter flat, in its shape, or with its rows viewed as several dims."""
    tensor = expect(saved, Node)  # type: ignore[type-abstract]
    is_view = len(tensor.shape) > len(shape) and tensor.shape[-1:] == shape[-1:]
    is_flat = len(tensor.shape) == 1 or len(shape) == 1
    if tensor.numel != prod(shape) or not (tensor.shape == shape or is_flat or is_view):
        raise SourceError(
            f"{url} holds {list(tensor.shape)}, but the model states say {list(shape)}.",
            "Run ds_to_universal again into an empty folder, or export ZeRO's own checkpoint.",
        )
    return reshape(tensor, shape)


def _join_untrained(
    ranks: list[dict[str, Any]], masters: set[Node], splits: Splits | None
) -> dict[str, Any]:
    """Frozen weights and buffers are still in the ranks' shards, while the masters are whole."""
    if splits is None:
        return ranks[0]
    whole = {n for n, weight in ranks[0].items() if isinstance(weight, Node) and weight in masters}
    shards = [{n: weight for n, weight in rank.items() if n not in whole} for rank in ranks]
    return ranks[0] | splits.join_weights(shards)


def _steps(folder: Folder, zero: Zero, settings: dict[str, Any]) -> dict[str, Any]:
    """Each parameter's step counter, unless the optimizer keeps those among its settings."""
    if zero.is_stage_3:  # the converter keeps the first rank's whole state
        states = zero.inner_optimizer(settings)["state"]
        counted = (group for group in range(len(zero.shapes)) if "step" in states[group])
        return {name: states[group]["step"] for group in counted for name in zero.shapes[group]}
    return {name: step for names in zero.shapes for name, step in _load_steps(folder, names)}


def _load_steps(folder: Folder, names: dict[str, Shape]) -> list[tuple[str, Any]]:
    """The parameters of one group have all been through the same steps."""
    paths = [f"{FOLDER}/{name}/step.pt" for name in names]
    inside = filter(urls.stays_inside, paths)
    if not any(folder.inputs.stat(urls.join(folder.url, path)) for path in inside):
        return []
    steps: Files = load_by_url(folder, paths)
    require_one_step({url: read_step(step) for url, step in steps.items()})
    return list(zip(names, steps.values(), strict=True))
