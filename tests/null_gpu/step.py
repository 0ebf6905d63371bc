"""One rank of a Megatron step at Llama-3-8B's size. As a program, it prints the table in docs/benchmarks.md.

The other ranks do not exist: the process group is torch's fake one.
"""

import nemo_distloss.megatron as ours  # isort: skip

from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.models.gpt import GPTModel
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules
from torch.testing._internal.distributed.fake_pg import FakeStore

from nemo_distloss.models.layers.local import Norm
from tests.megatron.harness import layer_spec
from tests.null_gpu.counts import Counts, exposed, total

TOKENS, HIDDEN, VOCABULARY = 8192, 4096, 128256
LLAMA_3 = {
    "num_layers": 1, "hidden_size": HIDDEN, "ffn_hidden_size": 14336, "num_attention_heads": 32, "num_query_groups": 8,
    "normalization": "RMSNorm", "gated_linear_unit": True, "activation_func": torch.nn.functional.silu,
    "add_bias_linear": False, "hidden_dropout": 0.0, "attention_dropout": 0.0, "bf16": True,
    "params_dtype": torch.bfloat16, "perform_initialization": False, "finalize_model_grads_func": finalize_model_grads,
}  # fmt: skip


@contextmanager
def last_rank_of(ranks):
    """It is the one that holds the vocabulary's padding."""
    dist.init_process_group("fake", rank=ranks - 1, world_size=ranks, store=FakeStore())
    try:
        yield dist.group.WORLD
    finally:
        parallel_state.destroy_model_parallel()
        dist.destroy_process_group()


def apex():
    """Stands in for the extension whose GEMM adds to an fp32 gradient, with the same call of cuBLAS."""

    def add_weight_grad(inputs, output_grad, main_grad):
        assert all(tensor.is_contiguous() for tensor in (inputs, output_grad, main_grad))
        torch.addmm(main_grad, output_grad.T, inputs, out_dtype=torch.float32, out=main_grad)

    return SimpleNamespace(wgrad_gemm_accum_fp32=add_weight_grad)


def stock_forward_step(batches, model):
    """With the loss function of Megatron-LM's pretrain_gpt.py, which is a masked sum and its count."""
    batch = {key: value.cuda(non_blocking=True) for key, value in next(batches).items()}

    def loss_func(losses):
        loss = (losses.float() * batch["loss_mask"]).sum()
        count = batch["loss_mask"].sum().int()
        return loss, count, {"lm loss": torch.cat([loss.detach().clone()[None], count[None]])}

    return model(batch["tokens"], batch["position_ids"], None, labels=batch["labels"]), loss_func


def micro_batch(vocab_size=VOCABULARY, **more):
    tokens, labels = torch.randint(vocab_size, (2, 1, TOKENS))
    batch = {"tokens": tokens, "labels": labels, "position_ids": torch.arange(TOKENS)[None]}
    return {key: value.pin_memory() for key, value in (batch | {"loss_mask": torch.ones(1, TOKENS)} | more).items()}


def _model(tp, cp, vocab_size, settings):
    parallel_state.initialize_model_parallel(tp, context_parallel_size=cp, create_gloo_process_groups=False)
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    layout = {"tensor_model_parallel_size": tp, "sequence_parallel": tp > 1, "context_parallel_size": cp}
    config = TransformerConfig(**LLAMA_3 | layout | settings, gradient_accumulation_fusion=True)
    block = TransformerBlockSubmodules([layer_spec(config)] * config.num_layers, layer_norm=Norm)
    columns = vocab_size if vocab_size % (8 * tp) == 0 else vocab_size + -vocab_size % (128 * tp)
    core = GPTModel(config, block, columns, TOKENS, position_embedding_type="rope").cuda().bfloat16()
    return DistributedDataParallel(config, DistributedDataParallelConfig(grad_reduce_in_fp32=True), core)


def count_step(batch, *, tp=1, cp=1, vocab_size=VOCABULARY, stock=False, head=None, loss=None, **settings):
    """The events of a model's second step, which has two micro-batches, and those of the head in the first of them.

    The head's events run from the final norm's output to that output's gradient, so they include the loss function
    and the schedule's own scaling.
    """
    counts = Counts()
    marks = []

    def mark_both_ends(module, inputs, output):
        marks.append(len(counts.events))
        output.register_hook(lambda _: marks.append(len(counts.events)))

    has_apex = mock.patch.multiple(
        tensor_parallel.layers, create=True, _grad_accum_fusion_available=True, fused_weight_gradient_mlp_cuda=apex()
    )
    with last_rank_of(tp * cp), has_apex, torch.compiler.set_stance("force_eager"), counts:
        model = _model(tp, cp, vocab_size, settings)
        model.module.decoder.final_layernorm.register_forward_hook(mark_both_ends)
        step = ours.ForwardStep(loss, vocab_size=vocab_size, num_microbatches=2, **(head or {}))
        schedule = partial(get_forward_backward_func(), num_microbatches=2, seq_length=TOKENS, micro_batch_size=1)
        for _ in range(2):
            model.zero_grad_buffer()
            counts.events.clear()
            marks.clear()
            schedule(
                forward_step_func=stock_forward_step if stock else step, data_iterator=iter([batch] * 2), model=model
            )
    return counts.events, counts.events[marks[0] : marks[1]]


def main():
    print("| Layout | Head | TFLOP | MiB moved | Launches | Exposed collectives | their MiB |")
    print("|---|---|--:|--:|--:|--:|--:|")
    for tp in (1, 8):
        for stock in (False, True):
            _, head = count_step(micro_batch(), tp=tp, stock=stock)
            waited_for = exposed(head) if tp > 1 else []
            figures = (
                f"{total(head, 'flops') / 1e12:.2f} | {total(head, 'moved') / 2**20:,.0f} | {total(head, 'launches')}"
            )
            sent = f"{len(waited_for)} | {total(waited_for, 'sent') / 2**20:.1f}"
            print(f"| TP {tp} | {'Megatron' if stock else '**nemo_distloss**'} | {figures} | {sent} |")


if __name__ == "__main__":
    main()
