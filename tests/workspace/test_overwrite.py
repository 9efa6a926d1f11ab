"""An export that does not load never replaces a model that loads."""

import pytest

from tests.support.models import saved, step, tiny
from tests.support.tensors import assert_same, digests, exported, save_dcp


@pytest.fixture(params=["export", "save_pretrained"])
def before(request, convert, tmp_path, out):
    """The digests of a Llama at the destination."""
    if request.param == "export":
        convert(step(tmp_path / "old", tiny("llama", seed=1)))
    else:
        tiny("llama", seed=1).save_pretrained(out)
    return digests(out, "*")


@pytest.mark.parametrize("to", ["hf", "dcp"])
def test_an_export_without_a_config_is_refused(convert, before, tmp_path, out, to):
    model = tiny("llama")
    source = save_dcp({"model": model.state_dict()}, tmp_path / "in")
    for dry in ((), ("--dry-run",)):
        assert "--assets" in convert(source, "--overwrite", "--to", to, *dry, code=5).err
    assert digests(out, "*") == before and not (tmp_path / ".out.ckptflow").exists()
    want = saved(tmp_path / "base", model)
    convert(source, "--overwrite", "--assets", tmp_path / "base")
    assert_same(exported(out), want)


@pytest.mark.parametrize("option", [("--include", "lm_head.*"), ("--exclude", "*.layers.1.*")])
def test_a_part_is_refused(convert, before, tmp_path, out, option):
    source = step(tmp_path / "in", tiny("llama"))
    assert "another destination" in convert(source, "--overwrite", *option, code=5).err
    assert digests(out, "*") == before


def test_a_part_that_only_transformers_can_tell_is_refused(convert, before, tmp_path, out):
    source = step(tmp_path / "in", tiny("gpt2"))
    assert "the part" in convert(source, "--overwrite", "--exclude", "*.h.1.*", code=5).err
    assert digests(out, "*") == before


def test_a_model_under_other_names_is_refused(convert, tmp_path, out):
    convert(source := step(tmp_path / "in", tiny("llama")))
    before = digests(out, "*")
    assert "does not load" in convert(source, "--overwrite", "--rename", "mlp=ffn", code=5).err
    assert digests(out, "*") == before


def test_a_filter_that_leaves_a_whole_model_is_allowed(convert, before, tmp_path, out):
    model = tiny("llama")
    state = model.state_dict() | {"v_head.summary.weight": model.lm_head.weight[:1].detach()}
    convert(step(tmp_path / "in", model, state), "--overwrite", "--exclude", "v_head.*")
    assert_same(exported(out), saved(tmp_path / "want", model))


def test_a_part_may_replace_a_part(convert, tmp_path, out):
    source = step(tmp_path / "in", model := tiny("llama"))
    convert(source, "--include", "model.norm.*")
    convert(source, "--include", "lm_head.*", "--overwrite")
    assert_same(exported(out), {"lm_head.weight": model.lm_head.weight})
