"""Paths and URLs as plain strings. Nothing here expands a glob."""

import os
import posixpath
import re

_PROTOCOL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+)://")


def protocol(url: str) -> str:
    """`s3` for `s3://bucket/key`, and empty for a local path."""
    match = _PROTOCOL.match(url)
    return match[1].lower() if match else ""


def normalize(url: str | os.PathLike[str]) -> str:
    """An absolute local path, or a URL without a trailing slash."""
    text = os.fspath(url)
    if protocol(text) in ("file", "local"):
        text = text.split("://", 1)[1]
    if protocol(text):
        scheme, path = text.split("://", 1)
        return f"{scheme}://{path.rstrip('/')}"
    path = os.path.expanduser(text)
    # `link/..` is the parent of the link's target, which text alone cannot tell.
    return os.path.realpath(path) if ".." in path.split("/") else os.path.abspath(path)


def real(url: str) -> str:
    """Where a URL really leads, through symlinks and `..`."""
    if not protocol(url):
        return os.path.realpath(url)
    scheme, path = url.split("://", 1)
    return f"{scheme}://{posixpath.normpath(path)}"


def join(url: str, *names: str) -> str:
    return "/".join((url.rstrip("/"), *names))


def parent(url: str) -> str:
    return url.rpartition("/")[0] or "/"


def name(url: str) -> str:
    return url.rpartition("/")[2]


def contains(folder: str, url: str) -> bool:
    """Whether `url` really is `folder` or lies below it."""
    return join(real(url), "").startswith(join(real(folder), ""))


def stays_inside(relative: str) -> bool:
    """Whether a relative path from a file or an event is free of ways out of its folder."""
    parts = relative.replace("\\", "/").split("/")
    return "" not in parts and ".." not in parts and "\0" not in relative and "::" not in relative
