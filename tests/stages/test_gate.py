"""A gate sees the whole export before anybody else does, and can refuse it."""

import json
import os
import shlex
import sys
from contextlib import suppress

import psutil
import pytest
import torch
from safetensors.torch import save_file

from tests.support import training
from tests.support.servers import wait_for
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


def test_a_gate_that_hangs_is_ended_with_its_children(convert, source, tmp_path):
    gate = shlex.join(["sh", "-c", f"echo begun; sleep 20 & echo $! > {tmp_path}/pid; wait"])
    refused = convert(source, "--gate", gate, "--gate-timeout", 1, "--json", code=4).json
    assert refused["gate"] == "begun" and "--gate-timeout" in refused["remedy"]
    with suppress(psutil.NoSuchProcess):
        child = psutil.Process(int((tmp_path / "pid").read_text()))
        wait_for(lambda: child.status() == "zombie", 5)


def test_on_a_store_it_gets_a_local_copy(cli, source, tmp_path):
    code = f"import shutil; shutil.copytree(sys.argv[1], {str(tmp_path / 'seen')!r})"
    gate = python(f"{code}; print(sys.argv[1], os.environ['CKPTFLOW_EXPORT_URL'])")
    dest = f"memory://bucket/{tmp_path.name}"
    result = cli("convert", source, dest, "--direct", "--gate", gate, "--json").json
    copy, url = result["gate"].split()
    assert_same(exported(tmp_path / "seen"), weights())
    assert not os.path.exists(copy) and url.startswith("memory://bucket/")


@pytest.mark.parametrize(
    ("printed", "metrics"),
    [
        ('{"loss": 1.5, "n": 3, "set": "a", "ok": true, "gap": NaN}', {"loss": 1.5, "n": 3}),
        ('{"loss": 1.5}\ndone', {}),
        ("[1.5]", {}),
        ('{"loss": 1e999, "huge": 1' + "0" * 400 + "}", {}),
    ],
)
def test_metrics_are_the_numbers_on_its_last_line(cli, convert, source, out, printed, metrics):
    gate = python(f"print({printed!r}, flush=True); print('a late warning', file=sys.stderr)")
    for status in ("published", "unchanged"):
        result = convert(source, "--gate", gate, "--json").json
        assert (result["status"], result["metrics"]) == (status, metrics)
    assert json.loads((out / "ckptflow.json").read_text()).get("metrics", {}) == metrics
    cli("verify", out)


@pytest.mark.slow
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
