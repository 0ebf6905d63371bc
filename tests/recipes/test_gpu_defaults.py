"""What a recipe chooses on a machine with a GPU. Only its config is built."""

from unittest import mock

import pytest

from nemo_distloss.models.layers import specs
from nemo_distloss.recipes import recipes
from nemo_distloss.runs.build.start import start
from nemo_distloss.runs.config.compose import load
from tests.recipes.harness import QUICK, SMALL, train

FUSIONS = {"apply_rope_fusion", "bias_activation_fusion", "bias_dropout_fusion"}


def on_a_gpu(keys, generation=9):
    has_gpu = {"is_available": lambda: bool(generation), "get_device_capability": lambda _: (generation, 0)}
    with mock.patch.multiple("torch.cuda", **has_gpu):
        config = load(recipes(), keys.split())
        settings = start(config, config.definition).model.config
    return config.trainer.precision, {name for name in FUSIONS if getattr(settings, name)}


@pytest.mark.parametrize(
    ("keys", "generation", "precision"),
    [
        ("", 9, "bf16"),
        ("recipe=sft", 8, "bf16"),
        ("", 7, "fp32"),
        ("", None, "fp32"),
        ("trainer.accelerator=gpu", None, "bf16"),
        ("trainer.accelerator=cpu", 9, "fp32"),
        ("trainer.precision=fp32", 9, "fp32"),
    ],
)
def test_the_precision(keys, generation, precision):
    assert on_a_gpu(keys, generation) == (precision, set())


def test_a_run_that_has_begun_keeps_its_precision(megatron_ranks):
    train(megatron_ranks, "run")
    assert on_a_gpu(f"{SMALL} {QUICK} out_dir=run")[0] == "fp32"


@pytest.mark.parametrize(
    ("keys", "fusions"),
    [
        ("recipe=gpt", FUSIONS),
        ("recipe=moe", FUSIONS),
        ("model.family=gpt2 model.num_query_groups=null", {"bias_dropout_fusion"}),
        ("trainer.precision=fp32", set()),
    ],
)
def test_the_fusions_with_transformer_engine(monkeypatch, keys, fusions):
    monkeypatch.setattr(specs, "HAVE_TE", True)
    assert on_a_gpu(keys)[1] == fusions


@pytest.mark.parametrize("recipe", ["gpt", "sft", "embedding"])
def test_two_interleaved_ranks_do_not_batch_what_they_send(recipe):
    """NeMo's Megatron-Core would take hidden states for gradients."""
    keys = f"recipe={recipe} trainer.accelerator=gpu parallel.pp=2 parallel.vp=2 model.num_layers=4"
    config = load(recipes(), [*keys.split(), "data.micro_batch_size=1"])
    assert not start(config, config.definition).model.config.batch_p2p_comm
