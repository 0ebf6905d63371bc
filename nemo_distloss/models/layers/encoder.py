"""BERT for NeMo 2 without Transformer Engine: for pretraining, or pooled into embeddings."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.models.bert.bert_model import BertModel
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.module import MegatronModule
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules, get_num_layers_to_build
from nemo.collections import llm
from nemo.collections.common.tokenizers import TokenizerSpec
from nemo.collections.llm.bert.model.bert_spec import get_bert_layer_local_spec_postln
from nemo.lightning import get_vocab_size
from torch import Tensor, nn

from nemo_distloss._storable import storable
from nemo_distloss.distributed.collectives import all_gather
from nemo_distloss.distributed.groups import Groups, rank_in, size_of
from nemo_distloss.distributed.sequence import local_positions
from nemo_distloss.losses.batch import Batch, MicroBatch
from nemo_distloss.losses.sequences import sequence_sums
from nemo_distloss.models.hub.embedder import Embedder
from nemo_distloss.models.layers.base import GptSubclass
from nemo_distloss.models.layers.local import Attention, Norm
from nemo_distloss.nemo.reductions import BERTInBatchExclusiveHardNegativesRankingLoss, BERTLossReduction, Reduction
from nemo_distloss.nemo.step import data_step


@storable
def encoder_block(config: TransformerConfig, vp_stage: int | None = None) -> TransformerBlockSubmodules:
    """BERT's layers, which normalise after each residual and have no final norm."""
    layer = get_bert_layer_local_spec_postln()
    layer.submodules.post_att_layernorm = layer.submodules.post_mlp_layernorm = Norm
    layer.submodules.self_attention.submodules.core_attention = Attention
    return TransformerBlockSubmodules([layer] * get_num_layers_to_build(config, vp_stage))


class Encoder(BertModel):
    """Megatron's BERT in the original arrangement, with a norm after the embedding. It works under CP.

    With ``config.pooled`` it has no heads, and returns each sequence's real tokens pooled and normalised.
    """

    def __init__(self, config: "EncoderConfig", vocab_size: int, vp_stage: int) -> None:
        stage = {"ignore_virtual": False, "vp_stage": vp_stage}
        last = parallel_state.is_pipeline_last_stage(**stage)
        super().__init__(
            config,
            config.num_tokentypes,
            config.transformer_layer_spec(config, vp_stage),
            vocab_size,
            config.seq_length,
            pre_process=parallel_state.is_pipeline_first_stage(**stage),
            post_process=last and not config.pooled,
            share_embeddings_and_output_weights=not config.pooled,
            add_binary_head=config.bert_binary_head,
            vp_stage=vp_stage,
        )
        self.post_process = last
        self.groups = Groups.find()
        if self.pre_process:
            self.embedding_norm = nn.LayerNorm(config.hidden_size, config.layernorm_epsilon)

    def _sanity_check_attention_and_get_attn_mask_dimension(self) -> str:
        return "b11s"  # the base class would ask for Transformer Engine's version

    def _positions(self, like: Tensor) -> Tensor:
        group = self.groups.cp
        return local_positions(like.shape[1] * size_of(group), rank_in(group), size_of(group), like.device)

    def _pool(self, hidden: Tensor, pooled: Tensor) -> Tensor:
        """``pooled`` is true at the tokens that may count: all of them, or only each sequence's first or last."""
        pooling = Embedder.of(self.config.embedder).pooling
        if pooling != "mean":
            order = self._positions(pooled) * (1 if pooling == "last" else -1)
            order = torch.where(pooled, order, torch.iinfo(order.dtype).min)
            best = all_gather(order.amax(1, keepdim=True), self.groups.cp, dim=1).amax(1, keepdim=True)
            pooled = pooled & (order == best)
        counted = torch.where(pooled[..., None], hidden.transpose(0, 1).float(), 0)
        sums = sequence_sums(counted, MicroBatch({}, self.groups))
        return nn.functional.normalize(sums, dim=-1)  # which also divides by the length

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor,
        tokentype_ids: Tensor,
        lm_labels: Tensor | None = None,
        pooling_mask: Tensor | None = None,
    ) -> Tensor | dict[str, Tensor | None]:
        hidden = None
        if self.pre_process:
            hidden = self.embedding(input_ids, self._positions(input_ids).expand_as(input_ids), tokentype_ids)
            hidden = self.embedding_norm(hidden.to(self.embedding_norm.weight.dtype))
        hidden = self.encoder(hidden_states=hidden, attention_mask=self.bert_extended_attention_mask(attention_mask))
        if not self.post_process:
            return hidden
        if self.config.pooled:
            return self._pool(hidden, (attention_mask if pooling_mask is None else pooling_mask) != 0)
        logits, _ = self.output_layer(self.lm_head(hidden), weight=self.shared_embedding_or_output_weight())
        orders = None if self.binary_head is None else self.binary_head(self.pooler(hidden, 0))
        if lm_labels is None:
            return {"logits": logits.transpose(0, 1), "binary_logits": orders}
        return {"lm_loss": self.compute_language_model_loss(lm_labels, logits), "binary_logits": orders}

    def sharded_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        owner = MegatronModule if self.config.pooled else BertModel  # the latter expects an output layer
        return owner.sharded_state_dict(self, *args, **kwargs)


@storable
def encoder_forward(model: llm.GPTModel, batch: Batch) -> Any:
    """Calls the model on a batch with the keys of NeMo's BERT, or of its embedding model."""
    if model.config.pooled:
        inputs = batch["input_ids"], batch["attention_mask"], batch["token_type_ids"]
        return model.module(*inputs, pooling_mask=batch.get("pooling_mask"))
    # NeMo's BERT data gives the attention mask the name padding_mask, which everywhere else is true at padding.
    mask = batch["padding_mask"] if "padding_mask" in batch else batch["attention_mask"]
    return model.module(batch["text"], mask, batch["types"], lm_labels=batch["labels"])


@storable
@dataclass
class EncoderConfig(llm.GPTConfig):
    """``transformer_layer_spec`` must be a function that gives a block of BERT's layers."""

    pooled: bool = False
    bert_binary_head: bool = True
    num_tokentypes: int = 2
    layernorm_epsilon: float = 1e-12
    forward_step_fn: Callable[..., Any] = encoder_forward
    data_step_fn: Callable[..., Any] = data_step
    embedder: dict[str, Any] | None = None  # the fields of an ``Embedder``

    def configure_model(self, tokenizer: TokenizerSpec, vp_stage: int | None = None) -> Encoder:
        if self.sequence_parallel:
            raise ValueError("the encoder does not support sequence_parallel")
        padded = get_vocab_size(self, tokenizer.vocab_size, self.make_vocab_size_divisible_by)
        return Encoder(self, self.vocab_size or padded, vp_stage or 0)


@storable
class EncoderModel(GptSubclass):
    """NeMo's own BERT module insists on Transformer Engine. Its GPT module has nothing GPT's but these."""

    pools_whole_sequences = True

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    def _own_loss(self, validation_step: bool) -> Reduction:
        if self.config.pooled:
            return BERTInBatchExclusiveHardNegativesRankingLoss(validation_step)
        return BERTLossReduction(validation_step, add_sop_loss=self.config.bert_binary_head)

    @property
    def training_loss_reduction(self) -> Reduction:
        self._training_loss_reduction: Reduction = self._training_loss_reduction or self._own_loss(False)
        return self._training_loss_reduction

    @property
    def validation_loss_reduction(self) -> Reduction:
        self._validation_loss_reduction: Reduction = self._validation_loss_reduction or self._own_loss(True)
        return self._validation_loss_reduction
