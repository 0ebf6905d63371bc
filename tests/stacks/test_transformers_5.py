"""Files go both ways between the transformers 5 of this environment and the transformers 4 that NeMo needs."""

import json
import subprocess
from pathlib import Path

import pytest
import torch

transformers = pytest.importorskip("transformers", minversion="5")
PYTHON_WITH_4 = Path(__file__).parents[2] / ".venv/bin/python"
TEXT = "The plum costs 1234 é,  in a Class\n\nof its own.</s><|eos|>"
SHAPE = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 12}
EXPERTS = {
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 12},
}


def tokenizers_of_5():
    letters = {letter: n for n, letter in enumerate([*"Ġ▁plumcoste1234", "pl"])}
    extra = {"extra_special_tokens": ["<|eos|>"]}
    qwen = transformers.Qwen2Tokenizer(letters, [("p", "l")], **extra)
    yield "qwen", qwen
    yield "llama", transformers.LlamaTokenizer(letters, [("p", "l")], add_bos_token=True, **extra)
    yield "plain", transformers.TokenizersBackend(tokenizer_object=qwen.backend_tokenizer, eos_token="</s>", **extra)


@pytest.fixture(scope="module")
def exchanged(tmp_path_factory):
    folder = tmp_path_factory.mktemp("exchanged")
    for name, tokenizer in tokenizers_of_5():
        tokenizer.save_pretrained(folder / f"tokenizer-of-5-{name}")
    for family, experts in EXPERTS.items():
        config = transformers.AutoConfig.for_model(family, num_key_value_heads=2, **SHAPE, **experts)
        model = transformers.AutoModelForCausalLM.from_config(config)
        model.save_pretrained(folder / f"model-of-5-{family}", save_original_format=False)
    subprocess.run([PYTHON_WITH_4, "-m", "tests.stacks.transformers_4", folder, TEXT], check=True)
    return folder, json.loads((folder / "found.json").read_text())


def test_an_exported_tokenizer_gives_the_ids_that_it_was_trained_with(exchanged):
    folder, found = exchanged
    ids = {name: transformers.AutoTokenizer.from_pretrained(folder / name).encode(TEXT) for name in found["exported"]}
    assert ids == found["exported"]
    assert {path.parent.name for path in folder.glob("*/*.py")} == {
        f"qwen2-{name}" for name in ("words", "bytes", "digits", "llama")
    }


def test_a_tokenizer_that_5_has_saved_loads(exchanged):
    expected = {
        f"tokenizer-of-5-{name}": [tokenizer.encode(TEXT), sorted(tokenizer.all_special_tokens)]
        for name, tokenizer in tokenizers_of_5()
    }
    assert exchanged[1]["loaded"] == expected


@pytest.mark.parametrize("family", EXPERTS)
def test_experts_that_5_has_stacked_load(exchanged, family):
    saved = exchanged[0] / f"model-of-5-{family}"
    mlp = transformers.AutoModelForCausalLM.from_pretrained(saved).model.layers[1].mlp
    expected = [mlp.experts.gate_up_proj[2], mlp.experts.down_proj[2], mlp.gate.weight]
    torch.testing.assert_close(torch.load(saved / "read.pt"), expected, rtol=0, atol=0)
