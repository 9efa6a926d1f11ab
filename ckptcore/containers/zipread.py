"""Finds the members of a zip that lies anywhere in a file. Use this inside `errors.parsing`."""

import struct
from typing import NamedTuple

from zlib_ng.zlib_ng import crc32

from ckptcore.errors import IncompleteError, SourceError, Unsupported
from ckptcore.storage.base import File
from ckptcore.tensors.checksums import Blob
from ckptcore.util.sizes import KiB, MiB

MAX_DIRECTORY = 256 * MiB  # room for three million members

LOCAL = struct.Struct("<4s5H3I2H")
CENTRAL = struct.Struct("<4s6H3I5H2I")
END = struct.Struct("<4s4H2IH")
END64 = struct.Struct("<4sQ2H2I4Q")
LOCATOR64 = struct.Struct("<4sIQI")
_CRC_IN_LOCAL, CRC_IN_CENTRAL = 14, 16
TOO_BIG = 0xFFFFFFFF  # in a 32-bit field: see the ZIP64 record

_TAIL = KiB  # the whole directory of a DCP item; a larger one takes a second read


class _Member(NamedTuple):
    header: int
    size: int
    crc: int
    compressed: bool
    entry: int  # in the directory


class Zip:
    def __init__(self, file: File, offset: int, size: int) -> None:
        self._file, self._offset, self._size = file, offset, size
        self.members = dict(self._entries(*self._directory()))

    def blob(self, name: str) -> Blob:
        member = self.members[name]
        if member.compressed:
            raise SourceError(
                f"{self._file.url} has been packed again with compression.",
                "Load it with torch.load and save it with torch.save.",
            )
        header = LOCAL.unpack(self._read(member.header, LOCAL.size))
        start = member.header + LOCAL.size + header[-2] + header[-1]
        if header[0] != b"PK\x03\x04" or start + member.size > self._size:
            raise ValueError(f"the zip member {name} is not where the directory says")
        return Blob(self._file.url, self._offset + start, member.size, member.crc)

    def read(self, name: str, limit: int) -> bytes:
        """Read a member, and check its CRC unless the writer left the CRC at 0."""
        blob = self.blob(name)
        if blob.size > limit:
            raise Unsupported(f"{name} has {blob.size} bytes, past the limit of {limit}")
        data = self._file.read(blob.offset, blob.size)
        if blob.crc:
            blob.check(crc32(data))
        return data

    def places_of_crc(self, name: str) -> list[int]:
        """Where in the zip a member's CRC is: in the directory, and before or after the data."""
        member, blob = self.members[name], self.blob(name)
        end = blob.offset + blob.size - self._offset
        has_descriptor = self._read(end, 4) == b"PK\x07\x08"
        beside_data = end + 4 if has_descriptor else member.header + _CRC_IN_LOCAL
        return [member.entry + CRC_IN_CENTRAL, beside_data]

    def _read(self, start: int, size: int) -> bytes:
        if start < 0 or start + size > self._size:
            raise ValueError("the zip points outside itself")
        return self._file.read(self._offset + start, size)

    def _directory(self) -> tuple[int, bytes]:
        """Where the directory begins, and its bytes."""
        tail_start = max(0, self._size - _TAIL)
        tail = self._read(tail_start, self._size - tail_start)
        end = tail.rfind(b"PK\x05\x06")
        if end < 0 or end + END.size > len(tail):
            raise IncompleteError(
                f"{self._file.url} is cut short or damaged: the zip that should end at byte "
                f"{self._offset + self._size} has no directory.",
                "Let the save finish, or copy the file again.",
            )
        size, start = END.unpack_from(tail, end)[5:7]
        end64 = end - LOCATOR64.size - END64.size
        if end64 >= 0 and tail.startswith(b"PK\x06\x06", end64):
            size, start = END64.unpack_from(tail, end64)[-2:]
        if size > MAX_DIRECTORY:
            raise Unsupported(f"the zip directory is past the limit of {MAX_DIRECTORY} bytes")
        if start >= tail_start:
            return start, tail[start - tail_start :][:size]
        return start, self._read(start, size)

    @staticmethod
    def _entries(start: int, directory: bytes) -> list[tuple[str, _Member]]:
        entries, at = [], 0
        while at < len(directory):
            fields = CENTRAL.unpack_from(directory, at)
            crc, packed, size, name_length, extra_length, comment_length = fields[7:13]
            if fields[0] != b"PK\x01\x02":
                raise ValueError("the zip directory is garbled")
            name_end = at + CENTRAL.size + name_length
            name, header = directory[at + CENTRAL.size : name_end], fields[-1]
            if TOO_BIG in (size, packed, header):
                wide = _zip64_values(directory[name_end : name_end + extra_length])
                size, packed, header = (
                    wide.pop(0) if value == TOO_BIG else value for value in (size, packed, header)
                )
            # The name loses its top folder, which torch names after the file.
            member = _Member(header, size, crc, compressed=bool(fields[4]), entry=start + at)
            entries.append((name.partition(b"/")[2].decode("latin1"), member))
            at = name_end + extra_length + comment_length
        return entries


def _zip64_values(extra: bytes) -> list[int]:
    at = 0
    while True:
        tag, size = struct.unpack_from("<2H", extra, at)
        if tag == 1:
            return list(struct.unpack_from(f"<{size // 8}Q", extra, at + 4))
        at += 4 + size
