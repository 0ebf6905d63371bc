"""NeMo's LoRA, whose ``transform`` fails without Transformer Engine, and a GPT that is built with it."""

import zlib
from dataclasses import dataclass
from typing import Any

import fiddle as fdl
import torch
from megatron.core.models.gpt.gpt_layer_specs import HAVE_TE
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from nemo.collections import llm
from nemo.collections.llm.peft import lora, utils
from torch import Tensor, nn

from nemo_distloss._storable import storable
from nemo_distloss.megatron.weights import Piece
from nemo_distloss.models.checkpoint.weights import ADAPTER_IN, ADAPTER_OUT
from nemo_distloss.models.layers.base import GptSubclass
from nemo_distloss.models.lora_targets import LORA_TARGETS


@storable
@dataclass
class LoRA(lora.LoRA):
    """Wraps Megatron's parallel linear layers in the adapters that NeMo's own would use."""

    def transform(self, m: nn.Module, name: str | None = None, prefix: str | None = None) -> nn.Module:
        if (match := self.match(m, name, prefix)) is None:
            return m
        if not isinstance(m, ColumnParallelLinear | RowParallelLinear):
            if HAVE_TE:
                return super().transform(m, name, prefix)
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


def _name_wrapped_weights(_: lora.LoRALinear, state: dict[str, Any], prefix: str, *__: object) -> None:
    """NeMo's wrapper saves the layer's weights under their former names, and cannot load them from there."""
    for key in [key for key in state if key.startswith(prefix) and not key.startswith(f"{prefix}adapter.")]:
        state[f"{prefix}to_wrap.{key.removeprefix(prefix)}"] = state.pop(key)


def _ask_for_a_gradient(_: nn.Module, __: object, embeddings: Tensor) -> Tensor:
    """Megatron runs no backward pass through recomputed layers unless their input needs a gradient."""
    return embeddings.requires_grad_(torch.is_grad_enabled())


@storable
class LoraModel(GptSubclass):
    """A GPT that has its adapters before it gets an optimizer, so that it saves and resumes like any other.

    Its checkpoints hold the frozen weights too. They need no source to be exported, resumed or started from.
    """

    def __init__(
        self,
        config: llm.GPTConfig,
        rank: int,
        alpha: float,
        targets: list[str],
        optim: Any = None,
        tokenizer: Any = None,
    ) -> None:
        super().__init__(config, optim, tokenizer)
        self.lora: dict[str, Any] = {"rank": rank, "alpha": alpha, "targets": targets}
        fdl.assign(self.__io__, **self.lora)  # once a GPTModel has been made, NeMo records only that class's arguments

    def configure_model(self, vp_stage: int | None = None) -> None:
        if hasattr(self, "module"):
            return
        super().configure_model(vp_stage)
        patterns = [f"*.{LORA_TARGETS[target]}.{target}" for target in self.lora["targets"]]  # which no expert matches
        self.module.requires_grad_(False)
        self.walk(LoRA(target_modules=patterns, dim=self.lora["rank"], alpha=self.lora["alpha"]).transform)
        for layer in self.modules():
            if isinstance(layer, lora.LoRALinear):
                layer.register_load_state_dict_pre_hook(_name_wrapped_weights)
                if not self.config.gated_linear_unit:  # NeMo would save any linear_fc1 as two halves
                    layer.adapter.base_linear_name = ""
        if self.config.recompute_granularity == "full" and self.module.pre_process:
            self.module.embedding.register_forward_hook(_ask_for_a_gradient)


def first_adapter_weight(piece: Piece, seed: int) -> Tensor | None:
    """NeMo's own start for an adapter, but drawn whole, and so alike at every layout. ``None`` for other weights."""
    if piece.key.endswith(ADAPTER_IN):
        generator = torch.Generator().manual_seed(zlib.crc32(f"{seed} {piece.key} {piece.place}".encode()))
        return nn.init.xavier_normal_(torch.empty(piece.shape), generator=generator)
    return torch.zeros(piece.shape) if piece.key.endswith(ADAPTER_OUT) else None
