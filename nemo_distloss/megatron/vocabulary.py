"""Finds how many columns of a model's output layer are tokens. The others pad it for TP, and are in no softmax."""

import sys
from itertools import chain

from megatron.core.models.common.language_module.language_module import LanguageModule

from nemo_distloss.megatron.instances import kept_on, of_megatrons_callers


def _of_the_stack(core: LanguageModule) -> int:
    """Megatron-LM's config has only the padded size, so its tokenizer is asked.

    The model's own config has the real one under NeMo, and under Bridge's model providers. With Bridge's model builders
    only the running loop's state has it.
    """
    tokenizer = getattr(sys.modules.get("megatron.training.global_vars"), "_GLOBAL_TOKENIZER", None)
    bridge_models = (state.cfg.model for state in of_megatrons_callers("global_state") if hasattr(state, "cfg"))
    sizes = (getattr(each, "vocab_size", None) for each in chain([core.config, tokenizer], bridge_models))
    return min(next(filter(None, sizes), core.vocab_size), core.vocab_size)


def settle_vocabulary(core: LanguageModule, given: int | None) -> int | None:
    """The real vocabulary, or ``None`` for all the columns.

    A model keeps one size, so that the log-probs that are taken of it match those that it is trained on.
    """
    size = kept_on(core, "vocab_size", lambda: given or _of_the_stack(core))
    if given not in (None, size):
        raise ValueError(
            f"vocab_size is {given}, and this model's softmax has already run over {size} columns. Give the same "
            "vocab_size to ForwardStep, model_log_probs and FusedHead, or their log-probs would not match."
        )
    return given or (size if size < core.vocab_size else None)
