"""For trainers: announce a finished checkpoint. Needs only the standard library.

Each callback imports its trainer's library, and so is itself imported on first use.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ckptflow.client.api import NotifyError
from ckptflow.client.events import notify

if TYPE_CHECKING:
    from ckptflow.client.lightning_callback import LightningExportCallback
    from ckptflow.client.trainer_callback import ExportCallback

__all__ = ["ExportCallback", "LightningExportCallback", "NotifyError", "notify"]

_CALLBACKS = {"ExportCallback": "trainer_callback", "LightningExportCallback": "lightning_callback"}


def __getattr__(name: str) -> Any:
    if name not in _CALLBACKS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_CALLBACKS[name]}"), name)
