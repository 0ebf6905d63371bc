"""``from_pretrained`` and ``save_pretrained`` around a step, with transformers' own model in fp64 as the formula.

To compare a gradient, it is put in the weights' place and saved.
"""

import json

import pytest
import torch
from torch.nn.functional import logsigmoid

from tests.megatron.harness import destroy_groups, start

transformers = pytest.importorskip("transformers")

# isort: split
import safetensors.torch  # noqa: E402
from megatron.core import parallel_state  # noqa: E402
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig  # noqa: E402

from nemo_distloss import models  # noqa: E402
from nemo_distloss.losses import DistillationLoss, PreferenceLoss, RewardLoss  # noqa: E402
from nemo_distloss.megatron import forward_backward, model_hidden_states, model_log_probs  # noqa: E402
from tests.parity import layout_id  # noqa: E402

VOCABULARY, LENGTH, ROWS = 45, 16, 16
SHAPE = {"vocab_size": VOCABULARY, "hidden_size": 24, "num_hidden_layers": 4, "num_attention_heads": 6}
SHAPE |= {"max_position_embeddings": 64, "bos_token_id": 1, "eos_token_id": 1, "pad_token_id": 0}
GROUPED = {"intermediate_size": 32, "num_key_value_heads": 3}  # which TP 2 does not divide
SCALING = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 2.0, "high_freq_factor": 4.0}
FAMILIES = {
    "llama": GROUPED | {"rope_theta": 500.0, "rope_scaling": SCALING | {"original_max_position_embeddings": 16}},
    "qwen2": GROUPED | {"tie_word_embeddings": True, "rope_theta": 300.0},
    "qwen3": GROUPED | {"head_dim": 8, "tie_word_embeddings": True},
    "mistral": GROUPED | {"sliding_window": 5},
    "gpt2": dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0),
    "mixtral": GROUPED | {"num_local_experts": 4},
    "qwen3_moe": GROUPED | {"head_dim": 8, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 20},
}


def tiny(folder, family="qwen2", dtype=torch.float32, **options):
    config = transformers.AutoConfig.for_model(family, **json.loads(json.dumps(SHAPE | FAMILIES[family] | options)))
    model = transformers.AutoModelForCausalLM.from_config(config)
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    model.to(dtype).save_pretrained(folder)
    return folder


def in_fp64(folder, kind="CausalLM"):
    options = {"experts_implementation": "eager"} if transformers.__version__ >= "5" else {}
    return getattr(transformers, f"AutoModelFor{kind}").from_pretrained(folder, **options).double()


def pairs():
    """Answers of uneven lengths, one of which is empty. The padding token 0 follows each."""
    draw = torch.Generator().manual_seed(0)
    ends = torch.randint(5, LENGTH + 1, (ROWS, 1), generator=draw)
    places = torch.arange(LENGTH).repeat(ROWS, 1)
    ids = torch.randint(1, VOCABULARY, (ROWS, LENGTH), generator=draw) * (places < ends)
    mask = (places >= 3) & (places < ends)
    mask[5] = False
    return {"tokens": ids, "labels": ids.roll(-1, 1), "loss_mask": mask, "position_ids": places}


def own_micro_batches(batch, packed):
    rank, ranks = parallel_state.get_data_parallel_rank(), parallel_state.get_data_parallel_world_size()
    parts = [{key: values[row : row + 4] for key, values in batch.items()} for row in range(0, ROWS, 4)][rank::ranks]
    ends = {"cu_seqlens": torch.arange(0, 5 * LENGTH, LENGTH)}
    return [{key: values.view(1, -1) for key, values in part.items()} | ends for part in parts] if packed else parts


def at_layout(vp=None, sequence_parallel=False, packed=False, max_tokens=None, **sizes):
    start(**sizes, num_moe_experts=4)
    if vp:
        destroy_groups()
        parallel_state.initialize_model_parallel(1, sizes["pp"], vp)
    settings = {"sequence_parallel": True} if sequence_parallel else {}
    return settings, own_micro_batches(pairs(), packed), {"max_tokens": max_tokens}


def size_of(layout):
    return layout.get("dp", 1) * layout.get("tp", 1) * layout.get("pp", 1) * layout.get("cp", 1)


def save_gradient(model, folder):
    for stage in model if isinstance(model, list) else [model]:
        for weight in stage.parameters():
            weight.data = weight.grad
    models.save_pretrained(model, folder)


def assert_gradient(folder, loss, model, kind="CausalLM"):
    actual = dict(in_fp64(folder, kind).named_parameters())
    names, weights = zip(*model.named_parameters(), strict=True)
    expected = torch.cat([grad.flatten() for grad in torch.autograd.grad(loss, weights, materialize_grads=True)])
    assert (torch.cat([actual[name].flatten() for name in names]) - expected).norm() < 2e-5 * expected.norm()


def answer_sums(model, batch):
    log_probs = model(batch["tokens"]).logits.log_softmax(-1).gather(-1, batch["labels"][..., None])[..., 0]
    return (log_probs * batch["loss_mask"]).sum(1)


def mean_over_pairs(losses):
    return losses[pairs()["loss_mask"].any(1).view(-1, 2).all(1)].mean()


def dpo_step(folder, layout):
    settings, batches, options = at_layout(**{key: value for key, value in layout.items() if key != "dp"})
    policy, reference = (models.from_pretrained(folder / name, **settings) for name in ("policy", "reference"))
    models.save_pretrained(policy, folder / "unchanged")
    for batch, log_probs in zip(batches, model_log_probs(reference, batches, **options), strict=True):
        batch["ref_log_probs"] = log_probs
    metrics = forward_backward(policy, batches, PreferenceLoss(), **options)
    save_gradient(policy, folder / "gradient")
    return metrics["loss"]


DPO_CASES = [
    ("qwen2", {"tp": 2, "max_tokens": 48}),
    ("llama", {"tp": 2, "sequence_parallel": True, "cp": 2, "packed": True}),
    ("qwen3", {"pp": 2, "vp": 2}),
    ("gpt2", {"pp": 2, "dp": 2, "max_tokens": 64}),
    ("mistral", {"cp": 2}),
    ("mixtral", {"tp": 2}),
    ("qwen3_moe", {"dp": 2, "ep": 2}),
]


@pytest.mark.parametrize(("family", "layout"), DPO_CASES, ids=[family for family, _ in DPO_CASES])
def test_dpo_on_per_token_references_and_the_way_back(megatron_ranks, tmp_path, family, layout):
    policy, reference = (in_fp64(tiny(tmp_path / name, family)) for name in ("policy", "reference"))
    losses = megatron_ranks(size_of(layout), dpo_step, tmp_path, layout)
    chosen, rejected = (answer_sums(policy, pairs()) - answer_sums(reference, pairs()).detach()).view(-1, 2).T
    expected = mean_over_pairs(-logsigmoid(0.1 * (chosen - rejected)))
    assert losses == pytest.approx([expected.item()] * len(losses), 1e-5)
    assert_gradient(tmp_path / "gradient", expected, policy)
    unchanged = in_fp64(tmp_path / "unchanged")
    torch.testing.assert_close(unchanged.state_dict(), policy.state_dict(), rtol=0, atol=0)
    assert torch.equal(answer_sums(unchanged, pairs()), answer_sums(policy, pairs()))


def reward_step(folder, layout):
    settings, batches, options = at_layout(**{key: value for key, value in layout.items() if key != "dp"})
    models.save_pretrained(models.from_pretrained(folder / "source", reward=True, **settings), folder / "first")
    model = models.from_pretrained(folder / "first", **settings)
    with pytest.raises(ValueError, match="this is a reward model"):
        model_log_probs(model, batches)
    if layout.get("max_tokens"):
        batches = [{key: value for key, value in batch.items() if key != "labels"} for batch in batches]
    metrics = forward_backward(model, batches, RewardLoss(margin=0.3, center_weight=0.1), **options)
    save_gradient(model, folder / "gradient")
    return metrics


@pytest.mark.parametrize(
    "layout",
    [
        {"tp": 2, "sequence_parallel": True, "cp": 2, "packed": True},
        {"tp": 2, "dp": 2},
        {"cp": 2},
        {"pp": 2, "vp": 2, "dp": 2, "max_tokens": 48},
    ],
    ids=layout_id,
)
def test_reward_loss_is_that_of_transformers_classifier(megatron_ranks, tmp_path, layout):
    tiny(tmp_path / "source")
    metrics, *_ = megatron_ranks(size_of(layout), reward_step, tmp_path, layout)
    model = in_fp64(tmp_path / "first", "SequenceClassification")
    chosen, rejected = model(pairs()["tokens"]).logits.view(-1, 2).T
    expected = mean_over_pairs(-logsigmoid(chosen - rejected - 0.3) + 0.1 * (chosen + rejected).square())
    assert metrics["loss"] == pytest.approx(expected.item(), 1e-5)
    assert metrics["reward_accuracy"] == pytest.approx(mean_over_pairs((chosen > rejected).double()).item())
    assert_gradient(tmp_path / "gradient", expected, model, "SequenceClassification")


def distillation_step(folder, layout):
    _, batches, _ = at_layout(**layout)
    student = models.from_pretrained(folder / "student", make_vocab_size_divisible_by=4)
    teacher = models.from_pretrained(folder / "teacher", make_vocab_size_divisible_by=32)
    for batch, hidden in zip(batches, model_hidden_states(teacher, batches), strict=True):
        batch["teacher_hidden"] = hidden
    metrics = forward_backward(student, batches, DistillationLoss(teacher_weight=teacher))
    save_gradient(student, folder / "gradient")
    return metrics["loss"]


@pytest.mark.parametrize("layout", [{"tp": 2}, {"pp": 2}], ids=layout_id)
def test_a_teacher_that_is_tied_and_padded_differently(megatron_ranks, tmp_path, layout):
    student = in_fp64(tiny(tmp_path / "student", "llama"))
    teacher = in_fp64(tiny(tmp_path / "teacher", "qwen3", hidden_size=36, vocab_size=VOCABULARY + 3))
    loss, *_ = megatron_ranks(2, distillation_step, tmp_path, layout)
    ours, theirs = (model(pairs()["tokens"]).logits[..., :VOCABULARY].log_softmax(-1) for model in (student, teacher))
    expected = (theirs.exp() * (theirs - ours)).sum(-1)[pairs()["loss_mask"]].mean()
    assert loss == pytest.approx(expected.item(), 1e-5)
    assert_gradient(tmp_path / "gradient", expected, student)


def options_and_refusals(folder):
    source = folder / "source"
    with pytest.raises(RuntimeError, match="needs a layout"):
        models.from_pretrained(source)
    start(tp=2)
    for options, message in [({"bf61": True}, "the nearest is bf16"), ({"tensor_model_parallel_size": 1}, "is 2 in")]:
        with pytest.raises(ValueError, match=message):
            models.from_pretrained(source, **options)
    model = models.from_pretrained(source, bf16=True, num_layers=2)
    with pytest.raises(ValueError, match="is not empty"):
        models.save_pretrained(model, source)
    model.config.layernorm_zero_centered_gamma = True
    with pytest.raises(ValueError, match="has no layernorm_zero_centered_gamma"):
        models.save_pretrained(model, folder / "cut")
    model.config.layernorm_zero_centered_gamma = False
    with pytest.raises(TypeError, match="needs a model from from_pretrained"):
        models.save_pretrained(torch.nn.Linear(1, 1), folder / "cut")
    batch = pairs() | {"ref_log_probs": torch.zeros(ROWS, LENGTH)}
    with pytest.raises(ValueError, match="must be per token in every micro-batch"):
        forward_backward(model, [batch, batch | {"ref_log_probs": torch.zeros(ROWS)}], PreferenceLoss(), max_tokens=64)
    with pytest.raises(ValueError, match="RewardLoss needs a model that gives one score"):
        forward_backward(model, [batch], RewardLoss())
    models.save_pretrained(model, folder / "cut")


def test_overrides_and_refusals(megatron_ranks, tmp_path):
    tiny(tmp_path / "source", dtype=torch.bfloat16)
    megatron_ranks(2, options_and_refusals, tmp_path)
    source, cut = (safetensors.torch.load_file(tmp_path / name / "model.safetensors") for name in ("source", "cut"))
    kept = {key: weight for key, weight in source.items() if not key.startswith(("model.layers.2", "model.layers.3"))}
    torch.testing.assert_close(cut, kept, rtol=0, atol=0)
    assert in_fp64(tmp_path / "cut").config.num_hidden_layers == 2


def one_sharded_update(folder):
    start()
    model = models.from_pretrained(folder / "source")
    settings = DistributedDataParallelConfig(
        use_distributed_optimizer=True, overlap_grad_reduce=True, overlap_param_gather=True
    )
    ddp = DistributedDataParallel(model.config, settings, model)
    for bucket in (bucket for buffer in ddp.buffers for bucket in buffer.buckets):  # as the optimizer's step does
        bucket.param_data.chunk(2)[torch.distributed.get_rank()].fill_(3)
    models.save_pretrained(ddp, folder / "saved")


def test_saving_gathers_what_the_distributed_optimizer_has_updated(megatron_ranks, tmp_path):
    tiny(tmp_path / "source")
    megatron_ranks(2, one_sharded_update, tmp_path)
    assert all((weight == 3).all() for weight in in_fp64(tmp_path / "saved").parameters())
