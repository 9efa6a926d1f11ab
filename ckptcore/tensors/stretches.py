"""The CRCs of parts of blobs, as a table with a row for each part. No IO."""

from collections.abc import Sequence
from itertools import groupby
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from ckptcore.errors import concerning
from ckptcore.native.library import call
from ckptcore.tensors.checksums import Blob, Stretch
from ckptcore.tensors.scratch import Array
from ckptcore.util import columns
from ckptcore.util.packing import pack, pack_texts, unpack, unpack_texts

# The fields of a `StretchRow` in `native/core.h`. The first four describe the blob.
FILE, OFFSET, SIZE, STORED_CRC, START, STOP, CRC, TENSOR = range(FIELDS := 8)


class Account(NamedTuple):
    """What has been read of one blob, and for which tensor."""

    blob: Blob
    tensor: str
    stretches: list[Stretch]

    @property
    def subject(self) -> str:
        return f"Tensor {self.tensor}, or one that shares its storage"


class Stretches(NamedTuple):
    """Rows whose `FILE` and `TENSOR` are indices into `urls` and `names`."""

    urls: tuple[str, ...] = ()
    names: tuple[str, ...] = ()
    rows: Array = np.empty((0, FIELDS), np.int64)

    @staticmethod
    def of(accounts: Sequence[Account]) -> "Stretches":
        """Make a table. An account without stretches gets an empty one, so its blob is checked."""
        rows = [
            (number, *blob[1:], *stretch, number)
            for number, (blob, _, stretches) in enumerate(accounts)
            for stretch in stretches or [Stretch(0, 0, 0)]
        ]
        urls, names = (tuple(a.blob.url for a in accounts), tuple(a.tensor for a in accounts))
        return Stretches(urls, names, np.array(rows, np.int64).reshape(-1, FIELDS))

    @staticmethod
    def join_and_check(tables: Sequence["Stretches"]) -> "Stretches":
        """Join neighbouring stretches, check each blob that is then whole, and return the rest."""
        if not (tables := [table for table in tables if len(table.rows)]):
            return Stretches()
        rows = np.concatenate([table.rows for table in tables])
        urls, rows[:, FILE] = columns.concatenate([(t.urls, t.rows[:, FILE]) for t in tables])
        names, rows[:, TENSOR] = columns.concatenate([(t.names, t.rows[:, TENSOR]) for t in tables])
        rows = rows[np.lexsort(rows[:, START::-1].T)]
        rows = rows[: call("join_stretches", rows)]
        is_whole = rows[:, STOP] - rows[:, START] == rows[:, SIZE]
        corrupt = rows[is_whole & (rows[:, CRC] != rows[:, STORED_CRC])]
        for account in Stretches(urls, names, corrupt).accounts():
            with concerning(account.subject):
                account.blob.check(account.stretches[0].crc)
        rest = rows[~is_whole]
        urls, rest[:, FILE] = columns.keep_used(urls, rest[:, FILE])
        names, rest[:, TENSOR] = columns.keep_used(names, rest[:, TENSOR])
        return Stretches(urls, names, rest)

    def accounts(self) -> list[Account]:
        """An account for each run of rows that are of one blob."""
        found = []
        for (file, *blob), group in groupby(self.rows.tolist(), itemgetter(slice(START))):
            rows = list(group)
            stretches = [Stretch(*row[START:TENSOR]) for row in rows]
            name = self.names[rows[0][TENSOR]]
            found.append(Account(Blob(self.urls[file], *blob), name, stretches))
        return found

    def encode(self) -> tuple[str, ...]:
        return pack_texts(self.urls), pack_texts(self.names), pack(self.rows.tobytes())

    @staticmethod
    def decode(fields: list[Any]) -> "Stretches":
        urls, names, rows = fields
        table = np.frombuffer(unpack(rows), np.int64).reshape(-1, FIELDS)
        return Stretches(unpack_texts(urls), unpack_texts(names), table)
