"""``from_pretrained`` on the sources that need NeMo: stored runs, a model class with its own arithmetic, an encoder."""

import shutil
from pathlib import Path

import pytest
import torch
import transformers

from nemo_distloss import models
from nemo_distloss.cli.main import main
from nemo_distloss.data.module import Tokenizer
from tests.dense import assert_near
from tests.megatron.harness import start
from tests.recipes.harness import train
from tests.recipes.test_hub import tiny

STORED = Path(__file__).parents[1] / "fixtures/gpt-from-source"
IDS = torch.arange(3, 11)[None]


def logits_and_saved(source, folder):
    start()
    model = models.from_pretrained(source)
    if folder is None:
        with pytest.raises(ValueError, match="a GemmaModel has arithmetic of its own"):
            models.save_pretrained(model, "never")
    else:
        models.save_pretrained(model, folder)
    return model(IDS, torch.arange(8)[None], None)[..., : model.config.vocab_size].detach()


@pytest.mark.usefixtures("released_inputs")
def test_a_stored_run_is_the_model_of_its_export_and_gemmas_scaling_is_kept(megatron_ranks, tmp_path):
    run = shutil.copytree(STORED, tmp_path / "run")
    Tokenizer("tests/fixtures/source").tokenizer.save_pretrained(run / "tokenizer")
    assert main(["export", str(run), "exported"]) == 0
    (logits,) = megatron_ranks(1, logits_and_saved, run, "saved")
    exported, saved = map(transformers.AutoModelForCausalLM.from_pretrained, ("exported", "saved"))
    assert_near(logits, exported(IDS).logits)
    assert torch.equal(saved(IDS).logits, exported(IDS).logits)
    context = next(run.glob("checkpoints/*/context/io.json"))
    context.write_text(context.read_text().replace('base", "name": "GPTModel"', 'gemma", "name": "GemmaModel"'))
    train(megatron_ranks, tmp_path / "student", "trainer.max_steps=1")  # which changes the class of NeMo's GPT
    (logits,) = megatron_ranks(1, logits_and_saved, run, None)
    embeddings = exported.get_input_embeddings()(IDS) * exported.config.hidden_size**0.5
    assert_near(logits, exported(inputs_embeds=embeddings).logits)


def embedded_and_saved(folder):
    start(tp=2)
    model = models.from_pretrained(folder / "source")
    models.save_pretrained(model, folder / "saved")
    return model(IDS, torch.ones_like(IDS), torch.zeros_like(IDS)).detach()


def test_an_encoder_embeds_as_its_source_and_comes_back(megatron_ranks, tmp_path):
    source = tiny(tmp_path / "source", "bert", hidden_size=24, num_attention_heads=3)
    actual, _ = megatron_ranks(2, embedded_and_saved, tmp_path)
    hidden = source(IDS).last_hidden_state
    assert_near(actual, torch.nn.functional.normalize(hidden.mean(1)))
    assert_near(transformers.AutoModel.from_pretrained(tmp_path / "saved")(IDS).last_hidden_state, hidden)
