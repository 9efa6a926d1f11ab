"""The receipt that a finished file leaves in its workspace's folder.

A receipt has a line of findings, a line with its other fields, and then the file's record as the
manifest will have it. The second line has the record's CRC, which shows a torn receipt.
"""

import json
from typing import NamedTuple
from zlib import crc32

from ckptcore.containers.manifest import FileRecord, load_record
from ckptcore.storage import read_bytes, store, urls
from ckptcore.storage.base import Entry
from ckptcore.tensors.kernels import Sums
from ckptcore.tensors.stretches import Stretches
from ckptcore.workspace import plan_codec

RECEIPTS = "receipts"


class Findings(NamedTuple):
    """What writing a file has shown, for the verify stage.

    Attributes:
        not_finite: The tensors that hold NaN or Inf.
        verified_stamp: The file's stamp when its bytes were confirmed, or None.
    """

    size: int
    not_finite: list[str]
    verified_stamp: str | None


class Receipt(NamedTuple):
    """What writing a file has found. The manifest takes `record_text` without parsing it."""

    record_text: str
    unsettled: Stretches
    sums: dict[str, Sums]
    fingerprint: str
    findings: Findings

    def record(self) -> FileRecord:
        return load_record(self.record_text)


def write_receipt(folder: str, file: str, receipt: Receipt) -> None:
    record = receipt.record_text.encode()
    rest = crc32(record), receipt.unsettled.encode(), receipt.sums, receipt.fingerprint
    lines = plan_codec.line(receipt.findings) + plan_codec.line(rest)
    store(folder).write_bytes(_url(folder, file), lines + record)


def read_receipt(folder: str, file: str) -> Receipt | None:
    try:
        first, second, record = _parts(folder, file)
        findings, (crc, unsettled, totals, fingerprint) = json.loads(first), json.loads(second)
        if crc32(record) != crc:
            return None
        sums = {name: Sums(*each) for name, each in totals.items()}
        stretches = Stretches.decode(unsettled)
        return Receipt(record.decode(), stretches, sums, fingerprint, Findings(*findings))
    except (ValueError, TypeError):  # there is none, a power cut tore it, or it has another form
        return None


def read_findings(folder: str, file: str) -> Findings | None:
    """Parse the first line of a receipt, which is much quicker than all of it."""
    parts = _parts(folder, file)
    return Findings(*json.loads(parts[0])) if len(parts) == 3 else None


def is_verified(entry: Entry | None, findings: Findings | None) -> bool:
    """Whether a file is known to hold the bytes that were written, without reading it."""
    return bool(
        entry and findings and (entry.stamp, entry.size) == (findings.verified_stamp, findings.size)
    )


def flat_name(file: str) -> str:
    return file.replace("/", "%")


def _url(folder: str, file: str) -> str:
    return urls.join(folder, RECEIPTS, f"{flat_name(file)}.json")


def _parts(folder: str, file: str) -> list[bytes]:
    return (read_bytes(_url(folder, file)) or b"").split(b"\n", 2)
