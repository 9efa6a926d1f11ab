"""For trainers: announce a finished checkpoint. Needs only the standard library."""

from ckptflow.client.events import NotifyError, notify

__all__ = ["NotifyError", "notify"]
