"""`load_into`: fills the live tensors of one rank from a checkpoint of any format."""

import logging
import os
from collections.abc import Iterable, Mapping, MutableMapping
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import torch

from ckptcore.api.matching import may_be_passed_over, under_names
from ckptcore.api.open_checkpoint import materialized
from ckptcore.api.reading import dequantize_if_supported, reading_context
from ckptcore.api.torch_fill import Transfer, fill, torch_dtype
from ckptcore.api.torch_shards import Specs, fills_for
from ckptcore.checkpoint.find_model import model_names
from ckptcore.checkpoint.nesting import KeyPath, flat_name
from ckptcore.checkpoint.state import State
from ckptcore.containers.pickle.records import Global, Record
from ckptcore.errors import CkptError, OptionError, SourceError, concerning, some
from ckptcore.formats.registry import namings
from ckptcore.models.model import Model
from ckptcore.models.recognition import recognize
from ckptcore.quantization import detect
from ckptcore.report import Report
from ckptcore.storage import urls
from ckptcore.tensors.compute import can_compute, cast
from ckptcore.tensors.dequantized import is_dequantized
from ckptcore.tensors.dtypes import BY_NAME, F32
from ckptcore.tensors.node import Fill, Node
from ckptcore.transforms.context import Context
from ckptcore.transforms.load import load_source
from ckptcore.transforms.lora.apply import apply_own_adapter, find_adapter_beside
from ckptcore.transforms.routing_bias import judge_routing_bias
from ckptcore.transforms.samples import differ

log = logging.getLogger(__name__)


class LoadResult(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]


class _Match(NamedTuple):
    source: State
    spare: set[str]  # tensors that `from_pretrained` would pass over too


class _Slot(NamedTuple):
    """A leaf of the caller's state dict."""

    path: KeyPath
    holder: Any
    key: Any
    value: Any


def load_into(
    state_dict: MutableMapping[str, Any],
    url: str | os.PathLike[str],
    *,
    threads: int | None = None,
    mode: Literal["set", "add"] = "set",
    resize: bool = False,
    strict: bool = True,
    select: str | None = None,
    assets: str | None = None,
    source_names: str | None = None,
    sharding: Specs | None = None,
    rank: int | None = None,
) -> LoadResult:
    """Fill the tensors of a nested `state_dict` in place, and replace its other values.

    Only this rank's shards are read, and no collective is called. Names, shapes and dtypes are
    all checked before anything changes. Errors of the storage are raised as they are.

    Args:
        threads: readers, by default one per core. They share the work inside a tensor too.
        mode: `add` adds the stored tensors to what is there, in fp32, rounded once.
        resize: let a plain tensor take the stored shape.
        strict: refuse missing keys, and unexpected ones in the parts that `state_dict` has.
        select: as for `convert`. By default the stored names, or else the model's in any naming.
        assets: a folder with config.json, if names have to be translated and none is beside it.
        source_names: a naming file, as for `convert`.
        sharding: a spec, or specs by name pattern, of which plain tensors hold `rank`'s shard.
    """
    if mode not in ("set", "add") or (resize and mode == "add"):
        raise OptionError("mode must be 'set' or 'add', and resize goes only with 'set'.")
    if threads is not None and threads < 1:
        raise OptionError(f"threads must be at least 1, not {threads}.")
    url = urls.normalize(url)
    stateful = {k: v.state_dict() for k, v in state_dict.items() if hasattr(v, "load_state_dict")}
    slots = {flat_name(slot.path): slot for slot in _slots(state_dict, (), stateful)}
    context = reading_context(select=select, assets=assets, source_names=source_names)
    source, spare = _match(url, slots, context)
    result = _compare_names(source, spare, slots, strict)
    _refuse_untied(source, slots)
    fills, resized = _plan(source, slots, resize, sharding, rank)
    values = {n: source.value(n) for n in slots.keys() & source.values.keys() if mode == "set"}
    for name, value in values.items():
        if _holds_record(value):
            raise SourceError(
                f"The value {name} holds an object whose class is never run here.",
                "Leave it out of the state dict.",
            )
    for name, shape in resized.items():
        slots[name].value.data = slots[name].value.new_empty(shape)
    if resized:
        fills, _ = _plan(source, slots, resize, sharding, rank)
    fill(fills, threads, remote=bool(urls.protocol(url)), add=mode == "add")
    for name, value in values.items():
        slots[name].holder[slots[name].key] = materialized(name, value)
    for key, state in stateful.items():
        state_dict[key].load_state_dict(state)
    return result


def _slots(holder: Any, path: KeyPath, instead: Mapping[Any, Any]) -> list[_Slot]:
    slots = []
    for key, value in holder.items() if isinstance(holder, Mapping) else enumerate(holder):
        value = instead.get(key, value)
        here = (*path, str(key) if isinstance(holder, Mapping) else key)
        if isinstance(value, Mapping) or _is_opened(value):
            slots += _slots(value, here, {})
        else:
            slots.append(_Slot(here, holder, key, value))
    return slots


def _is_opened(value: Any) -> bool:
    """As DCP flattens: a list is opened only if it holds tensors or dicts."""
    return isinstance(value, list) and any(
        isinstance(item, Mapping | torch.Tensor) or _is_opened(item) for item in value
    )


def _match(url: str, slots: dict[str, _Slot], context: Context) -> _Match:
    """The checkpoint, under the names of the caller's state dict as far as they correspond."""
    options = context.options
    wanted = {name for name, slot in slots.items() if isinstance(slot.value, torch.Tensor)}
    if detect.marks(context.open(url).tensors) and _is_plain(slots):
        context = dequantize_if_supported(url, context)
    whole = load_source(url, context.with_options(select="all", source_names=None))
    stored, config = whole.checkpoint, whole.model.config
    is_asked = options.select or options.source_names
    if options.select != "all" and find_adapter_beside(whole, context):
        return _as_model(apply_own_adapter(load_source(url, context), context), slots, wanted)
    if options.select == "all":
        return _Match(stored, set())
    if not is_asked and wanted <= stored.tensors.keys():
        rest = stored.tensors.keys() - wanted if config else set()
        return _Match(
            stored,
            _spare(recognize(url, stored.tensors, config, namings()), rest) if rest else set(),
        )
    try:
        match = _as_model(load_source(url, context).model, slots, wanted)
    except CkptError:
        if is_asked or options.assets or not wanted & stored.tensors.keys():
            raise
        return _Match(stored, set())
    better = len(wanted & match.source.tensors.keys()) > len(wanted & stored.tensors.keys())
    return match if is_asked or better else _Match(stored, set())


def _is_plain(slots: dict[str, _Slot]) -> bool:
    """Whether the state dict has no place for codes or scales."""
    dtypes = {
        n: str(getattr(s.value, "dtype", "")).removeprefix("torch.") for n, s in slots.items()
    }
    blanks = {name: Fill(BY_NAME[d], (1, 1)) for name, d in dtypes.items() if d in BY_NAME}
    return not (detect.marks(blanks) or detect.lack_scales(blanks))


def _spare(model: Model, names: Iterable[str], prefix: str = "") -> set[str]:
    as_stored = replace(model, naming=None)
    return {prefix + name for name in names if may_be_passed_over(as_stored, name)}


def _as_model(model: Model, slots: dict[str, _Slot], wanted: set[str]) -> _Match:
    """Both sides are reduced to the model's own names, and the tensors then get the caller's."""
    paths = {name: slot.path for name, slot in slots.items()}
    ours: Any = dict.fromkeys(name for name in slots if name in wanted)
    prefix, own_names = model_names(State("the state dict", ours, paths=paths))
    names = {own: name for name, own in own_names.items()}
    tensors, unused, routing_bias = under_names(model, names)
    spare, report = _spare(model, unused, prefix), Report()
    if judge_routing_bias(routing_bias, report):  # too large to pass over: an unexpected key
        unused |= routing_bias
    for warning in report.warnings:
        log.warning(str(warning))
    renamed = {prefix + own: node for own, node in unused.items() if own not in names}
    renamed |= {names[own]: node for own, node in tensors.items()}
    return _Match(State(model.url, renamed), spare)


def _refuse_untied(source: State, slots: dict[str, _Slot]) -> None:
    """One tensor of the caller's cannot hold two stored weights that were trained apart."""
    first: dict[object, str] = {}
    for name, slot in slots.items():
        if (node := source.tensors.get(name)) and isinstance(slot.value, torch.Tensor):
            other = first.setdefault(_identity(slot.value), name)
            twin = source.tensors[other]
            can_differ = twin != node and node.numel and can_compute(node) and can_compute(twin)
            if can_differ and (twin.shape != node.shape or differ(name, twin, node, exactly=True)):
                raise SourceError(
                    f"The state dict ties {name} to {other}, but the two differ in {source.url}, "
                    "so one of them would be lost.",
                    "Build the model without that tie, as with tie_word_embeddings=False.",
                )


def _holds_record(value: Any) -> bool:
    if isinstance(value, dict | list | tuple):
        return any(map(_holds_record, value.values() if isinstance(value, dict) else value))
    return isinstance(value, Record | Global)


def _identity(tensor: Any) -> object:
    """The same for two names of one tied weight."""
    local = getattr(tensor, "_local_tensor", tensor)
    if type(local) not in (torch.Tensor, torch.nn.Parameter) or not local.numel():
        return id(tensor)
    return local.device, local.data_ptr(), local.shape, local.stride()


def _compare_names(
    source: State, spare: set[str], slots: dict[str, _Slot], strict: bool
) -> LoadResult:
    tensors = {n: slot.value for n, slot in slots.items() if isinstance(slot.value, torch.Tensor)}
    served = {_identity(tensor) for name, tensor in tensors.items() if name in source.tensors}
    missing = [
        name
        for name in slots
        if (
            _identity(tensors[name]) not in served if name in tensors else name not in source.values
        )
    ]
    unexpected = [name for name in (*source.tensors, *source.values) if name not in slots]
    # Asking for the model alone is no reason to fail on the optimizer.
    groups = {slot.path[:-1][:1] for slot in slots.values()}
    surplus = [n for n in unexpected if n in source.tensors and source.path(n)[:-1][:1] in groups]
    surplus = [name for name in surplus if name not in spare]
    if strict and (missing or surplus):
        is_renamed = missing and any(name in source.tensors for name in unexpected)
        remedy = "If you mean to load only a part, pass strict=False."
        if is_renamed:
            remedy = "If these are one model in two namings, pass its own config as assets=."
        raise SourceError(
            f"{source.url} does not fit the state dict. Missing keys: {some(missing) or 'none'}. "
            f"Unexpected keys: {some(surplus) or 'none'}.",
            remedy,
        )
    return LoadResult(missing, unexpected)


def _plan(
    source: State, slots: dict[str, _Slot], resize: bool, specs: Specs | None, rank: int | None
) -> tuple[list[Transfer], dict[str, tuple[int, ...]]]:
    """What to read, and the tensors that need another shape first."""
    fills, resized, seen = [], {}, set()
    for name, slot in slots.items():
        node, tensor = source.tensors.get(name), slot.value
        if node is None or not isinstance(tensor, torch.Tensor) or _identity(tensor) in seen:
            continue
        seen.add(_identity(tensor))
        with concerning(f"Tensor {name}"):
            _check_dtype(node, tensor)
            if tensor.dtype != torch_dtype(node) and is_dequantized(node):
                node = cast(node, F32)  # so that it is rounded only once
            shape, own = fills_for(name, node, tensor, specs, rank)
            if shape == tuple(tensor.shape):
                fills += own
            elif resize and type(tensor) in (torch.Tensor, torch.nn.Parameter):
                resized[name] = shape
            else:
                raise SourceError(
                    f"its shape is {list(shape)} in {source.url}, but {list(tensor.shape)} in the "
                    "state dict.",
                    "For a plain tensor, resize=True takes the stored shape.",
                )
    return fills, resized


def _check_dtype(node: Node, tensor: torch.Tensor) -> None:
    """Floating types are cast into one another, as by `load_state_dict`; fp8 needs its scale."""
    castable = can_compute(node) and tensor.dtype.is_floating_point and tensor.dtype.itemsize > 1
    if tensor.dtype != torch_dtype(node) and not castable:
        raise SourceError(f"its dtype is {node.dtype}, which cannot be loaded as {tensor.dtype}.")
