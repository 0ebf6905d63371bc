"""``check --loss`` on the loss functions of Megatron-LM, where there is no NeMo."""

import tests.megatron.harness  # noqa: F401  (which prepares the import of Megatron-Core)

# isort: split
from megatron.training import get_args
from megatron.training.losses import language_model_loss

from nemo_distloss.cli.main import main


def reads_the_flags(loss_mask, output, model):
    assert get_args().context_parallel_size == model.config.context_parallel_size
    assert get_args().check_for_nan_in_loss_and_grad
    return language_model_loss(loss_mask, output)


def test_a_loss_func_that_reads_the_flags(capsys):
    assert main(["check", "--loss", f"{__name__}.reads_the_flags", "--cp", "2"]) == 1
    assert "as a mean of means is" in capsys.readouterr().out
