"""What a checkpoint holds, from its metadata alone."""

from typing import Any

from ckptcore.errors import CkptError, redact, storage_faults
from ckptcore.formats.detection import open_source
from ckptcore.storage.folder import Inputs
from ckptcore.transforms.select import select


def inspect(url: str) -> dict[str, Any]:
    inputs = Inputs()
    with storage_faults():
        checkpoint = open_source(url, inputs)
    try:
        model = select(checkpoint, "model", {}, checkpoint.report)
        size = sum(node.nbytes for node in model.tensors.values())
        selection = {"tensors": len(model.tensors), "size": size, "notes": checkpoint.report.notes}
    except CkptError as error:
        selection = {"tensors": 0, "size": 0, "notes": [str(error)]}
    return {
        "source": redact(checkpoint.file or checkpoint.url),
        "format": checkpoint.format,
        "ranks": checkpoint.world_size,
        "details": checkpoint.details,
        "files": len(inputs.used),
        "size": sum(node.nbytes for node in checkpoint.tensors.values()),
        "selection": selection,
        "warnings": list(map(str, checkpoint.report.warnings)),
        "tensors": {
            name: {"dtype": node.dtype.name, "shape": list(node.shape), "size": node.nbytes}
            for name, node in checkpoint.tensors.items()
        },
        "values": list(checkpoint.values),
    }
