"""A site's settings, and what an event carries."""

import json
from typing import Any, Self

from pydantic import Field, field_validator, model_validator

from ckptcore.errors import OptionError
from ckptcore.job.options import Options, Texts, Url
from ckptcore.job.schema import Schema
from ckptcore.storage import urls
from ckptflow.intake.records import Records


class Payload(Schema):
    """What a `training.finished` event carries."""

    source: Url = Field(description="The checkpoint: a URL, or a path under the source root.")
    name: str | None = Field(None, description="The export's name under the destination root.")
    options: dict[str, Any] = Field({}, description="Job fields, over the site's defaults.")

    @classmethod
    def read(cls, text: str) -> Self:
        try:
            return cls.parse(json.loads(text), "the event's payload")
        except (ValueError, RecursionError) as error:
            raise OptionError(f"The event's payload is no JSON: {error}") from None


class Site(Schema):
    """Where the service reads and writes."""

    source_root: Url = Field(description="Checkpoints are read under this, and nowhere else.")
    dest_root: Url = Field(description="Exports are written under this, and nowhere else.")
    defaults: Options = Field(
        Options(check_finite=True), description="Job options for every export."
    )
    wait_seconds: float = Field(
        300, ge=0, description="How long an event's run waits for an unfinished checkpoint."
    )
    settle_seconds: float = Field(
        5, ge=0, description="How long a checkpoint's files must have been at rest."
    )
    newest_only: bool = Field(False, description="Sweep only the newest checkpoint of each run.")
    only: Texts = Field((), description="Sweep only the paths that match one of these globs.")
    skip: Texts = Field((), description="Do not sweep the paths that match one of these globs.")
    refresh: bool = Field(False, description="Replace an export whose source has changed.")
    keep: int | None = Field(None, ge=1, description="Keep only so many exports of each run.")
    allow_hub: Texts = Field((), description="Globs of the Hub ids that may be assets or base.")

    @field_validator("defaults", mode="before")
    @classmethod
    def _check_finite_unless_set(cls, given: Any) -> Any:
        given = given.model_dump(exclude_unset=True) if isinstance(given, Options) else given
        if isinstance(given, dict) and "check_finite" not in map(cls.key, given):
            return {**given, "check_finite": True}
        return given

    @model_validator(mode="after")
    def _never_overwrite(self) -> Self:
        if self.defaults.overwrite:
            raise ValueError("overwrite cannot be a default: any event could replace any export")
        if self.defaults.run_folder:
            raise ValueError("run_folder cannot be a default: each checkpoint has its own")
        return self

    @property
    def sources(self) -> str:
        return urls.real(urls.normalize(self.source_root))

    @property
    def exports(self) -> str:
        return urls.real(urls.normalize(self.dest_root))

    def absolute(self) -> Self:
        roots = {"source_root": self.sources, "dest_root": self.exports}
        return self.model_copy(update={**roots, "defaults": self.defaults.absolute()})

    def inside(self, path: str) -> str:
        """Where a path really leads, which must be under the source root. It may be relative."""
        url = urls.real(
            urls.normalize(urls.join(self.sources, path) if is_relative(path) else path)
        )
        if not urls.contains(self.sources, url):
            raise OptionError(f"{path} is outside the source root {self.sources}.")
        return url

    def name_of(self, source: str) -> str:
        return source.removeprefix(self.sources).strip("/")

    def records(self, kind: str) -> Records:
        return Records(urls.join(self.exports, f".ckptflow-{kind}"))


def is_relative(path: str) -> bool:
    return not urls.protocol(path) and not path.startswith("/")


def source_in(payload: str) -> str:
    """For names and messages, even if the payload is wrong."""
    try:
        return Payload.read(payload).source
    except OptionError:
        return "a malformed event"
