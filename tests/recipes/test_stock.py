"""NeMo's own recipes, with our loss selected by the words of its command line."""

import contextlib
import json
import math
from io import StringIO

import fiddle
import nemo_run as run
import pytest
from nemo.collections import llm
from nemo.lightning import io
from nemo_run.cli.lazy import LazyEntrypoint

import nemo_distloss.recipes.factories  # noqa: F401  (which registers them)
from examples import slurm
from examples.focal_loss import FocalLoss
from nemo_distloss import DistLoss
from nemo_distloss.data.tokenizer import Tokenizer
from tests.nemo.harness import hand_world_to_lightning
from tests.recipes.harness import assert_names_only_what_is_stored

SHRUNK = (
    "model.config.num_layers=2 model.config.hidden_size=64 model.config.ffn_hidden_size=64 model.config.seq_length=32 "
    "model.config.num_attention_heads=8 data.seq_length=32 data.global_batch_size=4 trainer.max_steps=2 "
    "trainer.val_check_interval=2 trainer.limit_val_batches=1 trainer.log_every_n_steps=1 log.tensorboard=None"
)


def parsed(task, factory, words):
    return LazyEntrypoint(task, factory=factory, overwrites=words.split()).resolve()


def finish(recipe):
    hand_world_to_lightning()
    built = fiddle.build(recipe)
    built()
    return {name: float(value) for name, value in built.keywords["trainer"].callback_metrics.items()}


def pretrain(name, words, folder, loss=None):
    recipe = parsed(llm.pretrain, f"distloss_cpu(recipe={name})", f"{SHRUNK} {words} log.log_dir={folder}")
    recipe.data.tokenizer = run.Config(Tokenizer)  # the stock one would be downloaded
    if loss:
        recipe.trainer.callbacks.append(run.Config(DistLoss, loss))
    return finish(recipe)


def test_mixtral_with_our_experts(megatron_ranks, tmp_path):
    words = (
        "trainer.callbacks+=[distloss(fused_head=False)] model.config.transformer_layer_spec=distloss_moe_layers "
        "trainer.devices=2 trainer.strategy.expert_model_parallel_size=2"
    )
    logged = megatron_ranks(2, pretrain, "mixtral_8x7b", words, tmp_path)[0]
    assert logged["lm_loss"] == pytest.approx(math.log(261), 0.05)
    assert logged["moe/aux_loss"] > 0.9
    assert_names_only_what_is_stored(next(tmp_path.glob("**/*-last")))


def test_an_override_can_take_the_loss_away():
    recipe = parsed(llm.pretrain, "distloss_gpt", "trainer.callbacks[0].loss=None")
    assert recipe.trainer.callbacks[0].loss is None


def finetune(folder):
    checkpoint = next(folder.glob("**/*-last"))
    words = f"{SHRUNK} trainer.callbacks+=[distloss] resume.restore_config.path={checkpoint} log.log_dir={folder}/lora"
    recipe = parsed(llm.finetune, "distloss_cpu(recipe=llama3_8b)", words)
    packing = run.Config(llm.gpt.data.packed_sequence.PackedSequenceSpecs, packed_sequence_size=32)
    recipe.data = run.Config(
        llm.FineTuningDataModule, folder, 32, run.Config(Tokenizer), 1, 4, num_workers=0, packed_sequence_specs=packing
    )
    recipe.tokenizer, recipe.resume.restore_config.load_artifacts = "data", False
    return finish(recipe)


def with_printed_text(function, *args):
    with contextlib.redirect_stdout(StringIO()) as printed:
        return function(*args), printed.getvalue()


def test_llama_and_then_lora_on_packed_sequences(megatron_ranks, tmp_path):
    words = "trainer.callbacks+=[distloss(schedule=chunk,chunk_size=8)]"
    logged, printed = megatron_ranks(1, with_printed_text, pretrain, "llama3_8b", words, tmp_path)[0]
    assert printed.count("The fused head uses schedule='chunk'") == 1
    assert logged["lm_loss"] == pytest.approx(math.log(261), 0.05)  # of the real vocabulary, not the padded 384
    for name in ("training", "validation"):
        rows = (json.dumps({"input": f"{n}+{n}=", "output": str(2 * n)}) for n in range(60))
        (tmp_path / f"{name}.jsonl").write_text("\n".join(rows) + "\n")
    logged = megatron_ranks(1, finetune, tmp_path)[0]
    assert logged["lm_loss"] == pytest.approx(math.log(261), 0.05)
    assert logged["grad_norm"] > 0
    assert_names_only_what_is_stored(next(tmp_path.glob("lora/**/*-last")))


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
