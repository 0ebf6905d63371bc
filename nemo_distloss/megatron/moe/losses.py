"""Joins an MoE layer's auxiliary losses to the step's objective, and tells Megatron's log of them."""

from typing import NamedTuple

import torch
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe import moe_utils
from torch import Tensor

from nemo_distloss.distributed.collectives import all_reduce, sum_over
from nemo_distloss.distributed.groups import Groups, rank_in, size_of
from nemo_distloss.megatron.moe.settings import loss_weights, pooled_losses
from nemo_distloss.megatron.moe.step_load import RunningLoad, StepLoad
from nemo_distloss.megatron.stacks.model import MODELS_TAKE_PADDING, RELEASE
from nemo_distloss.moe.balance import balance_loss, choices_by_expert, sequence_balance, sums_by_expert
from nemo_distloss.moe.layer import MoeOutput
from nemo_distloss.moe.router import Routing

# From 0.16 the schedule itself multiplies auxiliary losses by CP, to undo DDP's average over it.
_SCHEDULE_UNDOES_CP = RELEASE >= (0, 16)
_LOGGED_AS = {
    "aux_loss": "load_balancing_loss",
    "seq_aux_loss": "seq_load_balancing_loss",
    "global_aux_loss": "global_load_balancing_loss",
    "z_loss": "z_loss",
}


class Call(NamedTuple):
    """One micro-batch's pass through the layer, on this rank."""

    hidden: Tensor
    padding: Tensor | None
    packed: PackedSeqParams | None
    routing: Routing
    is_replayed: bool


class Sequences(NamedTuple):
    """Those of a micro-batch, whose rows are the data's samples. A packed row has several."""

    of_token: Tensor  # [positions * batch], on this rank
    row: Tensor  # [sequences]
    rows: int


class AuxiliaryLosses:
    """The step's objective is the mean over its micro-batches of these losses, after Megatron's own scaling."""

    def __init__(
        self, config: TransformerConfig, groups: Groups, balance_over_dp: bool, exact_balance: bool, is_mtp_layer: bool
    ) -> None:
        self.config = config
        self.groups = groups
        self.balance_over_dp = balance_over_dp
        self.balance_group = groups.tp_dp_cp if balance_over_dp else groups.tp_cp
        is_repeated = is_mtp_layer and getattr(config, "mtp_use_repeated_layer", False)
        self.calls = config.mtp_num_layers if is_repeated else 1  # in each micro-batch
        self.is_exact = exact_balance
        self.running = RunningLoad()
        #: Whoever drives the step sets this before it starts.
        self.step: StepLoad | None = None
        #: While the step runs ahead, this gets the load of each call.
        self.loads_ahead: list[Tensor] | None = None

    def over_the_step(self, is_replayed: bool) -> list[str]:
        """The losses that are taken over the whole step."""
        pooled = pooled_losses(self.config)
        return [name for name in pooled if self.is_exact or (is_replayed and name == "global_aux_loss")]

    def _sequences(self, hidden: Tensor, packed: PackedSeqParams | None) -> Sequences:
        positions, batch = hidden.shape[:2]
        if getattr(packed, "local_cp_size", None) is not None:
            raise ValueError("seq_aux_loss is not implemented under dynamic context parallelism")
        if packed is None or packed.qkv_format != "thd":
            rows = torch.arange(batch, device=hidden.device)
            return Sequences(rows.repeat(positions), rows, batch)
        layouts = {getattr(self.config, f"{kind}_cp_layout", "zigzag") for kind in ("linear", "attention")}
        if self.groups.cp is not None and layouts != {"zigzag"}:
            raise ValueError("seq_aux_loss on packed sequences needs linear_cp_layout and attention_cp_layout 'zigzag'")
        cu_seqlens = packed.cu_seqlens_q if packed.cu_seqlens_q_padded is None else packed.cu_seqlens_q_padded
        cu_seqlens = cu_seqlens.long()
        held = torch.arange(positions, device=hidden.device) + rank_in(self.groups.tp) * positions
        of_token = torch.searchsorted(cu_seqlens[1:-1] // size_of(self.groups.cp), held, right=True)
        row, rows_joined = getattr(packed, "joined_rows", (torch.zeros_like(cu_seqlens[1:]), 1))
        return Sequences(of_token, row, rows_joined)

    def _counts_real_tokens(self, padding: Tensor | None) -> bool:
        """In per-token mode; otherwise Megatron divides by all positions."""
        return MODELS_TAKE_PADDING and padding is not None

    def _positions(self, hidden: Tensor, packed: PackedSeqParams | None) -> int:
        """Of the micro-batch as the data gave it."""
        held = hidden.shape[:-1].numel() * size_of(self.groups.tp) * size_of(self.groups.cp)
        given = getattr(packed, "positions_before_padding", None)
        return held if given is None else given

    def _default_factor(self) -> int:
        return 1 if _SCHEDULE_UNDOES_CP else size_of(self.groups.cp)

    def _pool_factor(self, call: Call, over_dp: bool) -> Tensor | int:
        """Per-token mode divides by all the step's tokens, so there it is the pool's.

        The micro-batches of a step that was cut anew differ in size, so they weigh by their tokens in either mode.
        """
        hidden, padding, packed, routing, _ = call
        group = self.groups.dp if over_dp else None
        dp = size_of(group)
        means = getattr(packed, "mean_sizes", None)
        if not self.config.calculate_per_token_loss:
            if means is None:
                return dp * self._default_factor()
            share = hidden.new_full((), self._positions(hidden, packed) / means.tokens, dtype=torch.float32)
            return all_reduce(share, group) * self._default_factor()
        # At DP above 1, another rank may have a mask.
        if self._counts_real_tokens(padding) or (MODELS_TAKE_PADDING and dp > 1) or means:
            tokens = routing.chosen.sum() // routing.choices.shape[1]
            return all_reduce(tokens, self.groups.tp_dp_cp if over_dp else self.groups.tp_cp)
        return dp * self._positions(hidden, packed)

    def _by_sequence(self, call: Call) -> tuple[Tensor, Tensor]:
        """The mean over rows of the mean over each row's sequences, and the same as the schedule must get it."""
        hidden, padding, packed, routing, _ = call
        of_token, row, rows = self._sequences(hidden, packed)
        parts, lengths = sequence_balance(routing, of_token, len(row), self.groups.tp_cp)

        def in_its_row(counts: Tensor) -> Tensor:
            return counts.new_zeros(rows).scatter_add_(0, row, counts)[row][of_token]

        parts = parts / in_its_row((lengths > 0).long()).clamp(min=1)
        mean = parts.sum() / rows
        means = getattr(packed, "mean_sizes", None)
        if not self.config.calculate_per_token_loss:
            scaled = (mean if means is None else parts.sum() / means.sequences) * self._default_factor()
        elif self._counts_real_tokens(padding) or (MODELS_TAKE_PADDING and means):
            scaled = (parts * in_its_row(lengths)).sum()
        elif means:
            scaled = parts.sum() / means.sequences * means.tokens
        else:
            scaled = mean * self._positions(hidden, packed)
        return sum_over(mean.detach(), self.groups.tp_cp), scaled

    def _with_running_mean(self, call: Call) -> Tensor:
        """Megatron's ``global_aux_loss``: this micro-batch's probabilities, and the mean choices of those so far."""
        k = self.config.moe_router_topk
        probs, chosen = sum_over(sums_by_expert(call.routing, call.padding), self.groups.tp_dp_cp)
        chosen = chosen.detach()
        return balance_loss(probs, self.running.add(chosen), chosen.sum() / k, k)

    def load_of(self, call: Call) -> Tensor:
        """This rank's part of it."""
        chosen = choices_by_expert(call.routing).double()
        if self._counts_real_tokens(call.padding) or getattr(call.packed, "mean_sizes", None):
            tokens = chosen.sum() / self.config.moe_router_topk
        else:
            tokens = chosen.new_full((), self._positions(call.hidden, call.packed) / size_of(self.groups.tp_cp))
        return torch.cat([chosen, tokens[None]])

    def _step_of(self, call: Call) -> StepLoad:
        if self.step is None or self.step.is_replayed != call.is_replayed:
            cause = "exact_balance" if self.is_exact else "global_aux_loss with routed_experts"
            raise ValueError(
                f"{cause} needs the experts' load in the whole step, which was not counted. Train with DistLoss, "
                "ForwardStep or forward_backward. A forward of your own must pass routed_experts on."
            )
        return self.step

    def _parts_of_step(self, step: StepLoad, call: Call, z_loss: Tensor) -> tuple[dict[str, Tensor], Tensor | int]:
        """Parts that add up to the step's losses over its micro-batches and DP, and the schedule's factor for them."""
        k = self.config.moe_router_topk
        probs, chosen = sum_over(sums_by_expert(call.routing, call.padding), self.groups.tp_cp)
        load = all_reduce(self.load_of(call), self.groups.tp_dp_cp) if step.load is None else step.load
        load = load.to(probs.dtype)
        tokens = load[:-1].sum() / k
        balance = balance_loss(probs, load[:-1], tokens, k)
        share = chosen.detach().sum() / k / tokens.clamp(min=1)
        parts = {"aux_loss": balance, "global_aux_loss": balance, "z_loss": z_loss * share}
        if self.config.calculate_per_token_loss:
            return parts, load[-1]
        return parts, step.micro_batches * size_of(self.groups.dp) * self._default_factor()

    def __call__(self, result: MoeOutput, call: Call) -> tuple[dict[str, Tensor], Tensor | None]:
        """Each loss as it is logged, and what to back-propagate, if anything."""
        weights = loss_weights(self.config)
        values = {"aux_loss": result.aux_loss, "z_loss": result.z_loss}
        scaled: dict[str, Tensor] = {}
        if names := self.over_the_step(call.is_replayed or (self.step is not None and self.step.is_replayed)):
            step = self._step_of(call)
            parts, factor = self._parts_of_step(step, call, result.z_loss)
            scaled |= {name: factor * parts[name] for name in names}
            values |= {name: step.all_micro_batches * parts[name] for name in names}
        if names := [name for name in ("aux_loss", "z_loss") if name in weights and name not in scaled]:
            factor = self._pool_factor(call, self.balance_over_dp)
            scaled |= {name: factor * values[name] for name in names}
        if "global_aux_loss" in weights and "global_aux_loss" not in scaled:
            values["global_aux_loss"] = self._with_running_mean(call)
            scaled["global_aux_loss"] = self._pool_factor(call, over_dp=True) * values["global_aux_loss"]
        if "seq_aux_loss" in weights:
            values["seq_aux_loss"], scaled["seq_aux_loss"] = self._by_sequence(call)
        # Megatron averages a repeated layer's balance losses over its calls, and adds up its z-losses.
        terms = [weights[name] / (1 if name == "z_loss" else self.calls) * loss for name, loss in scaled.items()]
        return {name: value.detach() for name, value in values.items()}, torch.stack(terms).sum() if terms else None

    def end_call(self) -> None:
        """After the step's last backward pass, its load must not serve another step."""
        if self.step is not None:
            self.step.calls_to_come -= 1
            if not self.step.calls_to_come:
                self.step = None

    def log(self, values: dict[str, Tensor], layer_number: int) -> None:
        """Each value is whole, so Megatron has only to average it over DP."""
        num_layers = self.config.num_layers + (self.config.mtp_num_layers or 0)
        for name in loss_weights(self.config):
            _add_to_megatrons_log(_LOGGED_AS[name], values[name] / self.calls, layer_number, num_layers)


def _add_to_megatrons_log(name: str, value: Tensor, layer_number: int, num_layers: int) -> None:
    """Its table is the process's, and keeps the first model's number of layers. A shorter entry is replaced."""
    if hasattr(moe_utils, "get_moe_metrics_tracker"):
        tracker = moe_utils.get_moe_metrics_tracker()
        if name in tracker.metrics and len(tracker.metrics[name].values) < num_layers:
            del tracker.metrics[name]
        tracker.record(name, value, layer_number, num_layers)
    else:
        entries = moe_utils.get_moe_layer_wise_logging_tracker()
        if name in entries and len(entries[name]["values"]) < num_layers:
            del entries[name]
        moe_utils.save_to_aux_losses_tracker(name, value, layer_number, num_layers)
