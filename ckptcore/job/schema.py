"""The base of every model that people type: frozen, strict about keys, and clear when wrong."""

from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from ckptcore.errors import OptionError, suggestion


class Schema(BaseModel):
    # Built on first use: a run pays only for the models it needs.
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _tidy_keys(cls, data: Any) -> Any:
        """Take `max-shard-size` for `max_shard_size`, and a key without a value as not given."""
        if not isinstance(data, dict):
            return data
        tidy: dict[str, Any] = {}
        for typed, value in data.items():
            key = cls.key(typed)
            if key not in cls.model_fields:
                raise ValueError(f"{typed!r} is no option.{suggestion(key, cls.model_fields)}")
            if key in tidy and tidy[key] != value:
                raise ValueError(f"{key} is given twice, with different values")
            if value is not None:
                tidy[key] = value
        return tidy

    @staticmethod
    def key(typed: object) -> str:
        return str(typed).strip().lower().lstrip("-").replace("-", "_")

    @classmethod
    def parse(cls, data: Any, origin: str = "the options") -> Self:
        """Validate `data`, or raise an `OptionError` that says what is wrong in `origin`."""
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            faults = "; ".join(map(_describe, error.errors()[:5]))
            raise OptionError(f"Wrong in {origin}: {faults}") from None


def _describe(fault: Any) -> str:
    where = ".".join(map(str, fault["loc"]))
    message = str(fault["msg"]).removeprefix("Value error, ")
    if fault["type"] not in ("value_error", "missing") and isinstance(fault["input"], str | int):
        message += f", not {str(fault['input'])[:80]!r}"
    return f"{where}: {message}" if where else message
