"""`ckptflow eval`, and the bounds of `convert`, against transformers' own figures."""

import json
import math

import pytest
import torch

from tests.support import models
from tests.support.tensors import exported

WORDS = [number * 7 % 37 for number in range(1, 41)]
IDS = torch.tensor([WORDS])


def saved(folder, model):
    models.tokenizer().save_pretrained(folder)
    model.save_pretrained(folder)
    return folder


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text").write_text(" ".join(f"w{word}" for word in WORDS) + "\n")
    return tmp_path / "text"


@torch.no_grad()
def loss_of(model, ids=IDS):
    return model(input_ids=ids, labels=ids).loss.item()


@pytest.mark.parametrize(
    "model_type, changes",
    [
        ("llama", {}),
        ("gemma2", {"final_logit_softcapping": 2.0}),
        ("bert", {"max_position_embeddings": 64}),
        ("t5", {"decoder_start_token_id": 0}),
    ],
)
def test_the_loss_is_transformers_own(cli, tmp_path, text, model_type, changes):
    model = models.tiny(model_type, **changes)
    outcome = cli("eval", saved(tmp_path / "in", model), "--text", text, "--json")
    assert outcome.json["loss"] == pytest.approx(loss_of(model), abs=1e-5)
    assert outcome.json["perplexity"] == pytest.approx(math.exp(loss_of(model)), rel=1e-4)
    assert outcome.json["tokens"] == 40 and "layer 1 of" in outcome.err


def test_an_encoder_decoder_without_a_first_token_runs(convert, tmp_path):
    source = models.step(tmp_path / "in", models.tiny("t5"))
    assert convert(source, "--verify", "model", "--json").json["verified"] == "model"


def test_a_text_longer_than_the_context_is_cut_into_windows(cli, tmp_path, text):
    model = models.tiny("gpt2")
    found = cli("eval", saved(tmp_path / "in", model), "--text", text, "--json").json
    total = sum(loss_of(model, ids) * (ids.numel() - 1) for ids in IDS.split(16, dim=1))
    assert (found["window"], found["loss"]) == (16, pytest.approx(total / 37, abs=1e-5))


def test_the_text_may_be_saved_in_any_usual_way(cli, tmp_path, text):
    source, content = saved(tmp_path / "in", models.tiny("llama")), text.read_text()
    losses = set()
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        text.write_text(content, encoding, newline="\r\n")
        losses.add(cli("eval", source, "--text", text, "--json").json["loss"])
    assert len(losses) == 1
    faults = {"UTF-8": b"w1 caf\xe9", "empty": b" \n", "limit": b"w1 " * 2**19, "two": b"w1"}
    for word, data in faults.items():
        text.write_bytes(data)
        assert word in cli("eval", source, "--text", text, code=2).err


def test_without_a_tokenizer_the_repeat_is_scored(cli, tmp_path, text):
    source = models.step(tmp_path / "in", models.tiny("llama"))
    found = cli("eval", source, "--json").json
    assert found["loss"] is None and found["repeat_loss"] > 1
    assert "tokenizer" in cli("eval", source, "--text", text, code=2).err
    assets = saved(tmp_path / "assets", models.tiny("llama", seed=1))
    found = cli("eval", source, "--text", text, "--assets", assets, "--json").json
    assert found["loss"] == pytest.approx(loss_of(models.tiny("llama")), abs=1e-5)


@pytest.mark.parametrize(
    "weight, part",
    [
        ("model.layers.0.self_attn.q_proj.weight", "layer 0's attention"),
        ("model.layers.1.mlp.up_proj.weight", "layer 1's MLP"),
        ("lm_head.weight", "the output"),
    ],
)
def test_against_another_model(cli, tmp_path, text, weight, part):
    right, wrong = models.tiny("llama"), models.tiny("llama")
    wrong.get_parameter(weight).data = wrong.get_parameter(weight).data.flip(0)
    arguments = saved(tmp_path / "wrong", wrong), "--against", saved(tmp_path / "right", right)
    found = cli("eval", *arguments, "--text", text, "--json").json
    with torch.no_grad():
        p, q = (model(IDS).logits.double().log_softmax(-1) for model in (right, wrong))
    assert found["kl"] == pytest.approx((p.exp() * (p - q)).sum(-1).mean().item(), rel=1e-3)
    assert found["top_token_agreement"] == (p.argmax(-1) == q.argmax(-1)).double().mean().item()
    assert found["first_difference"]["part"] == part
    assert f"They part at {part}" in cli("eval", *arguments).out


def test_a_cast_is_no_difference(cli, convert, tmp_path, out):
    convert(source := saved(tmp_path / "in", models.tiny("llama")), "--dtype", "bf16")
    found = cli("eval", out, "--against", source, "--json").json
    assert 0 < found["kl"] < 1e-3 and found["first_difference"] is None


def test_a_lost_or_misshapen_weight_is_named(cli, tmp_path):
    model = models.tiny("llama")
    state = {name: t for name, t in model.state_dict().items() if "1.mlp.up" not in name}
    assert "up_proj" in cli("eval", models.step(tmp_path / "a", model, state), code=3).err
    wider = models.step(tmp_path / "b", model, intermediate_size=21)
    assert "[21, 48]" in cli("eval", wider, code=3).err


def test_a_model_that_takes_no_text_is_never_said_to_pass(cli, convert, tmp_path, out):
    source = models.step(tmp_path / "in", models.tiny("vit"))
    assert "ViTForImageClassification cannot be run" in cli("eval", source, code=4).err
    convert(source, "--max-kl", "1", code=4)
    result = convert(source, "--verify", "model", "--json").json
    assert result["verified"] == "reload" and "takes no text" in result["warnings"][0]
    assert json.loads((out / "ckptflow.json").read_text())["job"]["verify"] == "reload"


def test_max_loss(convert, tmp_path, text, out):
    source, loss = saved(tmp_path / "in", models.tiny("llama")), loss_of(models.tiny("llama"))
    error = convert(source, "--text", text, "--max-loss", loss - 0.01, code=4).err
    assert f"{loss:.4g}" in error
    gate = ("--gate", """sh -c 'echo {\\"reward\\": 2}'""")
    result = convert(source, "--text", text, "--max-loss", loss + 0.01, *gate, "--json").json
    assert result["metrics"]["loss"] == pytest.approx(loss) and result["metrics"]["reward"] == 2
    assert json.loads((out / "ckptflow.json").read_text())["metrics"] == result["metrics"]
    convert(source, "--text", text, "--max-loss", loss - 0.01, code=4)  # the export stays


def test_max_kl_measures_the_export_against_the_unrounded_model(convert, tmp_path, text, out):
    exact = models.tiny("llama")
    options = saved(tmp_path / "in", exact), "--text", text, "--dtype", "bf16"
    found = convert(*options, "--max-kl", 0.01, "--json").json["metrics"]["kl"]
    rounded = models.tiny("llama")
    rounded.load_state_dict(exported(out))
    with torch.no_grad():
        p, q = (model(IDS).logits.double().log_softmax(-1) for model in (exact, rounded))
    assert found == pytest.approx((p.exp() * (p - q)).sum(-1).mean().item(), rel=0.01)
    more = "--quantize", "fp8-channel", "--max-kl", 2 * found
    assert "KL divergence" in convert(*options, *more, code=4, dest=tmp_path / "fp8").err


def test_a_bound_that_cannot_be_measured_does_not_pass(convert, tmp_path):
    reward = models.tiny("llama", "LlamaForSequenceClassification", num_labels=1)
    source = saved(tmp_path / "in", reward)
    assert "has no loss" in convert(source, "--max-loss", 9, code=4).err
    assert "has no KL" in convert(source, "--max-kl", 9, code=4).err
    convert(source, "--max-loss", "nan", code=2)
    convert(source, "--verify", "model")
