"""`ckptflow demo`: train, send the event, watch the run, and compare the logits."""

import os
import shlex
import shutil
import sys
import time
from importlib.util import find_spec
from pathlib import Path

from ckptcore.errors import OptionError, StorageError, VerificationError
from ckptflow.cli.output import show
from ckptflow.client import NotifyError, notify
from ckptflow.service import servers
from ckptflow.service.serve import READY

_MARK = ".ckptflow-demo"
_PATIENCE_SECONDS = 300


def demo(where: str) -> None:
    if find_spec("transformers") is None:
        raise OptionError("The demo needs transformers.", "Install ckptflow with its `hf` extra.")
    folder, port = _fresh(Path(where).expanduser().absolute()), servers.free_port()
    runs, models, log = folder / "runs", folder / "models", folder / "serve.log"
    checkpoint, logits = runs / "tiny-llama" / "step-20", folder / "trainer-logits.safetensors"
    runs.mkdir()
    for name in [name for name in os.environ if name.startswith("PREFECT_")]:
        del os.environ[name]  # the demo has a server of its own
    home = os.environ["PREFECT_HOME"] = str(folder / "prefect")
    (folder / "defaults.yaml").write_text("max_shard_size: 150kB\nverify: source\n")
    serve = ["serve", "--source-root", str(runs), "--dest-root", str(models), "--sweep", "off"]
    command = [sys.executable, "-P", "-m", "ckptflow.cli", *serve, "--port", str(port)]
    command += ["--config", str(folder / "defaults.yaml")]
    show(["1. Starting `ckptflow serve`, and training a tiny Llama with FSDP2 on two CPU ranks"])
    with servers.child(command, {**os.environ, "PREFECT_API_URL": ""}, log) as service:
        from ckptflow.cli.demo_training import train

        train(checkpoint, logits)
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while READY not in log.read_text():
            if service.poll() is not None or time.monotonic() > deadline:
                raise StorageError("The demo's service did not start.", f"See {log}.")
            time.sleep(0.5)
        os.environ["PREFECT_API_URL"] = servers.api_address(port)
        show([f"2. Sending training.finished for {checkpoint}, and following its run"])
        try:
            export = notify(checkpoint, wait=True)
        except NotifyError as error:
            raise VerificationError(
                f"The demo's run failed: {error.cause}", error.remedy
            ) from error
        show([f"3. {_compare(Path(export), logits)}"])
    show(
        [
            "To see that run in the Prefect UI, start the service again and open the address:",
            f"   PREFECT_HOME={shlex.quote(home)} {shlex.join([sys.argv[0], *serve])}",
            f"   http://{servers.HOST}:4200/v2/runs",
        ]
    )


def _fresh(folder: Path) -> Path:
    if (folder / _MARK).exists():
        shutil.rmtree(folder)
    elif folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise OptionError(
            f"{folder} is in use, and not by an earlier demo.", "Give another --folder."
        )
    folder.mkdir(parents=True, exist_ok=True)
    (folder / _MARK).touch()
    return folder


def _compare(export: Path, logits: Path) -> str:
    """Load the export as a user would, and compare its logits with the trainer's."""
    from safetensors.torch import load_file
    from transformers import AutoModelForCausalLM
    from transformers.utils.logging import disable_progress_bar

    disable_progress_bar()
    wanted = load_file(logits)
    found = AutoModelForCausalLM.from_pretrained(export)(wanted["input_ids"]).logits
    if not (gap := (found - wanted["logits"]).abs().max().item()) < 1e-4:
        raise VerificationError(f"The logits of {export} are {gap:.2g} off the trainer's.")
    return f"Reloaded {export}: the logits are within {gap:.1g} of the trainer's"
