"""Where an export goes. No export lies inside another, though a final model holds its steps."""

from ckptcore.containers import manifest
from ckptcore.errors import OptionError
from ckptcore.formats import detection, registry
from ckptcore.storage import store, urls
from ckptflow.intake.discovery import find_exports
from ckptflow.intake.listings import Listings
from ckptflow.intake.runs import folders_between
from ckptflow.intake.site import Site


def choose_dest(site: Site, source: str, name: str | None, default: str | None = None) -> str:
    """Choose the folder of an export: `name`, or else `default`, or else the source's own path."""
    listings = Listings()
    run = _run_of_final_model(source, listings)
    default = site.name_of(run or source) if default is None else default
    is_chosen = name is not None and (not default or name.rstrip("/") != default)
    name = name.rstrip("/") if name is not None and is_chosen else default
    if is_chosen or name:
        _check_name(name)
    dest = urls.join(site.exports, name).rstrip("/")
    if not is_chosen:
        dest = _move_out_of_exports(site, dest)
        if (entry := store(dest).stat(dest)) and not entry.is_folder:  # such as the file `latest`
            dest += "-model"
    is_final_model = run and not is_chosen
    if not _is_export(dest) and (is_final_model or (name and find_exports(dest, listings))):
        dest = _final_dest(site, source, run or source, dest, listings)
    if dest == site.exports:
        _check_name(name)
    if urls.real(dest) != dest:
        raise OptionError(f"{dest} leads through a symlink, so it is not written.")
    if outer := _outer_export(site, dest):
        raise OptionError(f"{name!r} would lie inside the export {outer}.", "Give another `name`.")
    return dest


def has_own_name(site: Site, dest: str, source: str, listings: Listings) -> bool:
    """Whether an export lies at its source's path."""
    name = dest.removeprefix(site.exports).strip("/")
    if name in (site.name_of(source), site.name_of(detection.outer_folder(source))):
        return True
    run = _run_of_final_model(source, listings) if urls.name(dest) == "final" else None
    return run is not None and name == f"{site.name_of(run)}/final".lstrip("/")


def sources_of(export: manifest.Manifest) -> set[str]:
    """Return the job's source, and the folder of its files unless that may hold others too."""
    kind = registry.sources().get(export["source"]["format"])
    is_whole = kind and not kind.is_loose
    return {export["job"]["source"], *([export["source"]["url"]] if is_whole else [])}


def _check_name(name: str) -> None:
    if not urls.stays_inside(name) or any(part.startswith(".") for part in name.split("/")):
        raise OptionError(
            f"{name!r} cannot name an export.",
            "Give `name` as a relative path, of which no part is empty or begins with a dot.",
        )


def _is_export(folder: str) -> bool:
    return store(folder).stat(urls.join(folder, manifest.NAME)) is not None


def _outer_export(site: Site, dest: str) -> str | None:
    return next(filter(_is_export, folders_between(site.exports, dest)[:-1]), None)


def _move_out_of_exports(site: Site, dest: str) -> str:
    """If a run was exported itself before it had steps, put its steps in `RUN-checkpoints`."""
    while outer := _outer_export(site, dest):
        dest = f"{outer}-checkpoints{dest.removeprefix(outer)}"
    return dest


def _run_of_final_model(source: str, listings: Listings) -> str | None:
    """Return the run's folder, if `source` is the run's final model."""
    if listings.final_model(source):
        return source
    entry, folder = store(source).stat(source), urls.parent(source)
    is_file = entry and not entry.is_folder
    return folder if is_file and listings.final_model(folder) == source else None


def _final_dest(site: Site, source: str, run: str, folder: str, listings: Listings) -> str:
    """Return `folder/final`, or `folder/final-model` if a checkpoint of the run has that name."""
    dest = urls.join(folder, "final")
    if found := site.export_at(dest):
        is_free = (listings.final_model(source) or source) in sources_of(found)
    else:
        is_free = "final" not in listings.steps_in(run)
    return dest if is_free else f"{dest}-model"
