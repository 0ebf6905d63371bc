"""Every setting of Megatron's has been judged, so that one which a new release brings is noticed."""

import dataclasses
import importlib
import inspect
from pathlib import Path

import pytest

from tests.megatron.harness import gpt_in_ddp, text

# isort: split
from megatron.core.distributed import DistributedDataParallelConfig
from megatron.core.models.gpt import GPTModel
from megatron.core.transformer.transformer_config import MLATransformerConfig

from nemo_distloss.megatron import ForwardStep


def judged():
    """The names under each verdict."""
    lines = Path(__file__).with_name("judged_settings.txt").read_text().splitlines()
    sections = "\n".join(line for line in lines if not line.startswith("#")).split("[")[1:]
    return {verdict: names.split() for verdict, _, names in (section.partition("]") for section in sections)}


def test_no_setting_is_unknown():
    names = {
        field.name
        for kind in (MLATransformerConfig, DistributedDataParallelConfig)
        for field in dataclasses.fields(kind)
    }
    models = [GPTModel]
    if importlib.util.find_spec("megatron.core.models.hybrid"):
        models.append(importlib.import_module("megatron.core.models.hybrid.hybrid_model").HybridModel)
    for model in models:
        names |= {*inspect.signature(model.__init__).parameters, *inspect.signature(model.forward).parameters}
    known = [name for section in judged().values() for name in section]
    assert len(known) == len(set(known))
    assert sorted(names - {"self", *known}) == [], "read what these do, and add them to judged_settings.txt"


REFUSED = {
    "sequence_packing_scheduler": "dp_balanced",
    "dynamic_context_parallel": True,
    "hybrid_context_parallel": True,
    "overlap_moe_expert_parallel_comm": True,
    "gtp_weight_remat_size": 2,
    "num_microbatches_with_partial_activation_checkpoints": 1,
    "cuda_graph_impl": "full_iteration",
    "cuda_graph_scope": ["full_iteration"],
}


class FirstOfSeveral:
    """Bridge 0.4.2's iterator for the first virtual stage, which feeds the others' as it is read."""

    def make_proxy(self): ...


def refusals():
    """Both stages raise, before they read or send anything."""
    core, model = gpt_in_ddp(pp=2)
    step = ForwardStep(num_microbatches=1)
    for name, value in REFUSED.items():
        before = dict(vars(core.config))
        setattr(core.config, name, value)
        for more, options in (((), {}), ((True,), {}), ((), {"return_schedule_plan": True})):
            with pytest.raises(ValueError, match=f"does not implement {name}="):
                step(iter([text(1)]), model, *more, **options)
        core.config.__dict__ = before
    with pytest.raises(ValueError, match=r"virtual_pipeline_model_parallel_size needs .* newer than 0\.4\.2"):
        step(FirstOfSeveral(), model)


def test_what_is_refused_is_named_on_every_stage(megatron_ranks):
    assert set(judged()["refused"]) == set(REFUSED)
    megatron_ranks(2, refusals)
