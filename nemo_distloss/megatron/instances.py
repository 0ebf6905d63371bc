"""Everything that we set on an instance of Megatron's or NeMo's. No class or module is ever patched."""

import copy
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.distributed import DistributedDataParallel
from megatron.core.optimizer import Float16OptimizerWithFloat16Params, MegatronOptimizer
from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer
from megatron.core.transformer.moe.moe_layer import BaseMoELayer
from megatron.core.transformer.transformer_layer import TransformerLayer
from torch import Tensor, nn
from torch.utils.data import DataLoader

from nemo_distloss.megatron.moe import MegatronMoe
from nemo_distloss.megatron.wrappers import is_hybrid, language_model


@contextmanager
def _overridden(instance: object, **values: object) -> Iterator[None]:
    """Shadow attributes on one instance, for the length of the block."""
    attributes = vars(instance)
    before = {name: attributes[name] for name in values if name in attributes}
    attributes.update(values)
    try:
        yield
    finally:
        for name in values:
            del attributes[name]
        attributes.update(before)


# On a model


def replacing_forward(module: nn.Module, forward: Callable[..., object]) -> AbstractContextManager[None]:
    """Its hooks still run, so DDP's pre-hook still waits for the weight."""
    return _overridden(module, forward=forward)


def replacing_loss(model: nn.Module, loss: Callable[..., object], masks_padding: bool) -> AbstractContextManager[None]:
    """NeMo's BERT masks the logits past its tokenizer's vocabulary, unless it has no tokenizer."""
    return _overridden(model, compute_language_model_loss=loss, **({"tokenizer": None} if masks_padding else {}))


@contextmanager
def keeping_depths(model: Any, depths: int, kept: list[Tensor]) -> Iterator[None]:
    """Inside the block the model puts each MTP depth's hidden states in ``kept``, and takes no loss of them.

    Megatron takes that loss before it calls an ``output_processor``, and no argument stops it. So the model, but none
    of its layers, gets a config without depths.
    """

    def keep(_: nn.Module, __: object, hidden_states: Tensor) -> Tensor:
        main, *kept[:] = hidden_states.chunk(1 + depths)
        return main

    config = copy.copy(model.config)
    vars(config)["mtp_num_layers"] = None if is_hybrid(model) else 0
    block = model.mtp if model.mtp_process else model.decoder  # which passes on those of an earlier stage
    with block.register_forward_hook(keep), _overridden(model, config=config):
        yield


def call_as_each_step_starts(model: nn.Module, action: Callable[[], None]) -> None:
    """Megatron's schedules tell a model of a step's first micro-batch."""
    if original := getattr(type(model), "set_is_first_microbatch", None):

        def set_is_first_microbatch() -> None:
            action()
            original(model)

        vars(model)["set_is_first_microbatch"] = set_is_first_microbatch


def _pass_padding_on(layer: TransformerLayer, _: object, arguments: dict[str, Any]) -> None:
    layer.mlp.padding_mask = arguments.get("context_mask")


def routing_without(padding_mask: Tensor, model: nn.Module) -> AbstractContextManager[None]:
    """Inside the block, our MoE layers route none of these ``[batch, positions]``.

    Megatron-Core 0.15 has no argument for the mask, so it travels as the decoder's ``context_mask``, which a GPT does
    not use. Being an argument of each layer, it is kept with its micro-batch for a layer that is recomputed.
    """
    decoder = language_model(model).decoder
    layers = [layer for layer in decoder.layers if isinstance(getattr(layer, "mlp", None), MegatronMoe)]
    if not layers:
        if any(isinstance(getattr(layer, "mlp", None), BaseMoELayer) for layer in decoder.layers):
            warnings.warn(
                "The model takes no padding_mask (none does before 0.16), so Megatron's MoE layers route padding.",
                stacklevel=1,
            )
        return nullcontext()
    for layer in layers:
        if layer.recompute_mlp:
            raise ValueError("recomputing 'mlp' would lose the batch's padding_mask: put 'moe' in recompute_modules")
        if _pass_padding_on not in layer._forward_pre_hooks.values():
            layer.register_forward_pre_hook(_pass_padding_on, with_kwargs=True)
    return replacing_forward(decoder, partial(decoder.forward, context_mask=padding_mask))


# On DDP and its weights


def guard_of(weight: Tensor) -> Any:
    return getattr(weight, "backward_guard", None)


@contextmanager
def guarding(
    weight: Tensor,
    guard: object,
    ddp: DistributedDataParallel,
    refuse: Callable[..., None],
    release: Callable[[], None],
) -> Iterator[None]:
    """Inside the block, DDP calls ``refuse`` instead of reducing the gradients, and ``release`` before zeroing them."""

    def zero_grad_buffer(original: Callable[..., None], *args: object, **kwargs: object) -> None:
        release()
        original(*args, **kwargs)

    with ExitStack() as stack:
        stack.enter_context(_overridden(weight, backward_guard=guard))
        if ddp is not None:
            zero = partial(zero_grad_buffer, ddp.zero_grad_buffer)
            stack.enter_context(_overridden(ddp, finish_grad_sync=refuse, zero_grad_buffer=zero))
        yield


def show_ddp_a_gradient(weight: Tensor) -> None:
    """With overlapped reduction, DDP's hook asserts that it got a gradient, and autograd may have none for it.

    Only then does it get a zero that takes no memory, and the flag that makes it skip the addition. The flag is
    put back at once: left on, it would discard what a tied embedding or a plain layer sends later in the step.
    """
    with torch.enable_grad():
        accumulator = torch.autograd.graph.get_gradient_edge(weight).node
    changes = ExitStack()

    def before(grads: tuple[Tensor | None, ...]) -> None:
        if grads[0] is None and weight.grad is None:
            weight.grad = weight.new_zeros(()).expand_as(weight)
            changes.callback(setattr, weight, "grad", None)
            changes.enter_context(_overridden(weight, grad_added_to_main_grad=True))

    changes.callback(accumulator.register_prehook(before).remove)
    changes.callback(accumulator.register_hook(lambda *_: changes.close()).remove)  # it runs after DDP's


# On a 16-bit optimizer


def _give_masters(optimizer: Float16OptimizerWithFloat16Params) -> None:
    """The plain optimizer counts only the parameters that have a master copy, so make that all of them."""
    for number, group in enumerate(optimizer.optimizer.param_groups):
        plain = optimizer.fp32_from_fp32_groups[number]
        for index, parameter in enumerate(group["params"]):
            if any(parameter is other for other in plain):
                group["params"][index] = parameter.main_param = master = parameter.detach().clone()
                tensor_parallel.copy_tensor_model_parallel_attributes(master, parameter)
                if parameter in optimizer.optimizer.state:
                    optimizer.optimizer.state[master] = optimizer.optimizer.state.pop(parameter)
                optimizer.float16_groups[number].insert(index, parameter)
                optimizer.fp32_from_float16_groups[number].insert(index, master)
                optimizer._dummy_overflow_buf = None  # the fused copy that this selects takes one dtype
        plain.clear()


def _renumber(optimizer: DistributedOptimizer) -> None:
    """The distributed one numbers the parameters, and only then moves the fp32 ones to the front."""
    for number, (wide, narrow) in enumerate(
        zip(optimizer.model_fp32_groups, optimizer.model_float16_groups, strict=True)
    ):
        for index, parameter in enumerate([*wide, *narrow]):
            optimizer.model_param_group_index_map[parameter] = number, index


def prepare_optimizer(optimizer: MegatronOptimizer) -> None:
    """Call it once on a Megatron optimizer, before a checkpoint is loaded or saved.

    Both 16-bit optimizers find a parameter's state by its position, and miscount if some are fp32, as our gate is.
    """
    for part in getattr(optimizer, "chained_optimizers", [optimizer]):
        if isinstance(part, Float16OptimizerWithFloat16Params) and not part.is_stub_optimizer:
            _give_masters(part)
        elif isinstance(part, DistributedOptimizer) and hasattr(part, "model_fp32_groups"):  # not a stub, nor FSDP
            _renumber(part)


# On NeMo's objects


def set_loss_reduction(chunks: Sequence[nn.Module], stage: str, reduction: nn.Module) -> None:
    for chunk in chunks:
        setattr(chunk, f"_{stage}_loss_reduction", reduction)
        if getattr(chunk, f"{stage}_loss_reduction") is not reduction:
            raise TypeError(f"{type(chunk).__name__}.{stage}_loss_reduction ignores _{stage}_loss_reduction")


def change_loaders(strategy: Any, change: Callable[[DataLoader[Any]], DataLoader[Any]]) -> None:
    """Each data loader passes through ``change`` before NeMo's strategy gives it a sampler."""
    vars(strategy)["process_dataloader"] = lambda loader: type(strategy).process_dataloader(strategy, change(loader))
