"""Each internal of Prefect that ckptflow uses, so that a release that moves one fails by name."""

import inspect
import re
from pathlib import Path
from pkgutil import resolve_name

import prefect
import pytest

ROOT = Path(__file__).parents[2]
# Each name, with the parameters that we pass.
INTERNALS = {
    "prefect.context:SyncClientContext.get_or_create": "",
    "prefect.context:TagsContext": "current_tags",
    "prefect.context:TagsContext.get": "",
    "prefect.events.worker:EventsWorker.drain_all": "timeout",
    "prefect.flow_engine:run_flow": "flow flow_run return_type",
    "prefect.logging.handlers:APILogWorker.drain_all": "timeout",
    "prefect.server.api.server:API_ROUTERS": "",
    "prefect.server.api.server:create_app": "ephemeral",
}


@pytest.mark.parametrize("name", INTERNALS)
def test_the_internal_is_where_it_was(name):
    found = resolve_name(name)
    if wanted := set(INTERNALS[name].split()):
        assert wanted <= set(inspect.signature(found).parameters)


@pytest.mark.parametrize("constant", ["SUSPENSION_LOGGER", "FINISHED_IN_STATE"])
def test_prefect_still_has_the_text(constant):
    text = resolve_name(f"ckptflow.tasks.prefect_internals:{constant}").removeprefix("prefect.")
    assert any(text in file.read_text() for file in Path(prefect.__file__).parent.rglob("*.py"))


def test_no_other_module_imports_an_internal():
    internal = re.compile(
        r"prefect\.(_\w+|utilities|server|flow_engine|events\.(worker|related)|logging\.handlers)\b"
        r"|SyncClientContext|TagsContext"
    )
    files = [
        file
        for name in ("cli", "flows", "service", "tasks")
        for file in ROOT.glob(f"{name}/**/*.py")
    ]
    assert [f.name for f in files if internal.search(f.read_text())] == ["prefect_internals.py"]
