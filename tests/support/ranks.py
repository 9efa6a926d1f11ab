"""Runs a function on real gloo ranks."""

import multiprocessing
import os
import tempfile

import torch
import torch.distributed as dist

# Importing these once, and forking from there, saves seconds per rank.
multiprocessing.set_forkserver_preload(
    [
        "torch.distributed.checkpoint.state_dict",
        "torch.distributed.fsdp",
        "torch.distributed.tensor.parallel",
        "torch._dynamo",
        "transformers.models.llama.modeling_llama",
    ]
)


def run(function, count, *arguments):
    with tempfile.TemporaryDirectory() as scratch:
        shared = (function, count, f"file://{scratch}/rendezvous", dict(os.environ), arguments)
        torch.multiprocessing.start_processes(_rank, shared, count, start_method="forkserver")


def _rank(rank, function, count, rendezvous, environment, arguments):
    os.environ.update(environment)  # the fork server has that of the test which started it
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(count))
    torch.set_num_threads(1)
    dist.init_process_group("gloo", rendezvous, rank=rank, world_size=count)
    function(rank, *arguments)
    dist.barrier()
    dist.destroy_process_group()
