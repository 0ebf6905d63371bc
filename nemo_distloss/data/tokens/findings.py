"""What tokenising a file found out. It is stored with the tokens, and said each time that they are used."""

from collections import Counter, defaultdict
from pathlib import Path
from typing import Any, TypedDict

from nemo_distloss.data.files.record import Record

_NAMED = 8


class Chat(TypedDict, total=False):
    """What training on conversations teaches a model, and so what its export needs."""

    template: str  # ours, if the tokenizer has none
    end_ids: list[int]  # the tokens that end the assistant's turns
    taught_ids: list[int]  # the tokenizer's added tokens that are scored anywhere


class Findings:
    def __init__(self, names_files: bool = False) -> None:
        self.records = 0
        self.cut_tokens = 0  # that did not fit data.seq_length
        self.continuing: list[int] = []  # the samples that are of the same record as the one before them
        self.chat: Chat = {}
        self.end_ids: set[int] = set()
        self.taught_ids: set[int] = set()
        self._names_files = names_files
        self._notes: dict[str, None] = {}
        self._counts: Counter[str] = Counter()
        self._places: dict[str, list[tuple[str, str, int]]] = defaultdict(list)

    def note(self, sentence: str) -> None:
        self._notes[sentence] = None

    def count(self, sentence: str, record: Record) -> None:
        """``sentence`` is true of this record. Its ``{}`` becomes, say, "3 of 90", and the first lines follow it."""
        self._counts[sentence] += 1
        if self._counts[sentence] <= _NAMED:
            self._places[sentence].append((Path(record.source).name, record.unit, record.line))

    def _listed(self, sentence: str) -> str:
        places = self._places[sentence]
        more = ", ..." * (self._counts[sentence] > _NAMED)
        if self._names_files:
            return "; ".join(f"{name}, {unit} {line}" for name, unit, line in places) + more
        return f"{places[0][1]}{'s' * (len(places) > 1)} {', '.join(str(line) for *_, line in places)}{more}"

    def _all_notes(self) -> list[str]:
        counted = [
            f"{sentence.format(f'{count} of {self.records}')} ({self._listed(sentence)})."
            for sentence, count in self._counts.items()
        ]
        return [*self._notes, *counted]

    def stored(self) -> dict[str, Any]:
        chat = self.chat | {"end_ids": sorted(self.end_ids), "taught_ids": sorted(self.taught_ids)}
        counts = {"records": self.records, "cut_tokens": self.cut_tokens}
        return {"notes": self._all_notes(), "chat": chat, "continuing": self.continuing, **counts}
