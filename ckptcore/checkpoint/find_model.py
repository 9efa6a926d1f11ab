"""Finds the model inside a training state, and its own names inside the trainer's."""

import re
from collections.abc import Iterable

from ckptcore.checkpoint.nesting import KeyPath, flat_name
from ckptcore.checkpoint.optimizer.names import (
    is_flattened_slot,
    is_optimizer_key,
    stored_parameter_of,
)
from ckptcore.checkpoint.state import State
from ckptcore.errors import OptionError, SourceError, some, suggestion

TOP_LEVEL = "."  # how --select names the tensors that have no prefix

_WRAPPERS = {"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"}
_MODEL = re.compile(r"model|module|net|(model_)?state_dict|model_state|(model_)?weights")
_BOOKKEEPING = re.compile(
    r"(lr_)?schedulers?(_\w+)?|dataloader|train_state|extra_state|(grad_)?scaler|rng(_states?)?"
)
_AVERAGED = re.compile(r"(\w+_)?(ema|swa)(_\w+)?")
_PRE_FLATTENED = ("app.model.", "state.model.")


def model_names(
    state: State, select: str = "model", unwrap: bool = True
) -> tuple[str, dict[str, str]]:
    """The selected prefix, and the model's own name for each stored name under that prefix.

    `unwrap` says that names such as `model.model.` are a wrapper's, and not the model's own.
    """
    groups = _groups(state)
    if select == "model":
        prefix = _choose(groups, state.url)
    else:
        prefix = "" if select == TOP_LEVEL else select.removesuffix(".") + "."
    if select in ("model", TOP_LEVEL):
        names = groups.get(prefix, [])
    else:
        names = [name for name in state.tensors if name.startswith(prefix)]
    if not names:
        raise OptionError(
            f"--select {select} matches no tensor.{suggestion(prefix, groups)}",
            f"The choices are: {_choices(groups)}, all.",
        )
    return prefix, dict(
        zip(names, without_wrappers([n[len(prefix) :] for n in names], unwrap), strict=True)
    )


def parameter_of(name: str) -> str | None:
    """The model's own name of the parameter that an optimizer's slot belongs to."""
    stored = stored_parameter_of(name)
    return stored and without_wrappers([stored], unwrap=False)[0]


def is_training_state(name: str) -> bool:
    return is_optimizer_key(name) or bool(_BOOKKEEPING.fullmatch(name))


def _groups(state: State) -> dict[str, list[str]]:
    """The tensors that could be a model's, by prefix."""
    groups: dict[str, list[str]] = {}
    paths = [state.path(name) for name in state.tensors]
    is_flattened = any(len(path) == 1 and is_flattened_slot(str(path[0])) for path in paths)
    is_state = is_flattened or any(len(path) > 1 for path in paths) or bool(state.values)
    for name, path in zip(state.tensors, paths, strict=True):
        # A model's own tensor may be called `scaler.mean`, and then no optimizer is spelled so.
        prefix = _prefix(path, is_flattened or (is_state and "." not in str(path[-1])))
        if prefix is not None:
            groups.setdefault(prefix if name.startswith(prefix) else "", []).append(name)
    return groups


def _prefix(path: KeyPath, may_be_state: bool) -> str | None:
    """The prefix of the dict that a tensor belongs to; None for the optimizer's and the like.

    Keys have dots of their own, so only the nesting tells the trainer's `model.` from the model's.
    `may_be_state` says whether the last key alone can mark the tensor as the trainer's.
    """
    *containers, key = map(str, path)
    for depth, container in enumerate(containers, 1):
        if is_training_state(container):
            return None
        if _MODEL.fullmatch(container) or _AVERAGED.fullmatch(container):
            containers, key = containers[:depth], flat_name(path[depth:])
            break
    outer = "".join(f"{container}." for container in containers)
    first, dot, rest = key.partition(".")
    in_model = bool(containers) and _MODEL.fullmatch(containers[-1])
    if first in ("app", "state") and not in_model:
        if key.startswith(_PRE_FLATTENED):
            return f"{outer}{first}.model."
        if may_be_state and is_training_state(rest.partition(".")[0]):
            return None
    is_layer = key.endswith((".weight", ".bias")) and not is_flattened_slot(key)
    if may_be_state and is_training_state(first) and not in_model and not is_layer:
        return None
    return f"{outer}{first}." if dot and _AVERAGED.fullmatch(first) else outer


def _choose(groups: dict[str, list[str]], url: str) -> str:
    def is_named_model(prefix: str) -> bool:
        last = prefix.removesuffix(".").rpartition(".")[2]
        return bool(_MODEL.fullmatch(last) or _AVERAGED.fullmatch(last))

    def has_weights(prefix: str) -> bool:
        return any(name.endswith(("weight", "bias")) for name in groups[prefix])

    likely = [p for p in groups if is_named_model(p) or has_weights(p)] or list(groups)
    if len(likely) == 1:
        (only,) = likely
        alone = not _AVERAGED.fullmatch(only.removesuffix(".").rpartition(".")[2])
        own = {name[len(only) :] for name in groups[only]}
        mirrors = (p for p, names in groups.items() if any(n[len(p) :] in own for n in names))
        likely = list(mirrors if alone else groups)
    if not likely:
        raise SourceError(
            f"{url} holds no model weights.", "To export what it does hold, pass --select all."
        )
    if len(likely) > 1:
        raise OptionError(
            f"{url} holds more than one model.",
            "Choose one with --select: "
            f"{_choices({prefix: groups[prefix] for prefix in likely})}; or all.",
        )
    return likely[0]


def _choices(groups: dict[str, list[str]]) -> str:
    return some(f"{prefix or TOP_LEVEL} ({len(names)} tensors)" for prefix, names in groups.items())


def without_wrappers(names: Iterable[str], unwrap: bool) -> list[str]:
    cleaned = [".".join(p for p in name.split(".") if p not in _WRAPPERS) for name in names]
    # DDP's and Accessory's prefixes are on every name; a model's own `module` is on some.
    for prefix in ("module.", "llma."):
        while all(name.startswith(prefix) for name in cleaned):
            cleaned = [name.removeprefix(prefix) for name in cleaned]
    # A wrapper whose attribute is `model`, around a model that has one too.
    doubled = any(name.startswith(("model.model.", "model.lm_head.")) for name in cleaned)
    if unwrap and doubled and all(name.startswith("model.") for name in cleaned):
        return [name.removeprefix("model.") for name in cleaned]
    return cleaned
