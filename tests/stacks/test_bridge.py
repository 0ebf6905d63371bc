"""``ForwardStep()`` in Megatron-Bridge's own ``pretrain`` and ``finetune``. Only the ranks import Bridge."""

import copy
import json
import os
import random
import re
from types import SimpleNamespace
from unittest import mock

import pytest
import tokenizers
import torch
import torch.distributed as dist

from examples.megatron_lm import prepare_machine
from tests.dense import assert_near
from tests.megatron.harness import LENGTH, VOCABULARY, dense_mean, dense_token_losses, micro_batches, sequences_of, text
from tests.stacks.harness import EOD, GLOBAL_BATCH, STEPS, Record, assert_steps_exact, by_step, layers, printing

# isort: split
from megatron.core import parallel_state
from transformers import PreTrainedTokenizerFast

from nemo_distloss.distributed.groups import rank_in
from nemo_distloss.losses import MaskedTokenLoss
from nemo_distloss.megatron import ForwardStep, audit, model_log_probs
from nemo_distloss.megatron.stacks.model import language_model
from tests.parity import layout_id, whole

LLAMA = {
    "num_layers": 4, "hidden_size": 16, "ffn_hidden_size": 24, "num_attention_heads": 4, "num_query_groups": 2,
    "normalization": "RMSNorm", "add_bias_linear": False, "gated_linear_unit": True, "hidden_dropout": 0.0,
    "activation_func": torch.nn.functional.silu, "attention_dropout": 0.0, "position_embedding_type": "rope",
    "share_embeddings_and_output_weights": False, "seq_length": LENGTH, "make_vocab_size_divisible_by": 16,
    "transformer_impl": "local", "transformer_layer_spec": layers, "use_cpu_initialization": True,
    "gradient_accumulation_fusion": False, "masked_softmax_fusion": False, "persist_layer_norm": False,
    "apply_rope_fusion": False, "batch_p2p_comm": False, "pipeline_dtype": torch.float32,
    "moe_token_dispatcher_type": "alltoall",
}  # fmt: skip
SIZES = {
    "tp": "tensor_model_parallel_size",
    "pp": "pipeline_model_parallel_size",
    "vp": "virtual_pipeline_model_parallel_size",
    "cp": "context_parallel_size",
}


class Watching(MaskedTokenLoss):
    """Keeps each training micro-batch as Bridge's loader gave it, on one rank of each replica."""

    def __post_init__(self):
        super().__post_init__()
        self.seen, self.factor = [], 1

    def terms(self, batch, output):
        if torch.is_grad_enabled() and not rank_in(batch.groups.tp) and not rank_in(batch.groups.cp):
            self.seen.append(dict(batch.whole))
        terms = super().terms(batch, output)
        return terms | {"lm_loss": self.factor * terms["lm_loss"]}


def on_gloo(rank_lists, *args, new=dist.new_subgroups_by_enumeration, **options):
    """Without ``parallel_state``, Bridge asks for NCCL by name."""
    return new(rank_lists, *args, **options | {"backend": "gloo"})


def train(
    data, folder=None, *, tunes=False, stock=False, decentralized=False, micro_batch=2, factor=1, then=None, **model
):
    from tests.stacks import bridge

    os.environ.update(RANK=str(dist.get_rank()), WORLD_SIZE=str(dist.get_world_size()), LOCAL_RANK="0")
    prepare_machine()
    config = bridge.config
    run = config.ConfigContainer(
        model=bridge.GPTModelProvider(**LLAMA | {SIZES.get(key, key): value for key, value in model.items()}),
        dataset=data(bridge),
        train=config.TrainingConfig(micro_batch_size=micro_batch, global_batch_size=GLOBAL_BATCH, train_iters=STEPS),
        validation=config.ValidationConfig(eval_iters=1, eval_interval=100),
        optimizer=config.OptimizerConfig(lr=1e-2, min_lr=0.0, clip_grad=1e9, use_distributed_optimizer=False),
        scheduler=config.SchedulerConfig(start_weight_decay=0.01, end_weight_decay=0.01),
        ddp=config.DistributedDataParallelConfig(use_distributed_optimizer=False),
        logger=config.LoggerConfig(log_interval=1),
        tokenizer=config.TokenizerConfig(**data.tokenizer),
        checkpoint=config.CheckpointConfig(
            **{"pretrained_checkpoint": folder} if tunes else {"save": folder, "save_interval": folder and STEPS},
            save_optim=False,
            save_rng=False,
        ),
        dist=config.DistributedInitConfig(
            distributed_backend="gloo", use_decentralized_pg=decentralized, use_gloo_process_groups=not decentralized
        ),
    )
    loss = Watching()
    loss.factor = factor
    record, found = Record(callbacks := bridge.CallbackManager()), SimpleNamespace()

    def on_train_end(context):
        found.flops = context.state.train_state.floating_point_operations_so_far
        found.has_parallel_state = parallel_state.model_parallel_is_initialized()
        found.then = then and then(context.model, record)

    callbacks.register("on_train_end", on_train_end)
    step = audit(bridge.gpt_step.forward_step) if stock else ForwardStep(loss, fused_head=True)
    with printing() as printed, mock.patch.object(dist, "new_subgroups_by_enumeration", on_gloo):
        (bridge.finetune if tunes else bridge.pretrain)(run, step, callbacks=callbacks)
    return SimpleNamespace(steps=record.steps, seen=loss.seen, printed=printed.getvalue(), **vars(found))


def without_a_size_in_the_config(model, _):
    """As with Bridge's model builders, whose model holds a plain ``TransformerConfig``."""
    core = language_model(model[0])
    trained = model_log_probs(model, [text(2)])
    core.config = copy.copy(core.config)
    core.config.vocab_size = None
    torch.testing.assert_close(model_log_probs(model, [text(2)]), trained)
    return core.vocab_size


class Corpus(SimpleNamespace):
    @property
    def tokenizer(self):
        return {"tokenizer_type": "NullTokenizer", "vocab_size": VOCABULARY}

    def __call__(self, bridge):
        masks = {"reset_position_ids": False, "reset_attention_mask": False, "eod_mask_loss": True}
        options = {"random_seed": 1, "split": "90,10,0", "num_workers": 0, "dataloader_type": "single"}
        return bridge.config.GPTDatasetConfig(
            LENGTH, data_path=["1", self.paths[0], "3", self.paths[1]], **masks, **options
        )


class Answers(SimpleNamespace):
    @property
    def tokenizer(self):
        return {"tokenizer_type": "HuggingFaceTokenizer", "tokenizer_model": str(self.folder / "tokenizer")}

    def __call__(self, bridge):
        options = {"enable_in_batch_packing": True, "dataloader_type": "single"} if self.packing else {}
        if self.packing == "offline":
            specs = bridge.PackedSequenceSpecs(LENGTH, num_tokenizer_workers=1, pad_seq_to_mult=self.multiple)
            options = {"enable_offline_packing": True, "offline_packing_specs": specs}
        return bridge.GPTSFTDatasetConfig(
            seq_length=LENGTH, dataset_root=self.folder, do_test=False, num_workers=0, **options
        )


def sequences_in(results, step):
    sequences = []
    for result in results:
        count = len(result.seen) // STEPS
        for batch in result.seen[step * count :][:count]:
            ends = batch.get("cu_seqlens_q_padded", batch.get("cu_seqlens_q"))
            sequences += sequences_of(batch, None if ends is None else [ends.unique().tolist()])
    return sequences


def assert_trains_exactly(results):
    assert_steps_exact(results, lambda weights, step: dense_mean(weights, sequences_in(results, step)))


@pytest.fixture(scope="module")
def pretrained(megatron_ranks, corpus, tmp_path_factory):
    folder = str(tmp_path_factory.mktemp("checkpoint"))
    return folder, megatron_ranks(1, train, Corpus(paths=corpus), folder)


def test_one_rank_and_its_logs(pretrained):
    _, (alone,) = pretrained
    assert_trains_exactly([alone])
    assert list(alone.steps[0].logged) == ["lm loss", "accuracy", "nll"]
    assert set(re.findall(r"\| ([\w ]+) PPL", alone.printed)) == {"lm loss"}


@pytest.mark.parametrize(
    "layout",
    [
        {},
        {"tp": 2, "sequence_parallel": True},
        {"pp": 2, "vp": 2},
        {"decentralized": True},
        {"decentralized": True, "cp": 2},
        {"decentralized": True, "tp": 2},
        {"decentralized": True, "pp": 2},
    ],
    ids=layout_id,
)
def test_pretraining_agrees_with_one_rank(megatron_ranks, corpus, pretrained, layout):
    results = megatron_ranks(2, train, Corpus(paths=corpus), **layout)
    assert results[0].has_parallel_state != ("decentralized" in layout)
    assert_trains_exactly(results)
    norms = [[step[0].norm for step in by_step(run)] for run in (results, pretrained[1])]
    assert norms[0] == pytest.approx(norms[1], 1e-4)


def log_probs_of_some_text(model, record):
    return SimpleNamespace(
        log_probs=torch.cat(model_log_probs(model, micro_batches(text(8)))),
        weights=record.copies(),
    )


@pytest.mark.parametrize(
    "layout", [{"pp": 2, "vp": 2}, {"decentralized": True, "pp": 2}, {"decentralized": True, "cp": 2}], ids=layout_id
)
def test_the_log_probs_of_its_model(megatron_ranks, corpus, layout):
    results = megatron_ranks(2, train, Corpus(paths=corpus), then=log_probs_of_some_text, **layout)
    found = [result.then for result in results]
    expected = -dense_token_losses(whole(found, "weights"), text(8))
    for each in found:
        assert_near(each.log_probs, expected)


def write_answers(folder):
    """Their words are numbers, each of which is one token."""
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({str(word): word for word in range(EOD)} | {"</s>": EOD}, "</s>")
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="</s>").save_pretrained(folder / "tokenizer")
    draw = random.Random(0)

    def words():
        return " ".join(str(draw.randrange(EOD)) for _ in range(draw.randint(1, 3)))

    for name in ("training", "validation"):
        records = (json.dumps({"input": words(), "output": words()}) for _ in range(120))
        (folder / f"{name}.jsonl").write_text("\n".join(records) + "\n")
    return folder


@pytest.mark.parametrize(
    ("packing", "multiple", "layout"),
    [
        (None, 1, {"tp": 2}),
        ("offline", 1, {"micro_batch": 1}),
        ("offline", 4, {"micro_batch": 1, "cp": 2, "calculate_per_token_loss": True}),
        ("in batch", 1, {"pp": 2}),
        ("in batch", 4, {"cp": 2, "calculate_per_token_loss": True}),
    ],
    ids=lambda value: layout_id(value) if isinstance(value, dict) else None,
)
def test_fine_tuning_on_its_packers_batches(megatron_ranks, pretrained, tmp_path, packing, multiple, layout):
    data = Answers(folder=write_answers(tmp_path), packing=packing, multiple=multiple)
    results = megatron_ranks(2, train, data, pretrained[0], tunes=True, **layout)
    batches = [batch for result in results for batch in result.seen]
    assert all(("cu_seqlens_q" in batch) == bool(packing) for batch in batches)
    assert any("cu_seqlens_q_padded" in batch for batch in batches) == (multiple > 1)
    assert not packing or len(sequences_in(results, 0)) > len(batches) / STEPS
    assert_trains_exactly(results)


def test_the_flop_count_is_the_stock_steps(megatron_ranks, pretrained, tmp_path):
    data = Answers(folder=write_answers(tmp_path), packing="offline", multiple=4)
    ours, stock = (
        megatron_ranks(2, train, data, pretrained[0], tunes=True, micro_batch=1, stock=stock)[0].flops
        for stock in (False, True)
    )
    assert ours == stock > 0


def failing(error, problem, *args, **options):
    with pytest.raises(error, match=problem):
        train(*args, **options)


def test_a_nan_stops_the_run(megatron_ranks, corpus):
    megatron_ranks(1, failing, RuntimeError, "found NaN in local forward loss", Corpus(paths=corpus), factor=torch.nan)


def test_log_probs_have_the_vocabulary_of_the_loops_step(megatron_ranks, corpus):
    (result,) = megatron_ranks(1, train, Corpus(paths=corpus), then=without_a_size_in_the_config)
    assert result.then > VOCABULARY
