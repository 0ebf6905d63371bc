"""What ``--help`` shows beyond the flags."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

from nemo_distloss import configs

_EXAMPLES = """examples:
  nemo-distloss train recipe=moe model=moe_top2 parallel.dp=2 parallel.ep=2 out_dir=runs/moe
  nemo-distloss train recipe=sft model.source=HuggingFaceTB/SmolLM2-135M-Instruct data.path=chats.jsonl
  nemo-distloss train recipe=dpo --print-config
  nemo-distloss eval runs/sft
  nemo-distloss export runs/sft my-model"""

SHOW_HELP = """The tokens that are scored stand between ⟦ and ⟧. No weights are loaded, and no rank starts.

examples:
  nemo-distloss show recipe=sft model.source=HuggingFaceTB/SmolLM2-135M-Instruct data.path=chats.jsonl
  nemo-distloss show runs/sft --samples 10"""

PLAN_HELP = """It needs no GPU and no weights. The last line of its output is one JSON object.

sizes:
  tokens, hidden_size, vocab_size   one rank's micro-batch, and the whole vocabulary
  tp=1  unmasked=1.0  dtype=bf16  grad_dtype=fp32  device=gpu  loss=masked_token  schedule=auto  chunk_size

examples:
  nemo-distloss plan tokens=8192 hidden_size=4096 vocab_size=128256 tp=8
  nemo-distloss plan llama3_70b data.micro_batch_size=2 vocab_size=128256
  nemo-distloss plan recipe=sft model.source=HuggingFaceTB/SmolLM2-135M-Instruct trainer.accelerator=gpu"""

EVAL_HELP = """The last line of its output is one JSON object. Nothing in the run is changed.

examples:
  nemo-distloss eval runs/sft
  nemo-distloss eval runs/sft --checkpoint best data.path=test.jsonl parallel.tp=2"""


class Parser(argparse.ArgumentParser):
    """``more`` is called only when help is asked for."""

    def __init__(self, *args: Any, more: Callable[[], str] | None = None, **options: Any) -> None:
        super().__init__(*args, **options)
        self.more = more

    def format_help(self) -> str:
        return super().format_help() + (f"\n{self.more()}\n" if self.more else "")


def train_help() -> str:
    from nemo_distloss.recipes import recipes

    lines = ["recipes:", *(f"  {f'recipe={name}':18}{recipe.summary}" for name, recipe in recipes().items())]
    lines += ["", "presets:"]
    for group in ("model", "loss", "data", "parallel", "trainer"):
        names = sorted(file.stem for file in (Path(configs.__file__).parent / group).glob("*.yaml"))
        lines.append(f"  {f'{group}=':11}{', '.join(names)}")
    return "\n".join([*lines, "", _EXAMPLES])
