"""Extracts the model from a Megatron checkpoint, under the keys that naming.toml has.

The optimizer and `_extra_state` are left out, and a leading `model.` or `module.` is removed.
A part of the model, such as `language_model.`, keeps its prefix. Then:

1. `linear_fc1.weight_w` and `weight_v`, each [ffn, hidden], become `weight` [2 * ffn, hidden].
2. `experts.<e>.*`, each [out, in], become `experts.experts.*` [experts, out, in].
3. `decoder.layers.*` [layers, ...] becomes one `decoder.layers.<i>.*` [...] for each layer.
4. `mtp.layers.<k>.*` becomes `decoder.layers.<layers + k>.*`.
5. A sigmoid router without an `expert_bias` gets one of zeros [experts].
6. A critic's `output_layer` [1, hidden] becomes `score`.
7. layout.py undoes interleaved rotary rows and zero-centred norms.
"""

import re

from ckptcore.checkpoint.settings import ExtractedModel
from ckptcore.errors import SourceError, concerning
from ckptcore.formats.megatron import NAMING, layout
from ckptcore.formats.megatron.args import Args
from ckptcore.formats.registry import namings
from ckptcore.models.architecture import Architecture
from ckptcore.models.names.naming import FamilyNaming
from ckptcore.tensors.assembly import concatenate
from ckptcore.tensors.cutting import stack, unstack
from ckptcore.tensors.dtypes import F32
from ckptcore.tensors.node import Fill, Node, Tensors

OPTIMIZER = re.compile(r"(chained_[0-9]+\.)*optimizer\..*")
_WRAPPERS = re.compile(r"(model\.)?(module\.)*")
_TEXT = "language_model."
PART = r"((?:language_model\.|vision_model\.)?)"
_STACKED = re.compile(rf"{PART}decoder\.layers\.(?![0-9])(.*)")
_LAYER = re.compile(r"(?:language_model\.)?decoder\.layers\.([0-9]{1,6})\..*")
_EXTRA = re.compile(
    rf"{PART}mtp\.layers\.([0-9]{{1,6}})\.(?:transformer_layer\.|mtp_model_layer\.)?(.*)"
)
_EXPERT = re.compile(r"(.*\.mlp\.experts)\.(?:local_experts\.)?([0-9]{1,6})\.(.*)")
# Megatron-FSDP keeps the modules' own names, in which a grouped expert's number comes last.
_GROUPED_EXPERT = re.compile(r"(\.mlp\.experts\.)(linear_fc[12]\.(?:weight|bias))([0-9]{1,6})")
_MOST_LAYERS = 4096


def extract_model(stored: Tensors, args: Args, architecture: Architecture) -> ExtractedModel:
    taken = model_entries(stored)
    tensors = to_layer_keys(taken, args)
    if args.moe_router_score_function == "sigmoid":  # transformers always has this bias
        for name in [name for name in tensors if name.endswith(".router.weight")]:
            zeros = Fill(F32, tensors[name].shape[:1])
            tensors.setdefault(name.replace(".weight", ".expert_bias"), zeros)
    tensors = _name_value_head(tensors, architecture)
    return ExtractedModel(list(taken), layout.to_plain(tensors, args, centered_in(architecture)))


def model_entries(stored: Tensors) -> dict[str, Node]:
    derived = namings()[NAMING].is_derived
    names = [name for name in stored if not (OPTIMIZER.fullmatch(name) or derived(name))]
    return {name: stored[name] for name in [n for n in names if n.startswith("model.")] or names}


def to_layer_keys(stored: Tensors, args: Args) -> dict[str, Node]:
    """Steps 1 to 4, which only move elements. So they serve an optimizer's state too."""
    tensors = {
        _GROUPED_EXPERT.sub(r"\1\3.\2", _WRAPPERS.sub("", name, count=1)): node
        for name, node in stored.items()
    }
    tensors = _stack_experts(_fuse_gate_and_up(tensors))
    return _renumber_prediction_layers(_unstack_layers(tensors), args)


def centered_in(architecture: Architecture) -> layout.IsCentered:
    family = architecture.family
    if not (family and NAMING in family.namings and family.text.zero_centered):
        return lambda name: False
    return FamilyNaming(namings()[NAMING], family, architecture.config).is_zero_centered


def _name_value_head(tensors: dict[str, Node], architecture: Architecture) -> dict[str, Node]:
    """No setting says that a run is a critic's or a reward model's. Its head has one row."""
    prefix = _TEXT if f"{_TEXT}output_layer.weight" in tensors else ""
    head = tensors.get(f"{prefix}output_layer.weight")
    if head is None or head.shape[:1] != (1,):
        return tensors
    if (family := architecture.family) and "score.weight" not in family.tensors:
        raise SourceError(
            f"This is a critic or a reward model, and transformers has no such {family.model_type}."
        )
    named = as_value_head(tensors)
    if (architecture.name or "").endswith("ForTokenClassification"):  # whose head has a bias
        named.setdefault(f"{prefix}score.bias", Fill(head.dtype, (1,)))
    return named


def as_value_head(tensors: Tensors) -> dict[str, Node]:
    return {name.replace("output_layer.", "score."): node for name, node in tensors.items()}


def is_text_only(stored: Tensors) -> bool:
    return not any(_TEXT in name for name in stored)


def _fuse_gate_and_up(tensors: Tensors) -> dict[str, Node]:
    """Join gate and up, which are stored apart under `singleton_local_shards`."""
    result = dict(tensors)
    for name in tensors:
        if name.endswith(("weight_w", "bias_w")) and (up := f"{name[:-1]}v") in tensors:
            with concerning(f"Tensor {name}"):
                result[name[:-2]] = concatenate([result.pop(name), result.pop(up)])
    return result


def _stack_experts(tensors: Tensors) -> dict[str, Node]:
    """Stack per-expert keys into one tensor."""
    result: dict[str, Node] = {}
    experts: dict[str, dict[int, Node]] = {}
    for name, node in tensors.items():
        if found := _EXPERT.fullmatch(name):
            experts.setdefault(f"{found[1]}.experts.{found[3]}", {})[int(found[2])] = node
        else:
            result[name] = node
    for name, nodes in experts.items():
        with concerning(f"Tensor {name}"):
            if max(nodes) >= len(nodes):
                raise SourceError(f"it lacks expert {min(set(range(len(nodes))) - set(nodes))}.")
            result[name] = stack([nodes[number] for number in sorted(nodes)])
    return result


def _unstack_layers(tensors: Tensors) -> dict[str, Node]:
    result: dict[str, Node] = {}
    for name, node in tensors.items():
        if (found := _STACKED.fullmatch(name)) and node.shape and node.shape[0] <= _MOST_LAYERS:
            result |= {
                f"{found[1]}decoder.layers.{i}.{found[2]}": t for i, t in enumerate(unstack(node))
            }
        else:
            result[name] = node
    return result


def _renumber_prediction_layers(tensors: Tensors, args: Args) -> dict[str, Node]:
    """Give the layers for multi-token prediction the numbers after the decoder's last layer."""
    numbers = (int(found[1]) for found in map(_LAYER.fullmatch, tensors) if found)
    first = args.num_layers or 1 + max(numbers, default=0)

    def rename(name: str) -> str:
        found = _EXTRA.fullmatch(name)
        return f"{found[1]}decoder.layers.{first + int(found[2])}.{found[3]}" if found else name

    return {rename(name): node for name, node in tensors.items()}
