"""The examples of RL and distillation learn, when run as their docstrings say."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest


def printed(example, *names):
    command = [sys.executable, "-m", f"examples.{example}"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return [[float(number) for number in re.findall(rf"{name} ([\d.]+)", result.stdout)] for name in names]


@pytest.mark.slow
def test_grpo_raises_the_reward():
    rewards, clipped, skipped = printed("grpo", "reward", "clipped", "skipped")
    assert rewards[0] < 0.15
    assert rewards[-1] > 0.9
    assert max(clipped) > 0
    assert skipped[-1] > skipped[0]


@pytest.mark.slow
def test_the_student_becomes_as_good_as_its_teacher():
    divergences, (teacher, first, *_, last) = printed("distillation", "divergence", "held-out loss")
    assert divergences[-1] < 0.02 * divergences[0]
    assert first > 2
    assert max(teacher, last) < 0.8


@pytest.mark.slow
def test_dpo_at_tp_2_moves_a_chat_model_towards_the_chosen_answers(tmp_path):
    transformers = pytest.importorskip("transformers")
    from tokenizers import Tokenizer, models, pre_tokenizers

    from tests.megatron.test_pretrained import tiny

    words = Tokenizer(
        models.WordLevel({word: n for n, word in enumerate(["?", "user", "assistant", "yes", "no"])}, "?")
    )
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    template = (
        "{% for m in messages %}{{ m.role }} {{ m.content }} {% endfor %}{{ 'assistant' if add_generation_prompt }}"
    )
    source = tiny(tmp_path / "source", "llama")
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, chat_template=template).save_pretrained(source)
    Path("pairs.jsonl").write_text(20 * (json.dumps({"prompt": "?", "chosen": "yes", "rejected": "no"}) + "\n"))
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    result = subprocess.run(
        [*torchrun, "-m", "examples.dpo", source, "pairs.jsonl", "model"], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert "step 0: loss 0.6931" in result.stdout
    ids = transformers.AutoTokenizer.from_pretrained("model")("user ? assistant", return_tensors="pt").input_ids
    before, after = (
        transformers.AutoModelForCausalLM.from_pretrained(each)(ids).logits[0, -1] for each in (source, "model")
    )
    assert after[3] - after[4] > before[3] - before[4]
    assert len((Path(__file__).parents[2] / "examples/dpo.py").read_text().splitlines()) < 40
