"""Holds a base against the revision of the Hub's model that an adapter was trained on."""

import os

from ckptcore.errors import SourceError
from ckptcore.formats.hf.index import is_loader_file
from ckptcore.formats.peft.settings import LoraSettings
from ckptcore.report import Report
from ckptcore.storage import hub_urls, pin, store


def _pinned_base(settings: LoraSettings) -> hub_urls.HubPath | None:
    """None unless the adapter names a model of the Hub, at another revision than `main`."""
    name, revision = settings.base_model_name_or_path, settings.revision
    if not name or os.path.isdir(name) or not revision or revision == "main":
        return None
    place = hub_urls.parse_id(name)
    return place._replace(revision=revision) if place else None


def refuse_other_revision(base: str, settings: LoraSettings, adapter: str, report: Report) -> None:
    if not (named := _pinned_base(settings)):
        return
    given, url = hub_urls.parse(base), named.at(named.revision)
    trained_on = f"{adapter} was trained on the revision {named.revision} of {named.repo}"
    if given and given.repo.lower() == named.repo.lower():
        if _weight_hashes(base) != _weight_hashes(
            named._replace(path=given.path).at(named.revision)
        ):
            raise SourceError(f"{trained_on}, and {base} has other weights.", f"Merge into {url}.")
    elif named.revision not in base:  # a path into the Hub's cache has its commit
        report.warn(
            f"{trained_on}, and nothing shows that {base} is that revision.",
            f"If it is another, merge into {url}.",
        )


def _weight_hashes(folder: str) -> dict[str, str]:
    entries = store(folder).entries(pin(folder))
    return {name: entry.stamp for name, entry in entries.items() if is_loader_file(name)}
