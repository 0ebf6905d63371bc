"""What the GRPO and distillation examples share: one process, a tiny Megatron GPT, and its batches."""

from nemo_distloss import cpu
from nemo_distloss.models.layers.gpt import gpt_block

# isort: split
import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.models.gpt import GPTModel
from megatron.core.transformer import TransformerConfig

VOCABULARY = 16
LENGTH = 8
MAX_TOKENS = 1024  # in a micro-batch


def start():
    if not torch.cuda.is_available():
        cpu.enable()
    torch.distributed.init_process_group(store=torch.distributed.HashStore(), rank=0, world_size=1)
    parallel_state.initialize_model_parallel()
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    torch.manual_seed(0)


def tiny_gpt(hidden_size):
    """Without Transformer Engine, Megatron's own attention takes no packed rows. That of ``gpt_block`` does."""
    config = TransformerConfig(
        num_layers=2, hidden_size=hidden_size, num_attention_heads=4, hidden_dropout=0.0, attention_dropout=0.0
    )
    return GPTModel(config, gpt_block(config), vocab_size=VOCABULARY, max_sequence_length=LENGTH).cuda()


def batch_of(sequences):
    """Each token but the last is an input, and the next one is its label."""
    labels = sequences[:, 1:]
    positions = torch.arange(LENGTH, device=labels.device).expand_as(labels)
    return {
        "tokens": sequences[:, :-1],
        "position_ids": positions,
        "labels": labels,
        "loss_mask": torch.ones_like(labels),
    }
