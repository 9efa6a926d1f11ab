"""Paths and URLs as plain strings. Nothing here expands a glob."""

import os
import posixpath
import re
import socket
from contextlib import suppress
from urllib.parse import unquote

from ckptcore.errors import OptionError, redact

_PROTOCOL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+)://")
_FILE = re.compile(r"(file|local):(//(?P<host>[^/]*)|(?=/))", re.IGNORECASE)
_MISTYPED = re.compile(
    r"\s*(?P<scheme>s3a?|gs|gcs|az|abfss?|hf|(web)?hdfs|s?ftp|https?|memory):[/\\]*", re.IGNORECASE
)
_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_CHAINED = re.compile(r"\w+::[^/]*://")
# `user:password@` where the password has a `/`, `?` or `#`. Parsers end the host at such a
# character. Digits between the colon and a slash are a port.
_AMBIGUOUS_PASSWORD = re.compile(r"[^/:\[]*:(?![0-9]{1,5}/)[^/?#]*[/?#].*@", re.DOTALL)


def protocol(url: str) -> str:
    """The scheme of a URL, such as `s3` for `s3://bucket/key`. Empty for a local path."""
    match = _PROTOCOL.match(url)
    return match[1].lower() if match else ""


def is_local(url: str) -> bool:
    return url.startswith("/") or not protocol(url)


def origin(url: str) -> str:
    """The scheme and server of a URL, such as `sftp://me@host:22`. Empty for a local path."""
    return "" if is_local(url) else "/".join(url.split("/", 3)[:3])


def normalize(url: str | os.PathLike[str]) -> str:
    """Turn what a user typed into an absolute local path, or a URL without a trailing slash."""
    text = os.fspath(url)
    if found := _FILE.match(text):
        text = _file_path(text, found["host"] or "", text[found.end() :])
    elif scheme := protocol(text):
        address = text.split("://", 1)[1].rstrip("/")
        _refuse_ambiguous_password(scheme, address)
        return f"{scheme}://{address}"
    elif found := _MISTYPED.match(text):
        meant = redact(f"{found['scheme']}://{text[found.end() :]}")
        typed = found[0] + meant.split("://", 1)[1]
        raise OptionError(
            f"{typed} is neither a URL nor clearly a path.",
            f"Write {meant} (pathlib drops one of the slashes), or ./{typed} for a folder.",
        )
    elif _CHAINED.match(text):
        raise OptionError(
            f"{text} chains file systems, which is not supported.", "Give the last URL."
        )
    path = os.path.expanduser(text)
    # `link/..` is the parent of the link's target, so the path up to the last `..` is resolved.
    # Later links stay, because a file of a Hub cache is a link to a blob without a name.
    before, dots, after = f"/{path}/".rpartition("/../")
    if not dots:
        return os.path.abspath(path)
    return os.path.abspath(f"{os.path.realpath((before + dots)[1:]).rstrip('/')}/{after}")


def _refuse_ambiguous_password(scheme: str, address: str) -> None:
    """Refuse a URL that would be split inside its password, which messages would then show."""
    if _AMBIGUOUS_PASSWORD.match(address):
        raise OptionError(
            f"It is not clear where the password ends in the URL for "
            f"{scheme}://{address.rpartition('@')[2]}: a /, ? or # comes before its last @.",
            "Leave the password out of the URL, and give it in fsspec's configuration.",
        )


def or_hub(text: str) -> str:
    """Like `normalize`, but read `Qwen/Qwen3-8B` as a Hub id if there is no folder `Qwen`."""
    is_id = _HUB_ID.fullmatch(text) and not os.path.lexists(text.partition("/")[0])
    full = (text if "/" in text else _with_owner(text)) if is_id else None
    return f"hf://{full}" if full else normalize(text)


def as_source(text: str) -> str:
    """Like `or_hub`, but a single word is always a path."""
    return or_hub(text) if "/" in os.fspath(text) else normalize(text)


def _with_owner(name: str) -> str | None:
    """Look up the full id of an old Hub id such as `gpt2`, which the Hub's file system needs."""
    with suppress(ImportError, OSError, ValueError):  # then it is a folder that is not there
        from huggingface_hub import model_info

        return model_info(name, timeout=30).id
    return None


def _file_path(url: str, host: str, path: str) -> str:
    """Find the local path of a file URL.

    A standard file URL has a host and percent escapes, and fsspec's has neither. The reading that
    leads to an existing path wins.
    """
    if host.lower() not in ("", "localhost", socket.gethostname().lower()):
        if not os.path.isdir(os.path.expanduser(host)):
            raise OptionError(f"{url} names another host.", "For a local path, write file:///PATH.")
        path = host + path
    decoded = unquote(path, errors="surrogateescape")
    if "\0" in decoded:
        raise OptionError(f"{url} has a null character, which no path has.")
    return path if os.path.lexists(path) and not os.path.lexists(decoded) else decoded


def real(url: str) -> str:
    """Resolve the symlinks and the `..` in a URL."""
    if not protocol(url):
        return os.path.realpath(url)
    scheme, path = url.split("://", 1)
    return f"{scheme}://{posixpath.normpath(path)}"


def password_parts(url: str) -> list[str]:
    """The text that `redact` removes before a URL's host: as a whole, and cut at each slash."""
    address, shown = (text.partition("://")[2].partition("?")[0] for text in (url, redact(url)))
    hidden = address.removesuffix(shown)
    return [hidden, *filter(None, hidden.split("/"))] if ":" in hidden else []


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
    """Whether a relative path from a file or an event cannot lead out of its folder."""
    parts = relative.replace("\\", "/").split("/")
    return "" not in parts and ".." not in parts and "\0" not in relative and "::" not in relative
