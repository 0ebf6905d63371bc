"""Models in from transformers and out again, with transformers and sentence-transformers as the judges."""

import json
import math
import random
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from sentence_transformers import SentenceTransformer

from nemo_distloss.cli.main import main
from nemo_distloss.data.module import Tokenizer
from nemo_distloss.models.checkpoint.weights import read_checkpoint
from nemo_distloss.models.hub.load import Weights
from nemo_distloss.recipes import recipes
from nemo_distloss.recipes.factories import build
from nemo_distloss.runs.config.compose import load
from tests import dense_models
from tests.dense import assert_near
from tests.recipes.harness import assert_same_run, train

SHAPE = {
    "vocab_size": 270,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 64,
}
SCALING = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 16,
}
GROUPED = {"intermediate_size": 48, "num_key_value_heads": 2}
FAMILIES = {
    "gpt2": {},
    "llama": {"intermediate_size": 48, "num_key_value_heads": 2, "rope_scaling": SCALING},
    **dict.fromkeys(("qwen2", "mistral"), GROUPED),
    "qwen3": GROUPED | {"head_dim": 12},
    "mixtral": GROUPED | {"num_local_experts": 4},
    "qwen3_moe": GROUPED | {"head_dim": 12, "num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 20},
    "granite": {"intermediate_size": 48, "attention_multiplier": 0.7},
    "bert": {"intermediate_size": 48},
}
PAIRS = [{"prompt": f"{n} + {n} =", "chosen": f" {2 * n}", "rejected": " no idea" + "!" * n} for n in range(12)]
FROZEN = "trainer.lr=0 trainer.max_steps=1"


def tiny(folder, family, **options):
    config = transformers.AutoConfig.for_model(family, **SHAPE | FAMILIES[family] | options)
    model = (
        (transformers.AutoModel if family == "bert" else transformers.AutoModelForCausalLM).from_config(config).eval()
    )
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)  # norms too, so that a skipped one shows
    model.save_pretrained(folder)
    Tokenizer(encoder=family == "bert").tokenizer.save_pretrained(folder)
    return model


def pairs_file(tmp_path):
    (tmp_path / "pairs.json").write_text(json.dumps(PAIRS))
    return f"recipe=dpo data.path={tmp_path}/pairs.json"


def assert_reference_is_transformers(run, folder):
    model, tokenizer = (
        transformers.AutoModelForCausalLM.from_pretrained(folder),
        transformers.AutoTokenizer.from_pretrained(folder),
    )

    def log_prob(prompt, answer):
        prompt, answer = tokenizer.encode(prompt), [*tokenizer.encode(answer), tokenizer.eos_token_id]
        log_p = model(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
        return log_p[range(len(answer)), answer].sum().item()

    expected = torch.tensor([[log_prob(pair["prompt"], pair[key]) for key in ("chosen", "rejected")] for pair in PAIRS])
    ours = safetensors.torch.load_file(run / "reference.safetensors")["log_probs"]
    assert (ours / expected - 1).abs().max() < 1e-4


@pytest.mark.parametrize(("family", "layout"), [("gpt2", "parallel.pp=2"), ("llama", "parallel.tp=2")])
def test_in_and_out_again(megatron_ranks, tmp_path, family, layout):
    source, ids = tiny(tmp_path / "source", family), torch.randint(270, (2, 20))
    train(megatron_ranks, tmp_path / "run", f"{pairs_file(tmp_path)} model.source={tmp_path}/source {layout} {FROZEN}")
    assert_reference_is_transformers(tmp_path / "run", tmp_path / "source")
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "out")]) == 0
    assert_near(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")(ids).logits, source(ids).logits)


def test_dpo_starts_from_a_nemo_checkpoint(megatron_ranks, tmp_path):
    train(megatron_ranks, tmp_path / "gpt", "parallel.tp=2 parallel.pp=2 trainer.lr=0.02")
    with pytest.raises(ValueError, match=r"words has \d+ tokens, and .* has embeddings for 512"):
        build(load(recipes(), ["recipe=dpo", f"model.source={tmp_path}/gpt", "data.tokenizer=words"]))
    rows = train(megatron_ranks, tmp_path / "dpo", f"{pairs_file(tmp_path)} model.source={tmp_path}/gpt")
    assert rows[0]["loss"] == pytest.approx(math.log(2), 1e-6)
    assert main(["export", str(tmp_path / "gpt"), str(tmp_path / "out")]) == 0
    assert_reference_is_transformers(tmp_path / "dpo", tmp_path / "out")


def test_a_model_with_experts_exports_as_mixtral(megatron_ranks, tmp_path):
    experts = "recipe=moe model=moe_dropless model.init_std=0.2"
    train(megatron_ranks, tmp_path / "moe", f"{experts} parallel.dp=2 parallel.ep=2")
    dpo = f"{pairs_file(tmp_path)} model.source={tmp_path}/moe {FROZEN}"
    packed = "data.packed=true parallel.cp=2 parallel.pp=2 model.recompute=true"  # whose padding differs
    assert_same_run(
        train(megatron_ranks, tmp_path / "packed", f"{dpo} {packed}"),
        train(megatron_ranks, tmp_path / "dpo", dpo),
        1e-5,
    )
    assert main(["export", str(tmp_path / "moe"), str(tmp_path / "out")]) == 0
    assert_reference_is_transformers(tmp_path / "dpo", tmp_path / "out")


def test_export_says_what_mixtral_lacks(tmp_path, capsys):
    run = shutil.copytree(Path(__file__).parents[1] / "fixtures/moe", tmp_path / "run")
    Tokenizer().tokenizer.save_pretrained(run / "tokenizer")
    assert main(["export", str(run), str(tmp_path / "out")]) == 0
    assert "no expert capacity" in capsys.readouterr().out
    (run / "run.json").write_text((run / "run.json").read_text().replace('"softmax"', '"sigmoid"'))
    assert main(["export", str(run), str(tmp_path / "other")]) == 1
    assert "has no moe_router_score_function=sigmoid" in capsys.readouterr().err


def test_export_names_the_key_that_took_a_berts_second_head(tmp_path, capsys):
    run = shutil.copytree(Path(__file__).parents[1] / "fixtures/bert", tmp_path / "run")
    Tokenizer(encoder=True).tokenizer.save_pretrained(run / "tokenizer")
    record = (run / "run.json").read_text()
    (run / "run.json").write_text(record.replace('"bert_binary_head": true', '"bert_binary_head": false'))
    assert main(["export", str(run), str(tmp_path / "out")]) == 1
    assert "BertForPreTraining, has no loss.add_sop_loss=False" in capsys.readouterr().err


def test_embeddings_are_those_of_sentence_transformers(megatron_ranks, tmp_path):
    tiny(tmp_path / "source", "bert")
    rows = [{"anchor": f"query {n}", "positive": "yes!" * (n + 1), "negative": f"not {n}"} for n in range(4)]
    (tmp_path / "data.json").write_text(json.dumps(rows))
    batch = "data.validation_fraction=0 data.micro_batch_size=4 data.global_batch_size=4 parallel.tp=2"
    metrics = train(
        megatron_ranks,
        tmp_path / "run",
        f"recipe=embedding model.source={tmp_path}/source data.path={tmp_path}/data.json {batch} {FROZEN}",
    )
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "out")]) == 0
    source, exported = (SentenceTransformer(str(tmp_path / name), device="cpu") for name in ("source", "out"))
    texts = [row[key] for key in rows[0] for row in rows]
    expected = source.encode(texts, convert_to_tensor=True, normalize_embeddings=True)
    assert_near(exported.encode(texts, convert_to_tensor=True), expected)
    assert exported.max_seq_length == source.max_seq_length == 64  # and not the 32 of training
    queries, positives, negatives = expected.split(4)
    scores = 20 * torch.cat([queries @ positives.T, (queries * negatives).sum(1, keepdim=True)], 1)
    assert_near(metrics[0]["loss"], torch.nn.functional.cross_entropy(scores, torch.arange(4)))


def test_an_embedding_model_keeps_its_length_in_use(megatron_ranks, tmp_path):
    tiny(tmp_path / "source", "bert")
    (tmp_path / "source/sentence_bert_config.json").write_text('{"max_seq_length": 50}')
    train(megatron_ranks, tmp_path / "run", f"recipe=embedding model.source={tmp_path}/source {FROZEN}")
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "out")]) == 0
    assert SentenceTransformer(str(tmp_path / "out"), device="cpu").max_seq_length == 50


def test_recall_is_that_of_sentence_transformers(megatron_ranks, tmp_path):
    tiny(tmp_path / "source", "bert")
    draw = random.Random(0)
    words = ["".join(draw.choices("abcdefghijkl", k=6)) for _ in range(120)]
    rows = [
        {"anchor": words[n], "positive": words[n][:4] + words[n + 40], "negative": words[80 + n % 9]} for n in range(40)
    ]
    (tmp_path / "data.json").write_text(json.dumps(rows))
    data = f"data.path={tmp_path}/data.json data.validation_fraction=0.6 data.max_validation_samples=23"
    train(
        megatron_ranks,
        tmp_path / "run",
        f"recipe=embedding model.source={tmp_path}/source {data} parallel.dp=2 trainer.lr=0.02",
    )
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "out")]) == 0
    held_out = [rows[index] for index in np.random.default_rng(0).permutation(40)[-23:]]
    documents = sorted({row[key] for row in held_out for key in ("positive", "negative")})
    found = json.loads((tmp_path / "run/recall.json").read_text())
    for when, folder in {"before": "source", "after": "out"}.items():
        encode = partial(SentenceTransformer(str(tmp_path / folder), device="cpu").encode, normalize_embeddings=True)
        best_first = np.argsort(-encode([row["anchor"] for row in held_out]) @ encode(documents).T)
        hits = best_first == np.array([[documents.index(row["positive"])] for row in held_out])
        expected = {f"recall@{k}": hits[:, :k].any(1).mean() for k in (1, 10)}
        assert found[when] == pytest.approx(expected | {"queries": 23, "documents": len(documents)})
    assert 0 < found["before"]["recall@1"] < found["before"]["recall@10"] < 1
    assert found["after"] != found["before"]


def test_a_pretrained_bert_exports_with_its_heads(megatron_ranks, tmp_path):
    """The dense BERT is the one that ours is shown to equal."""
    train(megatron_ranks, tmp_path / "run", "recipe=bert model.init_std=0.2 trainer.lr=0.05 parallel.tp=2")
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "out")]) == 0
    ids, types = torch.randint(261, (2, 20)), torch.randint(2, (2, 20))
    real = torch.arange(20) < torch.tensor([[20], [13]])
    model, report = transformers.BertForPreTraining.from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not any(report.values())
    exported = model(ids, real, types)
    weights = read_checkpoint(tmp_path / "run/checkpoints/step=2-last/weights")
    _, logits, orders = dense_models.bert({key: value.double() for key, value in weights.items()}, ids, real, types)
    assert_near(exported.prediction_logits, logits[..., :261])
    assert_near(exported.seq_relationship_logits, orders)
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "out")]) == 1  # the folder is no longer empty


def test_an_unmapped_weight_is_an_error(tmp_path):
    tiny(tmp_path, "llama", attention_bias=True)
    with pytest.raises(ValueError, match=r"no place in our model: .*k_proj\.bias"):
        Weights(str(tmp_path))
