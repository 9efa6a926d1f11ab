"""Lays out a zip as torch does: stored, aligned, with ZIP64. The writer fills in tensors' CRCs."""

import struct
from collections.abc import Sequence
from typing import NamedTuple

from zlib_ng.zlib_ng import crc32

from ckptcore.containers.layout import RawBytes, Section, TensorBytes
from ckptcore.containers.zipread import (
    CENTRAL,
    CRC_IN_CENTRAL,
    END,
    END64,
    LOCAL,
    LOCATOR64,
    TOO_BIG,
)

ALIGNMENT = 64  # `torch.load(mmap=True)` uses the bytes where they lie
_VERSION, _DATE = 45, 0x21  # ZIP64; 1980-01-01, so that output does not depend on the clock
_UTF8, _CRC_FOLLOWS = 0x800, 0x8


class _Member(NamedTuple):
    name: bytes
    header: int
    size: int
    crc: int
    tensor: int | None  # a tensor's number among the tensors; the writer fills in its CRC

    @property
    def flags(self) -> int:
        return _UTF8 if self.tensor is None else _UTF8 | _CRC_FOLLOWS


def zip_sections(contents: Sequence[tuple[str, bytes | TensorBytes]]) -> list[Section]:
    sections: list[Section] = []
    members: list[_Member] = []
    offset = tensors = 0
    for name, content in contents:
        new: list[Section]
        if isinstance(content, bytes):
            member = _Member(name.encode(), offset, len(content), crc32(content), None)
            new = [RawBytes(_local_header(member) + content)]
        else:
            member = _Member(name.encode(), offset, content.nbytes, 0, tensors)
            new = [RawBytes(_local_header(member)), content, _descriptor(member)]
            tensors += 1
        members.append(member)
        sections += new
        offset += sum(section.nbytes for section in new)
    directory = [_central_header(member, tensors) for member in members]
    size = sum(entry.nbytes for entry in directory)
    return [*sections, *directory, RawBytes(_end(len(members), offset, size))]


def _local_header(member: _Member) -> bytes:
    size = member.size if member.tensor is None else 0
    extra = struct.pack("<2H2Q", 1, 16, size, size) if member.size >= TOO_BIG else b""
    padding = -(member.header + LOCAL.size + len(member.name) + len(extra) + 4) % ALIGNMENT
    size = TOO_BIG if extra else size
    extra += b"FB" + struct.pack("<H", padding) + b"Z" * padding
    fields = (_VERSION, member.flags, 0, 0, _DATE, member.crc, size, size)
    return LOCAL.pack(b"PK\x03\x04", *fields, len(member.name), len(extra)) + member.name + extra


def _descriptor(member: _Member) -> RawBytes:
    form = "<4sI2Q" if member.size >= TOO_BIG else "<4s3I"
    return RawBytes(struct.pack(form, b"PK\x07\x08", 0, member.size, member.size), ((4, 1),))


def _central_header(member: _Member, tensors: int) -> RawBytes:
    wide = [value for value in (member.size, member.size, member.header) if value >= TOO_BIG]
    extra = struct.pack(f"<2H{len(wide)}Q", 1, 8 * len(wide), *wide) if wide else b""
    size, header = min(member.size, TOO_BIG), min(member.header, TOO_BIG)
    fields = (_VERSION, _VERSION, member.flags, 0, 0, _DATE, member.crc, size, size)
    data = CENTRAL.pack(b"PK\x01\x02", *fields, len(member.name), len(extra), 0, 0, 0, 0, header)
    crcs = () if member.tensor is None else ((CRC_IN_CENTRAL, tensors - member.tensor),)
    return RawBytes(data + member.name + extra, crcs)


def _end(count: int, start: int, size: int) -> bytes:
    few = min(count, 0xFFFF)
    return (
        END64.pack(
            b"PK\x06\x06", END64.size - 12, _VERSION, _VERSION, 0, 0, count, count, size, start
        )
        + LOCATOR64.pack(b"PK\x06\x07", 0, start + size, 1)
        + END.pack(b"PK\x05\x06", 0, 0, few, few, min(size, TOO_BIG), min(start, TOO_BIG), 0)
    )
