"""A source's pooling, prompts and length are trained with and exported, with sentence-transformers as the judge."""

import json
import shutil

import pytest
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.losses import CachedMultipleNegativesRankingLoss
from sentence_transformers.sentence_transformer.modules import Dense, Normalize, Pooling, Transformer

from nemo_distloss.cli.main import main
from nemo_distloss.distributed.groups import Groups
from nemo_distloss.losses import RankingLoss
from nemo_distloss.models.hub.embedder import Embedder, read_embedder
from nemo_distloss.recipes import recipes
from nemo_distloss.runs.config.compose import load
from nemo_distloss.runs.config.source import hub_source
from tests.dense import assert_near
from tests.recipes.harness import assert_same_run, evaluate, lines, train
from tests.recipes.test_hub import tiny

ROWS = [{"anchor": f"Query {n}", "positive": "yes!" * (n + 1), "negative": f"not {n}"} for n in range(4)]
QUERIES, POSITIVES, NEGATIVES = ([row[key] for row in ROWS] for key in ROWS[0])
PROMPTS = {"query": "find: ", "document": "${é} ", "topic": "about: "}


def source(folder, *later, pooling="cls", include_prompt=True, **options):
    tiny(folder / "bert", "bert")
    modules = [Transformer(str(folder / "bert"), max_seq_length=40), Pooling(32, pooling, include_prompt), *later]
    SentenceTransformer(modules=modules, device="cpu", **options).save(str(folder / "source"), create_model_card=False)
    return folder / "source"


def frozen(ranks, folder, source, overrides=""):
    """The first step's loss at a learning rate of 0, and the export."""
    folder.mkdir(exist_ok=True)
    (folder / "data.json").write_text(json.dumps(ROWS))
    data = f"data.path={folder}/data.json data.validation_fraction=0 data.global_batch_size=4 loss.pool=step"
    steps = "trainer.lr=0 trainer.max_steps=1"
    rows = train(ranks, folder / "run", f"recipe=embedding model.source={source} {data} {steps} {overrides}")
    assert main(["export", str(folder / "run"), str(folder / "out")]) == 0
    return rows[0]["loss"], SentenceTransformer(str(folder / "out"), device="cpu")


def loss_of(model):
    options = {"convert_to_tensor": True, "normalize_embeddings": True}
    queries = model.encode_query(QUERIES, **options)
    positives, negatives = (model.encode_document(texts, **options) for texts in (POSITIVES, NEGATIVES))
    scores = 20 * torch.cat([queries @ positives.T, (queries * negatives).sum(1, keepdim=True)], 1)
    return torch.nn.functional.cross_entropy(scores, torch.arange(4))


@pytest.mark.parametrize(
    ("later", "options", "layout"),
    [
        ([Normalize()], {"pooling": "cls", "default_prompt_name": "topic"}, ""),
        ([], {"pooling": "mean", "include_prompt": False, "similarity_fn_name": "dot"}, "parallel.cp=2"),
    ],
    ids=["cls", "mean without the prompt"],
)
def test_the_export_embeds_as_the_source_does(megatron_ranks, tmp_path, later, options, layout):
    folder = source(tmp_path, *later, prompts=PROMPTS, **options)
    loss, exported = frozen(megatron_ranks, tmp_path, folder, layout)
    original, texts = SentenceTransformer(str(folder), device="cpu"), [*QUERIES, "longer than any limit " * 9]
    assert_near(loss, loss_of(original))
    for method in ("encode", "encode_query", "encode_document"):
        assert_near(getattr(exported, method)(texts), getattr(original, method)(texts), 0)
    for name in ("prompts", "max_seq_length", "similarity_fn_name"):
        assert getattr(exported, name) == getattr(original, name)


def test_keys_replace_it_and_go_on_into_eval_and_later_runs(megatron_ranks, tmp_path):
    folder = source(tmp_path, pooling="max", prompts=PROMPTS)
    (folder / "sentence_bert_config.json").write_text('{"do_lower_case": true}')
    keys = "model.pooling=LAST model.query_prompt=Q: model.document_prompt= model.max_seq_length=20"
    loss, exported = frozen(megatron_ranks, tmp_path, folder, keys)
    assert (exported[1].pooling_mode, exported.max_seq_length, exported[0].do_lower_case) == ("lasttoken", 20, True)
    assert exported.prompts == PROMPTS | {"query": "Q:", "document": ""}
    assert_near(loss, loss_of(exported))
    assert_near(evaluate(megatron_ranks, tmp_path / "run", f"data.path={tmp_path}/data.json")["val_loss"], loss)
    later_loss, later = frozen(megatron_ranks, tmp_path / "later", tmp_path / "run")
    assert_near(later_loss, loss)
    assert_near(later.encode_query(QUERIES), exported.encode_query(QUERIES), 0)


def test_a_run_of_the_release_keeps_its_mean(megatron_ranks, tmp_path):
    """The release read nothing of the folder but its BERT, and recorded no embedder. It is resumed twice."""
    folder = source(tmp_path, Dense(32, 8), prompts=PROMPTS)
    shutil.move(folder / "modules.json", tmp_path)
    overrides = f"recipe=embedding model.source={folder} data.max_validation_samples=2"
    expected = train(megatron_ranks, tmp_path / "straight", f"{overrides} loss.pool=micro_batch")
    train(megatron_ranks, tmp_path / "run", f"{overrides} loss.pool=micro_batch trainer.max_steps=1")
    record = json.loads((tmp_path / "run/run.json").read_text())
    del record["model"]["embedder"], record["loss"]["pool"]
    (tmp_path / "run/run.json").write_text(json.dumps(record))
    shutil.move(tmp_path / "modules.json", folder)
    train(megatron_ranks, tmp_path / "run", f"{overrides} loss.pool=step", refused="loss.pool was 'micro_batch'")
    for steps in (2, 3):
        rows = train(megatron_ranks, tmp_path / "run", f"{overrides} trainer.max_steps={steps}")
    assert_same_run(rows, expected)
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "out")]) == 0
    assert read_embedder(str(tmp_path / "out")) == Embedder()


def test_the_same_as_sentence_transformers_cached_loss(tmp_path):
    """It also ranks against the other examples' hard negatives, so the two coincide where there are none."""
    model = SentenceTransformer(str(source(tmp_path, Normalize(), pooling="mean")), device="cpu").eval()
    weights = [weight for name, weight in model.named_parameters() if "pooler" not in name]
    theirs = CachedMultipleNegativesRankingLoss(model, mini_batch_size=2)
    expected = theirs([model.preprocess(QUERIES), model.preprocess(POSITIVES)], None)
    expected.backward()

    loss, pairs = RankingLoss(0, pool="step"), list(zip(QUERIES, POSITIVES, strict=True))
    texts = [[text for pair in part for text in pair] for part in (pairs[:1], pairs[1:])]
    seen = [loss.look_ahead({}, model.encode(part, convert_to_tensor=True)) for part in texts]
    batches = zip(loss.add_to_batches(seen, Groups.find()), map(model.preprocess, texts), strict=True)
    ours = sum(loss.terms(batch, model(inputs)["sentence_embedding"])["ranking_loss"] for batch, inputs in batches) / 4
    assert_near(ours, expected)
    grads = torch.autograd.grad(ours, weights), [weight.grad for weight in weights]
    assert_near(*(torch.cat([grad.flatten() for grad in each]) for each in grads), 1e-4)


def test_with_dropout_two_passes_give_the_gradient_of_one(megatron_ranks, tmp_path):
    overrides = "recipe=embedding model.dropout=0.5 data.micro_batch_size=8"
    one, two = (
        train(megatron_ranks, tmp_path / pool, f"{overrides} loss.pool={pool}") for pool in ("micro_batch", "step")
    )
    assert_same_run(two, one, 1e-5)
    assert lines(tmp_path / "step/validation.jsonl")[0] == pytest.approx(
        lines(tmp_path / "micro_batch/validation.jsonl")[0]
    )


def test_a_querys_other_positive_is_not_its_negative(megatron_ranks, tmp_path):
    """Whether another record gives it, or its own lists it."""
    records = [("oak", ["a tree"]), ("oak", ["hard wood"]), ("teak", ["hard wood", "boats", "a tree"])]
    for name in ("oak", "same"):
        (tmp_path / f"{name}.json").write_text(json.dumps([{"query": query, "pos": pos} for query, pos in records]))
    data = f"data.path={tmp_path}/oak.json data.validation_path={tmp_path}/same.json loss.pool=step"
    data += " data.global_batch_size=3 data.micro_batch_size=1"
    rows = train(megatron_ranks, tmp_path / "run", f"recipe=embedding {data} trainer.max_steps=1")
    assert rows[0]["loss"] == 0
    assert json.loads((tmp_path / "run/recall.json").read_text())["before"]["recall@1"] == 1


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return source(tmp_path_factory.mktemp("saved"), Dense(32, 8))


PLAIN = [
    {"path": path, "type": f"sentence_transformers.models.{kind}"}
    for path, kind in [("", "Transformer"), ("1_Pooling", "Pooling")]
]


def with_files(saved, tmp_path, files, keys=""):
    folder = shutil.copytree(saved, tmp_path / "source")
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    config = load(recipes(), ["recipe=embedding", f"model.source={folder}", f"out_dir={tmp_path}/run", *keys.split()])
    return Embedder.of(hub_source(config).settings["embedder"])


@pytest.mark.parametrize(
    ("files", "keys", "problem"),
    [
        ({}, "", "has the modules Transformer, Pooling, Dense"),
        ({"modules.json": [PLAIN[0], {"path": "", "type": "own.Pooling"}]}, "", "modules Transformer, own.Pooling"),
        ({"modules.json": {}}, "", "modules.json is not a JSON list"),
        ({"modules.json": [1]}, "", "each module needs a type and a path"),
        ({"modules.json": PLAIN, "1_Pooling/config.json": {"pooling_mode": ["cls", "max"]}}, "", r"pools by cls\+max"),
        ({"modules.json": PLAIN, "sentence_bert_config.json": {"model_args": {"a": 1}}}, "", "has model_args="),
        ({"modules.json": PLAIN, "config_sentence_transformers.json": {"prompts": ["a"]}}, "", "must be texts"),
        ({"modules.json": PLAIN}, "model.max_seq_length=65", "the model has 64 positions"),
    ],
)
def test_what_is_not_implemented_is_named(saved, tmp_path, files, keys, problem):
    with pytest.raises(ValueError, match=problem):
        with_files(saved, tmp_path, files, keys)


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"prompts": {"query": "q ", "document": "", "passage": "p "}}, ["q ", "p "]),
        ({"prompts": {"query": "q "}, "default_prompt_name": "query"}, ["q ", ""]),
        ({"prompts": {"all": "a ", "query": None}, "default_prompt_name": "all"}, ["a ", "a "]),
    ],
)
def test_older_spellings(saved, tmp_path, config, expected):
    flags = {"word_embedding_dimension": 32, "pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}
    files = {"modules.json": PLAIN, "1_Pooling/config.json": flags, "config_sentence_transformers.json": config}
    embedder = with_files(saved, tmp_path, files)
    assert [embedder.pooling, embedder.prompt("query"), embedder.prompt("document")] == ["cls", *expected]
    assert embedder.with_prompt("document", expected[1]).model_config["prompts"]["document"] == expected[1]
    without = embedder.with_prompt("query", "")
    assert [without.prompt("query"), without.prompt("document")] == ["", expected[1]]


@pytest.mark.parametrize("text", ["query: ", "${x}, [a] ", "???", "1.10", "{a: b}", "", "It's\n"])
def test_a_prompt_stays_text(tmp_path, text):
    (tmp_path / "run.yaml").write_text(f"recipe: embedding\nmodel:\n  query_prompt: {json.dumps(text)}\n")
    assert load(recipes(), file=tmp_path / "run.yaml").model.query_prompt == text
    assert load(recipes(), ["recipe=embedding", f"model.query_prompt={text}"]).model.query_prompt == text
    for quoted in ("model.query_prompt='find: '", "model={query_prompt:'find: '}"):
        assert load(recipes(), ["recipe=embedding", quoted]).model.query_prompt == "find: "
