import codecs
import contextlib
import json
import os
import pty
import resource
import signal
import subprocess
import sys

import pytest
import torch

from ckptcore import Job, OptionError
from tests.support import stalling, training
from tests.support.servers import CKPTFLOW
from tests.support.tensors import FIXTURES, assert_same, exported, save_dcp, save_hf, weights


def imported_by(code):
    script = f"import sys\ntry:\n    {code}\nfinally:\n    print(*sys.modules, file=sys.stderr)"
    return set(
        subprocess.run(
            [sys.executable, "-c", script], capture_output=True, text=True
        ).stderr.split()
    )


def test_heavy_libraries_are_imported_only_where_needed(tmp_path, out):
    source, main = save_dcp(weights(), tmp_path / "in"), "from ckptflow.cli.main import main; main"
    for_help = imported_by(f"{main}(['convert', '--help'])")
    assert "pydantic" in for_help and not {"prefect", "torch", "numpy"} & for_help
    assert not {"prefect", "torch"} & imported_by(
        f"{main}(['convert', '{source}', '{out}', '--direct'])"
    )
    assert out.exists()
    for_trainers = imported_by("from ckptflow.client import notify")
    assert "ckptflow.client" in for_trainers and not {"prefect", "torch", "pydantic"} & for_trainers


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("5GB", 5e9),
        ("5 GiB", 5 * 2**30),
        ("500mb", 5e8),
        ("1.5g", 1.5e9),
        (" 2KB ", 2000),
        ("5e9", 5e9),
        (77, 77),
    ],
)
def test_sizes_as_people_spell_them(text, size):
    assert Job(source="a", dest="b", max_shard_size=text).max_shard_size == size


@pytest.mark.parametrize("text", ["1,5GB", "five", "-1", "0", "5 GB each", True])
def test_what_is_no_size(text):
    with pytest.raises(OptionError, match="memory"):
        Job.parse({"source": "a", "dest": "b", "memory": text})


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("job.yaml", b"source: 0500\ndtype: fp16\nmax-shard-size: 100\ninclude: layer*\nrename:\n"),
        (
            "job.yml",
            codecs.BOM_UTF8 + b"source: 0500\r\nDType: torch.float16\r\nmax_shard_size: 0.1 kB\r\n",
        ),
        ("job.json", '{"source": "0500", "dtype": "FP16", "max_shard_size": 100}'.encode("utf-16")),
        ("job.toml", b'source = "0500"\ndtype = "half"\nmax-shard-size = "100B"\n'),
    ],
)
def test_job_files_as_people_save_them_and_flags_win(cli, tmp_path, out, monkeypatch, name, data):
    monkeypatch.chdir(tmp_path)
    save_dcp(weights(), tmp_path / "0500")
    (tmp_path / name).write_bytes(data)
    assert "dest" in cli("convert", "--config", name, code=2).err
    cli("convert", "0500", "--dtype", "bf16", "out", "--config", name, "--direct")
    assert len(list(out.glob("*.safetensors"))) == 2
    assert_same(exported(out), weights(dtype=torch.bfloat16))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("max_shardsize: 1GB", "Did you mean max_shard_size?"),
        ("dtype: bf16\ndtype: fp16", "twice"),
        ("include: *.weight", "needs quotes"),
        ("- a", "keys with values"),
        ("\n", "it is empty"),
        ("to: hf\nranks: 2", "ranks needs --to"),
        (
            "a: &a [1,1,1,1,1,1,1,1,1]\n"
            + "".join(
                f"{c}: &{c} [{f'*{p},' * 9}]\n"
                for p, c in zip("abcdefghi", "bcdefghij", strict=True)
            ),
            "more than",
        ),
    ],
)
def test_wrong_job_files(cli, tmp_path, text, words):
    (tmp_path / "job.yaml").write_text(text)
    assert words in cli("convert", "a", "b", "--config", tmp_path / "job.yaml", code=2).err


def test_mistyped_words_get_a_suggestion_and_json_has_the_error(cli):
    assert "Did you mean convert?" in cli("covert", code=2).err
    failure = cli("convert", "a", "b", "--overwirte", "--json", code=2).json
    assert "Did you mean --overwrite?" in failure["error"] and failure["exit_code"] == 2
    assert failure["cause"] == "Unexpected: --overwirte."
    assert failure["error"] == f"{failure['cause']} {failure['remedy']}"


@pytest.mark.parametrize(
    "line",
    [
        "convert a b --dtype bf16 --dtype=fp16",
        "convert a --config x b --config y",
        "diff a b --select model --select all",
        "notify a --name x --name y",
        "serve --source-root a --dest-root b --limit 2 --limit 3",
        "demo --folder x --folder y",
    ],
)
def test_a_flag_of_one_value_is_refused_twice(cli, line):
    assert "is given twice" in cli(*line.split(), code=2).err


def test_a_repeat_of_the_same_value_passes_and_a_switch_says_what_it_cancels(
    convert, tmp_path, out
):
    options = ("--dtype", "bf16", "--dtype", "bf16", "--overwrite", "--no-overwrite")
    outcome = convert(save_hf(weights(), tmp_path / "in"), *options)
    assert_same(exported(out), weights(dtype=torch.bfloat16))
    assert outcome.err.count("--no-overwrite cancels the earlier --overwrite") == 1


@pytest.mark.parametrize("as_json", [(), ("--json",)])
@pytest.mark.parametrize(
    "line",
    [
        "convert URL URL/out --direct",
        "convert a b --assets URL --assets URL2",
        "convert a b URL",
        "inspect URL",
        "verify URL",
        "diff URL URL",
        "clean URL",
        "notify URL --config URL",
    ],
)
def test_no_command_prints_a_password(cli, line, as_json):
    words = line.replace("URL", "memory://me:hunter2/x@host/x").split()
    outcome = cli(*words, *as_json, code=(0, 2, 3, 4))
    assert "host/x" in outcome.out + outcome.err and "hunter2" not in outcome.out + outcome.err


def test_inspect(cli, trained):
    found = cli("inspect", trained / "checkpoint", "--json").json
    assert (found["format"], found["ranks"], found["selection"]["tensors"]) == ("dcp", 3, 21)
    assert found["tensors"]["model.lm_head.weight"] == {
        "dtype": "float32",
        "shape": [37, 32],
        "size": 4736,
    }
    assert "Selected 21 tensors under model." in cli("inspect", trained).out


def test_a_name_cannot_steer_the_terminal(cli, tmp_path):
    shown = cli("inspect", save_hf({"[red]\x1b[2J": torch.ones(1)}, tmp_path)).out
    assert "[red]\\x1b[2J" in shown


def test_diff(cli, convert, tmp_path, out):
    a = weights(count=4) | {"ids": torch.tensor([2**62]), "nan": torch.tensor([float("nan")])}
    b = {**a, "ids": a["ids"] + 1, "new": torch.ones(1), "layer1.weight": torch.ones(2)}
    b["layer2.weight"] = a["layer2.weight"].bfloat16()
    del b["layer3.weight"]
    found = cli(
        "diff", save_dcp({"model": a}, tmp_path / "a"), save_hf(b, tmp_path / "b"), "--json", code=1
    ).json
    assert (found["only_in_a"], found["only_in_b"], found["identical"]) == (
        ["layer3.weight"],
        ["new"],
        2,
    )
    gap = (a["layer2.weight"] - b["layer2.weight"]).abs().max().item()
    gaps = {name: how["max_difference"] for name, how in found["different"].items()}
    assert gaps == {"ids": 1, "layer1.weight": None, "layer2.weight": gap}
    convert(FIXTURES / "llama-meta-tp2" / "checkpoint")
    assert "21 identical" in cli("diff", FIXTURES / "llama-meta-tp2" / "checkpoint", out).out


def test_diff_translates_a_trainers_own_names_with_assets_and_a_naming(cli, tmp_path):
    (model := training.llama()).save_pretrained(tmp_path / "b")
    state = {n.replace("model.norm.", "final_norm."): t for n, t in model.state_dict().items()}
    sides = (save_hf(state, tmp_path / "a"), tmp_path / "b")
    (naming := tmp_path / "names.toml").write_text(
        'rules = [{ native = "final_norm", published = "model.norm" }]'
    )
    assert cli("diff", *sides, "--json", code=1).json["only_in_b"] == ["model.norm.weight"]
    flags = ("--assets", tmp_path / "b", "--source-names", naming, "--json")
    assert cli("diff", *sides, *flags).json["identical"] == len(state)


def test_a_terminal_gets_a_bar_with_rate_and_time_left(tmp_path, out):
    source = save_hf(weights(count=1, shape=(4096, 1024)), tmp_path / "in")
    arguments = ("convert", source, out, "--direct", "--workers", 1, "--memory", "16MiB")
    command = stalling.command(tmp_path / "mark", 2**23, "ckptflow.cli", *arguments)
    ours, theirs = pty.openpty()
    environment = {**os.environ, "TERM": "xterm", "COLUMNS": "120"}
    child, shown = subprocess.Popen(list(map(str, command)), stderr=theirs, env=environment), b""
    os.close(theirs)
    with contextlib.suppress(OSError):  # how a terminal says that the other side has gone
        while data := os.read(ours, 4096):
            shown += data
    assert child.wait() == 0
    assert b"write" in shown and b"MB/s" in shown and b"0:00:0" in shown


def test_a_tensor_far_larger_than_memory_and_more_files_than_descriptors(tmp_path, out):
    source = tmp_path / "in"
    source.mkdir()
    size = 600 * 2**20
    header = json.dumps(
        {"big": {"dtype": "F32", "shape": [1, size // 4], "data_offsets": [0, size]}}
    )
    with (source / "big.safetensors").open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header.encode())
        file.truncate(8 + len(header) + size)
    limit = lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))  # noqa: E731
    peak = "import re; print(re.search(r'VmHWM:\\s*(\\d+)', open('/proc/self/status').read())[1])"
    job = {"source": str(source), "dest": str(out), "to": "dcp", "dtype": "bf16", "memory": "16MB"}
    script = f"import ckptcore; ckptcore.convert({job}); {peak}"
    assert int(subprocess.check_output([sys.executable, "-c", script])) < 120_000
    save_hf(weights(shape=(300, 4)), tmp_path / "small")
    for arguments in (("small", "many", "--to", "dcp", "--ranks", "300"), ("many", "back")):
        subprocess.run(
            [CKPTFLOW, "convert", *arguments, "--direct"],
            cwd=tmp_path,
            preexec_fn=limit,
            check=True,
        )
    assert_same(exported(tmp_path / "back"), weights(shape=(300, 4)))


SIGNAL_IN_A_FINALIZER = """
import signal, sys, time
from ckptflow.cli import commands, main

class Finalized:
    def __del__(self):
        signal.raise_signal({number})

def long_command(arguments):
    Finalized()
    time.sleep(30)
    return 0

commands.run, sys.argv = long_command, ["ckptflow", "verify", "model"]
main.run()
"""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_that_arrives_in_a_finalizer_stops_the_command(number):
    script = SIGNAL_IN_A_FINALIZER.format(number=int(number))
    ended = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert ended.returncode == 128 + number
    assert ended.stderr.startswith("Stopped.")


def test_a_mistyped_path_is_pointed_out(cli, convert, tmp_path):
    assert "does not exist" in cli("clean", tmp_path / "nope").err
    assert "does not exist" in cli("verify", tmp_path / "nope", code=4).err
    source = save_hf(weights(), tmp_path / "in")
    assert "always a folder" in convert(source, dest=tmp_path / "model.safetensors").err


def test_a_tensors_name_cannot_forge_a_line(cli, convert, tmp_path):
    name = "w\nPublished all\x1b[2K\u202e"
    source = save_hf({name: torch.tensor([float("nan")])}, tmp_path / "in")
    other = save_hf({name: torch.ones(1)}, tmp_path / "other")
    for outcome in (
        cli("inspect", source),
        cli("diff", source, other, code=1),
        convert(source, "--dry-run"),
        convert(source, "--check-finite", code=4),
    ):
        text = outcome.out + outcome.err
        assert "w\\nPublished all" in text and not {"\x1b", "\u202e"} & set(text)
