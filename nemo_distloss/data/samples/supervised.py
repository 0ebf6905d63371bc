"""Conversations for supervised fine-tuning, as rows or packed. A conversation is usually one sample."""

from collections.abc import Iterator
from functools import cached_property, partial

import numpy as np
from torch import Tensor

from nemo_distloss.data.bundled import docstring_conversations
from nemo_distloss.data.chat.flags import is_scored
from nemo_distloss.data.chat.messages import (
    Conversation,
    Message,
    read_messages,
    read_tools,
    text_or_messages,
    with_system,
)
from nemo_distloss.data.chat.render import Rendered, Renderer
from nemo_distloss.data.files.paths import DataFile
from nemo_distloss.data.files.record import Record, shown
from nemo_distloss.data.samples.base import Samples
from nemo_distloss.data.samples.packing import collate_next_tokens
from nemo_distloss.data.tokens.findings import Findings
from nemo_distloss.data.tokens.store import Ids, Store


def _alpaca_messages(record: Record) -> list[Message]:
    history = record.unpacked(record.get("history") or [], "'history'")
    if not (isinstance(history, list) and all(isinstance(turn, list) and len(turn) == 2 for turn in history)):
        raise record.error(f"'history' must be a list of [question, answer] pairs, got {shown(history)}")
    instruction = record.text(record.require("instruction"), "'instruction'")
    given = record.text(record.get("input") or "", "'input'")
    question = "\n\n".join(part for part in (instruction, given) if part.strip())
    turns = [*history, [question, record.text(record.require("output"), "'output'")]]
    return [
        {"role": role, "content": record.text(text, "a text in 'history'")}
        for turn in turns
        for role, text in zip(("user", "assistant"), turn, strict=True)
    ]


def _read(record: Record) -> tuple[list[Message], list[Message]] | tuple[str, str]:
    """A prompt, which is not scored, and what follows it: as messages or as strings. The fullest shape is taken."""
    if listed := record.get("messages", "conversations"):
        listed = record.unpacked(listed, "the messages")
        if not isinstance(listed, list):
            raise record.error(f"the messages must be a list, got {shown(listed)}")
        return [], read_messages(record, listed, "the conversation", "user")
    if "instruction" in record.fields and record.get("output") is not None:
        return [], _alpaca_messages(record)
    if record.get("completion") is None:
        raise record.error(
            "there is no 'messages', 'conversations', 'prompt' with 'completion', or 'instruction' with 'output' "
            f"that is filled in; the keys are {sorted(record.fields)}"
        )
    prompt, completion = (text_or_messages(record, record.require(key), repr(key)) for key in ("prompt", "completion"))
    if isinstance(prompt, str) and isinstance(completion, str) and not (record.get("system") or read_tools(record)):
        return record.text(prompt, "'prompt'"), record.text(completion, "'completion'")
    question = read_messages(record, prompt, "'prompt'", "user")
    return question, read_messages(record, completion, "'completion'", "assistant")


def _render(record: Record, renderer: Renderer) -> list[Rendered]:
    prompt, rest = _read(record)
    if isinstance(prompt, str) or isinstance(rest, str):
        return renderer.strings(str(prompt), [str(rest)])
    messages = with_system(record, prompt + rest) if rest else []
    turns = [turn for turn in range(len(messages) - len(rest), len(messages)) if is_scored(record, messages[turn])]
    if not turns:
        raise record.error("the conversation has no message by the assistant to score")
    return renderer.conversation(Conversation(record, messages, read_tools(record)), turns)


class SupervisedSamples(Samples):
    """A sample is stored as two sequences: its ids, and the places where scoring starts and stops."""

    module_name = "SupervisedData"
    columns = ("messages", "conversations", "prompt", "completion", "instruction", "output")

    def tokenising_options(self) -> object:
        return self.seq_length, self.goes_on_with_old_data

    def _fitted(self, record: Record, whole: list[Rendered], findings: Findings) -> list[Rendered]:
        """Those of a record's sequences that have an answer within the length, cut to it."""
        limit = self.seq_length + 1  # the last token is only a label
        fitted = [Rendered(ids[:limit], scored[:limit]) for ids, scored in whole if scored[1:limit].any()]
        findings.cut_tokens += sum(len(ids) for ids, _ in whole) - sum(len(ids) for ids, _ in fitted)
        if not fitted:
            findings.count("{} conversations have no answer within data.seq_length, and teach nothing", record)
        elif any(scored[limit:].any() for _, scored in whole):
            findings.count("To fit data.seq_length, {} conversations lost their end", record)
        if len(fitted) > 1:
            findings.count("The chat template rewrites earlier turns, so {} conversations are several samples", record)
        return fitted

    def tokenise(self, files: list[DataFile], findings: Findings) -> Iterator[Ids]:
        renderer = Renderer(self.tokenizer, findings, self.started)
        samples = 0
        teaches = False
        if not files:
            findings.note("The conversations are synthetic: what a Python function is for, as its docstring says.")
        records = self.records(files, findings, docstring_conversations())
        for record, whole in self.with_tokens(records, findings, partial(_render, renderer=renderer)):
            fitted = self._fitted(record, whole, findings) if whole else []
            teaches |= bool(fitted)
            findings.continuing += range(samples + 1, samples + len(fitted))
            for ids, scored in fitted or [Rendered(np.resize(whole[0].ids if whole else 0, 2), np.zeros(2, bool))]:
                samples += 1
                yield ids
                yield np.flatnonzero(np.diff(scored, prepend=False))
        if findings.records and not teaches:
            raise ValueError(f"in {findings.records} conversations, no answer starts within data.seq_length: raise it")

    def samples_in(self, store: Store) -> int:
        return len(store) // 2

    @cached_property
    def longest_sample(self) -> int:
        return max(int(np.diff(store.offsets)[::2].max()) for store in self.stores) - 1

    def sample(self, index: int, draw: int = 0) -> Rendered:
        store, index = self.locate(index)
        ids = store[2 * index]
        edges_passed = np.searchsorted(store[2 * index + 1], np.arange(len(ids)), side="right")
        return Rendered(ids, edges_passed % 2 == 1)

    def sequences(self, index: int) -> dict[str, Rendered]:
        ids, scored = self.sample(index)
        if not scored.any():  # it only keeps its record's place
            return {}
        return {"": Rendered(ids, np.append(False, scored[1:]))}  # the first token is no label

    def token_counts(self, store: Store) -> tuple[int, int]:
        tokens = scored = 0
        for index in range(self.samples_in(store)):
            if len(edges := store[2 * index + 1]):
                length = len(store[2 * index])
                tokens += length
                scored += int(np.diff(np.append(edges.clip(min=1), length))[::2].sum())
        return tokens, scored

    def collate(self, samples: list[Rendered]) -> dict[str, Tensor]:
        return collate_next_tokens(samples, self.padded_length, self.options["packed"])
