"""Finds the factors of a LoRA adapter among the tensors that keys.py has extracted.

There is one pair of factors for each of Megatron's linears, also for a fused linear:

| Trainer         | Down, [rank, inputs]                | Up, [outputs, rank]                  |
|-----------------|-------------------------------------|--------------------------------------|
| Bridge and verl | `<linear>.adapter.linear_in.weight` | `<linear>.adapter.linear_out.weight` |
| ms-swift        | `<linear>.lora_A.default.weight`    | `<linear>.lora_B.default.weight`     |

The experts' factors have an expert axis first. Experts that share one pair each store a copy.
The rows of the up factor are in the order of the linear's own rows, with one exception that no
shape shows: ms-swift's `linear_fc1` has each tensor-parallel rank's [gate; up] in turn.
"""

import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from ckptcore.checkpoint.adapter import Factors, NamedBase, NativeAdapter
from ckptcore.errors import SourceError, some
from ckptcore.formats.megatron import layout
from ckptcore.formats.megatron.adapter_settings import (
    MERGE_IN_TRAINER,
    AdapterSettings,
    find_adapter_settings,
)
from ckptcore.formats.megatron.args import Args
from ckptcore.storage.folder import Folder
from ckptcore.tensors.node import Node, Tensors

_OF_ADAPTER = re.compile(r"\.(adapters?|lora_\w*[AB]|lora_magnitude_vector|modules_to_save)\.")
_FACTOR = re.compile(r"(.+)\.(adapter\.linear_(?:in|out)|lora_[AB]\.default)\.weight")
_BRIDGE, _SWIFT = ("adapter.linear_in", "adapter.linear_out"), ("lora_A.default", "lora_B.default")
_OTHER_KINDS = {
    "DoRA": re.compile(r"weight_magnitude|lora_magnitude_vector"),
    "CanonicalLoRA": re.compile(r"\.adapter_(q|k|v|gate|up)\."),
    "several adapters": re.compile(r"\.adapters\.|\.lora_[AB]\.(?!default\.)"),
    "modules_to_save": re.compile(r"\.modules_to_save\."),
}
# The linears whose rows are known under tensor parallelism. Another linear, such as a mixer's
# `in_proj`, may be fused of parts that the trainer leaves in each rank's order.
_KNOWN_WHEN_CUT = re.compile(
    r".*\b(linear_(qkv|proj|fc[12]|q_proj|(q|kv)_(down|up)_proj)|out_proj|eh_proj|router"
    r"|output_layer)"
)
_EXTRA_LAYER = re.compile(r"\bmtp\.layers\.([0-9]+)\.")
_ROUTED_EXPERTS = ".experts.experts."
_EMBEDDING = "word_embeddings.weight"


@dataclass(frozen=True)
class AdapterRun:
    """A checkpoint that has an adapter. If `is_whole`, it has the adapter's base too."""

    url: str
    settings: AdapterSettings
    is_whole: bool
    is_torch_dist: bool
    extra_layers: int

    @property
    def named_base(self) -> NamedBase:
        """A checkpoint with its own base needs no other weights."""
        return self.settings.base._replace(weights=None) if self.is_whole else self.settings.base

    def extract(self, tensors: Tensors, args: Args) -> NativeAdapter:
        scale = self.settings.scale()
        if not self.is_torch_dist:
            raise self._refusal("an adapter in another format than torch_dist")
        pairs, others = self._sort(tensors)
        if others and not self.is_whole:
            raise self._refusal(f"weights that were trained beside the adapter ({some(others, 3)})")
        factors = {
            f"{linear}.weight": self._factors(linear, pair, args) for linear, pair in pairs.items()
        }
        self._require_rank(factors, scale.rank)
        return NativeAdapter(factors, others, scale.alpha, self.settings.origin, self.extra_layers)

    def _sort(self, tensors: Tensors) -> tuple[dict[str, dict[str, Node]], dict[str, Node]]:
        """The factors of each linear, and the tensors that are no part of the adapter."""
        pairs: dict[str, dict[str, Node]] = {}
        others: dict[str, Node] = {}
        for name, node in tensors.items():
            if found := _FACTOR.fullmatch(name):
                pairs.setdefault(found[1], {})[found[2]] = node
            elif _OF_ADAPTER.search(name):
                kinds = (kind for kind, marks in _OTHER_KINDS.items() if marks.search(name))
                raise self._refusal(f"{next(kinds, 'an unknown kind of adapter')} ({name})")
            else:
                others[name] = node
        return pairs, others

    def _factors(self, linear: str, pair: Tensors, args: Args) -> Factors:
        names = _SWIFT if pair.keys() <= set(_SWIFT) else _BRIDGE
        if pair.keys() != set(names):
            raise SourceError(f"{self.url}: {linear} needs the two factors {some(names)}.")
        down, up = (pair[name] for name in names)
        self._require_shapes(linear, down, up)
        if not _KNOWN_WHEN_CUT.fullmatch(linear) and self._tensor_ranks(linear, args) > 1:
            raise self._refusal(f"an adapter on {linear} under tensor parallelism")
        if names is _BRIDGE:  # ms-swift does not train experts that are cut
            self._refuse_cut_experts(linear, args)
        up = layout.to_plain_rows(f"{linear}.weight", up, args)
        if names is _SWIFT and linear.endswith(".linear_fc1") and _ROUTED_EXPERTS not in linear:
            return Factors(down, up, self._tensor_ranks(linear, args))
        return Factors(down, up)

    def _require_shapes(self, linear: str, down: Node, up: Node) -> None:
        dims, shapes = 2 + (_ROUTED_EXPERTS in linear), f"{list(up.shape)} x {list(down.shape)}"
        if dims == 3 and 2 in (len(down.shape), len(up.shape)):
            raise self._refusal(
                f"experts' factors without an expert axis ({linear} is {shapes}), as under "
                "experts_shared_outer_loras or in older releases of Bridge"
            )
        is_full = down.numel and up.numel and len(down.shape) == len(up.shape) == dims
        if not is_full or down.shape[:-1] != (*up.shape[:-2], up.shape[-1]):
            raise SourceError(f"{self.url}: the factors of {linear} are {shapes}, no product.")

    def _refuse_cut_experts(self, linear: str, args: Args) -> None:
        """Bridge never sums the ranks' partial products with `down`, before it applies `up`."""
        ranks = args.expert_tensor_parallel_size or args.tensor_model_parallel_size or 1
        if linear.endswith(f"{_ROUTED_EXPERTS}linear_fc2") and ranks > 1:
            raise SourceError(
                f"{self.url} has an adapter on {linear} under expert_tensor_parallel_size={ranks}. "
                "The trainer then computes another update than the product of the two factors, so "
                "neither a merge nor PEFT would give the trained model.",
                "Train the experts' adapters with expert_tensor_parallel_size=1.",
            )

    def _tensor_ranks(self, linear: str, args: Args) -> int:
        if not args.tensor_model_parallel_size:
            raise SourceError(
                f"The order of the rows in the adapter of {linear} depends on "
                f"tensor_model_parallel_size, and {self.url} does not say it.",
                MERGE_IN_TRAINER,
            )
        return args.tensor_model_parallel_size

    def _require_rank(self, factors: dict[str, Factors], stated: int | None) -> None:
        """Experts are exempt, since `normalize_moe_lora` gives them a smaller rank."""
        for name, each in factors.items():
            if _ROUTED_EXPERTS not in name and stated not in (None, each.up.shape[-1]):
                raise SourceError(
                    f"{self.url}: the adapter of {name} has rank {each.up.shape[-1]}, but by "
                    f"{self.settings.origin} the rank is {stated}."
                )

    def _refusal(self, what: str) -> SourceError:
        return SourceError(f"{self.url} has {what}, which is not implemented.", MERGE_IN_TRAINER)


def find_adapter_run(
    names: Collection[str], folder: Folder, fields: dict[str, Any]
) -> AdapterRun | None:
    """None for a checkpoint of a run without an adapter."""
    # ms-swift saves such a run like a whole model, but leaves its unmerged factors out.
    has_lost_factors = fields.get("tuner_type") == "lora_llm"
    own = list(filter(_OF_ADAPTER.search, names))
    if not (own or has_lost_factors):
        return None
    return AdapterRun(
        folder.url,
        find_adapter_settings(folder, fields),
        is_whole=any(name.endswith(_EMBEDDING) and "optimizer." not in name for name in names),
        is_torch_dist="metadata.json" in folder.names,
        extra_layers=len({found[1] for found in map(_EXTRA_LAYER.search, own) if found}),
    )
