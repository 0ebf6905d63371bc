"""Counts the experts' load in a whole step, for the MoE layers whose balance loss is taken over it."""

from collections.abc import Callable, Iterable, Sequence

import torch
from megatron.core.models.common.language_module.language_module import LanguageModule
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from nemo_distloss._checks import check_values
from nemo_distloss.distributed.collectives import all_reduce
from nemo_distloss.distributed.groups import rank_in, size_of
from nemo_distloss.losses.batch import Batch
from nemo_distloss.megatron.moe.inputs import check_routed_experts
from nemo_distloss.megatron.moe.layer import MegatronMoe
from nemo_distloss.megatron.moe.settings import pooled_losses
from nemo_distloss.megatron.moe.step_load import StepLoad
from nemo_distloss.megatron.stacks.instances import kept_on
from nemo_distloss.megatron.stacks.model import groups_of, language_model
from nemo_distloss.megatron.step.ahead import running_ahead
from nemo_distloss.megatron.step.context import unpadded_tokens
from nemo_distloss.moe.router import count_choices

#: A micro-batch's keys that need not be on the device for this count.
UNREAD = ("attention_mask", "position_ids")


def _layers(cores: Iterable[LanguageModule]) -> list[MegatronMoe]:
    return [module for core in cores for module in core.modules() if isinstance(module, MegatronMoe)]


def _asked_of_all_stages(has_exact_layers: bool, group: ProcessGroup) -> bool:
    return bool(all_reduce(torch.tensor(int(has_exact_layers), device=torch.cuda.current_device()), group))


def _told_by_the_stage_before(core: LanguageModule, has_exact_layers: bool, group: ProcessGroup) -> bool:
    """Inside the schedule, stages cannot meet in a collective. Each leaves its answer before it sends its output."""
    store = group.get_group_store()
    before, ours = (f"nemo_distloss/stage {rank_in(group) + offset} has exact_balance" for offset in (-1, 0))
    is_exact = has_exact_layers if core.pre_process else store.get(before) == b"True"
    if has_exact_layers and not is_exact:
        raise ValueError(
            "under ForwardStep, exact_balance needs an MoE layer on the first pipeline stage, which otherwise does "
            "not know to run ahead. Give that stage more layers, or use forward_backward."
        )
    store.set(ours, str(is_exact))
    store.wait([ours])  # because set returns before the value has arrived
    return is_exact


def _replayed_load(batch: Batch, core: LanguageModule) -> Tensor:
    """``[layers, experts + 1]``. The layer itself refuses a choice that is no expert."""
    config = core.config
    none = config.num_moe_experts
    check_routed_experts(batch["routed_experts"], batch.get("padding_mask"), config)
    choices = batch["routed_experts"].long().clamp(0, none)
    if batch.get("padding_mask") is not None:
        choices = choices.masked_fill(batch["padding_mask"].bool()[..., None, None], none)
    cells = choices + torch.arange(config.num_layers, device=choices.device)[:, None] * (none + 1)
    load = count_choices(cells, config.num_layers * (none + 1) - 1).view(config.num_layers, -1).double()
    tokens = unpadded_tokens(batch)
    load[:, -1] = choices.shape[:2].numel() if tokens is None else tokens
    return load


def _loads_ahead(layers: Sequence[MegatronMoe], run_ahead: Callable[[], object]) -> Sequence[Tensor]:
    found: list[list[Tensor]] = [[] for _ in layers]
    try:
        for layer, loads in zip(layers, found, strict=True):
            layer.losses.loads_ahead = loads
        with running_ahead():
            run_ahead()
    finally:
        for layer in layers:
            layer.losses.loads_ahead = None
    if not layers:
        return []
    ours = [torch.stack(loads).sum(0) / layer.losses.calls for layer, loads in zip(layers, found, strict=True)]
    return all_reduce(torch.stack(ours), layers[0].groups.tp_dp_cp).unbind()


class ExpertCounter:
    """For this rank's virtual stages.

    Args:
        inside_schedule: The schedule has started, so the pipeline stages get here one after another.
    """

    def __init__(self, chunks: Sequence[nn.Module], inside_schedule: bool = False) -> None:
        cores = [language_model(chunk) for chunk in chunks]
        self._model = chunks[-1]
        self._core = core = cores[-1]
        self._layers: list[MegatronMoe] = []
        self._is_exact = False  # on any pipeline stage
        if core is None or not pooled_losses(core.config):  # NeMo's multimodal models have no core that we know
            return
        layers = kept_on(core, f"MoE layers of {len(cores)} stages", lambda: _layers(cores))
        self._layers = [layer for layer in layers if layer.losses.over_the_step(is_replayed=True)]
        ours = any(layer.losses.is_exact for layer in layers)
        group = groups_of(self._model).pp
        if group is None or (inside_schedule and (core.config.virtual_pipeline_model_parallel_size or 1) > 1):
            self._is_exact = ours
        elif inside_schedule:
            self._is_exact = kept_on(
                core, "told of exact_balance", lambda: _told_by_the_stage_before(core, ours, group)
            )
        else:
            self._is_exact = kept_on(core, "asked of exact_balance", lambda: _asked_of_all_stages(ours, group))

    @property
    def is_needed(self) -> bool:
        return bool(self._layers) or self._is_exact

    def count(self, batches: Iterable[Batch], run_ahead: Callable[[], object]) -> None:
        """Give the layers the load of a training step. ``batches`` are this rank's slices of its micro-batches.

        Choices that are replayed are counted in the batch. For any others, ``exact_balance`` runs the step ahead.
        """
        if not self.is_needed:
            return
        config = self._core.config
        groups = groups_of(self._model)
        count = 0
        replayed: list[Tensor] = []
        for batch in batches:
            count += 1
            if batch.get("routed_experts") is not None:
                replayed.append(_replayed_load(batch, self._core))
        ones = torch.ones((), dtype=torch.float64, device=torch.cuda.current_device())
        ours = torch.stack([ones * len(replayed), ones * count, ones * count**2])
        replaying, total, squares = all_reduce(ours, groups.dp)
        rule = "either all of a step's micro-batches must have routed_experts, or none"
        check_values((replaying == 0) | (replaying == total), rule, lambda: f"{replaying:.0f} of {total:.0f}")

        loads: dict[MegatronMoe, Tensor | None] = {}
        if replayed:
            table = all_reduce(torch.stack(replayed).sum(0), groups.dp_cp)
            loads = {layer: table[layer.layer_number - 1] for layer in self._layers if not layer.is_mtp_layer}
        others = [layer for layer in self._layers if layer.losses.is_exact and layer not in loads]
        if self._is_exact and (not replayed or config.mtp_num_layers):  # MTP layers route for themselves
            is_one_call = total == size_of(groups.dp) and not getattr(config, "mtp_use_repeated_layer", False)
            loads |= dict.fromkeys(others) if is_one_call else zip(others, _loads_ahead(others, run_ahead), strict=True)
        if len(loads) < len(self._layers):
            rule = (
                "the running mean of global_aux_loss needs equally many micro-batches on all DP ranks. "
                "Use exact_balance, or give forward_backward max_tokens"
            )
            check_values(squares * size_of(groups.dp) == total**2, rule, lambda: f"{count} of {total:.0f} here")
        for layer in self._layers:
            layer.reset_global_aux_loss_tracker()  # in case an exception cut the last step short
            is_replayed = bool(replayed) and not layer.is_mtp_layer
            step = StepLoad(loads.get(layer), is_replayed, count, total.float(), count * layer.losses.calls)
            layer.losses.step = step if layer in loads else None
