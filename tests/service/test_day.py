"""A team's day, on one `serve` that is started as the docs' systemd unit starts it."""

import http.server
import json
import re
import shlex
import subprocess
import sys
import threading
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import psutil
import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

from ckptflow.client import ExportCallback, NotifyError, notify
from ckptflow.service.servers import free_port
from tests.support import training
from tests.support.servers import CKPTFLOW, Api, process, wait_for
from tests.support.tensors import exported, flip_bit, save_dcp
from tests.test_docs import block_with

IDS = torch.arange(16).reshape(2, 8)
# It refuses by name, holds a run for as long as a file says so, and rates by the step's number.
GATE = """
import json, pathlib, re, sys, time
here, export = pathlib.Path(__file__).parent, sys.argv[1]
while "held" in export and (here / "hold").exists():
    (here / "holding").touch()
    time.sleep(0.1)
step = re.findall("[.](?:checkpoint|step)-([0-9]+)[.]", export)
print(json.dumps({"loss": int(step[0]) if step else 9}))
sys.exit("loss 9.7 is `too` high" if "diverged" in export else 0)
"""


@pytest.fixture
def day(tmp_path, monkeypatch):
    runs, models, port = tmp_path / "runs", tmp_path / "models", free_port()
    runs.mkdir()
    (tmp_path / "gate.py").write_text(GATE)
    line = re.search("ExecStart=(.*)", block_with("ExecStart", "ini"))[1]
    command = [CKPTFLOW, *shlex.split(line.replace("/data", str(tmp_path)))[1:], "--port", port]
    command += ["--settle", 0, "--keep", 3]
    command += ["--gate", shlex.join([sys.executable, str(tmp_path / "gate.py")])]
    api, log = Api(f"http://127.0.0.1:{port}/api"), tmp_path / "log"
    monkeypatch.setenv("PREFECT_API_URL", api.url)
    monkeypatch.setenv("PREFECT_HOME", str(tmp_path / "home"))
    with ExitStack() as started:

        def start(*flags):
            log.touch()
            before = log.read_text().count("UI: ")
            serve = started.enter_context(process([*command, *flags], log, PREFECT_API_URL=""))
            wait_for(
                lambda: log.read_text().count("UI: ") > before or serve.poll() is not None, 300
            )
            assert serve.poll() is None, log.read_text()
            return serve

        yield SimpleNamespace(runs=runs, models=models, api=api, start=start, log=log)


@contextmanager
def webhook():
    posts = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            posts.append(json.loads(body) if isinstance(body, str) else body)
            self.send_response(204)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", posts
        server.shutdown()


def logits(model):
    with torch.no_grad():
        return model.eval()(IDS).logits


def train(model, folder, steps, callbacks=()):
    """Returns the logits of the final model."""
    arguments = TrainingArguments(
        folder, max_steps=steps, save_steps=1, learning_rate=0.05, use_cpu=True, report_to=[]
    )
    data = [{"input_ids": row, "labels": row} for row in IDS]
    trainer = Trainer(model, arguments, train_dataset=data, callbacks=list(callbacks))
    trainer.train()
    trainer.save_model()
    return logits(model)


def save_other(folder, shift):
    model = training.llama()
    model.model.norm.weight.data += shift
    model.save_pretrained(folder)
    return logits(model)


def sweep(api):
    return api.wait_for_end(api.start("sweep"))


@pytest.mark.slow
def test_a_teams_day(cli, day, tmp_path, monkeypatch):
    runs, models, api, want = day.runs, day.models, day.api, {}
    serve = day.start("--sweep", "off")

    # A Trainer announces its checkpoints, and then its final model.
    want["sft/final"] = train(training.llama(), runs / "sft", 2, [ExportCallback()])
    assert [run["state_name"] for run in api.ended("sft", count=3)] == ["Completed"] * 3
    assert notify(runs / "sft", wait=True) == str(models / "sft/final")

    # The gate refuses one, and `serve` is killed while it holds another.
    save_other(runs / "diverged/step-1", 1)
    assert "loss 9.7" in cli("notify", runs / "diverged/step-1", "--wait", code=4).err
    want["held-model"] = save_other(runs / "slow/step-1", 2)
    (tmp_path / "hold").touch()
    notify(runs / "slow/step-1", "held-model", {"max_shard_size": "20kB"})
    wait_for((tmp_path / "holding").exists)
    family = psutil.Process(serve.pid).children(recursive=True)
    serve.kill()
    serve.wait()
    serve = day.start("--sweep", "off")
    assert all(not each.is_running() or each.status() == "zombie" for each in family)
    (tmp_path / "hold").unlink()
    wait_for(lambda: api.runs("slow/step-1", "COMPLETED"))
    assert (models / "held-model/model.safetensors.index.json").exists()

    # Nobody announces a LoRA run, a `last` that is saved twice, or a damaged checkpoint.
    training.llama().save_pretrained(runs / "base/llama")
    lora = get_peft_model(training.llama(), LoraConfig(target_modules=["q_proj", "v_proj"]))
    want["lora/final"] = train(lora, runs / "lora", 3)
    (runs / "lora/ckptflow.yaml").write_text(block_with("base:", "yaml").replace("bf16", "fp32"))
    state = training.llama().state_dict()
    flip_bit(save_dcp(state, runs / "damaged/step-1") / "__0_0.distcp", state["lm_head.weight"])
    training.llama().config.save_pretrained(runs / "damaged")
    save_other(runs / "pretrain/last", 3)
    assert sweep(api)["state_name"] == "CompletedWithFailures"
    want["pretrain/last"] = save_other(runs / "pretrain/last", 4)
    with webhook() as (url, posts):
        monkeypatch.setenv("WEBHOOK_URL", url)
        subprocess.run([sys.executable, "-P", "-c", block_with("CallWebhook")], check=True)
        assert "1 published" in sweep(api)["state"]["message"]
        assert wait_for(lambda: posts)[0]["export"]["dest"] == str(models / "pretrain/last")

    steps = ["sft/checkpoint-1", "sft/checkpoint-2", "lora/checkpoint-2", "lora/checkpoint-3"]
    found = [str(path.parent.relative_to(models)) for path in models.rglob("ckptflow.json")]
    assert sorted(found) == sorted([*want, *steps])
    assert (models / "lora/latest").read_text() == "final\n"
    for name in found:
        got = logits(AutoModelForCausalLM.from_pretrained(models / name))
        torch.testing.assert_close(got, want.get(name, got), atol=1e-4, rtol=1e-4)
        events = wait_for(lambda name=name: api.events("checkpoint.published", f'models/{name}"'))
        assert events[0]["loads"] and events[0]["warnings"] == []
    for name, cause in (("diverged/step-1", "loss 9.7"), ("damaged/step-1", "CRC")):
        assert cause in api.runs(name, "FAILED")[0]["state"]["message"]
        events = wait_for(lambda name=name: api.events("checkpoint.failed", name))
        assert cause in events[0]["error"]
    assert day.log.read_text().count("CRC") == 1

    # After a clean restart, the schedule finds a checkpoint that was saved well after it.
    serve.terminate()
    assert serve.wait(60) == 0
    serve = day.start("--sweep", 5)
    wait_for(lambda: [run for run in api.runs("sweep ", "COMPLETED") if run["auto_scheduled"]])
    late = save_other(runs / "late/step-1", 5)
    wait_for(lambda: api.runs("late/step-1", "COMPLETED"))
    got = logits(AutoModelForCausalLM.from_pretrained(models / "late/step-1"))
    torch.testing.assert_close(got, late)

    # After a restart with other settings, the exports follow those.
    serve.terminate()
    assert serve.wait(60) == 0
    (tmp_path / "site.yaml").write_text("dtype: bf16")
    settings = ("--config", tmp_path / "site.yaml", "--keep-best", 1, "loss")
    serve = day.start("--sweep", "off", "--only", "lora", "--only", "late", *settings)
    sweep(api)
    assert exported(models / "late/step-1")["lm_head.weight"].dtype == torch.bfloat16
    assert exported(models / "lora/final")["lm_head.weight"].dtype == torch.float32  # its own file
    assert (models / "lora/best").read_text() == "checkpoint-1\n"
    status = cli("status", "--dest-root", models, "--json").json["runs"]
    (steps,) = [run["steps"] for run in status if run["name"] == "lora"]
    assert [(step["name"], step["best"], step["latest"]) for step in steps] == [
        ("checkpoint-1", True, False),
        ("checkpoint-2", False, False),
        ("checkpoint-3", False, False),
        ("final", False, True),
    ]
    (shown,) = api.post("/artifacts/filter", {"artifacts": {"key": {"like_": "run-lora-"}}})
    assert "4 exported" in shown["description"] and "Best: ` checkpoint-1 `" in shown["data"]

    # Its server dies: it ends, so that systemd starts it again.
    (server,) = [
        c for c in psutil.Process(serve.pid).children() if "server_process" in str(c.cmdline())
    ]
    server.kill()
    assert serve.wait(60) == 5 and "Traceback" not in day.log.read_text()
    with pytest.raises(NotifyError, match="did not reach"):
        notify(runs / "sft", timeout=0.1, wait=True)
