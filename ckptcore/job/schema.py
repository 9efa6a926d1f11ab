"""The base class of the settings that users type. It is frozen, and refuses unknown keys."""

import re
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from ckptcore.errors import Invalid, OptionError, redact, remedy_of, suggestion


class Schema(BaseModel):
    # Built on first use: a run pays only for the models it needs.
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _tidy_keys(cls, data: Any) -> Any:
        """Read `max-shard-size` as `max_shard_size`, and drop the keys that have no value."""
        if not isinstance(data, dict):
            return data
        tidy: dict[str, Any] = {}
        for typed, value in data.items():
            key = cls.key(typed)
            if key not in cls.model_fields:
                raise Invalid(f"{typed!r} is no option.", suggestion(key, cls.model_fields).strip())
            if key in tidy and tidy[key] != value:
                raise ValueError(f"{key} is given twice, with different values")
            if value is not None:
                tidy[key] = value
        return tidy

    @staticmethod
    def key(typed: object) -> str:
        key = str(typed).strip().lower().lstrip("-").replace("-", "_")
        return "register_as" if key == "register" else key  # pydantic's classes have a `register`

    @classmethod
    def parse(cls, data: Any, origin: str = "the options") -> Self:
        """Validate `data`, or raise an `OptionError` that says what is wrong in `origin`."""
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            faults = error.errors()[:5]
            causes = "; ".join(map(_describe, faults))
            remedies = dict.fromkeys(
                remedy_of(fault.get("ctx", {}).get("error")) for fault in faults
            )
            raise OptionError(
                f"Wrong in {origin}: {causes}", " ".join(filter(None, remedies))
            ) from None


def _describe(fault: Any) -> str:
    where = ".".join(map(str, fault["loc"]))
    message = str(fault["msg"]).removeprefix("Value error, ")
    if fault["type"] not in ("value_error", "missing") and isinstance(fault["input"], str | int):
        message += f", not {redact(str(fault['input']))[:80]!r}"
    if fault["type"] == "literal_error":
        choices = re.findall("'([^']*)'", fault["ctx"]["expected"])
        message += f".{hint}" if (hint := suggestion(str(fault["input"]), choices)) else ""
    return f"{where}: {message}" if where else message
