"""The small GPT of the benchmarks that time a whole step."""

from typing import Any

import nemo_distloss.megatron  # noqa: F401  # isort: skip  (first: it prepares Megatron's import)

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.models.gpt import GPTModel
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.spec_utils import ModuleSpec
from torch.nn.functional import silu

from nemo_distloss import cpu
from nemo_distloss.megatron.weights import initialise
from nemo_distloss.models.layers.gpt import gpt_block


def start_megatron(device: torch.device) -> None:
    if device.type == "cpu":
        cpu.enable()
    parallel_state.initialize_model_parallel()
    tensor_parallel.model_parallel_cuda_manual_seed(0)


def small_gpt(
    device: torch.device, width: int, size: int, length: int, mlp: ModuleSpec | None = None, **settings: Any
) -> DistributedDataParallel:
    """It has 6 layers, and is in bf16 on a GPU. ``size`` is its vocabulary."""
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    config = TransformerConfig(
        num_layers=6,
        hidden_size=width,
        ffn_hidden_size=4 * width,
        num_attention_heads=4,
        normalization="RMSNorm",
        gated_linear_unit=True,
        activation_func=silu,
        add_bias_linear=False,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        bf16=dtype == torch.bfloat16,
        params_dtype=dtype,
        **settings,
    )
    block = gpt_block(config)
    for layer in block.layer_specs if mlp else ():
        layer.submodules.mlp = mlp
    core = GPTModel(config, block, size, length, position_embedding_type="rope").cuda().to(dtype)
    initialise(core, 1, size)
    return DistributedDataParallel(config, DistributedDataParallelConfig(grad_reduce_in_fp32=True), core)
