"""Conversations for supervised fine-tuning, as rows or packed. Batch sizes count conversations."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np
from torch import Tensor

from nemo_distloss.data.bundled import docstring_conversations
from nemo_distloss.data.chat import Conversation
from nemo_distloss.data.files import DataFile
from nemo_distloss.data.findings import Findings
from nemo_distloss.data.messages import Message, read_messages, read_tools, text_or_messages, with_system
from nemo_distloss.data.module import DataModule
from nemo_distloss.data.packing import collate_next_tokens
from nemo_distloss.data.record import Record, shown
from nemo_distloss.data.render import Rendered, Renderer
from nemo_distloss.data.store import Ids, Store
from nemo_distloss.stored import storable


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


def _read(record: Record) -> list[Message] | tuple[str, str]:
    """Messages, or a prompt and a completion that are plain strings. Of several shapes, the fullest is taken."""
    if listed := record.get("messages", "conversations"):
        listed = record.unpacked(listed, "the messages")
        if not isinstance(listed, list):
            raise record.error(f"the messages must be a list, got {shown(listed)}")
        return read_messages(record, listed, "the conversation", "user")
    if "instruction" in record.fields and record.get("output") is not None:
        return _alpaca_messages(record)
    if record.get("completion") is None:
        raise record.error(
            "there is no 'messages', 'conversations', 'prompt' with 'completion', or 'instruction' with 'output' "
            f"that is filled in; the keys are {sorted(record.fields)}"
        )
    prompt, completion = (text_or_messages(record, record.require(key), repr(key)) for key in ("prompt", "completion"))
    if isinstance(prompt, str) and isinstance(completion, str) and not (record.get("system") or read_tools(record)):
        return record.text(prompt, "'prompt'"), record.text(completion, "'completion'")
    question = read_messages(record, prompt, "'prompt'", "user")
    return question + read_messages(record, completion, "'completion'", "assistant")


def _scored_turns(record: Record, messages: list[Message]) -> list[int]:
    """The assistant's, but for those that OpenAI's ``"weight": 0`` leaves out."""
    weights = {turn: each.get("weight", 1) for turn, each in enumerate(messages) if each["role"] == "assistant"}
    if any(weight not in (0, 1) for weight in weights.values()):
        raise record.error(f"a message's 'weight' must be 0 or 1, got {shown(list(weights.values()))}")
    if not any(weights.values()):
        raise record.error("the conversation has no message by the assistant to score")
    return [turn for turn, weight in weights.items() if weight]


def _render(record: Record, renderer: Renderer) -> Rendered:
    content = _read(record)
    if isinstance(content, tuple):
        prompt, completion = content
        return renderer.strings(prompt, [completion])[0]
    messages = with_system(record, content) if content else []
    return renderer.conversation(Conversation(record, messages, read_tools(record)), _scored_turns(record, messages))


@storable
class SupervisedData(DataModule):
    """A conversation is stored as two sequences: its ids, and the places where scoring starts and stops."""

    columns = ("messages", "conversations", "prompt", "completion", "instruction", "output")

    def tokenising_options(self) -> object:
        return self.seq_length

    def tokenise(self, files: list[DataFile], findings: Findings) -> Iterator[Ids]:
        renderer = Renderer(self.tokenizer, findings, self.started)
        limit = self.seq_length + 1  # the last token is only a label
        teaches = False
        if not files:
            findings.note("The conversations are synthetic: what a Python function is for, as its docstring says.")
        for record in self.records(files, findings, docstring_conversations()):
            ids, scored = _render(record, renderer)
            kept = limit
            if not scored[1:limit].any():
                findings.count("{} conversations have no answer within data.seq_length, and teach nothing", record)
                ids = np.resize(ids, 2)
                kept = 0
            elif scored[limit:].any():
                findings.count("To fit data.seq_length, {} conversations lost their end", record)
            teaches |= kept > 0
            yield ids[:limit]
            yield np.flatnonzero(np.diff(scored[:kept], prepend=False))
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

    def collate(self, samples: list[Rendered]) -> dict[str, Tensor]:
        return collate_next_tokens(samples, self.padded_length, self.options["packed"])
