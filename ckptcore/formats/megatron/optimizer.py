"""Reads Megatron's optimizer: `fully_reshardable`, `dp_reshardable`, and the undistributed one."""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from ckptcore.checkpoint.checkpoint import Checkpoint
from ckptcore.checkpoint.optimizer.state import (
    ADAM_SETTINGS,
    MasterProof,
    OptimizerState,
    Parameter,
    Settings,
    Unmovable,
)
from ckptcore.errors import parsing, some
from ckptcore.formats.megatron import NAMING, folders, keys, layout
from ckptcore.formats.megatron.buckets import MASTER, cut_buckets
from ckptcore.formats.megatron.settings import MegatronRun
from ckptcore.formats.rank_files import read_step
from ckptcore.formats.registry import namings
from ckptcore.models.model import Model
from ckptcore.models.names.naming import in_naming
from ckptcore.storage.folder import Inputs
from ckptcore.tensors.compute import can_compute, cast
from ckptcore.tensors.node import Node, Tensors

_BY_KEY = re.compile(r"(?:chained_[0-9]+\.)*optimizer\.state\.(\w+)\.(.+)")
_BUCKET = re.compile(r"((?:chained_[0-9]+\.)*optimizer\.distributed\..*\.bucket_idx_[0-9]+)\.(\w+)")
_GROUPS = re.compile(r"(chained_[0-9]+\.)*optimizer\.distributed\.\w+\.optimizer/shard_.*")
_HEAD_NORM = re.compile(r".*\.[qk]_layernorm\.weight")
_KEEPS_WEIGHTS_IN_FEWER_BITS = ("fp8_param", "fp8_param_gather", "fp4_param", "fp4_param_gather")
_FLATTENED = "fully_sharded_model_space"
_KEPT_SETTINGS = (*ADAM_SETTINGS, "bias_correction", "max_lr", "min_lr")

Slots = dict[str, dict[str, Node]]  # by slot, and then by the weight's name


def read(
    checkpoint: Checkpoint, model: Model, inputs: Inputs, open_at: Callable[[str], Checkpoint]
) -> OptimizerState | None:
    """None unless the checkpoint is a Megatron run's, with its optimizer."""
    beside = folders.find_verls_optimizer(checkpoint.url, inputs)
    saved = open_at(beside) if beside else checkpoint
    run, names = saved.settings, list(filter(keys.OPTIMIZER.fullmatch, saved.tensors))
    if not (isinstance(run, MegatronRun) and names):
        return None
    if _FLATTENED in str(run.common.get("optimizer")):
        raise Unmovable(f"it is Megatron's {_FLATTENED}")
    if odd := [n for n in names if not can_compute(saved.tensors[n]) and saved.tensors[n].shape]:
        raise Unmovable(f"{some(odd, 1)} does not have a floating number for each weight")
    weights = _stored_weights(checkpoint, model, run)
    slots, proofs = _read_slots({name: saved.tensors[name] for name in names}, weights, run)
    if any(name.endswith("score.weight") for name in model.stored):
        weights = keys.as_value_head(weights)
        slots = {slot: keys.as_value_head(own) for slot, own in slots.items()}
    is_centered = keys.centered_in(model.architecture)
    masters = layout.to_plain(slots.pop(MASTER, {}), run.args, is_centered)
    with parsing(saved.url):
        state = _with_groups(slots, weights, list(_saved_groups(saved, run)), run)
        samples = (run.common.get("opt_param_scheduler") or {}).get("num_steps")
    state = replace(state, masters=masters, proofs=proofs, samples=samples)
    if model.naming:
        return state
    to_published = in_naming(model.architecture, namings()[NAMING], model.url).to_published
    state = state.translated(lambda tensors: to_published(tensors).tensors, weights)
    return replace(state, masters=to_published(masters).tensors)


def _stored_weights(checkpoint: Checkpoint, model: Model, run: MegatronRun) -> Tensors:
    """The weights as the run had them. By default verl saves only their Hugging Face form."""
    if model.naming:
        return keys.to_layer_keys(keys.model_entries(checkpoint.tensors), run.args)
    trainer = in_naming(model.architecture, namings()[NAMING], model.url)
    plain = trainer.from_published(model.architecture.ties.drop_copies(model.with_tied_copies)[0])
    return layout.from_plain(plain.tensors, run.args, keys.centered_in(model.architecture))


def _read_slots(
    tensors: Tensors, weights: Tensors, run: MegatronRun
) -> tuple[Slots, list[MasterProof]]:
    buckets: Slots = {}
    slots: Slots = {}
    for name, node in tensors.items():
        if found := _BUCKET.fullmatch(name):
            buckets.setdefault(found[1], {})[found[2]] = node
        elif (found := _BY_KEY.fullmatch(name)) and not name.endswith(".step"):
            slots.setdefault(found[1].replace("fp32_param", MASTER), {})[found[2]] = node
        elif node.numel > 1:
            raise Unmovable(f"{name} is not stored by parameter")
    if not buckets:
        slots = {slot: keys.to_layer_keys(own, run.args) for slot, own in slots.items()}
        return slots, _proofs(slots.get(MASTER, {}), weights, run)
    if bare := [key for key, bucket in buckets.items() if MASTER not in bucket]:
        raise Unmovable(f"{bare[0]} has no masters, by which its parameters could be recognized")
    tp = int(run.fields.get("tensor_model_parallel_size") or 1)
    expert_tp = int(run.fields.get("expert_tensor_parallel_size") or tp)
    return cut_buckets(buckets, weights, tp, expert_tp)


def _proofs(masters: Tensors, weights: Tensors, run: MegatronRun) -> list[MasterProof]:
    """Megatron 0.16 shifts the named states of a run with several padded buckets."""
    if any(run.fields.get(key) is True for key in _KEEPS_WEIGHTS_IN_FEWER_BITS):
        return []
    return [
        MasterProof(name, weights[name], cast(master, weights[name].dtype))
        for name, master in masters.items()
        if name in weights and master.shape == weights[name].shape
    ]


def _saved_groups(saved: Checkpoint, run: MegatronRun) -> Iterator[Settings]:
    """The groups of every rank, and of the optimizers that experts have to themselves."""
    common = run.common.get("optimizer") or {}
    chained = common.values() if 0 in common else [common]
    states: list[Any] = [each["optimizer"] for each in chained if "optimizer" in each]
    states += [saved.value(name)[0] for name in saved.values if _GROUPS.fullmatch(name)]
    for state in states:
        step = (state.get("state") or {}).get("common_step")
        yield from ({"step": step} | group for group in state["param_groups"])


def _with_groups(
    slots: Slots, weights: Tensors, saved: list[Settings], run: MegatronRun
) -> OptimizerState:
    """A group lists no members. Megatron puts biases and vectors where the weight decay is off."""
    steps = {step for group in saved if (step := read_step(group["step"])) is not None}
    if len(steps) != 1:
        raise Unmovable(f"its groups do not have one step ({some(sorted(steps)) or 'none'})")
    groups = {has_decay: _only_group(saved, has_decay, run) for has_decay in (True, False)}
    present = [has_decay for has_decay, group in groups.items() if group]
    parameters = {}
    for name in dict.fromkeys(name for own in slots.values() for name in own):
        own = {slot: tensors[name] for slot, tensors in slots.items() if name in tensors}
        if name not in weights or any(node.shape != weights[name].shape for node in own.values()):
            raise Unmovable(f"the state of {name} does not have that weight's shape")
        has_decay = is_decayed(name, weights[name]) or bool(
            run.fields.get("apply_wd_to_qk_layernorm") is True and _HEAD_NORM.fullmatch(name)
        )
        rows = {slot: layout.to_plain_rows(name, node, run.args) for slot, node in own.items()}
        group = present.index(has_decay) if has_decay in present else 0
        parameters[name] = Parameter(group, min(steps), rows)
    return OptimizerState([groups[has_decay] for has_decay in present], parameters)


def is_decayed(name: str, weight: Node) -> bool:
    """Whether Megatron has a weight in its group with weight decay."""
    return len(weight.shape) > 1 and not name.endswith((".bias", "norm.weight"))  # some are stacked


def _only_group(saved: list[Settings], has_decay: bool, run: MegatronRun) -> Settings:
    alike = [group for group in saved if bool(group.get("wd_mult", 1)) == has_decay]
    settings = [{key: group[key] for key in _KEPT_SETTINGS if key in group} for group in alike]
    if any(each != settings[0] for each in settings):
        raise Unmovable("it has groups with settings of their own, and does not list their members")
    is_decoupled = run.fields.get("decoupled_weight_decay") is not False
    return settings[0] | {"decoupled_weight_decay": is_decoupled} if settings else {}
