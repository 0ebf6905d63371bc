from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from nemo_distloss import DistLoss, DPOLossReduction
from nemo_distloss.data.module import PreferenceData
from nemo_distloss.data.samples.preference import Sample
from nemo_distloss.megatron.batch import gpt_forward
from nemo_distloss.models.layers.specs import moe_layers
from nemo_distloss.nemo.step import data_step
from tests import dense_models
from tests.nemo.harness import VOCABULARY, run
from tests.parity import assert_exact, errors, layout_id, whole

DRAW = np.random.default_rng(0)
PAIRS = [
    Sample(
        index,
        *DRAW.integers(VOCABULARY, size=(1, DRAW.integers(1, 5))),
        tuple(DRAW.integers(VOCABULARY, size=n) for n in DRAW.integers(1, 9, 2)),
    )
    for index in range(8)
]
REFERENCE = torch.tensor(DRAW.normal(-15, 3, (8, 2)))
STEPS = {
    "data_step_fn": data_step,
    "forward_step_fn": gpt_forward,
    "variable_seq_lengths": True,
    "moe_token_dispatcher_type": "alltoall",
}


def collate(packed, samples):
    data = SimpleNamespace(options={"packed": packed}, reference=REFERENCE, padded_length=lambda n: n + -n % 8)
    return PreferenceData.collate(data, samples)


def dpo(**options):
    return [DistLoss(DPOLossReduction(val_drop_last=False, beta=0.3, **options))]


def log_probs(weights, pairs):
    def score(prompt, answer):
        ids = torch.tensor([*prompt, *answer])
        log_p = dense_models.llama(weights, ids[None, :-1])[0][0, :, :VOCABULARY].log_softmax(-1)
        return log_p[torch.arange(len(ids) - 1), ids[1:]][len(prompt) - 1 :].sum()

    return torch.stack([torch.stack([score(pair.prompt, answer) for answer in pair.answers]) for pair in pairs])


def plain_dpo(weights, pairs=PAIRS):
    sums = log_probs(weights, pairs)
    rewards = 0.3 * (sums - REFERENCE[: len(pairs)])
    nll = -sums[:, 0].sum() / sum(len(pair.answers[0]) for pair in pairs)
    return -F.logsigmoid(rewards[:, 0] - rewards[:, 1]).mean() + 0.5 * nll


@pytest.mark.parametrize(
    ("layout", "packed"),
    [
        ({"dp": 2, "mbs": 2}, False),
        ({"pp": 2, "mbs": 2, "calculate_per_token_loss": True}, True),
        ({"cp": 2}, False),
        ({"tp": 2, "sp": True, "cp": 2, "mbs": 4}, True),
        ({"dp": 2, "cp": 2, "mbs": 2, "calculate_per_token_loss": True}, True),
    ],
    ids=lambda value: layout_id(value) if isinstance(value, dict) else f"packed={value}",
)
def test_the_gradient_is_exact(megatron_ranks, layout, packed):
    options = {"samples": PAIRS, "held_out": PAIRS[:5], "collate": partial(collate, packed), **STEPS}
    results = run(megatron_ranks, layout, partial(dpo, nll_weight=0.5), **options)
    assert_exact(results, plain_dpo)
    weights, logged = whole(results, "weights"), results[0].logged
    rewards = 0.3 * (log_probs(weights, PAIRS) - REFERENCE)
    assert [logged["reward_chosen"], logged["reward_rejected"]] == pytest.approx(rewards.mean(0).tolist(), 1e-4)
    assert logged["reward_accuracy"] == (rewards[:, 0] > rewards[:, 1]).double().mean()
    assert logged["val_loss"] == pytest.approx(plain_dpo(weights, PAIRS[:5]).item(), 1e-5)


def test_pair_counts_do_not_distort_the_auxiliary_loss(megatron_ranks):
    """In per-token mode Megatron divides it by the count that the loss returns."""
    experts = {"num_moe_experts": 4, "moe_aux_loss_coeff": 0.5, "transformer_layer_spec": moe_layers, "num_layers": 2}
    options = {
        "samples": PAIRS,
        "collate": partial(collate, False),
        "calculate_per_token_loss": True,
        **STEPS,
        **experts,
    }

    def expected(weights):
        balance = positions = 0
        for pairs in (PAIRS[:4], PAIRS[4:]):
            tokens = collate(False, pairs)["tokens"]
            lengths = torch.tensor([len(pair.prompt) + len(answer) - 1 for pair in pairs for answer in pair.answers])
            losses = dense_models.llama(weights, tokens, real=torch.arange(tokens.shape[1]) < lengths[:, None])[1]
            balance, positions = balance + sum(losses)[0] * tokens.numel(), positions + tokens.numel()
        return plain_dpo(weights) + 0.5 * balance / positions

    assert errors(run(megatron_ranks, {"mbs": 4}, partial(dpo, nll_weight=0.5), **options), expected)[1] < 1e-5
