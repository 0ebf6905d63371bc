"""What verl's Megatron engine needs to run without a GPU, Ray or Transformer Engine, and batches in its forms."""

import contextlib
import importlib.util
import sys
from functools import partial
from io import StringIO
from unittest import mock

import torch
import transformers
from tokenizers import Tokenizer, models

from tests.stacks.bridge import Absent, without_transformer_engine

# isort: split
from megatron.core import parallel_state
from megatron.core.distributed.fsdp import mcore_fsdp_adapter
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec, get_gpt_mtp_block_spec
from megatron.core.transformer import multi_token_prediction
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules, get_num_layers_to_build

from nemo_distloss import cpu
from nemo_distloss.models.layers.local import Attention, Norm

# verl 0.9.1 was written for an earlier Megatron-Core. It imports two modules that are gone, and takes a name for a
# class that is now a function.
for _name in ("async_utils", "filesystem_async"):
    if not importlib.util.find_spec(_name := f"megatron.core.dist_checkpointing.strategies.{_name}"):
        sys.modules[_name] = Absent(_name)
if not isinstance(mcore_fsdp_adapter.FullyShardedDataParallel, type):
    mcore_fsdp_adapter.FullyShardedDataParallel = mcore_fsdp_adapter.FullyShardedDataParallelV1

with without_transformer_engine():
    import megatron.bridge.peft.lora
    import megatron.bridge.peft.utils
    import megatron.bridge.training.utils.train_utils
    from tensordict import TensorDict
    from verl.trainer.config import CheckpointConfig
    from verl.utils import tensordict_utils
    from verl.workers.config import ActorConfig, HFModelConfig, McoreEngineConfig, McoreOptimizerConfig
    from verl.workers.engine import EngineRegistry
    from verl.workers.engine.megatron import MegatronEngineWithLMHead
    from verl.workers.utils.losses import ppo_loss
    from verl.workers.utils.padding import left_right_2_no_padding


class _Causal(Attention):
    """For padded rows, verl passes a mask of the tokens. Its padding is on the right, so no token sees any."""

    def forward(self, query, key, value, _, **options):
        return super().forward(query, key, value, None, **options)


def _layers(config, vp_stage=None):
    layer = get_gpt_layer_local_spec()
    layer.submodules.input_layernorm = layer.submodules.pre_mlp_layernorm = Norm
    attention = layer.submodules.self_attention.submodules
    attention.core_attention = _Causal
    if config.qk_layernorm:
        attention.q_layernorm = attention.k_layernorm = Norm
    return TransformerBlockSubmodules([layer] * get_num_layers_to_build(config, vp_stage), layer_norm=Norm)


def _mtp_layers(config, vp_stage=None, **_):
    if not config.mtp_num_layers:
        return None
    block = get_gpt_mtp_block_spec(config, _layers(config, vp_stage), use_transformer_engine=False, vp_stage=vp_stage)
    for layer in block.layer_specs if block else ():
        layer.submodules.enorm = layer.submodules.hnorm = layer.submodules.layer_norm = Norm
    return block


def write_model(folder, family="Qwen3", **settings):
    torch.manual_seed(0)
    config = getattr(transformers, f"{family}Config")(**settings)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    words = Tokenizer(models.WordLevel({"pad": 0, "end": 1}, "pad"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="pad", eos_token="end").save_pretrained(
        folder
    )
    return str(folder)


def new_engine(folder, external_lib, model=(), transformer=(), dtype="float32", lr=1e-3, **settings):
    """As verl's worker makes one. Without an ``external_lib`` it is the stock engine. What it printed is ``said``."""
    cpu.enable()
    torch.cuda.mem_get_info = lambda *_: (0, 0)  # which verl logs
    multi_token_prediction.is_inference_column_parallel_linear = lambda _: False  # see tests.megatron.harness
    megatron.bridge.peft.utils.HAVE_TE = False  # it takes Megatron-Core's placeholders for Transformer Engine
    on_cpu = {"apply_rope_fusion": False, "gradient_accumulation_fusion": False, "persist_layer_norm": False}
    on_cpu["transformer_layer_spec"] = _layers
    config = McoreEngineConfig(override_transformer_config=on_cpu | dict(transformer), **settings)
    vars(config)["dtype"] = dtype  # the config allows only 16 bits, though the engine runs in fp32
    local_mtp = mock.patch("megatron.bridge.models.gpt_provider.mtp_block_spec", _mtp_layers)
    with contextlib.redirect_stdout(StringIO()) as printed, local_mtp:
        model_config = HFModelConfig(path=folder, external_lib=external_lib, **dict(model))
        kind = EngineRegistry.get_engine_cls("language_model", "megatron") if external_lib else MegatronEngineWithLMHead
        engine = kind(model_config, config, McoreOptimizerConfig(lr=lr, total_training_steps=99), CheckpointConfig())
        engine.initialize()
    engine.said = [line for line in printed.getvalue().splitlines() if line.startswith("nemo_distloss")]
    return engine


def rollouts(ids, is_token, response_mask, **fields):
    """As verl's trainers hold them: prompts padded on the left, and responses on the right."""
    prompt = ids.shape[1] - response_mask.shape[1]
    fields |= {"input_ids": ids, "prompts": ids[:, :prompt], "responses": ids[:, prompt:]}
    fields |= {"attention_mask": is_token.long(), "position_ids": (is_token.cumsum(1) - 1).clamp(min=0)}
    return TensorDict(fields | {"response_mask": response_mask.long()}, len(ids))


def for_engine(data, form="padded", micro_batch_size=2, **options):
    """This DP rank's part. ``loss_mask`` is ``"padded"`` responses, ``"nested"`` ones, or ``"whole"`` sequences."""
    rows = len(data)
    data = data.chunk(parallel_state.get_data_parallel_world_size())[parallel_state.get_data_parallel_rank()]
    data = left_right_2_no_padding(data.clone())
    if form != "padded":
        prompt = data["prompts"].shape[1]
        is_token = data.pop("attention_mask").bool()

        def nested(values, kept):
            parts = [row[is_kept] for row, is_kept in zip(values, kept, strict=True)]
            return torch.nested.as_nested_tensor(parts, layout=torch.jagged)

        whole_mask = nested(torch.nn.functional.pad(data["loss_mask"], (prompt, 0)), is_token)
        data["prompts"] = nested(data["prompts"], is_token[:, :prompt])
        for key in ("responses", "response_mask", "loss_mask", "advantages", "old_log_probs", "ref_log_prob"):
            data[key] = nested(data[key], is_token[:, prompt:])
        del data["max_response_len"]
        if form == "whole":
            data["loss_mask"] = whole_mask
            del data["response_mask"]
    sizes = {"use_dynamic_bsz": False, "micro_batch_size_per_gpu": micro_batch_size, "global_batch_size": rows}
    tensordict_utils.assign_non_tensor(data, **sizes, **options)
    return data


def actor(**options):
    return ActorConfig(strategy="megatron", use_dynamic_bsz=True, rollout_n=1, **options)


def policy_loss(**options):
    return partial(ppo_loss, config=actor(**options))


def gradient_of(engine):
    trained = [weight for chunk in engine.module for weight in chunk.parameters() if weight.requires_grad]
    return torch.cat([weight.main_grad.flatten() for weight in trained])
