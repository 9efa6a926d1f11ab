"""Recognizes an optimizer's state by its names."""

import re

_HOLDER = r"opt|optim|optimizers?(_\w+)?|optim_\w+|\w+_optimizer"
_SLOT = re.compile(r"(?:^|\.)state\.(.+)\.[^.]+$")
_FLAT_SLOT = re.compile(
    r"(app\.|state\.)?(opt|optim\w*|\w+_optimizer)\.(\w+\.)?(state|param_groups)\."
)
_HELD = re.compile(rf"((?:.*?\.)??(?:{_HOLDER})(?:\.[0-9]+)?)\.(?:state|param_groups)\.")
_ANYWHERE = re.compile(rf"(^|\.)({_HOLDER})\.|(^|\.)(max_)?exp_avg(_sq)?(\.|$)")


def is_optimizer_key(key: str) -> bool:
    """Whether a key of a training state, such as `optimizer`, holds an optimizer."""
    return bool(re.fullmatch(_HOLDER, key))


def is_flattened_slot(key: str) -> bool:
    """Whether one key spells out a whole path, as `optimizer.state.w.exp_avg` does."""
    return bool(_FLAT_SLOT.match(key))


def is_optimizer_state(name: str) -> bool:
    return bool(_ANYWHERE.search(name))


def holder_of(name: str) -> str | None:
    """`app.optim` for `app.optim.state.w.exp_avg`, and None if `name` is no slot or setting."""
    found = _HELD.match(name)
    return found[1] if found else None


def stored_parameter_of(name: str) -> str | None:
    """`module.w` for `optimizer.state.module.w.exp_avg`, and None if `name` is no slot."""
    found = _SLOT.search(name)
    return found[1] if found else None
