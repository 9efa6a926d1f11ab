"""Gives an optimizer's state the forms that torch's loaders ask for."""

from typing import Any

from ckptcore.checkpoint.optimizer.state import OptimizerState, Parameter, Settings, Unmovable
from ckptcore.tensors.dtypes import F32
from ckptcore.tensors.node import Constant, Node
from ckptcore.tensors.views import reshape

# `dcp.load` asks for every key that a live group has.
_ADAMW = {
    "amsgrad": False,
    "maximize": False,
    "foreach": None,
    "capturable": False,
    "differentiable": False,
    "fused": None,
    "decoupled_weight_decay": True,
}


def nested(optimizer: OptimizerState) -> dict[str, Any]:
    """As `get_state_dict` gives it."""
    groups = enumerate(torch_groups(optimizer))
    return {
        "state": {name: slots_of(p) for name, p in optimizer.parameters.items() if p.slots},
        "param_groups": [group | {"params": optimizer.members(number)} for number, group in groups],
    }


def flattened(optimizer: OptimizerState) -> dict[str, Any]:
    """As `flatten_optimizer_state_dict` gives it, with each parameter's settings under its name."""
    groups = torch_groups(optimizer)
    settings = {name: groups[p.group] for name, p in optimizer.parameters.items()}
    return nested(optimizer) | {"param_groups": settings}


def torch_groups(optimizer: OptimizerState) -> list[Settings]:
    if not optimizer.is_adam:
        return optimizer.groups
    if any(group.get("bias_correction") is False for group in optimizer.groups):
        raise Unmovable("its bias_correction is off, and torch's Adam always has that")
    # A live group has `initial_lr` if the run has a scheduler.
    return [_ADAMW | {"initial_lr": g.get("max_lr", g["lr"])} | g for g in optimizer.groups]


def slots_of(parameter: Parameter) -> dict[str, Node]:
    step = {} if parameter.step is None else {"step": step_tensor(parameter.step)}
    return step | dict(parameter.slots)


def step_tensor(step: int) -> Node:
    return reshape(Constant(F32, (1,), (step,)), ())


def scheduler_state(optimizer: OptimizerState) -> dict[str, Any]:
    """Moves a scheduler of torch's or DeepSpeed's to its position, and leaves it its settings."""
    position = optimizer.schedule_position
    return {"last_epoch": position, "last_batch_iteration": position - 1, "lr_lambdas": []}
