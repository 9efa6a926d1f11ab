"""`mp_rank_*` files, joined into the global tensors that `torch_dist` has with a key per layer."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from ckptcore.checkpoint.checkpoint import Checkpoint
from ckptcore.containers import torchzip
from ckptcore.errors import IncompleteError, SourceError, concerning, parsing, some
from ckptcore.formats.megatron import NAMING, settings
from ckptcore.formats.megatron.args import Args
from ckptcore.formats.registry import namings
from ckptcore.report import Message
from ckptcore.storage.base import Entry
from ckptcore.storage.folder import Folder
from ckptcore.tensors.assembly import concatenate, replicated
from ckptcore.tensors.cutting import narrow, stack
from ckptcore.tensors.node import Node

FOLDER = re.compile(r"mp_rank_[0-9]{2,3}(_[0-9]{3}){0,2}")
FILE = "model_optim_rng.pt"

_CHUNK = re.compile(r"model([0-9]{0,3})")
_LAYER = re.compile(r"decoder\.layers\.([0-9]{1,6})\.(.*)")
_EXPERT = re.compile(
    r"(?P<mlp>.*\.experts)\.(?:local_experts\.(?P<outer>[0-9]{1,6})\.)?"
    r"(?P<rest>linear_fc[12]\.(?:weight|bias))(?P<inner>[0-9]{1,6})?"
)
_EXTRA = re.compile(r"^mtp\.(layers\.[0-9]+\.)(transformer_layer\.|mtp_model_layer\.)?")
_MOST_RANKS = 2**16

Pieces = dict[int, list[Node]]  # per tensor-parallel rank, its copies
Chunks = dict[int, dict[str, Node]]  # a file's weights per virtual stage


class Place(NamedTuple):
    """A file's ranks. Experts have a tensor-parallel size of their own."""

    tp: int
    stage: int
    ep: int
    expert_tp: int


class _Saved(NamedTuple):
    chunks: Chunks
    iteration: Any


def ranks_in(folder: Folder) -> list[str]:
    return sorted(
        n for n, entry in folder.entries.items() if entry.is_folder and FOLDER.fullmatch(n)
    )


def describe(checkpoint: Checkpoint, folder: Folder) -> tuple[Checkpoint, dict[str, Any]]:
    """Also returns the first file's content, which has the arguments."""
    present = ranks_in(folder)
    common = _content(folder.file(f"{present[0]}/{FILE}"))
    args = Args.parse(settings.of_args(common), folder.url)
    if args.mla_down_proj_fusion:
        raise SourceError(
            f"{folder.url} was saved with mla_down_proj_fusion, which is not handled."
        )
    places = _places(args, present, folder.url)
    files = [f"{name}/{FILE}" for name in places]
    saved = folder.each(_load, files)
    if odd := [
        name
        for name, each in zip(files, saved, strict=True)
        if each.iteration != saved[0].iteration
    ]:
        raise SourceError(
            f"{some(odd, 3)} in {folder.url} are of another iteration than {files[0]}."
        )
    checkpoint.ranks = {folder.file(name).url: rank for rank, name in enumerate(files)}
    by_place = {place: each.chunks for place, each in zip(places.values(), saved, strict=True)}
    checkpoint.tensors = _joined(by_place, args)
    checkpoint.values = {key: common[key] for key in ("args", "iteration") if key in common}
    checkpoint.state_warnings.append(
        Message("Of Megatron's legacy files, only the weights are read.")
    )
    return checkpoint, common


def _content(entry: Entry) -> dict[str, Any]:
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
    saved, is_derived = _content(entry), namings()[NAMING].is_derived
    with parsing(entry.url):
        chunks = {
            int(found[1] or 0): {n: t for n, t in saved[found[0]].items() if not is_derived(n)}
            for found in map(_CHUNK.fullmatch, saved)
            if found
        }
    plain = {number: torchzip.state_dict(chunk, entry.url) for number, chunk in chunks.items()}
    return _Saved(plain, saved.get("iteration"))


def _places(args: Args, present: list[str], url: str) -> dict[str, Place]:
    """The folders that the run's parallel sizes call for, which must be those that are there."""
    tp, stages, ep = _sizes(args, present, url)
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
            f"{first.stage} of {stages}, expert rank {first.ep} of {ep}. Let the save finish, or "
            "copy the checkpoint again from all nodes."
        )
    if surplus := [name for name in present if name not in places]:
        raise SourceError(
            f"{url} has {some(surplus, 4)}, which its parallel sizes do not call for."
        )
    return places


def _sizes(args: Args, present: list[str], url: str) -> tuple[int, int, int]:
    if args.tensor_model_parallel_size:
        stages, ep = args.pipeline_model_parallel_size, args.expert_model_parallel_size
        return args.tensor_model_parallel_size, stages or 1, ep or 1
    if present != ["mp_rank_00"]:
        raise SourceError(f"{url} has no args, which say how its ranks' files go together.")
    return 1, 1, 1


def _joined(files: dict[Place, Chunks], args: Args) -> dict[str, Node]:
    dense: dict[str, Pieces] = {}
    experts: dict[str, dict[tuple[int, int], Pieces]] = {}
    for place, name, node in _numbered(files):
        if found := _EXPERT.fullmatch(name):
            local = int(found["outer"] or found["inner"] or 0)
            pieces = experts.setdefault(f"{found['mlp']}.experts.{found['rest']}", {})
            pieces.setdefault((place.ep, local), {}).setdefault(place.expert_tp, []).append(node)
        elif name.endswith((".experts.weight1", ".experts.weight2")):
            raise SourceError(f"{name} is of moe_use_legacy_grouped_gemm, which is not handled.")
        else:
            dense.setdefault(name, {}).setdefault(place.tp, []).append(node)
    tensors, last = {}, max(files)
    for name, held in dense.items():
        with concerning(f"Tensor {name}"):
            tensors[name] = _join(name, held, last.tp + 1, args)
    ranks = 1 + max(place.expert_tp for place in files)
    for name, each in experts.items():
        with concerning(f"Tensor {name}"):
            tensors[name] = stack([_join(name, each[key], ranks, args) for key in sorted(each)])
    return tensors


def _numbered(files: dict[Place, Chunks]) -> Iterator[tuple[Place, str, Node]]:
    """Each chunk counts its layers from 0. Chunk 0 of every stage comes first, and so on."""
    counts: dict[tuple[int, int], int] = {}
    for place, chunks in files.items():
        for number, chunk in chunks.items():
            layers = (int(found[1]) + 1 for found in map(_LAYER.fullmatch, chunk) if found)
            counts[number, place.stage] = max(counts.get((number, place.stage), 0), *layers, 0)
    for place, chunks in files.items():
        for number, chunk in chunks.items():
            first = sum(count for at, count in counts.items() if at < (number, place.stage))
            for name, node in chunk.items():
                found = _LAYER.fullmatch(name)
                own = f"decoder.layers.{first + int(found[1])}.{found[2]}" if found else name
                yield place, own, node


def _join(name: str, held: Pieces, ranks: int, args: Args) -> Node:
    if len(held) < ranks:
        raise SourceError(f"tensor rank {min(set(range(ranks)) - set(held))} lacks it.")
    pieces = [replicated(held[rank]) for rank in range(ranks)]
    if ranks == 1:
        return pieces[0]
    found = namings()[NAMING].any_family.match(_EXTRA.sub(r"decoder.\1", name), native=True)
    if found is None:
        raise SourceError("it is not known how tensor parallelism cuts it.")
    rule, shape = found.value[0], pieces[0].shape
    if rule.tp_dim is None or rule.tp_dim >= len(shape) or _is_whole(name, shape[0], args):
        return replicated([copy for copies in held.values() for copy in copies])
    if len({piece.shape for piece in pieces}) > 1:
        raise SourceError("the ranks' pieces of it do not have one shape.")
    # Each rank has its own gate and then its own up; of q, k and v it has whole groups.
    count = 1 if rule.groups else len(rule.side(native=False))
    length = shape[rule.tp_dim] // count
    parts = [narrow(p, rule.tp_dim, i * length, length) for i in range(count) for p in pieces]
    return concatenate(parts, rule.tp_dim)


def _is_whole(name: str, rows: int, args: Args) -> bool:
    latent = (args.kv_lora_rank or 0) + (args.qk_pos_emb_head_dim or 0)
    whole = {"linear_q_down_proj": args.q_lora_rank, "linear_kv_down_proj": latent}
    return whole.get(name.split(".")[-2]) == rows
