"""Opens a model for `diff` and `load_into`, through the same `load` as `convert`."""

from typing import Any

from ckptcore.errors import SourceError
from ckptcore.job.options import Options
from ckptcore.transforms.context import Context
from ckptcore.transforms.load import load_source


def reading_context(**options: Any) -> Context:
    return Context(Options.parse(options).absolute(), is_export=False)


def dequantize_if_supported(url: str, context: Context) -> Context:
    """The context that dequantizes `url`. An unsupported scheme is left as it is, with a note."""
    plain = context.with_options(dequantize=True)
    try:
        load_source(url, plain.with_options(select="all", source_names=None))
    except SourceError as error:
        context.report.note(str(error))
        return context
    return plain
