"""The model card. It is made from the public manifest, so it cannot show more than that does."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import yaml

from ckptcore.checkpoint.config import Config
from ckptcore.containers.manifest import CARD, Manifest
from ckptcore.job.options import Job
from ckptcore.storage import hub_urls, read_bytes, urls
from ckptcore.storage.folder import Inputs
from ckptcore.text import literal
from ckptcore.util.sizes import MiB

_METADATA = re.compile(r"\s*---\s*\n(.*?)\n---", re.DOTALL)
_LICENSE_KEYS = ("license", "license_name", "license_link")
_VERIFIED = {
    "reload": "Every stored byte was checked, and the format's reader finds each tensor in them.",
    "source": "Every stored byte was checked, and equals the source as torch loads it.",
    "model": "Every stored byte was checked, and the model was run with transformers.",
}


def render_card(job: Job, public: Manifest, config: Config) -> bytes:
    """`job` has the real paths, from which only the base's licence is read."""
    library = _library(public, config)
    metadata = {"library_name": library} if library else {}
    metadata |= _base_model(job) | _license_of_base(job)
    place = hub_urls.parse(job.dest)
    title = urls.name(place.path or place.repo) if place else urls.name(job.dest)
    parts = [
        f"---\n{yaml.safe_dump(metadata | {'tags': ['ckptflow']}, sort_keys=False)}---",
        f"# {literal(title)}",
        _section("What was done", _steps(job, public)),
        _section("How it was checked", _checks(public)),
        _metrics(public.get("metrics", {})),
        _loading(library, job.dest, config),
    ]
    return ("\n\n".join(filter(None, parts)) + "\n").encode()


def _library(public: Manifest, config: Config) -> str | None:
    if "adapter_config.json" in public["files"]:
        return "peft"
    if public["job"]["to"] != "hf" or not config or public["model"]["loads"] is False:
        return None
    if "modules.json" in public["files"]:
        return "sentence-transformers"
    return "diffusers" if "_class_name" in config else "transformers"


def _base_model(job: Job) -> dict[str, Any]:
    places = filter(None, (hub_urls.parse(url or "") for url in (job.base, job.source, job.assets)))
    if not (base := next(places, None)):
        return {}
    is_trained = bool(job.base or job.lora or job.diff) or not hub_urls.parse(job.source)
    relations = {
        "adapter": job.to == "peft",
        "merge": job.average and not is_trained,
        "finetune": is_trained,
        "quantized": job.quantize,
    }
    relation = next((name for name, holds in relations.items() if holds), None)
    return {"base_model": base.repo} | ({"base_model_relation": relation} if relation else {})


def _license_of_base(job: Job) -> dict[str, str]:
    inputs = Inputs(job.within)
    for folder in filter(None, (job.base, job.source, job.assets)):
        with suppress(yaml.YAMLError, OSError, AttributeError):  # the card is anybody's text
            entry = inputs.find(urls.join(folder, CARD))
            text = read_bytes(entry.url) if entry and entry.size < MiB else None
            found = _METADATA.match((text or b"").decode("utf-8-sig", "replace"))
            stated = yaml.safe_load(found[1]) if found else {}
            if isinstance(stated.get("license"), str):
                return {k: stated[k] for k in _LICENSE_KEYS if isinstance(stated.get(k), str)}
    return {}


def _section(title: str, lines: Iterator[str]) -> str:
    return "\n".join([f"## {title}", "", *(f"- {line}" for line in lines)])


def _steps(job: Job, public: Manifest) -> Iterator[str]:
    source = public["source"]
    yield (
        f"ckptflow {public['ckptflow_version']} converted a {literal(source['format'])} checkpoint "
        f"of {source['ranks']} rank(s) to {literal(job.to)}."
    )
    done = {
        "Quantized weights were dequantized.": job.dequantizes,
        f"{len(job.diff)} weight diff(s) were added.": job.diff,
        f"{len(public['model']['adapters'])} adapter(s) are merged.": public["model"]["adapters"],
        f"It is the average of {len(job.average) + 1} checkpoints.": job.average,
        "Only some of the tensors were kept.": job.include or job.exclude,
        "Tensors were renamed.": job.rename,
        f"The weights were cast to {job.dtype}.": job.dtype,
        f"Linear layers were quantized: {job.quantize}.": job.quantize,
    }
    yield from (line for line, is_done in done.items() if is_done)
    for branch, commit in public.get("commits", {}).items():
        yield f"It read {literal(branch)} at commit {literal(commit)}."


def _checks(public: Manifest) -> Iterator[str]:
    job, model = public["job"], public["model"]
    yield _VERIFIED[job["verify"]]
    checks = {
        "No weight is NaN or infinite.": job["check_finite"],
        "Its names and shapes are those of its config.": model["loads"],
        "It does not load as a model.": model["loads"] is False,
        "Its output matches what the trainer's model gave.": (
            public.get("reference", {}).get("status") == "matches"
        ),
        "Its publisher's own gate has passed it.": "gate" in public,
    }
    yield from (line for line, holds in checks.items() if holds)
    yield "`ckptflow verify` checks a copy against the hashes in `ckptflow.json`."


def _metrics(metrics: Mapping[str, float]) -> str:
    rows = [f"| {literal(name, in_table=True)} | {value:.6g} |" for name, value in metrics.items()]
    return "\n".join(["## Metrics", "", "| Metric | Value |", "|---|--:|", *rows]) if rows else ""


def _loading(library: str | None, dest: str, config: Config) -> str:
    names = {
        "peft": "AutoPeftModel",
        "sentence-transformers": "SentenceTransformer",
        "diffusers": config.get("_class_name"),
        "transformers": next(iter(config.get("architectures") or ()), "AutoModel"),
    }
    name = str(names.get(library or "", ""))
    if not (library and name.isidentifier()) or "auto_map" in config:
        return ""
    arguments = [json.dumps("path/to/this/folder")]
    if place := hub_urls.parse(dest):
        arguments = [json.dumps(place.repo)]
        arguments += [f"revision={json.dumps(place.revision)}"] * (place.revision != "main")
        arguments += [f"subfolder={json.dumps(place.path)}"] * bool(place.path)
    call = name if library == "sentence-transformers" else f"{name}.from_pretrained"
    code = (
        f"from {library.replace('-', '_')} import {name}\n\nmodel = {call}({', '.join(arguments)})"
    )
    return f"## How to load it\n\n```python\n{code}\n```"
