"""The staged export's manifest, to which the later stages add their results."""

from ckptcore.containers import manifest
from ckptcore.containers.layout import RawBytes
from ckptcore.engine.pool import WorkerPool
from ckptcore.engine.stream import stream
from ckptcore.storage import store, urls
from ckptcore.workspace.plan_store import Workspace
from ckptcore.workspace.run import Run


def write_manifest(workspace: Workspace, parts: list[bytes], pool: WorkerPool) -> None:
    """Write the manifest from the parts that `manifest.dump` or `manifest.dump_with` returns."""
    if run := Run.on(workspace.dest):
        run.parsed_manifest = None
    with pool.create(_url(workspace), sum(map(len, parts)), scratch=workspace.drafts) as sink:
        stream(map(RawBytes, parts), pool, sink)


def read_manifest(workspace: Workspace) -> manifest.Manifest:
    """Read the staged manifest. The caller must not change the result.

    A large manifest is slow to parse, so the run keeps it for as long as its file is unchanged.
    """
    run, entry = Run.on(workspace.dest), store(workspace.export).stat(_url(workspace))
    if run is None or entry is None:
        return manifest.require(workspace.export)
    if not run.parsed_manifest or run.parsed_manifest[0] != entry:
        run.parsed_manifest = entry, manifest.require(workspace.export)
    return run.parsed_manifest[1]


def _url(workspace: Workspace) -> str:
    return urls.join(workspace.export, manifest.NAME)
