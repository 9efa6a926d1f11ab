"""Checks that a ZeRO checkpoint's files are of one step, and that each has its own rank's part."""

from collections.abc import Mapping
from typing import Any

from ckptcore.errors import SourceError
from ckptcore.formats.deepspeed.zero import Zero
from ckptcore.formats.rank_files import ONE_SAVE, OWN_NAMES, first_step, read_step, require_one_step

Files = Mapping[str, dict[str, Any]]  # each rank's saved state, by the file's URL


def require_one_save(optimizers: Files, models: Files, zero: Zero) -> None:
    require_one_step({url: read_step(model.get("global_steps")) for url, model in models.items()})
    inner = {url: zero.inner_optimizer(saved) for url, saved in optimizers.items()}
    _require_one_optimizer_step(inner)
    _require_one_learning_rate(inner)


def _require_one_optimizer_step(optimizers: Files) -> None:
    """Each group counts its steps in its state, or, as Apex does, among its settings."""
    states = {url: optimizer.get("state", {}) for url, optimizer in optimizers.items()}
    shared = [n for n in next(iter(states.values()), {}) if all(n in s for s in states.values())]
    require_one_step(
        {
            url: first_step(
                [
                    *(states[url][group].get("step") for group in shared),
                    *(group.get("step") for group in optimizer.get("param_groups", ())),
                ]
            )
            for url, optimizer in optimizers.items()
        }
    )


def _require_one_learning_rate(optimizers: Files) -> None:
    """SGD and Muon count no steps, but a schedule gives each step its own learning rate."""
    rates = {
        rate: url
        for url, optimizer in optimizers.items()
        for group in optimizer.get("param_groups", ())[:1]
        if type(rate := group.get("lr")) is float
    }
    if len(rates) > 1 and max(rates) > 1.000001 * min(rates) and not _counts_steps(optimizers):
        raise SourceError(
            f"The ranks' files are of different steps: {rates[min(rates)]} has the learning rate "
            f"{min(rates):g}, and {rates[max(rates)]} has {max(rates):g}.",
            ONE_SAVE,
        )


def _counts_steps(optimizers: Files) -> bool:
    states = (optimizer.get("state", {}) for optimizer in optimizers.values())
    return all(any("step" in slots for slots in state.values()) for state in states)


def require_own_fragments(optimizers: Files, zero: Zero) -> None:
    """In stages 1 and 2, a rank lists the parameters of which its partition holds a piece."""
    for group in range(len(zero.shapes) if optimizers and not zero.is_stage_3 else 0):
        spans, start = zero.parameter_spans(group), 0
        for url, saved in optimizers.items():
            stop = start + saved["single_partition_of_fp32_groups"][group].numel
            listed = saved.get("param_slice_mappings") or ()
            for name in listed[group] if group < len(listed) else ():
                if name in spans and (spans[name].stop < start or spans[name].start > stop):
                    raise SourceError(
                        f"{url} holds a piece of {name}, which belongs to another rank.", OWN_NAMES
                    )
            start = stop
