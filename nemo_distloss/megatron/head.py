"""Makes a Megatron language model hand over its prediction instead of running its own cross-entropy."""

import inspect
import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, Literal

import torch
from megatron.core.models.common.language_module.language_module import LanguageModule
from megatron.core.tensor_parallel import ColumnParallelLinear
from torch import Tensor, nn

from nemo_distloss._checks import check_choice
from nemo_distloss._console import note
from nemo_distloss.vocab.geometry import Vocab
from nemo_distloss.vocab.head import Head, LogitsHead
from nemo_distloss.vocab.linear_head import LinearHead


def language_model(model: Any) -> Any:
    """The Megatron model inside wrappers such as DDP and ``Float16Module``, or ``None``."""
    while model is not None and not isinstance(model, LanguageModule):
        model = getattr(model, "module", None)
    return model


@contextmanager
def overridden(instance: Any, name: str, value: Any) -> Iterator[None]:
    """Shadow a method on one instance, for the length of the block."""
    attributes = vars(instance)
    before = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        del attributes[name]
        attributes.update(before)


def _obstacle(model: Any) -> str | None:
    """Why the output layer cannot be skipped, if anything stands in the way."""
    layer, config = model.output_layer, model.config
    steps = [getattr(type(model), name) for name in ("forward", "_postprocess") if hasattr(model, name)]
    foreign = any(not step.__module__.startswith(("megatron.core.", "nemo_distloss.")) for step in steps)
    obstacles = {
        f"the output layer is adapted or subclassed ({type(layer).__name__})": type(layer) is not ColumnParallelLinear,
        "the output layer's forward is hooked or replaced": layer._forward_hooks or "forward" in vars(layer),
        f"{type(model).__name__} has its own forward, which may use the logits": foreign,
        "multi-token prediction is on (mtp_num_layers)": getattr(config, "mtp_num_layers", None),
        "weight gradients are deferred (defer_embedding_wgrad_compute)": config.defer_embedding_wgrad_compute,
        "FSDP frees the weight after the layer": any(
            getattr(config, flag, False) for flag in ("use_megatron_fsdp", "use_custom_fsdp")
        ),
    }
    return next((reason for reason, present in obstacles.items() if present), None)


def _saves_memory(head: LinearHead) -> bool:
    """Compare bytes for each column: logits and two gradients, against one chunk and an fp32 gradient."""
    rows, size = torch.Size(head.shape).numel(), head.product_dtype.itemsize
    width = head.weight.shape[1] if head.weight.requires_grad and torch.is_grad_enabled() else 0
    return min(rows, head.chunk_size) * size + width * head.dtype.itemsize <= (2 * rows + width) * size


def _add_to_main_grad(weight: Any, sole_path: bool, grad: Tensor) -> Tensor:
    """DDP's hook still has to see a gradient, so autograd gets a placeholder.

    The flag makes the hook discard ``weight.grad`` for the rest of the step. That is safe only if nothing
    arrives there: no tied embedding's gradient, and none from a micro-batch that ran the plain layer.
    """
    weight.main_grad.add_(grad)
    if not sole_path:
        return torch.zeros_like(weight)
    weight.grad_added_to_main_grad = True
    return torch.empty_like(weight)


class FusedHead:
    """Inside ``with head.on(model)``, a model that is given labels returns its prediction, not losses.

    The prediction has the methods ``cross_entropy(labels, ...)`` and ``token_log_probs(labels, ...)``, with
    labels of ``[batch, positions]``. When it is fused, its ``hidden`` holds the final hidden states. Outside
    the block, and without labels, the model is as it was.

    Args:
        vocab_size: The real vocabulary, if the model's is padded.
        fused: ``"auto"`` skips the output layer where that is right and saves memory, and otherwise works
            from the logits and logs why. ``True`` raises instead, and ``False`` always uses the logits.
    """

    def __init__(self, vocab_size: int | None = None, fused: bool | Literal["auto"] = "auto") -> None:
        check_choice("fused_head", fused, ("auto", True, False))
        self.vocab_size, self.fused = Vocab(vocab_size).size, fused
        self._explained = False

    def _explain(self, reason: str) -> None:
        if not self._explained:
            self._explained = True
            note(f"The loss works from the logits, without the fused head: {reason}.", logging.WARNING)

    @contextmanager
    def on(self, model: nn.Module) -> Iterator[None]:
        core = language_model(model)
        with ExitStack() as stack:
            if core is not None and core.post_process and hasattr(core, "output_layer"):
                stack.enter_context(overridden(core, "forward", partial(self._forward, core, core.forward)))
            yield

    def _forward(self, model: Any, forward: Any, *args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(forward).bind(*args, **kwargs).arguments | kwargs
        if given.get("labels") is None and given.get("lm_labels") is None:
            return forward(*args, **kwargs)
        if type(model).compute_language_model_loss is not LanguageModule.compute_language_model_loss:
            raise TypeError(f"{type(model).__name__} has its own compute_language_model_loss, which we would skip")
        obstacle, layer = _obstacle(model) if self.fused else None, model.output_layer
        if obstacle and self.fused != "auto":
            raise ValueError(f"fused_head=True is not possible here: {obstacle}")
        # Multi-token prediction asks for its extra layers' per-token losses first.
        extra_losses = list(range(model.config.mtp_num_layers if getattr(model, "mtp_process", False) else 0))
        with ExitStack() as stack:
            stack.enter_context(
                overridden(model, "compute_language_model_loss", partial(self._loss, model, extra_losses))
            )
            if obstacle:
                self._explain(obstacle)
            elif self.fused:  # only forward is replaced, so DDP's pre-hook still waits for the weight
                stack.enter_context(overridden(layer, "forward", partial(self._project, layer)))
            return forward(*args, **kwargs)

    def _project(self, layer: Any, input_: Tensor, weight: Any = None, **options: Any) -> tuple[Any, Any]:
        sole_path = weight is None and layer.gradient_accumulation_fusion
        weight = layer.weight if weight is None else weight
        under_ddp = hasattr(weight, "main_grad") and hasattr(weight, "grad_added_to_main_grad")
        head = LinearHead(
            input_.transpose(0, 1).to(weight.dtype),
            weight,
            None if layer.skip_bias_add else layer.bias,
            Vocab(self.vocab_size, layer.tp_group),
            sequence_dim=1 if layer.sequence_parallel else None,
            weight_grad_hook=partial(_add_to_main_grad, weight, sole_path) if under_ddp else None,
        )
        if self.fused == "auto" and not _saves_memory(head):
            self._explain("with so few tokens in a micro-batch it would not save memory")
            return type(layer).forward(layer, input_, weight, **options)
        return head, layer.bias if layer.skip_bias_add else None

    def _loss(self, model: Any, extra_losses: list[int], labels: Tensor, logits: Any) -> Head | Tensor:
        if isinstance(logits, Head):
            return logits
        whole = logits.shape[-1] == model.vocab_size  # a layer that gathers its output
        head = LogitsHead(logits.transpose(0, 1), Vocab(self.vocab_size, None if whole else "auto"))
        if extra_losses:
            extra_losses.pop()
            return head.cross_entropy(labels, reduction="none")
        return head
