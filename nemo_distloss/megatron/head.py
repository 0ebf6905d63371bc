"""Makes a Megatron language model hand over its prediction instead of running its own cross-entropy."""

import dataclasses
import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, Literal

from megatron.core.distributed import DistributedDataParallel
from megatron.core.models.common.language_module.language_module import LanguageModule
from torch import Tensor, nn

from nemo_distloss._console import note, warn
from nemo_distloss.kernels.interface import Summary
from nemo_distloss.megatron.instances import replacing_forward, replacing_loss
from nemo_distloss.megatron.main_grad import ForecastRecord, MainGrad, has_main_grad
from nemo_distloss.megatron.output_layer import masks_padding, obstacle_to_fusing, softcap_of
from nemo_distloss.megatron.wrappers import data_parallel_wrapper, language_model
from nemo_distloss.vocab.formula import SumFormula
from nemo_distloss.vocab.geometry import Vocab
from nemo_distloss.vocab.head import Head, LogitsHead
from nemo_distloss.vocab.linear_head import LinearHead
from nemo_distloss.vocab.plan import HeadOptions, Plan, Schedule, check_fused
from nemo_distloss.vocab.softmax import Softmax


class _SoftCappedHead(LinearHead):
    """For a layer that caps its logits. The kernels apply one cap, so a loss that adds another gets the logits."""

    softcap: float
    unfused: Callable[[], Head]

    def _summarize(self, labels: Tensor, softmax: Softmax) -> Summary:
        if softmax.softcap is not None:
            return self.unfused()._summarize(labels, softmax)
        return super()._summarize(labels, dataclasses.replace(softmax, softcap=self.softcap))

    def _sum(
        self, formula: SumFormula, labels: Tensor, softmax: Softmax, per_token: Sequence[Tensor]
    ) -> tuple[Tensor, Summary]:
        if softmax.softcap is not None:
            return self.unfused()._sum(formula, labels, softmax, per_token)
        return super()._sum(formula, labels, dataclasses.replace(softmax, softcap=self.softcap), per_token)


class FusedHead:
    """Inside ``with head.on(model)``, a model that is given labels returns a ``Head``, not losses.

    It takes labels of ``[batch, positions]``. When it is fused, its ``hidden`` holds the final hidden states, and
    under Megatron's DDP the weight's gradient goes straight into ``main_grad``. Outside the block, and without
    labels, the model is as it was.

    Args:
        vocab_size: The real vocabulary, if the model's is padded.
        fused: ``"auto"`` skips the output layer wherever that is right, and otherwise works from the logits
            and logs why. ``True`` raises instead, and ``False`` always uses the logits.
        schedule: As in ``linear_cross_entropy``. Naming one makes ``fused="auto"`` raise like ``True``.
        chunk_size: Likewise.
        skip_ignored: As in ``linear_cross_entropy``.
    """

    def __init__(
        self,
        vocab_size: int | None = None,
        fused: bool | Literal["auto"] = "auto",
        *,
        schedule: Schedule = "auto",
        chunk_size: int | None = None,
        skip_ignored: bool = True,
    ) -> None:
        self.vocab_size = Vocab(vocab_size).size
        self.fused = fused
        self.options = HeadOptions(schedule, chunk_size, skip_ignored)
        check_fused(fused, self.options)
        self._forecasts = ForecastRecord(is_proven=schedule == "chunk")
        self._said: set[str] = set()

    @property
    def skips_rows(self) -> bool:
        return bool(self.fused) and self.options.skip_ignored

    def _is_new(self, topic: str) -> bool:
        is_new = topic not in self._said
        self._said.add(topic)
        return is_new

    def _report(self, plan: Plan) -> None:
        if self._is_new(plan.schedule):
            note(
                f"The fused head uses schedule={plan.schedule!r}: "
                f"{plan.nbytes / 2**20:,.1f} MiB beyond the gradients, for {plan.rows:,} tokens."
            )

    def _decline(self, reason: str) -> None:
        """Work from the logits, unless the user has asked for something that only the fused head gives."""
        if self.fused != "auto":
            raise ValueError(f"fused_head=True is not possible here: {reason}")
        if self.options.schedule != "auto" or self.options.chunk_size is not None:
            raise ValueError(f"schedule and chunk_size need the fused head, which is not possible here: {reason}")
        if self._is_new("logits"):
            warn(f"The loss works from the logits, without the fused head: {reason}.")

    @contextmanager
    def on(self, model: nn.Module) -> Iterator[None]:
        core = language_model(model)
        with ExitStack() as stack:
            if core is not None and core.post_process and hasattr(core, "output_layer"):
                forward = partial(self._forward, core, data_parallel_wrapper(model), core.forward)
                stack.enter_context(replacing_forward(core, forward))
            yield

    def _forward(
        self,
        model: LanguageModule,
        ddp: DistributedDataParallel,
        forward: Callable[..., Any],
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        given = inspect.signature(forward).bind(*args, **kwargs).arguments | kwargs
        if given.get("labels") is None and given.get("lm_labels") is None:
            return forward(*args, **kwargs)
        if type(model).compute_language_model_loss is not LanguageModule.compute_language_model_loss:
            raise TypeError(f"{type(model).__name__} has its own compute_language_model_loss, which we would skip")
        obstacle = obstacle_to_fusing(model) if self.fused else None
        if obstacle:
            self._decline(obstacle)
        # Multi-token prediction asks for its extra layers' per-token losses first.
        extra_losses = list(range(model.config.mtp_num_layers if getattr(model, "mtp_process", False) else 0))
        fuses = bool(self.fused) and not obstacle
        size = self.vocab_size
        if is_masked := fuses and masks_padding(model):  # the head leaves those columns out instead
            size = min(size or model.vocab_size, model.tokenizer.vocab_size)
        project = partial(self._project, model, ddp, size)
        with (
            replacing_loss(model, partial(self._loss, model, extra_losses), is_masked),
            replacing_forward(model.output_layer, project) if fuses else nullcontext(),
        ):
            return forward(*args, **kwargs)

    def _project(
        self,
        model: LanguageModule,
        ddp: DistributedDataParallel,
        size: int | None,
        input_: Tensor,
        weight: Tensor | None = None,
        **options: Any,
    ) -> tuple[Head, Tensor | None]:
        layer = model.output_layer
        softcap = softcap_of(layer)
        used_weight = layer.weight if weight is None else weight
        head = (LinearHead if softcap is None else _SoftCappedHead)(
            input_.transpose(0, 1).to(used_weight.dtype),
            used_weight,
            None if layer.skip_bias_add else layer.bias,
            Vocab(size, layer.tp_group),
            self.options,
            sequence_dim=1,
            sequence_parallel=layer.sequence_parallel,
            new_sink=partial(MainGrad, used_weight, ddp, self._forecasts) if has_main_grad(used_weight) else None,
            report=self._report,
        )

        def unfused() -> Head:
            self._decline("the loss adds a softcap to that of the output layer")
            logits, _ = type(layer).forward(layer, input_, weight, **options)
            return self._from_logits(model, logits)

        if softcap is not None:
            vars(head).update(softcap=softcap, unfused=unfused)
        return head, layer.bias if layer.skip_bias_add else None

    def _from_logits(self, model: LanguageModule, logits: Tensor) -> Head:
        whole = logits.shape[-1] == model.vocab_size  # a layer that gathers its output
        return LogitsHead(logits.transpose(0, 1), Vocab(self.vocab_size, None if whole else model.pg_collection.tp))

    def _loss(
        self, model: LanguageModule, extra_losses: list[int], labels: Tensor, logits: Head | Tensor
    ) -> Head | Tensor:
        if isinstance(logits, Head):
            return logits
        head = self._from_logits(model, logits)
        if extra_losses:
            extra_losses.pop()
            return head.cross_entropy(labels, reduction="none")
        return head
