"""Gives a trainer's own adapter the keys and the settings that PEFT would have saved.

The up factor has the rows of its weight, so the family's rule for that weight cuts and reorders
it. Each part then gets the whole down factor. For a fused q, k and v:

    up [q + k + v, rank], down [rank, hidden]  ->  (up_q, down), (up_k, down), (up_v, down)

That is exact only if the rule does nothing but cut and reorder rows. Any other rule is refused.
"""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ckptcore.checkpoint.adapter import Factors, NativeAdapter
from ckptcore.checkpoint.names import INDEX, natural_key
from ckptcore.errors import OptionError, SourceError, some
from ckptcore.formats import registry
from ckptcore.formats.peft.keys import PREFIX
from ckptcore.models.architecture import Architecture
from ckptcore.models.check.request import OTHER_CONFIG
from ckptcore.models.model import Model
from ckptcore.models.recognition import untranslated_names
from ckptcore.tensors.assembly import concatenate
from ckptcore.tensors.compute import Compute
from ckptcore.tensors.cutting import narrow, unstack
from ckptcore.tensors.node import Fill, Node

_PROBE_COLUMNS = 7919  # a prime, so that no rule can regroup the columns and keep their number
_MERGE_IN_TRAINER = "Merge the adapter with its trainer."


def to_peft_tensors(adapter: NativeAdapter, model: Model) -> dict[str, Node]:
    """The tensors under the keys of a live PEFT model, whose modules have the published names."""
    tensors = _publish_base(adapter, model)
    for weight, fused in adapter.factors.items():
        for name, factors in _split(weight, fused, model):
            _require_fit(name, factors, model)
            module = name.removesuffix(".weight")
            tensors[f"{module}.lora_A.default.weight"] = factors.down
            tensors[f"{module}.lora_B.default.weight"] = factors.up
            if adapter.base:
                tensors[f"{module}.base_layer.weight"] = _take(tensors, name, model.url)
    _require_extra_layers(adapter, [name for name in tensors if ".lora_A." in name], model)
    return {PREFIX + name: node for name, node in tensors.items()}


def refuse_gateless_experts(adapter: Model, architecture: Architecture) -> None:
    """PEFT folds single experts' factors into its stacked experts only if those have a gate."""
    templates = architecture.family.tensors if architecture.family else {}
    has_gate = any(re.search(r"\{expert\}\.(gate_proj|w1)\.", name) for name in templates)
    if not has_gate and any(re.search(r"\.experts\.[0-9]+\.", name) for name in adapter.stored):
        raise OptionError(
            f"PEFT would load {adapter.url} without the factors of its routed experts.",
            "Merge the adapter with --base.",
        )


def _require_extra_layers(adapter: NativeAdapter, names: list[str], model: Model) -> None:
    """Such layers are numbered on from the last layer, which a partial adapter may not show."""
    extra = filter(model.architecture.is_extra_layer, names)
    if len({tuple(INDEX.findall(name)[:1]) for name in extra}) != adapter.extra_layers:
        raise SourceError(
            f"{model.url} has an adapter on {adapter.extra_layers} layer(s) for multi-token "
            "prediction, and those cannot be matched with the config's layers.",
            _MERGE_IN_TRAINER,
        )


def _publish_base(adapter: NativeAdapter, model: Model) -> dict[str, Node]:
    base = replace(model, stored=adapter.base)
    if unknown := untranslated_names(base, registry.namings()):
        raise SourceError(f"{model.url} has {some(unknown, 3)}, which no rule translates.")
    return dict(base.published.tensors)


def _take(tensors: dict[str, Node], name: str, url: str) -> Node:
    if name not in tensors:
        raise SourceError(f"{url} holds its adapter's base, but not the adapted {name}.")
    return tensors.pop(name)


def _split(weight: str, fused: Factors, model: Model) -> Iterator[tuple[str, Factors]]:
    """The factors of each published weight that the trainer's `weight` is made of."""
    ups = _publish(weight, fused.up, model)
    _require_row_rule(weight, fused.up, ups, model)
    if fused.row_blocks > 1:
        if len(ups) != 2 or fused.up.shape[0] % (2 * fused.row_blocks):
            raise SourceError(
                f"{model.url} has an adapter on {weight} from {fused.row_blocks} tensor-parallel "
                "ranks. That weight is not two published halves, so its rows' order is unknown.",
                _MERGE_IN_TRAINER,
            )
        ups = _publish(weight, _gather_halves(fused.up, fused.row_blocks), model)
    downs = unstack(fused.down) if len(fused.down.shape) == 3 else [fused.down]
    by_part: dict[str, list[str]] = {}  # the experts' names differ only in their numbers
    for name in sorted(ups, key=natural_key):
        by_part.setdefault(INDEX.sub("#", name), []).append(name)
    for names in by_part.values():
        if len(names) != len(downs):
            raise _no_row_rule(weight, model)
        yield from ((n, Factors(down, ups[n])) for n, down in zip(names, downs, strict=True))


def _publish(weight: str, node: Node, model: Model) -> dict[str, Node]:
    trainer = model.trainer
    if trainer is None or not trainer.covers(weight, True):
        raise SourceError(
            f"{model.url} has an adapter on {weight}, which no rule translates for the model type "
            f"{model.architecture.model_type}.",
            _MERGE_IN_TRAINER,
        )
    translation = trainer.to_published({weight: node})
    if reason := next(iter(translation.failed.values()), None):
        raise SourceError(
            f"The adapter of {weight} in {model.url} does not fit the config: {reason}.",
            OTHER_CONFIG,
        )
    return translation.tensors


def _require_row_rule(weight: str, up: Node, parts: dict[str, Node], model: Model) -> None:
    """Try the rule on a tensor whose columns cannot be mistaken for its rows."""
    assert model.trainer
    probe = model.trainer.to_published({weight: Fill(up.dtype, (*up.shape[:-1], _PROBE_COLUMNS))})
    keeps_columns = all(part.shape[1:] == (_PROBE_COLUMNS,) for part in probe.tensors.values())
    computes = any(isinstance(each, Compute) for part in parts.values() for each in part.walk())
    if probe.failed or computes or not keeps_columns:
        raise _no_row_rule(weight, model)


def _no_row_rule(weight: str, model: Model) -> SourceError:
    return SourceError(
        f"{model.url} has an adapter on {weight}. {model.architecture.model_type} publishes that "
        "weight stacked, transposed or otherwise changed, and an adapter there is not implemented.",
        _MERGE_IN_TRAINER,
    )


def _gather_halves(up: Node, blocks: int) -> Node:
    """Reorder the rows [a0; b0; a1; b1; ...] into [a0; a1; ...; b0; b1; ...]."""
    length = up.shape[0] // (2 * blocks)
    pieces = [narrow(up, 0, index * length, length) for index in range(2 * blocks)]
    return concatenate(pieces[0::2] + pieces[1::2])


def _require_fit(name: str, factors: Factors, model: Model) -> None:
    """Without a base, only the config's shapes can show that the rows were cut wrongly."""
    architecture, shape = model.architecture, (factors.up.shape[0], factors.down.shape[1])
    expected = (architecture.shapes or {}).get(name)
    if expected != shape and not (expected is None and architecture.is_extra_layer(name)):
        raise SourceError(
            f"The adapter in {model.url} changes {name} as {list(shape)}, but the config's model "
            f"has {list(expected) if expected else 'no such weight'}.",
            OTHER_CONFIG,
        )


def to_peft_settings(
    parts: dict[str, dict[str, Node]], alpha: float, base: str | None
) -> dict[str, Any]:
    """The adapter_config.json for the `parts` of each module."""
    ranks = {module: each["lora_A"].shape[0] for module, each in parts.items()}
    # Experts may have a smaller rank, and when PEFT fuses their factors it looks only at `r`.
    least = min(ranks.values())
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "inference_mode": True,
        "r": least,
        "rank_pattern": _rank_pattern(ranks, least),
        "lora_alpha": int(alpha) if alpha.is_integer() else alpha,
        "lora_dropout": 0.0,
        "bias": "none",
        "target_modules": sorted(set(map(_target, ranks))),
    }


def _rank_pattern(ranks: dict[str, int], least: int) -> dict[str, int]:
    """The larger ranks, under patterns that still match after transformers renames a module.

    PEFT matches a router by the name of its weight, and a linear by the name of its module.
    """
    ambiguous = {_target(module) for module, rank in ranks.items() if rank == least}
    patterns = {}
    for module, rank in ranks.items():
        if rank > least:
            name = module if _target(module) in ambiguous else _target(module)
            patterns[INDEX.sub("[0-9]+", re.escape(name)) + r"(\.weight)?"] = rank
    return patterns


def _target(module: str) -> str:
    return module.rpartition(".")[2]


def choose_alpha(adapter: NativeAdapter, given: float | None, url: str) -> tuple[float, str]:
    """The adapter's alpha, and where it is from. `given` is the value of `--lora-alpha`."""
    if adapter.alpha and given not in (None, adapter.alpha):
        raise OptionError(
            f"--lora-alpha is {given:g}, but by {adapter.origin} alpha is {adapter.alpha:g}.",
            "Leave the flag out.",
        )
    if adapter.alpha:
        return adapter.alpha, adapter.origin
    if given is None:
        raise OptionError(
            f"{url} holds a LoRA adapter, but no file has its alpha, which cannot be seen in the "
            "weights.",
            "Keep the run's settings where the trainer put them, or pass --lora-alpha with the "
            "alpha that it was trained with (under rsLoRA, times the root of the rank).",
        )
    return float(given), "--lora-alpha"
