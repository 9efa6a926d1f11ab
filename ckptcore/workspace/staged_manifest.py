"""The staged export's manifest, to which the later stages add their results."""

from ckptcore.containers import manifest
from ckptcore.containers.layout import RawBytes
from ckptcore.engine.pool import WorkerPool
from ckptcore.engine.stream import stream
from ckptcore.storage import store, urls
from ckptcore.workspace.plan_store import Workspace
from ckptcore.workspace.run import Run


def write_manifest(workspace: Workspace, parts: list[bytes], pool: WorkerPool) -> None:
    """`parts` come from `manifest.dump`."""
    with pool.create(_url(workspace), sum(map(len, parts)), scratch=workspace.drafts) as sink:
        stream(map(RawBytes, parts), pool, sink)


def read_manifest(workspace: Workspace) -> manifest.Manifest:
    """A large manifest is slow to parse, so the run keeps it for as long as its file is unchanged.

    The caller must not change the result.
    """
    run, entry = Run.on(workspace.dest), store(workspace.export).stat(_url(workspace))
    if run is None or entry is None:
        return manifest.require(workspace.export)
    if entry not in run.manifests:
        run.manifests = {entry: manifest.require(workspace.export)}
    return run.manifests[entry]


def _url(workspace: Workspace) -> str:
    return urls.join(workspace.export, manifest.NAME)
