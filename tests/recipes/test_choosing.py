"""docs/choosing.md as it is written, NeMo's own BERT recipes, and the audit of a stock recipe."""

import json
import math
import re
import shlex

import fiddle
import nemo_run as run
import pytest
from nemo.collections import llm
from nemo.lightning import io
from nemo_run.cli.lazy import LazyEntrypoint

from examples.focal_loss import FocalLoss
from nemo_distloss import BERTLossReduction, DistLoss, HardNegativeRankingLoss, MaskedTokenLossReduction
from nemo_distloss.data.module import Tokenizer
from nemo_distloss.losses import BlendLoss, MaskedTokenLoss, PolicyLoss, RankingLoss
from nemo_distloss.nemo import DistLossAudit, LossReduction
from nemo_distloss.nemo.selection import NAMED
from tests.recipes.harness import assert_names_only_what_is_stored
from tests.recipes.test_stock import SHRUNK, callbacks_of, finish, parsed, with_printed_text
from tests.test_docs import ROOT, blocks

PAGE = ROOT / "docs/choosing.md"
SMALL = f"{SHRUNK} data.micro_batch_size=2 model.config.hidden_dropout=0 model.config.attention_dropout=0"
UNSAVED = "log.ckpt=None trainer.enable_checkpointing=False"
FP32 = "trainer.plugins=None model.config.bf16=False"


@pytest.fixture(scope="module", autouse=True)
def _new_processes(megatron_ranks):
    """NeMo cannot train its own subclasses of GPTModel in a process that has trained a GPTModel."""
    megatron_ranks.restart()


def on_the_cpu(factory):
    name, _, options = factory.rstrip(")").partition("(")
    return f"distloss_cpu(recipe={name},{options})"


def started(factory, words, folder, yaml=None, task=llm.pretrain):
    overrides = [*words, *SMALL.split(), f"log.log_dir={folder}"]
    recipe = LazyEntrypoint(task, factory=on_the_cpu(factory), yaml=yaml, overwrites=overrides).resolve()
    recipe.data.tokenizer = run.Config(Tokenizer)
    return recipe


def trained(factory, words, folder, yaml=None):
    return with_printed_text(finish, started(factory, words, folder, yaml))


def formula_of(recipe):
    reduction = fiddle.build(recipe.trainer.callbacks[-1]).loss
    return reduction and reduction.objective.loss


SECTIONS = [
    ("MaskedTokenLossReduction", "MaskedTokenLoss(label_smoothing=0.0, z_loss=0.0001", "lm_loss"),
    ("BERTLossReduction", "BertLoss(add_sop_loss=False)", "lm_loss"),
    ("BERTInBatchExclusiveHardNegativesRankingLoss", "in_batch=True, gather=True.*pool='step'", "mrr"),
    ("BERTInBatchExclusiveHardNegativesRankingLoss", "scale=30.*in_batch=False", "mrr"),
    ("MaskedTokenLossReduction", "MaskedTokenLoss", "moe/aux_loss"),
]


@pytest.mark.parametrize("number", range(5))
def test_the_three_ways_of_each_section(megatron_ranks, tmp_path, number):
    own, formula, metric = SECTIONS[number]
    text = blocks(PAGE, "yaml")[number]
    (tmp_path / text.split()[1]).write_text(text)
    python = {}
    exec(blocks(PAGE, "python")[0] + blocks(PAGE, "python")[number + 1], python)
    found = []
    for place, line in enumerate(blocks(PAGE, "sh")[number].replace("\\\n", "").splitlines()):
        _, _, task, _, factory, *words = shlex.split(line)
        yaml, words = (tmp_path / words[1], []) if words[0] == "--yaml" else (None, words)
        recipe = LazyEntrypoint(getattr(llm, task), factory=factory, yaml=yaml, overwrites=words).resolve()
        assert callbacks_of(recipe) == callbacks_of(python["recipe"])
        assert len(callbacks_of(recipe)) > 1
        assert formula_of(recipe) == formula_of(python["recipe"])
        assert recipe.model == python["recipe"].model
        logged, printed = megatron_ranks(1, trained, factory, [*words, *UNSAVED.split()], tmp_path / str(place), yaml)[
            0
        ]
        (line,) = re.findall("DistLoss replaces .*", printed)
        assert line.startswith(f"DistLoss replaces the model's {own} with ")
        assert re.search(formula.replace("(", r"\(").replace(")", r"\)"), line)
        assert "sop_loss" not in logged
        found.append(logged[metric])
    assert found[0] == found[1] > 0


FIRST_STEP = f"{UNSAVED} {FP32}"


def first_step(factory, words, folder):
    recipe = started(factory, words.split(), folder)
    recipe.trainer.max_steps = recipe.trainer.val_check_interval = 1
    return finish(recipe)


@pytest.mark.parametrize(
    ("factory", "words", "has_order"),
    [
        ("bert_110m", "", False),
        ("bert_110m", "model.config.bert_binary_head=True model.config.add_pooler=True", True),
        ("bert_340m(bert_type=huggingface)", "trainer.devices=2 trainer.strategy.tensor_model_parallel_size=2", True),
        ("e5_340m", "", False),
    ],
)
def test_nemos_own_berts_begin_with_the_loss_of_their_own_reduction(
    megatron_ranks, tmp_path, factory, words, has_order
):
    """With the vocabulary's padding masked, and full masks, the two are one formula."""
    words += f" {FIRST_STEP} model.config.mask_vocab_padding_tokens=True"
    ranks = 1 + ("devices" in words)
    stock = megatron_ranks(ranks, first_step, factory, words, tmp_path / "stock")[0]
    ours = megatron_ranks(ranks, first_step, factory, f"{words} trainer.callbacks+=distloss", tmp_path / "ours")[0]
    for name in ("reduced_train_loss", "grad_norm"):
        assert ours[name] == pytest.approx(stock[name], 1e-4)
    assert ("sop_loss" in ours) == has_order


def pretrained_embedder(folder):
    finish(started("e5_340m", ["trainer.callbacks+=distloss(loss=in_batch,matryoshka_dims=[16 64])"], folder / "first"))
    checkpoint = next(folder.glob("first/**/*-last"))
    (stored,) = (each for each in io.load_context(checkpoint).trainer.callbacks if isinstance(each, DistLoss))
    assert stored.loss.objective.loss.matryoshka_dims == [16, 64]
    assert_names_only_what_is_stored(checkpoint)
    return checkpoint


def on_nemos_own_data(folder, checkpoint):
    for name in ("training", "validation"):
        rows = (json.dumps({"query": f"{n}+{n}", "pos_doc": str(2 * n), "neg_doc": [str(n)]}) for n in range(30))
        (folder / f"{name}.jsonl").write_text("\n".join(rows) + "\n")
    words = f"trainer.callbacks+=distloss(pool=step) resume.restore_config.path={checkpoint} data.dataset_root={folder}"
    return finish(started("e5_340m", f"{words} tokenizer=data {UNSAVED}".split(), folder / "second", task=llm.finetune))


def test_an_embedder_is_stored_and_then_fine_tuned_on_nemos_own_data(megatron_ranks, tmp_path):
    (checkpoint,) = megatron_ranks(1, pretrained_embedder, tmp_path)
    (logged,) = megatron_ranks(1, on_nemos_own_data, tmp_path, checkpoint)
    assert logged["val_loss"] == pytest.approx(math.log(5), 0.2)


def callback_of(words):
    return fiddle.build(parsed(llm.pretrain, "llama3_8b", f"trainer.callbacks+={words}").trainer.callbacks[-1])


def test_the_names_are_those_of_the_presets():
    assert set(NAMED) == {path.stem for path in (ROOT / "configs/loss").glob("*.yaml")}


@pytest.mark.parametrize(
    ("words", "own", "expected"),
    [
        ("z_loss=0.1", llm.gpt.model.base.MaskedTokenLossReduction(), MaskedTokenLoss(z_loss=0.1)),
        ("average=sequence", MaskedTokenLossReduction(z_loss=0.1), MaskedTokenLoss(z_loss=0.1, average="sequence")),
        ("z_loss=0.2", LossReduction(BlendLoss(0.1, datasets=2)), BlendLoss(0.1, 0.2, datasets=2)),
        (
            "label_smoothing=0",
            llm.bert.loss.HardNegativeRankingLoss(False, True, 3, 9, 0.1),
            RankingLoss(3, 9, 0, False),
        ),
        ("loss=In_Batch,clamp_scores=true", HardNegativeRankingLoss(scale=9), RankingLoss(scale=9, clamp_scores=True)),
        ("loss=nemo_distloss.losses.PolicyLoss,kl_weight=0.5", None, PolicyLoss(kl_weight=0.5)),
        ("loss=nemo_distloss.losses:BlendLoss,datasets=2", None, BlendLoss(datasets=2)),
        ("loss=nemo_distloss.losses.BlendLoss,datasets=2", None, BlendLoss(datasets=2)),
        ("loss=nemo_distloss.MaskedTokenLossReduction,z_loss=1e-4", None, MaskedTokenLoss(z_loss=1e-4)),
    ],
)
def test_options_go_to_the_loss(words, own, expected):
    assert callback_of(f"distloss({words})").reduction_for(own).objective.loss == expected


def test_a_users_loss_and_lists_and_booleans_as_people_type_them():
    assert type(callback_of("distloss(loss=examples.focal_loss.FocalLoss)").loss) is FocalLoss
    assert callback_of("[distloss(loss=bert,add_sop_loss=false)]").loss.add_sop_loss is False
    recipe = LazyEntrypoint(
        llm.pretrain, factory="llama3_8b", overwrites=["trainer.callbacks+=distloss(datasets=[a b])"]
    )
    assert fiddle.build(recipe.resolve().trainer.callbacks[-1]).loss.objective.loss.datasets == ["a", "b"]


@pytest.mark.parametrize("form", ["{}", "[{}]"])
@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("loss=inbatch", "there is no loss=inbatch; the nearest is in_batch"),
        ("loss=in_batch,pol=step", "loss=in_batch has no option pol; the nearest is pool"),
        ("loss=bert,z_loss=0.1", "loss=bert has no option z_loss"),
        ("label_smothing=0.1", "no option label_smothing; the nearest is label_smoothing"),
        ("fused=False", "the nearest is fused_head"),
        ("loss=bert,add_sop_loss=nope", "add_sop_loss must be True or False"),
        ("loss=in_batch,pool=all", "pool must be one of"),
        ("loss=examples.focal_loss.Focal", "examples.focal_loss has no Focal; the nearest is"),
        ("loss=examples.focal_loss.FocalLoss,gamma=2", "FocalLoss has no option gamma"),
    ],
)
def test_what_is_unknown_is_refused_before_the_run_starts(form, words, message):
    with pytest.raises(Exception) as raised:  # noqa: PT011  (NeMo-Run wraps it in its own)
        callback_of(form.format(f"distloss({words})"))
    assert message in str(raised.value)


def test_what_does_not_suit_the_model_is_refused():
    with pytest.raises(ValueError, match="loss=in_batch is for an embedding model, and this is a BERT"):
        DistLoss("in_batch").reduction_for(BERTLossReduction())
    with pytest.raises(ValueError, match="loss=bert has no option pool"):
        DistLoss(pool="step").reduction_for(llm.bert.loss.BERTLossReduction())


def test_the_audit_is_added_and_stored(megatron_ranks, tmp_path):
    assert type(callback_of("distloss_audit")) is DistLossAudit
    logged, printed = megatron_ranks(1, trained, "llama3_8b", ["trainer.callbacks+=distloss_audit"], tmp_path)[0]
    assert (logged["audit/weight_ratio"], logged["audit/effective_share"]) == (1, 1)
    assert "The effective share of tokens is 100.0%" in printed
    assert DistLossAudit in map(type, io.load_context(next(tmp_path.glob("**/*-last"))).trainer.callbacks)
