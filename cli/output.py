"""What people read: results on standard output, warnings on standard error."""

import json
import logging
import math
import os
import sys
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import islice
from typing import TYPE_CHECKING, Any

from ckptcore.errors import redact
from ckptcore.text import one_line
from ckptcore.util.sizes import format_size

if TYPE_CHECKING:
    from ckptcore.stages.result import Result
    from ckptflow.intake.status import RunStatus

_PLANNED = 1000  # tensors that --dry-run shows: all of a large dense model's


def say(text: str) -> None:
    """Print one line on standard error."""
    print(one_line(redact(text)), file=sys.stderr, flush=True)


def show(lines: Iterable[str]) -> None:
    """Print a result on standard output."""
    _print("\n".join(one_line(redact(line)) for line in lines))


def show_json(data: Any) -> None:
    _print(json.dumps(_printable(data)))


def _printable(data: Any) -> Any:
    """Return `data` without passwords, and with text for the numbers that JSON lacks."""
    if isinstance(data, dict):
        return {_printable(key): _printable(value) for key, value in data.items()}
    if isinstance(data, list | tuple):
        return [_printable(item) for item in data]
    if isinstance(data, str):
        return redact(data) if "://" in data else data
    return str(data) if isinstance(data, float) and not math.isfinite(data) else data


def _print(text: str) -> None:
    try:
        print(text, flush=True)
    except BrokenPipeError:  # `| head` has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


class _Warnings(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(f"Warning: {record.getMessage()}")


@cache
def show_warnings() -> None:
    logger = logging.getLogger("ckptcore")
    logger.addHandler(_Warnings(logging.WARNING))
    logger.propagate = False


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def summary(result: "Result") -> Iterator[str]:
    files = len(result.weight_files)
    content = f"{count(result.tensors, 'tensor')}, {format_size(result.size)}"
    content += f" in {count(files, 'weight file')}"
    yield f"Source: {result.source} ({result.format}, {count(result.ranks, 'rank')})"
    yield from result.notes
    if result.loads is not None or result.checked != "nothing":
        yield f"Model: {result.about_model}"
    if result.status == "planned":
        yield from _contents(result.contents)
        yield from (f"Warning: {warning}" for warning in result.warnings)
        yield from (f"  {file.name}  {format_size(file.size)}" for file in result.files)
        yield f"Would write {result.dest}: {content}. Nothing was written."
        return
    saved = {"replicas": result.savings.replica_bytes, "tied weights": result.savings.tied_bytes}
    if parts := [f"{format_size(size)} of {what}" for what, size in saved.items() if size]:
        yield f"Dedup saved {' and '.join(parts)}"
    if result.quantization:
        yield f"Quantizing cost a {result.quantization}"
    if result.reference and result.reference.status != "unchecked":  # which is a warning
        yield result.reference.detail
    if result.gate is not None:
        yield from (f"gate: {line}" for line in result.gate.splitlines())
        yield "The gate has passed it"
    if result.metrics:
        yield "Metrics: " + ", ".join(
            f"{name} {value:.6g}" for name, value in result.metrics.items()
        )
    if result.kept:
        yield f"Resumed: kept {result.kept} of {count(files, 'file')} from an earlier run"
    seconds = sum(result.seconds.values())
    verb = "Published" if result.status == "published" else "Already exported:"
    yield f"{verb} {result.dest}: {content}, verified ({result.verified}) in {seconds:.1f} s"
    if result.registered:
        yield f"Registered {result.registered}"


def _contents(tensors: dict[str, dict[str, Any]]) -> Iterator[str]:
    for name, tensor in islice(tensors.items(), _PLANNED):
        yield f"  {name}  {tensor['dtype']} {tensor['shape']}"
    if len(tensors) > _PLANNED:
        yield f"  ... and {len(tensors) - _PLANNED:,} more, which --json lists"


def verification(found: dict[str, Any]) -> Iterator[str]:
    files = f"{count(found['files'], 'file')} of {format_size(found['size'])}"
    tensors = count(found["tensors"], "tensor")
    yield f"Verified {found['dest']}: {tensors}. Weights and side files are as written ({files})."


def evaluation(found: dict[str, Any]) -> Iterator[str]:
    yield from (f"Warning: {warning}" for warning in found["warnings"])
    tokens = found["tokens"]
    text = (
        f"{count(tokens, 'token')} of text" if tokens else "random tokens, for lack of a tokenizer"
    )
    yield f"Ran {found['source']} as {found['class']} on {text}. Its output is finite."
    if found["loss"] is not None:
        yield f"Loss {found['loss']:.4f}, perplexity {found['perplexity']:.2f}"
    if found["repeat_loss"] is not None:
        yield f"Loss on the repeat of a random sequence {found['repeat_loss']:.4f}"
    if not found["against"]:
        return
    yield f"Against {found['against']}:"
    if found["kl"] is not None:
        share = found["top_token_agreement"]
        yield f"  KL divergence {found['kl']:.4g}; {share:.1%} of the top tokens are equal"
    if first := found["first_difference"]:
        module = f" ({first['module']})" if first["module"] else ""
        size = f"{first['relative_error']:.2%}"
        yield f"  They part at {first['part']}{module}, which differs by {size}"
    else:
        yield "  No layer differs by more than rounding"


def families(found: dict[str, Any]) -> Iterator[str]:
    rows = [["model_type", *found["namings"]]]
    for name, namings in found["families"].items():
        rows.append([name, *(", ".join(ways) or "-" for ways in namings.values())])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "  ".join(map(str.ljust, row, widths)).rstrip()


def delivery(found: dict[str, Any]) -> Iterator[str]:
    source = found["source"]
    yield f"Delivered event {found['event']} for {source}. The Prefect UI shows how its run ends."
    if not os.path.isabs(source) and "://" not in source:
        yield "There is no such path here, so the service looks for it under its source root."


def training_runs(runs: "list[RunStatus]") -> Iterator[str]:
    for run in runs:
        yield run.name
        width = max(len(step.name) for step in run.steps)
        for step in run.steps:
            details = [mark for mark, has in (("latest", step.latest), ("best", step.best)) if has]
            details += [f"{name}={value:.5g}" for name, value in step.metrics.items()]
            details += [f"at {step.dest}"] if run.is_named_otherwise(step) else []
            details.append(f"{step.cause} {step.remedy}")
            yield f"  {step.name:{width}}  {step.state:9}  {'  '.join(details)}".rstrip()
    if not runs:
        yield "No checkpoints, and no exports."


def leftovers(found: dict[str, Any]) -> Iterator[str]:
    for each in found["leftovers"]:
        yield f"{each['state']:11} {format_size(each['size']):>8}  {each['staging']}"
    if not found["leftovers"]:
        yield "No staging data."
    elif any(each["state"] == "abandoned" for each in found["leftovers"]):
        yield "Run the same convert again to resume, or pass --remove."
    if any(each["state"] == "unpublished" for each in found["leftovers"]):
        yield "Unpublished data is a model's only copy, which --remove moves to a free destination."
