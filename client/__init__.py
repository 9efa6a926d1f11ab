"""For trainers: announce a finished checkpoint, and record the model's output beside it.

`notify` needs only the standard library. The other names import torch or a trainer's library, and
so are themselves imported on first use.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ckptflow.client.api import NotifyError
from ckptflow.client.events import notify

if TYPE_CHECKING:
    from ckptflow.client.lightning_callback import LightningExportCallback
    from ckptflow.client.reference import record_reference
    from ckptflow.client.trainer_callback import ExportCallback

__all__ = ["ExportCallback", "LightningExportCallback", "NotifyError", "notify", "record_reference"]

_MODULES = {
    "ExportCallback": "trainer_callback",
    "LightningExportCallback": "lightning_callback",
    "record_reference": "reference",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
