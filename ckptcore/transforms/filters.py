"""Steps 5 and 7: `--include`, `--exclude` and `--rename`.

All three match the names that the export would have without them, which `--dry-run` lists.
"""

from collections.abc import Collection
from dataclasses import replace

from ckptcore.errors import OptionError, some
from ckptcore.formats.export import Export
from ckptcore.job.options import Options
from ckptcore.job.sharding import matches
from ckptcore.job.values import split_rename
from ckptcore.models.config.overrides import set_keys
from ckptcore.models.config.restate import with_value
from ckptcore.models.model import Model
from ckptcore.quantization import detect


def filter_names(export: Export, model: Model, options: Options) -> Export:
    include, exclude, names = options.include, options.exclude, export.names
    if not (include or exclude):
        return export
    for glob in include:
        _require_match("--include", glob, names, export)
    for glob in exclude:  # excluding what is left out anyway is no mistake
        _require_match("--exclude", glob, [*names, *export.left_out], export)

    def passes(name: str) -> bool:
        is_included = not include or any(matches(name, glob) for glob in include)
        return is_included and not any(matches(name, glob) for glob in exclude)

    kept = {name: name for name in names if passes(name)}
    if dropped := [name for name in names if name not in kept]:
        export.report.note(f"Filtered out: {some(dropped, 3)}")
    # A tie matters as long as the loader would make the copy out of the weight that is kept.
    ties = [tie for tie in export.ties if passes(export.prefix + tie.kept)]
    return _undeclare_extra_layers(replace(export.renamed(kept), ties=ties), model, options)


def _undeclare_extra_layers(export: Export, model: Model, options: Options) -> Export:
    """The config must not declare layers for multi-token prediction that a filter has dropped."""
    architecture, config = model.architecture, export.config
    is_extra = architecture.is_extra_layer
    if not any(map(is_extra, model.stored)) or any(map(is_extra, export.model_names.values())):
        return export
    for key in set(architecture.extra_layer_keys) - set_keys(options.set):
        config = with_value(config, key, 0)
    return replace(export, config=config)


def _require_match(flag: str, glob: str, names: Collection[str], export: Export) -> None:
    if any(matches(name, glob) for name in names):
        return
    for tie in export.ties:
        if matches(export.prefix + tie.copy, glob):
            raise OptionError(
                f"{flag} {glob} matches only {tie.copy}, which is tied to {tie.kept} and not "
                "stored.",
                f"Name {tie.kept} instead.",
            )
    raise _no_match(f"{flag} {glob}", export.names, export)


def _no_match(option: str, names: Collection[str], export: Export) -> OptionError:
    return OptionError(
        f"{option} matches nothing. The export's {export.naming} names are like {some(names, 3)}.",
        "Write it for those names, which --dry-run lists.",
    )


def rename(export: Export, options: Options) -> Export:
    if not options.rename:
        return export
    names = {name: name for name in export.names}
    for rule in options.rename:
        pattern, new = split_rename(rule)
        if not any(map(pattern.search, names.values())):
            raise _no_match(f"--rename {rule}", names.values(), export)
        names = {old: pattern.sub(new, name) for old, name in names.items()}
    if nameless := [old for old, name in names.items() if not name]:
        raise OptionError(f"--rename leaves {some(nameless)} without a name.")
    renamed = export.renamed(names)
    _refuse_parted_scales(export, renamed, names)
    return renamed


def _refuse_parted_scales(before: Export, after: Export, names: dict[str, str]) -> None:
    now = detect.quantized(after.tensors)
    for weight, parts in detect.quantized(before.tensors).items():
        lost = [
            part
            for part in parts
            if names[part] not in now.get(names[weight], ())
            or (_are_siblings(part, weight) and not _are_siblings(names[part], names[weight]))
        ]
        if lost:
            raise OptionError(
                f"--rename parts the quantized {weight} from {some(lost)}.",
                "Rename their module, or add --dequantize.",
            )


def _are_siblings(first: str, second: str) -> bool:
    return first.rpartition(".")[0] == second.rpartition(".")[0]
