"""Reads Megatron's legacy `mp_rank_*` files, and checks that they make up one whole save."""

import re
from typing import Any, NamedTuple

from ckptcore.checkpoint.checkpoint import Checkpoint
from ckptcore.containers import torchzip
from ckptcore.errors import IncompleteError, SourceError, parsing, some
from ckptcore.formats.megatron import NAMING, folders
from ckptcore.formats.megatron.args import Args
from ckptcore.formats.megatron.legacy_join import Chunks, Place, join_ranks
from ckptcore.formats.registry import namings
from ckptcore.report import Message
from ckptcore.storage.base import Entry
from ckptcore.storage.folder import Folder

FILE = "model_optim_rng.pt"

_CHUNK = re.compile(r"model([0-9]{0,3})")
_MOST_RANKS = 2**16


class _Saved(NamedTuple):
    chunks: Chunks
    iteration: Any


def describe(checkpoint: Checkpoint, folder: Folder) -> tuple[Checkpoint, dict[str, Any]]:
    """The checkpoint with its tensors, and the first file's content, which has the arguments."""
    present = folders.rank_folders(folder)
    common = _read_file(folder.file(f"{present[0]}/{FILE}"))
    args = Args.parse(folders.stored_args(common), folder.url)
    if args.mla_down_proj_fusion:
        raise SourceError(
            f"{folder.url} was saved with mla_down_proj_fusion, which is not handled."
        )
    places = _expected_folders(args, present, folder.url)
    files = [f"{name}/{FILE}" for name in places]
    saved = folder.each(_load, files)
    if odd := [
        name
        for name, each in zip(files, saved, strict=True)
        if each.iteration != saved[0].iteration
    ]:
        raise SourceError(
            f"{some(odd, 3)} in {folder.url} are of another iteration than {files[0]}.",
            "Copy all ranks' files again from one save.",
        )
    checkpoint.ranks = {folder.file(name).url: rank for rank, name in enumerate(files)}
    by_place = {place: each.chunks for place, each in zip(places.values(), saved, strict=True)}
    checkpoint.tensors = join_ranks(by_place, args)
    checkpoint.values = {key: common[key] for key in ("args", "iteration") if key in common}
    checkpoint.state_warnings.append(
        Message(
            "Only the weights are read from Megatron's legacy files, and not the optimizer.",
            "To keep the optimizer, let Megatron save the run with --ckpt-format torch_dist.",
        )
    )
    return checkpoint, common


def _read_file(entry: Entry) -> dict[str, Any]:
    saved = torchzip.load_file(entry)
    with parsing(entry.url):
        models = [saved[key] for key in saved if _CHUNK.fullmatch(key)]
        if (
            any("language_model" in model for model in models)
            or saved.get("checkpoint_version", 3) < 3
        ):
            raise SourceError(f"{entry.url} is of Megatron before Core, which is not supported.")
        if not models:
            raise SourceError(f"{entry.url} holds no model.")
        return dict(saved)


def _load(entry: Entry) -> _Saved:
    saved, is_derived = _read_file(entry), namings()[NAMING].is_derived
    with parsing(entry.url):
        chunks = {
            int(found[1] or 0): {n: t for n, t in saved[found[0]].items() if not is_derived(n)}
            for found in map(_CHUNK.fullmatch, saved)
            if found
        }
    plain = {number: torchzip.state_dict(chunk, entry.url) for number, chunk in chunks.items()}
    return _Saved(plain, saved.get("iteration"))


def _expected_folders(args: Args, present: list[str], url: str) -> dict[str, Place]:
    """The folders that the run's parallel sizes call for. Raises unless just those are present."""
    tp, stages, ep = _parallel_sizes(args, present, url)
    expert_tp = args.expert_tensor_parallel_size or tp if args.num_experts else tp
    if expert_tp > tp or max(tp, expert_tp * ep) * stages > _MOST_RANKS:
        raise SourceError(f"{url} has parallel sizes that its files cannot hold.")
    places = {}
    for stage in range(stages):
        for rank in range(max(tp, expert_tp * ep)):
            place = Place(rank % tp, stage, rank // expert_tp % ep, rank % expert_tp)
            numbers = [number for number, size in ((stage, stages), (place.ep, ep)) if size > 1]
            places[f"mp_rank_{place.tp:02}" + "".join(f"_{n:03}" for n in numbers)] = place
    if missing := [name for name in places if name not in present]:
        first = places[missing[0]]
        raise IncompleteError(
            f"{url} is missing {some(missing, 8)}: tensor rank {first.tp} of {tp}, pipeline stage "
            f"{first.stage} of {stages}, expert rank {first.ep} of {ep}.",
            "Let the save finish, or copy the checkpoint again from all nodes.",
        )
    if surplus := [name for name in present if name not in places]:
        raise SourceError(
            f"{url} has {some(surplus, 4)}, which its parallel sizes do not call for.",
            "If those folders are left from another save, move them away.",
        )
    return places


def _parallel_sizes(args: Args, present: list[str], url: str) -> tuple[int, int, int]:
    if args.tensor_model_parallel_size:
        stages, ep = args.pipeline_model_parallel_size, args.expert_model_parallel_size
        return args.tensor_model_parallel_size, stages or 1, ep or 1
    if present != ["mp_rank_00"]:
        raise SourceError(f"{url} has no args, which say how its ranks' files go together.")
    return 1, 1, 1
