"""What to say of a destination that is the export of this very job already."""

from zlib_ng.zlib_ng import crc32

from ckptcore.containers.layout import FileLayout, RawBytes, TensorBytes
from ckptcore.containers.manifest import Manifest
from ckptcore.workspace.plan_store import Summary


def summary_of(found: Manifest, planned: Summary, files: list[FileLayout]) -> Summary:
    """`planned` and `files` are what this version would write, and an older one may differ."""
    if "model" in found:
        model = found["model"]
        verdict = {"checked": model["checked"], "loads": model["loads"]}
        warnings = list(dict.fromkeys([*planned.warnings, *model["warnings"]]))
        return planned.model_copy(update=verdict | {"warnings": warnings})
    if _is_same(found, files):
        return planned
    warning = (
        f"ckptflow {found['ckptflow_version']} made this export, with other names, dtypes or "
        "config than the model should have. It is left as it is; --overwrite corrects it."
    )
    names = {piece["name"] for record in found["files"].values() for piece in record["tensors"]}
    update = {"names": "stored", "checked": "nothing", "loads": None, "tensors": len(names)}
    return planned.model_copy(update=update | {"warnings": [*planned.warnings, warning]})


def _is_same(found: Manifest, files: list[FileLayout]) -> bool:
    for file in files:
        record = found["files"].get(file.name)
        tensors = [s for s in file.sections if isinstance(s, TensorBytes) and s.region]
        if record is None or record["size"] != file.nbytes:
            return False
        if [(t.name, t.node.dtype.name) for t in tensors] != [
            (p["name"], p["dtype"]) for p in record["tensors"]
        ]:
            return False
        match file.sections:
            case [RawBytes(data=data)] if f"{crc32(data):08x}" != record["crc32"]:
                return False
    return True
