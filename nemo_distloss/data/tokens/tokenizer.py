"""Any Hugging Face tokenizer, or a built-in one. It imports no NeMo."""

import hashlib
import json
import math
import re
import string
from collections import Counter, OrderedDict
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
import tokenizers
import transformers
from transformers.convert_slow_tokenizer import bytes_to_unicode

from nemo_distloss.data.bundled import docstring_pairs, language_reference
from nemo_distloss.data.tokens import long_text
from nemo_distloss.models.hub.tokenizer_files import open_tokenizer

_SPECIAL = {name: f"<|{name}|>" for name in ("eos", "pad", "cls", "sep", "mask")}


def _bytes() -> Any:
    """Ids 0 to 255 are the bytes of UTF-8."""
    symbols = {symbol: byte for byte, symbol in bytes_to_unicode().items()}
    core = tokenizers.Tokenizer(tokenizers.models.BPE(symbols, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    return core


def _words() -> Any:
    """The common words of the bundled texts, in lower case; any other word is spelt out."""
    texts = [*language_reference(), *(f"{pair.get('query')} {pair.get('pos')}" for pair in docstring_pairs())]
    counts = Counter(re.findall("[a-z]{2,}", " ".join(texts).lower()))
    letters = sorted(set(string.printable.lower()) - set(string.whitespace))
    pieces = ["<|unk|>", *letters, *(f"##{letter}" for letter in letters), *sorted(w for w in counts if counts[w] > 1)]
    model = tokenizers.models.WordPiece({piece: index for index, piece in enumerate(pieces)}, unk_token=pieces[0])
    core = tokenizers.Tokenizer(model)
    core.normalizer, core.decoder = tokenizers.normalizers.BertNormalizer(), tokenizers.decoders.WordPiece()
    core.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
    return core


_BUILT_IN = {"bytes": _bytes, "words": _words}


def _built_in(name: str, encoder: bool) -> Any:
    """These need no download. They are real tokenizers, so that an exported model can take its own along."""
    core = _BUILT_IN[name]()
    core.add_special_tokens(list(_SPECIAL.values()))
    if encoder:
        ends = [(_SPECIAL[name], core.token_to_id(_SPECIAL[name])) for name in ("sep", "cls")]
        core.post_processor = tokenizers.processors.BertProcessing(*ends)
    special = {f"{name}_token": token for name, token in _SPECIAL.items()}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, **special)


class TextTokenizer:
    """Its ``tokenizer`` is the Hugging Face one.

    Args:
        source: ``"bytes"``, ``"words"``, or the name or folder of a Hugging Face tokenizer.
        size: The model's vocabulary, where that is larger than the tokenizer's.
        encoder: Let a built-in tokenizer put BERT's markers around a text.
        chat_template: The text of a template, in place of the tokenizer's own.
    """

    corpus = ""  # what else Megatron's cached indices depend on

    def __init__(
        self, source: str = "bytes", size: int | None = None, encoder: bool = False, chat_template: str | None = None
    ) -> None:
        self.source = source
        if source in _BUILT_IN:
            self.tokenizer = _built_in(source, encoder)
        else:
            self.tokenizer = open_tokenizer(source)
        if chat_template is not None:
            self.tokenizer.chat_template = chat_template
        self.vocab_size = size or len(self.tokenizer)
        if self.vocab_size < len(self.tokenizer):
            raise ValueError(f"the tokenizer {source} has {len(self.tokenizer)} tokens, and the model only {size}")
        ids = self.tokenizer
        self.eos_id = ids.sep_token_id if ids.eos_token_id is None else ids.eos_token_id
        self.bos_id = self.eos_id if ids.bos_token_id is None else ids.bos_token_id
        self.pad_id = self.eos_id if ids.pad_token_id is None else ids.pad_token_id

    @property
    def pad(self) -> int:
        """The id that Megatron's datasets mask, and replace in the input. A corpus has no padding, so it is no token.

        The tokenizer's own would not do: it is often the token that ends each document.
        """
        return -1

    def special(self, name: str) -> int:
        if (token := getattr(self.tokenizer, f"{name}_token_id")) is None:
            raise ValueError(f"this recipe needs a {name} token, and the tokenizer {self.source} has none")
        return token

    @cached_property
    def digest(self) -> str:
        """Changes with anything that changes how a text or a conversation is tokenised."""
        if self.tokenizer.is_fast:
            rules = json.loads(self.tokenizer.backend_tokenizer.to_str()) | {"truncation": None, "padding": None}
        else:
            rules = [type(self.tokenizer).__name__, self.tokenizer.get_vocab()]
        described = json.dumps([rules, self.tokenizer.chat_template, self.eos_id], sort_keys=True)
        return hashlib.sha256(described.encode()).hexdigest()

    @property
    def unique_identifiers(self) -> OrderedDict[str, str]:
        return OrderedDict(digest=self.digest, corpus=self.corpus)

    @cached_property
    def markers(self) -> tuple[list[int], list[int]]:
        """What the tokenizer puts before a text, such as BOS, and after it."""
        probe = self.tokenizer("a", return_special_tokens_mask=True)
        added = probe["special_tokens_mask"]
        first = added.index(0) if 0 in added else min(1, len(added))
        return probe["input_ids"][:first], probe["input_ids"][first + added.count(0) :]

    def missing_opening(self, ids: np.ndarray) -> list[int]:
        """What a document of these tokens needs before them: nothing, if its text brought its own BOS."""
        opening = self.markers[0]
        return [] if ids[: len(opening)].tolist() == opening else opening

    def without_trailing_space(self, text: str) -> str:
        """For a text that brings its own end token, which a line end after it would otherwise hide."""
        end = self.tokenizer.eos_token
        return text.rstrip() if end and text.rstrip().endswith(end) else text

    def encode_joined(self, blocks: Iterable[str]) -> Iterator[np.ndarray]:
        """The ids of the joined blocks, a part at a time. A tokenizer in Python gets each block by itself."""
        if self.tokenizer.is_fast:
            return (tokens.ids for tokens in long_text.tokens_of(self.tokenizer, blocks))
        return (self.encode([block])[0] for block in blocks)

    def _long_parts(self, text: str, markers: bool) -> Iterator[np.ndarray]:
        before, after = self.markers if markers else ([], [])
        return chain([np.array(before, np.int32)], self.encode_joined([text]), [np.array(after, np.int32)])

    def encode_in_parts(self, texts: list[str], markers: bool = False) -> Iterator[Iterator[np.ndarray]]:
        """The ids of each text. A long one's come a part at a time."""
        limit = long_text.WINDOW if self.tokenizer.is_fast else math.inf
        short = [text for text in texts if len(text) <= limit]
        ids = iter(self.tokenizer(short, add_special_tokens=markers, verbose=False)["input_ids"] if short else [])
        for text in texts:
            yield iter([np.array(next(ids), np.int32)]) if len(text) <= limit else self._long_parts(text, markers)

    def encode(self, texts: list[str], markers: bool = False) -> list[np.ndarray]:
        """With ``markers``, each text gets what the tokenizer puts around one."""
        return [np.concatenate(list(parts)) for parts in self.encode_in_parts(texts, markers)]

    def text_to_ids(self, text: str) -> list[int]:
        return self.encode([text])[0].tolist()

    def ids_to_text(self, ids: list[int]) -> str:
        return self.tokenizer.decode(ids)

    def text_to_tokens(self, text: str) -> list[str]:
        return self.tokenizer.tokenize(text)

    def tokens_to_text(self, tokens: list[str]) -> str:
        return self.tokenizer.convert_tokens_to_string(tokens)

    def tokens_to_ids(self, tokens: list[str]) -> list[int]:
        return self.tokenizer.convert_tokens_to_ids(tokens)

    def ids_to_tokens(self, ids: list[int]) -> list[str]:
        return self.tokenizer.convert_ids_to_tokens(ids)
