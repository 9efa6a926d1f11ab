"""For trainers: announce a finished checkpoint. Needs only the standard library."""

from ckptflow.client.api import NotifyError
from ckptflow.client.events import notify

__all__ = ["NotifyError", "notify"]
