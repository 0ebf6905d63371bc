"""Default data that needs no download, made from what ships with Python."""

import importlib
import inspect
import random
from collections.abc import Iterator
from pydoc_data.topics import topics
from typing import Any

from nemo_distloss.data.files.record import Record

_MODULES = (
    "argparse asyncio calendar codecs collections concurrent.futures configparser contextlib decimal difflib dis "
    "doctest email.message enum ftplib functools gzip heapq http.client http.server imaplib inspect ipaddress json "
    "logging logging.handlers mailbox os pathlib pdb pickle platform random re shutil smtplib socket statistics "
    "subprocess tarfile tempfile textwrap threading tokenize traceback typing unittest urllib.parse zipfile"
)


def language_reference() -> list[str]:
    """The topics of Python's ``help()``."""
    return [topics[name] for name in sorted(topics)]


def synthetic_pairs() -> Iterator[Record]:
    """The start of a line of the reference; its real end is chosen, and the same words shuffled are rejected."""
    draw = random.Random(0)
    lines = dict.fromkeys(" ".join(line.split()) for text in language_reference() for line in text.splitlines())
    sentences = [words for line in lines if len(words := line.split()) >= 11 and len(line) <= 80]
    for number, words in enumerate(sentences[:512], start=1):
        answers = {"chosen": words[4:], "rejected": draw.sample(words[4:], len(words) - 4)}
        fields = {name: " " + " ".join(answer) for name, answer in answers.items()}
        yield Record({"prompt": " ".join(words[:4]), **fields}, "the synthetic pairs", number)


def _docstrings() -> Iterator[tuple[Any, str, str]]:
    """Functions, classes and methods, each with its docstring's summary and body."""
    for name in _MODULES.split():
        members = [member for key, member in vars(importlib.import_module(name)).items() if not key.startswith("_")]
        members += [method for member in members if inspect.isclass(member) for method in vars(member).values()]
        for member in members:
            if inspect.isfunction(member) or inspect.isclass(member):
                summary, _, body = inspect.cleandoc(str(member.__doc__)).partition("\n\n")
                if len(summary) >= 20:
                    yield member, summary, body


def docstring_pairs() -> Iterator[Record]:
    """Each docstring's summary as a query for its body, with its neighbours' bodies as negatives."""
    found: dict[str, str] = {}
    for _, summary, body in _docstrings():
        if len(body) >= 60:
            found.setdefault(" ".join(summary.split()), " ".join(body.split()))
    bodies = list(found.values())
    for index, (summary, body) in enumerate(found.items()):
        negatives = [other for other in bodies[index + 1 : index + 9] if other != body]
        yield Record({"query": summary, "pos": body, "neg": negatives}, "the docstring pairs", index + 1)


def docstring_conversations() -> Iterator[Record]:
    """What does this function do? Its docstring's summary answers."""
    found = {f"{member.__module__}.{member.__qualname__}": " ".join(text.split()) for member, text, _ in _docstrings()}
    public = [name for name, summary in found.items() if "._" not in f".{name}" and len(summary) <= 120]
    for number, name in enumerate(public, start=1):
        question = {"role": "user", "content": f"What is Python's {name} for?"}
        answer = {"role": "assistant", "content": found[name]}
        yield Record({"messages": [question, answer]}, "the docstring conversations", number)
