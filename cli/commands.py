"""One function per command. Each imports what it needs, so that none pays for another."""

from argparse import Namespace
from collections.abc import Callable, Iterable
from typing import Any

from ckptcore.errors import OptionError
from ckptcore.job.options import Job
from ckptflow.cli import output


def _emit(args: Namespace, data: Any, lines: Callable[[Any], Iterable[str]]) -> None:
    if args.json:
        output.show_json(data)
    else:
        output.show(lines(data))


def _options_file(path: str | None) -> dict[str, Any]:
    if path is None:
        return {}
    from ckptcore.containers.documents import read_typed
    from ckptcore.storage.folder import Inputs

    return read_typed(path, Inputs())


def _job(args: Namespace) -> Job:
    flags = {k: v for k, v in vars(args).items() if k in Job.model_fields and v is not None}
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

    if args.dry_run:
        result = convert.dry_run(job)
    elif args.direct:
        with progress(job.dest):
            result = convert.convert(job)
    else:
        from ckptflow.service.launch import convert_through_prefect

        with progress(job.dest):
            result = convert_through_prefect(job, output.say)
    if args.json:
        output.show_json(result.public())
    else:
        output.show(output.summary(result))


def _inspect(args: Namespace) -> None:
    from ckptcore.api.inspect import inspect

    _emit(args, inspect(args.source), output.inspection)


def _verify(args: Namespace) -> None:
    from ckptcore.api.convert import verify_export

    files = verify_export(args.dest)["files"]
    found = {
        "status": "verified",
        "dest": args.dest,
        "files": len(files),
        "tensors": len({piece["name"] for file in files.values() for piece in file["tensors"]}),
        "size": sum(file["size"] for file in files.values()),
    }
    _emit(args, found, output.verification)


def _diff(args: Namespace) -> int:
    from ckptcore.api.diff import compare

    comparison = compare(args.a, args.b, args.select, args.dequantize)
    _emit(args, comparison, output.comparison)
    return 0 if comparison["equal"] else 1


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
    output.say(f"Prefect flow run: {follower.link()}")
    ending = follower.wait()
    ended = sent | {"status": "exported", "run": follower.link()} | ending._asdict()
    _emit(args, ended, lambda _: [str(ending)])


def _serve(args: Namespace) -> None:
    from ckptflow.intake.site import Site
    from ckptflow.service.serve import serve

    defaults = _options_file(args.config)
    if args.gate is not None:
        defaults = {k: v for k, v in defaults.items() if Job.key(k) != "gate"} | {"gate": args.gate}
    fields = {
        name: getattr(args, name) for name in ("only", "skip", "refresh", "keep", "allow_hub")
    }
    fields |= {
        "source_root": args.source_root,
        "dest_root": args.dest_root,
        "defaults": defaults,
        "newest_only": args.newest,
        "wait_seconds": args.wait,
        "settle_seconds": args.settle,
    }
    site = Site.parse(fields, f"{args.config} or the flags" if args.config else "the flags")
    serve(site, {"sweep": args.sweep, "audit": args.audit}, args.port, args.limit)


def _demo(args: Namespace) -> None:
    from ckptflow.cli.demo import demo

    demo(args.folder)


_COMMANDS: dict[str, Callable[[Namespace], int | None]] = {
    "convert": _convert,
    "inspect": _inspect,
    "verify": _verify,
    "diff": _diff,
    "clean": _clean,
    "notify": _notify,
    "serve": _serve,
    "demo": _demo,
}


def run(args: Namespace) -> int:
    output.show_warnings()
    return _COMMANDS[args.command](args) or 0
