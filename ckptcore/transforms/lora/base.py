"""Holds a base against what an adapter's checkpoint says of the base that it was trained on."""

import os
import re
from contextlib import suppress

from xxhash import xxh3_64

from ckptcore.checkpoint.names import natural_key
from ckptcore.errors import CkptError, SourceError, redact
from ckptcore.formats import detection, registry
from ckptcore.formats.peft.keys import Adapter
from ckptcore.models.model import Model
from ckptcore.models.recognition import recognize
from ckptcore.storage.folder import Inputs
from ckptcore.tensors.compute import can_compute, cast
from ckptcore.tensors.dtypes import BF16
from ckptcore.tensors.node import Node, Tensors
from ckptcore.transforms.context import Context
from ckptcore.transforms.lora.own_weights import is_plain, own_model
from ckptcore.transforms.lora.read import TrainedAdapter
from ckptcore.transforms.samples import differ, sample, spread_over

_QUANTIZED_COPY = re.compile(r"(-unsloth)?-bnb-[48]bit$")  # QLoRA's copy of a model


def digest_of(adapter: Adapter) -> str:
    """Identifies an adapter wherever it is copied to, also after a cast to bf16."""
    digest = xxh3_64()
    for module in spread_over(sorted(adapter.parts, key=natural_key)):
        for part, node in sorted(adapter.parts[module].items()):
            if can_compute(node):
                digest.update(sample(part, cast(node, BF16)).tobytes())
    return digest.hexdigest()


def refuse_wrong_base(base: Model, trained: TrainedAdapter, context: Context) -> None:
    adapter = trained.adapter
    # The manifests of version 0.2 name a merged adapter only by its URL.
    if {digest_of(adapter), redact(adapter.url)} & set(base.adapters):
        raise SourceError(
            f"The adapter {adapter.url} is merged into {base.url} already, and would count twice.",
            "Give the base that the adapter was trained on, and give the adapter once.",
        )
    if adapter.has_base() and _holds_frozen_weights(base, adapter):
        return
    if name := trained.settings.base_model_name_or_path:
        _hold_against_name(base, name, adapter.url, context)


def _holds_frozen_weights(base: Model, adapter: Adapter) -> bool:
    """Whether the checkpoint's frozen weights could be compared. Raises if they differ."""
    own = own_model(base, adapter)
    frozen = set(map(id, (adapter.others[name] for name in adapter.wrapped)))
    tensors = {n: node for n, node in own.published.tensors.items() if id(node) in frozen}
    if difference := _first_difference(base, tensors):
        raise SourceError(
            f"{adapter.url} was trained on another base than {base.url}: the frozen {difference} "
            "differs.",
            "The checkpoint holds its own base, so export it without one.",
        )
    return difference is not None


def _hold_against_name(base: Model, name: str, adapter_url: str, context: Context) -> None:
    if os.path.realpath(name) == os.path.realpath(base.url):
        return
    difference = _first_difference(base, _weights_at(name, base, context))
    if difference and not base.adapters:  # an earlier adapter explains a difference
        raise SourceError(
            f"{adapter_url} was trained on {name}, and {base.url} is another model: {difference} "
            "differs.",
            f"Merge the adapter into {name}.",
        )
    words = re.split(r"/|--|@", f"{base.url}/{base.config.get('_name_or_path')}".lower())
    last = re.sub(r"/snapshots/\w+$", "", name.rstrip("/")).replace("--", "/").rpartition("/")[2]
    if (
        difference is None
        and not base.adapters
        and _QUANTIZED_COPY.sub("", last.lower()) not in words
    ):
        context.report.warn(
            f"{adapter_url} was trained on {name}, and nothing shows that {base.url} is that "
            "model.",
            "If it is another, such as the pretrained model of an instruct model, merge into the "
            "right one.",
        )


def _weights_at(path: str, base: Model, context: Context) -> Tensors:
    """The published tensors of the model that an adapter names, if that is on this machine."""
    if os.path.isabs(path) and os.path.isdir(path):
        with suppress(CkptError):  # it is only looked at, so it is no input of the job
            named = detection.open_source(path, Inputs(context.inputs.roots))
            return recognize(
                path, named.tensors, base.architecture, registry.namings()
            ).published.tensors
    return {}


def _first_difference(base: Model, others: Tensors) -> str | None:
    """A weight that differs, "" if the samples agree, and None if none can be compared."""
    own = base.published.tensors
    names = [
        name
        for name, node in others.items()
        if name in own and len(node.shape) > 1 and node.numel and _are_plain_alike(own[name], node)
    ]
    differing = (name for name in spread_over(names) if differ(name, own[name], others[name]))
    return next(differing, "") if names else None


def _are_plain_alike(a: Node, b: Node) -> bool:
    return a.shape == b.shape and is_plain(a) and is_plain(b)
