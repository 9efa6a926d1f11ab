"""Packs bytes and lists of URLs or names into short text, for the plan's JSON."""

import json
from base64 import b64decode, b64encode
from functools import lru_cache

from zlib_ng import zlib_ng


def pack(data: bytes) -> str:
    level = 1 if len(data) > 4096 else 0  # compressing a few bytes would only cost time
    return b64encode(zlib_ng.compress(data, level)).decode()


def unpack(text: str) -> bytes:
    return zlib_ng.decompress(b64decode(text))


@lru_cache(16)  # most tensors of a checkpoint lie in the same files
def pack_texts(texts: tuple[str, ...]) -> str:
    return pack(json.dumps(texts).encode())


@lru_cache(16)
def unpack_texts(text: str) -> tuple[str, ...]:
    return tuple(json.loads(unpack(text)))
