"""Finds a tensor of the export by any of its names: stored, published, live or tied."""

from collections.abc import Sequence
from dataclasses import replace

from ckptcore.errors import CkptError, OptionError, some
from ckptcore.formats import registry
from ckptcore.formats.export import Export
from ckptcore.job.sharding import matches
from ckptcore.models.model import Model
from ckptcore.models.names.wrappers import Prefix

Aliases = dict[str, set[str]]


def aliases_of(export: Export, model: Model) -> Aliases:
    """For each of the model's tensors in `export`, all the names that a user may know it by."""
    try:
        spellings = _spellings(model)
        made_of = _as_exported(export, model).published.origins()
    except CkptError:  # a trainer's names that no family translates have no other spelling
        return {name: {own} for name, own in export.model_names.items()}
    by_own_name: Aliases = {}
    for published, own_names in made_of.items():
        for own in own_names:
            by_own_name.setdefault(own, {own}).update(spellings.get(published, [published]))
    return {name: by_own_name.get(own, {own}) for name, own in export.model_names.items()}


def _as_exported(export: Export, model: Model) -> Model:
    if export.naming == "stored":
        return model
    naming = registry.namings().get(export.naming)
    return replace(model, stored=export.model_tensors, naming=naming, prefix=Prefix())


def _spellings(model: Model) -> Aliases:
    """For each published name, every other name of that tensor."""
    architecture, stored = model.architecture, model.published.origins()
    found = {name: {name, *stored.get(name, ())} for name in model.with_tied_copies}
    for live, published in (
        architecture.pretrained.to_live(model.with_tied_copies).origins().items()
    ):
        for name in published:
            found[name].add(live)
    for copy, kept in architecture.ties.copies.items():
        if copy in found and kept in found:
            found[kept] |= found[copy]
            found[copy] = found[kept]
    return found


def kept_by(globs: Sequence[str], export: Export, aliases: Aliases) -> set[str]:
    """The tensors that `--keep-dtype` names."""
    kept: set[str] = set()
    for glob in globs:
        found = {
            name
            for name in export.tensors
            if any(matches(alias, glob) for alias in (name, *aliases.get(name, ())))
        }
        if not found:
            like = some(export.tensors, 3)
            raise OptionError(f"--keep-dtype {glob} matches nothing. Names are like {like}.")
        kept |= found
    return kept
