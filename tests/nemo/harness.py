"""One training step through NeMo's trainer, Megatron's schedule and its DDP, and the gradient that it made."""

import os
from contextlib import ExitStack
from types import SimpleNamespace

import lightning.pytorch as pl
import torch
import torch.distributed as dist
from megatron.core.distributed import DistributedDataParallelConfig
from megatron.core.num_microbatches_calculator import destroy_num_microbatches_calculator
from megatron.core.optimizer import OptimizerConfig
from nemo import lightning as nl
from nemo.collections import llm
from nemo.lightning.data import WrappedDataLoader
from torch.utils.data import default_collate

from nemo_distloss.cli.world import leave_world
from nemo_distloss.cpu.strategy import CpuStrategy
from nemo_distloss.distributed.loopback import reserved_port
from nemo_distloss.megatron.stacks.model import language_model
from nemo_distloss.megatron.weights import fill
from nemo_distloss.models.layers.specs import gpt_layers
from tests.parity import copies, gradients

VOCABULARY, LENGTH, SAMPLES = 37, 16, 8
_RESERVED = ExitStack()  # the port of this rank's latest world


def hand_world_to_lightning():
    """NeMo sets up its own process groups, so tell it this rank's place and leave."""
    port = [None]
    if dist.get_rank() == 0:
        _RESERVED.close()
        port = [_RESERVED.enter_context(reserved_port()).getsockname()[1]]
    dist.broadcast_object_list(port)
    rank, size = dist.get_rank(), dist.get_world_size()
    leave_world()
    destroy_num_microbatches_calculator()
    os.environ.update(LOCAL_RANK=str(rank), RANK=str(rank), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port[0]))
    return size


def text_samples(count=SAMPLES):
    """Masks from empty to full, so that any mean of means shows."""
    draw = torch.Generator().manual_seed(5)
    ids = torch.randint(VOCABULARY, (count, LENGTH + 1), generator=draw)
    density = torch.tensor([1, 0.1, 0, 0.6, 0.2, 0.9, 0.15, 0.4]).repeat(2)[:count, None]
    masks = (torch.rand(count, LENGTH, generator=draw) < density).float()
    return [
        {"tokens": row[:-1], "labels": row[1:], "loss_mask": mask, "position_ids": torch.arange(LENGTH),
         "attention_mask": torch.ones(1, LENGTH, LENGTH).triu(1).bool()}
        for row, mask in zip(ids, masks, strict=True)
    ]  # fmt: skip


class Data(pl.LightningDataModule):
    def __init__(self, samples, micro_batch_size, collate, held_out, sampler):
        super().__init__()
        self.samples, self.collate, self.held_out = samples, collate, held_out
        self.data_sampler = nl.MegatronDataSampler(LENGTH, micro_batch_size, len(samples), dataloader_type=sampler)

    def train_dataloader(self):
        return WrappedDataLoader("train", dataset=self.samples, collate_fn=self.collate)

    def val_dataloader(self):
        return WrappedDataLoader("validation", dataset=self.held_out, collate_fn=self.collate)

    def test_dataloader(self):
        return WrappedDataLoader("test", dataset=self.held_out, collate_fn=self.collate)


class Probe(pl.Callback):
    """Sets lively weights that do not depend on the layout, and reads the gradient before the optimizer does."""

    def on_train_batch_start(self, trainer, *_):
        def draw(piece):
            generator = torch.Generator().manual_seed(sum(piece.key.encode()) * 100 + hash(piece.place) % 97)
            shape = (VOCABULARY, *piece.shape[1:]) if piece.by_vocabulary else piece.shape
            return torch.randn(shape, generator=generator) * 0.2 + ("norm" in piece.key and "weight" in piece.key)

        self.models = [language_model(chunk) for chunk in trainer.strategy.megatron_parallel]
        for model in self.models:
            fill(model, draw)
        for optimizer in trainer.optimizers:
            optimizer.reload_model_params()
        self.weights = copies(self.models)

    def on_megatron_microbatches_end(self, step):
        if step.forward_only:
            return
        for chunk in step.pipeline:
            ddp = chunk.module
            for buffer in ddp.buffers + ddp.expert_parallel_buffers if ddp.ddp_config.use_distributed_optimizer else ():
                for bucket in buffer.buckets:  # only this rank's shard of it has been reduced
                    shards, group = (
                        list(bucket.grad_data.chunk(buffer.data_parallel_world_size)),
                        buffer.data_parallel_group,
                    )
                    dist.all_gather(shards, shards[group.rank()].clone(), group=group)
        self.grads = gradients(self.models)


def llama(model_class=llm.GPTModel, config_class=llm.GPTConfig, **settings):
    settings = {
        "num_layers": 4, "hidden_size": 16, "ffn_hidden_size": 24, "num_attention_heads": 4, "num_query_groups": 2,
        "seq_length": LENGTH, "make_vocab_size_divisible_by": 8, "normalization": "RMSNorm", "add_bias_linear": False,
        "gated_linear_unit": True, "activation_func": torch.nn.functional.silu, "position_embedding_type": "rope",
        "hidden_dropout": 0.0, "attention_dropout": 0.0, "masked_softmax_fusion": False, "batch_p2p_comm": False,
        "share_embeddings_and_output_weights": False, "transformer_layer_spec": gpt_layers, **settings,
    }  # fmt: skip
    return model_class(config_class(**settings))


def one_step(
    callbacks, model=llama, samples=None, *, collate=default_collate, held_out=None, mbs=1, sampler="single",
    tp=1, pp=1, vp=None, cp=1, ep=1, etp=None, sp=False, ddp=None, bf16=False, after=None, **settings,
):  # fmt: skip
    """`callbacks` and `model` are functions, so that they are built on the ranks."""
    ranks, ddp = hand_world_to_lightning(), DistributedDataParallelConfig(grad_reduce_in_fp32=True, **(ddp or {}))
    dtype = torch.bfloat16 if bf16 else torch.float32
    strategy = CpuStrategy(
        tp, pp, virtual_pipeline_model_parallel_size=vp, context_parallel_size=cp, sequence_parallel=sp, ddp=ddp,
        expert_model_parallel_size=ep, expert_tensor_parallel_size=etp, pipeline_dtype=dtype, ckpt_async_save=False,
    )  # fmt: skip
    model, probe, callbacks = model(**settings), Probe(), callbacks()
    model.tokenizer = model.__io__.tokenizer = SimpleNamespace(vocab_size=VOCABULARY)
    model.model_transform = next((c for c in callbacks if isinstance(c, llm.peft.LoRA)), None)
    model.optim = nl.MegatronOptimizerModule(
        OptimizerConfig(lr=0, use_distributed_optimizer=ddp.use_distributed_optimizer)
    )
    model.optim.connect(model)
    trainer = nl.Trainer(
        accelerator="cpu", devices=ranks, strategy=strategy, max_steps=1, callbacks=[*callbacks, probe], logger=False,
        plugins=nl.MegatronMixedPrecision("bf16-mixed", params_dtype=dtype) if bf16 else None, num_sanity_val_steps=0,
        limit_val_batches=1.0 if held_out else 0, enable_checkpointing=False, enable_progress_bar=False,
        use_distributed_sampler=False, enable_model_summary=False,
    )  # fmt: skip
    trainer.fit(model, Data(samples or text_samples(), mbs, collate, held_out, sampler))
    logged = {name: float(value) for name, value in trainer.callback_metrics.items()}
    return SimpleNamespace(
        weights=probe.weights,
        grads=probe.grads,
        loss=logged["reduced_train_loss"],
        logged=logged,
        extra=after and after(model),
    )


def run(ranks, layout, *args, **kwargs):
    layout = dict(layout)
    size = layout.pop("dp", 1) * layout.get("tp", 1) * layout.get("pp", 1) * layout.get("cp", 1)
    return ranks(size, one_step, *args, **layout, **kwargs)
