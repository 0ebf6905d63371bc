"""``recipe=reward`` and ``recipe=distill``, with transformers as the judge."""

import json
import shutil

import pytest
import torch
import transformers
from torch.nn.functional import logsigmoid

from nemo_distloss import models
from nemo_distloss.cli.main import main
from nemo_distloss.data.module import Tokenizer
from nemo_distloss.recipes import recipes
from nemo_distloss.runs.config.compose import load
from nemo_distloss.runs.config.preflight import check_files
from tests.megatron.harness import start
from tests.recipes.harness import assert_names_only_what_is_stored, assert_same_run, evaluate, train
from tests.recipes.test_hub import tiny

# As in ChatML, a line end follows each end token. That token is also the tokenizer's padding, as SmolLM2's is.
TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {{ message.content + eos_token + '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)
CHATS = [
    [
        [{"role": "user", "content": f"{n}+{n}"}, {"role": "assistant", "content": text}]
        for text in (f"{2 * n}", "no" * n)
    ]
    for n in range(1, 9)
]
TEXTS = [("a" * n, " good", " bad" * (n % 3 + 1)) for n in range(1, 9)]
OPTIONS = (
    "data.seq_length=64 data.micro_batch_size=2 data.global_batch_size=8 trainer.warmup_steps=0 trainer.max_steps=2"
)


def source(folder, family="qwen3", **options):
    model = tiny(folder, family, tie_word_embeddings=True, **options)
    tokenizer = Tokenizer(chat_template=TEMPLATE).tokenizer
    tokenizer.pad_token = tokenizer.eos_token
    tokenizer.save_pretrained(folder)
    return model.double()


def data(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return f"data.path={path} data.validation_path={shutil.copy(path, path.with_stem('again' + path.stem))}"


def pairs(tmp_path):
    chats = [{"chosen": chosen, "rejected": rejected} for chosen, rejected in CHATS[:5]]
    texts = [dict(zip(("prompt", "chosen", "rejected"), each, strict=True)) for each in TEXTS[:3]]
    return data(tmp_path / "pairs.jsonl", chats + texts)


def loss_in_transformers(model, folder):
    """As a user scores a padded batch of texts."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    texts = [tokenizer.apply_chat_template(chat, tokenize=False) for pair in CHATS[:5] for chat in pair]
    texts += [prompt + answer + tokenizer.eos_token for prompt, *answers in TEXTS[:3] for answer in answers]
    chosen, rejected = model(**tokenizer(texts, padding=True, return_tensors="pt")).logits.view(-1, 2).T
    return -logsigmoid(chosen - rejected).mean().item()


def exported(run, folder, *flags):
    assert main(["export", *flags, str(run), str(folder)]) == 0
    return folder


def classifier(folder):
    return transformers.AutoModelForSequenceClassification.from_pretrained(folder)


def saved_by_the_library(run, folder):
    start(tp=2)
    models.save_pretrained(models.from_pretrained(run), folder)


def test_a_reward_run_exports_a_classifier_that_scores_alike(megatron_ranks, tmp_path):
    source(tmp_path / "source")
    given = f"recipe=reward model.source={tmp_path}/source {pairs(tmp_path)} trainer.lr=1e-3"
    first, second = train(megatron_ranks, tmp_path / "run", given, quick=OPTIONS)
    assert second["loss"] < first["loss"]
    assert_names_only_what_is_stored(next(tmp_path.glob("run/checkpoints/*-last")))
    folder = exported(tmp_path / "run", tmp_path / "model")
    validation = json.loads((tmp_path / "run/validation.jsonl").read_text())
    assert validation["val_loss"] == pytest.approx(loss_in_transformers(classifier(folder), folder), 1e-4)
    megatron_ranks(2, saved_by_the_library, tmp_path / "run", tmp_path / "again")
    assert loss_in_transformers(classifier(tmp_path / "again"), tmp_path / "again") == pytest.approx(
        validation["val_loss"], 1e-4
    )


@pytest.mark.slow
def test_a_reward_run_is_the_same_at_another_layout_and_resumes_and_is_a_source(megatron_ranks, tmp_path):
    source(tmp_path / "source")
    given = f"recipe=reward {pairs(tmp_path)} trainer.lr=1e-3 loss.margin=0.1 model.source={tmp_path}"
    expected = train(megatron_ranks, tmp_path / "one", f"{given}/source", quick=OPTIONS)
    layout = "parallel.tp=2 parallel.sequence_parallel=true parallel.cp=2 data.packed=true trainer.max_steps=1"
    train(megatron_ranks, tmp_path / "run", f"{given}/source {layout}", quick=OPTIONS)
    folder = exported(tmp_path / "run", tmp_path / "model")
    assert_same_run(train(megatron_ranks, tmp_path / "run", f"{given}/source parallel.pp=2", quick=OPTIONS), expected)
    (onward,) = train(megatron_ranks, tmp_path / "onward", f"{given}/model trainer.max_steps=1", quick=OPTIONS)
    assert onward["loss"] == pytest.approx(expected[1]["loss"], 1e-4)
    for start_from in (folder, tmp_path / "run"):
        refused = "cannot start from .* a reward model"
        train(megatron_ranks, tmp_path / "sft", f"recipe=sft model.source={start_from}", refused=refused)


@pytest.mark.slow
def test_a_reward_model_with_lora_from_an_sft_run(megatron_ranks, tmp_path):
    import peft

    source(tmp_path / "source")
    chats = data(tmp_path / "chats.jsonl", [{"messages": chosen} for chosen, _ in CHATS])
    train(megatron_ranks, tmp_path / "sft", f"recipe=sft model.source={tmp_path}/source {chats}", quick=OPTIONS)
    given = f"recipe=reward model.source={tmp_path}/sft {pairs(tmp_path)} model.lora.rank=4 trainer.lr=1e-2"
    train(megatron_ranks, tmp_path / "run", given, quick=OPTIONS)
    expected = evaluate(megatron_ranks, tmp_path / "run")["val_loss"]
    merged = exported(tmp_path / "run", tmp_path / "merged")
    adapter = exported(tmp_path / "run", tmp_path / "adapter", "--adapter")
    adapted = peft.PeftModel.from_pretrained(classifier(adapter / "base"), adapter)
    assert loss_in_transformers(classifier(merged), merged) == pytest.approx(expected, 1e-4)
    assert loss_in_transformers(adapted, adapter) == pytest.approx(expected, 1e-4)


def divergence_in_transformers(student, teacher, size):
    """Its mean over the answers' tokens, and the norm of its gradient."""
    tokenizer = Tokenizer(chat_template=TEMPLATE).tokenizer
    values = []
    for chat, _ in CHATS:
        ids = torch.tensor([tokenizer.apply_chat_template(chat)])[:, :-2]
        prompt = len(tokenizer.apply_chat_template(chat[:1], add_generation_prompt=True))
        ours, theirs = (model(ids).logits[0, prompt - 1 :, :size].log_softmax(-1) for model in (student, teacher))
        values.append((theirs.exp() * (theirs - ours)).sum(-1))
    loss = torch.cat(values).mean()
    return loss.item(), torch.cat([grad.flatten() for grad in torch.autograd.grad(loss, student.parameters())]).norm()


@pytest.mark.parametrize(
    ("layout", "rows"), [("parallel.tp=2", 600), ("parallel.pp=2 parallel.cp=2 data.packed=true", 264)]
)
def test_distillation_from_a_tied_teacher_with_other_padding(megatron_ranks, tmp_path, layout, rows):
    student = source(tmp_path / "student", "llama")
    teacher = source(tmp_path / "teacher", hidden_size=48, vocab_size=rows)
    chats = data(tmp_path / "chats.jsonl", [{"messages": chosen} for chosen, _ in CHATS])
    given = f"recipe=distill model.source={tmp_path}/student model.teacher={tmp_path}/teacher {chats} {layout}"
    first, second = train(megatron_ranks, tmp_path / "run", f"{given} trainer.lr=1e-3", quick=OPTIONS)
    loss, norm = divergence_in_transformers(student, teacher, min(rows, 270))
    assert [first["loss"], first["grad_norm"]] == pytest.approx([loss, norm.item()], 1e-4)
    assert second["loss"] < first["loss"]


@pytest.mark.slow
def test_a_student_from_scratch_is_evaluated_and_resumes_only_with_its_teacher(megatron_ranks, tmp_path):
    teacher = source(tmp_path / "teacher")
    chats = data(tmp_path / "chats.jsonl", [{"messages": chosen} for chosen, _ in CHATS])
    given = f"recipe=distill model.teacher={tmp_path}/teacher {chats}"
    train(megatron_ranks, tmp_path / "run", given, quick=OPTIONS)
    assert_names_only_what_is_stored(next(tmp_path.glob("run/checkpoints/*-last")))
    student = transformers.AutoModelForCausalLM.from_pretrained(exported(tmp_path / "run", tmp_path / "model")).double()
    expected, _ = divergence_in_transformers(student, teacher, student.config.vocab_size)
    assert evaluate(megatron_ranks, tmp_path / "run")["val_loss"] == pytest.approx(expected, 1e-4)
    assert len(train(megatron_ranks, tmp_path / "run", f"{given} trainer.max_steps=3", quick=OPTIONS)) == 3
    from_a_run = f"recipe=distill model.source={tmp_path}/run model.teacher={tmp_path}/run {chats} trainer.max_steps=1"
    assert train(megatron_ranks, tmp_path / "itself", from_a_run, quick=OPTIONS)[0]["loss"] == pytest.approx(
        0, abs=1e-6
    )
    source(tmp_path / "teacher")
    refused = "is no longer the model that the run began with"
    train(megatron_ranks, tmp_path / "run", f"{given} trainer.max_steps=4", refused=refused, quick=OPTIONS)
    refused = "has another tokenizer: the student's token 0"
    train(megatron_ranks, tmp_path / "other", f"{given} data.tokenizer=words", refused=refused, quick=OPTIONS)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("recipe=distill", "recipe=distill needs model.teacher"),
        ("recipe=sft model.teacher=llama", "model.teacher is for recipe=distill"),
        ("recipe=distill model.teacher=bert", "model.teacher=bert predicts no next token"),
        ("recipe=distill model.teacher=llama parallel.pp=4", "for model.teacher=llama, this layout is impossible"),
        ("recipe=distill model.teacher=llama loss.teacher_weight=w.pt", "loss.teacher_weight"),
        ("recipe=reward loss.margin=-1", "margin must be finite and at least 0"),
    ],
)
def test_refused_before_any_rank_starts(overrides, message):
    for family in ("llama", "bert"):
        tiny(family, family)
    with pytest.raises(ValueError, match=message):
        check_files(load(recipes(), overrides.split()))
