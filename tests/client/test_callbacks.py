"""The real trainers with our callbacks, against a server that only notes what it is sent."""

import http.server
import json
import os
import subprocess
import sys
import threading
from importlib import import_module

import pytest
import torch
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

from ckptflow.client import ExportCallback, LightningExportCallback
from ckptflow.service.servers import api_address, free_port
from tests.support import ranks, training
from tests.support.servers import wait_for
from tests.support.tensors import assert_same, exported


@pytest.fixture
def announced(monkeypatch):
    """The payload of each event. An event for a path that does not exist yet is an error."""
    payloads = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            (event,) = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            payload = event["payload"]
            payloads.append(payload if os.path.exists(payload["source"]) else {"source": "early"})
            self.send_response(204)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("PREFECT_API_URL", api_address(server.server_port))
        yield payloads
        server.shutdown()


def sources(payloads, count, folder):
    wait_for(lambda: len(payloads) >= count, 30)
    return sorted(os.path.relpath(payload["source"], folder) for payload in payloads)


def train(folder, callback, **settings):
    arguments = TrainingArguments(
        folder, max_steps=2, save_steps=1, use_cpu=True, report_to=[], **settings
    )
    data = [{"input_ids": row, "labels": row} for row in training.IDS]
    trainer = Trainer(training.llama(), arguments, train_dataset=data, callbacks=[callback])
    trainer.train()
    return trainer


def fit(folder, callback, package="lightning.pytorch", devices=1):
    lightning = import_module(package)

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = training.llama()

        def training_step(self, batch):
            return self.model(training.IDS, labels=training.IDS).loss

        def configure_optimizers(self):
            return training.adamw(self)

    saving = lightning.callbacks.ModelCheckpoint(
        folder / "checkpoints", "{step}", every_n_train_steps=1, save_top_k=-1, save_last=True
    )
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(
        accelerator="cpu", devices=devices, max_steps=2, callbacks=[saving, callback], **quiet
    )
    trainer.fit(Module(), torch.utils.data.DataLoader(range(9)))
    trainer.save_checkpoint(folder / "final.ckpt")
    return trainer


TRAINERS = ["checkpoint-1", "checkpoint-2"]
LIGHTNINGS = ["checkpoints/step=1.ckpt", "checkpoints/step=2.ckpt", "final.ckpt"]


@pytest.mark.parametrize("final", [".", "final"])
def test_trainer_announces_each_save_and_the_final_model(announced, tmp_path, final):
    training.llama(seed=1).save_pretrained(tmp_path / "earlier")
    train(tmp_path, ExportCallback({"dtype": "bf16"})).save_model(tmp_path / final)
    assert sources(announced, 3, tmp_path) == sorted([*TRAINERS, final])
    assert all(payload["options"] == {"dtype": "bf16"} for payload in announced)


@pytest.mark.parametrize("package", ["lightning.pytorch", "pytorch_lightning"])
def test_lightning_announces_each_save_and_the_final_model(announced, tmp_path, package):
    fit(tmp_path, LightningExportCallback(), package)
    assert sources(announced, 3, tmp_path) == LIGHTNINGS


def assert_recorded(convert, source, *options):
    convert(source, *options, "--set", "hidden_act=sigmoid", "--overwrite", code=4)
    result = convert(source, *options, "--json", "--overwrite").json
    assert result["reference"]["status"] == "matches"


def test_both_callbacks_record_a_reference_for_each_save(announced, convert, tmp_path):
    train(tmp_path / "a", ExportCallback()).save_model(tmp_path / "a/final")
    fit(tmp_path / "b", LightningExportCallback())
    sources(announced, 6, tmp_path)
    for name in (*TRAINERS, "final"):
        assert_recorded(convert, tmp_path / "a" / name)
    for name in LIGHTNINGS:
        assert_recorded(convert, tmp_path / "b" / name, "--assets", tmp_path / "a/final")


def test_a_model_that_cannot_be_recorded_trains_on(announced, tmp_path, monkeypatch):
    monkeypatch.setattr("ckptflow.client.reference.make_probe", lambda *_: 1 / 0)
    train(tmp_path, ExportCallback())
    assert sources(announced, 2, tmp_path) == TRAINERS
    assert not list(tmp_path.rglob("*.ckptflow-reference"))


@pytest.mark.slow
def test_a_real_model_under_trainer_in_bf16(announced, convert, smollm, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(smollm, dtype=torch.float32)
    settings = {"max_steps": 1, "save_steps": 1, "save_only_model": True, "bf16": True}
    arguments = TrainingArguments(tmp_path / "run", use_cpu=True, report_to=[], **settings)
    data = [{"input_ids": training.IDS[0, :4], "labels": training.IDS[0, :4]}]
    Trainer(model, arguments, train_dataset=data, callbacks=[ExportCallback()]).train()
    step = tmp_path / "run/checkpoint-1"
    for fault in ("rope_theta=1000000", "rope_theta=10000"):
        assert "trainer recorded" in convert(step, "--set", fault, code=4).err
    assert_recorded(convert, step, "--dtype", "bf16")
    result = convert(step, "--quantize", "fp8-channel", "--json", "--overwrite").json
    assert result["reference"]["status"] == "matches"


@pytest.mark.parametrize("is_configured", [True, False])
def test_training_goes_on_without_a_server(tmp_path, monkeypatch, caplog, is_configured):
    monkeypatch.setenv("PREFECT_API_URL", api_address(free_port()) if is_configured else "")
    monkeypatch.setattr("ckptflow.client.announcer.log.handlers", [caplog.handler])
    trainer = train(tmp_path / "a", ExportCallback(timeout=0.1))
    trainer.save_model()
    assert_same(exported(tmp_path / "a"), trainer.model.state_dict())
    assert fit(tmp_path / "b", LightningExportCallback(timeout=0.1)).global_step == 2
    wait_for(lambda: len({text for text in caplog.messages if "not announced" in text}) == 6, 30)


def train_both_on_two_ranks(rank, folder):
    os.environ |= {"MASTER_ADDR": "127.0.0.1", "LOCAL_WORLD_SIZE": "2", "LOCAL_RANK": str(rank)}
    trainer = train(folder / "a", ExportCallback(), ddp_backend="gloo")
    assert trainer.args.world_size == 2
    assert fit(folder / "b", LightningExportCallback(), devices=2).world_size == 2
    trainer.save_model()  # the last thing that the process does


@pytest.mark.slow
def test_of_two_ranks_one_announces(announced, tmp_path):
    ranks.run(train_both_on_two_ranks, 2, tmp_path)
    want = ["a", *(f"a/{name}" for name in TRAINERS), *(f"b/{name}" for name in LIGHTNINGS)]
    assert sources(announced, 6, tmp_path) == want


@pytest.mark.slow
def test_a_script_that_saves_no_final_model_ends_and_announces_none(announced, tmp_path):
    script = f"from {__name__} import *; train({str(tmp_path)!r}, ExportCallback())"
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)
    assert sources(announced, 2, tmp_path) == TRAINERS
