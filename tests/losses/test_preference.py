import json
import math

import pytest
import torch

from nemo_distloss.losses import PreferenceLoss, ScoreHistogram, preference_losses
from nemo_distloss.vocab.head import Head
from nemo_distloss.vocab.head.logits import Logits
from tests.dense import assert_near, leaf


def sigmoid(x):
    return 1 / (1 + torch.exp(-x))


def odds(log_prob):
    return log_prob.exp() / (1 - log_prob.exp())


# As the papers write them: w and l are the policy's log-probs, rw and rl its log-ratios, nw and nl the lengths.
B = 0.4
PAPERS = [
    ("sigmoid", {}, lambda v: -sigmoid(B * (v.rw - v.rl)).log()),
    (
        "sigmoid",
        {"label_smoothing": 0.2},
        lambda v: -0.8 * sigmoid(B * (v.rw - v.rl)).log() - 0.2 * (1 - sigmoid(B * (v.rw - v.rl))).log(),
    ),
    (
        "robust",
        {"label_smoothing": 0.2},
        lambda v: (-0.8 * sigmoid(B * (v.rw - v.rl)).log() + 0.2 * sigmoid(B * (v.rl - v.rw)).log()) / 0.6,
    ),
    ("hinge", {}, lambda v: (1 - B * (v.rw - v.rl)).clamp(min=0)),
    ("ipo", {}, lambda v: (v.rw / v.nw - v.rl / v.nl - 1 / (2 * B)) ** 2),
    ("apo_zero", {}, lambda v: 1 - sigmoid(B * v.rw) + sigmoid(B * v.rl)),
    ("apo_down", {}, lambda v: 1 + sigmoid(B * v.rw) - sigmoid(B * (v.rw - v.rl))),
    ("simpo", {"gamma": 0.5}, lambda v: -sigmoid(B * v.w / v.nw - B * v.l / v.nl - 0.5).log()),
    ("orpo", {"nll_weight": 1}, lambda v: -v.w / v.nw - B * sigmoid((odds(v.w / v.nw) / odds(v.l / v.nl)).log()).log()),
    ("cpo", {"nll_weight": 1}, lambda v: -v.w / v.nw - sigmoid(B * (v.w - v.l)).log()),
]


@pytest.mark.parametrize(("kind", "options", "formula"), PAPERS, ids=[row[0] for row in PAPERS])
def test_each_kind_is_its_papers_formula(kind, options, formula):
    policy, reference, (nw, nl) = (
        leaf(-10 * torch.rand(2, 9).double()),
        -10 * torch.rand(2, 9).double(),
        torch.randint(1, 6, (2, 9)),
    )
    names = dict(zip(("w", "l", "rw", "rl"), (*policy, *(policy - reference)), strict=True), nw=nw, nl=nl)
    expected, upstream = formula(type("Values", (), names)), torch.randn(9).double()
    references = () if kind in ("simpo", "orpo", "cpo") else reference
    actual = preference_losses(
        *policy, *references, kind=kind, beta=B, chosen_lengths=nw, rejected_lengths=nl, **options
    )
    assert_near(actual, expected, 1e-12)
    assert_near(
        *(torch.autograd.grad(loss, policy, upstream, retain_graph=True)[0] for loss in (actual, expected)), 1e-12
    )


def test_the_first_step_gives_ln_2_and_no_reward():
    losses, loss = torch.rand(4, 5), PreferenceLoss()
    batch = {"loss_mask": torch.ones(4, 5), "ref_log_probs": -losses.double().sum(1)}
    terms = loss.terms(batch, losses)
    assert_near(terms["preference_loss"] / loss.counts(batch)["preference_loss"], 0.69315)
    assert terms["reward_chosen"] == terms["reward_rejected"] == 0


def test_extreme_log_probs_stay_finite():
    chosen = leaf(torch.tensor([0.0, -1e4], dtype=torch.bfloat16))
    losses = preference_losses(chosen, chosen.flip(0), kind="orpo") + preference_losses(
        chosen, chosen.flip(0), kind="cpo"
    )
    losses.sum().backward()
    assert losses.dtype == torch.float32
    assert losses.isfinite().all()
    assert chosen.grad.isfinite().all()


@pytest.mark.parametrize(
    ("references", "options", "message"),
    [
        (2, {"kind": "kto"}, "kind must be one of"),
        (0, {}, "takes both"),
        (2, {"kind": "simpo"}, "takes neither"),
        (2, {"kind": "hinge", "label_smoothing": 0.1}, "has no label_smoothing"),
        (2, {"gamma": 1}, "has no gamma"),
        (2, {"kind": "robust", "label_smoothing": 0.5}, "label_smoothing must be"),
    ],
)
def test_no_option_is_ignored(references, options, message):
    with pytest.raises(ValueError, match=message):
        preference_losses(*torch.zeros(2 + references, 3), **options)


def test_half_a_pair_is_refused():
    with pytest.raises(ValueError, match="whole pairs, got 3"):
        PreferenceLoss().counts({"loss_mask": torch.ones(3, 2)})


def test_histogram_bins_are_matched_by_value(tmp_path):
    counts = {"-0.2--0.1": 1, "-0.1-0": 2, "0.30000000000000004-0.4": 3, "0.70-0.8": 4, "note": "made up"}
    (tmp_path / "scores.json").write_text(json.dumps({"Bin_Width": 0.1, "total_num": 10, **counts}), "utf-8-sig")
    histogram = ScoreHistogram.from_json(tmp_path / "scores.json")
    scores, shares = (
        [-0.3, -0.2, -0.1, 0, 0.3, 0.399, 0.4, 0.7, 0.8, math.nan, -math.inf],
        [0, 0.1, 0.2, 0, 0.3, 0.3, 0, 0.4, 0, 0, 0],
    )
    assert [histogram(score) for score in scores] == shares
    assert histogram(torch.tensor(scores)).tolist() == pytest.approx(shares)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"total_num": None}, "total_num"),
        ({"0-2": 1}, "wide"),
        ({"0.5-1.5": 1}, "overlap$"),
        ({"0.0-1.0": 1}, "same interval"),
        ({"Total_Num": 6}, "'total_num' twice"),
        ({"1,0-2,0": 1}, "not a bin"),
        ({"1-2": 9}, "more than"),
    ],
)
def test_a_bad_histogram_is_named(change, message):
    with pytest.raises(ValueError, match=message):
        ScoreHistogram({"bin_width": 1, "total_num": 5, "0-1": 2, **change})


def test_a_file_may_not_count_a_bin_twice(tmp_path):
    (tmp_path / "scores.json").write_text('{"bin_width": 1, "total_num": 5, "0-1": 2, "0-1": 2}')
    with pytest.raises(ValueError, match=r"scores\.json: the histogram has '0-1' twice"):
        ScoreHistogram.from_json(tmp_path / "scores.json")


def test_a_pair_with_an_empty_answer_counts_nowhere():
    logits = leaf(torch.cat([torch.zeros(3, 2, 5), torch.full((1, 2, 5), math.nan)]))
    batch = {"labels": torch.zeros(4, 2).long(), "loss_mask": torch.tensor([[1, 1], [1, 0], [0, 0], [1, 1]])}
    loss = PreferenceLoss("cpo")
    terms = loss.terms(batch, Head(Logits(logits)))
    (terms["preference_loss"] + terms["chosen_nll"]).backward()
    assert loss.counts(batch)["preference_loss"] == 1
    assert not logits.grad[2:].any()
