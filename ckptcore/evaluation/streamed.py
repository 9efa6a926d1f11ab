"""A model as it is run: its config, and its weights under the names that its class has."""

from dataclasses import dataclass, replace
from functools import cached_property

from ckptcore.containers.documents import MAX_JSON, dump_json
from ckptcore.errors import OptionError
from ckptcore.evaluation.messages import Blueprint, CannotRun
from ckptcore.formats.assets.kinds import TOKENIZER
from ckptcore.job.options import Options
from ckptcore.models.architecture import identify
from ckptcore.models.model import Model, SideFiles
from ckptcore.models.names.translation import Translation
from ckptcore.quantization import detect
from ckptcore.report import Report
from ckptcore.storage import read_bytes
from ckptcore.storage.base import Entry
from ckptcore.storage.folder import Inputs
from ckptcore.tensors import compute
from ckptcore.tensors.dtypes import F32
from ckptcore.tensors.node import Node, Tensors
from ckptcore.transforms.config import configure
from ckptcore.transforms.context import Context
from ckptcore.transforms.export import build_export
from ckptcore.transforms.load import load_source
from ckptcore.transforms.merge import merge

# These files alone would give a tokenizer without a vocabulary.
_TOKENIZER_SETTINGS = {"tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"}


@dataclass(frozen=True)
class StreamedModel:
    """A model that is ready to run. If it `was_quantized`, its weights are dequantized.

    Attributes:
        selected: The model's tensors as its checkpoint has them, before anything is merged.
    """

    model: Model
    selected: Tensors
    was_quantized: bool = False

    @cached_property
    def published(self) -> dict[str, Node]:
        """The weights by their published names. Merged and dequantized weights stay in fp32."""
        model = self.model
        return {
            name: node.recast(F32, compute.cast) or node
            for name, node in model.with_tied_copies.items()
            if not (model.is_no_weight(name) or model.architecture.is_extra_layer(name))
        }

    @cached_property
    def _to_live(self) -> Translation:
        return self.model.architecture.pretrained.to_live(self.published)

    @property
    def live(self) -> Tensors:
        return self._to_live.tensors

    @cached_property
    def bits(self) -> frozenset[int]:
        """The sizes of the numbers in the model's matrices."""
        matrices = (n for n in self.published.values() if n.dtype.floating and len(n.shape) > 1)
        sizes = {8 * node.dtype.size for node in matrices}
        return frozenset(sizes | {8} if self.was_quantized else sizes or {32})

    def node(self, name: str) -> Node:
        return self.live.get(name) or self.published[name]

    def blueprint(self, number: int) -> Blueprint:
        architecture = self.model.architecture
        return Blueprint(
            number=number,
            url=self.model.url,
            class_name=architecture.name or str(architecture.model_type or "This model"),
            config=dict(architecture.config),
            weights={name: (t.dtype.name, t.shape) for name, t in self.live.items()},
            published={name: (t.dtype.name, t.shape) for name, t in self.published.items()},
            is_custom=architecture.is_custom and not architecture.family,
            is_opaque=bool(self._to_live.failed) or architecture.facts.is_opaque,
        )

    def read_tokenizer(self) -> dict[str, bytes]:
        """Return the files that load the model's tokenizer, or nothing if it has none."""
        side_files = self.model.side_files.items()
        files = {n: f for n, f in side_files if "/" not in n and TOKENIZER.paths.fullmatch(n)}
        if not has_tokenizer(files):
            return {}
        return {"config.json": dump_json(self.model.config)} | {
            name: file if isinstance(file, bytes) else read_bytes(file.url, MAX_JSON) or b""
            for name, file in files.items()
        }


def has_tokenizer(side_files: SideFiles) -> bool:
    return any(map(TOKENIZER.paths.fullmatch, side_files.keys() - _TOKENIZER_SETTINGS))


def open_model(url: str, context: Context) -> StreamedModel:
    """Open the exact model that a job describes: merged and configured, but not yet rounded."""
    was_quantized = bool(detect.marks(context.open(url).tensors))
    how = {"dequantize": True, "names": None, "to": "hf", "split_experts": False}
    if context.options.selection == "all":
        how["select"] = "model"
    plain = replace(context, options=context.options.model_copy(update=how), report=Report())
    source = load_source(url, plain)
    model = configure(merge(source, plain), source, plain)
    context.report.extend(plain.report)
    if model.adapter_config is not None:
        raise CannotRun(f"{url} is an adapter alone.", "To run it, pass --base with its base.")
    if not model.config:
        raise OptionError(f"{url} has no config.json, so it cannot be run.", "Pass --assets.")
    return StreamedModel(model, source.selection.tensors, was_quantized)


def open_export(folder: str, files: dict[str, Entry]) -> StreamedModel:
    """Open an export as `from_pretrained` would, with nothing in its config mended.

    `files` has each of its files, by the URL that the file would have in `folder`.
    """
    context = Context(Options(dequantize=True), Inputs(elsewhere=files))
    was_quantized = bool(detect.marks(context.open(folder).tensors))
    model = load_source(folder, context).model
    side_files = {url.removeprefix(f"{folder}/"): file for url, file in files.items()}
    return StreamedModel(replace(model, side_files=side_files), model.stored, was_quantized)


def open_unrounded(url: str, context: Context) -> StreamedModel:
    """Open the export that a job would write without its `--dtype` and `--quantize`."""
    update = {"dtype": None, "quantize": None, "dequantize": context.options.dequantizes}
    options = context.options.model_copy(update=update)
    export = build_export(url, replace(context, options=options)).export
    tensors = export.model_tensors
    return StreamedModel(Model(url, tensors, identify(export.config, tensors)), tensors)
