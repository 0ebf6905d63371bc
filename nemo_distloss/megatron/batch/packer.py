"""Pads and packs examples into rows that a model can take at its layout."""

from collections.abc import Mapping, Sequence

from megatron.core.models.common.language_module.language_module import LanguageModule
from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.core.transformer.enums import AttnMaskType
from torch import Tensor, nn

from nemo_distloss._checks import check_count
from nemo_distloss._numbers import round_up
from nemo_distloss.distributed.groups import size_of
from nemo_distloss.distributed.sequence import zigzag_multiple
from nemo_distloss.losses.batch import COMMON_FIELDS, Field, MicroBatch
from nemo_distloss.megatron.batch.examples import Examples
from nemo_distloss.megatron.batch.masks import attention_layers
from nemo_distloss.megatron.batch.slicing import multiple_for_a_rank
from nemo_distloss.megatron.stacks.model import RELEASE, forward_takes, groups_of, language_model
from nemo_distloss.megatron.stacks.pipeline import obstacle_to_exchanging_shapes
from nemo_distloss.megatron.stacks.settings import one_length_setting
from nemo_distloss.vocab.geometry import IGNORE_INDEX


def _obstacle_to_packing(model: nn.Module, core: LanguageModule) -> str | None:
    for layer in attention_layers(core):
        kernel = layer.get_submodule("core_attention")
        if isinstance(kernel, DotProductAttention) or not forward_takes(kernel, "packed_seq_params"):
            return (
                f"its attention, {type(kernel).__name__}, cannot take packed rows. "
                "Use Transformer Engine's layers, or those of nemo_distloss.models.layers.gpt.gpt_block"
            )
        if getattr(layer, "attn_mask_type", None) not in (AttnMaskType.causal, AttnMaskType.padding_causal):
            return f"its attention is not causal, but {getattr(layer, 'attn_mask_type', None)}"
    if not forward_takes(model, "packed_seq_params"):
        return f"the forward of {type(core).__name__} takes no packed_seq_params"
    if core.config.mtp_num_layers and RELEASE < (0, 16):
        return "mtp_num_layers needs Megatron-Core 0.16 for packed rows"
    if getattr(core, "position_embedding_type", None) == "mrope":
        return "position_embedding_type='mrope' is not implemented"
    if setting := one_length_setting(core.config):
        return f"{setting} needs the same length in every step"
    return None


class Packer:
    """Its rows have at most ``max_tokens`` positions, padding included. It raises for a model that takes none."""

    def __init__(self, chunks: Sequence[nn.Module], fields: Mapping[str, Field], max_tokens: int) -> None:
        check_count("max_tokens", max_tokens)
        for chunk in chunks:
            if obstacle := _obstacle_to_packing(chunk, language_model(chunk)):
                raise ValueError(f"max_tokens packs sequences, which this model does not allow: {obstacle}")
        self.core = language_model(chunks[0])
        self.config = config = self.core.config
        self.groups = groups_of(chunks[0])
        self.fields = fields
        self.max_tokens = max_tokens
        cp = size_of(self.groups.cp)
        tp = size_of(self.groups.tp) if config.sequence_parallel else 1
        self._sequence_multiple = zigzag_multiple(cp)
        if config.fp8 or getattr(config, "fp4", None):
            self._row_multiple = cp * multiple_for_a_rank(config, tp)
        else:
            self._row_multiple = self._sequence_multiple * tp
        self.capacity = max_tokens // self._row_multiple * self._row_multiple
        self.may_pad = self._row_multiple > 1 or self.groups.dp is not None or self.groups.pp is not None
        # The interleaved schedule takes micro-batches in whole groups.
        self.count_multiple = config.microbatch_group_size_per_vp_stage if len(chunks) > 1 else 1

    def needs_one_length(self, micro_batches: int) -> bool:
        """Whether the rows of a step of so many micro-batches must be equally long."""
        if self.groups.pp is None:
            return False
        return not self.config.variable_seq_lengths or bool(obstacle_to_exchanging_shapes(self.config, micro_batches))

    def _padded_lengths(self, examples: Examples) -> Tensor:
        return -(-examples.lengths.clamp(min=1) // self._sequence_multiple) * self._sequence_multiple

    def sizes(self, examples: Examples) -> list[int]:
        """The positions that each example takes."""
        return self._padded_lengths(examples).sum(1).tolist()

    def check_fits(self, size: int) -> None:
        if size > self.capacity:
            needed = round_up(size, self._row_multiple)
            raise ValueError(
                f"max_tokens must be at least {needed} for the step's longest example, got {self.max_tokens}"
            )

    def _padding_of(self, key: str) -> float:
        return IGNORE_INDEX if key == "labels" else (self.fields.get(key) or COMMON_FIELDS[key]).padding

    def pack(self, examples: Examples, length: int = 0) -> MicroBatch:
        """One row of at least ``length`` positions. The last sequence takes the padding that the row needs."""
        lengths = self._padded_lengths(examples)
        total = int(lengths.sum())
        lengths[-1, -1] += round_up(max(total, length), self._row_multiple) - total
        values = examples.in_one_row(lengths, self._padding_of)
        if self.config.num_moe_experts and values["cp_padding"].any():
            values["padding_mask"] = values["cp_padding"]
        values["positions_before_padding"] = int((~values["cp_padding"]).sum())
        values["sequences_in_rows"] = [1] * lengths.numel()
        batch = MicroBatch(values, self.groups, self.fields)
        batch.undeclared = examples.undeclared
        return batch
