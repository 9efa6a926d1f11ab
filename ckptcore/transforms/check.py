"""Step 9: is what will be written the model of its config, and does it load?"""

from dataclasses import replace
from typing import NamedTuple

from ckptcore.errors import OptionError, SourceError, some
from ckptcore.formats import registry
from ckptcore.formats.assets import left_behind, refuse_stale_layers
from ckptcore.formats.export import Export
from ckptcore.formats.tokenizer import check_tokenizer
from ckptcore.job.options import Options
from ckptcore.models import diffusers
from ckptcore.models.check.by_family import compare_with_family
from ckptcore.models.check.judge import judge
from ckptcore.models.check.request import CheckRequest, CheckResult, Shapes
from ckptcore.models.config.validity import check_values
from ckptcore.models.model import Model
from ckptcore.models.names.wrappers import Prefix
from ckptcore.quantization import detect
from ckptcore.quantization.check import check_quantization, measure, plain_shapes
from ckptcore.report import Message, Report
from ckptcore.tensors.node import Tensors
from ckptcore.tensors.stored import files_of
from ckptcore.transforms.load import Input
from ckptcore.transforms.names import is_only_resharded, live_names_differ


class Check(NamedTuple):
    """The result, or else a request that the check stage puts to the model's own library."""

    result: CheckResult = CheckResult()
    request: CheckRequest | None = None


def check(export: Export, model: Model, source: Input, options: Options) -> Check:
    if not export.tensors:
        error = OptionError if options.include or options.exclude else SourceError
        raise error(f"No tensor of {export.url} is left to export.")
    if export.refusals:
        raise next(iter(export.refusals.values()))
    _check_side_files(export, source, options)
    outcome = _check_model(export, model, source, options)
    export.report.extend(Report(warnings=outcome.result.warnings))
    is_unchecked = outcome.result.checked == "nothing" and outcome.request is None
    if source.checkpoint.shapes_inferred and is_unchecked:
        export.report.warn(
            "This format records neither shapes nor a rank count, and no known config confirms "
            "them.",
            "Check that the last rank's files are there.",
        )
    return outcome


def _check_side_files(export: Export, source: Input, options: Options) -> None:
    refuse_stale_layers(export, is_merged=bool(options.average or options.diff))
    folders = [f for f in source.folders if f in source.own_folders or f.url == options.assets]
    if not source.checkpoint.file and (left := left_behind(folders, export, source.checkpoint)):
        export.report.note(f"Left behind: {some(left)}")


def _check_model(export: Export, model: Model, source: Input, options: Options) -> Check:
    is_whole_state, is_pretrained = source.selection.state is not None, options.target.is_pretrained
    keeps_names = export.prefix or not model.stored or (model.naming and export.naming == "stored")
    if is_whole_state and keeps_names and is_pretrained and export.config:
        cause = "--select all keeps the trainer's names, so from_pretrained does not load it."
        return Check(CheckResult(loads=False, warnings=[Message(cause)]))
    is_resharded = is_whole_state and export.naming == "stored" and not is_pretrained
    if export.adapter_config is not None or (
        is_resharded and not source.checkpoint.shapes_inferred
    ):
        return Check()
    is_lenient = is_resharded or _copies_anything(export, model, options)
    try:
        _check_config(export, model)
    except SourceError as error:
        if not is_lenient:
            raise
        if is_pretrained:
            return Check(CheckResult(loads=False, warnings=[Message(error.cause, error.remedy)]))
    if not (
        model.architecture.name or model.architecture.family or diffusers.class_of(model.config)
    ):
        return Check(_without_class(model, options))
    return _check_shapes(export, model, source, options, is_lenient)


def _copies_anything(export: Export, model: Model, options: Options) -> bool:
    """Whether the job asks for the tensors whatever they are, so that a mismatch only warns."""
    is_cut_anew = is_only_resharded(model, export.naming, options)
    is_any_state = options.select == "all" and not options.target.lays_out_optimizer
    return (is_any_state and not export.optimizer) or (
        is_cut_anew and not model.settings.extracts_model
    )


def _check_config(export: Export, model: Model) -> None:
    if model.config:
        check_quantization(model.config, export.side_files, model.stored, model.url)
    if model.architecture.name or model.architecture.family:
        check_values(model.architecture)
        check_tokenizer(export.side_files, model)


def _without_class(model: Model, options: Options) -> CheckResult:
    if model.config:
        cause = "config.json names no class that is known, so names and shapes are unchecked."
        return CheckResult(warnings=[Message(cause)])
    if not options.target.is_pretrained:
        return CheckResult()
    warning = Message(
        "No config.json was found beside the checkpoint, so the export is no model that "
        "from_pretrained can load, and its shapes are unchecked.",
        "Pass --assets with a folder that has the model's config.json.",
    )
    return CheckResult(loads=False, warnings=[warning])


def _check_shapes(
    export: Export, model: Model, source: Input, options: Options, is_lenient: bool
) -> Check:
    architecture, written = model.architecture, _as_its_loader_sees(export, model)
    # A family's file has the experts apart, and stacked quantized experts cannot be taken apart.
    by_family = architecture.shapes is not None and not detect.among(
        model.published.failed, model.stored
    )
    before = _weight_shapes(model, by_family)
    after = _weight_shapes(written, by_family) if by_family else _shapes(written.stored, model)
    is_filtered = options.include or options.exclude
    unscaled = detect.parted_from_scales(model.stored, written.stored) if is_filtered else []
    unscaled += measure(written.stored, model.config).misfits if is_lenient else []
    request = CheckRequest(
        url=model.url,
        config=dict(architecture.config),
        class_name=diffusers.class_of(model.config)
        or architecture.name
        or str(architecture.model_type),
        whole=before,
        written=None if after == before else after,
        is_lenient=is_lenient,
        shapes_inferred=source.checkpoint.shapes_inferred,
        is_custom=architecture.is_custom and not architecture.family,
        is_part=bool(options.include),
        is_renamed=bool(options.rename),
        loader_fits=_loader_fits(written, export.naming, options),
        needs_all=export.naming == "live",
        unscaled=unscaled,
    )
    if not by_family:
        return Check(request=request)
    whole, left = (compare_with_family(architecture, each) for each in (before, after))
    if written.naming:  # the way back from a trainer's names takes added tokens for padding
        left.misshapen.update({n: pair for n, pair in whole.misshapen.items() if n in after.shapes})
    nodes, first = model.published.tensors, list(whole.misshapen)[:1]
    files = {name: some(files_of(nodes[name]), 3) for name in first if name in nodes}
    return Check(judge(request, "family", whole, left, files))


def _as_its_loader_sees(export: Export, model: Model) -> Model:
    """`from_pretrained` adds or drops the body's prefix, but no wrapper's prefix."""
    architecture, written = model.architecture, export.model_tensors
    if naming := registry.namings().get(export.naming):
        return replace(model, stored=written, naming=naming, prefix=Prefix())
    prefix, base = architecture.prefix_in(written), f"{architecture.facts.base}."
    is_the_bodys = (prefix.strip, prefix.add) in (("", base), (base, ""))
    return replace(model, stored=written, naming=None, prefix=prefix if is_the_bodys else Prefix())


def _weight_shapes(model: Model, by_family: bool) -> Shapes:
    tensors = (model.published if by_family else model.as_saved).tensors
    return _shapes({n: node for n, node in tensors.items() if not model.is_trainers_own(n)}, model)


def _shapes(tensors: Tensors, model: Model) -> Shapes:
    shapes, packed = plain_shapes(tensors, model.config)
    integers = {name for name, node in tensors.items() if not node.dtype.floating}
    untrained = sorted(integers.intersection(shapes).difference(detect.quantized(tensors)))
    return Shapes.model_construct(shapes=shapes, packed=packed, untrained=untrained)


def _loader_fits(written: Model, naming: str, options: Options) -> bool | None:
    """Whether the target's usual loaders take these names, given that they are the model's."""
    if diffusers.class_of(written.config) and diffusers.has_old_names(written.stored):
        size = sum(node.nbytes for node in written.stored.values())
        is_one_file = size <= options.max_shard_size and not options.file_map
        return options.target.is_pretrained and is_one_file
    if options.target.is_pretrained:
        # `from_pretrained` would rearrange these once more.
        twice = set(written.as_saved.rearranged) & written.as_saved.tensors.keys()
        return written.naming is None and not twice
    if options.target.has_own_names:
        return naming == options.target.names
    return None if live_names_differ(written) else True
