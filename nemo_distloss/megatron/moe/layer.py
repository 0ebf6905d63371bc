"""Our MoE layer in the ``mlp`` slot of a Megatron transformer layer."""

import copy
from functools import partial
from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.dist_checkpointing import ShardedTensor
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.module import MegatronModule
from megatron.core.transformer.moe.moe_utils import MoEAuxLossAutoScaler
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.transformer_layer import TransformerLayer
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook

from nemo_distloss._storable import storable
from nemo_distloss.distributed.groups import Groups, Kind, rank_in, size_of
from nemo_distloss.megatron.head.main_grad import main_grad_of
from nemo_distloss.megatron.moe.checkpoint import Metadata, Offsets, drop_extra_state, sharded_experts
from nemo_distloss.megatron.moe.inputs import MoeInputs, from_layer_arguments
from nemo_distloss.megatron.moe.losses import AuxiliaryLosses, Call
from nemo_distloss.megatron.moe.settings import (
    MegatronRouter,
    check_exact_balance,
    check_optimizer,
    check_settings,
    loss_weights,
    say_what_differs,
)
from nemo_distloss.megatron.moe.step_load import RunningLoad
from nemo_distloss.megatron.stacks.optimizer import prepare_optimizer_of
from nemo_distloss.moe import ExpertBias, Experts, MoeLayer, UniformJitter
from nemo_distloss.moe.balance import in_backward
from nemo_distloss.moe.router import Routing

#: What a layer's ``totals`` begin with. Each expert's load follows.
FIGURES = ("calls", "aux_loss", "z_loss", "seq_aux_loss", "global_aux_loss", "dropped")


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
    experts.sink_of = main_grad_of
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
        is_mtp_layer: bool = False,
        shared_expert_gate: bool = False,
        exact_balance: bool = False,
        **_: object,
    ) -> None:
        super().__init__(config)
        check_settings(config)
        if exact_balance:
            check_exact_balance(config, balance_over_dp)
        self.layer_number = 1
        self.is_mtp_layer = is_mtp_layer
        needed: tuple[Kind, ...] = ("tp", "cp", "dp", "dp_cp", "ep", "expert_tp", "expert_dp", "tp_cp")
        pools_over_dp = balance_over_dp or exact_balance or "global_aux_loss" in loss_weights(config)
        self.groups = Groups.find(pg_collection, needed=(*needed, "tp_dp_cp") if pools_over_dp else needed)
        say_what_differs(config, size_of(self.groups.dp))
        self.losses = AuxiliaryLosses(config, self.groups, balance_over_dp, exact_balance, is_mtp_layer)
        count = config.num_moe_experts
        biased = config.moe_router_enable_expert_bias
        self.layer = MoeLayer(
            config.hidden_size,
            count,
            MegatronRouter(config),
            _experts(config, self.groups),
            balance_group=self.losses.balance_group,
            expert_bias=ExpertBias(count, config.moe_router_bias_update_rate) if biased else None,
        )
        gate = self.layer.gate
        if config.perform_initialization:
            config.init_method(gate.weight)
        vars(gate.weight)["sequence_parallel"] = config.sequence_parallel
        if config.moe_input_jitter_eps is not None:
            jitter = UniformJitter(config.moe_input_jitter_eps)
            gate.register_forward_pre_hook(lambda module, inputs: jitter(*inputs) if module.training else None)
        self.shared_experts = _shared_experts(config, pg_collection, shared_expert_gate)
        if not config.use_cpu_initialization:
            self.layer.to(torch.cuda.current_device())
        self.recomputes = config.recompute_granularity == "selective" and "moe" in config.recompute_modules
        #: The sums of ``FIGURES`` since the last ``moe_metrics``.
        self.totals: Tensor | None = None
        #: For the next call. The transformer layer sets them.
        self.inputs = MoeInputs()

    def set_layer_number(self, layer_number: int) -> None:
        self.layer_number = layer_number + (self.config.num_layers if self.is_mtp_layer else 0)

    def reset_global_aux_loss_tracker(self) -> None:
        """Megatron's ``finalize_model_grads`` calls this, by this name."""
        self.losses.running = RunningLoad()

    def _record(self, losses: dict[str, Tensor], dropped: Tensor, load: Tensor) -> None:
        figures = {"calls": torch.ones_like(dropped), "dropped": dropped, **losses}
        row = torch.stack([figures.get(name, torch.zeros_like(dropped)).double() for name in FIGURES])
        row = torch.cat([row, load])
        self.totals = row if self.totals is None else self.totals + row
        self.losses.log(losses, self.layer_number)
        self.losses.end_call()

    def _own_part(self, values: Tensor | None, hidden: Tensor) -> Tensor | None:
        """``[batch, positions, ...]`` laid out like ``hidden``, and split for sequence parallelism if it is not yet."""
        if values is None:
            return None
        values = values.transpose(0, 1)
        group = self.groups.tp
        return values if len(values) == len(hidden) else values.chunk(size_of(group))[rank_in(group)]

    def _forward(self, hidden: Tensor, inputs: MoeInputs) -> Tensor:
        padding = self._own_part(inputs.padding_mask, hidden)
        padding = None if padding is None else padding.bool()
        choices = self._own_part(inputs.routed_experts, hidden)
        if choices is not None:
            choices = choices.unflatten(2, (self.config.num_layers, -1))[:, :, self.layer_number - 1]
        routings: list[Routing] = []
        with self.layer.router.register_forward_hook(lambda _, __, routing: routings.append(routing)):
            result = self.layer(hidden, padding, choices=choices)
        output = result.output
        call = Call(hidden, padding, inputs.packed_seq_params, routings.pop(), is_replayed=choices is not None)
        if self.losses.loads_ahead is not None:
            self.losses.loads_ahead.append(self.losses.load_of(call))
        elif self.training and torch.is_grad_enabled():
            check_optimizer(self.layer.experts)
            logged, loss = self.losses(result, call)
            output = in_backward(output, partial(self._record, logged, result.dropped, result.tokens_per_expert))
            output = output if loss is None else MoEAuxLossAutoScaler.apply(output, loss)
        if self.shared_experts is None:
            return output
        if padding is not None:
            hidden = hidden.masked_fill(padding[..., None], 0)  # no biases, so 0 gives 0
        return output + self.shared_experts(hidden)

    def forward(
        self, hidden_states: Tensor, padding_mask: Tensor | None = None, packed_seq_params: PackedSeqParams = None
    ) -> tuple[Tensor, None]:
        """``padding_mask`` is ``[batch, positions]``, true at padding."""
        given = {"padding_mask": padding_mask, "packed_seq_params": packed_seq_params}
        inputs = self.inputs._replace(**{name: value for name, value in given.items() if value is not None})
        self.inputs = MoeInputs()
        if self.training and self.recomputes:
            return tensor_parallel.checkpoint(lambda hidden: self._forward(hidden, inputs), False, hidden_states), None
        return self._forward(hidden_states, inputs), None

    def sharded_state_dict(
        self, prefix: str = "", sharded_offsets: Offsets = (), metadata: Metadata = None
    ) -> dict[str, Any]:
        layer: Any = self.layer
        if self.config.params_dtype != torch.float32:
            prepare_optimizer_of(layer.gate.weight)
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
        replica = (0, rank_in(self.groups.tp), rank_in(self.groups.dp_cp))
        for name, tensor in replicated.items():
            key = f"{prefix}router.{name.rpartition('.')[2]}"
            state[prefix + name] = ShardedTensor.from_rank_offsets(
                key, tensor, *sharded_offsets, replica_id=replica, prepend_axis_num=len(sharded_offsets)
            )
        if self.shared_experts is not None:
            state |= self.shared_experts.sharded_state_dict(f"{prefix}shared_experts.", sharded_offsets, metadata)
        return state


def _pass_inputs_to_mlp(layer: TransformerLayer, _: object, arguments: dict[str, Any]) -> None:
    if not isinstance(layer.mlp, MegatronMoe):
        return
    has_context = not isinstance(layer.cross_attention, IdentityOp)
    context_mask = None if has_context else arguments.get("context_mask")
    layer.mlp.inputs = from_layer_arguments(context_mask, arguments.get("packed_seq_params"))
    if layer.recompute_mlp:  # the layer would call it again without them
        layer.recompute_mlp = False
        layer.mlp.recomputes = True


def _hook_its_layer(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    """torch calls this whenever a module becomes an attribute of another."""
    is_our_mlp = isinstance(child, MegatronMoe) and isinstance(parent, TransformerLayer) and name == "mlp"
    if is_our_mlp and _pass_inputs_to_mlp not in parent._forward_pre_hooks.values():
        parent.register_forward_pre_hook(_pass_inputs_to_mlp, with_kwargs=True)


register_module_module_registration_hook(_hook_its_layer)


def _shared_experts(config: TransformerConfig, groups: ProcessGroupCollection, gate: bool) -> MegatronModule:
    """Megatron's own, which already has the right keys and tensor parallelism, or ``None``."""
    if not config.moe_shared_expert_intermediate_size:
        if gate:
            raise ValueError("shared_expert_gate needs shared experts: set moe_shared_expert_intermediate_size")
        return None
    config = copy.copy(config)
    config.moe_shared_expert_overlap = False  # under which it would leave its collectives to Megatron's dispatcher
    mlp = get_gpt_layer_local_spec(config.num_moe_experts).submodules.mlp
    builder = (mlp.keywords["submodules"] if hasattr(mlp, "keywords") else mlp.submodules).shared_experts
    if isinstance(builder, ModuleSpec):
        builder = partial(builder.module, submodules=builder.submodules)
    return builder(
        config=config,
        pg_collection=groups or ProcessGroupCollection.use_mpu_process_groups(),
        gate=gate or getattr(config, "moe_shared_expert_gate", False),
    )


def moe_spec(
    *, balance_over_dp: bool = False, shared_expert_gate: bool = False, exact_balance: bool = False
) -> ModuleSpec:
    """Our MoE layer, for the ``mlp`` slot of a transformer layer. It reads the config's own ``moe_*`` fields.

    Args:
        balance_over_dp: Pool ``aux_loss`` and the z-loss over the data-parallel group too, and not only over
            one micro-batch.
        shared_expert_gate: As the config's ``moe_shared_expert_gate``, which Megatron-Core 0.15 lacks.
        exact_balance: Take ``aux_loss``, ``global_aux_loss`` and the z-loss over the whole step, so that their gradient
            is that of one process on the whole batch. Each step then first runs without gradients, to count.
    """
    params = {
        "balance_over_dp": balance_over_dp,
        "shared_expert_gate": shared_expert_gate,
        "exact_balance": exact_balance,
    }
    return ModuleSpec(module=MegatronMoe, params=params)


def moe_layers_of(core: MegatronModule) -> list[MegatronMoe]:
    """Ours, in this stage's decoder."""
    return [layer for layer in core.decoder.modules() if isinstance(layer, MegatronMoe)]
