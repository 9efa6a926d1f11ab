"""The command line's grammar. The flags of a job are made from its model."""

import argparse
from collections.abc import Iterable
from typing import Any, Literal, NoReturn, get_args, get_origin

from ckptcore.errors import OptionError, suggestion
from ckptcore.job.options import Options
from ckptcore.version import VERSION
from ckptflow.cli.flags import EVAL_OPTIONS, GROUPS, PLACEHOLDERS, SERVE_OPTIONS, flag_of
from ckptflow.cli.output import say

_EXIT_CODES = """exit codes:
  0  done                    3  the source is damaged, incomplete or unsupported
  1  diff found differences  4  verification failed
  2  wrong options           5  storage failed, or the destination is taken"""
_ABOUT = """Turn a sharded training checkpoint into a verified model.

  ckptflow inspect runs/llama/step-5000
  ckptflow convert runs/llama/step-5000 models/llama --dtype bf16"""
_CONVERT_EXAMPLES = """Convert a checkpoint, verify the result and publish it.

  ckptflow convert run/step-5000 models/llama --dtype bf16
  ckptflow convert run/ hf://me/llama --step latest --assets ORG/BASE
  ckptflow convert adapter/ models/tuned --base ORG/BASE
  ckptflow convert run/step-5000 resume/ --to deepspeed"""
_PATHS = ("PATH", "FILE", "DIR", "JOB.yaml", "OTHER", "A", "B")
_QUIET_COMMANDS = ("convert", "verify", "diff", "clean", "notify")


class _Parser(argparse.ArgumentParser):
    """Raises `OptionError`, and refuses a flag that is given twice with different values."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(formatter_class=argparse.RawDescriptionHelpFormatter, **settings)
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


def build_parser(paths: Any = None) -> tuple[argparse.ArgumentParser, Any]:
    """The parser and its commands. `paths` is how a shell is to complete a path."""
    parser = _Parser(prog="ckptflow", description=_ABOUT, epilog=_EXIT_CODES)
    parser.add_argument("--version", action="version", version=f"ckptflow {VERSION}")
    commands = parser.add_subparsers(title="commands", dest="command", metavar="COMMAND")

    def command(name: str, summary: str, **positional: str) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        for argument, text in positional.items():
            sub.add_argument(argument, metavar=argument.upper(), help=text)
        if name not in ("serve", "demo", "completion"):
            _add_output_flags(sub, name)
        return sub

    summary = _CONVERT_EXAMPLES.partition("\n")[0]
    _convert(commands.add_parser("convert", help=summary, allow_abbrev=False, add_help=False))
    command("inspect", "Show what a checkpoint or a run holds.", source="A path, URL or Hub id.")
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
    _add_options(run, EVAL_OPTIONS)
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
    completion = command("completion", "Print a script for the shell's tab completion.")
    completion.add_argument("shell", choices=("bash", "zsh"))
    for sub in commands.choices.values() if paths else ():
        for action in sub._actions:
            _offer_values(action, paths)
    return parser, commands


def _offer_values(action: Any, paths: Any) -> None:
    field = Options.model_fields.get(action.dest)
    if choices := field and _literals(field.annotation):
        action.choices = choices
    elif not action.choices and (not action.option_strings or action.metavar in _PATHS):
        action.complete = paths


def _literals(kind: Any) -> list[str]:
    if get_origin(kind) is Literal:
        return list(get_args(kind))
    return [choice for inner in get_args(kind) for choice in _literals(inner)]


def _add_output_flags(parser: Any, command: str) -> None:
    parser.add_argument("--json", action="store_true", help="Print one JSON object.")
    if command in _QUIET_COMMANDS:
        parser.add_argument(
            "-q", "--quiet", action="store_true", help="Print only warnings and errors."
        )


def parse(arguments: list[str]) -> argparse.Namespace:
    parser, commands = build_parser()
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
    sub: argparse.ArgumentParser = commands.choices[name]
    parsed, unknown = sub.parse_known_intermixed_args(rest, argparse.Namespace(command=name))
    if unknown:
        hint = suggestion(unknown[0], (f for action in sub._actions for f in action.option_strings))
        raise OptionError(f"Unexpected: {unknown[0]}.", f"{hint} See `{sub.prog} --help`.".lstrip())
    return parsed


def _convert(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s SOURCE DEST [options]"
    parser.description, parser.epilog = _CONVERT_EXAMPLES, _EXIT_CODES
    groups = {title: parser.add_argument_group(title) for title in GROUPS}
    add = groups["The common case"].add_argument
    add("source", nargs="?", metavar="SOURCE", help="The checkpoint: a path, a URL or a Hub id.")
    add("dest", nargs="?", metavar="DEST", help="The folder to create, or hf://ORG/NAME.")
    add("--direct", action="store_true", help="Run in this process, without Prefect.")
    add("--dry-run", action="store_true", help="Show what would be written, and write nothing.")
    for title, names in GROUPS.items():
        _add_options(groups[title], names)
    add = groups["Run"].add_argument
    add("--config", metavar="JOB.yaml", help="Options from YAML, JSON or TOML. Flags win.")
    _add_output_flags(groups["Run"], "convert")
    add("-h", "--help", action="help", help="Show this help.")


def _add_options(parser: Any, names: Iterable[str]) -> None:
    for name in names:
        field = Options.model_fields[name]
        settings: dict[str, Any] = {"metavar": PLACEHOLDERS.get(name, "PATH")}
        if field.annotation is bool:
            settings = {"action": _Switch}
        elif get_origin(field.annotation) is tuple:
            settings["action"] = "append"
        parser.add_argument(flag_of(name), dest=name, help=field.description, **settings)


def _serve(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s --source-root A --dest-root B [options]"
    add = parser.add_argument_group("The common case").add_argument
    add("--source-root", required=True, metavar="A", help="Nothing outside it is read.")
    add(
        "--dest-root",
        required=True,
        metavar="B",
        help="Exports go to B/name. It may be hf://ORG/NAME.",
    )
    add("--config", metavar="FILE", help="The site's defaults for job options.")
    add("--port", type=int, default=4200, help="Of the server it starts, if none is configured.")
    add(
        "--host",
        default="127.0.0.1",
        help="Its address. Beyond loopback, set PREFECT_API_AUTH_STRING.",
    )
    add = parser.add_argument_group("Choose what to export and keep").add_argument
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
    _add_options(checks := parser.add_argument_group("Check and publish"), SERVE_OPTIONS)
    add = checks.add_argument
    add("--allow-unloadable", action="store_true", help="Publish exports that do not load.")
    add(
        "--allow-hub",
        action="append",
        metavar="GLOB",
        help="Hub ids that runs and events may name.",
    )
    add = parser.add_argument_group("Run").add_argument
    add("--wait", type=float, metavar="SECONDS", help="For an unfinished checkpoint (300).")
    add("--settle", type=float, metavar="SECONDS", help="For which files must be at rest (5).")
    add("--limit", type=int, default=2, metavar="N", help="Flow runs at a time (2).")
