"""megatron-core's gated delta net on a CPU, with plain torch for Transformer Engine and `fla`."""

import dataclasses

import torch

from tests.support import megatron
from tests.support.models import IDS


def _rms_norm(x, weight, config):
    scale = weight + config.layernorm_zero_centered_gamma
    return torch.nn.functional.rms_norm(x, scale.shape, scale, config.layernorm_epsilon)


class _Norm(torch.nn.Module):
    def __init__(self, config, hidden_size, **_):
        super().__init__()
        self.config, self.weight = config, torch.nn.Parameter(torch.zeros(hidden_size))

    def forward(self, x):
        return _rms_norm(x, self.weight, self.config)


def _backend():
    """The local layers, with the norms fused and centred as Transformer Engine has them."""
    from megatron.core.models.backends import LocalSpecProvider
    from megatron.core.tensor_parallel import ColumnParallelLinear

    class NormLinear(ColumnParallelLinear):
        def __init__(self, *sizes, **more):
            super().__init__(*sizes, **more)
            self.layer_norm_weight = torch.nn.Parameter(torch.zeros(self.input_size))

        def forward(self, x):
            return super().forward(_rms_norm(x, self.layer_norm_weight, self.config))

    class Backend(LocalSpecProvider):
        def fuse_layernorm_and_linear(self):
            return True

        def column_parallel_layer_norm_linear(self):
            return NormLinear

        def layer_norm(self, *_, **__):
            return _Norm

    return Backend


def _use_stand_ins():
    from megatron.core.models.gpt import experimental_attention_variant_module_specs as variants
    from megatron.core.models.gpt import gpt_layer_specs
    from megatron.core.ssm import gated_delta_net

    variants.TESpecProvider = gpt_layer_specs.TESpecProvider = _backend()
    gated_delta_net.HAVE_FLA = True
    gated_delta_net.chunk_gated_delta_rule = gated_delta_net.torch_chunk_gated_delta_rule
    gated_delta_net.l2norm = lambda x: x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6)


def _build(args):
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt import experimental_attention_variant_module_specs as variants
    from megatron.core.transformer import TransformerConfig

    own = {f.name: args[f.name] for f in dataclasses.fields(TransformerConfig) if f.name in args}
    own |= {"num_moe_experts": args["num_experts"], "gated_linear_unit": args["swiglu"]}
    own |= {"activation_func": torch.nn.functional.silu, "use_cpu_initialization": True}
    config = TransformerConfig(**own)
    return GPTModel(
        config,
        variants.get_transformer_block_with_experimental_attention_variant_spec(config),
        args["vocab_size"],
        args["max_position_embeddings"],
        share_embeddings_and_output_weights=not args["untie_embeddings_and_output_weights"],
        position_embedding_type=args["position_embedding_type"],
        rotary_percent=args["rotary_percent"],
        rotary_base=args["rotary_base"],
    ).eval()


def save_logits(_rank, release, path):
    """Build the model from the arguments in `release`, and load it from there."""
    torch.compiler.set_stance("force_eager")  # compiling the fused functions takes minutes
    megatron.on_cpu()
    _use_stand_ins()
    from megatron.core import dist_checkpointing, parallel_state

    parallel_state.initialize_model_parallel()
    model = _build(megatron.stored_args(release))
    loaded = dist_checkpointing.load({"model": model.sharded_state_dict()}, str(release))
    model.load_state_dict(loaded["model"])
    length = IDS.shape[1]
    mask = torch.ones(1, 1, length, length, dtype=torch.bool).triu(1)
    with torch.no_grad():
        torch.save(model(IDS, torch.arange(length).expand_as(IDS), mask), path)
