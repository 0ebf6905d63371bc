"""What any trainer has of its own, for the DPO example: its ranks, and its batches."""

import nemo_distloss.megatron  # noqa: F401  # isort: skip  (first: it prepares Megatron's import)

import json
import os
from pathlib import Path

import torch
from megatron.core import parallel_state
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoTokenizer

from nemo_distloss import cpu

PAIRS_IN_A_STEP = 8


def start():
    """All of torchrun's ranks make one TP group."""
    has_gpu = torch.cuda.is_available()
    if has_gpu:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    else:
        cpu.enable()
    torch.distributed.init_process_group("nccl" if has_gpu else "gloo")
    parallel_state.initialize_model_parallel(tensor_model_parallel_size=torch.distributed.get_world_size())


def _sequence(tokenizer, prompt, answer):
    """Its ids, and which of them are the answer's."""
    messages = [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}]
    ids = tokenizer.apply_chat_template(messages, return_dict=False)
    prompt_ids = tokenizer.apply_chat_template(messages[:1], add_generation_prompt=True, return_dict=False)
    return torch.tensor(ids), torch.arange(len(ids)) >= len(prompt_ids)


def _batch(sequences):
    """Each token but the last is an input, and the next one is its label."""
    ids, is_answer = (pad_sequence(column, batch_first=True) for column in zip(*sequences, strict=True))
    positions = torch.arange(ids.shape[1] - 1).expand(len(ids), -1)
    return {"tokens": ids[:, :-1], "position_ids": positions, "labels": ids[:, 1:], "loss_mask": is_answer[:, 1:]}


def read_steps(path, source):
    """One batch for each step, whose rows are chosen and rejected in turn."""
    tokenizer = AutoTokenizer.from_pretrained(source)
    pairs = [json.loads(line) for line in Path(path).read_bytes().splitlines() if line.strip()]
    rows = [_sequence(tokenizer, pair["prompt"], pair[key]) for pair in pairs for key in ("chosen", "rejected")]
    return [_batch(rows[first : first + 2 * PAIRS_IN_A_STEP]) for first in range(0, len(rows), 2 * PAIRS_IN_A_STEP)]
