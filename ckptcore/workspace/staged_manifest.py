"""Writes the staged export's manifest, to which the later stages add their results."""

from ckptcore.containers import manifest
from ckptcore.containers.layout import RawBytes
from ckptcore.engine.pool import WorkerPool
from ckptcore.engine.stream import stream
from ckptcore.storage import urls
from ckptcore.workspace.plan_store import Workspace


def write_manifest(workspace: Workspace, staged: manifest.Manifest, pool: WorkerPool) -> None:
    parts, url = manifest.dump(staged), urls.join(workspace.export, manifest.NAME)
    with pool.create(url, sum(map(len, parts)), scratch=workspace.drafts) as sink:
        stream(map(RawBytes, parts), pool, sink)
