"""Where an export goes. No export lies inside another, though a final model holds its steps."""

from ckptcore.containers import manifest
from ckptcore.errors import OptionError
from ckptcore.formats import detection, registry
from ckptcore.storage import store, urls
from ckptcore.storage.folder import Folder, Inputs
from ckptcore.workspace.destination import export_at
from ckptflow.intake.discovery import exports_under, final_model, steps_in
from ckptflow.intake.runs import folders_between
from ckptflow.intake.site import Site


def with_final_model(source: str) -> str:
    """The run's final model, if `source` is a run that has one."""
    return final_model(Folder(source, Inputs())) or source


def dest_for(site: Site, source: str, name: str | None, default: str | None = None) -> str:
    """Without a `name`, the export has the source's own path, or `default`, as far as it can."""
    run = _run_ended_by(source)
    default = site.name_of(run or source) if default is None else default
    is_chosen = name is not None and (not default or name.rstrip("/") != default)
    name = name.rstrip("/") if name is not None and is_chosen else default
    if is_chosen or name:
        _check(name)
    dest = urls.join(site.exports, name).rstrip("/")
    if not is_chosen:
        dest = _beside_exports(site, dest)
        if (entry := store(dest).stat(dest)) and not entry.is_folder:  # such as --keep's `latest`
            dest += "-model"
    if not _is_export(dest) and ((run and not is_chosen) or (name and exports_under(dest))):
        dest = _final(source, run or source, dest)
    if dest == site.exports:
        _check(name)
    if urls.real(dest) != dest:
        raise OptionError(f"{dest} leads through a symlink, so it is not written.")
    if outer := _outer_export(site, dest):
        raise OptionError(f"{name!r} would lie inside the export {outer}.", "Give another `name`.")
    return dest


def has_own_name(site: Site, dest: str, source: str) -> bool:
    """Whether the export lies at its source's path."""
    names = (site.name_of(url) for url in (source, detection.outer_folder(source)))
    finals = [f"{site.name_of(run)}/final".lstrip("/")] if (run := _run_ended_by(source)) else []
    return dest in (urls.join(site.exports, name) for name in (*names, *finals))


def _check(name: str) -> None:
    if not urls.stays_inside(name) or any(part.startswith(".") for part in name.split("/")):
        raise OptionError(
            f"{name!r} cannot name an export.",
            "Give `name` as a relative path, of which no part is empty or begins with a dot.",
        )


def _is_export(folder: str) -> bool:
    return store(folder).stat(urls.join(folder, manifest.NAME)) is not None


def _outer_export(site: Site, dest: str) -> str | None:
    return next(filter(_is_export, folders_between(site.exports, dest)[:-1]), None)


def _beside_exports(site: Site, dest: str) -> str:
    """For a run that was exported itself before it had steps."""
    while outer := _outer_export(site, dest):
        dest = f"{outer}-checkpoints{dest.removeprefix(outer)}"
    return dest


def _run_ended_by(source: str) -> str | None:
    """The run's folder, if `source` is its final model."""
    if final_model(Folder(source, Inputs())):
        return source
    entry, folder = store(source).stat(source), urls.parent(source)
    is_file = entry and not entry.is_folder
    return folder if is_file and final_model(Folder(folder, Inputs())) == source else None


def _final(source: str, run: str, folder: str) -> str:
    """`final`, unless a checkpoint of the run has that name."""
    dest, own = urls.join(folder, "final"), with_final_model(source)
    if found := export_at(dest):
        is_free = own in sources_of(found)
    else:
        is_free = "final" not in steps_in(Folder(run, Inputs()))
    return dest if is_free else f"{dest}-model"


def sources_of(export: manifest.Manifest) -> set[str]:
    """What its job was given, and where the files lay unless that folder may hold many."""
    kind = registry.sources().get(export["source"]["format"])
    is_whole = kind and not kind.is_loose
    return {export["job"]["source"], *([export["source"]["url"]] if is_whole else [])}
