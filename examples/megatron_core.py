"""Trains a small GPT with plain Megatron-Core, on the exact loss and the fused head.

    torchrun --nproc-per-node 2 examples/megatron_core.py

With no GPU it runs on CPU ranks. Each rank is a data-parallel replica.
"""

import os

from nemo_distloss import cpu
from nemo_distloss.losses import MaskedTokenLoss
from nemo_distloss.megatron import ForwardStep

# isort: split
import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer import TransformerConfig

VOCABULARY, LENGTH, MICRO_BATCH, MICRO_BATCHES = 100, 32, 4, 2


def batches():
    """Counting upwards from a random number, with a random prompt that does not count."""
    while True:
        positions = torch.arange(LENGTH).repeat(MICRO_BATCH, 1)
        tokens = (positions + torch.randint(VOCABULARY, (MICRO_BATCH, 1))) % VOCABULARY
        mask = positions >= torch.randint(LENGTH, (MICRO_BATCH, 1))
        yield {"tokens": tokens, "position_ids": positions, "labels": (tokens + 1) % VOCABULARY, "loss_mask": mask}


def train():
    parallel_state.initialize_model_parallel()
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    config = TransformerConfig(
        num_layers=2, hidden_size=64, num_attention_heads=4, finalize_model_grads_func=finalize_model_grads
    )
    gpt = GPTModel(config, get_gpt_layer_local_spec(), vocab_size=128, max_sequence_length=LENGTH).cuda()
    model = DistributedDataParallel(config, DistributedDataParallelConfig(), gpt)
    model.broadcast_params()
    optimizer, data = torch.optim.Adam(model.parameters(), 3e-3), batches()
    torch.manual_seed(parallel_state.get_data_parallel_rank())

    forward_step = ForwardStep(MaskedTokenLoss(z_loss=1e-4), vocab_size=VOCABULARY, num_microbatches=MICRO_BATCHES)
    for step in range(41):
        model.zero_grad_buffer()
        reports = get_forward_backward_func()(
            forward_step_func=forward_step,
            data_iterator=data,
            model=model,
            num_microbatches=MICRO_BATCHES,
            seq_length=LENGTH,
            micro_batch_size=MICRO_BATCH,
        )
        for parameter in model.parameters():
            parameter.grad = parameter.main_grad
        optimizer.step()
        optimizer.zero_grad()
        metrics = forward_step.objective.metrics(forward_step.objective.reduce(reports))
        if step % 10 == 0 and torch.distributed.get_rank() == 0:
            print(f"step {step}: loss {metrics['loss']:.3f}, accuracy {metrics['accuracy']:.2f}")
    return metrics


if __name__ == "__main__":
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    else:
        cpu.enable()
    torch.distributed.init_process_group("nccl" if torch.cuda.is_available() else "gloo")
    train()
    torch.distributed.destroy_process_group()
