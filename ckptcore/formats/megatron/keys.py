"""Extracts the model from a Megatron checkpoint, under the keys that naming.toml has.

The optimizer and `_extra_state` are left out, and a leading `module.` is removed. Then:

1. `linear_fc1.weight_w` and `weight_v`, each [ffn, hidden], become `weight` [2 * ffn, hidden].
2. `experts.<e>.*`, each [out, in], become `experts.experts.*` [experts, out, in].
3. `decoder.layers.*` [layers, ...] becomes one `decoder.layers.<i>.*` [...] for each layer.
4. `mtp.layers.<k>.*` becomes `decoder.layers.<layers + k>.*`.
5. A sigmoid router without an `expert_bias` gets one of zeros [experts].
6. layout.py undoes interleaved rotary rows and zero-centred norms.
"""

import re

from ckptcore.checkpoint.settings import ExtractedModel
from ckptcore.errors import SourceError, concerning
from ckptcore.formats.megatron import NAMING, layout
from ckptcore.formats.megatron.args import Args
from ckptcore.formats.registry import namings
from ckptcore.tensors.assembly import concatenate
from ckptcore.tensors.cutting import stack, unstack
from ckptcore.tensors.dtypes import F32
from ckptcore.tensors.node import Fill, Node, Tensors

_OPTIMIZER = re.compile(r"(chained_[0-9]+\.)*optimizer\..*")
_WRAPPERS = re.compile(r"(module\.)*")
_STACKED = re.compile(r"decoder\.layers\.(?![0-9])(.*)")
_LAYER = re.compile(r"decoder\.layers\.([0-9]{1,6})\..*")
_EXTRA = re.compile(r"mtp\.layers\.([0-9]{1,6})\.(?:transformer_layer\.|mtp_model_layer\.)?(.*)")
_EXPERT = re.compile(r"(.*\.mlp\.experts)\.([0-9]{1,6})\.(.*)")
_MOST_LAYERS = 4096


def extract_model(stored: Tensors, args: Args) -> ExtractedModel:
    derived = namings()[NAMING].is_derived
    taken = [name for name in stored if not (_OPTIMIZER.fullmatch(name) or derived(name))]
    tensors = {_WRAPPERS.sub("", name, count=1): stored[name] for name in taken}
    tensors = _stack_experts(_fuse_gate_and_up(tensors))
    tensors = _renumber_prediction_layers(_unstack_layers(tensors), args)
    if args.moe_router_score_function == "sigmoid":  # transformers always has this bias
        for name in [name for name in tensors if name.endswith(".router.weight")]:
            zeros = Fill(F32, tensors[name].shape[:1])
            tensors.setdefault(name.replace(".weight", ".expert_bias"), zeros)
    return ExtractedModel(taken, layout.to_plain(tensors, args))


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
            result |= {f"decoder.layers.{i}.{found[1]}": one for i, one in enumerate(unstack(node))}
        else:
            result[name] = node
    return result


def _renumber_prediction_layers(tensors: Tensors, args: Args) -> dict[str, Node]:
    """Give the layers for multi-token prediction the numbers after the decoder's last layer."""
    numbers = (int(found[1]) for found in map(_LAYER.fullmatch, tensors) if found)
    first = args.num_layers or 1 + max(numbers, default=0)

    def rename(name: str) -> str:
        found = _EXTRA.fullmatch(name)
        return f"decoder.layers.{first + int(found[1])}.{found[2]}" if found else name

    return {rename(name): node for name, node in tensors.items()}
