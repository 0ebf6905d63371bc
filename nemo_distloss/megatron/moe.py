"""Our MoE layer in the ``mlp`` slot of a Megatron transformer layer."""

from collections.abc import Sequence
from typing import Any

import megatron.core
import torch
from megatron.core import tensor_parallel
from megatron.core.dist_checkpointing import ShardedTensor
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.module import MegatronModule
from megatron.core.transformer.moe.moe_utils import MoEAuxLossAutoScaler
from megatron.core.transformer.spec_utils import ModuleSpec, build_module
from torch import Tensor

from nemo_distloss.distributed.collectives import all_reduce
from nemo_distloss.distributed.groups import Groups, Kind, rank_in, size_of
from nemo_distloss.megatron.moe_checkpoint import Metadata, Offsets, drop_extra_state, sharded_experts
from nemo_distloss.megatron.moe_settings import MegatronRouter, balance_weight, check_settings
from nemo_distloss.megatron.wrappers import MODELS_TAKE_PADDING, groups_of, language_model
from nemo_distloss.moe import ExpertBias, Experts, MoeLayer, UniformJitter
from nemo_distloss.moe.balance import in_backward
from nemo_distloss.moe.layer import MoeOutput
from nemo_distloss.stored import storable

# From 0.16 the schedule itself multiplies auxiliary losses by CP, to undo DDP's average over it.
_SCHEDULE_UNDOES_CP = tuple(map(int, megatron.core.__version__.split(".")[:2])) >= (0, 16)


def _experts(config: TransformerConfig, groups: Groups) -> Experts:
    methods = (config.init_method, config.output_layer_init_method)
    experts = Experts(
        config.num_moe_experts,
        config.hidden_size,
        config.moe_ffn_hidden_size,
        activation="swiglu" if config.gated_linear_unit else "gelu",
        ep_group=groups.ep,
        tp_group=groups.expert_tp,
        init_methods=methods if config.perform_initialization else (id, id),
    ).to(config.params_dtype)
    for dim, weight in enumerate((experts.fc1, experts.fc2), start=1):
        tensor_parallel.set_tensor_model_parallel_attributes(weight, True, dim, 1)
        # Reduced over the expert-DP group. At EP 1 too, so that the optimizer's state has one shape at any EP.
        vars(weight)["allreduce"] = False
    experts.register_load_state_dict_pre_hook(drop_extra_state)
    return experts


@storable
class MegatronMoe(MegatronModule):
    """Takes ``[positions, batch, hidden]``, and joins its auxiliary losses to the step's objective."""

    def __init__(
        self,
        config: TransformerConfig,
        balance_over_dp: bool = False,
        pg_collection: ProcessGroupCollection = None,
        **_: object,
    ) -> None:
        super().__init__(config)
        check_settings(config)
        self.layer_number = 1
        self.balance_over_dp = balance_over_dp
        needed: tuple[Kind, ...] = ("tp", "cp", "dp", "dp_cp", "ep", "expert_tp", "expert_dp")
        self.groups = Groups.find(pg_collection, needed=(*needed, "tp_dp_cp" if balance_over_dp else "tp_cp"))
        count = config.num_moe_experts
        biased = config.moe_router_enable_expert_bias
        self.layer = MoeLayer(
            config.hidden_size,
            count,
            MegatronRouter(config),
            _experts(config, self.groups),
            balance_group=self.groups.tp_dp_cp if balance_over_dp else self.groups.tp_cp,
            expert_bias=ExpertBias(count, config.moe_router_bias_update_rate) if biased else None,
        )
        gate = self.layer.gate
        if config.perform_initialization:
            config.init_method(gate.weight)
        vars(gate.weight)["sequence_parallel"] = config.sequence_parallel
        if config.moe_input_jitter_eps is not None:
            jitter = UniformJitter(config.moe_input_jitter_eps)
            gate.register_forward_pre_hook(lambda module, inputs: jitter(*inputs) if module.training else None)
        shares = config.moe_shared_expert_intermediate_size
        self.shared_experts = _shared_experts(config, pg_collection) if shares else None
        if not config.use_cpu_initialization:
            self.layer.to(torch.cuda.current_device())
        #: Since the last ``moe_metrics``: micro-batches, the two losses, dropped choices, and each expert's load.
        self.totals: Tensor | None = None
        #: Set before each call where Megatron passes none; see ``routing_without``.
        self.padding_mask: Tensor | None = None

    def set_layer_number(self, layer_number: int) -> None:
        self.layer_number = layer_number

    def _loss_factor(self, hidden: Tensor, padding: Tensor | None) -> Tensor | float:
        """What makes the step's objective the mean of its pools' losses, after Megatron's own scaling."""
        cp = size_of(self.groups.cp)
        dp = size_of(self.groups.dp) if self.balance_over_dp else 1
        if self.config.calculate_per_token_loss:  # divided by all the step's tokens: multiply by the pool's
            if MODELS_TAKE_PADDING and padding is not None:
                return all_reduce((~padding).sum(), self.layer.balance_group)
            return hidden.shape[:-1].numel() * size_of(self.groups.tp) * cp * dp
        return dp if _SCHEDULE_UNDOES_CP else dp * cp

    def _record(self, row: Tensor) -> None:
        self.totals = row if self.totals is None else self.totals + row

    def _with_losses(self, result: MoeOutput, hidden: Tensor, padding: Tensor | None) -> Tensor:
        loss = balance_weight(self.config) * result.aux_loss + (self.config.moe_z_loss_coeff or 0) * result.z_loss
        figures = torch.stack([torch.ones_like(loss), result.aux_loss, result.z_loss, result.dropped])
        row = torch.cat([figures.detach(), result.tokens_per_expert]).double()
        output = in_backward(result.output, lambda: self._record(row))
        return MoEAuxLossAutoScaler.apply(output, loss * self._loss_factor(hidden, padding))

    def _forward(self, hidden: Tensor, padding: Tensor | None) -> Tensor:
        result = self.layer(hidden, padding)
        trains = self.training and torch.is_grad_enabled()
        output = self._with_losses(result, hidden, padding) if trains else result.output
        if self.shared_experts is None:
            return output
        if padding is None:
            return output + self.shared_experts(hidden)
        shared = self.shared_experts(hidden.masked_fill(padding[..., None], 0))  # no biases, so 0 gives 0
        return output + shared

    def forward(self, hidden_states: Tensor, padding_mask: Tensor | None = None) -> tuple[Tensor, None]:
        """``padding_mask`` is ``[batch, positions]``, true at padding."""
        padding_mask = self.padding_mask if padding_mask is None else padding_mask
        padding = None if padding_mask is None else padding_mask.T.bool()
        config = self.config
        if padding is not None and len(padding) != len(hidden_states):  # not yet split for sequence parallelism
            group = self.groups.tp
            padding = padding.chunk(size_of(group))[rank_in(group)]
        if self.training and config.recompute_granularity == "selective" and "moe" in config.recompute_modules:
            return tensor_parallel.checkpoint(lambda hidden: self._forward(hidden, padding), False, hidden_states), None
        return self._forward(hidden_states, padding), None

    def sharded_state_dict(
        self, prefix: str = "", sharded_offsets: Offsets = (), metadata: Metadata = None
    ) -> dict[str, Any]:
        layer: Any = self.layer
        state = sharded_experts(
            layer.experts,
            f"{prefix}layer.experts.",
            f"{prefix}experts.experts.",
            sharded_offsets,
            metadata,
            self.groups,
        )
        replicated = {"layer.gate.weight": layer.gate.weight}
        if layer.balancer is not None:
            replicated["layer.balancer.expert_bias"] = layer.balancer.expert_bias
        copy = (0, rank_in(self.groups.tp), rank_in(self.groups.dp_cp))
        for name, tensor in replicated.items():
            key = f"{prefix}router.{name.rpartition('.')[2]}"
            state[prefix + name] = ShardedTensor.from_rank_offsets(
                key, tensor, *sharded_offsets, replica_id=copy, prepend_axis_num=len(sharded_offsets)
            )
        if self.shared_experts is not None:
            state |= self.shared_experts.sharded_state_dict(f"{prefix}shared_experts.", sharded_offsets, metadata)
        return state


def _shared_experts(config: TransformerConfig, groups: ProcessGroupCollection) -> MegatronModule:
    """Megatron's own, which already has the right keys and tensor parallelism."""
    mlp = get_gpt_layer_local_spec(config.num_moe_experts).submodules.mlp
    builder = (mlp.keywords["submodules"] if hasattr(mlp, "keywords") else mlp.submodules).shared_experts
    options = {"config": config, "pg_collection": groups or ProcessGroupCollection.use_mpu_process_groups()}
    if "gate" not in getattr(builder, "params", {}):
        options["gate"] = getattr(config, "moe_shared_expert_gate", False)
    return build_module(builder, **options) if isinstance(builder, ModuleSpec) else builder(**options)


def moe_spec(*, balance_over_dp: bool = False) -> ModuleSpec:
    """Our MoE layer, for the ``mlp`` slot of a transformer layer. It reads the config's own ``moe_*`` fields.

    Args:
        balance_over_dp: Pool the auxiliary losses over the data-parallel group too, and not only over
            one micro-batch.
    """
    return ModuleSpec(module=MegatronMoe, params={"balance_over_dp": balance_over_dp})


def moe_metrics(chunks: Sequence[MegatronModule]) -> dict[str, float]:
    """The MoE layers' figures since the last call, averaged over layers. Call it on every rank, after a step.

    ``moe/load_N`` is expert N's share of the choices, and ``moe/min_load`` the smallest in any layer.
    """
    config = chunks[0].config
    if getattr(config, "num_moe_experts", None) is None:
        return {}
    depth = config.num_layers + (getattr(config, "mtp_num_layers", None) or 0)
    table = torch.zeros(depth, 4 + config.num_moe_experts, dtype=torch.float64, device=torch.cuda.current_device())
    for chunk in chunks:
        for layer in language_model(chunk).modules():
            if isinstance(layer, MegatronMoe) and layer.totals is not None:
                table[layer.layer_number - 1] += layer.totals
                layer.totals = None
    groups = groups_of(chunks[0], "tp_dp_cp")
    table = all_reduce(all_reduce(table, groups.tp_dp_cp), groups.pp).cpu()
    table = table[table[:, 0] > 0]
    if not len(table):
        return {}
    choices = table[:, 4:].sum(1).clamp(min=1)
    load = table[:, 4:] / choices[:, None]
    metrics = {
        "aux_loss": (table[:, 1] / table[:, 0]).mean(),
        "z_loss": (table[:, 2] / table[:, 0]).mean(),
        "dropped": (table[:, 3] / choices).mean(),
        "min_load": load.min(),
        **{f"load_{expert}": share for expert, share in enumerate(load.mean(0))},
    }
    return {f"moe/{name}": value.item() for name, value in metrics.items()}
