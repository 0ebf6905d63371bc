"""Puts the fused head in the place of a model's output layer, for the length of one of verl's forward steps.

verl transposes the layer's result and converts it, and under MTP runs its own copy of the model's last stage. So the
layer returns logits without any column, and its ``Head`` is held here until whoever has those logits takes it.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from nemo_distloss.megatron.head.main_grad import GradScaleCheck
from nemo_distloss.megatron.head.output_layer import obstacle_to_fusing
from nemo_distloss.megatron.head.prediction import Predictor
from nemo_distloss.megatron.stacks.instances import overridden
from nemo_distloss.megatron.stacks.model import RELEASE, language_model
from nemo_distloss.megatron.stacks.settings import refused_step_settings
from nemo_distloss.vocab.geometry import IGNORE_INDEX
from nemo_distloss.vocab.head import Head
from nemo_distloss.vocab.head.plan import HeadOptions

_MTP_SETTINGS = ("mtp_kl_loss_weight", "mtp_loss_early_backward")


def obstacles_in_model(model: nn.Module, trains_mtp: bool) -> Iterator[str]:
    """Why the head cannot be fused on this stage."""
    core = language_model(model)
    if core is None:
        yield "the model is no plain language model, as a multimodal one is not"
        return
    yield from refused_step_settings(core.config)
    if trains_mtp:
        if RELEASE in ((0, 19), (0, 20)):
            yield "MTP is trained, and Megatron-Core 0.19 and 0.20 take its acceptance rate from the logits"
        yield from (f"{name} is set" for name in _MTP_SETTINGS if getattr(core.config, name, None))
    if core.post_process and (obstacle := obstacle_to_fusing(core, has_processor=False)):
        yield obstacle


def _decline(reason: str) -> NoReturn:
    raise ValueError(f"nemo_distloss.verl cannot fuse the head: {reason}")


class HeldHeads:
    """The heads of one forward pass: those of the MTP layers, if they are trained, and then the model's own."""

    def __init__(self, model: nn.Module, vocab_size: int, options: HeadOptions) -> None:
        self.core = language_model(model)
        self._predictor = Predictor(model, vocab_size, options, GradScaleCheck(False), lambda _: None, _decline)
        self._held: list[Head] = []

    @contextmanager
    def installed(self) -> Iterator[None]:
        with (
            overridden(self.core.output_layer, forward=self._hold),
            overridden(self.core, compute_language_model_loss=self._mtp_losses),
            self.core.register_forward_pre_hook(self._mask_mtp_labels, with_kwargs=True),
        ):
            yield

    def take(self) -> Head:
        (head,) = self._held
        self._held.clear()
        return head

    def _hold(self, input_: Tensor, weight: Tensor | None = None, **options: Any) -> tuple[Tensor, None]:
        head, _ = self._predictor.instead_of(self.core.output_layer, input_, weight, **options)
        self._held.append(head)
        rows, positions = head.shape
        return input_.new_empty(positions, rows, 0), None

    def _mask_mtp_labels(self, _: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        """Megatron shifts the labels along with their mask, and gives the loss only the labels.

        In inference verl still asks for the MTP loss, and nothing reads it.
        """
        if kwargs.get("labels") is None:
            return args, kwargs
        is_read = self.core.training or torch.is_grad_enabled()
        labels = torch.where((kwargs["loss_mask"] != 0) & is_read, kwargs["labels"], IGNORE_INDEX)
        return args, kwargs | {"labels": labels}

    def _mtp_losses(self, labels: Tensor, _: Tensor, return_argmax: bool = False) -> Tensor | tuple[Tensor, Tensor]:
        """What ``compute_language_model_loss`` returns. Megatron has the argmax as ``[positions, rows]``."""
        losses, argmax = self.take().cross_entropy_and_argmax(labels)
        return (losses, argmax.T) if return_argmax else losses
