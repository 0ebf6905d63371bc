"""A tokenizer like Llama 2's: it adds BOS, and marks the start of a text as a word's start."""

import string

import tokenizers
import transformers

from nemo_distloss.data.module import Tokenizer

MERGES = [("p", "l"), ("u", "m"), ("pl", "um"), ("▁", "plum"), ("▁", "a"), ("a", "a"), ("aa", "aa"), ("\n", "\n")]
SPECIAL = ["<s>", "</s>", "<|end|>", "<|user|>", "<|assistant|>", "<|system|>", "<|tool|>"]
TEMPLATE = (
    "{{ bos_token }}{% if tools %}{{ tools | tojson }}{% endif %}"
    "{% for m in messages %}<|{{ m.role }}|>\n{{ m.name ~ ': ' if m.name }}{{ m.content or '' }}"
    "{{ m.tool_calls | tojson if 'tool_calls' in m }}{{ m.extraField }}<|end|>{{ '\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{{ '\n' }}{% endif %}"
)


def save_tokenizer(folder, template=TEMPLATE):
    pieces = ["<unk>", *SPECIAL, "▁", *sorted(set(string.printable[:97]) - {" "}), *map("".join, MERGES)]
    core = tokenizers.Tokenizer(tokenizers.models.BPE({p: n for n, p in enumerate(pieces)}, MERGES, unk_token="<unk>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    core.decoder = tokenizers.decoders.Metaspace(prepend_scheme="never")
    core.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    core.add_special_tokens(SPECIAL)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>")
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    return tokenizer


def marking(tmp_path, template=TEMPLATE):
    save_tokenizer(tmp_path / "tokenizer", template)
    return Tokenizer(str(tmp_path / "tokenizer"))
