"""Wraps a model's ``forward`` for the length of a block, so that it returns a ``Head`` when it is given labels.

From Megatron-Core 0.18 the wrapper passes the head as the model's ``output_processor``. For earlier releases, and for
models that take no processor, it replaces the output layer's ``forward`` and the model's loss method.
"""

import copy
import inspect
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from megatron.core.models.common.language_module.language_module import LanguageModule
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from nemo_distloss.megatron.head.mtp import mtp_layers_of
from nemo_distloss.megatron.head.output_layer import (
    UNDER_FSDP,
    masks_padding,
    obstacle_to_fusing,
    takes_output_processor,
)
from nemo_distloss.megatron.head.prediction import Predictor
from nemo_distloss.megatron.stacks.instances import overridden
from nemo_distloss.megatron.stacks.model import fsdp_wrapper, is_hybrid
from nemo_distloss.vocab.head import Head
from nemo_distloss.vocab.head.logits import Logits


class Installation(ExitStack):
    """The head on one model. Leaving the block takes it off again."""

    def __init__(self, predictor: Predictor, should_fuse: bool, takes_mtp: bool) -> None:
        super().__init__()
        self.predictor = predictor
        self.core = core = predictor.core
        self.should_fuse = should_fuse
        self.takes_mtp = takes_mtp
        self.megatrons_mtp_layers = 0 if takes_mtp else mtp_layers_of(core)  # whose loss stays Megatron's own
        self.uses_processor = takes_output_processor(core) and not self.megatrons_mtp_layers
        self.fsdp = fsdp_wrapper(predictor.model)
        self.mtp_heads: list[Head] = []
        self._mtp_hidden: list[Tensor] = []
        self._held_for_fsdp: Logits | None = None
        if takes_mtp:
            self._keep_mtp_hidden_states()
        if self.fsdp is not None:
            self.enter_context(self.fsdp.register_forward_hook(self._after_fsdp))
        self.enter_context(overridden(core, forward=partial(self._forward, core.forward)))

    def _forward(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(forward).bind(*args, **kwargs).arguments | kwargs
        if given.get("labels") is None and given.get("lm_labels") is None:
            return forward(*args, **kwargs)
        if given.get("output_processor") is not None:
            raise ValueError("the model is given labels and an output_processor, whose place the head needs")
        run = self._with_processor if self.uses_processor else self._with_replaced_methods
        return run(partial(forward, *args, **kwargs), self._fuses())

    def _with_processor(self, forward: Callable[..., Any], fuses: bool) -> Any:
        def process(*, hidden_states: Tensor, output_weight: Tensor | None, **_: object) -> Head | Tensor:
            return self._finish(self.predictor.predict(hidden_states, output_weight, fuses), fuses)

        return forward(output_processor=process)

    def _with_replaced_methods(self, forward: Callable[..., Any], fuses: bool) -> Any:
        mtp_calls = iter(range(self.megatrons_mtp_layers))  # Megatron asks for each MTP layer's losses first

        def loss(labels: Tensor, logits: Head | Tensor) -> Head | Tensor:
            head = logits if isinstance(logits, Head) else self.predictor.from_logits(logits)
            if next(mtp_calls, None) is not None:
                return head.cross_entropy(labels, reduction="none")
            return self._finish(head, fuses)

        layer = self.core.output_layer
        with ExitStack() as stack:
            stack.enter_context(overridden(self.core, compute_language_model_loss=loss))
            if fuses:
                stack.enter_context(overridden(layer, forward=partial(self.predictor.instead_of, layer)))
            if fuses and masks_padding(self.core):  # without a tokenizer, NeMo's BERT leaves the logits alone
                stack.enter_context(overridden(self.core, tokenizer=None))
            return forward()

    def _fuses(self) -> bool:
        kind = type(self.core)
        if kind.compute_language_model_loss is not LanguageModule.compute_language_model_loss:
            raise TypeError(f"{kind.__name__} has its own compute_language_model_loss, which we would skip")
        if not self.should_fuse:
            return False
        if self.fsdp is not None:
            obstacle: str | None = UNDER_FSDP
        elif getattr(self.core.config, "mtp_num_layers", None) and not self.takes_mtp:
            obstacle = "multi-token prediction (mtp_num_layers) keeps Megatron's own loss"
        else:
            obstacle = obstacle_to_fusing(self.core, self.uses_processor)
        if obstacle:
            self.predictor.decline(obstacle)
        return not obstacle

    def _finish(self, head: Head, fuses: bool) -> Head | Tensor:
        if self.takes_mtp:
            self.mtp_heads[:] = self.predictor.predict_mtp(self._mtp_hidden, fuses)
        if self.fsdp is None:
            return head
        # FSDP starts its backward pass from the tensors in the model's output, and would not find those of a Head.
        assert isinstance(head.source, Logits)
        self._held_for_fsdp = head.source
        return head.source.logits

    def _after_fsdp(self, _: nn.Module, __: object, output: Any) -> Any:
        source = self._held_for_fsdp
        self._held_for_fsdp = None

        def restore(part: Any) -> Any:
            if source is None or not isinstance(part, Tensor) or part.shape != source.logits.shape:
                return part
            source.logits = part
            return Head(source)

        return output if source is None else tree_map(restore, output)

    def _keep_mtp_hidden_states(self) -> None:
        """Megatron takes the MTP loss before it calls an ``output_processor``, and no argument stops it.

        So the model, but none of its layers, gets a config without MTP layers.
        """
        core = self.core
        parts = 1 + mtp_layers_of(core)

        def keep(_: nn.Module, __: object, hidden_states: Tensor) -> Tensor:
            main, *self._mtp_hidden = hidden_states.chunk(parts)
            return main

        config = copy.copy(core.config)
        vars(config)["mtp_num_layers"] = None if is_hybrid(core) else 0
        block = core.mtp if core.mtp_process else core.decoder  # which passes on those of an earlier stage
        self.enter_context(block.register_forward_hook(keep))
        self.enter_context(overridden(core, config=config))
