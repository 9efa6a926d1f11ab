"""Holds a base against what an adapter's checkpoint says of the base that it was trained on."""

import os
import re
from contextlib import suppress

from xxhash import xxh3_64

from ckptcore.checkpoint.config import Config
from ckptcore.checkpoint.names import natural_key
from ckptcore.errors import CkptError, SourceError, redact, some
from ckptcore.formats import detection, registry
from ckptcore.formats.assets import find_config
from ckptcore.formats.hf.index import has_weights
from ckptcore.formats.peft.keys import Adapter
from ckptcore.models.architecture import is_embedding
from ckptcore.models.model import Model
from ckptcore.models.recognition import recognize
from ckptcore.storage.folder import Folder, Inputs
from ckptcore.tensors.compute import can_compute, cast
from ckptcore.tensors.dtypes import BF16
from ckptcore.tensors.node import Node, Tensors
from ckptcore.transforms.context import Context
from ckptcore.transforms.load import Input
from ckptcore.transforms.lora.own_weights import is_plain, own_model
from ckptcore.transforms.lora.read import TrainedAdapter
from ckptcore.transforms.lora.revision import refuse_other_revision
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
    refuse_other_revision(base.url, trained.settings, adapter.url, context.report)
    if name := trained.settings.base_model_name_or_path:
        _hold_against_name(base, name, adapter.url, context)


def _holds_frozen_weights(base: Model, adapter: Adapter) -> bool:
    """Whether the checkpoint's frozen weights could be compared. Raises if they differ."""
    own = own_model(base, adapter)
    frozen = set(map(id, (adapter.others[name] for name in adapter.wrapped)))
    tensors = {n: node for n, node in own.published.tensors.items() if id(node) in frozen}
    compared = _compare(base, tensors)
    if differing := [name for name, differs in compared.items() if differs]:
        raise SourceError(
            f"{adapter.url} was trained on another base than {base.url}: the frozen {differing[0]} "
            "differs.",
            "The checkpoint holds its own base, so export it without one.",
        )
    return bool(compared)


def _hold_against_name(base: Model, name: str, adapter_url: str, context: Context) -> None:
    if os.path.realpath(name) == os.path.realpath(base.url):
        return
    named = _model_at(name, context, base.config)
    compared = _compare(base, named.published.tensors if named else {})
    if differing := [weight for weight, differs in compared.items() if differs]:
        cause = f"{adapter_url} names {name} as its base, and {differing[0]} differs in {base.url}."
        remedy = (
            "Merge the adapter into the weights that it was trained on. If those were changed "
            "after they were loaded, correct base_model_name_or_path in adapter_config.json."
        )
        if len(differing) == len(compared) and not base.adapters:
            raise SourceError(f"{cause} It is another model.", remedy)
        if not base.adapters:  # an earlier adapter, merged by PEFT, would explain it
            context.report.warn(cause, remedy)
    words = re.split(r"/|--|@", f"{base.url}/{base.config.get('_name_or_path')}".lower())
    last = re.sub(r"/snapshots/\w+$", "", name.rstrip("/")).replace("--", "/").rpartition("/")[2]
    if not compared and not base.adapters and _QUANTIZED_COPY.sub("", last.lower()) not in words:
        context.report.warn(
            f"{adapter_url} was trained on {name}, and nothing shows that {base.url} is that "
            "model.",
            "If it is another, such as the pretrained model of an instruct model, merge into the "
            "right one.",
        )


def _model_at(url: str, context: Context, config: Config) -> Model | None:
    """The model in a local folder. It is only looked at, so it is no input of the job.

    `config` is for a trainer's checkpoint, whose names cannot be translated without a config.
    """
    if os.path.isdir(url):
        with suppress(CkptError):
            inputs = Inputs(context.inputs.roots)
            checkpoint = detection.open_source(url, inputs)
            if (settings := checkpoint.settings).extracts_model:
                tensors = settings.extract_model(checkpoint.tensors, config).tensors
                model = recognize(url, tensors, config, registry.namings(), settings.naming)
                return model if model.trainer else None
            found = find_config([Folder(checkpoint.url, inputs)])
            return recognize(
                url, checkpoint.tensors, found.config if found else {}, registry.namings()
            )
    return None


def find_base(loaded: Input, trained: TrainedAdapter, context: Context) -> Model | None:
    """The weights of `--assets`, or else those of the folder that the adapter names."""
    places = [folder.url for folder in context.assets if has_weights(folder)]
    places += filter(None, [trained.settings.base_model_name_or_path])
    found = (
        _model_at(url, context, loaded.model.config)
        for url in places
        if url != loaded.checkpoint.url
    )
    return next(filter(None, found), None)


def refuse_trained_base(base: Model, adapter: Adapter, saved: Tensors) -> None:
    """Refuse to export an adapter alone if weights that it does not save differ from the base's."""
    kept, theirs = set(map(id, saved.values())), base.with_tied_copies
    replaced = {id(adapter.others[name]) for name in adapter.copies if name in adapter.others}
    differing = [
        name
        for name, node in own_model(base, adapter).published.tensors.items()
        if id(node) not in kept | replaced and name in theirs and node.numel
        if _are_plain_alike(theirs[name], node) and differ(name, theirs[name], node)
    ]
    if differing:
        raise SourceError(
            f"{some(differing, 3)} in {adapter.url} differ from {base.url}. They were trained "
            "beside the adapter, or that is another base, so the adapter alone is not the model.",
            "Export the merged model, without --to peft.",
        )


def _compare(base: Model, others: Tensors) -> dict[str, bool]:
    """For a few of the matrices that both have, and for the embedding, whether they differ."""
    own = base.published.tensors
    names = [
        name
        for name, node in others.items()
        if name in own and len(node.shape) > 1 and node.numel and _are_plain_alike(own[name], node)
    ]
    chosen = (*spread_over(names), *filter(is_embedding, names))
    return {name: differ(name, own[name], others[name]) for name in chosen}


def _are_plain_alike(a: Node, b: Node) -> bool:
    return a.shape == b.shape and is_plain(a) and is_plain(b)
