"""A site's settings, and the fence that keeps an event's job between its two roots."""

import json
from typing import Any, Self

from pydantic import Field, field_validator, model_validator

from ckptcore.containers import manifest
from ckptcore.errors import OptionError
from ckptcore.job.options import Job, Options, Url
from ckptcore.job.schema import Settings
from ckptcore.storage import store, urls

_SITE_ONLY = ("source", "dest", "overwrite", "within", "dask", "workers", "memory")


class Payload(Settings):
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


class Site(Settings):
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
        return self

    @property
    def sources(self) -> str:
        return urls.real(urls.normalize(self.source_root))

    @property
    def exports(self) -> str:
        return urls.real(urls.normalize(self.dest_root))

    def absolute(self) -> Self:
        roots = {"source_root": self.sources, "dest_root": self.exports}
        return self.model_copy(
            update={**roots, "defaults": self.defaults.with_paths(urls.normalize)}
        )

    def job(self, payload: Payload) -> Job:
        given = {self.key(key): value for key, value in payload.options.items()}
        if forbidden := [key for key in _SITE_ONLY if given.get(key)]:
            raise OptionError(
                f"An event may not set {', '.join(forbidden)}: the site decides that."
            )
        given = {key: v for key, v in given.items() if key not in _SITE_ONLY and v is not None}
        defaults = self.defaults.with_paths(urls.normalize)
        both = Options.parse(defaults.model_dump() | given, "the event's options")
        # Only the event's own paths are fenced; the site's defaults may lie anywhere.
        fenced = Options.model_construct(**both.model_dump(include=set(given))).with_paths(
            self._inside
        )
        source = self._inside(payload.source)
        return Job.parse(
            both.model_dump()
            | fenced.model_dump(include=set(given))
            | {"source": source, "dest": self._dest(payload.name, source), "within": self._roots()}
        )

    def _inside(self, path: str) -> str:
        is_relative = not urls.protocol(path) and not path.startswith("/")
        url = urls.real(urls.normalize(urls.join(self.sources, path) if is_relative else path))
        if not urls.contains(self.sources, url):
            raise OptionError(f"{path} is outside the source root {self.sources}.")
        return url

    def _roots(self) -> list[str]:
        """The source root, and what the site's own defaults name, wherever its symlinks lead."""
        roots = [self.sources]

        def trust(path: str) -> str:
            url = urls.normalize(path)
            roots.append(url)
            if not urls.contains(self.sources, url):
                roots.extend(urls.real(entry.url) for entry in store(url).entries(url).values())
            return path

        self.defaults.with_paths(trust)
        return roots

    def _dest(self, name: str | None, source: str) -> str:
        name = source.removeprefix(self.sources).strip("/") if name is None else name.rstrip("/")
        parts = name.split("/")
        if not urls.stays_inside(name) or any(part.startswith(".") for part in parts):
            raise OptionError(
                f"{name!r} cannot name an export. Give `name` as a relative path, of which no "
                "part is empty or begins with a dot."
            )
        dest = urls.join(self.exports, name)
        if urls.real(dest) != dest:
            raise OptionError(f"{dest} leads through a symlink, so it is not written.")
        for depth in range(1, len(parts)):
            outer = urls.join(self.exports, *parts[:depth])
            if store(outer).stat(urls.join(outer, manifest.NAME)):
                raise OptionError(f"{name!r} would lie inside the export {outer}.")
        return dest
