"""The names that flow runs have in the UI. No name shows a URL's password."""

from collections.abc import Callable

from prefect.runtime import flow_run

from ckptcore.errors import redact


def named_after_root(verb: str, root: str) -> Callable[[], str]:
    """Name a flow run after the field `root` of its site."""
    return lambda: f"{verb} {redact(str(dict(flow_run.parameters['site']).get(root)))}"
