"""Trains a small GPT with Megatron-LM's own ``pretrain``, on the exact loss and the fused head.

    torchrun --nproc-per-node 2 examples/megatron_lm.py --tensor-model-parallel-size 2

It needs Megatron-Core 0.21, whose wheel has ``megatron.training``. With no GPU it runs on CPU ranks. Any of
Megatron-LM's flags may follow.
"""

import os
import sys
from pathlib import Path

from nemo_distloss import cpu
from nemo_distloss.megatron import ForwardStep

# isort: split
import megatron.core.datasets
import torch
from megatron.core import parallel_state
from megatron.core.enums import ModelType
from megatron.training import argument_utils, pretrain
from megatron.training.arguments import parse_and_validate_args
from megatron.training.datasets.providers import build_gpt_datasets
from megatron.training.global_vars import set_run_config

SMALL_RUN = """
--num-layers 2 --hidden-size 64 --num-attention-heads 4 --seq-length 32 --max-position-embeddings 32
--mock-data --tokenizer-type NullTokenizer --vocab-size 100 --num-workers 0 --no-one-logger
--micro-batch-size 2 --global-batch-size 8 --lr 1e-2 --train-iters 30
--log-interval 10 --eval-iters 1 --eval-interval 30
"""
WITHOUT_TRANSFORMER_ENGINE = """
--transformer-impl local --no-gradient-accumulation-fusion --no-masked-softmax-fusion --no-persist-layer-norm
--no-rope-fusion
"""
ON_THE_CPU = "--distributed-backend gloo --use-cpu-initialization"


def datasets(sizes, vp_stage=None):
    """On every stage, because the middle ones too must know where packed documents end."""
    is_first = parallel_state.get_tensor_model_parallel_rank() == 0
    return build_gpt_datasets(sizes, vp_stage, built_on_rank=lambda **_: is_first)


datasets.is_distributed = True


def prepare_machine():
    """Returns the flags that this machine needs."""
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "1")
    # The loop runs make for the datasets' helper library. The wheel has that built, and no Makefile.
    if not Path(megatron.core.datasets.__path__[0], "Makefile").exists():
        os.environ["MAKEFLAGS"] = "--version"
    if torch.cuda.is_available():
        return WITHOUT_TRANSFORMER_ENGINE
    cpu.enable()
    return WITHOUT_TRANSFORMER_ENGINE + ON_THE_CPU


def main():
    sys.argv[1:1] = (SMALL_RUN + prepare_machine()).split()
    args = parse_and_validate_args()
    model = argument_utils.gpt_config_from_args(args)
    data = argument_utils.gpt_data_config_from_args(args)
    config = argument_utils.pretrain_cfg_container_from_args(args, model, data_cfg=data)
    set_run_config(config)
    pretrain(config, datasets, ModelType.encoder_or_decoder, ForwardStep())


if __name__ == "__main__":
    main()
