"""Folds a PEFT LoRA adapter into its base, as `merge_and_unload` does."""

import re
from collections.abc import Mapping
from math import sqrt
from typing import Any, Self

from pydantic import BaseModel, ConfigDict

from ckptcore.containers.documents import read_json
from ckptcore.errors import SourceError, parsing, some
from ckptcore.storage.base import Entry
from ckptcore.tensors.compute import Product, can_compute, cast, weighted_sum
from ckptcore.tensors.cutting import transpose
from ckptcore.tensors.dtypes import F32
from ckptcore.tensors.node import Node
from ckptcore.tensors.views import reshape

_FACTOR = re.compile(r"(.+)\.lora_(embedding_)?([AB])(?:\.[^.]+)??(?:\.weight)?")
_SAVED_COPY = re.compile(r"\.(base_layer|modules_to_save(\.default)?)(?=\.)")
_PEFT_PREFIX = "base_model.model."
# Settings that change what merging means, and that are not implemented.
_VARIANTS = (
    "use_dora",
    "lora_bias",
    "use_qalora",
    "layer_replication",
    "target_parameters",
    "trainable_token_indices",
    "alora_invocation_tokens",
    "arrow_config",
    "use_bdlora",
    "megatron_config",
)
# These starts change the base weights, so the adapter does not fit the original ones.
_CHANGES_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")


class Settings(BaseModel):
    """Those of adapter_config.json that merging needs. All others are in `model_extra`."""

    model_config = ConfigDict(extra="allow", defer_build=True, allow_inf_nan=False)

    r: int | None = None
    lora_alpha: float = 8
    rank_pattern: dict[re.Pattern[str], int] | None = None
    alpha_pattern: dict[re.Pattern[str], float] | None = None
    use_rslora: bool | None = None
    fan_in_fan_out: bool | None = None

    @classmethod
    def read(cls, entry: Entry) -> Self:
        document = read_json(entry)
        with parsing(entry.url):
            return cls.model_validate(document)


def fits(base: Mapping[str, Node], adapter: Mapping[str, Node]) -> bool:
    """Whether every module that has factors is one of `base`."""
    factors = (_FACTOR.fullmatch(key.removeprefix(_PEFT_PREFIX)) for key in adapter)
    names = {f"{match[1]}.weight" for match in factors if match}
    return all(name in base or name.partition(".")[2] in base for name in names)


def fold(
    base: Mapping[str, Node], adapter: Mapping[str, Node], settings: Settings, url: str
) -> dict[str, Node]:
    _refuse_variants(settings.model_extra or {}, url)
    result = dict(base)
    factors: dict[str, dict[str, Node]] = {}
    transposed: set[str] = set()
    for key, node in adapter.items():
        key = key.removeprefix(_PEFT_PREFIX)
        if match := _FACTOR.fullmatch(key):
            if factors.setdefault(match[1], {}).setdefault(match[3], node) is not node:
                raise SourceError(f"{url} holds more than one adapter for {match[1]}.")
            if match[2]:
                transposed.add(match[1])
        elif (
            ".original_module." not in key
        ):  # modules_to_save, trained biases and resized embeddings replace the base's
            name = _find(_SAVED_COPY.sub("", key), base, url)
            same_kind = can_compute(base[name]) and can_compute(node)
            result[name] = cast(node, base[name].dtype) if same_kind else node
    for module, pair in factors.items():
        name = _find(f"{module}.weight", base, url)
        if len(pair) != 2 or not can_compute(base[name]):
            raise SourceError(f"{url}: {module} needs lora_A, lora_B and an unquantised base.")
        if any(len(node.shape) < 2 or not node.numel for node in (*pair.values(), base[name])):
            raise SourceError(f"{url}: {module} has a factor or a base that is empty or no matrix.")
        flipped = module in transposed or bool(settings.fan_in_fan_out)
        delta = _delta(name, pair["B"], pair["A"], result[name], flipped)
        scale = _scale(module, pair["A"].shape[0], settings, url)
        result[name] = weighted_sum([(1, result[name]), (scale, delta)])
    return result


def _refuse_variants(settings: Mapping[str, Any], url: str) -> None:
    found = [name for name in _VARIANTS if settings.get(name)]
    if settings.get("peft_type", "LORA") != "LORA":
        found.append(f"peft_type {settings['peft_type']}")
    if str(settings.get("init_lora_weights")).lower().startswith(_CHANGES_BASE):
        found.append(f"init_lora_weights {settings['init_lora_weights']}")
    if found:
        raise SourceError(
            f"{url} uses {some(found)}, which is not implemented. Merge it with PEFT."
        )


def _find(name: str, base: Mapping[str, Node], url: str) -> str:
    """A base saved without its head lacks the outermost prefix, such as `transformer.`."""
    for candidate in (name, name.partition(".")[2]):
        if candidate in base:
            return candidate
    raise SourceError(
        f"The adapter {url} has {name}, which matches no weight of the source. "
        f"Its names are like {some(base, 2)}."
    )


def _delta(name: str, up: Node, down: Node, weight: Node, flipped: bool) -> Node:
    rank = down.shape[0]
    left = reshape(up, (up.shape[0], up.numel // up.shape[0]))
    right = reshape(down, (rank, down.numel // rank))  # a convolution's kernel dims are columns
    if flipped and (right.shape[1], left.shape[0]) == weight.shape:
        left, right = transpose(right), transpose(left)
    shape = (left.shape[0], right.shape[1])
    if left.shape[1] != right.shape[0] or shape != (
        weight.shape[0],
        weight.numel // weight.shape[0],
    ):
        raise SourceError(
            f"Tensor {name} is {list(weight.shape)}, which the adapter's {list(up.shape)} x "
            f"{list(down.shape)} does not fit."
        )
    return reshape(Product(F32, shape, left, right), weight.shape)


def _scale(module: str, rank: int, settings: Settings, url: str) -> float:
    def setting(patterns: Mapping[re.Pattern[str], float] | None, default: float) -> float:
        listed = (patterns or {}).items()
        found = (value for key, value in listed if re.match(rf"(.*\.)?({key.pattern})$", module))
        return next(found, default)

    if (stated := setting(settings.rank_pattern, settings.r or rank)) != rank:
        raise SourceError(
            f"{url}: {module} has rank {rank}, but adapter_config.json says {stated}."
        )
    alpha = setting(settings.alpha_pattern, settings.lora_alpha)
    return alpha / (sqrt(rank) if settings.use_rslora else rank)
