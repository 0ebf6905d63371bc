"""A step's process groups are the model's, with or without ``parallel_state``."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from tests.megatron.harness import (
    VOCABULARY,
    dense_mean,
    destroy_groups,
    gpt_in_ddp,
    layer_spec,
    micro_batches,
    sequences_of,
    since,
    start,
    text,
)

# isort: split
from megatron.core import parallel_state
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer.transformer_layer import TransformerLayer

from nemo_distloss.losses import MaskedTokenLoss
from nemo_distloss.megatron import ForwardStep, Objective
from nemo_distloss.megatron.moe.layer import MegatronMoe
from tests.parity import assert_exact, copies, gradients, layout_id


def forgetting_parallel_state():
    """It then counts as not initialised. The model's groups live on, and so does what older layers ask it for."""
    return mock.patch.multiple(parallel_state, _DATA_PARALLEL_GROUP=None, _DATA_PARALLEL_GROUP_WITH_CP=None)


def without_parallel_state(**layout):
    """The schedule's own arithmetic is written out, because older ones read ``parallel_state``."""
    core, model = gpt_in_ddp(**layout)
    ours = micro_batches(text(8))[
        parallel_state.get_data_parallel_rank() :: parallel_state.get_data_parallel_world_size()
    ]
    step = ForwardStep(vocab_size=VOCABULARY, num_microbatches=len(ours))
    batches, reports = iter(ours), []
    with forgetting_parallel_state():
        assert not parallel_state.model_parallel_is_initialized()
        for _ in ours:
            output, loss_func = step(batches, model)
            loss, count, report = loss_func(output)
            (loss / count / len(ours)).backward()
            reports.append(report)
        model.finish_grad_sync()
        loss = step.objective.metrics(step.objective.reduce(reports))["loss"]
    return SimpleNamespace(weights=copies([core]), grads=gradients([core]), loss=loss)


@pytest.mark.parametrize("layout", [{}, {"cp": 2}], ids=layout_id)
def test_the_gradient_is_exact_without_parallel_state(megatron_ranks, layout):
    results = megatron_ranks(2, without_parallel_state, **layout)
    assert_exact(results, lambda weights: dense_mean(weights, sequences_of(text(8))))


def without_any_groups():
    core, model = gpt_in_ddp(num_moe_experts=4)
    batch = {"loss_mask": torch.ones(1, 3)}
    objective = Objective(MaskedTokenLoss(), model=model)
    with forgetting_parallel_state():
        objective.count([batch], core.config)
    assert objective.tokens == 6
    destroy_groups()
    core.pg_collection = None
    for action in (
        lambda: Objective(MaskedTokenLoss()).count([batch], core.config),
        lambda: Objective(MaskedTokenLoss()).loss_func(batch, torch.ones(1, 3)),
        lambda: ForwardStep(num_microbatches=1)(iter([text(1)]), core),
        lambda: MegatronMoe(core.config),
    ):
        with pytest.raises(RuntimeError, match=r"2 ranks run, and their process groups .*dp_cp.* cannot be found"):
            action()


def test_ranks_that_find_no_groups_raise(megatron_ranks):
    megatron_ranks(2, without_any_groups)


def experts_of_a_layer():
    config = start(ep=2, num_moe_experts=4, moe_shared_expert_intermediate_size=8)
    groups = ProcessGroupCollection.use_mpu_process_groups()
    with forgetting_parallel_state():
        moe = TransformerLayer(config, layer_spec(config).submodules, pg_collection=groups).mlp
    assert moe.groups.ep is groups.ep
    assert len(moe.layer.experts.fc1) == 2
    assert moe.sharded_state_dict()["layer.gate.weight"].replica_id == (0, 0, groups.dp_cp.rank())


@since(18)  # before that, a transformer layer passes its groups to Megatron's own MoE layer alone
def test_our_experts_take_their_layers_groups(megatron_ranks):
    megatron_ranks(2, experts_of_a_layer)
