"""A module gets the value that PEFT would give it from `rank_pattern` or `alpha_pattern`."""

import re

from hypothesis import example, given, settings
from hypothesis import strategies as st
from peft.utils.other import get_pattern_key

from ckptcore.formats.peft.patterns import ModulePatterns


def texts(*pieces):
    return st.lists(st.sampled_from(pieces), min_size=1, max_size=4).map("".join)


keys = texts("a", "1", ".") | texts("a", "1", ".", r"\.", "_", "[0-9]+", ".*", "^", "(a|_)")


@settings(max_examples=500)
@given(st.lists(keys, unique=True, max_size=12), texts("a", "1", ".", "_", "a.", "1."))
@example(["proj", r"q\.proj", "q.proj", "q_proj"], "layers.0.q_proj")
@example(["1.mlp", "11.mlp", ".*mlp"], "layers.11.mlp")
@example([".*mlp", "11.mlp"], "layers.11.mlp")
def test_the_first_key_that_matches_wins(keys, module):
    values = {key: number for number, key in enumerate(keys)}
    patterns = ModulePatterns({re.compile(key): value for key, value in values.items()})
    assert patterns.get(module, -1) == values.get(get_pattern_key(keys, module), -1)
