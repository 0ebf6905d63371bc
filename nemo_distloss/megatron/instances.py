"""Everything that we set on an instance of Megatron's or NeMo's. No class or module is ever patched."""

import copy
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
from megatron.core import tensor_parallel
from megatron.core.distributed import DistributedDataParallel
from megatron.core.optimizer import Float16OptimizerWithFloat16Params, MegatronOptimizer
from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.transformer_layer import TransformerLayer
from torch import Tensor, nn
from torch.utils.data import DataLoader

from nemo_distloss.megatron.moe_inputs import from_layer_arguments
from nemo_distloss.megatron.wrappers import RELEASE, is_hybrid

_Value = TypeVar("_Value")
_kept: WeakKeyDictionary[nn.Module, dict[str, Any]] = WeakKeyDictionary()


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


def kept_on(model: nn.Module, name: str, first: Callable[[], _Value]) -> _Value:
    """The value that ``first`` gave the first time. It is kept for as long as the model lives."""
    values = _kept.setdefault(model, {})
    if name not in values:
        values[name] = first()
    return values[name]


def call_as_each_step_starts(model: nn.Module, action: Callable[[], None]) -> None:
    """Megatron's schedules tell a model of a step's first micro-batch."""
    if original := getattr(type(model), "set_is_first_microbatch", None):

        def set_is_first_microbatch() -> None:
            action()
            original(model)

        vars(model)["set_is_first_microbatch"] = set_is_first_microbatch


def of_megatrons_callers(name: str) -> Iterator[Any]:
    """A variable of each function of Megatron's that is now running, where it offers no other way to an object."""
    for frame, _ in traceback.walk_stack(None):
        if frame.f_globals.get("__name__", "").startswith("megatron.") and name in frame.f_code.co_varnames:
            yield frame.f_locals.get(name)


def _pass_inputs_on(layer: TransformerLayer, _: object, arguments: dict[str, Any]) -> None:
    has_context = not isinstance(layer.cross_attention, IdentityOp)
    context_mask = None if has_context else arguments.get("context_mask")
    layer.mlp.inputs = from_layer_arguments(context_mask, arguments.get("packed_seq_params"))
    if layer.recompute_mlp:  # the layer would call it again without them
        layer.recompute_mlp = False
        layer.mlp.recomputes = True


def pass_inputs_to_mlp(layer: TransformerLayer) -> None:
    if _pass_inputs_on not in layer._forward_pre_hooks.values():
        layer.register_forward_pre_hook(_pass_inputs_on, with_kwargs=True)


def get_inputs_from_its_layer(mlp: nn.Module) -> None:
    """Hook the transformer layer that is building ``mlp``, so that it gets them under any forward step."""
    for layer in of_megatrons_callers("self"):
        if isinstance(layer, TransformerLayer) and getattr(layer, "mlp", None) is mlp:
            pass_inputs_to_mlp(layer)


def passing_context_mask(decoder: nn.Module, context_mask: Tensor) -> AbstractContextManager[None]:
    return replacing_forward(decoder, partial(decoder.forward, context_mask=context_mask))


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

    Before Megatron-Core 0.21, both 16-bit optimizers find a parameter's state by its position, and miscount if some
    are fp32, as our gate is.
    """
    for part in getattr(optimizer, "chained_optimizers", [optimizer]):
        if isinstance(part, Float16OptimizerWithFloat16Params) and not part.is_stub_optimizer:
            _give_masters(part)
        elif isinstance(part, DistributedOptimizer) and hasattr(part, "model_fp32_groups"):  # not a stub, nor FSDP
            _renumber(part)


def prepare_callers_optimizer() -> None:
    """For a model that is asked for its state. Megatron-LM and Bridge load a checkpoint before any callback runs."""
    if RELEASE < (0, 21):
        for optimizer in of_megatrons_callers("optimizer"):
            prepare_optimizer(optimizer)


# On NeMo's objects


def set_loss_reduction(chunks: Sequence[nn.Module], stage: str, reduction: nn.Module) -> None:
    for chunk in chunks:
        setattr(chunk, f"_{stage}_loss_reduction", reduction)
        if getattr(chunk, f"{stage}_loss_reduction") is not reduction:
            raise TypeError(f"{type(chunk).__name__}.{stage}_loss_reduction ignores _{stage}_loss_reduction")


def testing_with(pipeline: Any, reduction: nn.Module) -> AbstractContextManager[None]:
    """NeMo's models have no attribute for the reduction of ``trainer.test``, but its test step has an argument."""
    return _overridden(pipeline, test_step=partial(pipeline.test_step, loss_reduction=reduction))


def _configure_callbacks(model: Any, action: Callable[[Any], None]) -> Any:
    action(model)
    return type(model).configure_callbacks(model)


def call_as_each_trainer_starts(model: nn.Module, action: Callable[[Any], None]) -> None:
    """Lightning asks a model for its own callbacks."""
    vars(model).setdefault("configure_callbacks", partial(_configure_callbacks, model, action))


def change_loaders(strategy: Any, change: Callable[[DataLoader[Any]], DataLoader[Any]]) -> None:
    """Each data loader passes through ``change`` before NeMo's strategy gives it a sampler."""
    vars(strategy)["process_dataloader"] = lambda loader: type(strategy).process_dataloader(strategy, change(loader))


def change_sampled_loaders(sampler: Any, change: Callable[[DataLoader[Any]], DataLoader[Any]]) -> None:
    """Each loader that NeMo's data sampler builds passes through ``change``. It keeps little of the one it is given."""
    vars(sampler)["transform_dataloader"] = lambda loader: change(type(sampler).transform_dataloader(sampler, loader))
