"""The artifacts of a run: live progress, and a report of how it ended."""

import base64
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import cast
from uuid import UUID

from prefect import get_client
from prefect.artifacts import create_markdown_artifact, create_progress_artifact
from prefect.client.schemas.actions import ArtifactUpdate

from ckptcore.errors import redact
from ckptcore.stages.result import Result
from ckptcore.stages.rounding import Rounding
from ckptcore.text import literal as as_code
from ckptcore.util.periodic import every
from ckptcore.util.sizes import format_size
from ckptcore.workspace.run import Run
from ckptflow.tasks.reporting.picture import ranks_to_files

_MAX_ROWS = 64
_PROGRESS_SECONDS = 2
_SHARE = {
    "write": (2, 78),
    "check": (80, 0),
    "consolidate": (80, 0),
    "verify": (80, 10),
    "evaluate": (90, 9),
    "gate": (99, 0),
    "publish": (99, 0),
}
_LEVELS = {
    "reload": "every stored byte read back as written, through the format's reader",
    "source": "read back, and equal to the source as torch loads it",
    "model": "read back as written, and run by transformers",
}


def literal(text: object, in_table: bool = False) -> str:
    return as_code(redact(str(text)), in_table)


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    listed = list(rows)
    lines = [header, ["---"] * len(header), *listed[:_MAX_ROWS]]
    more = f"\n\n... and {len(listed) - _MAX_ROWS} more." if len(listed) > _MAX_ROWS else ""
    return "\n".join(f"| {' | '.join(line)} |" for line in lines) + more


def image(description: str, svg: str) -> str:
    """Return Markdown that shows an SVG. The UI removes an `<svg>` element, but not a data URI."""
    return f"![{description}](data:image/svg+xml;base64,{base64.b64encode(svg.encode()).decode()})"


def post(key: str, description: str, *sections: str) -> None:
    create_markdown_artifact("\n\n".join(sections), key=key, description=description)


def report(result: Result) -> None:
    saved, ranks = result.savings, "1 rank" if result.ranks == 1 else f"{result.ranks} ranks"
    facts = [
        ("Source", f"{literal(result.source, True)} ({result.format}, {ranks})"),
        ("Export", f"{literal(result.dest, True)} ({result.to}, {format_size(result.size)})"),
        *(("Plan", literal(note, True)) for note in result.notes),
        *(("Warning", literal(warning, True)) for warning in result.warnings),
        (
            "Dedup",
            f"saved {format_size(saved.replica_bytes)} of replicas and "
            f"{format_size(saved.tied_bytes)} of tied weights",
        ),
        *([("Resumed", f"{result.kept} files kept from an earlier run")] if result.kept else []),
        ("Model", result.about_model),
        ("Verified", _LEVELS[str(result.verified)]),
        *([("Reference", literal(result.reference.detail, True))] if result.reference else []),
        *([("Gate", "passed")] if result.gate is not None else []),
        *((literal(name, True), f"{value:.6g}") for name, value in result.metrics.items()),
    ]
    stages = [
        (
            stage,
            f"{seconds:.2f} s",
            f"{format_size(result.size / seconds)}/s" if stage in ("write", "verify") else "",
        )
        for stage, seconds in result.seconds.items()
    ]
    files = [
        (literal(f.name, True), format_size(f.size), str(f.tensors or "")) for f in result.files
    ]
    title = "Published" if result.status == "published" else "Already exported"
    caveat = ", with warnings" if result.warnings else ""
    caveat = ", but it does not load" if result.loads is False else caveat
    post(
        "export-report",
        f"{title}: {result.tensors} tensors, {format_size(result.size)}, verified{caveat}",
        f"# {title} and verified{caveat}",
        table(("What", "Result"), facts),
        *_gate_output(result.gate),
        *([_errors(result.quantization)] if result.quantization else []),
        image("Source ranks and output files", ranks_to_files(result)),
        table(("Stage", "Time", "Rate"), stages),
        table(("File", "Size", "Tensors"), files),
    )


def _errors(rounding: Rounding) -> str:
    rows = [(literal(name, True), f"{error:.2%}") for name, error in rounding.worst.items()]
    overall = f"All {rounding.tensors} tensors", f"{rounding.relative_error:.2%}"
    return table(("Quantized, with the worst", "Relative error"), [overall, *rows])


def _gate_output(output: str | None) -> list[str]:
    fence = "`" * max([2, *map(len, re.findall("`+", output or ""))]) + "`"
    return ["## The gate's output", f"{fence}text\n{output}\n{fence}"] if output else []


def report_failure(source: str, cause: str, gate_output: str | None) -> None:
    sections = ("# Failed", literal(cause), f"Source: {literal(source)}", "Nothing was published.")
    post("export-failure", f"Failed: {literal(cause[:300])}", *sections, *_gate_output(gate_output))


@contextmanager
def live_progress(run: Run) -> Iterator[None]:
    """Show the progress of `run` in an artifact while the block lasts."""
    artifact = cast(UUID, create_progress_artifact(0, key="export-progress", description="plan"))

    def update(percent: float, text: str) -> None:
        # A busy server must not fail the export.
        with suppress(Exception), get_client(sync_client=True) as client:
            client.update_artifact(artifact, ArtifactUpdate(data=percent, description=text))

    def follow() -> None:
        stage, done, total = run.progress()
        base, share = _SHARE.get(stage, (1, 0))
        amount = f": {format_size(done)} of {format_size(total)}" if total else ""
        update(base + share * done / max(total, 1), stage + amount)

    with every(_PROGRESS_SECONDS, follow):
        yield
    update(100, "done")
