"""``plan``'s figures against counted ones. Those of bytes moved are in tests/null_gpu."""

import json
import subprocess
import sys
from unittest import mock

import pytest
import torch
from megatron.core.tensor_parallel.cross_entropy import vocab_parallel_cross_entropy

from nemo_distloss.cli.main import main
from nemo_distloss.vocab.head import Head
from nemo_distloss.vocab.head.fused import FusedLogits
from nemo_distloss.vocab.head.plan import HeadOptions
from nemo_distloss.vocab.head.source import HeadHint
from tests.costs import MIB, Costs
from tests.recipes.harness import QUICK, SMALL, train
from tests.test_docs import ROOT, blocks
from tests.vocab.test_costs import needs_out_dtype


@pytest.fixture
def plan(capfd):
    def planned(words):
        assert main(["plan", *words.split()]) == 0
        return json.loads(capfd.readouterr().out.splitlines()[-1])

    return planned


def on_meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, device="meta", dtype=dtype, requires_grad=dtype.is_floating_point)


@needs_out_dtype
@pytest.mark.parametrize(
    ("tokens", "vocab_size", "more", "schedule"),
    [
        (8192, 16032, "", "keep"),
        (8192, 128256, "", "chunk"),
        (32768, 128256, "grad_dtype=bf16", "chunk"),
        (32768, 128256, "loss=dpo", "recompute"),
    ],
)
def test_our_memory_is_the_counted_one(plan, tokens, vocab_size, more, schedule):
    planned = plan(f"tokens={tokens} hidden_size=4096 vocab_size={vocab_size} {more}")
    hidden, weight, labels = on_meta(tokens, 4096), on_meta(vocab_size, 4096), on_meta(tokens, dtype=torch.int64)
    main_grad = on_meta(vocab_size, 4096, dtype=torch.bfloat16 if "bf16" in more else torch.float32).detach()
    sink, plans = mock.MagicMock(buffer=main_grad, **{"weight_grad_is.return_value": "accumulated"}), []
    source = FusedLogits(
        hidden, weight, None, None, HeadOptions(skip_ignored=False), new_sink=lambda: sink, report=plans.append
    )
    head = Head(source.with_hint(HeadHint(grad_scale=torch.ones((), device="meta"))))
    with Costs() as counted:
        loss = (
            head.token_log_probs(labels).log_probs.sum()
            if "dpo" in more
            else head.cross_entropy(labels, reduction="sum")
        )
        loss.backward()
    assert planned["schedule"] == plans[0].schedule == schedule
    assert planned["memory_bytes"] == plans[0].nbytes
    copies = 1 if schedule == "chunk" else 2  # the gradient, and the rows that are kept in place of the model's own
    assert planned["memory_bytes"] == pytest.approx(counted.peak * MIB - copies * hidden.nbytes, 0.05)


@pytest.mark.parametrize(("name", "dtype"), [("bf16", torch.bfloat16), ("fp32", torch.float32)])
def test_the_stock_heads_memory_is_the_counted_one(plan, name, dtype):
    hidden, weight = on_meta(8192, 64, dtype=dtype), on_meta(128256, 64, dtype=dtype)
    module = sys.modules[vocab_parallel_cross_entropy.__module__]
    alone = {"get_tensor_model_parallel_rank": lambda: 0, "get_tensor_model_parallel_world_size": lambda: 1}
    alone["get_tensor_model_parallel_group"] = lambda: None
    with mock.patch.multiple(module, **alone), mock.patch("torch.distributed.all_reduce"), Costs() as counted:
        vocab_parallel_cross_entropy(hidden @ weight.T, on_meta(8192, dtype=torch.int64)).sum().backward()
    planned = plan(f"tokens=8192 hidden_size=64 vocab_size=128256 dtype={name}")
    assert planned["stock_memory_bytes"] == pytest.approx(counted.peak * MIB, 0.05)


def test_with_sizes_it_needs_torch_alone_and_prints_what_the_docs_show():
    page = ROOT / "docs/planning.md"
    program = """
import sys
sys.modules.update(dict.fromkeys(["megatron", "nemo", "hydra", "omegaconf", "yaml", "transformers", "pyarrow"]))
from nemo_distloss.cli.main import main
sys.exit(main())
"""
    words = blocks(page, "sh")[0].splitlines()[0].split()[1:]
    printed = subprocess.run([sys.executable, "-c", program, *words], capture_output=True, text=True, check=True).stdout
    assert printed.rstrip().rpartition("\n")[0] in page.read_text()


def test_the_docs_other_commands(plan):
    stock, ours = (
        plan(line.partition("plan ")[2]) for line in blocks(ROOT / "docs/planning.md", "sh")[0].splitlines()[1:]
    )
    assert stock["sizes"].items() >= {"tokens": 8192, "hidden_size": 8192, "tp": 4, "dtype": "bf16"}.items()
    assert (ours["sizes"]["hidden_size"], ours["sizes"]["device"]) == (4096, "gpu")


def test_the_keys_of_train_give_what_train_prints(plan, megatron_ranks, tmp_path):
    keys = "parallel.tp=2 loss.chunk_size=16"
    planned = plan(f"{SMALL} {QUICK} {keys}")
    printed = train(megatron_ranks, tmp_path, keys, says=True)
    assert f"schedule={planned['schedule']!r}: {planned['memory_bytes'] / MIB:,.1f} MiB" in printed
    assert f"for {planned['sizes']['tokens']} tokens" in printed
    assert plan("recipe=embedding")["schedule"] is None


def test_a_stock_recipes_obstacles_and_refusals(plan):
    planned = plan("llama3_70b(performance_mode=True) trainer.callbacks+=distloss(schedule=keep)")
    assert (planned["fuses"], planned["schedule"]) == (False, None)
    assert "defer_embedding_wgrad_compute" in planned["obstacle"]
    assert "defer_embedding_wgrad_compute" in planned["refused"][0]
    planned = plan("recipe=llama4_e16 model.config.cuda_graph_scope=full_iteration")
    assert "full_iteration" in planned["refused"][0]
    assert "moe_apply_probs_on_input=True" in planned["refused_by_moe_layer"]
    experts = "model.config.transformer_layer_spec=distloss_moe_layers(exact_balance=True,balance_over_dp=True)"
    planned = plan(f"vocab_size=999 mixtral_8x7b {experts} model.config.moe_router_load_balancing_type=sinkhorn")
    assert [setting.split()[0] for setting in planned["refused"]][:2] == [
        "moe_router_load_balancing_type='sinkhorn'",
        "exact_balance",
    ]
    assert "bert_binary_head" in plan("bert_110m trainer.callbacks+=distloss(add_sop_loss=True)")["refused"][0]
    assert "no counterpart of ReRankerLoss" in plan("llama_reranker_1b")["refused"][0]
    assert (
        plan("e5_340m")
        == plan("llama_embedding_1b")
        == {"fuses": False, "schedule": None, "refused": [], "refused_by_moe_layer": []}
    )


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("", "plan needs tokens, hidden_size, vocab_size"),
        ("tokens=8 hidden=8 vocab_size=8", "there is no size hidden; the nearest is hidden_size"),
        ("tokens=8k hidden_size=8 vocab_size=8", "tokens must be a whole number"),
        ("tokens=8 hidden_size=8 vocab_size=8 tp=0", "tp must be at least 1"),
        ("tokens=8 hidden_size=8 vocab_size=8 loss=dpo schedule=chunk", "serves only a sum over tokens"),
        ("llama3_8", "the nearest is llama3_8b"),
        ("llama3_8b model.config.nothing=1", "llama3_8b cannot be configured"),
        ("tokens=8 parallel.tp=2", "sizes or the keys of train, and got both: leave out tokens"),
        ("recipe=gpt parallel.tp=3", "parallel.tp"),
    ],
)
def test_bad_input_gets_one_line(capfd, words, message):
    assert main(["plan", *words.split()]) == 1
    assert message in capfd.readouterr().err
