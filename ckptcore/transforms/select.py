"""Which entries are exported, and under which names."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace

from ckptcore.checkpoint.checkpoint import Checkpoint, OwnModel, flat_name
from ckptcore.checkpoint.find_model import model_names
from ckptcore.containers.pickle.records import Record
from ckptcore.containers.torch_objects import holds_tensors
from ckptcore.errors import OptionError, SourceError, some
from ckptcore.job.options import split_rename
from ckptcore.job.sharding import matches
from ckptcore.models.architecture import identify
from ckptcore.quantization import detect
from ckptcore.util.sizes import format_size


def select(checkpoint: Checkpoint, selection: str) -> Checkpoint:
    """The model, a prefix or all, with notes that say what was selected and what was left."""
    if selection == "all":
        warnings = [*checkpoint.warnings, *checkpoint.state_warnings]
        notes = [*checkpoint.notes, "Selected everything."]
        return replace(checkpoint, notes=notes, warnings=warnings)
    if checkpoint.own_model and selection == "model":
        return _own_model(checkpoint, checkpoint.own_model)
    prefix, names = own_names(checkpoint, selection)
    dicts = {checkpoint.path(name)[:-1] for name in names}
    for name, value in checkpoint.values.items():
        is_weight = name.endswith(("weight", "bias")) or (prefix and holds_tensors(value))
        if isinstance(value, Record) and is_weight and checkpoint.path(name)[:-1] in dicts:
            raise SourceError(
                f"{name} in {checkpoint.url} is a {value!r}, not a plain tensor (it may be sparse, "
                "quantized or sharded), so the model cannot be exported whole."
            )
    place = f"under {prefix}" if prefix else "at the top level"
    notes = [f"Selected {len(names)} tensors {place}", *_left(checkpoint, names)]
    return replace(
        checkpoint.renamed(names), paths={}, prefix=prefix, notes=[*checkpoint.notes, *notes]
    )


def _own_model(checkpoint: Checkpoint, own: OwnModel) -> Checkpoint:
    taken, tensors, args = own.select(checkpoint.tensors)
    if not tensors:
        raise SourceError(f"{checkpoint.url} holds no model weights.")
    notes = [*checkpoint.notes, f"Selected {len(taken)} tensors", *_left(checkpoint, taken)]
    model = replace(checkpoint, tensors=tensors, values={}, paths={}, notes=notes)
    return replace(model, naming=own.naming, args=args, own_model=None)


def own_names(checkpoint: Checkpoint, selection: str) -> tuple[str, dict[str, str]]:
    """As `model_names`, for a checkpoint that has its config."""
    unwrap = "model.model" not in identify(checkpoint.config).entry.roots
    return model_names(checkpoint, selection, unwrap)


def _left(checkpoint: Checkpoint, taken: Iterable[str]) -> list[str]:
    sizes: Counter[str] = Counter()
    for name in sorted(checkpoint.tensors.keys() - set(taken)):
        path = checkpoint.path(name)
        group = flat_name(path[: min(2, len(path) - 1)]) or name.partition(".")[0]
        sizes[group] += checkpoint.tensors[name].nbytes
    left = [f"{group} ({format_size(size)})" for group, size in sizes.items()]
    if checkpoint.values:
        left.append(f"{len(checkpoint.values)} non-tensor values")
    return [f"Left out: {some(left)}"] if left else []


def passes(name: str, include: Sequence[str], exclude: Sequence[str]) -> bool:
    is_included = not include or any(matches(name, glob) for glob in include)
    return is_included and not any(matches(name, glob) for glob in exclude)


def filter_names(
    checkpoint: Checkpoint, include: Sequence[str], exclude: Sequence[str]
) -> Checkpoint:
    if not include and not exclude:
        return checkpoint
    names = [*checkpoint.tensors, *checkpoint.values]
    for flag, globs in (("--include", include), ("--exclude", exclude)):
        for glob in globs:
            if not any(matches(name, glob) for name in names):
                raise OptionError(
                    f"{flag} {glob} matches nothing. Names are like {some(names, 3)}."
                )
    kept = {name: name for name in names if passes(name, include, exclude)}
    dropped = [name for name in names if name not in kept]
    notes = [f"Filtered out: {some(dropped, 3)}"] if dropped else []
    return replace(checkpoint.renamed(kept), notes=[*checkpoint.notes, *notes])


def rename(checkpoint: Checkpoint, rules: Sequence[str]) -> Checkpoint:
    names = {name: name for name in (*checkpoint.tensors, *checkpoint.values)}
    for rule in rules:
        pattern, new = split_rename(rule)
        if not any(pattern.search(name) for name in names.values()):
            like = some(names.values(), 3)
            raise OptionError(f"--rename {rule} matches nothing. Names are like {like}.")
        names = {old: pattern.sub(new, name) for old, name in names.items()}
    if nameless := [old for old, name in names.items() if not name]:
        raise OptionError(f"--rename leaves {some(nameless)} without a name.")
    if not rules:
        return checkpoint
    renamed = checkpoint.renamed(names)
    after = detect.quantized(renamed.tensors)
    for weight, parts in detect.quantized(checkpoint.tensors).items():
        beside = after.get(names[weight], ())
        if lost := [
            part
            for part in parts
            if names[part] not in beside
            or _are_siblings(part, weight) > _are_siblings(names[part], names[weight])
        ]:
            raise OptionError(
                f"--rename parts the quantized {weight} from {some(lost)}. Rename their module, "
                "or add --dequantize."
            )
    return renamed


def _are_siblings(first: str, second: str) -> bool:
    return first.rpartition(".")[0] == second.rpartition(".")[0]


def all_match(checkpoint: Checkpoint, globs: Sequence[str]) -> bool:
    names = [*checkpoint.tensors, *checkpoint.values]
    return all(any(matches(name, glob) for name in names) for glob in globs)


def can_rename(checkpoint: Checkpoint, rules: Sequence[str]) -> bool:
    """Whether the first rule finds a name; the others see what it makes of them."""
    names = [*checkpoint.tensors, *checkpoint.values]
    return all(any(map(split_rename(rule)[0].search, names)) for rule in rules[:1])
