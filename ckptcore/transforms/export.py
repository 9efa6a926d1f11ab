"""The pipeline: nine steps from a job to the export that it describes.

A step with nothing to do returns its input. No earlier step reads `--include`, `--exclude` or
`--rename`, so those options cannot turn a merge off or drop a tied head. The check reads them only
to tell a part that was asked for from a weight that is lost.
"""

from typing import NamedTuple

from ckptcore.checkpoint.checkpoint import Checkpoint
from ckptcore.formats.export import Export
from ckptcore.transforms.cast import cast
from ckptcore.transforms.check import Check, check
from ckptcore.transforms.config import configure
from ckptcore.transforms.context import Context
from ckptcore.transforms.filters import filter_names, rename
from ckptcore.transforms.load import load_source
from ckptcore.transforms.merge import merge
from ckptcore.transforms.names import name
from ckptcore.transforms.optimizer.move import find_optimizer, move_optimizer, with_masters
from ckptcore.transforms.quantize.apply import quantize
from ckptcore.transforms.rounded_merge import report_rounded_merge


class Conversion(NamedTuple):
    source: Checkpoint
    export: Export
    check: Check


def build_export(url: str, context: Context) -> Conversion:
    options = context.options
    source = load_source(url, context)
    optimizer = find_optimizer(source, context)
    source = with_masters(source, optimizer)
    model = merge(source, context)
    model = configure(model, source, context)
    export = name(model, source, context)
    export = move_optimizer(export, optimizer, model, source, options)
    export = filter_names(export, model, options)
    export = cast(export, model, options)
    export = rename(export, options)
    export = quantize(export, model, source, context)
    report_rounded_merge(export, options)
    return Conversion(source.checkpoint, export, check(export, model, source, options))
