"""A checkpoint's job: the site's defaults, then its run's files, then its event's options.

All but the defaults come from people who are not the operator, so they stay between the two roots.
"""

import re
from fnmatch import fnmatchcase
from functools import partial
from typing import Any, NamedTuple

from ckptcore.containers.documents import read_typed
from ckptcore.errors import OptionError
from ckptcore.formats.steps import PICKING
from ckptcore.job.options import Job, Options
from ckptcore.job.paths import MAY_BE_HUB
from ckptcore.storage import store, urls
from ckptcore.storage.base import Entry
from ckptcore.storage.folder import Inputs
from ckptflow.intake.export_paths import choose_dest
from ckptflow.intake.listings import Listings
from ckptflow.intake.records import digest
from ckptflow.intake.runs import folders_between, position
from ckptflow.intake.site import Payload, Site, is_relative

SITE_ONLY = (
    *("source", "dest", "overwrite", "within", "run_folder"),
    *("gate", "gate_timeout", "dask", "workers", "memory", "device", "register_as"),
)
# If the site runs every export, these options are part of its gate.
_OF_EVALUATION = ("text", "window", "max_loss", "max_kl")
_HUB_ID = re.compile(r"(?:hf://)?(\w[\w.-]*/\w[\w.-]*)", re.ASCII)


class _Layer(NamedTuple):
    origin: str  # for messages
    folder: str  # where its relative paths begin
    options: dict[str, Any]


def make_job(site: Site, payload: Payload, default_name: str | None = None) -> Job:
    source = site.inside(payload.source)
    event = _layer("the event's options", site.sources, payload.options)
    fields = _job_fields(site, source, [event])
    if not any(fields[key] for key in PICKING) and (final := Listings().final_model(source)):
        fields |= {"source": final, "run_folder": site_fields(site, final)["run_folder"]}
    return Job.parse(fields | {"dest": choose_dest(site, source, payload.name, default_name)})


def inherited_fields(site: Site, source: str) -> dict[str, Any]:
    """Return the job that the site and the run's files give a source, without its `dest`."""
    return _job_fields(site, source, [])


def _job_fields(site: Site, source: str, nearest: list[_Layer]) -> dict[str, Any]:
    layers = [_run_layer(site, file) for file in _find_run_files(site, source, Listings())]
    options, from_hub = _merge(site, [*layers, *nearest])
    fields = options | site_fields(site, source) | {"source": source}
    return fields | {"within": [*fields["within"], *from_hub]}


def site_fields(site: Site, source: str) -> dict[str, Any]:
    """Return the fields that say how any job on `source` runs at this site."""
    run, step = position(source, site.sources)
    return site.defaults.model_dump(include=set(SITE_ONLY)) | {
        "within": _readable_roots(site),
        "run_folder": run if step or run != site.sources else None,
    }


def is_allowed_on_hub(site: Site, text: str) -> bool:
    found = _HUB_ID.fullmatch(text)
    return bool(found and any(fnmatchcase(found[1], glob) for glob in site.allow_hub))


def identify_options(site: Site, source: str, listings: Listings) -> str:
    """Return a hash that changes with the options that `source` inherits."""
    files = _find_run_files(site, source, listings)
    return digest([site.options_hash, [(file.url, file.size, file.stamp) for file in files]])


def _find_run_files(site: Site, source: str, listings: Listings) -> list[Entry]:
    """List each ckptflow.yaml from the source root down to the source."""
    folders = [site.sources, *folders_between(site.sources, source)]
    return [file for folder in folders for file in listings.run_files(folder)]


def _run_layer(site: Site, file: Entry) -> _Layer:
    options = read_typed(file.url, Inputs((site.sources,)))
    layer = _layer(file.url, urls.parent(file.url), options)
    if picking := [key for key in PICKING if key in layer.options]:
        raise OptionError(
            f"{file.url} holds for each checkpoint below it, so it cannot have {picking[0]}.",
            "Send that option in an event for the run's folder.",
        )
    return layer


def _layer(origin: str, folder: str, typed: dict[str, Any]) -> _Layer:
    given = [(Options.key(key), value) for key, value in typed.items() if value is not None]
    if forbidden := [key for key, value in given if key in SITE_ONLY and value]:
        raise OptionError(
            f"Wrong in {origin}: they may not set {', '.join(forbidden)}.",
            "Leave that to the operator's `serve --config`.",
        )
    options = {key: value for key, value in given if key not in SITE_ONLY}
    if twice := [key for key, value in given if options.get(key, value) != value]:
        raise OptionError(f"Wrong in {origin}: {twice[0]} is given twice, with different values")
    return _Layer(origin, folder, options)


def _merge(site: Site, layers: list[_Layer]) -> tuple[dict[str, Any], list[str]]:
    """Return the options with their paths fenced, and the Hub's models that they may read."""
    givers = {key: layer for layer in layers for key in layer.options}
    if site.defaults.runs_model and (fixed := [key for key in _OF_EVALUATION if key in givers]):
        raise OptionError(
            f"Wrong in {givers[fixed[0]].origin}: the site decides {fixed[0]} for all exports.",
            "Leave that to the operator.",
        )
    typed = {key: layer.options[key] for key, layer in givers.items()}
    origins = " or ".join(layer.origin for layer in layers if layer.options)
    options = Options.parse(site.defaults.absolute().model_dump() | typed, origins).model_dump()
    from_hub = []
    for key, layer in givers.items():
        if key in MAY_BE_HUB and (model := _on_hub(site, layer, options[key])):
            options[key] = model
            from_hub.append(model)
        else:
            alone = Options.model_construct(**{key: options[key]})
            options[key] = getattr(alone.with_paths(partial(_fence, site, layer)), key)
    return options, from_hub


def _fence(site: Site, layer: _Layer, path: str) -> str:
    """Resolve a path, which must stay in the root. It may be relative to its file, or the root."""
    beside = urls.join(layer.folder, path)
    is_beside = is_relative(path) and urls.contains(site.sources, beside) and _exists(beside)
    return site.inside(beside if is_beside else path)


def _on_hub(site: Site, layer: _Layer, text: str) -> str | None:
    found = _HUB_ID.fullmatch(text)
    if not found or (is_relative(text) and _exists(_fence(site, layer, text))):
        return None
    if is_allowed_on_hub(site, text):
        return f"hf://{found[1]}"
    if is_relative(text) and _exists(_fence(site, layer, urls.parent(text))):
        return None  # a folder that may still come
    raise OptionError(
        f"Wrong in {layer.origin}: {text} is outside the source root.",
        f"If it is a model of the Hub, the operator can allow it: `serve --allow-hub {found[1]}`.",
    )


def _exists(url: str) -> bool:
    return store(url).stat(urls.real(url)) is not None


def _readable_roots(site: Site) -> list[str]:
    """List the source root, and what the site's defaults name, wherever its symlinks lead."""
    named = site.defaults.absolute().paths
    outside = (url for url in named if urls.is_local(url) and not urls.contains(site.sources, url))
    inner = (entry.url for url in outside for entry in store(url).entries(url).values())
    return [site.sources, *named, *map(urls.real, inner)]
