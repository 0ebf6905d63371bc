"""A GPT of one of our families, built by Megatron-Core alone. Its config has the fields and the method of NeMo's."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from megatron.core import parallel_state
from megatron.core.models.gpt import GPTModel
from megatron.core.transformer import TransformerConfig
from torch import Tensor
from torch.nn import functional

from nemo_distloss._numbers import round_up
from nemo_distloss.models.family import Family
from nemo_distloss.models.layers.specs import gpt_layers, moe_layers
from nemo_distloss.models.translations import LLAMA3_SCALING, Settings

_OF_THE_MODEL = (
    "share_embeddings_and_output_weights",
    "position_embedding_type",
    "rotary_percent",
    "rotary_base",
    "seq_len_interpolation_factor",
)


def openai_gelu(values: Tensor) -> Tensor:
    return functional.gelu(values, approximate="tanh")


@dataclass
class GPTConfig(TransformerConfig):
    """``TransformerConfig``, and what Megatron's ``GPTModel`` takes as arguments."""

    transformer_layer_spec: Callable[..., Any] = gpt_layers
    seq_length: int = 1024
    vocab_size: int | None = None  # without padding
    make_vocab_size_divisible_by: int = 128
    share_embeddings_and_output_weights: bool = True
    position_embedding_type: str = "learned_absolute"
    rotary_percent: float = 1.0
    rotary_base: float = 10000
    seq_len_interpolation_factor: float | None = None
    # Llama 3.1's scaling of the rotary frequencies:
    scale_factor: float | None = None
    low_freq_factor: float | None = None
    high_freq_factor: float | None = None
    old_context_len: int | None = None

    @staticmethod
    def arguments(family: Family, settings: Settings) -> dict[str, Any]:
        """Those that describe a model of this family."""
        name = family.fixed["activation_func"]
        activation = openai_gelu if name == openai_gelu.__name__ else getattr(functional, name)
        layers = moe_layers if family.expert_weights else gpt_layers
        return {**family.fixed, **settings, "activation_func": activation, "transformer_layer_spec": layers}

    def configure_model(self, tokenizer: Any, vp_stage: int | None = None) -> GPTModel:
        """One pipeline stage. Of ``tokenizer`` it reads only ``vocab_size``."""
        multiple = self.make_vocab_size_divisible_by * self.tensor_model_parallel_size
        stage = {"ignore_virtual": False, "vp_stage": vp_stage}
        model = GPTModel(
            self,
            self.transformer_layer_spec(self, vp_stage=vp_stage),
            round_up(tokenizer.vocab_size, multiple),
            self.seq_length,
            pre_process=parallel_state.is_pipeline_first_stage(**stage),
            post_process=parallel_state.is_pipeline_last_stage(**stage),
            vp_stage=vp_stage,
            **{name: getattr(self, name) for name in _OF_THE_MODEL},
        )
        if self.scale_factor is not None:  # Megatron's own argument fixes all but the first of the four
            rotary = model.rotary_pos_emb
            scaling = {theirs: getattr(self, ours) for ours, theirs in LLAMA3_SCALING.items()}
            rotary.inv_freq = rotary._apply_scaling(rotary.inv_freq, **scaling)
        return model
