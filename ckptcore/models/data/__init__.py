"""The base of what the data files of this package are read into."""

import tomllib
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict

FOLDER = Path(__file__).parent

Several = Annotated[
    tuple[str, ...], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)
]


class Data(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)


def files_in(folder: str) -> dict[str, Path]:
    return {path.stem: path for path in sorted((FOLDER / folder).glob("*.toml"))}


def read_toml(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        return tomllib.load(file)
