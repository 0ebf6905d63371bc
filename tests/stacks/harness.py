"""What the tests of both stacks share: a corpus on disk, a Llama that runs on a CPU, and a record of each step."""

import contextlib
import random
from io import StringIO
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tests.megatron.harness import VOCABULARY, layer_spec

# isort: split
from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder
from megatron.core.transformer import multi_token_prediction
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules, get_num_layers_to_build

from nemo_distloss.megatron.stacks.model import language_model
from nemo_distloss.megatron.weights import pieces
from nemo_distloss.models.layers.local import Norm
from tests.parity import assert_exact, whole

EOD, STEPS, GLOBAL_BATCH = VOCABULARY - 1, 3, 8


def write_corpus(prefix, longest):
    """With ``eod_mask_loss``, documents of uneven lengths make the masks uneven."""
    draw, builder = random.Random(longest), IndexedDatasetBuilder(f"{prefix}.bin", np.int32)
    for _ in range(600):
        document = torch.tensor([*draw.choices(range(EOD), k=draw.randint(1, longest)), EOD])
        builder.add_document(document, [len(document)])
    builder.finalize(f"{prefix}.idx")
    return str(prefix)


def layers(config, vp_stage=None, pp_rank=None, ours=True):
    config = getattr(config, "transformer", config)
    multi_token_prediction.is_inference_column_parallel_linear = lambda _: False  # see tests.megatron.harness
    count = get_num_layers_to_build(config, vp_stage, pp_rank)
    return TransformerBlockSubmodules([layer_spec(config, ours)] * count, layer_norm=Norm)


def pieces_of(model):
    """Given its DP group, a model needs no ``parallel_state`` for this."""
    state = model.sharded_state_dict(metadata={"dp_cp_group": model.pg_collection.dp_cp})
    return pieces(SimpleNamespace(sharded_state_dict=lambda: state))


class Record:
    """Sets weights that do not depend on the layout, and keeps each step's weights, gradient and logged values."""

    def __init__(self, callbacks, sets_weights=True):
        self.steps, self.validation, self.sets_weights = [], {}, sets_weights
        for event in ("on_train_start", "on_train_step_start", "on_train_step_end", "on_eval_end"):
            callbacks.register(event, getattr(self, event))

    def on_train_start(self, context):
        self.models = [language_model(chunk) for chunk in context.model]
        if not self.sets_weights:
            return
        for piece in (piece for model in self.models for piece in pieces_of(model)):
            draw = torch.Generator().manual_seed(sum(piece.key.encode()) * 100 + sum(piece.place))
            shape = (256, *piece.shape[1:]) if piece.by_vocabulary else piece.shape
            piece.data.data.copy_(0.2 * torch.randn(shape, generator=draw)[piece.region] + ("norm" in piece.key))
        context.optimizer.reload_model_params()

    def copies(self):
        return [piece._replace(data=piece.data.detach().clone()) for model in self.models for piece in pieces_of(model)]

    def on_train_step_start(self, _):
        self.steps.append(SimpleNamespace(weights=self.copies()))

    def on_train_step_end(self, context):
        parameters = {parameter: parameter.data for model in self.models for parameter in model.parameters()}
        for parameter in parameters:
            parameter.data = parameter.main_grad.to(parameter.dtype)  # another dtype would cost it DDP's hook
        grads = self.copies()
        for parameter, data in parameters.items():
            parameter.data = data
        logged = {key: value.item() for key, value in context.loss_dict.items()}
        vars(self.steps[-1]).update(
            grads=grads, logged=logged, norm=float(context.grad_norm), loss=logged.get("lm loss")
        )

    def on_eval_end(self, context):
        self.validation = {key: value.item() for key, value in (context.total_loss_dict or {}).items()}


@contextlib.contextmanager
def printing():
    with contextlib.redirect_stdout(StringIO()) as text:
        yield text


def by_step(results):
    """For each step, every rank's record of it, the last stage's first."""
    return list(zip(*(result.steps for result in results[::-1]), strict=True))


def assert_steps_exact(results, dense_loss):
    """``dense_loss(weights, step)``. The norm that the loop logs must be that of the whole gradient too."""
    assert len(by_step(results)) == STEPS
    for number, step in enumerate(by_step(results)):
        assert_exact(step, lambda weights, number=number: dense_loss(weights, number))
        norm = torch.cat([grad.flatten() for grad in whole(step, "grads").values()]).norm()
        assert step[0].norm == pytest.approx(norm.item(), 1e-5)
