"""NeMo's own recipes, with our loss selected by the words of its command line."""

import contextlib
import inspect
import json
import math
import pkgutil
import re
from io import StringIO
from pathlib import Path

import fiddle
import nemo_run as run
import pytest
from nemo.collections import llm
from nemo.lightning import io
from nemo_run.cli.cli_parser import parse_cli_args
from nemo_run.cli.lazy import LazyEntrypoint

import nemo_distloss.recipes.factories  # noqa: F401  (which registers them)
from examples import focal_training, slurm
from examples.focal_loss import FocalLoss
from nemo_distloss import DistLoss, _console
from nemo_distloss.data.module import Tokenizer
from nemo_distloss.losses import BlendLoss
from tests.nemo.harness import hand_world_to_lightning
from tests.recipes.harness import QUICK, SMALL, assert_names_only_what_is_stored

README = Path(__file__).parents[2] / "README.md"
SHRUNK = (
    "model.config.num_layers=2 model.config.hidden_size=64 model.config.ffn_hidden_size=64 model.config.seq_length=32 "
    "model.config.num_attention_heads=8 data.seq_length=32 data.global_batch_size=4 trainer.max_steps=2 "
    "trainer.val_check_interval=2 trainer.limit_val_batches=1 trainer.log_every_n_steps=1 log.tensorboard=None"
)


@pytest.fixture(scope="module", autouse=True)
def _new_processes(megatron_ranks):
    """NeMo cannot train its own subclasses of GPTModel in a process that has trained a GPTModel."""
    megatron_ranks.restart()


def parsed(task, factory, words):
    return LazyEntrypoint(task, factory=factory, overwrites=words.split()).resolve()


def finish(recipe):
    hand_world_to_lightning()
    built = fiddle.build(recipe)
    built()
    return {name: float(value) for name, value in built.keywords["trainer"].callback_metrics.items()}


def pretrain(name, words, folder, loss=None):
    recipe = parsed(llm.pretrain, f"distloss_cpu(recipe={name})", f"{SHRUNK} {words} log.log_dir={folder}")
    if not name.startswith("qwen"):  # whose recipes name a tokenizer
        assert fiddle.build(recipe.data.tokenizer).vocab_size == 50257  # that of GPT-2's, without its download
    recipe.data.tokenizer = run.Config(Tokenizer)
    if loss:
        recipe.trainer.callbacks.append(run.Config(DistLoss, loss))
    return finish(recipe)


def tutorials_last_step():
    return finish(focal_training.small_recipe())


def test_the_tutorials_example(megatron_ranks):
    (metrics,) = megatron_ranks(1, tutorials_last_step)
    assert metrics["focal"] == pytest.approx(math.log(50257), 0.02)


def test_mixtral_with_our_experts(megatron_ranks, tmp_path):
    words = (
        "trainer.callbacks+=[distloss(fused_head=False)] model.config.transformer_layer_spec=distloss_moe_layers "
        "trainer.devices=2 trainer.strategy.expert_model_parallel_size=2"
    )
    logged = megatron_ranks(2, pretrain, "mixtral_8x7b", words, tmp_path)[0]
    assert logged["lm_loss"] == pytest.approx(math.log(261), 0.05)
    assert logged["moe/aux_loss"] > 0.9
    assert_names_only_what_is_stored(next(tmp_path.glob("**/*-last")))


FEW_EXPERTS = (
    "trainer.callbacks+=[distloss] model.config.transformer_layer_spec=distloss_moe_layers "
    "trainer.devices=2 trainer.strategy.expert_model_parallel_size=2 "
    "model.config.num_moe_experts=16 model.config.moe_ffn_hidden_size=16 model.config.kv_channels=8"
)
LATENT = (
    "model.config.moe_layer_freq=[0,1] model.config.moe_shared_expert_intermediate_size=16 "
    "model.config.kv_lora_rank=16 model.config.qk_head_dim=8 model.config.qk_pos_emb_head_dim=4 "
    "model.config.v_head_dim=8"
)


@pytest.mark.parametrize(
    ("name", "words", "balance"),
    [
        ("deepseek_v3", f"{LATENT} model.config.q_lora_rank=16", "moe/seq_aux_loss"),
        ("deepseek_v2_lite", LATENT, "moe/seq_aux_loss"),
        ("qwen3_30b_a3b", "model.config.vocab_size=261 model.config.num_query_groups=4", "moe/aux_loss"),
    ],
    ids=lambda value: value if "_" in value and "=" not in value else "",
)
def test_todays_expert_models_with_our_experts(megatron_ranks, tmp_path, name, words, balance):
    logged = megatron_ranks(2, pretrain, name, f"{FEW_EXPERTS} {words}", tmp_path)[0]
    assert logged["lm_loss"] == pytest.approx(math.log(261), 0.05)
    assert 0.9 < logged[balance] < 1.5
    assert 0 < logged["grad_norm"] < math.inf
    assert_names_only_what_is_stored(next(tmp_path.glob("**/*-last")))


def callbacks_of(recipe):
    return [fiddle.get_callable(callback) for callback in recipe.trainer.callbacks or ()]


def test_the_readmes_line_works_on_every_stock_recipe():
    (line,) = re.findall(r"^nemo llm pretrain --factory llama3_8b (\S+)$", README.read_text(), re.MULTILINE)
    without_callbacks = set()
    for module in pkgutil.iter_modules(llm.recipes.__path__):
        for task in ("pretrain", "finetune"):
            factory = getattr(getattr(llm.recipes, module.name, None), f"{task}_recipe", None)
            if not hasattr(factory, "wrapped"):  # only those that the command line offers
                continue
            parameters = inspect.signature(factory.wrapped).parameters.values()
            paths = {each.name: "folder" for each in parameters if each.default is each.empty}
            try:
                recipe = factory(**paths)
            except NotImplementedError:
                continue
            before = callbacks_of(recipe)
            without_callbacks |= set() if before else {module.name}
            assert callbacks_of(parse_cli_args(recipe, [line])) == [*before, DistLoss]
            assert type(recipe.trainer.callbacks[-1]) is run.Config
    assert without_callbacks >= {"llama3_8b_16k", "llama3_8b_64k", "llama3_8b_128k", "llama3_70b_16k"}


def test_a_blend_on_the_command_line():
    callback = parsed(llm.pretrain, "llama3_8b", "trainer.callbacks+=distloss(datasets=3)").trainer.callbacks[-1]
    assert fiddle.build(callback).loss.objective.loss == BlendLoss(datasets=3)


def test_an_override_can_take_the_loss_away():
    recipe = parsed(llm.pretrain, "distloss_gpt", "trainer.callbacks[0].loss=None")
    assert recipe.trainer.callbacks[0].loss is None


def finetune(folder, packed):
    checkpoint = next(folder.glob("default/**/*-last"))
    paths = f"resume.restore_config.path={checkpoint} log.log_dir={folder}/lora{packed}"
    words = f"{SHRUNK} trainer.callbacks+=[distloss] {paths}"
    recipe = parsed(llm.finetune, "distloss_cpu(recipe=llama3_8b)", words)
    packing = run.Config(llm.gpt.data.packed_sequence.PackedSequenceSpecs, packed_sequence_size=32) if packed else None
    recipe.data = run.Config(
        llm.FineTuningDataModule, folder, 32, run.Config(Tokenizer), 1, 4, num_workers=0, packed_sequence_specs=packing
    )
    recipe.tokenizer, recipe.resume.restore_config.load_artifacts = "data", False
    return finish(recipe)


def with_printed_text(function, *args):
    with contextlib.redirect_stdout(StringIO()) as printed:
        return function(*args), printed.getvalue()


def test_llama_and_then_lora_with_nemos_own_data(megatron_ranks, tmp_path):
    words = "trainer.callbacks+=distloss(schedule=chunk,chunk_size=8)"
    logged, printed = megatron_ranks(1, with_printed_text, pretrain, "llama3_8b_16k", words, tmp_path)[0]
    assert printed.count("The fused head uses schedule='chunk'") == 1
    assert logged["lm_loss"] == pytest.approx(math.log(261), 0.05)  # of the real vocabulary, not the padded 384
    for name in ("training", "validation"):
        rows = (json.dumps({"input": f"{n}+{n}=", "output": str(2 * n)}) for n in range(60))
        (tmp_path / f"{name}.jsonl").write_text("\n".join(rows) + "\n")
    for packed in (True, False):
        logged = megatron_ranks(1, finetune, tmp_path, packed)[0]
        assert logged["lm_loss"] == pytest.approx(math.log(261), 0.05)
        assert logged["grad_norm"] > 0
        assert_names_only_what_is_stored(next(tmp_path.glob(f"lora{packed}/**/*-last")))


def sft_under(task, folder):
    overrides = f"{SMALL} {QUICK} data.seq_length=96 model.lora.rank=2 out_dir={folder}"
    try:
        return finish(parsed(getattr(llm, task), f"distloss_sft(overrides='{overrides}')", ""))
    finally:
        _console.restore()


def test_sft_is_the_same_under_pretrain_and_finetune(megatron_ranks, tmp_path):
    first, second = (megatron_ranks(1, sft_under, task, tmp_path / task)[0] for task in ("pretrain", "finetune"))
    assert first["lm_loss"] == second["lm_loss"] == pytest.approx(math.log(261), 0.05)


def stored_loss(folder):
    logged = pretrain("llama3_8b", "", folder, FocalLoss())
    context = io.load_context(next(folder.glob("**/*-last")))
    return logged, [type(callback.loss) for callback in context.trainer.callbacks if isinstance(callback, DistLoss)]


def test_a_users_own_loss_is_logged_and_stored(megatron_ranks, tmp_path):
    logged, stored = megatron_ranks(1, stored_loss, tmp_path)[0]
    assert logged["focal"] == pytest.approx(logged["reduced_train_loss"])
    assert stored == [FocalLoss]


def dry_run(folder):
    run.config.set_nemorun_home(str(folder))
    (folder / "corpus.txt").touch()
    with contextlib.redirect_stdout(printed := StringIO()):
        trainer = slurm.launch(folder, folder / "corpus.txt", "bytes").trainer
    return printed.getvalue(), (trainer.accelerator, trainer.devices, fiddle.get_callable(trainer.strategy).__name__)


def test_a_slurm_job_can_be_inspected_without_a_gpu(megatron_ranks, tmp_path):
    ((script, settings),) = megatron_ranks(1, dry_run, tmp_path)
    assert settings == ("gpu", 8, "MegatronStrategy")
    assert "#SBATCH --nodes=4" in script
