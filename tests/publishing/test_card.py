"""`--card` for a folder."""

import json
import os

from peft import LoraConfig, get_peft_model

from tests.support import models, training


def test_a_card_is_ours_until_somebody_edits_it(cli, convert, tmp_path, out):
    source = models.step(tmp_path / "in", training.llama())
    convert(source, "--card", "--dtype", "bf16")
    card = out / "README.md"
    assert "cast to bf16" in card.read_text()
    assert str(tmp_path) not in card.read_text() + (out / "ckptflow.json").read_text()
    os.utime(source / "state.pt")
    assert convert(source, "--card", "--dtype", "bf16", "--json").json["status"] == "unchanged"
    convert(source, "--card", "--overwrite")
    assert "bf16" not in card.read_text()

    card.write_text("My own words")
    cli("verify", out)
    assert "describes the replaced model" in convert(source, "--card", "--overwrite").err
    assert card.read_text() == "My own words"
    assert "README.md" in convert(source, "--overwrite", code=5).err


def test_another_source_is_not_taken_for_the_same_export(convert, tmp_path):
    for seed in (0, 1):
        models.step(tmp_path / f"{seed}", training.llama(seed))
    convert(tmp_path / "0", "--card")
    assert "another export" in convert(tmp_path / "1", "--card", code=5).err


def test_configs_lose_their_paths(convert, tmp_path, out):
    (model := training.llama()).save_pretrained(base := tmp_path / "base")
    models.tokenizer().save_pretrained(base)
    (base / "tokenizer_config.json").write_text(json.dumps({"name_or_path": str(base)}))
    model.name_or_path = str(base)
    get_peft_model(model, LoraConfig()).save_pretrained(tmp_path / "lora")
    assert "private path" in convert(tmp_path / "lora", "--card", "--assets", base).err
    assert (out / "tokenizer_config.json").exists()
    assert not [file for file in out.iterdir() if str(base).encode() in file.read_bytes()]
