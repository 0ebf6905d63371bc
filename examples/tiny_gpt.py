"""What the GRPO and distillation examples share: one process, a tiny Megatron GPT, and a training step."""

from nemo_distloss import cpu
from nemo_distloss.megatron import ForwardStep

# isort: split
import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer import TransformerConfig

VOCABULARY = 16
LENGTH = 8
MICRO_BATCHES = 2


def start():
    if not torch.cuda.is_available():
        cpu.enable()
    torch.distributed.init_process_group(store=torch.distributed.HashStore(), rank=0, world_size=1)
    parallel_state.initialize_model_parallel()
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    torch.manual_seed(0)


def tiny_gpt(hidden_size):
    config = TransformerConfig(
        num_layers=2, hidden_size=hidden_size, num_attention_heads=4, hidden_dropout=0.0, attention_dropout=0.0
    )
    return GPTModel(config, get_gpt_layer_local_spec(), vocab_size=VOCABULARY, max_sequence_length=LENGTH).cuda()


def micro_batches(sequences, **fields):
    """Each token but the last is an input, and the next one is its label. ``fields`` have a row for each sequence."""
    labels = sequences[:, 1:]
    positions = torch.arange(LENGTH, device=labels.device).expand_as(labels)
    batch = {"tokens": sequences[:, :-1], "position_ids": positions, "labels": labels}
    batch |= {"loss_mask": torch.ones_like(labels), **fields}
    return [{key: values.chunk(MICRO_BATCHES)[part] for key, values in batch.items()} for part in range(MICRO_BATCHES)]


class Trainer:
    def __init__(self, model, loss, learning_rate):
        self.model = model
        self.forward_step = ForwardStep(loss, num_microbatches=MICRO_BATCHES)
        self.optimizer = torch.optim.Adam(model.parameters(), learning_rate)

    def step(self, batches):
        """Returns what the loss reports."""
        reports = get_forward_backward_func()(
            forward_step_func=self.forward_step,
            data_iterator=iter(batches),
            model=self.model,
            num_microbatches=MICRO_BATCHES,
            seq_length=LENGTH,
            micro_batch_size=len(batches[0]["tokens"]),
        )
        self.optimizer.step()
        self.optimizer.zero_grad()
        objective = self.forward_step.objective
        return objective.metrics(objective.reduce(reports))
