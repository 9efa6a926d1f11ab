"""A site's settings, and what an event carries."""

import json
import re
from functools import cached_property
from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from ckptcore.containers.manifest import Manifest
from ckptcore.errors import Invalid, OptionError, redact
from ckptcore.job.options import Options
from ckptcore.job.schema import Schema
from ckptcore.job.values import Texts, Url
from ckptcore.storage import hub_urls, store, urls
from ckptcore.workspace.destination import export_at
from ckptflow.intake.records import Cache, Records, digest

RecordKind = Literal[
    "attempts", "best", "cache", "cancelled", "contents", "exports", "outbox", "removed", "site"
]
_SETTINGS = "settings"
# Words in the name of a metric that tell which way is better.
_LOWER_IS_BETTER = {"loss", "nll", "ppl", "perplexity", "bpb", "kl", "error", "wer", "cer", "mse"}
_HIGHER_IS_BETTER = {
    "acc",
    "accuracy",
    "reward",
    "f1",
    "auc",
    "bleu",
    "rouge",
    "precision",
    "recall",
}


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


class BestRule(Schema):
    """How many exports of each run are kept for a metric of the evaluation or the gate."""

    count: int = Field(ge=1)
    metric: str = Field(description="`min:NAME` or `max:NAME`; for a usual name, `NAME` alone.")

    @field_validator("metric")
    @classmethod
    def _add_direction(cls, metric: str) -> str:
        """Refuse to guess the direction: a wrong guess would remove the best exports."""
        if re.fullmatch("(min|max):.+", metric):
            return metric
        words = set(re.findall("[a-z0-9]+", metric.lower()))
        is_lower, is_higher = bool(words & _LOWER_IS_BETTER), bool(words & _HIGHER_IS_BETTER)
        if is_lower == is_higher or words & {"neg", "negative"}:
            raise Invalid(
                f"the name {metric!r} does not tell which way is better",
                f"Write min:{metric} or max:{metric}.",
            )
        return f"{'min' if is_lower else 'max'}:{metric}"

    @property
    def name(self) -> str:
        return self.metric.partition(":")[2]

    @property
    def is_lower_better(self) -> bool:
        return self.metric.startswith("min:")


class Site(Schema):
    """The service's settings: where it reads and writes, and what it exports and keeps."""

    source_root: Url = Field(description="Checkpoints are read under this, and nowhere else.")
    dest_root: Url = Field(description="Exports are written under this, and nowhere else.")
    defaults: Options = Field(Options(), description="Job options for every export.")
    wait_seconds: float = Field(
        300, ge=0, description="How long an event's run waits for an unfinished checkpoint."
    )
    settle_seconds: float = Field(
        5, ge=0, description="How long a checkpoint's files must have been at rest."
    )
    newest_only: bool = Field(False, description="Sweep only the newest checkpoint of each run.")
    only: Texts = Field((), description="Sweep only the paths that match one of these globs.")
    skip: Texts = Field((), description="Do not sweep the paths that match one of these globs.")
    refresh: bool = Field(False, description="Replace an export that is stale.")
    keep: int | None = Field(None, ge=1, description="Keep only so many exports of each run.")
    keep_best: BestRule | None = Field(None, description="Keep each run's best exports too.")
    allow_unloadable: bool = Field(False, description="Publish exports that do not load.")
    allow_hub: Texts = Field((), description="Globs of the Hub ids that may be assets or base.")

    @model_validator(mode="after")
    def _never_overwrite(self) -> Self:
        if self.defaults.overwrite:
            raise Invalid(
                "overwrite cannot be a default: any event could replace any export",
                "`serve --refresh` replaces stale exports.",
            )
        if self.defaults.run_folder:
            raise ValueError("run_folder cannot be a default: each checkpoint has its own")
        return self

    @model_validator(mode="after")
    def _check_hub(self) -> Self:
        if urls.protocol(self.dest_root) != "hf":
            return self
        if not hub_urls.parse(self.dest_root):
            raise Invalid(f"{self.dest_root} is no repository", "Write hf://ORG/NAME.")
        if self.removes_exports:
            raise Invalid(
                "--keep and --keep-best would free nothing on the Hub, which keeps all history",
                "Leave them out.",
            )
        return self

    def export_at(self, dest: str) -> Manifest | None:
        """An export's manifest. If that is public, the service's record gives the paths."""
        found = export_at(dest)
        note = self.records("exports").get(dest) if found and found.get("is_public") else {}
        if found and note.get("fingerprint") == found["fingerprint"] and "job" in note:
            found["source"]["url"] = note["read_from"]
            found["job"].update(note["job"])
        return found

    @cached_property
    def sources(self) -> str:
        """The source root, with its symlinks resolved."""
        return urls.real(urls.normalize(self.source_root))

    @cached_property
    def exports(self) -> str:
        """The destination root, with its symlinks resolved."""
        return urls.real(urls.normalize(self.dest_root))

    @cached_property
    def options_hash(self) -> str:
        """A hash of the settings that go into a job."""
        return digest(
            [self.defaults.model_dump(mode="json"), self.allow_hub, self.allow_unloadable]
        )

    @property
    def removes_exports(self) -> bool:
        return bool(self.keep or self.keep_best)

    def absolute(self) -> Self:
        roots = {"source_root": self.sources, "dest_root": self.exports}
        return self.parse(
            self.model_dump() | roots | {"defaults": self.defaults.absolute().model_dump()}
        )

    def inside(self, path: str) -> str:
        """Resolve a path, which may be relative to the source root and must lead under it."""
        url = urls.real(
            urls.normalize(urls.join(self.sources, path) if is_relative(path) else path)
        )
        if not urls.contains(self.sources, url):
            raise OptionError(f"{path} is outside the source root {self.sources}.")
        return url

    def name_of(self, source: str) -> str:
        return source.removeprefix(self.sources).strip("/")

    def records(self, kind: RecordKind) -> Records:
        return _records(self.exports, kind)

    def cache(self) -> Cache:
        return Cache(self.records("cache"))

    def write_down(self) -> None:
        """Leave the settings for `ckptflow status`, without the gate, which may hold a secret."""
        defaults = self.defaults.absolute().with_paths(redact)
        fields = self.model_dump(mode="json", exclude={"dest_root", "defaults"})
        fields["source_root"] = redact(self.sources)
        fields["defaults"] = defaults.model_dump(mode="json", exclude={"gate", "dask"})
        record = {"settings": fields, "options_hash": self.options_hash}
        if self.records("site").get(_SETTINGS) != record:
            self.records("site").put(_SETTINGS, record)

    @classmethod
    def read_back(cls, dest_root: str, source_root: str | None) -> Self:
        """Return the settings that the service last used with this destination root."""
        record = _records(urls.real(urls.normalize(dest_root)), "site").get(_SETTINGS)
        if not record and not source_root:
            raise OptionError(
                f"No service has left its settings in {dest_root}.",
                "Check --dest-root, or give --source-root too.",
            )
        roots = {"dest_root": dest_root} | ({"source_root": source_root} if source_root else {})
        site = cls.parse(record.get("settings", {}) | roots, f"the settings in {dest_root}")
        if record:
            vars(site)["options_hash"] = record["options_hash"]  # which counts the gate in
        return site


def _records(dest_root: str, kind: RecordKind) -> Records:
    if hub_urls.parse(dest_root):  # each record would be a commit, and would show private paths
        store(dest_root)  # raises a helpful error if huggingface_hub is missing
        from ckptcore.storage.hub import local_folder

        dest_root = local_folder(dest_root, "records")
    return Records(urls.join(dest_root, f".ckptflow-{kind}"))


def is_relative(path: str) -> bool:
    return not urls.protocol(path) and not path.startswith("/")


def source_in(payload: str) -> str:
    """Return a payload's source for names and messages, even if the payload is wrong."""
    try:
        return Payload.read(payload).source
    except OptionError:
        return "a malformed event"
