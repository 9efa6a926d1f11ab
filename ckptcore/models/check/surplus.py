"""Tells the surplus tensors that are harmless from the trained weights that a loader would lose."""

import re

from ckptcore.models import catalogue
from ckptcore.models.architecture import Architecture
from ckptcore.models.names.wrappers import root

# Tables, masks and counters that a model computes again, and scales that only engines read.
_BUFFER = re.compile(
    r"(.*\.)?(\w*inv_freq|(cos|sin)_cached|freqs_cis|masked_bias|causal_mask|attn\.bias"
    r"|position_ids|num_batches_tracked|_extra_state|_float_tensor|(q|k|v|kv|prob_output)_scale)"
)
# Modules beside the model, which read its output and do not change that output.
_SEPARATE = re.compile(
    r"(\w+_)?heads?|score|classifier|pooler|(\w+_)?loss(_\w+)?|criterion|critic|reward|value|mtp"
)


def is_harmless(architecture: Architecture, name: str) -> bool:
    """Whether the model gives the trainer's logits although the loader passes over this tensor."""
    if _BUFFER.fullmatch(name) or architecture.is_extra_layer(name):
        return True
    module, own = name.partition(".")[0], architecture.facts.roots
    if root(name) in own:
        return False
    is_own_module = any(each.partition(".")[0] == module for each in own)
    if is_own_module and module != architecture.facts.base and root(name).endswith(".bias"):
        return False
    others = catalogue.classes(architecture.model_type or "").values()
    spellings = {root(name), root(f"{architecture.facts.base}.{name}")}
    if any(spellings.intersection(other.roots) - set(own) for other in others):
        return True  # a head of another class of this model type
    return not is_own_module and bool(_SEPARATE.fullmatch(module))
