"""Step 3: settle the export's config and side files, and apply `--set`."""

from dataclasses import replace
from typing import Any

from ckptcore.checkpoint.config import Config, lookup
from ckptcore.checkpoint.settings import Statement
from ckptcore.errors import OptionError, some
from ckptcore.formats import assets
from ckptcore.models.architecture import HEAD, body_for, classifier_for, identify, is_task_head
from ckptcore.models.config import restate
from ckptcore.models.config.overrides import apply_overrides, set_keys
from ckptcore.models.evidence import settle
from ckptcore.models.model import Model
from ckptcore.quantization import detect
from ckptcore.report import Report
from ckptcore.transforms.context import Context
from ckptcore.transforms.load import Input
from ckptcore.transforms.named_code import add_model_code, add_side_code
from ckptcore.transforms.names import export_naming
from ckptcore.transforms.token_ids import align_token_ids
from ckptcore.transforms.value_head import add_value_head

_TIE_KEY = "tie_word_embeddings"
_OUTPUT = "classification_head.out_proj"  # of an encoder-decoder's classifier


def configure(model: Model, source: Input, context: Context) -> Model:
    options, report = context.options, context.report
    preferred = context.assets[0].url if options.prefer_assets else None
    side_files = assets.find_side_files(
        source.folders, source.checkpoint, source.found_config, preferred, report
    )
    model = replace(model, side_files={**side_files, **model.side_files})
    if model.adapter_config is not None:
        return add_side_code(model, source, context)
    model = add_model_code(add_value_head(model, source, context), source, context)
    fixed = set_keys(options.set)
    is_resharded = source.selection.state and export_naming(model, source, options) == "stored"
    if model.config and not is_resharded:
        model = model.with_config(apply_overrides(model.config, options.set))
        _refuse_open_untying(
            source.found_config.config if source.found_config else {}, model.config
        )
        _hold_against_trainer(model, source, fixed, context)
        model = match_config_to_weights(model, fixed, report)
    elif options.dequantizes:
        model = _drop_quantization(model, fixed, report)
    model = add_side_code(align_token_ids(model, source, context), source, context)
    if options.set:
        report.note(f"Config: set {some(options.set)}")
    return model.with_config(apply_overrides(model.config, options.set))


def _hold_against_trainer(model: Model, source: Input, fixed: set[str], context: Context) -> None:
    """Hold the config against the settings that the trainer of these names never varies."""
    family, naming = model.architecture.family, model.naming
    variant = family.text.namings.get(naming.name) if family and naming else None
    if not (family and naming and variant and variant.always) or context.options.naming == "stored":
        return
    if source.provenance.naming == naming.name:
        return  # ckptflow gave the model these names, and the trainer has not run it
    origin = f"{naming.title} own code"
    always = variant.always_for(model.architecture.sizes)
    statements = [Statement(family.text_key(key), value, origin) for key, value in always.items()]
    settle(model.config, statements, fixed, context.report)


def match_config_to_weights(model: Model, fixed: set[str], report: Report) -> Model:
    """Edit the config where the weights leave no doubt. `fixed` are the keys that `--set` gives."""
    model = _drop_quantization(model, fixed, report)
    edits = {
        _name_model_type: ("model_type",),
        _untie_head: (_TIE_KEY,),
        _name_class: ("architectures",),
        _count_labels: ("num_labels", "id2label"),
        _add_engine_keys: (),
        _count_extra_layers: model.architecture.extra_layer_keys,
    }
    for edit, keys in edits.items():
        if not fixed.intersection(keys) and (edited := edit(model)):
            config, note = edited
            report.note(f"Config: {note}")
            model = model.with_config(config)
    return model


Edit = tuple[dict[str, Any], str] | None  # the new config, and a note that says why


def _drop_quantization(model: Model, fixed: set[str], report: Report) -> Model:
    stated = detect.with_settings_file(model.config, model.side_files)
    if detect.KEY in fixed or not detect.is_left_over(stated, model.stored):
        return model
    report.note(f"Config: {detect.KEY} is left out, since these weights are not quantized")
    side_files = {name: file for name, file in model.side_files.items() if name not in detect.FILES}
    return replace(model, side_files=side_files).with_config(
        restate.without_quantization(model.config)
    )


def _name_model_type(model: Model) -> Edit:
    """The auto classes need `model_type`."""
    config, name = model.config, model.architecture.model_type
    if "model_type" in config or "auto_map" in config or not name:
        return None
    return {**config, "model_type": name}, f"model_type is {name}"


def _untie_head(model: Model) -> Edit:
    """transformers 5 calls every T5 tied, and transformers 4 would then drop a trained head."""
    if not _keys_beside_ties(model.config):
        return None
    if HEAD not in model.architecture.ties.untied_copies(model.published.tensors):
        return None
    return {**model.config, _TIE_KEY: False}, f"{_TIE_KEY} is false, since the head is stored apart"


def _keys_beside_ties(config: Config) -> set[str]:
    """Keys whose default follows from whether the head is tied."""
    return {key for tie in identify(config).facts.ties for key in tie.may_differ if "." not in key}


def _refuse_open_untying(before: Config, after: Config) -> None:
    """A T5 scales its decoder's output exactly if it is tied, unless its config says otherwise."""
    is_untied = before and before.get(_TIE_KEY) is not False and after.get(_TIE_KEY) is False
    if is_untied and (unsaid := sorted(_keys_beside_ties(after) - after.keys())):
        raise OptionError(
            f"Untying this model's head also turns off {unsaid[0]}.",
            f"If the model was trained under this config, pass --set {unsaid[0]}=true, which only "
            f"transformers 5 reads. If it was trained untied, pass --set {unsaid[0]}=false.",
        )


def _name_class(model: Model) -> Edit:
    architecture = model.architecture
    has_head = model.naming and any(map(is_task_head, model.stored))
    names = model.published.tensors if has_head else model.stored
    name = classifier_for(architecture, names) or body_for(architecture, names)
    if name is None:
        return None
    return {
        **model.config,
        "architectures": [name],
    }, f"architectures is {name}, as the weights show"


def _count_labels(model: Model) -> Edit:
    facts, stated = model.architecture.facts, restate.label_count(model.config)
    name = f"{_OUTPUT}.weight" if _OUTPUT in facts.roots else facts.labels
    head = model.published.tensors.get(name) if name else None
    if head is None or not (head.shape and head.numel) or head.shape[0] == stated:
        return None
    note = f"{head.shape[0]} label(s), as the head has, in place of {stated}"
    return restate.with_labels(model.config, head.shape[0]), note


def _add_engine_keys(model: Model) -> Edit:
    """transformers does not write these keys, and engines compute another model without them."""
    wanted = model.architecture.family.engine_keys if model.architecture.family else {}
    if not (missing := {key: value for key, value in wanted.items() if key not in model.config}):
        return None
    return {**model.config, **missing}, f"added {some(missing)}, which serving engines read"


def _count_extra_layers(model: Model) -> Edit:
    """An engine that drafts refuses a config that declares layers which are not there."""
    architecture = model.architecture
    if not architecture.is_known or (architecture.is_custom and not architecture.family):
        return None
    keys, count = architecture.extra_layer_keys, _extra_layers_in(model)
    if count and not keys and architecture.family and architecture.family.extra_layers:
        keys = list(architecture.family.sizes[architecture.family.extra_layers].key[:1])
    if all(lookup(model.config, key) == count for key in keys) or (
        count and not architecture.family
    ):
        return None
    config = dict(model.config)
    for key in keys:
        config = restate.with_value(config, key, count)
    return config, f"{keys[0]} is {count}, as the weights show"


def _extra_layers_in(model: Model) -> int:
    """Each layer for multi-token prediction has one `eh_proj`, or lies under `mtp`."""
    projections = sum(name.endswith(".eh_proj.weight") for name in model.stored)
    return projections or int(any(map(model.architecture.is_extra_layer, model.stored)))
