"""`--card` for a folder."""

import os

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
    convert(source, "--card", "--overwrite")
    assert card.read_text() == "My own words"
    assert "README.md" in convert(source, "--overwrite", code=5).err


def test_another_source_is_not_taken_for_the_same_export(convert, tmp_path):
    for seed in (0, 1):
        models.step(tmp_path / f"{seed}", training.llama(seed))
    convert(tmp_path / "0", "--card")
    assert "another export" in convert(tmp_path / "1", "--card", code=5).err
