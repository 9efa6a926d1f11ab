"""The command line's grammar. The flags of a job are made from its model."""

import argparse
from collections.abc import Iterable
from typing import Any, NoReturn, get_args, get_origin

from ckptcore.errors import OptionError, suggestion
from ckptcore.job.options import Options
from ckptcore.job.schemes import RECIPES
from ckptcore.version import VERSION
from ckptflow.cli.output import say

_PLACEHOLDERS = {
    "select": "model|all|PREFIX",
    "names": "published|live|stored|torchtitan[-0.4]",
    "keep_dtype": "GLOB",
    "set": "KEY=VALUE",
    "include": "GLOB",
    "exclude": "GLOB",
    "rename": "REGEX=NEW",
    "dtype": "bf16|fp16|fp32",
    "quantize": "|".join(RECIPES),
    "layer_keys": "stacked|per-layer",
    "layer_spec": "te|local",
    "max_shard_size": "SIZE",
    "memory": "SIZE",
    "average": "PATH[:WEIGHT]",
    "average_last": "N",
    "lora_alpha": "ALPHA",
    "assets": "DIR",
    "source_names": "FILE",
    "step": "latest|best|N",
    "group_size": "N",
    "ranks": "N",
    "workers": "N",
    "dask": "ADDRESS|slurm[:N]",
    "gate": "COMMAND",
    "gate_timeout": "SECONDS",
    "text": "FILE",
    "window": "N",
    "max_loss": "X",
    "max_kl": "X",
    "device": "cpu|cuda",
}
# How a model is run, and the options of a job that say what its model is.
_EVAL_OPTIONS = (
    *("text", "window", "device", "workers", "memory"),
    *("select", "source_names", "step", "assets", "prefer_assets", "run_folder", "set"),
    *("ignore_setting", "dequantize", "base", "lora", "lora_alpha"),
    *("diff", "average", "average_last"),
)
SERVE_OPTIONS = ("gate", "gate_timeout", "verify", "text", "max_loss", "max_kl", "device")
_EXIT_CODES = (
    "Exit codes: 0 done; 1 diff found differences; 2 wrong options; 3 source damaged, incomplete "
    "or unsupported; 4 verification failed; 5 storage failed, or the destination is taken."
)


class _Parser(argparse.ArgumentParser):
    """Raises `OptionError`, and refuses a flag that is given twice with different values."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self.register("action", None, _SingleValue)

    def error(self, message: str) -> NoReturn:
        raise OptionError(f"{message}.", f"See `{self.prog} --help`.")


class _SingleValue(argparse.Action):
    """Stores a value. argparse's own action would drop an earlier value in silence."""

    _earlier: Any = None

    def __call__(self, parser: Any, namespace: Any, value: Any, flag: str | None = None) -> None:
        if flag and self._earlier not in (None, value):
            raise OptionError(
                f"{flag} is given twice, as {self._earlier!r} and as {value!r}.",
                "It takes one value, so give it once.",
            )
        self._earlier = value
        setattr(namespace, self.dest, value)


class _Switch(argparse.BooleanOptionalAction):
    """A flag with a `--no-` form. If both forms are given the later one holds, with a warning."""

    _earlier: str | None = None

    def __call__(self, parser: Any, namespace: Any, value: Any, flag: str | None = None) -> None:
        if self._earlier not in (None, flag):
            say(f"Warning: {flag} cancels the earlier {self._earlier}.")
        self._earlier = flag
        super().__call__(parser, namespace, value, flag)


def parse(arguments: list[str]) -> argparse.Namespace:
    parser = _Parser(
        prog="ckptflow",
        description="Turn a sharded training checkpoint into a verified model.",
        epilog=_EXIT_CODES,
    )
    parser.add_argument("--version", action="version", version=f"ckptflow {VERSION}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")

    def command(name: str, summary: str, **positional: str) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        for argument, text in positional.items():
            sub.add_argument(argument, metavar=argument.upper(), help=text)
        if name not in ("serve", "demo"):
            sub.add_argument("--json", action="store_true", help="Print one JSON object.")
        return sub

    _convert(command("convert", "Convert a checkpoint, verify the result and publish it."))
    command("inspect", "Show what a checkpoint holds.", source="A path or URL.")
    command("verify", "Check an export against its manifest.", dest="A path or URL.")
    diff = command("diff", "Compare two checkpoints of any formats.", a="One.", b="The other.")
    diff.add_argument(
        "--select", default="model", metavar="model|all|PREFIX", help="As in convert."
    )
    diff.add_argument("--assets", metavar="DIR", help="The config, for a side that has none.")
    diff.add_argument("--source-names", metavar="FILE", help="A naming file for the names of A.")
    diff.add_argument(
        "--dequantize",
        action="store_true",
        help="Compare plain weights, even if both are quantized.",
    )
    run = command("eval", "Run a checkpoint's model, in constant memory.", source="A path or URL.")
    run.add_argument("--against", metavar="OTHER", help="Compare the output with this model's.")
    _add_options(run, _EVAL_OPTIONS)
    command("families", "List the model types, and the trainers' names that each one has.")
    clean = command(
        "clean",
        "List the staging data of interrupted runs.",
        root="A destination, or a folder above.",
    )
    clean.add_argument("--remove", action="store_true", help="Remove what no live run is using.")
    _serve(command("serve", "Convert on training.finished events and on a schedule."))
    status = command("status", "List the steps of each training run, and what became of them.")
    status.add_argument("--dest-root", required=True, metavar="B", help="As `serve` has it.")
    status.add_argument("--source-root", metavar="A", help="By default, the one `serve` last had.")
    notify = command("notify", "Tell `serve` that a checkpoint is done.", source="A path or URL.")
    notify.add_argument("--name", help="The export's name. By default, the path under the root.")
    notify.add_argument("--config", metavar="FILE", help="Job options to send with the event.")
    notify.add_argument(
        "--wait", action="store_true", help="Follow the run, and end with the export's exit code."
    )
    demo = command("demo", "Train a tiny model, and watch an event turn it into a verified export.")
    demo.add_argument("--folder", default="ckptflow-demo", help="Where it works (%(default)s).")

    if not arguments:
        parser.print_help()
        parser.exit(2)
    name, *rest = arguments
    if name not in commands.choices:
        if name.startswith("-"):
            parser.parse_args([name])  # --help and --version end here
        hint = suggestion(name, commands.choices)
        raise OptionError(f"{name} is no command.", f"{hint} See `ckptflow --help`.".lstrip())
    # Intermixed, so that flags may stand between SOURCE and DEST.
    sub = commands.choices[name]
    parsed, unknown = sub.parse_known_intermixed_args(rest, argparse.Namespace(command=name))
    if unknown:
        hint = suggestion(unknown[0], (f for action in sub._actions for f in action.option_strings))
        raise OptionError(f"Unexpected: {unknown[0]}.", f"{hint} See `{sub.prog} --help`.".lstrip())
    return parsed


def _convert(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    parser.epilog = _EXIT_CODES
    add("source", nargs="?", metavar="SOURCE", help="The checkpoint: a path or an fsspec URL.")
    add("dest", nargs="?", metavar="DEST", help="The folder to create: a path or an fsspec URL.")
    add("--direct", action="store_true", help="Run the stages in this process, without Prefect.")
    add("--dry-run", action="store_true", help="Show what would be written, and write nothing.")
    add("--config", metavar="JOB.yaml", help="Options from YAML, JSON or TOML. Flags win.")
    _add_options(parser, Options.model_fields)


def _add_options(parser: argparse.ArgumentParser, names: Iterable[str]) -> None:
    for name in names:
        field = Options.model_fields[name]
        kind: Any = field.annotation
        settings: dict[str, Any] = {"metavar": _PLACEHOLDERS.get(name, "PATH")}
        if kind is bool:
            settings = {"action": _Switch}
        elif get_origin(kind) is tuple:
            settings["action"] = "append"
        elif get_args(kind) and all(isinstance(choice, str) for choice in get_args(kind)):
            settings["metavar"] = "|".join(get_args(kind))
        parser.add_argument(f"--{name.replace('_', '-')}", help=field.description, **settings)


def _serve(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--source-root", required=True, metavar="A", help="Nothing outside it is read.")
    add("--dest-root", required=True, metavar="B", help="Exports go to B/name.")
    add("--port", type=int, default=4200, help="Of the server it starts, if none is configured.")
    add("--config", metavar="FILE", help="The site's defaults for job options.")
    add("--sweep", metavar="WHEN", help="Seconds, a cron line or `off` (900).")
    add("--audit", metavar="WHEN", help="Likewise (Sundays at 03:00 UTC).")
    add("--newest", action="store_true", help="Sweep only the newest checkpoint of each run.")
    add("--only", action="append", metavar="GLOB", help="Sweep only these paths under A.")
    add("--skip", action="append", metavar="GLOB", help="Do not sweep these paths under A.")
    add("--refresh", action="store_true", help="Replace an export whose source or options changed.")
    add("--keep", type=int, metavar="N", help="Remove all but the newest N exports of each run.")
    add(
        "--keep-best",
        nargs=2,
        metavar=("N", "METRIC"),
        help="Keep the N best exports by a metric, such as loss, beside the newest. "
        "min:METRIC and max:METRIC say which way is better.",
    )
    _add_options(parser, SERVE_OPTIONS)
    add("--allow-unloadable", action="store_true", help="Publish exports that do not load.")
    add(
        "--allow-hub",
        action="append",
        metavar="GLOB",
        help="Hub ids that runs and events may name.",
    )
    add("--wait", type=float, metavar="SECONDS", help="For an unfinished checkpoint (300).")
    add("--settle", type=float, metavar="SECONDS", help="For which files must be at rest (5).")
    add("--limit", type=int, default=2, metavar="N", help="Flow runs at a time (2).")
