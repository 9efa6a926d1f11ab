"""Refuses a run that has a setting of unknown effect, unless `--ignore-setting` names it."""

from ckptcore.checkpoint.settings import TrainerSettings
from ckptcore.errors import SourceError, some
from ckptcore.report import Report
from ckptcore.transforms.context import Context

_MOST_LISTED = 500  # the user needs every name, and a fork can add hundreds


def judge_unknown_settings(
    settings: TrainerSettings, url: str, context: Context, report: Report
) -> None:
    """`diff` and `load_into` publish no config, so they only warn."""
    if not (unknown := settings.unknown_settings()):
        return
    ignored = {name.strip() for text in context.options.ignore_setting for name in text.split(",")}
    refused = [name for name in unknown if name not in ignored]
    if refused and context.is_export:
        raise SourceError(
            f"{url} was trained with settings that ckptflow does not know: {some(refused)}. They "
            "may change what the model computes.",
            "Look them up in the trainer. If none of them changes the forward pass or the layout "
            f"of the weights, pass: --ignore-setting {','.join(refused[:_MOST_LISTED])}",
        )
    report.warn(
        f"These settings of {url} are unknown and were ignored: {some(unknown, _MOST_LISTED)}. If "
        "any of them changes the forward pass, this is not the model that was trained."
    )
