"""Prefect's connection settings, read from where Prefect reads them but without importing it."""

import os
import tomllib
from pathlib import Path
from typing import Any


def prefect_home() -> Path:
    return Path(os.environ.get("PREFECT_HOME", "~/.prefect")).expanduser()


def api_setting(name: str) -> str | None:
    """`url`, `key` or `auth_string`, in Prefect's order of precedence."""
    variable = f"PREFECT_API_{name.upper()}"
    if variable in os.environ:
        return os.environ[variable] or None
    profiles = _toml(os.environ.get("PREFECT_PROFILES_PATH") or prefect_home() / "profiles.toml")
    active = os.environ.get("PREFECT_PROFILE") or profiles.get("active")
    value = (
        _dotenv().get(variable)
        or _toml("prefect.toml").get("api", {}).get(name)
        or _toml("pyproject.toml").get("tool", {}).get("prefect", {}).get("api", {}).get(name)
        or profiles.get("profiles", {}).get(active, {}).get(variable)
    )
    return str(value) if value else None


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
