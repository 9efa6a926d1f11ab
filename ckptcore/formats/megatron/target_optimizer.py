"""Gives an optimizer's state the form `fully_reshardable`, which loads at any parallel sizes."""

from collections import Counter
from typing import Any

from ckptcore.checkpoint.optimizer.state import ADAM_SETTINGS, MOMENTS, OptimizerState, Settings
from ckptcore.errors import some
from ckptcore.formats.export import Export
from ckptcore.formats.megatron import layout
from ckptcore.formats.megatron.buckets import MASTER
from ckptcore.formats.megatron.optimizer import is_decayed
from ckptcore.formats.megatron.settings import MegatronRun
from ckptcore.formats.megatron.target_keys import layout_args, to_run_keys
from ckptcore.job.options import Options
from ckptcore.tensors.compute import cast
from ckptcore.tensors.dtypes import F32
from ckptcore.tensors.node import Fill, Node, Tensors

_KIND = "fully_reshardable"


def slots_as_stored(weights: Tensors, export: Export, options: Options) -> dict[str, Node]:
    """The stored `weights` become the masters."""
    if not (optimizer := export.optimizer):
        return {}
    optimizer.require_plain_adam("Megatron")
    args, slots = layout_args(export), {}
    for slot in MOMENTS:
        moments = {
            name: layout.from_plain_rows(name, optimizer.moment(name, slot, weight), args)
            for name, weight in export.model_tensors.items()
        }
        slots[slot] = to_run_keys(moments, export, options)
    slots[MASTER] = {key: cast(t, F32) for key, t in weights.items()}
    trained = [key for key, moment in slots[MOMENTS[0]].items() if not _is_zeros(moment)]
    return {f"optimizer.state.{slot}.{key}": slots[slot][key] for slot in slots for key in trained}


def _is_zeros(node: Node) -> bool:
    return all(isinstance(each, Fill) for each in node.walk() if not each.children)


def common_state(optimizer: OptimizerState, export: Export, options: Options) -> dict[str, Any]:
    """The entries of common.pt that a resumed run needs."""
    groups = {has_decay: _settings(optimizer, export, has_decay) for has_decay in (True, False)}
    has_experts = any(".experts.experts." in name for name in optimizer.parameters)
    chained = [
        {
            "optimizer": {"param_groups": [_group(s, d, of_experts) for d, s in groups.items()]},
            "param_state_sharding_type": _KIND,
        }
        for of_experts in (False, True)
    ]
    if is_chained := has_experts and options.expert_parallel:
        export.report.note(
            "The optimizer is for a run with expert parallelism; --no-expert-parallel writes it "
            "for one without"
        )
    return {
        "iteration": optimizer.step,
        "optimizer": dict(enumerate(chained)) if is_chained else chained[0],
        "opt_param_scheduler": _scheduler(optimizer, export, groups[True]),
        "content_metadata": {
            "distrib_optim_sharding_type": _KIND,
            "singleton_local_shards": False,
            "chained_optim_avoid_prefix": True,
        },
    }


def _settings(optimizer: OptimizerState, export: Export, has_decay: bool) -> Settings:
    """Megatron makes its own two groups. Each gets the settings that most of its members had."""
    weights = export.model_tensors
    own = {
        name: parameter.group
        for name, parameter in optimizer.parameters.items()
        if is_decayed(name, weights[name]) == has_decay
    }
    number = next((number for number, _ in Counter(own.values()).most_common(1)), 0)
    source = optimizer.groups[number]
    settings = {key: source[key] for key in (*ADAM_SETTINGS, "max_lr", "min_lr") if key in source}
    settings |= {} if has_decay else {"weight_decay": 0.0}
    if changed := [
        name
        for name, group in own.items()
        if any(optimizer.groups[group][key] != settings[key] for key in ADAM_SETTINGS)
    ]:
        export.report.warn(
            "Megatron has one group of matrices, and one of vectors without weight decay. So "
            f"{some(changed, 2)} had other settings than they will have."
        )
    return settings | {"step": optimizer.step}


def _group(settings: Settings, has_decay: bool, of_experts: bool) -> Settings:
    """Megatron finds each of its groups by these four keys."""
    keys = {"wd_mult": float(has_decay), "lr_mult": 1.0}
    keys |= {"is_expert_parallel": of_experts, "is_decoupled_lr": False}
    return settings | keys | {"bias_correction": True, "default_config": True}


def _scheduler(optimizer: OptimizerState, export: Export, group: Settings) -> Any:
    run = export.settings
    if isinstance(run, MegatronRun) and (own := run.common.get("opt_param_scheduler")):
        return own
    samples, lr, decay = optimizer.samples or 0, group["lr"], group["weight_decay"]
    export.report.note(
        f"The schedule is a constant learning rate of {lr}, at sample {samples}. Megatron takes it "
        "with --use-checkpoint-opt_param-scheduler, or its own with --override-opt_param-scheduler"
    )
    rates = {"max_lr": lr, "min_lr": lr, "lr_decay_style": "constant", "lr_warmup_steps": 0}
    decays = {"start_wd": decay, "end_wd": decay, "wd_incr_style": "constant"}
    lengths = dict.fromkeys(("lr_decay_steps", "wd_incr_steps"), max(samples, 1))
    return rates | decays | lengths | {"num_steps": samples}
