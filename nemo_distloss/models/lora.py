"""NeMo's LoRA, whose ``transform`` fails without Transformer Engine."""

from dataclasses import dataclass

from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from nemo.collections.llm.peft import lora, utils
from torch import nn

from nemo_distloss.stored import storable


@storable
@dataclass
class LoRA(lora.LoRA):
    """Wraps Megatron's parallel linear layers in the adapters that NeMo's own would use."""

    def transform(self, m: nn.Module, name: str | None = None, prefix: str | None = None) -> nn.Module:
        if (match := self.match(m, name, prefix)) is None:
            return m
        if not isinstance(m, ColumnParallelLinear | RowParallelLinear):
            raise TypeError(f"without Transformer Engine LoRA adapts parallel linear layers, and {match[1]} is none")
        passed_on = "alpha", "dropout", "dropout_position", "dropout_recompute", "a2a_experimental"
        adapter = utils.ParallelLinearAdapter(
            m.input_size,
            m.output_size,
            self.dim,
            base_linear_name=match[1],
            activation="identity",
            column_init_method=self.lora_A_init_method,
            row_init_method=self.lora_B_init_method,
            input_is_parallel=isinstance(m, RowParallelLinear),
            model_parallel_config=m.config,
            is_expert=utils.is_expert_linear(match[1]),
            disable_sequence_parallel_comm=not m.config.sequence_parallel,
            **{option: getattr(self, option) for option in passed_on},
        )
        return lora.LoRALinear(m, adapter)
