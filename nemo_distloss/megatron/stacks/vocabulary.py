"""Finds how many columns of a model's output layer are tokens. The others pad it for TP, and are in no softmax."""

import sys

from megatron.core.models.common.language_module.language_module import LanguageModule

from nemo_distloss.megatron.stacks.instances import kept_on
from nemo_distloss.megatron.stacks.model import has_output_layer


def _of_the_stack(core: LanguageModule) -> int:
    """The model's config has the real size under NeMo and Bridge. Under Megatron-LM only the tokenizer has it."""
    tokenizer = getattr(sys.modules.get("megatron.training.global_vars"), "_GLOBAL_TOKENIZER", None)
    sizes = (getattr(each, "vocab_size", None) for each in (core.config, tokenizer))
    return min(next(filter(None, sizes), core.vocab_size), core.vocab_size)


def settle_vocabulary(core: LanguageModule, given: int | None) -> int | None:
    """The real vocabulary, or ``None`` for all the columns.

    A model keeps one size, so that the log-probs that are taken of it match those that it is trained on.
    """
    if not has_output_layer(core):
        return None
    size = kept_on(core, "vocab_size", lambda: given or _of_the_stack(core))
    if given not in (None, size):
        raise ValueError(
            f"vocab_size is {given}, and this model's softmax has already run over {size} columns. Give the same "
            "vocab_size to ForwardStep, model_log_probs and FusedHead, or their log-probs would not match."
        )
    return given or (size if size < core.vocab_size else None)
