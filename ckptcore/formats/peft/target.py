"""An adapter that `PeftModel.from_pretrained` loads: one safetensors file, and its config."""

from ckptcore.checkpoint.names import natural_key
from ckptcore.containers import safetensors
from ckptcore.containers.documents import dump_json
from ckptcore.containers.layout import FileLayout, RawBytes, Role
from ckptcore.formats.export import Export
from ckptcore.formats.peft.files import ADAPTER_FILES, CONFIG
from ckptcore.formats.target import Target
from ckptcore.job.options import Options
from ckptcore.storage.folder import Inputs


def lay_out(export: Export, options: Options, inputs: Inputs) -> list[FileLayout]:
    tensors = {n: export.tensors[n] for n in sorted(export.tensors, key=natural_key)}
    return [
        FileLayout(ADAPTER_FILES[0], Role.WEIGHTS, safetensors.save(tensors)),
        FileLayout(CONFIG, Role.MARKER, [RawBytes(dump_json(export.adapter_config))]),
    ]


TARGET = Target(lay_out, reads_once=True)
