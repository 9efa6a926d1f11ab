"""--source-names: a trainer's own names, translated by the user's file."""

import re

import pytest
import torch
import yaml

import ckptcore
from tests.support import models
from tests.support.tensors import assert_same, exported, load_dcp

ATTENTION = "model.layers.{i}.self_attn"
RULES = [
    {"native": "embed", "published": "model.embed_tokens"},
    {"native": "blocks.{i}", "published": "model.layers.{i}"},
    {"native": "blocks.{i}.attn.out", "published": f"{ATTENTION}.o_proj"},
    {
        "native": "blocks.{i}.attn.qkv",
        "published": [f"{ATTENTION}.{x}_proj" for x in "qkv"],
        "shares": ["num_attention_heads", "kv_heads", "kv_heads"],
    },
]


def in_house(model, interleaved=False):
    """The state dict of a trainer that fuses q, k and v, and may rotate neighbouring rows."""

    def rows(weight, heads):
        paired = weight.unflatten(0, (heads, 2, -1)).transpose(1, 2).flatten(0, 2)
        return paired if interleaved else weight

    state = model.state_dict()
    for i in range(2):
        q, k, v = (state.pop(f"{ATTENTION.format(i=i)}.{x}_proj.weight") for x in "qkv")
        state[f"blocks.{i}.attn.qkv.weight"] = torch.cat([rows(q, 4), rows(k, 2), v])
    spellings = {
        "model.embed_tokens": "embed",
        "model.layers": "blocks",
        "self_attn.o_proj": "attn.out",
    }
    return {re.sub("|".join(spellings), lambda m: spellings[m[0]], n): t for n, t in state.items()}


@pytest.fixture
def naming(tmp_path):
    def write(**document):
        (tmp_path / "names.yaml").write_text(yaml.safe_dump({"rules": RULES} | document))
        return tmp_path / "names.yaml"

    return write


@pytest.mark.parametrize("interleaved", [False, True])
def test_the_export_is_the_model(convert, naming, tmp_path, out, interleaved):
    model = models.tiny("llama", tie_word_embeddings=True)
    source = models.step(tmp_path / "in", model, in_house(model, interleaved))
    assert "--source-names" in convert(source, code=3).err
    file = naming(interleaved=interleaved)
    assert not convert(source, "--source-names", file, "--verify", "source").warnings
    assert_same(exported(out), models.saved(tmp_path / "saved", model))
    fresh = models.tiny("llama", seed=1, tie_word_embeddings=True)
    ckptcore.load_into(fresh.state_dict(), source, source_names=str(file))
    assert_same(fresh.state_dict(), model.state_dict())
    convert(
        source, "--source-names", file, "--to", "dcp", "--select", "model", dest=tmp_path / "dcp"
    )
    assert_same(load_dcp(tmp_path / "dcp"), model.state_dict())


def test_other_inputs_are_translated_only_if_they_have_those_names(convert, naming, tmp_path, out):
    a, b, c = (models.tiny("llama", seed=seed) for seed in range(3))
    source, other = (
        models.step(tmp_path / n, m, in_house(m, True)) for n, m in (("a", a), ("b", b))
    )
    c.save_pretrained(tmp_path / "c")
    averaged = ("--average", other, "--average", tmp_path / "c")
    convert(source, "--source-names", naming(interleaved=True), *averaged)
    states = [model.state_dict() for model in (a, b, c)]
    torch.testing.assert_close(exported(out), {n: sum(s[n] for s in states) / 3 for n in states[0]})


def test_an_unstated_order_of_rows_is_warned_of(convert, naming, tmp_path):
    model = models.tiny("llama")
    source = models.step(tmp_path / "in", model, in_house(model))
    assert "interleaved = true" in convert(source, "--source-names", naming()).err


@pytest.mark.parametrize(
    ("rule", "words"),
    [
        ({"native": "nothing", "published": "x"}, "No rule"),
        ({"native": "embed", "publishd": "x"}, "published"),
        ({"native": "blocks.{i}", "published": "model.layers.{j}.{k}"}, "same holes"),
        ({"native": "blocks.{i", "published": "x"}, "no name with"),
        ({"native": "embed", "published": ["a", "b"], "shares": ["heds", "heads"]}, "mean heads"),
        ({"native": "embed", "published": ["a", "b"], "shares": ["heads"]}, "for each part"),
    ],
)
def test_a_wrong_file_is_named(convert, naming, tmp_path, rule, words):
    model = models.tiny("llama")
    source = models.step(tmp_path / "in", model, in_house(model))
    error = convert(source, "--source-names", naming(rules=[rule]), code=2).err
    assert words in error and "names.yaml" in error
