"""Makes a Megatron language model hand over its prediction instead of running its own cross-entropy."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Literal

from torch import nn

from nemo_distloss._console import note, warn
from nemo_distloss.distributed.groups import rank_in
from nemo_distloss.megatron.head.install import Installation
from nemo_distloss.megatron.head.main_grad import GradScaleCheck
from nemo_distloss.megatron.head.prediction import Predictor
from nemo_distloss.megatron.stacks.model import groups_of, has_output_layer, language_model
from nemo_distloss.megatron.stacks.vocabulary import settle_vocabulary
from nemo_distloss.vocab.geometry import Vocab
from nemo_distloss.vocab.head import Head
from nemo_distloss.vocab.head.plan import HeadOptions, Plan, Schedule, check_fused


class FusedHead:
    """Inside ``with head.on(model)``, a model that is given labels returns a ``Head``, not losses.

    It takes labels of ``[batch, positions]``. When it is fused, its ``hidden`` holds the final hidden states, and
    under Megatron's DDP the weight's gradient goes straight into ``main_grad``. Outside the block, and without
    labels, the model is as it was.

    Args:
        vocab_size: The real vocabulary. ``None`` is the size that the model has been run with before, else its
            config's ``vocab_size``, else that of Megatron-LM's tokenizer, else all the columns of the output layer.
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
        self._scale_check = GradScaleCheck(is_proven=schedule == "chunk")
        self._said: set[str] = set()

    @property
    def skips_rows(self) -> bool:
        return bool(self.fused) and self.options.skip_ignored

    @property
    def must_fuse(self) -> bool:
        """The user has asked for something that only the fused head gives."""
        return self.fused is True or self.options.schedule != "auto" or self.options.chunk_size is not None

    def _says(self, topic: str, model: nn.Module) -> bool:
        """Each topic is said once, by the first rank of the last stage."""
        if topic in self._said:
            return False
        self._said.add(topic)
        groups = groups_of(model)
        return not rank_in(groups.tp) and not rank_in(groups.dp_cp)

    def warn_once(self, model: nn.Module, message: str) -> None:
        if self._says(message, model):
            warn(message, on_this_rank=True)

    def _report(self, model: nn.Module, plan: Plan) -> None:
        if self._says(plan.schedule, model):
            note(
                f"The fused head uses schedule={plan.schedule!r}: "
                f"{plan.nbytes / 2**20:,.1f} MiB beyond the gradients, for {plan.rows:,} tokens."
            )

    def _decline(self, model: nn.Module, reason: str) -> None:
        """Work from the logits, unless the head must fuse."""
        if self.fused != "auto":
            raise ValueError(f"fused_head=True is not possible here: {reason}")
        if self.must_fuse:
            raise ValueError(f"schedule and chunk_size need the fused head, which is not possible here: {reason}")
        self.warn_once(model, f"The loss works from the logits, without the fused head: {reason}.")

    @contextmanager
    def on(self, model: nn.Module) -> Iterator[None]:
        """Put the head on the model for the length of the block."""
        with self.installed(model, settle_vocabulary(language_model(model), self.vocab_size)):
            yield

    @contextmanager
    def installed(self, model: nn.Module, vocab_size: int | None, takes_mtp: bool = False) -> Iterator[list[Head]]:
        """With ``takes_mtp``, the model takes no MTP loss, and the yielded list gets the heads of its MTP layers."""
        if not has_output_layer(language_model(model)):
            yield []
            return
        messages = partial(self._report, model), partial(self._decline, model)
        predictor = Predictor(model, vocab_size, self.options, self._scale_check, *messages)
        with Installation(predictor, bool(self.fused), takes_mtp) as installation:
            yield installation.mtp_heads
