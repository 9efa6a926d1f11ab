import pytest
import torch

from tests.support import training
from tests.support.tensors import assert_same, exported, save_dcp, save_hf, weights


def test_average_over_formats_equals_torch(convert, tmp_path, out):
    a, b, c = (
        weights(seed, dtype=torch.bfloat16) | {"n": torch.tensor(seed)} for seed in (1, 2, 3)
    )
    save_dcp({"model": a}, tmp_path / "a")
    save_hf(b, tmp_path / "b")
    torch.save({"state_dict": c}, tmp_path / "c.pt")
    others = ("--average", tmp_path / "b", "--average", f"{tmp_path}/c.pt:0.5")
    convert(tmp_path / "a", *others, "--verify", "source")
    mean = {n: ((a[n].float() + b[n].float() + 0.5 * c[n].float()) / 2.5).bfloat16() for n in a}
    assert_same(exported(out), mean | {"n": a["n"]})


def test_average_refuses_another_model(convert, tmp_path):
    source = save_hf(weights(), tmp_path / "a")
    for other in (weights(count=2), weights(shape=(4, 6))):
        assert "layer" in convert(source, "--average", save_hf(other, tmp_path / "b"), code=3).err


@pytest.mark.parametrize("dtype", [None, "fp32"])
def test_diffs_are_summed_in_fp32_and_rounded_once(convert, tmp_path, out, dtype):
    base = weights(dtype=torch.bfloat16)
    first, second = (weights(seed, dtype=torch.float16) for seed in (1, 2))
    new = {"new.weight": torch.ones(2)}
    options = [
        "--diff",
        save_hf(first, tmp_path / "1"),
        "--diff",
        save_hf(second | new, tmp_path / "2"),
    ]
    convert(save_dcp(base, tmp_path / "base"), *options, *(("--dtype", dtype) if dtype else ()))
    sums = {n: base[n].float() + first[n].float() + second[n].float() for n in base}
    assert_same(exported(out), {n: t if dtype else t.bfloat16() for n, t in sums.items()} | new)


@pytest.mark.parametrize("in_base", [False, True])
@pytest.mark.parametrize("in_diff", [False, True])
def test_a_tied_head_gets_its_diff_whichever_side_stores_it(
    convert, tmp_path, out, in_base, in_diff
):
    model, name = training.llama(tie_word_embeddings=True), "model.embed_tokens.weight"
    base = {n: t for n, t in model.state_dict().items() if in_base or n != "lm_head.weight"}
    diff = dict.fromkeys([name, "lm_head.weight"][: 1 + in_diff], torch.ones(37, 32))
    source = save_hf(base, tmp_path / "base", model.config.to_dict())
    convert(source, "--diff", save_hf(diff, tmp_path / "diff"), "--to", "meta")
    assert torch.equal(torch.load(out / "consolidated.00.pth")["output.weight"], base[name] + 1)


def test_a_diff_that_matches_nothing_is_refused(convert, tmp_path):
    diff = save_hf({"other": torch.ones(1)}, tmp_path / "diff")
    base = save_hf(weights(), tmp_path / "base")
    assert "shares no name" in convert(base, "--diff", diff, code=3).err
