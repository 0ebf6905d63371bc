"""The small GPT that the checks run through Megatron's schedule, first on one rank and then at the layout."""

from collections.abc import Iterator
from contextlib import contextmanager

import nemo_distloss.megatron  # noqa: F401  # isort: skip  (first: it prepares Megatron's import)

import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.enums import ModelType
from megatron.core.models.gpt import GPTModel
from megatron.core.transformer import TransformerConfig
from torch import Tensor

from nemo_distloss import cpu
from nemo_distloss.cli.check.layout import Layout
from nemo_distloss.cli.world import join_world, leave_world, world_store
from nemo_distloss.megatron.weights import Piece, initialise, pieces
from nemo_distloss.models.layers.gpt import gpt_block

LIMIT = 1e-4


class SmallGpt:
    """Its sizes suit the layout that is checked. Its weights are the same at any layout."""

    def __init__(self, layout: Layout, per_token: bool) -> None:
        self.layout = layout
        self.per_token = per_token
        self.vocabulary = 64 * layout.tp
        self.length = 16 * layout.cp

    def build(self, layout: Layout, sequence_parallel: bool = False) -> DistributedDataParallel:
        tensor_parallel.model_parallel_cuda_manual_seed(1)
        config = TransformerConfig(
            tensor_model_parallel_size=layout.tp,
            pipeline_model_parallel_size=layout.pp,
            context_parallel_size=layout.cp,
            sequence_parallel=sequence_parallel,
            num_layers=self.layout.pp,
            hidden_size=16 * self.layout.tp,
            num_attention_heads=2 * self.layout.tp,
            hidden_dropout=0.0,
            attention_dropout=0.0,
            init_method_std=0.2,
            pipeline_dtype=torch.float32,
            calculate_per_token_loss=self.per_token,
            finalize_model_grads_func=finalize_model_grads,
        )
        ends = parallel_state.is_pipeline_first_stage(), parallel_state.is_pipeline_last_stage()
        model = GPTModel(config, gpt_block(config), self.vocabulary, self.length, *ends).cuda()
        model.model_type = ModelType.encoder_or_decoder
        initialise(model, 1, self.vocabulary)
        return DistributedDataParallel(config, DistributedDataParallelConfig(), model)


def gradient_of(model: DistributedDataParallel) -> list[Piece]:
    """This rank's pieces. They take the place of the model's weights."""
    for parameter in model.parameters():
        parameter.data = parameter.main_grad
    return list(pieces(model.module))


def side_by_side(found: list[Piece], reference: list[Piece]) -> tuple[list[Tensor], list[Tensor]]:
    """This rank's pieces, and the same parts of the one rank's."""
    whole = {(piece.key, piece.place): piece.data for piece in reference}
    return [piece.data for piece in found], [whole[piece.key, piece.place][piece.region] for piece in found]


@contextmanager
def alone_before(layout: Layout) -> Iterator[None]:
    """In the block, each rank has a world of its own. Afterwards it joins the others."""
    if not torch.cuda.is_available():
        cpu.enable()
    store = world_store()  # first, or a socket of the lone world might take its port
    join_world(dist.HashStore(), alone=True)
    parallel_state.initialize_model_parallel()
    yield
    parallel_state.destroy_model_parallel()
    leave_world()
    join_world(store)
    parallel_state.initialize_model_parallel(layout.tp, layout.pp, context_parallel_size=layout.cp)
