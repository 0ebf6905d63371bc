"""What ``test_transformers_5`` runs under transformers 4, given a folder and a text."""

import json
import sys
from pathlib import Path

import tokenizers
import torch
import transformers

from nemo_distloss.data.tokens.tokenizer import TextTokenizer, bytes_to_unicode
from nemo_distloss.models.export.tokenizer import save_tokenizer
from nemo_distloss.models.family import loadable_families
from nemo_distloss.models.hub.load import Weights
from nemo_distloss.models.hub.tokenizer_files import open_tokenizer
from tests.data import marking


def _byte_pairs(folder, kind):
    symbols = [*bytes_to_unicode().values(), "12", "pl", "Ġpl"]
    (folder / "vocab.json").write_text(json.dumps({symbol: n for n, symbol in enumerate(symbols)}))
    (folder / "merges.txt").write_text("#version: 0.2\n1 2\np l\nĠ pl\n")
    return kind(str(folder / "vocab.json"), str(folder / "merges.txt"))


def _cases(scratch):
    """Each family, with a tokenizer whose rules are not those that transformers 5 would take for it."""
    with_digits = _byte_pairs(scratch, transformers.GPT2TokenizerFast)
    steps = [tokenizers.pre_tokenizers.Digits(True), tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)]
    with_digits.backend_tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Sequence(steps)
    marking.save_tokenizer(scratch / "marking")
    for family in loadable_families().values():
        yield family, "words", TextTokenizer("words", encoder=family.encoder).tokenizer
        yield family, "bytes", TextTokenizer("bytes", encoder=family.encoder).tokenizer
        yield family, "digits", with_digits
        yield family, "llama", transformers.LlamaTokenizerFast.from_pretrained(scratch / "marking")
        yield family, "qwen", _byte_pairs(scratch, transformers.Qwen2TokenizerFast)


def main(folder, text):
    found = {"exported": {}, "loaded": {}}
    for family, name, tokenizer in _cases(folder):
        out = folder / f"{family.model_type}-{name}"
        transformers.AutoConfig.for_model(family.model_type).save_pretrained(out)
        save_tokenizer(tokenizer, family, out)
        found["exported"][out.name] = tokenizer.encode(text)
        for opened in (transformers.AutoTokenizer.from_pretrained(out), open_tokenizer(str(out))):
            assert opened.encode(text) == tokenizer.encode(text), out
    for saved in folder.glob("tokenizer-of-5-*"):
        tokenizer = open_tokenizer(str(saved))
        found["loaded"][saved.name] = [tokenizer.encode(text), sorted(tokenizer.all_special_tokens)]
    for saved in folder.glob("model-of-5-*"):
        weights = Weights(str(saved))
        experts = [weights.get(f"decoder.layers.mlp.experts.experts.linear_fc{n}.weight", (1, 2)) for n in (1, 2)]
        torch.save([*experts, weights.get("decoder.layers.mlp.router.weight", (1,))], saved / "read.pt")
    (folder / "found.json").write_text(json.dumps(found))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
