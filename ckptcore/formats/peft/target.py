"""An adapter that `PeftModel.from_pretrained` loads: one safetensors file, and its config."""

from ckptcore.checkpoint.checkpoint import Checkpoint
from ckptcore.checkpoint.names import natural_key
from ckptcore.containers import safetensors
from ckptcore.containers.documents import dump_json
from ckptcore.containers.layout import FileLayout, RawBytes, Role
from ckptcore.formats.target import Target
from ckptcore.job.options import Options
from ckptcore.storage.folder import Inputs


def lay_out(checkpoint: Checkpoint, options: Options, inputs: Inputs) -> list[FileLayout]:
    tensors = {n: checkpoint.tensors[n] for n in sorted(checkpoint.tensors, key=natural_key)}
    return [
        FileLayout("adapter_model.safetensors", Role.WEIGHTS, safetensors.save(tensors)),
        FileLayout("adapter_config.json", Role.MARKER, [RawBytes(dump_json(checkpoint.adapter))]),
    ]


TARGET = Target(lay_out, reads_once=True)
