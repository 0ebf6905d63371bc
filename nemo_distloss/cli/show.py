"""``nemo-distloss show``: a few samples as the model gets them, with what is scored between ⟦ and ⟧."""

import contextlib
import io
import os
import sys
from argparse import Namespace
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

import numpy as np

from nemo_distloss import _console
from nemo_distloss._checks import check_count
from nemo_distloss._environment import import_megatron
from nemo_distloss.data.chat.render import Rendered
from nemo_distloss.data.samples.base import Samples
from nemo_distloss.data.tokens.store import Store
from nemo_distloss.data.tokens.tokenizer import TextTokenizer
from nemo_distloss.recipes import recipes
from nemo_distloss.runs.config import preview
from nemo_distloss.runs.config.compose import load

_CONTEXT = 4  # tokens that are decoded before a span, since a tokenizer drops the space at a text's start


def marked(tokenizer: TextTokenizer, sequence: Rendered) -> str:
    def decoded(start: int, end: int) -> str:
        return tokenizer.tokenizer.decode(sequence.ids[start:end].tolist(), clean_up_tokenization_spaces=False)

    edges = [0, *(np.flatnonzero(np.diff(sequence.scored)) + 1).tolist(), len(sequence.ids)]
    parts = []
    for start, end in pairwise(edges):
        context = max(0, start - _CONTEXT)
        before = decoded(context, start)
        text = decoded(context, end)
        text = text.removeprefix(before) if text.startswith(before) else decoded(start, end)
        parts.append(f"⟦{text}⟧" if sequence.scored[start] else text)
    return "".join(parts)


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _shown(title: str, tokenizer: TextTokenizer, sequence: Rendered) -> str:
    scored = f", {sequence.scored.sum():,} scored" if sequence.scored.any() else ""
    return f"--- {title}: {_counted(len(sequence.ids), 'token')}{scored}\n{marked(tokenizer, sequence)}\n"


def _totals(data: Samples, store: Store, name: str) -> str:
    tokens, scored = data.token_counts(store)
    counts = {
        "record": store.records or None,
        "sample": data.samples_in(store),
        "token": tokens,
        "scored token": scored,
    }
    listed = ", ".join(_counted(count, noun) for noun, count in counts.items() if count is not None)
    cut = _counted(store.cut_tokens, "token") if store.cut_tokens else "nothing"
    return f"{name}: {listed}. Cut to fit data.seq_length = {data.seq_length}: {cut}."


def _lines_of_samples(subject: preview.Preview, count: int) -> Iterator[str]:
    data = subject.samples()
    held_out = set(data.held_out)
    for index in range(min(count, data.samples_in(data.store))):
        if not (sequences := data.sequences(index)):
            yield f"--- Sample {index + 1}: its record teaches nothing\n"
        for name, sequence in sequences.items():
            title = ", ".join(filter(None, [f"Sample {index + 1}", name, "held out" * (index in held_out)]))
            yield _shown(title, subject.tokenizer, sequence)
    yield _totals(data, data.store, data.path or "The default data")
    for store in data.stores[1:]:
        yield _totals(data, store, f"For validation, {data.validation_path}")
    yield f"{_counted(len(data.training), 'sample')} to train on, and {len(held_out):,} held out."
    yield from data.remarks()
    if subject.record and subject.record["data"].get("content") != data.identity["content"]:
        yield "These are today's tokens of the run's files. They differ from those that it last trained on."


def _lines_of_corpus(subject: preview.Preview, count: int) -> Iterator[str]:
    """Megatron's ``.bin`` files hold tokens already."""
    with _console.diverted(Path(os.devnull)):
        import_megatron()
        from nemo_distloss.data.files.indexed import open_corpus
    paths = subject.arguments["paths"]
    prefixes = [*paths["train"], *paths["validation"]] if isinstance(paths, dict) else paths
    corpora = {prefix: open_corpus(prefix) for prefix in prefixes}
    length = subject.arguments["seq_length"]
    for index in range(min(count, len(corpora[prefixes[0]]))):
        if len(ids := corpora[prefixes[0]][index][:length]):
            yield _shown(f"Document {index + 1}", subject.tokenizer, Rendered(ids, np.ones(len(ids), bool)))
    for prefix, corpus in corpora.items():
        tokens = int(corpus.sequence_lengths.sum(dtype="int64"))
        yield f"{prefix}.bin: {_counted(len(corpus), 'record')}, {_counted(tokens, 'token')}, all scored."
    yield f"Nothing is cut: Megatron shuffles the documents, and joins them into samples of {length:,} tokens."


def _subject(options: Namespace) -> preview.Preview:
    if not options.overrides or ("=" in options.overrides[0] and not Path(options.overrides[0]).is_dir()):
        return preview.of_config(load(recipes(), options.overrides, options.config))
    run, *keys = options.overrides
    if keys or options.config:
        raise ValueError(f"show takes a run's folder or the keys of train, and got both {run} and keys")
    return preview.of_run(recipes(), Path(run).expanduser())


def run(options: Namespace) -> int:
    check_count("--samples", options.samples, 0)
    with contextlib.redirect_stdout(sys.stderr):  # progress bars stay out of a pipe
        subject = _subject(options)
        lines = list(
            (_lines_of_corpus if "paths" in subject.arguments else _lines_of_samples)(subject, options.samples)
        )
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    _console.note("\n".join(lines))
    return 0
