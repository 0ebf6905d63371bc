"""Makes a Megatron language model hand over its prediction instead of running its own cross-entropy."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, Literal, TypeAlias

from megatron.core.models.common.language_module.language_module import LanguageModule
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from nemo_distloss._console import note, warn
from nemo_distloss.distributed.groups import rank_in
from nemo_distloss.megatron.instances import keeping_depths, replacing_forward, replacing_loss
from nemo_distloss.megatron.main_grad import ForecastRecord
from nemo_distloss.megatron.multi_token import depths_of
from nemo_distloss.megatron.output_layer import masks_padding, obstacle_to_fusing, takes_output_processor
from nemo_distloss.megatron.prediction import Predictor
from nemo_distloss.megatron.vocabulary import settle_vocabulary
from nemo_distloss.megatron.wrappers import forward_takes, fsdp_wrapper, groups_of, language_model
from nemo_distloss.vocab.geometry import Vocab
from nemo_distloss.vocab.head import Head
from nemo_distloss.vocab.logits_head import LogitsHead
from nemo_distloss.vocab.plan import HeadOptions, Plan, Schedule, check_fused

#: Gives the further arguments for a call of the model that has labels.
Arguments: TypeAlias = Callable[[], dict[str, Any]]

_PLACE_OF_LABELS = 4  # among the arguments of the models that take an output_processor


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
        self._forecasts = ForecastRecord(is_proven=schedule == "chunk")
        self._said: set[str] = set()

    @property
    def skips_rows(self) -> bool:
        return bool(self.fused) and self.options.skip_ignored

    def _says(self, topic: str, model: nn.Module) -> bool:
        """Each topic is said once, by the first rank of the last stage."""
        if topic in self._said:
            return False
        self._said.add(topic)
        groups = groups_of(model)
        return not rank_in(groups.tp) and not rank_in(groups.dp_cp)

    def _warn(self, model: nn.Module, message: str) -> None:
        if self._says(message, model):
            warn(message, on_this_rank=True)

    def _report(self, model: nn.Module, plan: Plan) -> None:
        if self._says(plan.schedule, model):
            note(
                f"The fused head uses schedule={plan.schedule!r}: "
                f"{plan.nbytes / 2**20:,.1f} MiB beyond the gradients, for {plan.rows:,} tokens."
            )

    def _decline(self, model: nn.Module, reason: str) -> None:
        """Work from the logits, unless the user has asked for something that only the fused head gives."""
        if self.fused != "auto":
            raise ValueError(f"fused_head=True is not possible here: {reason}")
        if self.options.schedule != "auto" or self.options.chunk_size is not None:
            raise ValueError(f"schedule and chunk_size need the fused head, which is not possible here: {reason}")
        self._warn(model, f"The loss works from the logits, without the fused head: {reason}.")

    def _vocabulary(self, core: LanguageModule) -> int | None:
        return settle_vocabulary(core, self.vocab_size)

    @contextmanager
    def on(self, model: nn.Module) -> Iterator[None]:
        with self._on(model):
            yield

    @contextmanager
    def _on(self, model: nn.Module, depth_heads: list[Head] | None = None, hooked: bool = True) -> Iterator[Arguments]:
        """Given a list, the model puts the heads of multi-token prediction there, and the caller trains on them.

        Unless it is ``hooked``, the caller must give the model the ``Arguments``.
        """
        core = language_model(model)
        if core is None or not core.post_process or not hasattr(core, "output_layer"):
            yield dict
            return
        messages = partial(self._report, model), partial(self._decline, model)
        predictor = Predictor(model, self._vocabulary(core), self.options, self._forecasts, *messages)
        with ExitStack() as stack:
            yield _HandOver(predictor, bool(self.fused), depth_heads).install(stack, hooked)


class _HandOver:
    """One placing of the head on a model: as its ``output_processor``, or else in place of two of its methods."""

    def __init__(self, predictor: Predictor, should_fuse: bool, depth_heads: list[Head] | None) -> None:
        self.predictor = predictor
        self.core = core = predictor.core
        self.should_fuse = should_fuse
        self.depth_heads = depth_heads
        self.takes_depths = depth_heads is not None
        self.megatrons_depths = 0 if self.takes_depths else depths_of(core)  # whose loss stays Megatron's own
        self.uses_processor = takes_output_processor(core) and not self.megatrons_depths
        self.fsdp = fsdp_wrapper(predictor.model)
        self._depths: list[Tensor] = []  # their hidden states, once the model has made them
        self._waiting: LogitsHead | None = None  # for its logits to pass FSDP's hooks
        self._was_hooked = False  # the call of the model that is under way

    def install(self, stack: ExitStack, hooked: bool) -> Arguments:
        core = self.core
        if self.takes_depths:
            stack.enter_context(keeping_depths(core, depths_of(core), self._depths))
        if self.fsdp is not None:
            stack.enter_context(self.fsdp.register_forward_hook(self._after_fsdp))
        if not self.uses_processor:
            stack.enter_context(replacing_forward(core, partial(self._forward, core.forward)))
            return dict
        if not hooked and forward_takes(self.predictor.model, "output_processor"):
            return self._arguments
        stack.enter_context(core.register_forward_pre_hook(self._add_processor, with_kwargs=True))
        stack.enter_context(core.decoder.register_forward_pre_hook(partial(self._if_not_hooked, stack)))
        return dict

    def _fuses(self) -> bool:
        kind = type(self.core)
        if kind.compute_language_model_loss is not LanguageModule.compute_language_model_loss:
            raise TypeError(f"{kind.__name__} has its own compute_language_model_loss, which we would skip")
        if not self.should_fuse:
            return False
        if self.fsdp is not None:
            obstacle: str | None = "FSDP frees the weight after the layer"
        elif getattr(self.core.config, "mtp_num_layers", None) and not self.takes_depths:
            obstacle = "multi-token prediction (mtp_num_layers) keeps Megatron's own loss"
        else:
            obstacle = obstacle_to_fusing(self.core, self.uses_processor)
        if obstacle:
            self.predictor.decline(obstacle)
        return not obstacle

    def _finish(self, head: Head, fuses: bool) -> Head | Tensor:
        if self.depth_heads is not None:
            self.depth_heads[:] = self.predictor.predict_depths(self._depths, fuses)
        if self.fsdp is None:
            return head
        # FSDP starts its backward pass from the tensors in the model's output, and would not find those of a Head.
        assert isinstance(head, LogitsHead)
        self._waiting = head
        return head.logits

    def _after_fsdp(self, _: nn.Module, __: object, output: Any) -> Any:
        head = self._waiting
        self._waiting = None
        if head is None:
            return output

        def restore(part: Any) -> Any:
            if not isinstance(part, Tensor) or part.shape != head.logits.shape:
                return part
            head.logits = part
            return head

        return tree_map(restore, output)

    # From Megatron-Core 0.18

    def _add_processor(self, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._was_hooked = True
        labels = args[_PLACE_OF_LABELS] if len(args) > _PLACE_OF_LABELS else kwargs.get("labels")
        if labels is None:
            return None
        if kwargs.get("output_processor") is not None:
            raise ValueError("the model is given labels and an output_processor, whose place the head needs")
        return args, kwargs | self._arguments()

    def _if_not_hooked(self, stack: ExitStack, *_: object) -> None:
        """A direct call of the model's ``forward`` has no processor, and would end in Megatron's own loss."""

        def loss(_: Tensor, logits: Tensor) -> Head | Tensor:
            if self._fuses():
                self.predictor.decline("the model's forward is called directly, past its hooks")
            return self._finish(self.predictor.from_logits(logits), fuses=False)

        if not self._was_hooked:
            stack.enter_context(replacing_loss(self.core, loss, masks_padding=False))
        self._was_hooked = False

    def _arguments(self) -> dict[str, Any]:
        return {"output_processor": partial(self._process, self._fuses())}

    def _process(
        self, fuses: bool, *, hidden_states: Tensor, output_weight: Tensor | None, **_: object
    ) -> Head | Tensor:
        return self._finish(self.predictor.predict(hidden_states, output_weight, fuses), fuses)

    # Before that, and for BERT

    def _forward(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(forward).bind(*args, **kwargs).arguments | kwargs
        if given.get("labels") is None and given.get("lm_labels") is None:
            return forward(*args, **kwargs)
        fuses = self._fuses()
        layer = self.core.output_layer
        asked_first = iter(range(self.megatrons_depths))  # Megatron asks for each depth's per-token losses first

        def loss(labels: Tensor, logits: Head | Tensor) -> Head | Tensor:
            head = logits if isinstance(logits, Head) else self.predictor.from_logits(logits)
            if next(asked_first, None) is not None:
                return head.cross_entropy(labels, reduction="none")
            return self._finish(head, fuses)

        with (
            replacing_loss(self.core, loss, fuses and masks_padding(self.core)),
            replacing_forward(layer, partial(self.predictor.instead_of, layer)) if fuses else nullcontext(),
        ):
            return forward(*args, **kwargs)
