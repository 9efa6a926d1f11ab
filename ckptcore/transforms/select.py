"""`--select`: finds the model in a checkpoint, and keeps or drops the training state around it."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from ckptcore.checkpoint.checkpoint import Checkpoint
from ckptcore.checkpoint.config import Config
from ckptcore.checkpoint.find_model import model_names
from ckptcore.checkpoint.nesting import flat_name
from ckptcore.checkpoint.settings import TrainerSettings
from ckptcore.checkpoint.state import State
from ckptcore.containers.pickle.records import Record
from ckptcore.containers.torch_objects import holds_tensors
from ckptcore.errors import CkptError, OptionError, SourceError, some
from ckptcore.models import diffusers
from ckptcore.models.architecture import identify
from ckptcore.report import Report
from ckptcore.tensors.node import Node
from ckptcore.util.sizes import format_size


@dataclass(frozen=True)
class Selection:
    """A model's tensors under the model's own names, and where they were found.

    Attributes:
        prefix: What stood before the model's names in the checkpoint.
        own_names: The model's own name for each stored name.
        state: The whole training state, under `--select all`.
        no_model: Why `state` has no single model. Resharding needs none, but merging does.
        notes: What was selected and left, held back until it is known whether the optimizer moves.
    """

    tensors: dict[str, Node]
    settings: TrainerSettings
    prefix: str = ""
    own_names: dict[str, str] = field(default_factory=dict)
    state: State | None = None
    no_model: CkptError | None = None
    notes: Report = field(default_factory=Report)

    def require_model(self) -> None:
        if self.no_model:
            raise self.no_model


def select(checkpoint: Checkpoint, wanted: str, config: Config, report: Report) -> Selection:
    """`wanted` is the value of `--select`. The notes say what was selected and what was left."""
    if wanted == "all":
        report.note("Selected everything.")
        report.extend(Report(warnings=checkpoint.state_warnings))
        return split_state(checkpoint, config)
    settings = checkpoint.settings
    if settings.extracts_model and wanted == "model":
        return _extract(checkpoint, config, report)
    selection = _unwrap_diffusers(_find(checkpoint, wanted, config), config, checkpoint.url)
    _refuse_opaque_weights(checkpoint, selection)
    place = f"under {selection.prefix}" if selection.prefix else "at the top level"
    report.note(f"Selected {len(selection.tensors)} tensors {place}")
    _note_left_out(checkpoint, selection.own_names, report)
    return selection


def split_state(checkpoint: Checkpoint, config: Config) -> Selection:
    """The model inside a whole training state. `state.join_state` puts it back."""
    try:
        found = _find(checkpoint, "model", config)
    except (OptionError, SourceError) as error:
        return Selection({}, TrainerSettings(), state=checkpoint, no_model=error)
    return Selection(found.tensors, found.settings, found.prefix, found.own_names, checkpoint)


def _find(checkpoint: Checkpoint, wanted: str, config: Config) -> Selection:
    unwrap = "model.model" not in identify(config).facts.roots
    prefix, names = model_names(checkpoint, wanted, unwrap)
    # Such settings describe the extracted model, and not the tensors as they are stored.
    settings = TrainerSettings() if checkpoint.settings.extracts_model else checkpoint.settings
    return Selection(checkpoint.renamed(names).tensors, settings, prefix, names)


def _unwrap_diffusers(selection: Selection, config: Config, url: str) -> Selection:
    """The config's model alone, if a training module holds it beside others, such as a VAE."""
    names = selection.tensors
    if any("lora" in name for name in names) and not any(".base_layer." in n for n in names):
        return selection  # an adapter's prefixes say which model each factor is for
    prefix, *rivals = diffusers.find_prefixes(names, config) or [""]
    if not prefix:
        return selection
    if rivals:
        raise OptionError(
            f"{url} holds more than one {diffusers.class_of(config)}.",
            f"Choose one with --select: {some(selection.prefix + p for p in (prefix, *rivals))}",
        )
    inside = {name: name.removeprefix(prefix) for name in names if name.startswith(prefix)}
    return replace(
        selection,
        tensors={new: names[name] for name, new in inside.items()},
        prefix=selection.prefix + prefix,
        own_names={stored: inside[n] for stored, n in selection.own_names.items() if n in inside},
    )


def _extract(checkpoint: Checkpoint, config: Config, report: Report) -> Selection:
    taken, tensors = checkpoint.settings.extract_model(checkpoint.tensors, config)
    if not tensors:
        raise SourceError(f"{checkpoint.url} holds no model weights.")
    report.note(f"Selected {len(taken)} tensors")
    _note_left_out(checkpoint, taken, report)
    return Selection(tensors, checkpoint.settings)


def _refuse_opaque_weights(checkpoint: Checkpoint, selection: Selection) -> None:
    dicts = {checkpoint.path(name)[:-1] for name in selection.own_names}
    for name, value in checkpoint.values.items():
        is_weight = name.endswith(("weight", "bias")) or (selection.prefix and holds_tensors(value))
        if isinstance(value, Record) and is_weight and checkpoint.path(name)[:-1] in dicts:
            raise SourceError(
                f"{name} in {checkpoint.url} is a {value!r}, not a plain tensor (it may be sparse, "
                "quantized or sharded), so the model cannot be exported whole."
            )


def _note_left_out(checkpoint: Checkpoint, taken: Iterable[str], report: Report) -> None:
    sizes: Counter[str] = Counter()
    for name in sorted(checkpoint.tensors.keys() - set(taken)):
        path = checkpoint.path(name)
        group = flat_name(path[: min(2, len(path) - 1)]) or name.partition(".")[0]
        sizes[group] += checkpoint.tensors[name].nbytes
    left = [f"{group} ({format_size(size)})" for group, size in sizes.items()]
    if checkpoint.values:
        left.append(f"{len(checkpoint.values)} non-tensor values")
    if left:
        report.note(f"Left out: {some(left)}")
