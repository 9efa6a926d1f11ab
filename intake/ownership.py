"""Which exports the service may remove or replace. Others may use `convert` in the same root."""

from ckptcore.containers import manifest
from ckptflow.intake.export_paths import has_own_name
from ckptflow.intake.site import Site


def note_as_ours(site: Site, dest: str) -> None:
    site.records("exports").put(dest, {"fingerprint": manifest.require(dest)["fingerprint"]})


def is_ours(site: Site, dest: str, export: manifest.Manifest) -> bool:
    """Whether the service has made it, or it lies where the service would put it."""
    is_noted = site.records("exports").get(dest).get("fingerprint") == export["fingerprint"]
    return is_noted or has_own_name(site, dest, export["job"]["source"])
