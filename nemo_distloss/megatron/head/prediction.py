"""Turns a model's final hidden states into a ``Head``, with or without running its output layer."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from megatron.core.models.common.language_module.language_module import LanguageModule
from torch import Tensor, nn

from nemo_distloss.megatron.head.main_grad import GradScaleCheck, MainGrad, has_main_grad
from nemo_distloss.megatron.head.output_layer import masks_padding, output_scale, softcap_of
from nemo_distloss.megatron.stacks.model import data_parallel_wrapper, language_model
from nemo_distloss.vocab.geometry import Vocab
from nemo_distloss.vocab.head import Head
from nemo_distloss.vocab.head.fused import FusedLogits
from nemo_distloss.vocab.head.logits import Logits
from nemo_distloss.vocab.head.plan import HeadOptions, Plan
from nemo_distloss.vocab.head.source import LogitSource


@dataclass
class Predictor:
    """Hidden states and logits are Megatron's ``[positions, batch, ...]``."""

    model: nn.Module  # with its wrappers
    vocab_size: int | None
    options: HeadOptions
    scale_check: GradScaleCheck
    report: Callable[[Plan], None]
    decline: Callable[[str], None]

    def __post_init__(self) -> None:
        self.core: LanguageModule = language_model(self.model)
        self._fused_size = self.vocab_size
        if masks_padding(self.core):  # the head leaves those columns out instead
            self._fused_size = min(self.vocab_size or self.core.vocab_size, self.core.tokenizer.vocab_size)

    def predict(self, hidden: Tensor, weight: Tensor | None, fuses: bool) -> Head:
        """Either way the output layer's pre-hooks run, in which DDP waits for the weight."""
        layer = self.core.output_layer
        if not fuses:
            logits, _ = layer(hidden, weight=weight)
            scale = output_scale(self.core)
            return self.from_logits(logits if scale == 1 else logits * scale)
        stand_in = copy.copy(layer)  # it shares the layer's parameters and hooks
        stand_in.forward = partial(self.instead_of, stand_in)
        return stand_in(hidden, weight=weight)[0]

    def instead_of(
        self, layer: nn.Module, input_: Tensor, weight: Tensor | None = None, **options: Any
    ) -> tuple[Head, Tensor | None]:
        """What the output layer's ``forward`` returns, with a fused head for the logits."""
        output: Any = layer
        used_weight = output.weight if weight is None else weight
        hidden = input_.transpose(0, 1).to(used_weight.dtype)
        if (scale := output_scale(self.core)) != 1:  # such a layer has neither a bias nor a cap
            hidden = hidden * scale
        sink = partial(MainGrad, used_weight, data_parallel_wrapper(self.model), self.scale_check)

        def unfused() -> LogitSource:
            self.decline("the loss adds a softcap to that of the output layer")
            logits, _ = type(layer).forward(layer, input_, weight, **options)
            return self.from_logits(logits).source

        source = FusedLogits(
            hidden,
            used_weight,
            None if output.skip_bias_add else output.bias,
            Vocab(self._fused_size, output.tp_group),
            self.options,
            sequence_dim=1,
            sequence_parallel=output.sequence_parallel,
            wide_logits=getattr(layer, "output_dtype", None) == torch.float32,
            softcap=softcap_of(layer),
            unfused=unfused,
            new_sink=sink if has_main_grad(used_weight) else None,
            report=self.report,
        )
        return Head(source), output.bias if output.skip_bias_add else None

    def from_logits(self, logits: Tensor) -> Head:
        whole = logits.shape[-1] == self.core.vocab_size  # a layer that gathers its output
        group = None if whole else self.core.pg_collection.tp
        return Head(Logits(logits.transpose(0, 1), Vocab(self.vocab_size, group), sequence_dim=1))

    def predict_mtp(self, hidden_states: Sequence[Tensor], fuses: bool) -> list[Head]:
        """The heads of the MTP layers, which share the model's output layer."""
        core = self.core
        weight = core.shared_embedding_or_output_weight() if core.share_embeddings_and_output_weights else None
        if getattr(core.config, "mtp_detach_heads", False):
            weight = (core.output_layer.weight if weight is None else weight).detach()
        return [self.predict(hidden, weight, fuses) for hidden in hidden_states]
