"""Checks names and shapes against the class that transformers or diffusers builds.

The class is built in a child process, which runs `empty_model.py`.
"""

import time
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

from ckptcore.checkpoint.config import Config
from ckptcore.errors import OptionError, SourceError, VerificationError
from ckptcore.models.architecture import identify
from ckptcore.models.check.judge import judge
from ckptcore.models.check.request import OTHER_CONFIG, Basis, CheckRequest, CheckResult, Mismatches
from ckptcore.models.config.restate import is_of_diffusers
from ckptcore.models.names.pretrained import OLD_BUFFERS, OLD_ENDINGS
from ckptcore.report import Message
from ckptcore.util import child

_PATIENCE_SECONDS = 600  # the largest models take under one minute


def check_by_class(request: CheckRequest, raise_if_stopped: Callable[[], None]) -> CheckResult:
    """Raises if the export is refused, or if the check should have run and could not."""
    name = request.class_name
    library: Basis = "diffusers" if is_of_diffusers(request.config) else "transformers"
    if absent := [package for package in (library, "torch") if find_spec(package) is None]:
        reply: dict[str, Any] = {"not_installed": f"{absent[0]} is not installed"}
    else:
        reply = _ask(request, library, raise_if_stopped)
    if "not_installed" in reply:
        cause = f"The names and shapes of this {name} are unchecked: {reply['not_installed']}."
        remedy = f"To have them checked, install a {library} that can build this class."
        return CheckResult(warnings=[Message(cause, "" if request.is_custom else remedy)])
    if "rejected" in reply:
        cause = f"{library} cannot build {name} from config.json: {reply['rejected']}."
        if not (request.is_lenient or request.is_custom):
            raise SourceError(cause, f"Correct the value with --set. {OTHER_CONFIG}")
        return CheckResult(loads=None if request.is_custom else False, warnings=[Message(cause)])
    found = [_mismatches(**fields) for fields in reply["mismatches"]]
    return judge(request, library, found[0], found[-1], {})


def list_parameters(config: Config) -> list[str]:
    """The parameters of the config's class in their order, which only transformers knows."""
    function, name = "ckptcore.models.check.empty_model:parameter_names", identify(config).name
    try:
        return list(child.call(function, dict(config), name, raise_if_stopped=lambda: None))
    except child.ChildFailed as error:
        raise OptionError(
            f"transformers must say in which order {name} has its parameters, and cannot: {error}.",
            "Install torch and the transformers that the run will use.",
        ) from error


def _ask(request: CheckRequest, library: str, raise_if_stopped: Callable[[], None]) -> Any:
    deadline = time.monotonic() + _PATIENCE_SECONDS

    def raise_if_late() -> None:
        raise_if_stopped()
        if time.monotonic() > deadline:
            raise child.ChildFailed("its process gave no answer")

    function = "ckptcore.models.check.empty_model:answer"
    try:
        return child.call(function, _question(request, library), raise_if_stopped=raise_if_late)
    except child.ChildFailed as error:
        raise VerificationError(
            f"The check of this {request.class_name} could not run: {error}.",
            f"See that the machine has memory to spare, and that {library} can be imported.",
        ) from error


def _question(request: CheckRequest, library: str) -> dict[str, Any]:
    return request.model_dump(include={"config", "class_name"}) | {
        "library": library,
        "models": [
            each.model_dump(mode="json") for each in (request.whole, request.written) if each
        ],
        "old_endings": OLD_ENDINGS,
        "old_buffers": OLD_BUFFERS,
    }


def _mismatches(misshapen: dict[str, Any], **fields: Any) -> Mismatches:
    pairs = {name: (tuple(found), tuple(wanted)) for name, (found, wanted) in misshapen.items()}
    return Mismatches(misshapen=pairs, **fields)
