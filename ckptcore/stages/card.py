"""Adds the model card to a staged export, and makes its manifest fit for strangers."""

import json

from xxhash import xxh3_64_hexdigest

from ckptcore.containers import manifest
from ckptcore.containers.layout import RawBytes, Role
from ckptcore.containers.manifest import CARD, Manifest
from ckptcore.engine.pool import WorkerPool
from ckptcore.engine.stream import stream
from ckptcore.publishing.card import render_card
from ckptcore.publishing.privacy import public_manifest
from ckptcore.storage import hub_urls, read_bytes, urls
from ckptcore.workspace.destination import users_card
from ckptcore.workspace.plan_store import Plan, PlannedFile, Workspace
from ckptcore.workspace.staged_manifest import write_manifest


def add_card(
    workspace: Workspace, plan: Plan, staged: Manifest, pool: WorkerPool
) -> tuple[Plan, Manifest]:
    """A card that the user has written or edited stays as it is."""
    public, card = public_manifest(staged), users_card(workspace.dest)
    if card is None:
        config = json.loads(read_bytes(urls.join(workspace.export, "config.json")) or b"{}")
        card = render_card(plan.pinned_job, public, config)
        public["card"] = xxh3_64_hexdigest(card)
    elif hub_urls.parse(workspace.dest):  # the commit leaves it alone
        write_manifest(workspace, manifest.dump(public), pool)
        return plan, public
    with pool.create(urls.join(workspace.export, CARD), len(card), workspace.drafts) as sink:
        public["files"] = public["files"] | {CARD: stream([RawBytes(card)], pool, sink).record}
    write_manifest(workspace, manifest.dump(public), pool)
    files = [*plan.summary.files, PlannedFile(name=CARD, size=len(card), role=Role.SIDE, tensors=0)]
    summary = plan.summary.model_copy(update={"files": files})
    return plan.model_copy(update={"summary": summary}), manifest.require(workspace.export)
