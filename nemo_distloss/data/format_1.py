"""How release 0.1.0 made tokens. Only the runs that it started come here, so that they go on with the same ones.

It tokenised the parts of a text apart, put no BOS before a document, doubled the markers that a text brought, and
passed on nothing of a message but its role and content.
"""

from collections.abc import Iterator
from dataclasses import replace
from datetime import date
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import TemplateError

from nemo_distloss.data.chat import PLAIN_NOTE
from nemo_distloss.data.findings import Findings
from nemo_distloss.data.pairs import read_conversations, read_strings
from nemo_distloss.data.record import Record, folded
from nemo_distloss.data.tokenizer import Tokenizer

_KEYS = ("prompt", "conversations", "chosen", "rejected", "system", "role", "from", "content", "value")
_PLAIN_TEMPLATE = (
    "{% for message in messages %}{{ message.role | capitalize }}: {{ message.content }}"
    "{{ eos_token if loop.last and message.role == 'assistant' else '\n\n' }}{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)


def file_format(path: str, reads_prose: bool) -> str:
    return "text" if reads_prose and Path(path).suffix.lower() not in (".json", ".jsonl", ".ndjson") else "json"


def text_sequences(tokenizer: Tokenizer, batches: Iterator[list[str]], are_documents: bool) -> Iterator[np.ndarray]:
    for batch in batches:
        for ids in tokenizer.encode(batch):
            yield np.append(ids, tokenizer.eos_id) if are_documents else ids


def _known_keys_of(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _known_keys_of(inner) for key, inner in value.items() if folded(key) in _KEYS}
    return [_known_keys_of(inner) for inner in value] if isinstance(value, list) else value


def pair_tokens(
    record: Record, tokenizer: Tokenizer, findings: Findings, today: date
) -> tuple[np.ndarray, list[np.ndarray]]:
    record = replace(record, fields=_known_keys_of(record.fields))
    if strings := read_strings(record):
        (prompt,) = tokenizer.encode([strings[0]], markers=True)
        answers = [np.append(ids, tokenizer.special("eos")) for ids in tokenizer.encode(strings[1])]
    else:
        template = None if tokenizer.tokenizer.chat_template else _PLAIN_TEMPLATE
        if template:
            findings.note(PLAIN_NOTE)
        options = {"tokenize": False, "chat_template": template, "strftime_now": today.strftime}
        render = partial(tokenizer.tokenizer.apply_chat_template, **options)
        conversations = [each.messages for each in read_conversations(record)]
        try:
            start = render(conversations[0][:-1], add_generation_prompt=True)
            prompt, *answers = tokenizer.encode([start, *(render(each)[len(start) :] for each in conversations)])
        except TemplateError as error:
            raise record.error(f"the chat template cannot write this conversation: {error}") from None
    return prompt if len(prompt) else np.array([tokenizer.bos_id]), answers
