"""``ForwardStep()`` in Megatron-LM's own ``pretrain``."""

import math
import os
import re
import subprocess
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from examples import megatron_lm as example
from tests import dense_models
from tests.megatron.harness import LENGTH, VOCABULARY, dense_mean, sequences_of
from tests.megatron.test_audit import plain_metrics, stock_step
from tests.megatron.test_multi_token import mtp_means
from tests.stacks.harness import (
    GLOBAL_BATCH,
    STEPS,
    Record,
    assert_steps_exact,
    by_step,
    layers,
    printing,
)

# isort: split
from megatron.core import rerun_state_machine
from megatron.core.enums import ModelType
from megatron.training import argument_utils, pretrain, training
from megatron.training.arguments import parse_and_validate_args
from megatron.training.callbacks import CallbackManager
from megatron.training.datasets.providers import build_gpt_datasets
from megatron.training.global_vars import get_train_state, set_run_config
from megatron.training.losses import language_model_loss

from nemo_distloss.losses import BlendLoss, MaskedTokenLoss
from nemo_distloss.megatron import ForwardStep, audit
from nemo_distloss.megatron.stacks.loops import Loop, running_loop
from tests.parity import errors, whole

FLAGS = f"""
--num-layers 4 --hidden-size 16 --ffn-hidden-size 24 --num-attention-heads 4 --group-query-attention
--num-query-groups 2 --normalization RMSNorm --swiglu --disable-bias-linear --position-embedding-type rope
--untie-embeddings-and-output-weights --hidden-dropout 0 --attention-dropout 0 --no-bias-swiglu-fusion
--seq-length {LENGTH} --max-position-embeddings {LENGTH} --tokenizer-type NullTokenizer --vocab-size {VOCABULARY}
--make-vocab-size-divisible-by 16 --eod-mask-loss --split 90,10,0 --num-workers 0 --no-one-logger
--micro-batch-size 2 --global-batch-size {GLOBAL_BATCH} --train-iters {STEPS} --lr 1e-2 --clip-grad 1e9
--log-interval 1 --eval-iters 1 --eval-interval 100
"""
VIRTUAL = "--pipeline-model-parallel-size 2 --num-layers-per-virtual-pipeline-stage 1"
PACKED = "--dataloader-inter-document-masking --no-create-attention-mask-in-dataloader"


def train(corpus, flags="", loss=None, provider=build_gpt_datasets, ours=True, sets_weights=True, step=None, **options):
    os.environ.update(RANK=str(dist.get_rank()), WORLD_SIZE=str(dist.get_world_size()), LOCAL_RANK="0")
    sys.argv[1:] = f"{FLAGS} {example.prepare_machine()} --data-path 1 {corpus[0]} 3 {corpus[1]} {flags}".split()
    training.set_startup_timestamps(program_start=0.0)  # only some ranks have it from an earlier test
    samples = []

    def datasets(sizes, vp_stage=None):
        found = provider(sizes, vp_stage)
        if found[0] is not None:
            samples[:] = [found[0][index] for index in range(STEPS * GLOBAL_BATCH)]
        return found

    datasets.is_distributed = True
    record = Record(callbacks := CallbackManager(), sets_weights)
    try:
        with printing() as printed:
            args = parse_and_validate_args()
            model, data = argument_utils.gpt_config_from_args(args), argument_utils.gpt_data_config_from_args(args)
            model.transformer_layer_spec = partial(layers, ours=ours)
            # With either of these, gloo mixes up the virtual stages' messages.
            model.transformer.batch_p2p_comm = model.transformer.overlap_p2p_comm = False
            config = argument_utils.pretrain_cfg_container_from_args(args, model, data_cfg=data)
            set_run_config(config)
            step = step or ForwardStep(loss, fused_head=True)
            pretrain(config, datasets, ModelType.encoder_or_decoder, step, callbacks=callbacks, **options)
        flops = get_train_state().num_floating_point_operations_so_far
    finally:
        training.destroy_global_state()
    return SimpleNamespace(
        steps=record.steps, validation=record.validation, samples=samples, printed=printed.getvalue(), flops=flops
    )


def sequences_in(results, step, keep=lambda sample: True):
    samples = list(filter(keep, results[0].samples[step * GLOBAL_BATCH :][:GLOBAL_BATCH]))
    batch = torch.utils.data.default_collate(samples)
    batch["loss_mask"] = batch["loss_mask"].bool()
    return sequences_of(batch, [ends.unique().tolist() for ends in batch.get("cu_seqlens", ())])


def assert_trains_exactly(results):
    assert_steps_exact(results, lambda weights, step: dense_mean(weights, sequences_in(results, step)))


@pytest.fixture(scope="module")
def alone(megatron_ranks, corpus):
    return megatron_ranks(1, train, corpus)


def test_one_rank(alone):
    assert len({int(sample["loss_mask"].sum()) for sample in alone[0].samples}) > 3
    assert_trains_exactly(alone)


@pytest.mark.parametrize(
    ("ranks", "flags"),
    [
        (2, ""),
        (2, "--tensor-model-parallel-size 2"),
        (2, "--pipeline-model-parallel-size 2"),
        (2, VIRTUAL + " --micro-batch-size 1"),  # its middle stages have no data
        (2, "--context-parallel-size 2 --calculate-per-token-loss"),
    ],
    ids=["dp", "tp", "pp", "virtual", "cp"],
)
def test_three_steps_agree_with_one_rank(megatron_ranks, corpus, alone, ranks, flags):
    results = megatron_ranks(ranks, train, corpus, flags)
    assert_trains_exactly(results)
    norms = [[step[0].norm for step in by_step(run)] for run in (results, alone)]
    assert norms[0] == pytest.approx(norms[1], 1e-4)
    assert results[-1].validation == pytest.approx(alone[0].validation, 1e-4)


def test_bf16_with_the_distributed_optimizer_and_its_overlaps(megatron_ranks, corpus, alone):
    flags = "--bf16 --use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather"
    steps = megatron_ranks(2, train, corpus, flags)[0].steps
    assert [step.loss for step in steps] == pytest.approx([step.loss for step in alone[0].steps], 5e-3)
    assert [step.norm for step in steps] == pytest.approx([step.norm for step in alone[0].steps], 5e-2)


def test_the_logs_keep_their_keys(alone):
    assert list(alone[0].steps[0].logged) == ["lm loss", "accuracy", "nll"]
    assert set(re.findall(r"\| ([\w ]+) PPL", alone[0].printed)) == {"lm loss"}
    assert len(re.findall(r"\| lm loss: \d", alone[0].printed)) == STEPS


@pytest.mark.parametrize(
    "flags",
    ["--tensor-model-parallel-size 2 --sequence-parallel", VIRTUAL, "--context-parallel-size 2"],
    ids=["tp", "virtual", "cp"],
)
def test_packed_documents(megatron_ranks, corpus, alone, flags):
    results = megatron_ranks(2, train, corpus, f"{PACKED} {flags}", provider=example.datasets)
    assert len(sequences_in(results, 0)) > 2 * GLOBAL_BATCH
    assert_trains_exactly(results)
    assert 0.8 * alone[0].flops < results[0].flops < alone[0].flops  # attention costs less


def test_a_loss_for_each_dataset(megatron_ranks, corpus):
    results = megatron_ranks(2, train, corpus, PACKED, BlendLoss(datasets=["short", "long", "unused"]))
    for number, step in enumerate(by_step(results)):
        for index, name in enumerate(("short", "long")):
            sequences = sequences_in(results, number, lambda sample, index=index: sample["dataset_id"] == index)
            expected = dense_mean(whole(step, "weights"), sequences)
            assert step[0].logged[f"lm loss/{name}"] == pytest.approx(expected.item(), 1e-5)
        assert "lm loss/unused" not in step[0].logged
    assert "lm loss/short PPL" in results[-1].printed


class WithAMaximum(BlendLoss):
    maxima = ("largest_label",)

    def counts(self, batch):
        return super().counts(batch) | {"largest_label": 1}

    def terms(self, batch, output):
        return super().terms(batch, output) | {"largest_label": batch["labels"][:, 0].max()}


def test_the_logs_have_true_maxima_and_true_means_of_rare_datasets(megatron_ranks, corpus):
    flags = f"--data-path 1 {corpus[0]} 15 {corpus[1]} --log-interval {STEPS}"
    results = megatron_ranks(2, train, corpus, flags, WithAMaximum(datasets=["rare", "usual", "unused"]))
    logged = [step[0].logged for step in by_step(results)]
    labels = torch.stack([sample["labels"][0] for sample in results[0].samples]).view(STEPS, -1)
    assert [step["largest_label"] for step in logged] == labels.amax(1).tolist()
    rare = [step["lm loss/rare"] for step in logged if "lm loss/rare" in step]
    assert 0 < len(rare) < STEPS
    line = re.findall(r".*consumed samples.*", results[-1].printed)[-1]
    console = {key: float(value) for key, value in re.findall(r"([\w /]+): (\d\S+) \|", line.replace("| ", "|"))}
    assert console["lm loss/rare"] == pytest.approx(sum(rare) / len(rare), 1e-5)
    assert console["lm loss"] == pytest.approx(sum(step["lm loss"] for step in logged) / STEPS, 1e-5)
    assert console["largest_label"] == labels.max()
    assert "unused" not in results[-1].printed.rpartition("training ...")[2]


@pytest.mark.parametrize("tp", [1, 2])
def test_a_bare_step_starts_at_the_log_of_the_vocabulary(megatron_ranks, corpus, tp):
    flags = f"--tensor-model-parallel-size {tp} --make-vocab-size-divisible-by 128"
    results = megatron_ranks(tp, train, corpus, flags, sets_weights=False)
    assert results[0].steps[0].loss == pytest.approx(math.log(VOCABULARY), 0.02)


def first_two(ranks):
    """The stages that hold the embedding: the first, and that of multi-token prediction."""
    return ranks[:2]


ON_ITS_OWN = "--pipeline-model-parallel-size 3 --pipeline-model-parallel-layout Ett|ttmm|L"


@pytest.mark.parametrize(
    ("ranks", "flags", "options"),
    [(2, f"{PACKED} --tensor-model-parallel-size 2", {}), (3, ON_ITS_OWN, {"get_embedding_ranks": first_two})],
    ids=["packed, tp", "on a stage before the last"],
)
def test_multi_token_prediction(megatron_ranks, corpus, ranks, flags, options):
    flags = f"--mtp-num-layers 2 --mtp-loss-scaling-factor 0.6 {flags}"
    results = megatron_ranks(ranks, train, corpus, flags, **options)
    for step in by_step(results):
        step[0].loss += 0.3 * (step[0].logged["mtp_1 loss"] + step[0].logged["mtp_2 loss"])

    def objective(weights, step):
        sequences = sequences_in(results, step)
        return dense_mean(weights, sequences) + 0.3 * mtp_means(weights, sequences)[0].sum()

    assert_steps_exact(results, objective)
    assert set(re.findall(r"\| ([\w ]+) PPL", results[-1].printed)) == {"lm loss", "mtp_1 loss", "mtp_2 loss"}


class Damaged(MaskedTokenLoss):
    """Multiplied by ``factor`` after its ``healthy`` micro-batches."""

    factor, calls, healthy = torch.nan, 0, 1

    def terms(self, batch, output):
        self.calls += 1
        terms = super().terms(batch, output)
        return terms | {"lm_loss": terms["lm_loss"] * (self.factor if self.calls > self.healthy else 1)}


def failing(corpus, flags, loss, error, problem):
    with pytest.raises(error, match=problem):
        train(corpus, flags, loss)


def test_a_nan_stops_the_run(megatron_ranks, corpus):
    megatron_ranks(
        1, failing, corpus, "--rerun-mode disabled", Damaged(), RuntimeError, "found NaN in local forward loss"
    )


def audited_step(data_iterator, model):
    return stock_step(language_model_loss, data_iterator, model)


def with_the_audit(corpus):
    return train(corpus, "--no-create-attention-mask-in-dataloader", step=audit(audited_step))


def test_the_loop_logs_the_audit(megatron_ranks, corpus):
    results = megatron_ranks(1, with_the_audit, corpus)
    masks = torch.stack([sample["loss_mask"] for sample in results[0].samples]).view(STEPS, GLOBAL_BATCH // 2, -1)
    for step, mask in zip(results[0].steps, masks, strict=True):
        assert step.logged == pytest.approx(step.logged | plain_metrics(mask))
    assert "audit/weight_ratio" in results[0].printed


EXPERTS = "--num-experts 4 --moe-aux-loss-coeff 0.1 --moe-z-loss-coeff 0.01"


@pytest.mark.parametrize(
    ("kind", "logged"), [(f"{kind}aux_loss", f"{kind}load_balancing_loss") for kind in ("", "seq_", "global_")]
)
def test_the_loop_logs_our_experts_losses_as_it_does_its_own(megatron_ranks, corpus, kind, logged):
    flags = f"{EXPERTS} --moe-router-load-balancing-type {kind} --moe-router-dtype fp32"
    ours = megatron_ranks(2, train, corpus, f"{flags} --context-parallel-size 2")
    theirs = megatron_ranks(1, train, corpus, f"{flags} --no-moe-grouped-gemm", ours=False)
    for name in (logged, "z_loss"):
        values = [float(re.findall(rf"\| {name}: (\S+)", results[-1].printed)[0]) for results in (ours, theirs)]
        assert values[0] == pytest.approx(values[1], 1e-4)
        assert values[0] > 0.9


def test_exact_balance_on_pipeline_stages(megatron_ranks, corpus):
    flags = f"{EXPERTS} --moe-router-load-balancing-type global_aux_loss --pipeline-model-parallel-size 2"
    results = megatron_ranks(2, train, corpus, flags, ours={"exact_balance": True})
    for number, step in enumerate(by_step(results)):
        sequences = sequences_in(results, number)

        def whole_batch(weights, sequences=sequences):
            balance, z = sum(dense_models.llama(weights, torch.cat([each["tokens"] for each in sequences]))[1])
            return dense_mean(weights, sequences) + 0.1 * balance + 0.01 * z

        assert errors(step, whole_batch)[1] < 1e-5


def test_experts_resume_in_bf16_beside_their_fp32_gate(megatron_ranks, corpus, tmp_path):
    """Megatron's distributed optimizer cannot load on a CPU."""
    flags = f"{EXPERTS} --bf16 --num-layers 2 --expert-model-parallel-size 2"
    straight = megatron_ranks(2, train, corpus, f"{flags} --save {tmp_path} --save-interval 1")
    resumed = megatron_ranks(2, train, corpus, f"{flags} --load {tmp_path} --ckpt-step 1", sets_weights=False)
    ends = (whole(by_step(results)[-1], "weights") for results in (resumed, straight))
    assert len(by_step(resumed)) == STEPS - 1
    torch.testing.assert_close(*ends, rtol=0, atol=0)


def middle_stage_of_packed_data(corpus):
    """The other stages would wait for it, so it is called by itself."""

    def call_the_middle_stage(context):
        chunk = context.model[1 - dist.get_rank()]
        assert type(running_loop(None)) is Loop  # as it is for any loop of the user's own, here
        with pytest.raises(ValueError, match="keeps documents apart, and this middle pipeline stage has none"):
            training.train_step(
                None, None, context.model, context.optimizer, None, chunk.config, lambda **_: ForwardStep()(None, chunk)
            )
        raise StopIteration

    with mock.patch.object(Record, "on_train_start", staticmethod(call_the_middle_stage)), pytest.raises(StopIteration):
        train(corpus, f"{PACKED} {VIRTUAL}")


def test_a_middle_stage_that_would_miss_the_boundaries_raises(megatron_ranks, corpus):
    megatron_ranks(2, middle_stage_of_packed_data, corpus)


def spiking(corpus):
    loss = Damaged()
    loss.healthy, loss.factor = 102, 1e3  # the check first watches 100
    flags = "--rerun-mode disabled --check-for-spiky-loss --micro-batch-size 1 --train-iters 13 --num-layers 1"
    with mock.patch.object(rerun_state_machine.logger, "warning") as warning:
        train(corpus, flags, loss)
    return sum("Spiky loss" in str(call) for call in warning.call_args_list)


def test_a_spike_is_reported(megatron_ranks, corpus):
    assert megatron_ranks(1, spiking, corpus)[0] >= 2


def test_the_example_learns_on_two_ranks():
    command = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--standalone",
        "--local-addr=127.0.0.1",
    ]
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2]), "CUDA_VISIBLE_DEVICES": ""}
    command += [example.__file__, "--tensor-model-parallel-size", "2"]
    printed = subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE, text=True).stdout
    losses = [float(value) for value in re.findall(r"\| lm loss: (\S+)", printed)]
    assert losses[-1] < losses[0] / 2
