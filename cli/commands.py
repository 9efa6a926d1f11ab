"""One function per command. Each imports what it needs, so that the others start fast."""

from argparse import Namespace
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from importlib.util import find_spec
from typing import Any

from ckptcore.errors import OptionError
from ckptcore.job.options import Job
from ckptflow.cli import output
from ckptflow.cli.flags import SERVE_OPTIONS


def _emit(args: Namespace, data: Any, lines: Callable[[Any], Iterable[str]]) -> None:
    if args.json:
        output.show_json(data)
    elif not getattr(args, "quiet", False):
        output.show(lines(data))


def _options_file(path: str | None) -> dict[str, Any]:
    if path is None:
        return {}
    from ckptcore.containers.documents import read_typed
    from ckptcore.storage.folder import Inputs

    return read_typed(path, Inputs())


def _job(args: Namespace) -> Job:
    flags = _given_flags(args)
    fields = {
        k: v for k, v in _options_file(args.config).items() if Job.key(k) not in flags
    } | flags
    if not {"source", "dest"} <= set(map(Job.key, fields)) and not args.config:
        raise OptionError("SOURCE or DEST is missing.", "See `ckptflow convert --help`.")
    return Job.parse(fields, f"{args.config} or the flags" if args.config else "the flags")


def _convert(args: Namespace) -> None:
    job = _job(args)
    from ckptcore.api import convert
    from ckptflow.cli.progress import progress

    showing = nullcontext() if args.quiet else progress(job.dest)
    if args.dry_run:
        result = convert.dry_run(job)
    elif args.direct:
        with showing:
            result = convert.convert(job)
    else:
        _require_prefect("convert", "`convert --direct` writes the same files without Prefect.")
        from ckptflow.service.launch import convert_through_prefect

        with showing:
            result = convert_through_prefect(job, (lambda line: None) if args.quiet else output.say)
    if args.json:
        output.show_json(result.public())
    elif not args.quiet:
        output.show(output.summary(result))
    elif args.dry_run:
        for warning in result.warnings:
            output.say(f"Warning: {warning}")


def _inspect(args: Namespace) -> None:
    from ckptcore.api.inspect import inspect
    from ckptflow.cli.inspection import inspection

    _emit(args, inspect(args.source), inspection)


def _verify(args: Namespace) -> None:
    from ckptcore.api.convert import verify_export

    files = verify_export(args.dest)["files"]
    found = {
        "status": "verified",
        "dest": args.dest,
        "files": len(files),
        "tensors": len({piece.name for file in files.values() for piece in file["tensors"]}),
        "size": sum(file["size"] for file in files.values()),
    }
    _emit(args, found, output.verification)


def _diff(args: Namespace) -> int:
    from ckptcore.api.diff import compare
    from ckptflow.cli.inspection import comparison

    found = compare(
        args.a,
        args.b,
        args.select,
        args.dequantize,
        assets=args.assets,
        source_names=args.source_names,
    )
    _emit(args, found, comparison)
    return 0 if found["equal"] else 1


def _given_flags(args: Namespace) -> dict[str, Any]:
    return {k: v for k, v in vars(args).items() if k in Job.model_fields and v is not None}


def _eval(args: Namespace) -> None:
    from ckptcore.api.evaluate import evaluate
    from ckptflow.cli.progress import layer_progress

    with layer_progress() as show:
        found = evaluate(args.source, args.against, _given_flags(args), show)
    _emit(args, found, output.evaluation)


def _families(args: Namespace) -> None:
    from ckptcore.api.families import list_families

    _emit(args, list_families(), output.families)


def _clean(args: Namespace) -> None:
    from ckptcore.workspace.leftovers import leftovers

    found = [leftover._asdict() for leftover in leftovers(args.root, args.remove)]
    _emit(args, {"leftovers": found}, output.leftovers)


def _notify(args: Namespace) -> None:
    from ckptflow.client.api import Api
    from ckptflow.client.events import PATIENCE_SECONDS, TRAINING_FINISHED, payload_of, send
    from ckptflow.client.following import Follower

    payload, api = payload_of(args.source, args.name, _options_file(args.config)), Api()
    follower = Follower(api, payload, PATIENCE_SECONDS) if args.wait else None
    event = send(api, TRAINING_FINISHED, payload, PATIENCE_SECONDS)
    sent = {"status": "delivered", "event": event, "source": payload["source"]}
    if follower is None:
        _emit(args, sent, output.delivery)
        return
    if not args.quiet:
        output.say(f"Prefect flow run: {follower.link()}")
    ending = follower.wait()
    ended = sent | {"status": "exported", "run": follower.link()} | ending._asdict()
    _emit(args, ended, lambda _: [str(ending)])


def _serve(args: Namespace) -> None:
    _require_prefect("serve")
    from ckptflow.intake.site import Site
    from ckptflow.service.serve import serve

    defaults = _options_file(args.config)
    flags = {key: value for key in SERVE_OPTIONS if (value := getattr(args, key)) is not None}
    defaults = {key: value for key, value in defaults.items() if Job.key(key) not in flags} | flags
    same_names = ("only", "skip", "refresh", "keep", "allow_hub", "allow_unloadable")
    fields = {name: getattr(args, name) for name in same_names}
    fields |= {
        "source_root": args.source_root,
        "dest_root": args.dest_root,
        "defaults": defaults,
        "keep_best": args.keep_best and dict(zip(("count", "metric"), args.keep_best, strict=True)),
        "newest_only": args.newest,
        "wait_seconds": args.wait,
        "settle_seconds": args.settle,
    }
    site = Site.parse(fields, f"{args.config} or the flags" if args.config else "the flags")
    serve(site, {"sweep": args.sweep, "audit": args.audit}, args.host, args.port, args.limit)


def _status(args: Namespace) -> None:
    from ckptcore.storage import store
    from ckptflow.intake.observation import Observer
    from ckptflow.intake.site import Site
    from ckptflow.intake.status import describe_runs

    site = Site.read_back(args.dest_root, args.source_root)
    if not store(site.sources).stat(site.sources):
        output.say(
            f"Warning: The source root {site.sources} is not there, so only exports are listed."
        )
    runs = describe_runs(site, Observer(site, site.cache()).observe_site({}))
    listed = [{"name": run.name, "steps": [step._asdict() for step in run.steps]} for run in runs]
    found = {"source_root": site.sources, "dest_root": site.exports, "runs": listed}
    _emit(args, found, lambda _: output.training_runs(runs))


def _require_prefect(command: str, instead: str = "") -> None:
    if find_spec("prefect") is None:
        raise OptionError(
            f"`ckptflow {command}` needs Prefect, which is not installed.",
            f"Install ckptflow with its `service` or `hf` extra. {instead}".rstrip(),
        )


def _demo(args: Namespace) -> None:
    _require_prefect("demo")
    from ckptflow.cli.demo import demo

    demo(args.folder)


def _completion(args: Namespace) -> None:
    import shtab

    from ckptflow.cli.arguments import build_parser

    print(shtab.complete(build_parser(paths=shtab.FILE)[0], args.shell))


_COMMANDS: dict[str, Callable[[Namespace], int | None]] = {
    "convert": _convert,
    "inspect": _inspect,
    "verify": _verify,
    "diff": _diff,
    "eval": _eval,
    "families": _families,
    "clean": _clean,
    "notify": _notify,
    "serve": _serve,
    "status": _status,
    "demo": _demo,
    "completion": _completion,
}


def run(args: Namespace) -> int:
    output.show_warnings()
    return _COMMANDS[args.command](args) or 0
