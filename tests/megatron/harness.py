"""Plain Megatron-Core, of any release that we support. These tests must not import NeMo."""

import nemo_distloss.megatron  # noqa: F401  # isort: skip

from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec, get_gpt_mtp_block_spec
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer import TransformerConfig, multi_token_prediction
from megatron.core.transformer.moe import moe_utils
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules, get_num_layers_to_build

from nemo_distloss import cpu
from nemo_distloss.megatron import ForwardStep, moe_spec
from nemo_distloss.megatron.stacks.model import RELEASE
from nemo_distloss.megatron.weights import initialise
from nemo_distloss.models.layers.local import Attention, Norm
from tests import dense, dense_models
from tests.parity import copies, gradients

VOCABULARY, LENGTH = 37, 16


def since(minor):
    return pytest.mark.skipif((0, minor) > RELEASE, reason=f"needs Megatron-Core 0.{minor}")


def destroy_groups():
    """Making a group does not wait for its other ranks, and gloo fails one that is still connecting when it closes."""
    if parallel_state.is_initialized():
        torch.distributed.barrier()
    parallel_state.destroy_model_parallel()


def start(tp=1, pp=1, cp=1, ep=1, etp=None, **settings):
    """Set up the groups anew, and return a config for them."""
    if not torch.cuda.is_available():
        cpu.enable()
    vars(moe_utils).setdefault("te_general_gemm", None)  # which Megatron's own layer needs
    # Without Transformer Engine, 0.21 asks here whether a layer is an instance of a mock.
    multi_token_prediction.is_inference_column_parallel_linear = lambda _: False
    moe_utils.MoEAuxLossAutoScaler.set_loss_scale(torch.ones(1))  # a schedule's, from an earlier test
    destroy_groups()
    sizes = {"context_parallel_size": cp, "expert_model_parallel_size": ep, "expert_tensor_parallel_size": etp}
    parallel_state.initialize_model_parallel(tp, pp, **sizes)
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    settings = {
        "num_layers": 2, "hidden_size": 16, "ffn_hidden_size": 24, "num_attention_heads": 4, "num_query_groups": 2,
        "normalization": "RMSNorm", "add_bias_linear": False, "gated_linear_unit": True, "hidden_dropout": 0.0,
        "activation_func": torch.nn.functional.silu, "attention_dropout": 0.0, "init_method_std": 0.2,
        "tensor_model_parallel_size": tp, "pipeline_model_parallel_size": pp, "pipeline_dtype": torch.float32,
        "sequence_parallel": tp > 1, **sizes, **settings,
    }  # fmt: skip
    gate = settings.pop("moe_shared_expert_gate", False)  # which 0.15 has no field for
    config = TransformerConfig(**settings)
    config.moe_shared_expert_gate = gate
    return config


def layer_spec(config, ours=True):
    """``ours`` may be the options of ``moe_spec``."""
    layer = get_gpt_layer_local_spec(config.num_moe_experts)
    layer.submodules.input_layernorm = layer.submodules.pre_mlp_layernorm = Norm
    layer.submodules.self_attention.submodules.core_attention = Attention
    if config.num_moe_experts and ours:
        layer.submodules.mlp = moe_spec(**{} if ours is True else ours)
    return layer


def gpt(config, ours=True, tied=False, **options):
    layer = layer_spec(config, ours)
    block = TransformerBlockSubmodules([layer] * get_num_layers_to_build(config), layer_norm=Norm)
    ends = parallel_state.is_pipeline_first_stage(), parallel_state.is_pipeline_last_stage()
    mtp = get_gpt_mtp_block_spec(config, layer, use_transformer_engine=False) if config.mtp_num_layers else None
    for spec in mtp.layer_specs if mtp else ():
        spec.submodules.enorm = spec.submodules.hnorm = spec.submodules.layer_norm = Norm
    options |= {"position_embedding_type": "rope", "mtp_block_spec": mtp, "share_embeddings_and_output_weights": tied}
    return GPTModel(config, block, 48, LENGTH, *ends, **options)


def virtual_stages(ours=True, pp=2, cp=1, **settings):
    """This rank's two, of one layer each."""
    settings = {"virtual_pipeline_model_parallel_size": 2, "batch_p2p_comm": False, **settings}
    config = start(pp=pp, cp=cp, num_layers=2 * pp, **settings)
    destroy_groups()
    parallel_state.initialize_model_parallel(1, pp, 2, context_parallel_size=cp)
    block, chunks = TransformerBlockSubmodules([layer_spec(config, ours)], layer_norm=Norm), []
    for stage in range(2):
        number = pp * stage + parallel_state.get_pipeline_model_parallel_rank()
        ends = number == 0, number == 2 * pp - 1
        chunks.append(GPTModel(config, block, 48, LENGTH, *ends, position_embedding_type="rope", vp_stage=stage))
        initialise(chunks[-1], 1, VOCABULARY)
    return chunks


def gpt_in_ddp(tied=False, ddp=None, build=gpt, **settings):
    config = start(finalize_model_grads_func=finalize_model_grads, **settings)
    core = build(config, tied=tied).to(torch.cuda.current_device(), config.params_dtype)
    initialise(core, 1, VOCABULARY)
    ddp = DistributedDataParallelConfig(**{"grad_reduce_in_fp32": True, **(ddp or {})})
    model = DistributedDataParallel(config, ddp, core)
    config.no_sync_func = model.no_sync
    return core, model


def run_schedule(step, model, batches, count, size, **options):
    model.zero_grad_buffer()
    return get_forward_backward_func()(
        forward_step_func=step,
        data_iterator=batches,
        model=model,
        num_microbatches=count,
        seq_length=LENGTH,
        micro_batch_size=size,
        **options,
    )


def text(rows):
    draw = torch.Generator().manual_seed(0)
    tokens, labels = torch.randint(VOCABULARY, (2, rows, LENGTH), generator=draw)
    mask = torch.rand(rows, LENGTH, generator=draw) < torch.linspace(0, 1, rows)[:, None]
    return {"tokens": tokens, "labels": labels, "loss_mask": mask, "position_ids": torch.arange(LENGTH).repeat(rows, 1)}


def micro_batches(batch, size=2):
    return [
        {key: value[row : row + size] for key, value in batch.items()} for row in range(0, len(batch["tokens"]), size)
    ]


def trained_on(batches, loss=None, step=None, reads=lambda: True, **settings):
    """One step of ``ForwardStep`` with the options ``step``. The DP ranks take the micro-batches in turn."""
    core, model = gpt_in_ddp(**settings)
    ours = batches[parallel_state.get_data_parallel_rank() :: parallel_state.get_data_parallel_world_size()]
    step = ForwardStep(loss, vocab_size=VOCABULARY, num_microbatches=len(ours), **(step or {}))
    reports = run_schedule(step, model, iter(ours) if reads() else None, len(ours), len(ours[0]["tokens"]))
    metrics = step.objective.metrics(step.objective.reduce(reports)) if reports else {}
    return SimpleNamespace(weights=copies([core]), grads=gradients([core]), loss=metrics.get("loss"), metrics=metrics)


def sequences_of(batch, boundaries=None):
    """Each sequence by itself, as a batch of one row. ``boundaries`` has a list for each row."""
    boundaries = boundaries or [[0, batch["tokens"].shape[1]]] * len(batch["tokens"])
    return [
        {key: batch[key][row, None, start:end] for key in ("tokens", "labels", "loss_mask")}
        for row, ends in enumerate(boundaries)
        for start, end in pairwise(ends)
    ]


def dense_token_losses(weights, sequence, scale=1):
    logits = scale * dense_models.llama(weights, sequence["tokens"])[0][..., :VOCABULARY]
    return dense.cross_entropy(logits, sequence["labels"], reduction="none") * sequence["loss_mask"]


def dense_mean(weights, sequences, scale=1):
    total = sum(dense_token_losses(weights, sequence, scale).sum() for sequence in sequences)
    return total / sum(sequence["loss_mask"].sum() for sequence in sequences)


BOUNDARIES = [[0, 4, 16], [0, 16], [0, 8, 12, 16], [0, 4, 8, 12, 16]]


def packed_text():
    """Four rows, each of which is one packed micro-batch with NeMo's key."""
    rows = micro_batches(text(4), 1)
    return [
        row | {"cu_seqlens": torch.tensor([ends], dtype=torch.int32)}
        for row, ends in zip(rows, BOUNDARIES, strict=True)
    ]
