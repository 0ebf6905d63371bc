"""A source loses nothing on its way in, and an export has what training taught and no more."""

import json
import re
from pathlib import Path
from unittest import mock

import peft
import pytest
import safetensors.torch
import torch
import transformers

from nemo_distloss.cli.main import main
from nemo_distloss.cli.train import train_rank
from nemo_distloss.data.samples import base as samples
from nemo_distloss.data.samples import preference
from nemo_distloss.models.hub.load import Weights
from nemo_distloss.runs.store.reference_file import read_reference
from tests.data.templates import MISTRAL, QWEN_2_5
from tests.dense import assert_near
from tests.recipes.harness import QUICK, _on_rank, evaluate, lines, train
from tests.recipes.test_finetuning import LORA, exported, plain_loss, settings_in, source_in, words
from tests.recipes.test_hub import FROZEN, pairs_file, tiny

IDS = torch.randint(270, (2, 20), generator=torch.Generator().manual_seed(0))


def change_json(path, **values):
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


@pytest.mark.parametrize(
    ("family", "form"), [("llama", {}), ("gpt2", {"safe_serialization": False, "max_shard_size": "9KB"})]
)
def test_a_head_of_its_own_is_used_although_the_config_ties_it(megatron_ranks, tmp_path, family, form):
    source = source_in(tmp_path, family, tie_word_embeddings=False)
    (tmp_path / "source/model.safetensors").unlink()
    source.save_pretrained(tmp_path / "source", **form)
    change_json(tmp_path / "source/config.json", tie_word_embeddings=True)
    (row,) = train(megatron_ranks, tmp_path / "run", words(tmp_path, f"{FROZEN} {LORA} trainer.lr=0"))
    assert row["loss"] == pytest.approx(plain_loss(source, tmp_path).item(), 1e-5)
    assert_near(exported(tmp_path)(IDS).logits, source(IDS).logits)
    assert main(["export", "--adapter", str(tmp_path / "run"), "adapter"]) == 0
    assert_near(peft.AutoPeftModelForCausalLM.from_pretrained("adapter")(IDS).logits, source(IDS).logits)


def test_a_head_that_repeats_the_embedding_stays_tied(megatron_ranks, tmp_path):
    source = source_in(tmp_path, "llama", tie_word_embeddings=True)
    state = {key: value.clone() for key, value in source.state_dict().items()}
    safetensors.torch.save_file(state, tmp_path / "source/model.safetensors", {"format": "pt"})
    train(megatron_ranks, tmp_path / "run", words(tmp_path, FROZEN))
    assert exported(tmp_path).config.tie_word_embeddings


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe"])
def test_experts_that_transformers_5_has_stacked_load(tmp_path, family):
    state = tiny(tmp_path / "plain", family).state_dict()
    tiny(tmp_path / "stacked", family)
    stacked = {key.replace("block_sparse_moe", "mlp"): value for key, value in state.items() if ".experts." not in key}

    def of_experts(layer, name):
        return torch.stack([value for key, value in state.items() if re.search(rf"s\.{layer}\..*\d\.({name})\.", key)])

    for layer in range(2):
        gate, up, down = (of_experts(layer, name) for name in ("w1|gate_proj", "w3|up_proj", "w2|down_proj"))
        stacked[f"model.layers.{layer}.mlp.experts.gate_up_proj"] = torch.cat([gate, up], dim=1)
        stacked[f"model.layers.{layer}.mlp.experts.down_proj"] = down
    safetensors.torch.save_file(stacked, tmp_path / "stacked/model.safetensors", {"format": "pt"})
    plain, loaded = (Weights(str(tmp_path / name)) for name in ("plain", "stacked"))
    assert all(torch.equal(loaded.get(*place), plain.get(*place)) for place in plain._links)


def test_a_given_template_is_trained_with_and_exported_and_its_end_token_stops(megatron_ranks, tmp_path):
    """The tokenizer's EOS, token 2, ends each turn. The source's generation config names another."""
    source_in(tmp_path, "llama", eos_token_id=9)
    Path("own.jinja").write_text(MISTRAL)
    overrides = words(tmp_path, f"{FROZEN} data.chat_template=own.jinja data.validation_fraction=0.3")
    train(megatron_ranks, tmp_path / "run", overrides)
    assert exported(tmp_path).generation_config.eos_token_id == [9, 2]
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "run-out").chat_template == MISTRAL

    Path("own.jinja").write_text(QWEN_2_5)
    validated = lines(tmp_path / "run/validation.jsonl")[-1]["val_loss"]
    assert evaluate(megatron_ranks, tmp_path / "run")["val_loss"] == pytest.approx(validated, 1e-5)
    train(megatron_ranks, tmp_path / "run", overrides, refused="the tokenised data differ")
    train(megatron_ranks, tmp_path / "next", f"recipe=dpo model.source={tmp_path}/run {FROZEN}")
    assert exported(tmp_path, "next").generation_config.eos_token_id == [9, 2]
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "next-out").chat_template == MISTRAL


@pytest.mark.parametrize("noise", [0, 1e-4])
def test_lora_refuses_an_end_token_whose_frozen_row_has_twins(megatron_ranks, tmp_path, noise):
    source = source_in(tmp_path, "llama")
    head = source.lm_head.weight.data
    head[200:207] = head[3] + noise * torch.randn(7, 32)
    source.save_pretrained(tmp_path / "source")
    refusal = r"cannot teach the token <\|end\|> \(id 3\).* equals 7 others"
    train(megatron_ranks, tmp_path / "run", words(tmp_path, f"{LORA} parallel.pp=2"), refused=refusal)
    assert len(train(megatron_ranks, tmp_path / "run", words(tmp_path, FROZEN))) == 1


@pytest.mark.parametrize(
    ("family", "more"),
    [("qwen2", "parallel.tp=2"), ("gpt2", ""), ("qwen3_moe", ""), ("llama", "model.lora.targets=linear_fc1")],
)
def test_peft_gives_an_adapter_the_logits_of_the_merged_model(megatron_ranks, tmp_path, family, more):
    source = source_in(tmp_path, family)
    train(megatron_ranks, tmp_path / "run", words(tmp_path, f"{LORA} {more}"))
    assert main(["export", "--adapter", str(tmp_path / "run"), "adapter"]) == 0
    assert settings_in(Path("adapter"), "adapter_config.json")["base_model_name_or_path"] == str(tmp_path / "source")
    assert not Path("adapter/base").exists()
    merged = exported(tmp_path)(IDS).logits
    assert not torch.allclose(merged, source(IDS).logits, atol=1e-2)
    assert_near(peft.PeftModel.from_pretrained(source, "adapter")(IDS).logits, merged)


def test_an_adapter_on_an_earlier_run_brings_its_base(megatron_ranks, tmp_path, capsys):
    source_in(tmp_path, "llama")
    train(megatron_ranks, tmp_path / "full", words(tmp_path, "trainer.lr=0.02"))
    assert main(["export", "--adapter", str(tmp_path / "full"), "adapter"]) == 1
    assert "--adapter is for a run with model.lora" in capsys.readouterr().err
    train(megatron_ranks, tmp_path / "run", words(tmp_path, LORA, "full"))
    assert main(["export", "--adapter", str(tmp_path / "run"), "adapter"]) == 0
    model = peft.AutoPeftModelForCausalLM.from_pretrained("adapter")
    assert_near(model(IDS).logits, exported(tmp_path)(IDS).logits)


def _train_with_other_rules(overrides):
    """As a later release might: each answer loses its last token."""

    def shortened(record, renderer, whole, usual=preference.pair_tokens):
        prompt, answers = usual(record, renderer, whole)
        return prompt, [answer[:-1] for answer in answers]

    with mock.patch.object(preference, "pair_tokens", shortened), mock.patch.object(samples, "_CACHE_VERSION", -1):
        train_rank(overrides, None)


@pytest.mark.slow
def test_when_the_rules_change_dpo_gets_the_reference_of_its_first_weights(megatron_ranks, tmp_path):
    source_in(tmp_path, "llama")
    overrides = f"{pairs_file(tmp_path)} model.source={tmp_path}/source trainer.lr=0.02 parallel.tp=2 parallel.pp=2"
    arguments = f"{QUICK} {overrides} trainer.max_steps=2 out_dir=run".split()
    megatron_ranks(4, _on_rank, _train_with_other_rules, (arguments,), None)
    before = read_reference(Path("run/reference.safetensors")).log_probs
    assert "This release tokenises by other rules" in train(megatron_ranks, "run", overrides, says=True)
    train(megatron_ranks, "new", f"{overrides} trainer.max_steps=1")
    again, new = (read_reference(Path(run, "reference.safetensors")).log_probs for run in ("run", "new"))
    assert_near(again, new)
    assert (again < before).all()
    assert lines("run/metrics.jsonl")[2]["loss"] < 0.6  # so it went on from its trained weights
