"""`python vllm_loader.py FOLDER...` loads each model with vLLM's own loader, on a CPU.

It prints a line of JSON for each: the folder, and the error or the parameters that were not loaded.
Only the choice of kernels is stubbed, so this shows loading, and not logits.
"""

import json
import os
import re
import sys
import tempfile
import traceback
from unittest.mock import MagicMock

os.environ |= {"VLLM_TARGET_DEVICE": "cpu", "VLLM_HOST_IP": "127.0.0.1", "VLLM_NO_USAGE_STATS": "1"}
os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1", "VLLM_LOGGING_LEVEL": "ERROR"}

import torch

# A torch for CPUs cannot load torchvision's operators, whose names its import needs.
for name in ("nms", "qnms") if torch.version.cuda is None else ():
    torch.library.define(f"torchvision::{name}", "(Tensor a, Tensor b, float c) -> Tensor")

from vllm import distributed
from vllm.config import LoadConfig, ModelConfig, VllmConfig, set_current_vllm_config
from vllm.model_executor.kernels import linear  # noqa: F401
from vllm.model_executor.layers.fused_moe.oracle import fp8, int_wna16, mxfp4, mxfp8, nvfp4  # noqa: F401
from vllm.model_executor.model_loader import DefaultModelLoader
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.model_executor.models import registry
from vllm.platforms import current_platform
from vllm.utils.torch_utils import set_default_torch_dtype

MARK = 0x7F  # in every byte: NaN in fp8, and a number that no weight or scale has


# Each function that chooses a kernel for experts, with a backend that a GPU might get.
EXPERTS = {
    "select_fp8_moe_backend": fp8.Fp8MoeBackend.MARLIN,
    "select_mxfp8_moe_backend": fp8.Fp8MoeBackend.MARLIN,
    "select_nvfp4_moe_backend": nvfp4.NvFp4MoeBackend.MARLIN,
    "select_mxfp4_moe_backend": mxfp4.Mxfp4MoeBackend.TRITON,
    "select_wna16_moe_backend": int_wna16.WNA16MoEBackend.MARLIN,
}
LINEAR = [f"init_{kind}_linear_kernel" for kind in ("fp8", "wfp8_a16", "nvfp4", "mxfp4", "mxfp8")]
# Only calibration gives these scales. vLLM has defaults for those of the cache, and it makes room
# for those of the experts' inputs even if the inputs are not quantized.
OPTIONAL = re.compile(r".*(attn\.(q|k|v|prob)_(scale|zero_point)|\.w(13|2)_input_global_scale)")


def stub_kernels():
    type(current_platform).check_and_update_config = classmethod(lambda *_: None)
    registry._run_in_subprocess = lambda call: call()
    stubs = {name: MagicMock(return_value=(kind, MagicMock())) for name, kind in EXPERTS.items()}
    stubs |= {name: MagicMock() for name in LINEAR}
    stubs["choose_mp_linear_kernel"] = MagicMock(return_value=MagicMock(__name__="stub"))
    for module in [module for name, module in sys.modules.items() if name.startswith("vllm")]:
        vars(module).update({name: stub for name, stub in stubs.items() if name in vars(module)})


def load(folder, meeting):
    """Return the parameters that still have their mark after loading."""
    model_config = ModelConfig(folder, skip_tokenizer_init=True, dtype="bfloat16", max_model_len=64)
    config = VllmConfig(model_config=model_config)
    with set_current_vllm_config(config), set_default_torch_dtype(torch.bfloat16):
        distributed.destroy_model_parallel()  # only a mixture gets a group for its experts
        distributed.init_distributed_environment(1, 0, f"file://{meeting}", 0, "gloo")
        distributed.initialize_model_parallel(1, 1)
        model = initialize_model(config)
        memory = {n: p.data.reshape(-1).view(torch.uint8) for n, p in model.named_parameters()}
        for data in memory.values():
            data.fill_(MARK)
        DefaultModelLoader(LoadConfig()).load_weights(model, model_config)
    return [n for n, p in model.named_parameters() if has_mark(p) and not OPTIONAL.fullmatch(n)]


def has_mark(parameter):
    """Whether a whole element of 4 bytes or more, or a run of 16 bytes, is as it was."""
    data = parameter.data.reshape(-1).view(torch.uint8)
    run = min(16 if parameter.element_size() < 4 else 8 if len(data) > 64 else 4, len(data))
    return bool(run and (data[: len(data) // run * run].view(-1, run) == MARK).all(1).any())


if __name__ == "__main__":
    stub_kernels()
    scratch = tempfile.TemporaryDirectory()
    for folder in sys.argv[1:]:
        try:
            outcome = {"unloaded": load(folder, f"{scratch.name}/meeting")}
        except Exception:
            outcome = {"error": traceback.format_exc()}
        print("\n" + json.dumps({"folder": folder, **outcome}), flush=True)
