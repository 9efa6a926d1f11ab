"""A gate sees the whole export before anybody else does, and can refuse it."""

import shlex
import sys

import pytest
import torch
from safetensors.torch import save_file

from tests.support import training
from tests.support.tensors import assert_same, exported, save_dcp, weights
from tests.test_docs import blocks


def python(code):
    return shlex.join([sys.executable, "-c", f"import os, sys; {code}"])


@pytest.fixture
def source(tmp_path):
    return save_dcp(weights(), tmp_path / "in")


def test_it_gets_the_whole_unpublished_export_as_one_argument(convert, source, tmp_path):
    dest = tmp_path / "a b; touch $HOME"
    gate = python(f"print(sorted(os.listdir(sys.argv[1])), os.path.exists({str(dest)!r}))")
    result = convert(source, "--gate", gate, "--json", dest=dest).json
    assert result["gate"] == "['ckptflow.json', 'model.safetensors'] False"
    assert gate not in (dest / "ckptflow.json").read_text()  # it may hold a secret


def test_a_refusal_keeps_the_old_export_and_shows_the_output(convert, source, out):
    convert(source)
    gate = python("print('first'); sys.exit('too high')")
    refused = convert(source, "--dtype", "bf16", "--overwrite", "--gate", gate, "--json", code=4)
    assert "exit code 1" in refused.json["error"]
    assert sorted(refused.json["gate"].split("\n")) == ["first", "too high"]
    assert_same(exported(out), weights())


def test_an_existing_export_meets_each_gate_once(convert, source):
    convert(source, "--gate", python("print('ran')"))
    assert convert(source, "--gate", python("print('ran')"), "--json").json["gate"] is None
    convert(source, "--gate", python("sys.exit(1)"), code=4)


def test_it_may_not_change_what_was_verified(convert, source):
    gate = python("open(sys.argv[1] + '/model.safetensors', 'ab').write(b'x')")
    assert "has changed model.safetensors" in convert(source, "--gate", gate, code=4).err


@pytest.mark.parametrize("gate", ["no-such-program", "'unclosed", " "])
def test_one_that_cannot_run_is_refused_before_writing(convert, source, gate):
    assert "gate" in convert(source, "--gate", gate, code=2).err


def test_the_loss_gate_of_the_docs(convert, tmp_path):
    model, ids = training.llama(), torch.arange(16).reshape(2, 8)
    model.save_pretrained(tmp_path / "in")
    save_file({"input_ids": ids}, tokens := tmp_path / "held-out.safetensors")
    (script := tmp_path / "check_loss.py").write_text(blocks("guarantees.md", "python")[0])
    loss = model(ids, labels=ids).loss.item()
    for limit, code in ((loss - 0.01, 4), (loss + 0.01, 0)):
        gate = shlex.join(map(str, [sys.executable, script, tokens, limit]))
        outcome = convert(tmp_path / "in", "--gate", gate, code=code)
        assert f"loss {loss:.3f}" in outcome.err + outcome.out
