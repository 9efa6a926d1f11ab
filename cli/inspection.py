"""What `inspect` and `diff` print. Layers and experts are folded, so that it stays short."""

import json
import shlex
from collections.abc import Iterable, Iterator
from math import prod
from typing import Any

from ckptcore.checkpoint.names import INDEX, natural_key
from ckptcore.checkpoint.optimizer.names import is_optimizer_state
from ckptcore.util.sizes import format_size
from ckptflow.cli.output import count

_PATTERNS, _MODULES, _KEYS, _STEPS = 60, 10, 20, 12  # the most lines of each kind


def inspection(found: dict[str, Any]) -> Iterator[str]:
    if steps := list(found["steps"].items()):
        yield f"A run of {count(len(steps), 'step')}:"
        yield from (f"  {step}  {', '.join(places)}" for step, places in steps[-_STEPS:])
        yield from _more(len(steps) - _STEPS)
    ranks, files = count(found["ranks"], "rank"), count(found["files"], "file")
    yield f"{found['source']}: {found['format']}, {ranks}, {files}"
    if found["details"]:
        yield ", ".join(f"{name} {value}" for name, value in found["details"].items())
    tensors, values = found["tensors"], count(len(found["values"]), "other value")
    yield f"{count(len(tensors), 'tensor')} of {format_size(found['size'])}, and {values}"
    yield from _tensor_table({n: t for n, t in tensors.items() if not is_optimizer_state(n)})
    yield from _optimizer(found["optimizer"], tensors)
    yield "By default, convert does this:"
    yield from (f"  {note}" for note in found["selection"]["notes"])
    yield from (f"Warning: {text}" for text in found["warnings"] if text not in found["lacks"])
    yield "To export it:"
    yield f"  {shlex.join(found['command'])}"
    verb = "fail" if found["is_refused"] else "warn"
    yield from (f"That command would {verb}: {text}" for text in found["lacks"])


def _tensor_table(tensors: dict[str, dict[str, Any]]) -> Iterator[str]:
    alike: dict[tuple[str, str], list[str]] = {}
    for name in sorted(tensors, key=natural_key):
        kind = f"{tensors[name]['dtype']} {tensors[name]['shape']}"
        alike.setdefault((INDEX.sub("#", name), kind), []).append(name)
    rows = [("", "Tensors", "Parameters", "Bytes", "")]
    rows += [_row(_pattern(names), names, tensors, kind) for (_, kind), names in alike.items()]
    rows = [*rows[: _PATTERNS + 1], _row("all", list(tensors), tensors, "")]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for name, *numbers, kind in rows:
        cells = map(str.rjust, numbers, widths[1:])
        yield f"  {name:{widths[0]}}  {'  '.join(cells)}  {kind}".rstrip()
    yield from _more(len(alike) - _PATTERNS)


def _row(
    title: str, names: list[str], tensors: dict[str, dict[str, Any]], kind: str
) -> tuple[str, str, str, str, str]:
    parameters = sum(prod(tensors[name]["shape"]) for name in names)
    size = sum(tensors[name]["size"] for name in names)
    return title, f"{len(names):,}", f"{parameters:,}", format_size(size), kind


def _pattern(names: list[str]) -> str:
    """One name for all, such as `layers.{0..31}.mlp.experts.{0..7}.w1`."""
    columns = zip(*map(INDEX.findall, names), strict=True)
    return INDEX.sub(lambda _: _range(next(columns)), names[0])


def _range(texts: Iterable[str]) -> str:
    numbers = sorted(set(texts), key=natural_key)
    if len(numbers) == 1:
        return numbers[0]
    if len(numbers) == int(numbers[-1]) - int(numbers[0]) + 1:
        return f"{{{numbers[0]}..{numbers[-1]}}}"
    return f"{{{','.join(numbers if len(numbers) < 5 else [*numbers[:2], '..', numbers[-1]])}}}"


def _optimizer(found: dict[str, Any] | None, tensors: dict[str, Any]) -> Iterator[str]:
    size = sum(tensor["size"] for name, tensor in tensors.items() if is_optimizer_state(name))
    if found and found["can_move"]:
        yield f"Optimizer: {found['kind']} at step {found['step']}. It can be moved."
        for number, group in enumerate(found["groups"]):
            yield f"  group {number}: {', '.join(f'{key} {value}' for key, value in group.items())}"
    elif found or size:
        yield f"Optimizer: {format_size(size)}. {found['reason'] if found else ''}".rstrip()


def comparison(found: dict[str, Any]) -> Iterator[str]:
    different, config = found["different"], found["config"]
    lone = {"A": found["only_in_a"], "B": found["only_in_b"]}
    verdict = "The weights are equal" if found["equal"] else "The weights differ"
    yield verdict + (f". The configs differ in {count(len(config), 'key')}." if config else ".")
    alone = sum(map(len, lone.values()))
    yield f"{found['identical']} identical, {len(different)} different, {alone} on one side only"
    yield from _most_different(different)
    for side, names in lone.items():
        alike: dict[str, list[str]] = {}
        for name in names:
            alike.setdefault(INDEX.sub("#", name), []).append(name)
        yield from (f"only in {side}  {_pattern(each)}" for each in list(alike.values())[:_KEYS])
        yield from _more(len(alike) - _KEYS)
    for key, (a, b) in list(config.items())[:_KEYS]:
        yield f"config     {key}: {json.dumps(a)[:60]} against {json.dumps(b)[:60]}"
    yield from _more(len(config) - _KEYS)
    yield from found["notes"]


def _most_different(different: dict[str, dict[str, Any]]) -> Iterator[str]:
    """Each module's worst tensor. Another shape is worse than any other value."""

    def badness(name: str) -> float:
        gap = different[name]["max_difference"]
        return float("inf") if gap is None else float(gap)

    worst: dict[str, str] = {}
    for name in sorted(different, key=badness, reverse=True):
        worst.setdefault(name.rpartition(".")[0] or name, name)
    for name in list(worst.values())[:_MODULES]:
        how = different[name]
        parts = [f"{a} against {b}" for a, b in (how["shapes"], how["dtypes"]) if a != b]
        if how["max_difference"] is not None:
            parts.append(f"largest difference {how['max_difference']:.6g}")
        yield f"differs    {name}: {', '.join(parts)}"
    yield from _more(len(worst) - _MODULES)


def _more(number: int) -> Iterator[str]:
    if number > 0:
        yield f"  ... and {number:,} more, which --json lists"
