"""--split-experts: transformers 5's fused expert weights, as one tensor per expert."""

from ckptcore.checkpoint.checkpoint import Checkpoint
from ckptcore.errors import OptionError, SourceError
from ckptcore.models.architecture import identify
from ckptcore.models.model import Model
from ckptcore.models.names.pretrained import Pretrained
from ckptcore.models.names.wrappers import Prefix
from ckptcore.tensors.node import Node


def split_experts(state: Checkpoint) -> dict[str, Node]:
    """Each model in `state` gets its published names, behind whatever prefix it has."""
    architecture, tensors = identify(state.config), dict(state.tensors)
    if not any(".experts." in name for name in tensors):
        raise OptionError("--split-experts found no experts (*.experts.*).")
    if not any(rule.index for rule in architecture.entry.rules):
        raise OptionError(
            "--split-experts needs the config.json of a model that is published with one tensor "
            "per expert. Others fuse theirs in another order or transposed, under the same names."
        )
    base = f"{architecture.entry.base}."
    for strip, add in _prefixes(state, architecture.pretrained, base):
        inside = {n: node for n, node in tensors.items() if n.startswith(strip)}
        model = Model(
            state.url,
            {add + n[len(strip) :]: t for n, t in inside.items()},
            architecture,
            None,
            Prefix(),
        )
        if model.as_saved.failed:
            name, reason = next(iter(model.as_saved.failed.items()))
            raise SourceError(f"Tensor {name} cannot be split: {reason}.")
        tensors = {name: node for name, node in tensors.items() if name not in inside}
        tensors |= {strip + n.removeprefix(add): t for n, t in model.as_saved.tensors.items()}
    return tensors


def _prefixes(state: Checkpoint, pretrained: Pretrained, base: str) -> set[tuple[str, str]]:
    """What stands before each model that has fused experts, and what that model's names lack."""
    found = set()
    for name in (name for name in state.tensors if ".experts." in name):
        words = name.split(".")
        strips = ["".join(f"{word}." for word in words[:depth]) for depth in range(len(words))]
        tries = ((strip, add) for add in ("", base) for strip in strips)
        found.add(next((t for t in tries if pretrained.splits(t[1] + name[len(t[0]) :])), None))
    return {pair for pair in found if pair}
