"""Today's models through sft, LoRA and export, against transformers in fp64."""

import json
import math
import re

import pytest
import torch
import transformers

from nemo_distloss.cli.main import main
from nemo_distloss.models.checkpoint.weights import read_checkpoint
from nemo_distloss.recipes import recipes
from nemo_distloss.runs.config.compose import load
from tests.data.marking import save_tokenizer
from tests.data.test_rendering import turns
from tests.dense import assert_near
from tests.recipes.harness import assert_names_only_what_is_stored, assert_same_run, train
from tests.recipes.test_hub import FROZEN, tiny

TEXTS = [("a" * n + "?", "plum" + "!" * (3 * n % 7), *["b", "a plum"] * (n % 2)) for n in range(7)]
TEXTS.append(("?" * 70, "cut off"))
SLIDING = {"use_sliding_window": True, "sliding_window": 5}


def source_in(tmp_path, family, **options):
    model = tiny(tmp_path / "source", family, **options)
    save_tokenizer(tmp_path / "source")
    (tmp_path / "chat.jsonl").write_text("".join(json.dumps({"messages": turns(*texts)}) + "\n" for texts in TEXTS))
    return model


def words(tmp_path, more="", source="source"):
    """Each step takes all the conversations."""
    data = f"data.path={tmp_path}/chat.jsonl data.validation_fraction=0 data.seq_length=48"
    return f"recipe=sft model.source={tmp_path / source} {data} {more}"


def plain_loss(model, tmp_path):
    """The mean over the tokens from each answer's header to its end token."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "source")
    header, end = tokenizer.convert_tokens_to_ids(["<|assistant|>", "<|end|>"])
    losses = []
    for texts in TEXTS[:-1]:
        ids = tokenizer.apply_chat_template(turns(*texts))
        log_probs = model(torch.tensor([ids])).logits[0].log_softmax(-1)
        for start in (place + 2 for place, token in enumerate(ids) if token == header):
            losses += [-log_probs[place - 1, ids[place]] for place in range(start, ids.index(end, start) + 1)]
    return torch.stack(losses).mean()


def exported(tmp_path, run="run"):
    assert main(["export", str(tmp_path / run), str(tmp_path / f"{run}-out")]) == 0
    return transformers.AutoModelForCausalLM.from_pretrained(tmp_path / f"{run}-out")


def settings_in(folder, name="config.json"):
    return json.loads((folder / name).read_text())


@pytest.mark.parametrize(
    ("family", "options", "layout"),
    [
        ("qwen2", SLIDING | {"max_window_layers": 1, "tie_word_embeddings": True}, "parallel.tp=2 parallel.pp=2"),
        ("qwen3", {"rope_scaling": {"type": "linear", "factor": 4.0}}, "parallel.tp=2 data.packed=true"),
        ("mistral", {"sliding_window": 5}, "parallel.tp=2"),
        ("mistral", {"sliding_window": 5}, "parallel.cp=2 parallel.dp=2 data.packed=true"),
        ("mixtral", {"sliding_window": 7}, "parallel.tp=2"),
        ("qwen3_moe", {"norm_topk_prob": True}, "parallel.tp=2 parallel.ep=2 data.packed=true"),
        ("qwen3_moe", SLIDING, "parallel.dp=2 parallel.ep=2"),
        ("gpt2", {}, "data.packed=true"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_loss_gradient_and_export_are_those_of_transformers(megatron_ranks, tmp_path, family, options, layout):
    source = source_in(tmp_path, family, **options)
    (row,) = train(megatron_ranks, tmp_path / "run", words(tmp_path, f"{layout} {FROZEN} trainer.clip_grad=1e9"))
    ids = torch.randint(270, (2, 20))
    model = exported(tmp_path)
    assert type(model) is type(source)
    assert_near(model(ids).logits, source(ids).logits)
    assert settings_in(tmp_path / "run-out") == settings_in(tmp_path / "source")

    loss = plain_loss(source.double(), tmp_path)
    loss.backward()
    norm = torch.cat([each.grad.flatten() for each in source.parameters() if each.grad is not None]).norm()
    assert (row["loss"], row["grad_norm"]) == pytest.approx((loss.item(), norm.item()), 1e-5)


def test_export_gives_back_what_training_did_not_change(megatron_ranks, tmp_path):
    """Also through a second run, whose source is the first."""
    source = source_in(tmp_path, "mistral", rope_theta=250000, attention_dropout=0.1, eos_token_id=[2, 3])
    config = settings_in(tmp_path / "source") | {"rope_parameters": {"rope_type": "default", "rope_theta": 250000}}
    config |= {"a_key_of_its_own": [1], "do_sample": False, "top_p": 0.5}
    generation = {"eos_token_id": [2, 3], "temperature": 0.5, "max_new_tokens": 77}
    (tmp_path / "source/generation_config.json").write_text(json.dumps(generation))
    (tmp_path / "source/config.json").write_text(
        json.dumps({key: config[key] for key in config.keys() - {"rope_theta"}})
    )
    (row,) = train(megatron_ranks, tmp_path / "first", words(tmp_path, FROZEN))
    assert row["loss"] == pytest.approx(plain_loss(source, tmp_path).item(), 1e-5)
    train(megatron_ranks, tmp_path / "run", f"recipe=dpo model.source={tmp_path}/first {FROZEN}")
    template = (tmp_path / "source/chat_template.jinja").read_text()
    (tmp_path / "source").rename(tmp_path / "gone")
    assert exported(tmp_path).config.rope_theta == 250000
    assert settings_in(tmp_path / "run-out") == config
    assert settings_in(tmp_path / "run-out", "generation_config.json") == generation
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "run-out").chat_template == template


def test_a_base_model_is_exported_with_what_it_learnt_of_chat(megatron_ranks, tmp_path):
    source_in(tmp_path, "llama")
    train(megatron_ranks, tmp_path / "run", words(tmp_path, FROZEN))
    assert exported(tmp_path).generation_config.eos_token_id == [2, 3]  # the template's <|end|> too
    train(megatron_ranks, tmp_path / "plain", "recipe=sft model.family=qwen3 data.seq_length=128")
    assert type(exported(tmp_path, "plain")) is transformers.Qwen3ForCausalLM
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "plain-out")
    assert tokenizer.apply_chat_template(turns("a", "b"), tokenize=False) == "User: a\n\nAssistant: b<|eos|>"


@pytest.mark.parametrize(
    ("family", "change", "message"),
    [
        ("qwen3", {"rope_parameters": {"rope_type": "yarn", "factor": 4.0}}, "has rope_parameters=.*yarn"),
        ("qwen2", {"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "has rope_scaling=.*dynamic"),
        ("qwen2", {"rope_parameters": {"rope_theta": 5.0}}, "rope_theta=10000.0 and rope_parameters=.* disagree"),
        ("qwen2", {"rope_parameters": {"partial_rotary_factor": 0.5}}, "has partial_rotary_factor=0.5"),
        ("qwen3", {"attention_bias": True}, "has attention_bias=True"),
        ("llama", {"mlp_bias": True}, "has mlp_bias=True"),
        ("llama", {"hidden_act": "gelu"}, "has hidden_act='gelu'"),
        ("llama", {"quantization_config": {"quant_method": "fp8"}}, "has quantization_config="),
        ("llama", {"auto_map": {"AutoModelForCausalLM": "own.Model"}}, "code of its own, in auto_map"),
        ("llama", {"is_causal": False}, "has is_causal=False"),
        ("mistral", {"layer_types": ["full_attention", "sliding_attention"]}, "has layer_types="),
        ("mixtral", {"router_jitter_noise": 0.1}, "has router_jitter_noise=0.1"),
        ("qwen3_moe", {"mlp_only_layers": [0]}, r"has mlp_only_layers=\[0\]"),
        ("gpt2", {"add_cross_attention": True}, "has add_cross_attention=True"),
        ("llama", {"model_type": "gemma"}, "is a gemma model; the families that load are"),
        ("llama", {"num_key_value_heads": 1}, "model.num_query_groups = 1 must be a multiple of parallel.tp"),
    ],
)
def test_what_is_not_implemented_is_named_before_any_rank_starts(tmp_path, capsys, family, change, message):
    source_in(tmp_path, family)
    (tmp_path / "source/config.json").write_text(json.dumps(settings_in(tmp_path / "source") | change))
    assert main(["train", *words(tmp_path, f"parallel.tp=2 out_dir={tmp_path}/run").split()]) == 1
    assert re.search(message, capsys.readouterr().err)
    assert not (tmp_path / "run").exists()


def test_a_run_that_cannot_be_exported_says_so_at_its_start(megatron_ranks, tmp_path, capsys):
    printed = train(megatron_ranks, tmp_path / "run", "recipe=moe model=moe_top1 trainer.max_steps=1", says=True)
    reason = "MixtralForCausalLM, has no moe_router_pre_softmax=True"
    assert printed.index("This run cannot be exported") < printed.index(reason) < printed.index("step 0")
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "out")]) == 1
    assert reason in capsys.readouterr().err


@pytest.mark.parametrize(
    ("overrides", "rates"),
    [
        ("recipe=sft", (2e-5, None)),
        ("recipe=gpt", (2e-5, None)),
        ("recipe=embedding", (2e-5, None)),
        ("recipe=dpo", (1e-6, None)),
        ("recipe=sft model.lora.rank=8", (2e-4, None)),
        ("recipe=dpo model.lora.rank=8", (1e-5, None)),
        ("recipe=dpo trainer=large", (1e-6, 1e-7)),
        ("recipe=dpo trainer.lr=2e-3", (2e-3, None)),
    ],
)
def test_a_pretrained_source_gets_a_rate_for_its_recipe(tmp_path, overrides, rates):
    trainer = load(recipes(), [*overrides.split(), "model.source=any", f"out_dir={tmp_path}"]).trainer
    assert (trainer.lr, trainer.min_lr) == pytest.approx(rates)


LORA = "model.lora.rank=4 model.lora.alpha=12 trainer.lr=0.02"


@pytest.mark.parametrize(
    ("family", "layouts"),
    [
        (
            "qwen2",
            [
                "parallel.tp=2 parallel.cp=2 parallel.sequence_parallel=true data.packed=true",
                "parallel.pp=2 parallel.dp=2 model.recompute=true",
            ],
        ),
        ("gpt2", ["parallel.tp=2 parallel.pp=2"]),
        ("qwen3_moe", ["parallel.tp=2 parallel.ep=2"]),
    ],
)
@pytest.mark.slow
def test_lora_trains_alike_at_every_layout_and_export_merges_it(megatron_ranks, tmp_path, family, layouts):
    source = source_in(tmp_path, family)
    expected = train(megatron_ranks, tmp_path / "one", words(tmp_path, LORA))
    assert expected[0]["loss"] == pytest.approx(plain_loss(source, tmp_path).item(), 1e-5)
    assert expected[2]["loss"] < 0.97 * expected[0]["loss"]
    for number, layout in enumerate(layouts):
        run = f"run{number}"
        printed = train(
            megatron_ranks, tmp_path / run, words(tmp_path, f"{LORA} {layout} trainer.max_steps=2"), says=True
        )
        assert ("experts and their routers are not adapted" in printed) == (family == "qwen3_moe")
        merged = exported(tmp_path, run)
        assert plain_loss(merged, tmp_path).item() == pytest.approx(expected[2]["loss"], 1e-4)
        for (name, before), after in zip(source.named_parameters(), merged.parameters(), strict=True):
            is_adapted = before.dim() == 2 and any(
                part in name for part in ("attn", "mlp.c_", "mlp.up", "mlp.down", "gate_proj")
            )
            rank = torch.linalg.matrix_rank(torch.atleast_2d(after - before), atol=1e-5)
            assert rank == (4 if is_adapted and "experts" not in name else 0), name
        assert_same_run(train(megatron_ranks, tmp_path / run, words(tmp_path, LORA)), expected)  # resumed on one rank
    assert_names_only_what_is_stored(tmp_path / "one/checkpoints/step=2-last")


def test_loras_gradient_is_that_of_the_plain_formula(megatron_ranks, tmp_path):
    """With B at 0, its gradient is alpha / rank times the weight's own, times A's transpose. A has none."""
    source = source_in(tmp_path, "llama").double()
    lora = f"{LORA} model.lora.targets=linear_proj,linear_fc2 parallel.tp=2 {FROZEN} trainer.clip_grad=1e9"
    (row,) = train(megatron_ranks, tmp_path / "run", words(tmp_path, lora))
    stored = read_checkpoint(tmp_path / "run/checkpoints/step=0-last/weights")
    plain_loss(source, tmp_path).backward()
    gradients = [
        3
        * layer.get_submodule(theirs).weight.grad
        @ stored[f"decoder.layers.{ours}.adapter.linear_in.weight"][n].double().T
        for n, layer in enumerate(source.model.layers)
        for ours, theirs in {
            "self_attention.linear_proj": "self_attn.o_proj",
            "mlp.linear_fc2": "mlp.down_proj",
        }.items()
    ]
    assert row["grad_norm"] == pytest.approx(torch.stack(gradients).norm().item(), 1e-5)


@pytest.mark.slow
def test_runs_follow_one_another_with_and_without_lora(megatron_ranks, tmp_path):
    """Each starts from the weights, merged, with which the one before it ended."""
    source_in(tmp_path, "qwen3", num_hidden_layers=4)
    before = "source"
    for run, more in {
        "full": "parallel.tp=2",
        "lora": f"{LORA} parallel.pp=2 parallel.vp=2",
        "again": LORA,
        "last": "",
    }.items():
        rows = train(megatron_ranks, tmp_path / run, words(tmp_path, f"trainer.lr=0.02 {more}", before))
        if before != "source":
            assert rows[0]["loss"] == pytest.approx(plain_loss(exported(tmp_path, before), tmp_path).item(), 1e-4)
        before = run
    dpo = f"recipe=dpo model.source={tmp_path}/lora {LORA} trainer.precision=bf16 data.seq_length=96"
    rows = train(megatron_ranks, tmp_path / "dpo", dpo)
    assert rows[0]["loss"] == pytest.approx(math.log(2), 1e-3)
    assert rows[0]["grad_norm"] > 0
    assert exported(tmp_path, "dpo").config.model_type == "qwen3"
    train(megatron_ranks, tmp_path / "dpo", f"{dpo} model.lora.rank=2", refused="model.lora was")
