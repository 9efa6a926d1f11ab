"""Addresses of models on the Hugging Face Hub: `hf://ORG/NAME[@REVISION][/PATH]`."""

import re
from typing import NamedTuple
from urllib.parse import quote, unquote

_URL = re.compile(
    r"hf://(?!(?:datasets|spaces|buckets)/)(?:models/)?(?P<repo>\w[\w.-]*/\w[\w.-]*)"
    r"(?:@(?P<revision>refs/(?:pr|convert)/[^/]+|[^/]+))?(?:/(?P<path>.*))?",
    re.ASCII | re.DOTALL,
)
_COMMIT = re.compile(r"[0-9a-f]{40}")


class HubPath(NamedTuple):
    repo: str
    revision: str
    path: str

    @property
    def is_pinned(self) -> bool:
        return bool(_COMMIT.fullmatch(self.revision))

    @property
    def repo_at_revision(self) -> str:
        """The key of a manifest's `commits`."""
        return f"{self.repo}@{self.revision}"

    def at(self, revision: str) -> str:
        return f"hf://{self.repo}@{quote(revision, safe='')}/{self.path}".rstrip("/")

    def file(self, name: str) -> str:
        """The path in the repository of a file in this folder."""
        return f"{self.path}/{name}".lstrip("/")


def parse(url: str) -> HubPath | None:
    """None unless `url` leads into a model's repository."""
    if not (found := _URL.fullmatch(url)):
        return None
    return HubPath(found["repo"], unquote(found["revision"] or "main"), found["path"] or "")


def parse_id(text: str) -> HubPath | None:
    """None unless `text` names a whole repository, as `org/name` does."""
    place = parse(f"hf://{text}")
    return place if place and not place.path else None
