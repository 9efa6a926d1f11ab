"""Step 2: merge the job's other inputs into the source's model.

The order is: the source's own adapter, the diffs, each `--lora`, the average, and then the parts
that only the base has. Each input may have another naming than the source.
"""

from dataclasses import replace

from ckptcore.errors import OptionError, SourceError, some
from ckptcore.formats.placeholders import check_placeholders
from ckptcore.job.options import Options
from ckptcore.job.paths import split_weight
from ckptcore.models.config.overrides import set_keys
from ckptcore.models.evidence import hold_against_config
from ckptcore.models.model import Model
from ckptcore.models.recognition import comparable
from ckptcore.tensors.node import Node
from ckptcore.transforms import sums
from ckptcore.transforms.base_parts import add_base_parts
from ckptcore.transforms.context import Context
from ckptcore.transforms.load import Input, load
from ckptcore.transforms.lora.apply import apply_lora, apply_own_adapter
from ckptcore.transforms.lora.native import refuse_gateless_experts
from ckptcore.transforms.names import export_naming


def merge(source: Input, context: Context) -> Model:
    options = context.options
    is_as_stored = _keeps_adapter_unmerged(source, options)
    model = source.model if is_as_stored else apply_own_adapter(source, context)
    if model.adapter_config is not None:
        _refuse_options_that_need_a_model(model, options)
        if source.model.settings.named_base:  # the adapter has a trainer's own names
            refuse_gateless_experts(model, source.model.architecture)
        return model
    if options.diff or options.lora or options.average:
        source.selection.require_model()
    if not (is_as_stored and source.selection.state):
        check_placeholders(source.checkpoint, model.stored, bool(model.config), context.report)
    for url in options.diff:
        model = _apply_diff(model, load(url, context, source), source, context)
    for url in options.lora:
        model = apply_lora(model, url, source, context)
    if options.average:
        model = _average(model, source, is_as_stored, context)
    return model if is_as_stored else add_base_parts(model, source, context)


def _keeps_adapter_unmerged(source: Input, options: Options) -> bool:
    """Whether the job asks for the checkpoint's tensors as they are, with its adapter unmerged."""
    if options.naming != "stored" or options.base or options.to == "peft":
        return False
    is_state = source.selection.state is not None
    return bool(options.names) or (
        is_state and export_naming(source.model, source, options) == "stored"
    )


def _refuse_options_that_need_a_model(adapter: Model, options: Options) -> None:
    edits = (options.diff, options.lora, options.average, options.set, options.split_experts)
    is_loaded = options.file_map or options.quantize or options.runs_model
    if any(edits) or is_loaded or options.to not in ("hf", "peft"):
        assert adapter.adapter_config is not None
        base = adapter.adapter_config.get("base_model_name_or_path") or "its base model"
        raise OptionError(
            f"{adapter.url} is an adapter alone, and these options need a whole model.",
            f"To merge it, pass --base with {base}.",
        )


def _pair(model: Model, other: Model) -> tuple[Model, Model]:
    """The two models, ready to be compared by their published names."""
    pair = comparable(model, other.with_architecture(model.architecture))
    if pair[0].published.failed.keys() != pair[1].published.failed.keys():
        unfit = next(each for each in pair if each.published.failed)
        name, reason = next(iter(unfit.published.failed.items()))
        raise SourceError(f"Tensor {name} in {unfit.url} cannot be merged: {reason}.")
    return pair


def _hold_against_own_config(other: Input, source: Input, context: Context) -> None:
    """Weights that were trained for another function cannot be summed with the source's."""
    if (found := other.found_config) and source.model.config:
        fixed = set_keys(context.options.set)
        hold_against_config(source.model.config, found.config, found.url, fixed, context.report)


def _apply_diff(model: Model, diff: Input, source: Input, context: Context) -> Model:
    _hold_against_own_config(diff, source, context)
    base, changes = _pair(model, diff.model)
    url, before, brought = diff.checkpoint.url, base.with_tied_copies, changes.published.tensors
    if not (shared := brought.keys() & before.keys()):
        raise SourceError(
            f"{url} shares no name with its base, so it would change no weight: it has "
            f"{some(brought, 2)}, and the base has {some(before, 2)}."
        )
    sums.refuse_quantized(list(brought), brought, url)
    results = sums.apply_diff(before, changes.with_tied_copies, url, not diff.checkpoint.replaces)
    verb = "replaced" if diff.checkpoint.replaces else "added to"
    context.report.note(
        f"{url}: {verb} {len(shared)} tensors, and brought {len(brought) - len(shared)} new ones"
    )
    return _restore_naming(model, sums.with_results(base, results, brought))


def _average(model: Model, source: Input, is_as_stored: bool, context: Context) -> Model:
    weighted = [
        (weight, *_pair(model, _load_averaged(url, source, is_as_stored, context)))
        for url, weight in map(split_weight, context.options.average)
    ]
    base, others = weighted[0][1], [other for *_, other in weighted]
    everywhere = set(base.with_tied_copies).intersection(*(o.published.tensors for o in others))

    def weights(each: Model) -> dict[str, Node]:
        """Only some inputs may have the layers for drafting, and tables that are no weights."""
        return {
            name: node
            for name, node in each.with_tied_copies.items()
            if name in everywhere
            or not (each.is_no_weight(name) or each.architecture.is_extra_layer(name))
        }

    mean = sums.average(weights(base), [(o.url, weight, weights(o)) for weight, _, o in weighted])
    context.report.note(f"Averaged with {some(context.options.average)}")
    brought = {name for other in others for name in other.published.tensors}
    return _restore_naming(model, sums.with_results(base, base.with_tied_copies | mean, brought))


def _load_averaged(url: str, source: Input, is_as_stored: bool, context: Context) -> Model:
    wanted = context.options.selection
    is_extracted = wanted == "all" and source.selection.state is None
    other = load(url, context, source, "model" if is_extracted else wanted)
    other.selection.require_model()
    _hold_against_own_config(other, source, context)
    model = other.model if is_as_stored else apply_own_adapter(other, context)
    if model.adapter_config is not None:
        raise OptionError(f"{url} is an adapter alone.", "Pass --base to merge it first.")
    return model


def _restore_naming(model: Model, merged: Model) -> Model:
    """Give `merged` back the naming that `_pair` may have removed."""
    return replace(merged, naming=model.naming) if merged.naming is not model.naming else merged
