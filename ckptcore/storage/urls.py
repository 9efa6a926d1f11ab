"""Paths and URLs as plain strings. Nothing here expands a glob."""

import os
import posixpath
import re
import socket
from contextlib import suppress
from urllib.parse import unquote

from ckptcore.errors import OptionError

_PROTOCOL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+)://")
_FILE = re.compile(r"(file|local):(//(?P<host>[^/]*)|(?=/))", re.IGNORECASE)
_MISTYPED = re.compile(
    r"\s*(?P<scheme>s3a?|gs|gcs|az|abfss?|hf|(web)?hdfs|s?ftp|https?|memory):[/\\]*", re.IGNORECASE
)
_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_CHAINED = re.compile(r"\w+::[^/]*://")


def protocol(url: str) -> str:
    """`s3` for `s3://bucket/key`, and empty for a local path."""
    match = _PROTOCOL.match(url)
    return match[1].lower() if match else ""


def is_local(url: str) -> bool:
    return url.startswith("/") or not protocol(url)


def origin(url: str) -> str:
    """`sftp://me@host:22` for a URL on that server, and empty for a local path."""
    return "" if is_local(url) else "/".join(url.split("/", 3)[:3])


def normalize(url: str | os.PathLike[str]) -> str:
    """An absolute local path, or a URL without a trailing slash."""
    text = os.fspath(url)
    if found := _FILE.match(text):
        text = _file_path(text, found["host"] or "", text[found.end() :])
    elif protocol(text):
        return f"{protocol(text)}://{text.split('://', 1)[1].rstrip('/')}"
    elif found := _MISTYPED.match(text):
        raise OptionError(
            f"{text} is neither a URL nor clearly a path. Write {found['scheme']}://"
            f"{text[found.end() :]} (pathlib drops one of the slashes), or ./{text} for a folder."
        )
    elif _CHAINED.match(text):
        raise OptionError(f"{text} chains file systems, which is not supported. Give the last URL.")
    path = os.path.expanduser(text)
    # `link/..` is the parent of the link's target, which text alone cannot tell. Links after it
    # stay: a file of a Hub cache leads to a blob without a name.
    before, dots, after = f"/{path}/".rpartition("/../")
    if not dots:
        return os.path.abspath(path)
    return os.path.abspath(f"{os.path.realpath((before + dots)[1:]).rstrip('/')}/{after}")


def or_hub(text: str) -> str:
    """`normalize`, but a Hub id such as `Qwen/Qwen3-8B` is one if no such path begins here."""
    is_id = _HUB_ID.fullmatch(text) and not os.path.lexists(text.partition("/")[0])
    full = (text if "/" in text else _with_owner(text)) if is_id else None
    return f"hf://{full}" if full else normalize(text)


def _with_owner(name: str) -> str | None:
    """The Hub still answers to old ids such as `gpt2`, but its filesystem does not."""
    with suppress(ImportError, OSError, ValueError):  # then it is a folder that is not there
        from huggingface_hub import model_info

        return model_info(name, timeout=30).id
    return None


def _file_path(url: str, host: str, path: str) -> str:
    """A standard file URL has a host and escapes. fsspec's has neither, so what exists wins."""
    if host.lower() not in ("", "localhost", socket.gethostname().lower()):
        if not os.path.isdir(os.path.expanduser(host)):
            raise OptionError(f"{url} names the host {host}. For a local path, write file:///PATH.")
        path = host + path
    decoded = unquote(path, errors="surrogateescape")
    if "\0" in decoded:
        raise OptionError(f"{url} has a null character, which no path has.")
    return path if os.path.lexists(path) and not os.path.lexists(decoded) else decoded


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
