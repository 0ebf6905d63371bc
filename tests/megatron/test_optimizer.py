"""The distributed optimizer around torch's Adam, which is what it has without Transformer Engine or Apex."""

from tests.megatron.harness import VOCABULARY, gpt_in_ddp, run_schedule, text  # isort: skip

import torch
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer

from nemo_distloss.megatron import ForwardStep, prepare_optimizer


def new_run():
    core, model = gpt_in_ddp(ddp={"use_distributed_optimizer": True})
    optimizer = get_megatron_optimizer(OptimizerConfig(lr=0.01, use_distributed_optimizer=True), [model])
    prepare_optimizer(optimizer)

    def train():
        run_schedule(ForwardStep(vocab_size=VOCABULARY, num_microbatches=1), model, iter([text(4)]), 1, 4)
        optimizer.step()

    return list(core.parameters()), optimizer.chained_optimizers[0], train


def resumed():
    """These are the calls with which Megatron loads a checkpoint."""
    expected, first, train_first = new_run()
    weights, second, train_second = new_run()
    train_first()
    second.load_state_dict(second.state_dict())
    second.load_state_dict(first.state_dict())
    for source, target in zip(expected, weights, strict=True):
        states = first._get_main_param_and_optimizer_states(source)
        second._set_main_param_and_optimizer_states(target, {key: states[key] for key in states.keys() - {"step"}})
    train_first()
    train_second()
    assert {int(state["step"]) for state in second.optimizer.state.values()} == {2}
    torch.testing.assert_close(weights, expected)


def test_it_resumes_with_each_parameters_own_step_count(megatron_ranks):
    megatron_ranks(1, resumed)
