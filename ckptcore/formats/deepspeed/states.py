"""Loads the files of one data-parallel group, which holds the model or one AutoTP shard of it."""

import re
from dataclasses import dataclass
from typing import Any

from ckptcore.containers import torchzip
from ckptcore.containers.pickle.records import Record
from ckptcore.errors import IncompleteError, SourceError, concerning
from ckptcore.formats.deepspeed.one_save import Files
from ckptcore.formats.deepspeed.zero import Zero, join_shares
from ckptcore.formats.rank_files import ONE_SAVE
from ckptcore.storage.folder import Folder
from ckptcore.tensors.boxes import as_shape
from ckptcore.tensors.node import Node

# In both patterns, `dp` is the data-parallel rank and `mp` the model-parallel rank.
OPTIMIZER_FILE = re.compile(
    r"(?P<prefix>(bf16_)?zero_pp_rank_)(?P<dp>[0-9]{1,6})_mp_rank_(?P<mp>[0-9]{1,6})"
    r"_optim_states\.pt"
)
MODEL_FILE = re.compile(
    r"(zero_pp_rank_(?P<dp>[0-9]{1,6})_)?mp_rank_(?P<mp>[0-9]{1,6})_model_states\.pt"
)


@dataclass(frozen=True)
class RankGroup:
    """The saved states of the ranks that ZeRO spreads one set of parameters over.

    Attributes:
        models: One model state for each rank in stage 3, and otherwise only the first rank's.
    """

    models: Files
    optimizers: Files
    zero: Zero

    @property
    def model(self) -> dict[str, Any]:
        return next(iter(self.models.values()))

    def weights(self, masters: dict[str, Node], first: "RankGroup") -> dict[str, Any]:
        """The tensors of `module`, with the `masters` and the frozen weights over them.

        `first` is the group of rank 0, the only rank that lists the tied weights.
        """
        weights = dict(self.model["module"] or {})
        exact = masters | self._frozen_weights()
        listed = dict(first.model.get("shared_params") or {})
        for alias, owner in (self._shared_storages(weights, exact) | listed).items():
            if owner in exact:
                exact.setdefault(alias, exact[owner])
        for name, weight in weights.items():
            lost = name not in exact and name not in (self.model.get("buffer_names") or ())
            if self.zero.is_stage_3 and lost and isinstance(weight, Node) and weight.shape == (0,):
                raise SourceError(
                    f"Tensor {name} is in {self.zero.url} as a placeholder, without its data."
                )
        return weights | exact

    def _frozen_weights(self) -> dict[str, Node]:
        frozen = {}
        for name, shape in (self.model.get("frozen_param_shapes") or {}).items():
            pieces = [model["frozen_param_fragments"][name] for model in self.models.values()]
            with concerning(f"Tensor {name}"):
                is_shared = self.zero.is_stage_3
                frozen[name] = join_shares(pieces, as_shape(shape)) if is_shared else pieces[0]
        return frozen

    def _shared_storages(self, weights: dict[str, Any], exact: dict[str, Node]) -> dict[str, str]:
        """Older versions do not list tied weights, but before stage 3 those share their storage."""
        if self.zero.is_stage_3:
            return {}
        owners = {weights[name]: name for name in exact if name in weights}
        return {n: owners[w] for n, w in weights.items() if isinstance(w, Node) and w in owners}


def read_group(folder: Folder, tp_rank: int | None) -> RankGroup:
    """Load the ranks of one `tp_rank`, or all ranks if the run had no tensor parallelism."""
    files = files_of_group(folder, OPTIMIZER_FILE, tp_rank)
    optimizers = _load_optimizers(folder, files, tp_rank or 0) if files else {}
    is_stage_3 = bool(optimizers) and _stage(next(iter(optimizers.values()))) == 3
    names = [f"mp_rank_{tp_rank or 0:02}_model_states.pt"]
    if is_stage_3:
        names = [f"zero_pp_rank_{m['dp']}_mp_rank_{m['mp']}_model_states.pt" for m in files]
    if not optimizers and names[0] not in folder.names:
        raise _no_masters(folder, tp_rank)
    models = load_by_url(folder, names)
    first = next(iter(models.values()))
    if not optimizers and first.get("param_shapes") and not _is_stage_0(first):
        raise _no_masters(folder, tp_rank)
    shapes = first.get("param_shapes") or []
    zero = Zero(list(optimizers.values()), shapes, is_stage_3, folder.url)
    return RankGroup(models, optimizers, zero)


def files_of_group(
    folder: Folder, pattern: re.Pattern[str], tp_rank: int | None
) -> list[re.Match[str]]:
    """In rank order. Without tensor parallelism, `mp` may be Ulysses' rank, which cuts nothing."""
    found = (m for m in folder.matches(pattern) if tp_rank in (None, int(m["mp"])))
    return sorted(found, key=lambda match: (int(match["dp"] or 0), int(match["mp"])))


def load_by_url(folder: Folder, names: list[str]) -> Files:
    states = folder.each(torchzip.load_file, names)
    return {folder.file(name).url: state for name, state in zip(names, states, strict=True)}


def unsupported(folder: Folder, kind: str, evidence: str) -> SourceError:
    return SourceError(
        f"{folder.url} is a {kind}-parallel DeepSpeed checkpoint ({evidence}), which is not "
        "supported."
    )


def _load_optimizers(folder: Folder, files: list[re.Match[str]], tp_rank: int) -> Files:
    saved = load_by_url(folder, [match[0] for match in files])
    optimizers = {url: state["optimizer_state_dict"] for url, state in saved.items()}
    first, *others = optimizers.values()
    counts = first["partition_count"]
    counts = set(counts) if isinstance(counts, list) else {counts}
    if len(counts) > 1 or first.get("ds_zero_partition_groups"):
        raise unsupported(folder, "expert", files[0][0])
    if any(state["partition_count"] != first["partition_count"] for state in others):
        raise SourceError(f"{folder.url} mixes the files of runs of different sizes.", ONE_SAVE)
    pattern = f"{files[0]['prefix']}{{}}_mp_rank_{tp_rank:02}_optim_states.pt"
    folder.require_ranks((int(match["dp"]) for match in files), max(counts), pattern)
    if len(files) != max(counts):
        raise SourceError(
            f"{folder.url} has {len(files)} ranks' files from a run of {max(counts)}.", ONE_SAVE
        )
    return optimizers


def _stage(optimizer: dict[str, Any]) -> Any:
    stage = optimizer.get("zero_stage", 1)
    return stage.args[0] if isinstance(stage, Record) else stage


def _is_stage_0(model: dict[str, Any]) -> bool:
    """Whether ZeRO was off. Such a run in bf16 lists `param_shapes`, though it has no masters."""
    config = model.get("ds_config")
    zero = config.get("zero_optimization") or {} if isinstance(config, dict) else None
    return isinstance(zero, dict) and zero.get("stage", 0) == 0


def _no_masters(folder: Folder, tp_rank: int | None) -> SourceError:
    files = "*" if tp_rank is None else f"*_mp_rank_{tp_rank:02}"
    return IncompleteError(
        f"{folder.url} lacks the {files}_optim_states.pt files, which hold the weights.",
        "Let the save finish, or copy the checkpoint again from all nodes.",
    )
