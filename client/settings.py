"""Prefect's connection settings, read from where Prefect reads them but without importing it."""

import os
import tomllib
from pathlib import Path
from typing import Any

EMBEDDED = "CKPTFLOW_EMBEDDED_SERVER"  # set while the API's address is an embedded server's


def prefect_home() -> Path:
    return Path(os.environ.get("PREFECT_HOME", "~/.prefect")).expanduser()


def api_setting(name: str) -> str | None:
    """Return a setting of the API, such as `url`, `key` or `auth_string`."""
    return str(value) if (value := setting("api", name)) else None


def setting(*path: str) -> Any:
    """Look a setting up in Prefect's order of precedence. `path` is its key in prefect.toml."""
    variable = "_".join(("prefect", *path)).upper()
    if variable in os.environ:
        return os.environ[variable]
    profiles = _toml(os.environ.get("PREFECT_PROFILES_PATH") or prefect_home() / "profiles.toml")
    active = os.environ.get("PREFECT_PROFILE") or profiles.get("active")
    return (
        _dotenv().get(variable)
        or _at(_toml("prefect.toml"), *path)
        or _at(_toml("pyproject.toml"), "tool", "prefect", *path)
        or _at(profiles, "profiles", active, variable)
    )


def _at(table: Any, *keys: str | None) -> Any:
    for key in keys:
        table = table.get(key) if isinstance(table, dict) else None
    return table


def _toml(path: str | Path) -> dict[str, Any]:
    try:
        return tomllib.loads(Path(path).read_text("utf-8-sig"))
    except (OSError, ValueError):
        return {}


def _dotenv() -> dict[str, str]:
    try:
        lines = Path(".env").read_text("utf-8-sig").splitlines()
    except (OSError, ValueError):
        return {}
    pairs = (line.strip().removeprefix("export ").partition("=") for line in lines)
    return {key.strip(): value.strip().strip("'\"") for key, _, value in pairs}
