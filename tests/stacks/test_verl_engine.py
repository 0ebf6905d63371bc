"""verl's real Megatron engine, with ``external_lib=nemo_distloss.verl`` and without, in fp32 on gloo ranks."""

import sys
from functools import partial
from unittest import mock

import pytest
import torch
import transformers

from tests.costs import Costs
from tests.dense import assert_near
from tests.ranks import Ranks

OURS = "nemo_distloss.verl"
VOCABULARY, ROWS, PROMPT, RESPONSE, TOP_K = 256, 8, 12, 10, 5
SIZES = {"vocab_size": VOCABULARY, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 4}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8, "initializer_range": 0.2}
TP, PP, CP = ({f"{kind}_parallel_size": 2} for kind in ("tensor_model", "pipeline_model", "context"))
NO_SP = TP | {"sequence_parallel": False}


@pytest.fixture(scope="module")
def verl_ranks():
    pool = Ranks("tests.stacks.verl_harness", CUDA_VISIBLE_DEVICES="")
    yield pool
    pool.close()


@pytest.fixture(scope="module")
def folders(tmp_path_factory, verl_ranks):
    return verl_ranks(1, write_models, tmp_path_factory.mktemp("verl"))[0]


def write_models(folder):
    from tests.stacks.verl_harness import write_model

    return {tied: write_model(folder / str(tied), tie_word_embeddings=tied, **SIZES) for tied in (False, True)}


def example(folder, temperatures):
    """Responses have holes, as for a tool's output. Its old and reference log-probs are near transformers' own."""
    from tests.stacks.verl_harness import rollouts

    torch.manual_seed(1)
    ids = torch.randint(2, VOCABULARY, (ROWS, PROMPT + RESPONSE))
    place = torch.arange(PROMPT + RESPONSE) - PROMPT
    is_token = (place >= -torch.randint(2, PROMPT, (ROWS, 1))) & (place < torch.randint(3, RESPONSE + 1, (ROWS, 1)))
    mask = is_token[:, PROMPT:] & (torch.rand(ROWS, RESPONSE) < 0.75)
    mask[2] = False
    advantages = torch.randn(ROWS, RESPONSE) * (torch.arange(ROWS) % 3 != 0)[:, None]
    data = rollouts(
        ids, is_token, mask, advantages=advantages, temperature=torch.tensor(temperatures).repeat(ROWS)[:ROWS]
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float64)
    with torch.no_grad():
        logits = model(**data.select("input_ids", "attention_mask", "position_ids")).logits
    logits = logits / data["temperature"][:, None, None]
    data["dense"] = logits[:, PROMPT - 1 : -1].log_softmax(-1).gather(-1, data["responses"][..., None])[..., 0].float()
    data["old_log_probs"], data["ref_log_prob"] = data["dense"] + 0.2 * torch.randn(2, ROWS, RESPONSE)
    teacher = (logits.float() + torch.randn(logits.shape)).log_softmax(-1)
    data["teacher_logprobs"], data["teacher_ids"] = teacher.topk(TOP_K)
    return data


def loss_for(form, distil):
    from verl.trainer.distillation import distillation_ppo_loss
    from verl.workers.config import DistillationConfig, DistillationLossConfig
    from verl.workers.utils.losses import sft_loss

    from tests.stacks.verl_harness import actor, policy_loss

    if form == "whole":
        return partial(sft_loss, config=actor())
    if distil is None:
        return policy_loss(entropy_coeff=0.05, use_kl_loss=True)
    options = DistillationLossConfig(loss_mode="forward_kl_topk", topk=TOP_K, use_policy_gradient=False, **distil)
    return partial(
        distillation_ppo_loss, config=actor(), distillation_config=DistillationConfig(distillation_loss=options)
    )


def step(engine, data, form, distil, asked):
    """``infer_batch``, ``train_batch`` and ``infer_batch`` again. The results are those of the unmasked tokens."""
    from verl.workers.utils.padding import no_padding_2_padding

    from tests.stacks.verl_harness import for_engine, gradient_of

    padded = for_engine(data)
    mask = padded["response_mask"].bool()

    def unmasked(outputs, when):
        found = outputs.get("model_output", {}).items()
        return {f"{name} {when}": no_padding_2_padding(values, padded)[mask] for name, values in found}

    def infer(when):
        with engine.eval_mode():
            batch = for_engine(data, form, calculate_entropy=True, calculate_sum_pi_squared=True)
            return unmasked(engine.infer_batch(batch), when)

    results = infer("before")
    with engine.train_mode():
        output = engine.train_batch(for_engine(data, form, **asked), loss_for(form, distil))
        results |= {"gradient": gradient_of(engine)} | unmasked(output, "in training")
    mtp = {name: torch.tensor(value) for name, value in output.get("metrics", {}).items() if "mtp" in name}
    return results | mtp | infer("after"), padded["dense"][mask]


def compare(
    folder, form="padded", temperatures=(0.7,), distil=None, asked=(), schedule="auto", change=None, **settings
):
    from nemo_distloss.vocab.head.plan import HeadOptions
    from tests.stacks.verl_harness import new_engine

    data = example(folder, temperatures)
    asked = {"calculate_entropy": True, "distillation_use_topk": distil is not None} | dict(asked)
    found = []
    for library in (None, OURS):
        engine = (change or new_engine)(folder, library, **settings)
        engine.head_options = HeadOptions(schedule)
        found.append(step(engine, data, form, distil, asked))
    (stock, _), (ours, dense) = found
    assert type(engine).__module__.startswith(OURS)
    assert len(engine.said) == (torch.distributed.get_rank() == 0)
    assert ours.keys() == stock.keys()
    for name, expected in stock.items():
        error = (ours[name] - expected).double().norm() / expected.double().norm().clamp(min=1e-30)
        assert error < (1e-3 if name.endswith("after") else 1e-5), name  # Adam magnifies the gradient's rounding
    if "log_probs before" in ours and change is None:
        assert_near(ours["log_probs before"], dense)
    return sorted(ours)


def with_mtp(folder, library, **settings):
    """The folder has no weights for MTP layers, so all weights are drawn."""
    from megatron.bridge import AutoBridge
    from verl.workers.config import MtpConfig

    from nemo_distloss.megatron.stacks.model import language_model
    from nemo_distloss.megatron.weights import initialise
    from tests.stacks.verl_harness import new_engine

    def draw(_, chunks, *__, **___):
        for chunk in chunks:
            initialise(language_model(chunk), 0, VOCABULARY)

    model = {"mtp": MtpConfig(enable=True, enable_train=True), "override_config": {"num_nextn_predict_layers": 2}}
    with mock.patch.object(AutoBridge, "load_hf_weights", draw):
        engine = new_engine(folder, library, model, {"mtp_num_layers": 2}, **settings)
    for core in map(language_model, engine.module):  # verl's copy of this method lacks a newer argument
        core._postprocess = partial(lambda run, mtp_input_mask=None, **given: run(**given), core._postprocess)
    return engine


TOP_K_ALONE = {"distillation_only": True, "calculate_entropy": False}
CASES = {
    "padded responses": (1, False, {}),
    "nested responses, recomputed": (1, True, {"form": "nested", "schedule": "recompute"}),
    "whole sequences in buckets": (1, False, {"form": "whole", "pad_to_length": True, "pad_to_length_bucket": 32}),
    "DP with overlap": (2, True, {"override_ddp_config": {"overlap_grad_reduce": True}, "temperatures": (0.7, 1.2)}),
    "TP with SP, temperatures": (2, False, TP | {"temperatures": (0.7, 1.0, 1.3), "form": "nested"}),
    "TP without SP, padded rows": (2, False, NO_SP | {"use_remove_padding": False}),
    "CP": (2, False, CP | {"form": "whole"}),
    "virtual stages": (2, True, PP | {"virtual_pipeline_model_parallel_size": 2}),
    "LoRA": (2, False, TP | {"model": {"lora": {"rank": 4, "alpha": 8, "type": "lora"}}}),
}


@pytest.mark.parametrize("case", CASES)
def test_it_has_the_results_and_the_gradient_of_the_stock_engine(verl_ranks, folders, case):
    size, tied, options = CASES[case]
    assert "entropy before" in verl_ranks(size, compare, folders[tied], **options)[-1]


@pytest.mark.parametrize("layout", [TP, PP, CP], ids=["TP", "PP", "CP"])
def test_multi_token_prediction(verl_ranks, folders, layout):
    results = verl_ranks(2, compare, folders[layout is TP], change=with_mtp, **layout)
    assert any(name.startswith("mtp_losses") for names in results for name in names)


@pytest.mark.parametrize(
    "options",
    [
        TP | {"distil": {"log_prob_min_clamp": -3.0}, "asked": {"calculate_entropy": False}, "temperatures": (1, 0.5)},
        CP | {"distil": {"log_prob_min_clamp": None, "use_task_rewards": False}, "asked": TOP_K_ALONE},
        {"distil": {}, "schedule": "recompute"},
    ],
    ids=["TP", "CP", "DP"],
)
def test_top_k_distillation(verl_ranks, folders, options):
    assert "overlap_token_advantage in training" in verl_ranks(2, compare, folders[False], **options)[0]


def multiplied_rows(folder):
    from tests.stacks.verl_harness import for_engine, new_engine, policy_loss

    data = example(folder, [1.0])
    data["old_log_probs"] = data["dense"]  # so that no token is clipped
    counts = {}
    for library in (None, OURS, f"{OURS}.all_tokens"):
        engine = new_engine(folder, library)
        with engine.eval_mode(), Costs() as inference:
            log_probs = engine.infer_batch(for_engine(data))["model_output"]["log_probs"].values()
        with engine.train_mode(), Costs() as training:
            engine.train_batch(for_engine(data), policy_loss())
        counts[library] = torch.tensor([inference.multiplications, training.multiplications]), log_probs
    tokens, unmasked = data["attention_mask"].sum(), data["response_mask"].sum()
    trained = (data["response_mask"] * data["advantages"]).count_nonzero()
    saved = (counts[None][0] - counts[OURS][0]) / (SIZES["hidden_size"] * VOCABULARY)
    assert saved.tolist() == [tokens - unmasked, 3 * tokens - unmasked - 2 * trained], saved
    assert counts[OURS][1].count_nonzero() == unmasked
    assert_near(counts[f"{OURS}.all_tokens"][1], counts[None][1])


def test_it_multiplies_only_the_rows_that_count_unless_all_are_asked_for(verl_ranks, folders):
    verl_ranks(1, multiplied_rows, folders[False])


def refusals(folder):
    import verl

    from tests.stacks.verl_harness import new_engine

    cases = {
        "use_fused_kernels is set": {"use_fused_kernels": True},
        "use_megatron_fsdp is set": {"use_megatron_fsdp": True},
        "output layer is adapted": {
            "model": {"lora": {"rank": 4, "type": "lora", "target_modules": ["output_layer", "linear_qkv"]}}
        },
    }
    for message, settings in cases.items():  # the first stage has no output layer, and raises too
        with pytest.raises(ValueError, match=message):
            new_engine(folder, OURS, **PP, **settings)
    with mock.patch.object(verl, "__version__", "9.9"):
        said = new_engine(folder, OURS, **PP).said
    return said


def test_what_it_cannot_fuse_is_refused_at_the_start_and_an_unknown_release_is_named(verl_ranks, folders):
    (line,), nothing = verl_ranks(2, refusals, folders[False])
    assert "has not been tested with verl 9.9" in line
    assert not nothing


def selection(folder):
    from verl.workers.engine import EngineRegistry
    from verl.workers.engine.megatron import MegatronEngineWithLMHead

    import nemo_distloss.megatron  # noqa: F401
    from tests.stacks.verl_harness import new_engine

    def attributes():
        modules = [module for name, module in list(sys.modules.items()) if name.startswith("verl.")]
        return {owner: dict(vars(owner)) for owner in [*modules, *MegatronEngineWithLMHead.__mro__]}

    new_engine(folder, None)
    assert EngineRegistry.get_engine_cls("language_model", "megatron") is MegatronEngineWithLMHead
    before = attributes()
    assert type(new_engine(folder, OURS)) is not MegatronEngineWithLMHead
    after = attributes()
    assert all(after[owner][name] is value for owner, values in before.items() for name, value in values.items())


def test_only_the_key_selects_it_and_nothing_in_verl_is_rebound(verl_ranks, folders):
    verl_ranks.restart()
    verl_ranks(1, selection, folders[False])


def drop_in(folder, layout):
    from verl.models.mcore import model_forward_fused

    from nemo_distloss import rl
    from tests.stacks.verl_harness import for_engine, gradient_of, new_engine, policy_loss

    data = example(folder, [0.7])
    gradients = []
    for is_fused in (False, True):
        engine = new_engine(folder, None, use_fused_kernels=is_fused, **layout)
        with (
            engine.train_mode(),
            mock.patch.object(model_forward_fused, "linear_cross_entropy", rl.linear_cross_entropy),
        ):
            engine.train_batch(for_engine(data, calculate_entropy=True), policy_loss(entropy_coeff=0.05))
            gradients.append(gradient_of(engine))
    assert (gradients[1] - gradients[0]).norm() < 1e-5 * gradients[0].norm()


@pytest.mark.parametrize("layout", [TP, NO_SP], ids=["SP", "no SP"])
def test_the_drop_in_has_the_right_gradient_under_tp(verl_ranks, folders, layout):
    verl_ranks(2, drop_in, folders[False], layout)
