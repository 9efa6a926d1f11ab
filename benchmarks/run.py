"""`python -m benchmarks.run [GROUP ...]` measures, and updates results.json and the docs."""

import argparse
import compileall
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks.cluster import cluster
from benchmarks.distance import far_away
from benchmarks.measure import cool, race, seconds_under_gil, stopped, warm

RESULTS = Path(__file__).with_name("results.json")
CKPTFLOW = Path(sys.executable).with_name("ckptflow")
LLMCOMPRESSOR = Path(sys.prefix, "llmcompressor/bin/python")
DCP_PEERS = ("dcp.load + save_file", "torchtitan's route", "accelerate merge-weights")
PEERS = {
    "dcp-train": DCP_PEERS[:2],  # accelerate fails on a checkpoint with an optimizer
    "dcp-tp": DCP_PEERS,
    "hf-ranks": ("torch's consolidation",),
    "meta-tp": ("torch.load + cat",),
    "zero-3": ("zero_to_fp32",),
    "megatron-dense": ("dcp.load + split",),
    "megatron-moe": ("dcp.load + split",),
}
QUANTIZING_PEERS = {
    "--quantize fp8-block": ("torch script, to blocks", "model_free_ptq, FP8_BLOCK"),
    "--quantize fp8-channel": ("torch script, to rows", "model_free_ptq, FP8_DYNAMIC"),
    "--quantize int4": ("model_free_ptq, W4A16",),
    "--quantize nvfp4": ("model_free_ptq, NVFP4A16",),
    "--quantize mxfp4": ("model_free_ptq, MXFP4A16",),
    "--quantize mxfp8": ("model_free_ptq, MXFP8A16",),
    "--dequantize": ("torch script, from blocks", "convert_checkpoint"),
}
CPU_JOBS = {
    "DCP of 4 ranks": ("dcp-tp",),
    "DCP of 512 ranks": ("dcp-512",),
    "--to dcp --ranks 256": ("dcp-tp", "--to", "dcp", "--ranks", 256),
    "--quantize fp8-channel": ("llama-bf16", "--quantize", "fp8-channel"),
}
RELEASE = "36d9f32"  # ckptflow 0.2.0, which has an object for each chunk
IN_MEMORY = ("memory", "quantized", "optimizer", "cpu", "pieces", "growth", "dask")
# The source and the options of each transform, as paths in a workload of `experts.mixture`.
TRANSFORMS = {
    "none": "model",
    "--dtype": "model --dtype fp16",
    "--lora": "model --lora {}/adapter",
    "--diff": "model --diff {}/model",
    "--average": "model --average {}/model",
    "--quantize": "model --quantize fp8-block",
    "--dequantize": "fp8 --dequantize",
    "--names live": "model --names live",
    "--to megatron": "model --to megatron",
}


class Bench:
    def __init__(self, folder, out, rounds, only):
        self.folder, self.out, self.rounds, self.only = folder, out, rounds, only
        self.race = partial(race, out=out, rounds=rounds)

    def chosen(self, names):
        return [name for name in names if not self.only or name in self.only]

    def source(self, name):
        if not (path := self.folder / name).exists():
            subprocess.run([sys.executable, "-m", "benchmarks.workloads", name, path], check=True)
        return path

    def ours(self, name, *options):
        cast = ("--dtype", "bf16") if name == "dcp-train" else ()  # as its peers do
        return [CKPTFLOW, "convert", self.source(name), self.out, *cast, *options]

    def peer(self, peer, name):
        python = LLMCOMPRESSOR if peer.startswith("model_free_ptq") else sys.executable
        return [python, "-m", "benchmarks.peers", peer, self.source(name), self.out]

    def released(self, name, *options):
        if not (code := self.folder / RELEASE).exists():
            archive = subprocess.check_output(["git", "archive", f"--prefix={RELEASE}/", RELEASE])
            subprocess.run(["tar", "-x", "-C", self.folder], input=archive, check=True)
            compileall.compile_dir(code, quiet=1)
        python = ["env", f"PYTHONPATH={code}:{code}/.typing", sys.executable, "-P"]
        return [*python, "-m", "ckptflow.cli", *self.ours(name, *options)[1:]]

    def memory(self):
        for name in self.chosen(PEERS):
            commands = {peer: self.peer(peer, name) for peer in (*PEERS[name], "kernel copy")}
            commands["ckptflow --direct"] = self.ours(name, "--direct")
            before = partial(warm, self.source(name))
            # torchtitan's route begins with another peer's whole work, so it cannot be the fastest.
            yield name, self.race(commands, before=before, just_once=DCP_PEERS[1:2])
            cool(self.source(name))  # room for the next workload

    def disk(self):
        for name in self.chosen(PEERS):
            commands = {peer: self.peer(peer, name) for peer in (PEERS[name][0], "kernel copy")}
            commands["ckptflow 0.2.0"] = self.released(name, "--direct")
            commands["ckptflow --direct"] = self.ours(name, "--direct")
            yield name, self.race(commands, before=partial(warm, self.source(name)))
            cool(self.source(name))

    def optimizer(self):
        commands = {peer: self.peer(peer, "zero-3") for peer in ("ds_to_universal", "kernel copy")}
        commands["ckptflow --direct"] = self.ours("zero-3", "--direct", "--to", "deepspeed")
        yield "zero-3", self.race(commands, before=partial(warm, self.source("zero-3")))
        cool(self.source("zero-3"))

    def cpu(self):
        for job in self.chosen(CPU_JOBS):
            name, *options = CPU_JOBS[job]
            source, ours = self.source(name), self.ours(name, "--direct", *options)
            commands = {"cp": ["cp", "-r", source, self.out], "ours": ours}
            rows = self.race(commands, before=partial(warm, source))
            pair = ours, [*ours, "--dry-run"]
            samples = [
                [seconds_under_gil(c, self.out) for c in pair] for _ in range(3 * self.rounds)
            ]
            whole, planning = map(median, zip(*samples, strict=True))
            rows["ours"] |= {"gil": whole, "gil to plan": planning}
            yield job, rows

    def dask(self):
        jobs = {
            "5 files": ("--max-shard-size", "600MB"),
            "1,000 files": ("--to=dcp", "--ranks=1000"),
        }
        warm(self.source("dcp-tp"))
        with self._modes("dcp-tp") as modes:
            for job in self.chosen(jobs):
                flow = [*modes["running server"], *jobs[job]]
                rounds = self.rounds if job == "5 files" else 1
                direct = [*modes["ckptflow --direct"], *jobs[job]]
                rows = race({"--direct": direct, "threads": flow}, self.out, rounds)
                for workers in (1, 2):
                    with cluster(workers) as (address, scheduler_seconds):
                        name = f"Dask, {workers} worker{'s' * (workers - 1)}"
                        rows |= race({name: [*flow, "--dask", address]}, self.out, rounds)
                        rows[name]["scheduler"] = round(scheduler_seconds() / rounds, 2)
                yield job, rows

    def quantized(self):
        for job in self.chosen(QUANTIZING_PEERS):
            name = "llama-fp8" if job == "--dequantize" else "llama-bf16"
            commands = {peer: self.peer(peer, name) for peer in QUANTIZING_PEERS[job]}
            commands["ckptflow --direct"] = self.ours(name, "--direct", *job.split())
            slow = [peer for peer in commands if peer.startswith("model_free_ptq")]
            yield job, self.race(commands, before=partial(warm, self.source(name)), just_once=slow)

    def model(self):
        """The larger models are read from a cold cache, since the largest cannot have any other."""
        for name in self.chosen(("llama-bf16", "llama-10-GB", "llama-29-GB")):
            source = self.source(name)
            commands = {"ckptflow eval": [CKPTFLOW, "eval", source]}
            if is_small := name == "llama-bf16":
                commands["from_pretrained"] = self.peer("from_pretrained", name)
                commands["convert"] = self.ours(name, "--direct")
                commands["convert --verify model"] = self.ours(name, "--direct", "--verify=model")
            before = partial(warm if is_small else cool, source)
            yield name, self.race(commands, before=before, with_children=True)
            if not is_small:
                shutil.rmtree(source)

    def reshard(self):
        jobs = {
            "dcp-train": ("--to", "dcp", "--ranks", 3),
            "meta-tp": ("--to", "meta", "--ranks", 8),
            "zero-3": ("--to", "colossal", "--ranks", 2),
        }
        for name in self.chosen(jobs):
            command = [CKPTFLOW, "convert", self.source(name), self.out, "--direct", *jobs[name]]
            warm(self.source(name))
            yield name, self.race({" ".join(map(str, jobs[name])): command})
            cool(self.source(name))

    def load(self):
        loaders = {"dcp-tp": ["dcp.load"], "hf-ranks": [f"hf-reader-{n}" for n in (1, 2, 4)]}
        for name in self.chosen(loaders):
            warm(self.source(name))
            commands = {how: self.peer(how, name) for how in (*loaders[name], "load_into")}
            yield name, self.race(commands)

    def bytes(self):
        """From a cold cache, since the largest cannot have any other."""
        for name in self.chosen(("1.1-GB", "11-GB", "27-GB", "one-4.3-GB-tensor")):
            commands = {"ckptflow --direct": self.ours(name, "--direct")}
            yield name, self.race(commands, before=partial(cool, self.source(name)))
            shutil.rmtree(self.source(name))

    def pieces(self):
        names = ("256k-chunks", "1M-chunks", "1M-with-adam", "100k-tensors", "deepseek-shape")
        for name in self.chosen(names):
            warm(self.source(name))
            commands = {
                "--dry-run": self.ours(name, "--dry-run"),
                "--direct": self.ours(name, "--direct"),
            }
            if name == "256k-chunks":
                to_dcp = ("--direct", "--to", "dcp", "--ranks", 256)
                commands["--to dcp, in 0.2.0"] = self.released(name, *to_dcp)
                commands["--to dcp"] = self.ours(name, *to_dcp)
            if name == "1M-chunks":
                commands["--direct, in 0.2.0"] = self.released(name, "--direct")
            yield name, self.race(commands, just_once=[n for n in commands if "0.2.0" in n])
            cool(self.source(name))

    def growth(self):
        for transform in self.chosen(TRANSFORMS):
            commands = {}
            for name in ("500-modules", "5000-modules"):
                warm(folder := self.source(name))
                source, *options = (word.format(folder) for word in TRANSFORMS[transform].split())
                ends = (folder / source, self.out)
                commands[name] = [CKPTFLOW, "convert", *ends, "--direct", *options]
            yield transform, self.race(commands)

    def flow(self):
        warm(self.source("dcp-tp"))
        with self._modes("dcp-tp") as commands:
            yield "dcp-tp", self.race(commands)

    def stop(self):
        with self._modes("11-GB") as commands:
            for number in (signal.SIGINT, signal.SIGTERM):
                rows = {}
                for name, command in commands.items():
                    runs = [stopped(command, self.out, number) for _ in range(self.rounds)]
                    rows[name] = {"seconds": [s for s, _ in runs], "mb": max(mb for _, mb in runs)}
                yield number.name, rows

    @contextmanager
    def _modes(self, name):
        """The three ways to run one conversion."""
        from ckptflow.service import servers

        def flow(*settings):
            return ["env", *settings, *self.ours(name)]

        servers.quiet_defaults()
        with tempfile.TemporaryDirectory() as home:
            os.environ["PREFECT_HOME"] = f"{home}/server"
            with servers.own_server(port := servers.free_port()):
                yield {
                    "embedded server": flow("PREFECT_API_URL=", f"PREFECT_HOME={home}/embedded"),
                    "running server": flow(f"PREFECT_API_URL={servers.api_address(port)}"),
                    "ckptflow --direct": self.ours(name, "--direct"),
                }

    def s3(self):
        peers = ("download, dcp.load + save_file, upload", "plain stream")
        for name in self.chosen(("dcp-tp",)):
            with self._in_bucket(name) as (fs, environment):
                commands = {peer: self.peer(peer, name) for peer in peers}
                ends = (f"s3://bucket/{name}", "s3://bucket/out")
                ours = [CKPTFLOW, "convert", *ends, "--direct"]
                commands["ckptflow, without a config.json"] = ours
                commands["ckptflow --direct"] = [*ours, "--assets", self.source("llama-config")]

                def clear(fs=fs):
                    for key in fs.find("bucket/out"):
                        fs.rm_file(key)

                once = ("plain stream", "ckptflow, without a config.json")
                yield (
                    name,
                    self.race(commands, before=clear, environment=environment, just_once=once),
                )

    def far(self):
        for name in self.chosen(("dcp-32",)):
            with (
                self._in_bucket(name) as (_, environment),
                far_away(environment["AWS_ENDPOINT_URL"], 0.03) as endpoint,
            ):
                ours = [CKPTFLOW, "convert", f"s3://bucket/{name}", self.out, "--direct"]
                commands = {"rclone copy": self.peer("rclone", name), "ckptflow --direct": ours}
                far = environment | {"AWS_ENDPOINT_URL": endpoint}
                yield name, self.race(commands, environment=far)

    @contextmanager
    def _in_bucket(self, name):
        """A server that has the workload as s3://bucket/NAME."""
        import s3fs

        from tests.support.servers import seaweed

        shutil.rmtree(data := self.folder / "seaweed", ignore_errors=True)
        data.mkdir()
        with seaweed(data, shutil.which("weed")) as environment:
            # In a child, since what this process holds counts towards every command's memory.
            put = f"put('{self.source(name)}', 'bucket/{name}', True)"
            upload = [sys.executable, "-c", f"import s3fs; s3fs.S3FileSystem().{put}"]
            subprocess.run(upload, env=os.environ | environment, check=True)
            cool(self.source(name))
            settings = {
                "endpoint_url": environment["AWS_ENDPOINT_URL"],
                "use_listings_cache": False,
            }
            yield s3fs.S3FileSystem(key="KEY", secret="SECRET", **settings), environment


GROUPS = (
    *IN_MEMORY,
    *("disk", "model", "reshard", "load", "flow", "stop", "bytes", "s3", "far"),
)

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", metavar="GROUP", default=GROUPS, help=" ".join(GROUPS))
    parser.add_argument(
        "--folder", type=Path, default=Path(tempfile.gettempdir(), "ckptflow-bench")
    )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="*", metavar="WORKLOAD")
    args = parser.parse_args()
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    compileall.compile_dir(Path(__file__).parents[1] / "ckptcore", quiet=1)  # as pip would have
    for group in args.groups:
        out = Path("/dev/shm/ckptflow-bench") if group in IN_MEMORY else args.folder / "out"
        bench = Bench(args.folder.absolute(), out.absolute(), args.rounds, args.only)
        for workload, rows in getattr(bench, group)():
            print(group, workload, json.dumps(rows), flush=True)
            results = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
            results.setdefault(group, {})[workload] = rows
            RESULTS.write_text(json.dumps(results, indent=1) + "\n")
    subprocess.run([sys.executable, "-m", "benchmarks.report"], check=True)
