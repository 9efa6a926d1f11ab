"""What a checkpoint's manifest says about it, if ckptflow wrote that checkpoint."""

from contextlib import suppress
from typing import NamedTuple

from ckptcore.containers import manifest
from ckptcore.errors import VerificationError
from ckptcore.storage import urls
from ckptcore.storage.folder import Folder


class Provenance(NamedTuple):
    """What ckptflow did to a model. Both fields are empty for a checkpoint of another writer.

    Attributes:
        naming: The names that ckptflow gave the model.
        adapters: The adapters that are merged into the model, by digest. A manifest that has no
            digests gives their URLs.
    """

    naming: str | None = None
    adapters: tuple[str, ...] = ()


def provenance_of(folder: Folder) -> Provenance:
    if manifest.NAME not in folder.names or not folder.inputs.allows(
        urls.join(folder.url, manifest.NAME)
    ):
        return Provenance()
    with suppress(VerificationError):  # the weights may be whole although the manifest is not
        found = manifest.require(folder.url)
        job, model = found["job"], found.get("model")
        if model and "adapters" in model:
            return Provenance(model["names"], tuple(map(str, model["adapters"])))
        merged = (job.get("lora"), job.get("base") and job["source"])
        return Provenance(model["names"] if model else None, tuple(str(u) for u in merged if u))
    return Provenance()
