"""Gives each tensor of a checkpoint its shards, by a --sharding file or a target's own rule."""

from collections.abc import Callable
from contextlib import suppress
from functools import cache

from ckptcore.checkpoint.find_model import model_names, parameter_of
from ckptcore.checkpoint.state import State
from ckptcore.containers.documents import read_typed
from ckptcore.errors import CkptError, OptionError, concerning, some
from ckptcore.job.options import Options
from ckptcore.job.sharding import ReplicateSpec, Shard, Sharding, Spec
from ckptcore.storage.folder import Inputs
from ckptcore.tensors.boxes import Box, Shape


def place(
    state: State, options: Options, inputs: Inputs, natural: Callable[[str], Spec]
) -> tuple[int, dict[str, list[Shard]]]:
    """The number of ranks, and each tensor's shards.

    A pattern may use a weight's stored name or the model's own. An optimizer's moment has the
    spec of its parameter. A scalar is replicated. `natural` gives the spec where no pattern does.
    """
    document = read_typed(options.sharding, inputs) if options.sharding else {}
    sharding = Sharding.parse(document, str(options.sharding))
    world, own_names = sharding.world(options.ranks), _own_names(state)
    stored_names = {own: stored for stored, own in own_names.items()}
    shards, used = {}, set()

    @cache  # a model's layers are all cut alike
    def cut(spec: Spec, shape: Shape) -> list[Shard]:
        return spec.cut(Box.whole(shape), world)

    for name, node in state.tensors.items():
        leader = stored_names.get(parameter_of(name) or "", name)
        is_odd_slot = state.tensors[leader].shape != node.shape
        leader = name if is_odd_slot else leader
        pattern = sharding.pattern_for(leader, own_names.get(leader, leader))
        spec = sharding.tensors[pattern] if pattern is not None else natural(leader)
        if not node.shape and not isinstance(spec, ReplicateSpec):
            spec = ReplicateSpec()
        used.add(pattern)
        with concerning(f"Tensor {name}"):
            shards[name] = cut(spec, node.shape)
    if unused := [pattern for pattern in sharding.tensors if pattern not in used]:
        raise OptionError(
            f"The patterns {some(unused)} in {options.sharding} decide no tensor.",
            f"Change them. The first match wins, and names are like {some(state.tensors, 3)}.",
        )
    return world.size, shards


def _own_names(state: State) -> dict[str, str]:
    for selection in ("model", "model."):
        with suppress(CkptError):  # no model or several: patterns then have the stored names
            return model_names(state, selection)[1]
    return {}
